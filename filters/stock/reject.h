/* Reject=. No filter can send, so it hands the headers of a packet that it has dropped to the keeper, which answers.
 * Since the verdict is final by then, nothing is refused that would have arrived.
 *
 * The including file declares these functions:
 *
 *     alf_rejectable_protocol(skb)   6 or 17, or 0 if the drop does not keep the packet from its port
 *     alf_packet_ports_at(packet)    an offset for bpf_skb_load_bytes()
 */
#pragma once
#include "table.h"

BPF_RINGBUF_OUTPUT(rejections, 2);

struct alf_dropped {
    struct __sk_buff *skb;
    u64 ports_at;
};

u64 alf_step_reject(void *state)
{
    const struct alf_dropped *dropped = state;
    struct __sk_buff *skb = dropped->skb;
    u64 protocol = alf_rejectable_protocol(skb), at = dropped->ports_at, failed;
    struct alf_rejection rejection = {protocol, skb->ingress_ifindex, bpf_get_socket_cookie(skb)};

    if (!protocol || skb->pkt_type) /* A closed port does not answer a broadcast either. */
        return 0;
    if (protocol == 6) {
        u64 flags = 0;

        bpf_skb_load_bytes(skb, at + 13, &flags, 1);
        if ((flags & 0x16) != 0x02) /* SYN, without ACK or RST */
            return 0;
    }
    if (skb->protocol == __builtin_bswap16(0x0800))
        failed = bpf_skb_load_bytes_relative(skb, 0, rejection.network, 20, BPF_HDR_START_NET);
    else
        failed = bpf_skb_load_bytes_relative(skb, 0, rejection.network, 40, BPF_HDR_START_NET);
    if (!failed && !bpf_skb_load_bytes(skb, at, &rejection.transport, 8))
        rejections.ringbuf_output(&rejection, sizeof(rejection), 0);
    return 0;
}

/* The ports have been found before the rules. Here the verifier would follow that search for each way through them. */
ALF_INLINE void alf_refuse(const struct alf_packet *packet)
{
    struct alf_dropped dropped = {packet->skb, alf_packet_ports_at(packet)};

    ALF_CALL(reject, &dropped);
}

/* A client that is only over its rate is left to try again. */
ALF_INLINE void alf_reject(const struct alf_table *table, const struct alf_packet *packet, u64 reason)
{
    if (ALF_REJECT && reason >= ALF_R_INTERFACE && reason <= ALF_R_UNLISTED && table->rules->rejects)
        alf_refuse(packet);
}
