/* Reads a packet that starts at its IP header, as a cgroup program gets it.
 * Reading it in place is much faster than a helper, but a hardened verifier may refuse that. */
#pragma once
#include "search.h"

#define alf_equal(one, other) alf_at_most((one) ^ (other), 0) /* All ones, or 0. */

#define alf_is_ipv4(skb) ((skb)->protocol == __builtin_bswap16(0x0800))

/* In network order. With CAP_BPF alone, Linux 6.1 refuses narrow stores to the stack, so the variable is wide. */
ALF_INLINE u64 alf_load(struct __sk_buff *skb, u64 offset, u64 size)
{
    u64 value = 0;

    bpf_skb_load_bytes(skb, offset, &value, size);
    return value;
}

/* The first bytes of the packet. NULL when they must be fetched with a helper. */
ALF_INLINE const u8 *alf_in_place(struct __sk_buff *skb, u64 size)
{
    if (ALF_HARDENED)
        return NULL;
    const u8 *start = (const u8 *)(long)skb->data;
    __builtin_assume(start);
    return start + size <= (const u8 *)(long)skb->data_end ? start : NULL;
}

/* The protocol that the IP header names. */
ALF_INLINE u64 alf_next_header(struct __sk_buff *skb)
{
    const u8 *header = alf_in_place(skb, 20);

    if (!header)
        return alf_load(skb, alf_is_ipv4(skb) ? 9 : 6, 1);
    return alf_is_ipv4(skb) ? header[9] : header[6];
}

/* The version stays 0 when the source cannot be read. */
ALF_INLINE void alf_read_source(struct __sk_buff *skb, struct alf_address *source)
{
    const u8 *header;

    if (alf_is_ipv4(skb) && (header = alf_in_place(skb, 20))) {
        *source = (struct alf_address){4, .half = {*(const u32 *)(header + 12)}};
    } else if (!alf_is_ipv4(skb) && (header = alf_in_place(skb, 40))) {
        *source = (struct alf_address){6, .half = {*(const u64 *)(header + 8), *(const u64 *)(header + 16)}};
        if (alf_is_mapped(source))
            source->version = 0;
    } else if (!alf_source(skb, source)) {
        source->version = 0;
    }
}

/* For alf_blur(), before the table is open. */
#define alf_unknown_zero(packet) alf_zero_from(((struct __sk_buff *)(packet))->tstamp)

ALF_INLINE u64 alf_zero_from(u64 one)
{
    u64 other = one;

    asm volatile("" : "+r"(other));
    return one ^ other;
}

struct alf_walk {
    struct __sk_buff *skb;
    u64 at, next, zero;
};

/* Hop-by-hop options, routing, fragment, authentication and destination options. */
#define alf_is_extension(next) ((next) < 64 && (1ULL << 0 | 1ULL << 43 | 1ULL << 44 | 1ULL << 51 | 1ULL << 60) >> (next) & 1)

u64 alf_step_skip_extension(void *state)
{
    struct alf_walk *walk = state;

    if (!alf_is_extension(walk->next))
        return 0;
    u64 header = alf_load(walk->skb, walk->at, 2), length = header >> 8 & 0xff;
    walk->at += walk->next == 44 ? 8 : length * (walk->next == 51 ? 4 : 8) + 8;
    walk->next = alf_blur(header & 0xff, walk->zero);
    return 1;
}

u64 alf_step_find_transport(void *state)
{
    struct alf_walk *walk = state;

    ALF_REPEAT(8, skip_extension, walk);
    return alf_blur(alf_is_extension(walk->next) ? 0 : walk->at, walk->zero);
}

/* 0 when it lies behind more than eight extension headers. */
ALF_INLINE u64 alf_transport_at(struct __sk_buff *skb)
{
    if (alf_is_ipv4(skb)) {
        const u8 *header = alf_in_place(skb, 20);

        return ((header ? header[0] : alf_load(skb, 0, 1)) & 15) * 4;
    }
    u64 next = alf_next_header(skb);

    if (!alf_is_extension(next))
        return 40;
    u64 zero = alf_unknown_zero(skb);
    struct alf_walk walk = {skb, alf_blur(40, zero), alf_blur(next, zero), zero};
    return ALF_CALL(find_transport, &walk);
}

/* The destination port above the source port. `transport` is where that header starts.
 * Nearly always, it follows an IP header with no options. */
ALF_INLINE u64 alf_read_ports(struct __sk_buff *skb, u64 transport)
{
    const u8 *header;
    u32 both;

    if (transport == 20 && (header = alf_in_place(skb, 24)))
        both = *(const u32 *)(header + 20);
    else if (transport == 40 && (header = alf_in_place(skb, 44)))
        both = *(const u32 *)(header + 40);
    else
        both = alf_load(skb, transport, 4);
    return (u64)__builtin_bswap16(both >> 16) << 16 | __builtin_bswap16(both);
}
