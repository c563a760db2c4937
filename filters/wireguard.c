/* Lets in only what has the type and size of a WireGuard message.
 *
 *     alfwrapper attach --pid "$(pidof wireguard-go)" --port 51820 --filter wireguard.c
 *
 * This is for implementations in user space. The kernel's WireGuard takes its packets before any socket filter.
 */
#include "alfwrapper_read.h"

enum { INITIATION = 1, RESPONSE, COOKIE_REPLY, DATA };

ALF_INLINE bool is_message(struct __sk_buff *skb, s64 at, u64 length)
{
    /* The type is one byte, followed by three zeros. */
    switch (alf_read32(skb, at)) {
    case INITIATION << 24:
        return length == 148;
    case RESPONSE << 24:
        return length == 92;
    case COOKIE_REPLY << 24:
        return length == 64;
    case DATA << 24:
        return length >= 32; /* Padding stops at the tunnel's MTU, so the length need not be a multiple of 16. */
    }
    return false;
}

int filter(struct __sk_buff *skb)
{
    /* With UDP_GRO, a sender's datagrams of one size arrive as one packet. The first one decides for all. */
    u64 length = skb->gso_size ? skb->gso_size : alf_payload_length(skb);

    return !ALF_TCP && is_message(skb, alf_payload_offset(skb), length) ? ALF_PASS : ALF_DROP;
}
