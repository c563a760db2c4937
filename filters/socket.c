/* The stock rules on a socket. The packet starts at its transport header.
 * The loader defines ALF_TCP, and ALF_TOKENS_ONLY for the UDP socket that hears tokens for a TCP service. */
#include "alfwrapper.h"

struct alf_packet {
    struct __sk_buff *skb;
};

#define alf_packet_source(packet, source) alf_source((packet)->skb, source)
#define alf_packet_is_tcp(packet) ALF_TCP
#define alf_packet_is_opening(packet) alf_opening((packet)->skb)
#define alf_packet_source_port(packet) alf_source_port((packet)->skb)

ALF_INLINE u64 alf_packet_port(const struct alf_packet *packet)
{
    return load_half(packet->skb, ALF_TRANSPORT + 2);
}

ALF_INLINE u64 alf_packet_payload_at(const struct alf_packet *packet)
{
    return ALF_TCP ? load_byte(packet->skb, ALF_TRANSPORT + 12) >> 4 << 2 : 8;
}

#include "stock/verdict.h"

int filter(struct __sk_buff *skb)
{
    struct alf_packet packet = {skb};

    return alf_established(skb) || alf_passes(&packet) ? ALF_PASS : ALF_DROP;
}
