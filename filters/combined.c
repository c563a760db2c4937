/* The filter behind the stock rules, in the order that docs/rules.md gives.
 * The loader defines ALF_<KIND> for each kind of rule in use, and the rest is left out. */
#include "stock/addresses.h"
#include "stock/links.h"
#include "stock/report.h"
#define ALF_KNOCKS (ALF_SOURCE_PORTS || ALF_SEQUENCE || ALF_KEYS)
#if ALF_KNOCKS
#include "stock/grants.h"
#endif
#if ALF_SOURCE_PORTS
#include "stock/sequence.h"
#endif
#if ALF_KEYS
#include "stock/token.h"
#endif
#if ALF_RATE
#include "stock/rate.h"
#endif

/* Gives 0 when the packet goes on to the rate limit. */
ALF_INLINE u64 alf_unlisted(const struct alf_table *table, struct __sk_buff *skb, struct alf_event *event)
{
#if ALF_SOURCE_PORTS
    const struct alf_sequence *sequence = &table->rules->source_ports;

    if (sequence->count && alf_opening(skb)) {
        u64 place = alf_place(sequence, ALF_KNOCK_TCP | alf_source_port(skb));

        if (alf_step(table, sequence, &event->source, place)) {
            event->grantor = sequence->id;
            alf_grant(table, &event->source, sequence->id);
            return ALF_R_GRANTED;
        }
        if (place)
            return ALF_R_KNOCK;
    }
#endif
#if ALF_KNOCKS
    if (alf_granted(table, &event->source, !ALF_TCP)) /* UDP has no connection to outlive a grant. */
        return 0;
#endif
    return table->rules->closed ? ALF_R_UNLISTED : 0;
}

ALF_INLINE u64 alf_screen(const struct alf_table *table, struct __sk_buff *skb, struct alf_event *event, u64 *listing)
{
    if (!alf_source(skb, &event->source))
        return ALF_R_MALFORMED;
    if (!alf_interface_matches(table, event->ifindex))
        return ALF_R_INTERFACE;
    if (!alf_mac_matches(table, skb))
        return ALF_R_MAC;
    *listing = alf_listing(table, &event->source);
    return *listing == ALF_DENY ? ALF_R_DENIED : 0;
}

int filter(struct __sk_buff *skb)
{
    struct alf_table table;

    if (alf_established(skb))
        return ALF_PASS;
    if (!alf_open(&table))
        return ALF_DROP;

    struct alf_event event = {.ifindex = skb->ingress_ifindex};
    u64 listing = ALF_DENY, reason = alf_screen(&table, skb, &event, &listing), pass = table.rules->dry_run;
#if ALF_KEYS
    struct alf_token token;

    if (alf_read_token(skb, &token)) {
        pass = false; /* Not even a dry run shows the program a token. */
        if (!reason)
            reason = alf_redeem(&table, skb, &token, &event);
    } else if (ALF_TOKENS_ONLY) { /* The UDP socket that hears tokens for a TCP service. */
        return ALF_DROP;
    }
#endif
    if (!reason && listing != ALF_ALLOW)
        reason = alf_unlisted(&table, skb, &event);
#if ALF_RATE
    if (!reason && table.rules->rate_interval_ns && alf_opening(skb) && !alf_within_rate(&table, &event.source))
        reason = ALF_R_RATE;
#endif
    alf_report(&event, reason);
    return !reason || pass ? ALF_PASS : ALF_DROP;
}
