/* What a filter of your own needs. docs/programming.md is the guide.
 *
 * Write `int filter(struct __sk_buff *skb)` and return ALF_PASS or ALF_DROP.
 * ALF_TCP is 1 when the filter serves a TCP socket, and 0 for UDP. */
#ifndef ALFWRAPPER_H
#define ALFWRAPPER_H

#define ALF_PASS (-1) /* The result is how many bytes to keep. */
#define ALF_DROP 0

/* Where the headers start, for load_byte(), load_half() and load_word().
 * A load past the end of the packet drops it. tun has no link header. */
#define ALF_TRANSPORT 0
#define ALF_NETWORK (-0x100000)
#define ALF_LINK (-0x200000)

#define ALF_INLINE static inline __attribute__((always_inline))

/* In network order. IPv4 fills word[0], and the rest is zero. */
struct alf_address {
    u64 version; /* 4 or 6 */
    union {
        u32 word[4];
        u64 half[2];
    };
};

ALF_INLINE bool alf_is_mapped(const struct alf_address *a)
{
    return !a->half[0] && a->word[2] == __builtin_bswap32(0xffff);
}

/* Reads the sender. Drop the packet when this gives false. */
ALF_INLINE bool alf_source(struct __sk_buff *skb, struct alf_address *source)
{
    *source = (struct alf_address){.version = 4};
    if (skb->protocol == __builtin_bswap16(0x0800))
        return !bpf_skb_load_bytes_relative(skb, 12, source->word, 4, BPF_HDR_START_NET);
    source->version = 6;
    /* No honest IPv6 packet comes from ::ffff:a.b.c.d, yet a program would take it for IPv4. */
    return skb->protocol == __builtin_bswap16(0x86dd) &&
           !bpf_skb_load_bytes_relative(skb, 8, source->word, 16, BPF_HDR_START_NET) && !alf_is_mapped(source);
}

/* True on a TCP connection. It inherited this filter, and was judged at the handshake. */
ALF_INLINE bool alf_established(struct __sk_buff *skb)
{
#if ALF_TCP
    struct bpf_sock *sk = skb->sk;

    return sk && sk->state != BPF_TCP_LISTEN && sk->state != BPF_TCP_CLOSE;
#else
    return false; /* A connected UDP socket also reads ESTABLISHED, with no handshake behind it. */
#endif
}

/* True for a datagram, and for the SYN that asks for a connection. */
ALF_INLINE bool alf_opening(struct __sk_buff *skb)
{
#if ALF_TCP
    return (load_byte(skb, ALF_TRANSPORT + 13) & 0x16) == 0x02; /* SYN, without ACK or RST */
#else
    return true;
#endif
}

ALF_INLINE u16 alf_source_port(struct __sk_buff *skb)
{
    return load_half(skb, ALF_TRANSPORT);
}

#endif
