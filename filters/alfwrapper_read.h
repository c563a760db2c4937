/* Reads that can fail without dropping the packet. docs/programming.md is the guide.
 *
 * These are not in alfwrapper.h, so that they cannot clash with the names in a filter that does not want them. */
#ifndef ALFWRAPPER_READ_H
#define ALFWRAPPER_READ_H
#include "alfwrapper.h"

/* Copies `size` bytes, which must be a constant. The offset is the same as for load_byte(), so it may start from
 * ALF_NETWORK or ALF_LINK. Returns false if the packet is too short. */
ALF_INLINE bool alf_read(struct __sk_buff *skb, s64 offset, void *to, u32 size)
{
    if (offset >= 0)
        return offset <= skb->len && !bpf_skb_load_bytes(skb, offset, to, size);
    if (offset >= ALF_NETWORK)
        return !bpf_skb_load_bytes_relative(skb, offset - ALF_NETWORK, to, size, BPF_HDR_START_NET);
    return offset >= ALF_LINK && !bpf_skb_load_bytes_relative(skb, offset - ALF_LINK, to, size, BPF_HDR_START_MAC);
}

/* These read a number in network order, and return it in host order, or -1 if the packet is too short.
 * Their buffers have 64 bits, because Linux 6.1 refuses some narrower ones with CAP_BPF alone. */
ALF_INLINE s64 alf_read8(struct __sk_buff *skb, s64 offset)
{
    u64 value = 0;

    return alf_read(skb, offset, &value, 1) ? (s64)(u8)value : -1;
}

ALF_INLINE s64 alf_read16(struct __sk_buff *skb, s64 offset)
{
    u64 value = 0;

    return alf_read(skb, offset, &value, 2) ? (s64)__builtin_bswap16(value) : -1;
}

ALF_INLINE s64 alf_read32(struct __sk_buff *skb, s64 offset)
{
    u64 value = 0;

    return alf_read(skb, offset, &value, 4) ? (s64)__builtin_bswap32(value) : -1;
}

/* The offset of the first byte after the TCP or UDP header. */
ALF_INLINE s64 alf_payload_offset(struct __sk_buff *skb)
{
#if ALF_TCP
    return load_byte(skb, ALF_TRANSPORT + 12) >> 4 << 2; /* The kernel has checked that the header is whole. */
#else
    return 8;
#endif
}

ALF_INLINE s64 alf_payload_length(struct __sk_buff *skb)
{
    return skb->len - alf_payload_offset(skb);
}

#endif
