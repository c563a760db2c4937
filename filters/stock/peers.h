/* What clients.h and requests.h share: the other end of a datagram, and a clock that is cheap to read. */
#pragma once
#include "search.h"

/* BCC would spend minutes on code to print each element of the real struct. It takes bytes for one string. */
struct alf_peers_bytes {
    u8 byte[ALF_PEERS_SIZE];
};

BPF_F_TABLE("array", int, struct alf_peers_bytes, peers, 1, BPF_F_MMAPABLE);

ALF_INLINE struct alf_peers *alf_peers(void)
{
    u64 first = 0;

    return (void *)peers.lookup((void *)&first);
}

/* `ports` has ours above theirs. */
ALF_INLINE struct alf_peer alf_peer(const struct alf_address *address, u64 ports)
{
    return (struct alf_peer){address->version << 32 | ports, {address->half[0], address->half[1]}};
}

#define alf_is_ipv4_peer(peer) ((peer)->head >> 32 == 4)
#define alf_our_port(peer) alf_index((peer)->head >> 16, 65536)
#define alf_their_port(peer) alf_index((peer)->head, 65536)

ALF_INLINE u64 alf_index(u64 number, u64 count)
{
    ALF_OPAQUE(number);
    return number & (count - 1);
}

#define ALF_GOLDEN 0x9e3779b97f4a7c15ULL

/* The top bits of these two are the good ones. */
ALF_INLINE u64 alf_hash_address(const struct alf_peer *peer)
{
    u64 sum = peer->half[0] + __builtin_bswap64(peer->half[1]) * ALF_GOLDEN;

    return (sum ^ sum >> 32) * ALF_GOLDEN;
}

ALF_INLINE u64 alf_hash_peer(const struct alf_peer *peer)
{
    u64 address = alf_hash_address(peer);

    return ((address ^ address >> 32) + peer->head) * ALF_GOLDEN;
}

/* A stamp has 16 bits, and advances by 2 every 34 seconds. It is odd, so that 0 means never.
 * Jiffies are the only clock that needs no call. */
ALF_INLINE u64 alf_stamp(const struct alf_peers *known)
{
    return (bpf_jiffies64() * known->jiffy_ns >> 34 | 1) & 0xffff;
}

/* 1 for two to three minutes after it was written. Another CPU may have read the clock one tick later than this one. */
ALF_INLINE u64 alf_is_fresh(u64 stamp, u64 now)
{
    return stamp & alf_at_most((now + 2 - stamp) & 0xffff, 10) & 1;
}
