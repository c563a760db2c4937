/* Hears knocks on closed ports. It runs when the kernel looks for a listener, and
 * selects none, so each port answers as it would without it. */
#include "stock/grants.h"
#include "stock/links.h"
#include "stock/report.h"
#include "stock/sequence.h"

int filter(struct bpf_sk_lookup *packet)
{
    struct alf_event event = {.source = {4, .word = {packet->remote_ip4}}, .ifindex = packet->ingress_ifindex};
    struct alf_table table;

    if (!alf_open(&table))
        return SK_PASS;
    if (ALF_SECTIONS)
        alf_enter_section(&table, table.rules->sequence_section);
    if (!table.rules->sequence.count)
        return SK_PASS;
    if (packet->family == 10) { /* AF_INET6 */
        const volatile u32 *word = packet->remote_ip6;

        event.source = (struct alf_address){6, .word = {word[0], word[1], word[2], word[3]}};
    }
    const struct alf_sequence *sequence = &table.rules->sequence;
    u64 place = alf_place(sequence, (packet->protocol == 6 ? ALF_KNOCK_TCP : ALF_KNOCK_UDP) | packet->local_port);

    if (place && !alf_interface_matches(&table, event.ifindex))
        return SK_PASS;
    if (alf_advance_knock(&table, sequence, &event.source, place) &&
        alf_listing(&table, &event.source) != ALF_DENY) {
        event.grantor = sequence->id;
        alf_grant(&table, &event.source, sequence->id);
        alf_report(&event, ALF_R_GRANTED, 0); /* The port is a secret. */
    }
    return SK_PASS;
}
