/* The stock rules on a socket. The packet starts at its transport header.
 * ALF_TCP and ALF_CHAINED are set at compile time. As switches they would make the largest filters too large to attach. */
#include "stock/table.h"

struct alf_packet {
    struct __sk_buff *skb;
};

#define alf_packet_source(packet, source) alf_source((packet)->skb, source)
#define alf_packet_is_tcp(packet) ALF_TCP
#define alf_packet_is_opening(packet) alf_opening((packet)->skb)
#define alf_packet_source_port(packet) alf_source_port((packet)->skb)
#define alf_packet_ports(packet) (ALF_TCP ? 0 : alf_packet_port(packet) << 16 | alf_packet_source_port(packet))
#define alf_packet_review(packet, reason) (reason)
#define alf_hears_only_tokens() (!ALF_TCP && ALF_TOKENS_ONLY)
#define alf_rejectable_protocol(skb) (ALF_TCP ? 6 : 17)
#define alf_packet_ports_at(packet) 0

ALF_INLINE u64 alf_packet_port(const struct alf_packet *packet)
{
    return load_half(packet->skb, ALF_TRANSPORT + 2);
}

/* The kernel expands each load from the packet to about twenty instructions, and the largest filters have no room. */
ALF_INLINE u64 alf_packet_socket_port(const struct alf_packet *packet)
{
    const struct bpf_sock *sk = packet->skb->sk;

    return sk ? sk->src_port : 0;
}

ALF_INLINE u64 alf_packet_payload_at(const struct alf_packet *packet)
{
    return ALF_TCP ? load_byte(packet->skb, ALF_TRANSPORT + 12) >> 4 << 2 : 8;
}

#include "stock/verdict.h"

#if !ALF_CHAINED
int filter(struct __sk_buff *skb)
{
    struct alf_packet packet = {skb};

    return alf_established(skb) || alf_passes(&packet) ? ALF_PASS : ALF_DROP;
}
#else
/* The parts before and after a user's filter. alfwrapper/bpf/rewriting.py joins them. */
#define ALF_RUN_OWN 1
#define ALF_SKIP_OWN 2 /* As if it had dropped the packet. */

/* A reload sets `paused` while it changes the Set= entries. See alfwrapper/bpf/own_maps.py. */
BPF_ARRAY(pause, struct alf_pause, 1);

int filter(struct __sk_buff *skb)
{
    struct alf_packet packet = {skb};
    u64 first = 0, verdict = alf_established(skb) ? 1 : alf_passes(&packet);

    if (verdict != 1)
        return verdict ? ALF_PASS : ALF_DROP;
    const struct alf_pause *state = pause.lookup((void *)&first);
    return state && !state->paused ? ALF_RUN_OWN : ALF_SKIP_OWN;
}

/* The user's filter has passed the packet, and its result is the one that counts. */
int alf_entry_accepted(struct __sk_buff *skb)
{
    if (!alf_established(skb))
        alf_count(ALF_R_PASSED);
    return 0;
}

/* The user's filter has dropped the packet, or has read past its end. */
int alf_entry_refused(struct __sk_buff *skb)
{
    struct alf_packet packet = {skb};
    struct alf_event event = {.ifindex = skb->ingress_ifindex};
    struct alf_table table;

    alf_source(skb, &event.source);
    alf_report(&event, ALF_R_FILTER, alf_reported_slot(&packet));
    return alf_open(&table) && table.rules->dry_run ? ALF_PASS : ALF_DROP;
}
#endif
