/* The service's own UDP requests, whose replies pass although the rules would drop them.
 * What is not remembered here is judged by the rules, so forgetting admits nobody. Clients take no room here. */
#pragma once
#include "clients.h"
#include "headers.h"

#define ALF_REPLY_TIME (120 * ALF_SECOND)
#define ALF_BRIEFLY (6 * ALF_SECOND) /* An SSDP device may wait five seconds before it answers. */
#define ALF_ANSWER_TIME (10 * ALF_SECOND) /* How long a server may take over a datagram. */
#define ALF_TFTP 69
#define ALF_SUBNETS 4

/* What a socket has done. It lives as long as the socket does, so nothing can push it out. */
struct alf_history {
    struct alf_peer partner; /* To which it is connected. */
    u64 partner_is_client;
    struct alf_peer asked; /* Its latest request. */
    u64 asked_ns, multicast_ns;
    u64 may_broadcast, broadcasts;
    struct {
        u64 address, sent_ns;
    } subnet[ALF_SUBNETS]; /* Its latest directed broadcasts, in host order. */
};

BPF_SK_STORAGE(histories, struct alf_history);
/* Until when a reply is expected. It is by port, because with SO_REUSEPORT another socket may get the reply. */
BPF_TABLE("lru_hash", struct alf_peer, u64, flows, 8192);

ALF_INLINE struct alf_history *alf_history(struct bpf_sock *sk, u64 create)
{
    return histories.sk_storage_get(sk, 0, create);
}

/* Not 0 when they differ in any of these bits of the head, or in the address. */
ALF_INLINE u64 alf_differ(const struct alf_peer *one, const struct alf_peer *other, u64 bits)
{
    return ((one->head ^ other->head) & bits) | (one->half[0] ^ other->half[0]) | (one->half[1] ^ other->half[1]);
}

#define ALF_BUT_OUR_PORT (~0xffff0000ULL) /* connect() may come before the socket has a port. */
#define ALF_BUT_THEIR_PORT (~0xffffULL)
#define alf_is_within(since, time, now) ((since) && (now) < (since) + (time))
#define alf_asked_stamp(known, peer) (known)->asked[((peer)->head + (peer)->half[0] + (peer)->half[1]) * ALF_GOLDEN >> 52]

/* False for nearly every datagram that is no reply, which then needs no lookup. A port that only serves costs least. */
ALF_INLINE bool alf_may_be_expected(const struct alf_peers *known, const struct alf_peer *peer)
{
    const struct alf_asking *port = &known->asking[alf_our_port(peer)];

    if (known->attached_ns)
        return true;
    if (!port->ever)
        return false;
    u64 now = alf_stamp(known);
    return alf_is_fresh(alf_asked_stamp(known, peer), now) || (port->widely && alf_is_fresh(port->widely, now));
}

ALF_INLINE bool alf_is_pending(struct alf_peer *peer, u64 now)
{
    const u64 *until = flows.lookup(peer);

    return until && now < *until;
}

ALF_INLINE bool alf_was_asked_last(const struct alf_history *history, const struct alf_peer *peer, u64 now)
{
    return !alf_differ(&history->asked, peer, -1) && now < history->asked_ns + ALF_REPLY_TIME;
}

ALF_INLINE void alf_expect_reply(struct alf_peers *known, struct alf_history *history, struct alf_peer *peer, u64 now)
{
    u64 stamp = alf_stamp(known), until = now + ALF_REPLY_TIME, *earlier = flows.lookup(peer);
    struct alf_asking *port = &known->asking[alf_our_port(peer)];

    port->ever = true;
    alf_asked_stamp(known, peer) = stamp;
    if (alf_their_port(peer) == ALF_TFTP)
        port->widely = stamp;
    if (earlier)
        *earlier = until;
    else
        flows.update(peer, &until);
    history->asked = *peer;
    history->asked_ns = now;
}

/* A multicast address, or 255.255.255.255. `first` is the first half of an address. */
ALF_INLINE bool alf_is_group(bool ipv4, u64 first)
{
    return ipv4 ? (first & 0xf0) == 0xe0 || first == 0xffffffff : (first & 0xff) == 0xff;
}

/* The hook cannot see the routes. So a broadcast address is one that ends in ones, on a socket with SO_BROADCAST. */
ALF_INLINE void alf_expect_answers(struct alf_peers *known, struct alf_history *history, struct alf_peer *peer, u64 now)
{
    u64 address = __builtin_bswap32(peer->half[0]);
    u64 ones = history->may_broadcast ? 3 : alf_port_is_older(known, peer) ? 0xff : 0;
    struct alf_asking *port = &known->asking[alf_our_port(peer)];

    if (alf_is_group(alf_is_ipv4_peer(peer), peer->half[0])) {
        history->multicast_ns = now;
    } else if (alf_is_ipv4_peer(peer) && ones && (address & ones) == ones) {
        u64 place = alf_index(history->broadcasts++, ALF_SUBNETS);

        history->subnet[place].address = address;
        history->subnet[place].sent_ns = now;
    } else {
        return;
    }
    port->ever = true;
    port->widely = alf_stamp(known);
}

/* A datagram that has come in. */
struct alf_arrival {
    struct __sk_buff *skb;
    struct alf_peer peer;
    u64 connected;
};

/* Whether the sender may be on the link that a multicast went to. Nobody on the Internet has such an address. */
ALF_INLINE bool alf_is_nearby(const struct alf_peer *peer, u64 to)
{
    u64 from = peer->half[0];

    if (alf_is_group(alf_is_ipv4_peer(peer), to))
        return true;
    if (!alf_is_ipv4_peer(peer)) /* Our own /64, fc00::/7 and fe80::/10. */
        return from == to || (from & 0xfe) == 0xfc || (from & 0xc0ff) == 0x80fe;
    u64 network = __builtin_bswap16(from); /* Our own /16, and the private and link-local ones. */
    return (u16)from == (u16)to || network >> 8 == 10 || network >> 4 == 0xac1 || network == 0xc0a8 || network == 0xa9fe;
}

ALF_INLINE bool alf_answers_a_group(const struct alf_history *history, const struct alf_arrival *arrival, u64 now)
{
    const struct alf_peer *peer = &arrival->peer;
    u64 to = alf_is_ipv4_peer(peer) ? alf_load(arrival->skb, 16, 4) : alf_load(arrival->skb, 24, 8), found = 0;

    if (alf_is_within(history->multicast_ns, ALF_BRIEFLY, now) && alf_is_nearby(peer, to))
        return true;
    if (!alf_is_ipv4_peer(peer))
        return false;
    u64 theirs = __builtin_bswap32(peer->half[0]), ours = __builtin_bswap32(to);
#pragma unroll
    for (int i = 0; i < ALF_SUBNETS; i++) { /* Both ends are in that subnet. */
        u64 address = history->subnet[i].address, hosts = (address ^ (address + 1)) >> 1;

        found |= alf_at_most(((theirs ^ address) | (ours ^ address)) & ~hosts, 0) & alf_at_most(1, theirs ^ address) &
                 alf_at_most(now, history->subnet[i].sent_ns + ALF_BRIEFLY);
    }
    return found;
}

/* A socket that the connect hooks have not seen is older than the filter, or is a UDP-Lite one. */
ALF_INLINE bool alf_partner_is_client(struct alf_peers *known, struct alf_history *history, const struct alf_peer *peer)
{
    if (alf_differ(&history->partner, peer, ALF_BUT_OUR_PORT)) {
        history->partner_is_client = alf_port_is_older(known, peer) | (alf_recall(known, peer) & ALF_CLIENT);
        history->partner = *peer;
    }
    return history->partner_is_client;
}

enum {
    ALF_UNASKED,
    ALF_REPLY,
    ALF_GROUP_ANSWER, /* It may answer a broadcast or a multicast, and may as well be a client's. */
    ALF_EARLIER_CLIENT, /* It has come unasked to a socket that is older than the filter. */
};

/* A hardened verifier follows a NULL past a second test of it. So each step tests a socket's history once. */
u64 alf_step_consult_history(void *state)
{
    struct alf_arrival *arrival = state;
    struct alf_peer *peer = &arrival->peer;
    struct alf_peers *known = alf_peers();
    struct bpf_sock *sk = arrival->skb->sk;

    if (!known || !sk || !(sk = bpf_sk_fullsock(sk)))
        return ALF_UNASKED;
    struct alf_history *history = alf_history(sk, arrival->connected);
    if (!history)
        return ALF_UNASKED;
    if (arrival->connected)
        return alf_partner_is_client(known, history, peer) ? ALF_UNASKED : ALF_REPLY;
    u64 now = bpf_ktime_get_boot_ns();
    if (alf_was_asked_last(history, peer, now))
        return ALF_REPLY;
    /* A TFTP server answers from a new port. */
    if (alf_their_port(&history->asked) == ALF_TFTP && now < history->asked_ns + ALF_BRIEFLY &&
        !alf_differ(&history->asked, peer, ALF_BUT_THEIR_PORT))
        return ALF_REPLY;
    return alf_answers_a_group(history, arrival, now) ? ALF_GROUP_ANSWER : ALF_UNASKED;
}

u64 alf_step_recognise(void *state)
{
    struct alf_arrival *arrival = state;
    u64 zero = alf_unknown_zero(arrival->skb), found = alf_blur(ALF_CALL(consult_history, arrival), zero);

    if (found == ALF_REPLY || arrival->connected)
        return alf_blur(found, zero);
    u64 now = bpf_ktime_get_boot_ns();
    struct alf_peers *known = alf_peers();
    if (!known)
        return zero;
    if (known->attached_ns && now > known->attached_ns + ALF_REPLY_TIME)
        known->attached_ns = 0;
    if (alf_is_pending(&arrival->peer, now))
        found = ALF_REPLY;
    else if (!found && alf_is_settling(known, &arrival->peer, ALF_REPLY_TIME))
        found = ALF_EARLIER_CLIENT;
    return alf_blur(found, zero);
}

/* A datagram that the service is about to send, or a UDP connect(). */
struct alf_departure {
    struct bpf_sock *sk;
    struct alf_peer peer;
    u64 standing; /* ALF_HEARD and ALF_CLIENT. Neither, if the service is the one that asks. */
};

/* Whoever sent first decides. */
u64 alf_step_find_standing(void *state)
{
    struct alf_departure *departure = state;
    struct alf_peer *peer = &departure->peer;
    struct alf_peers *known = alf_peers();

    if (!known)
        return 0;
    if (alf_may_be_expected(known, peer)) {
        u64 now = bpf_ktime_get_boot_ns();
        const struct alf_history *history = alf_history(departure->sk, 0);

        if ((history && alf_was_asked_last(history, peer, now)) || alf_is_pending(peer, now))
            return 0;
    }
    u64 standing = alf_recall(known, peer);
    return alf_is_settling(known, peer, ALF_ANSWER_TIME) ? standing | ALF_CLIENT : standing;
}

/* These two give 0 when the kernel has no memory for the socket's history. */
u64 alf_step_note_datagram(void *state)
{
    struct alf_departure *departure = state;
    struct alf_peers *known = alf_peers();

    if (!known)
        return 0;
    if (departure->standing & ALF_CLIENT)
        alf_keep_client(known, &departure->peer);
    if (departure->standing & ALF_HEARD)
        return 1;
    struct alf_history *history = alf_history(departure->sk, 1);
    if (!history)
        return 0;
    u64 now = bpf_ktime_get_boot_ns();
    if (!departure->standing)
        alf_expect_reply(known, history, &departure->peer, now);
    alf_expect_answers(known, history, &departure->peer, now);
    return 1;
}

u64 alf_step_note_connect(void *state)
{
    struct alf_departure *departure = state;
    struct alf_history *history = alf_history(departure->sk, 1);

    if (!history)
        return 0;
    history->partner_is_client = departure->standing;
    history->partner = departure->peer;
    return 1;
}
