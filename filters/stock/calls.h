/* The hooks on connect(), sendmsg() and bind(). The including file defines alf_is_left_alone(hook). */
#pragma once
#include "arriving.h"
#include "outgoing.h"
#include "token_ports.h"

/* An answer needs no outgoing rule. Since a crowd can make a stranger look like a client, the incoming rules must agree. */
ALF_INLINE bool alf_is_answer(const struct alf_departure *departure)
{
    if (!(departure->standing & ALF_HEARD))
        return false;
    u64 first = 0, port = alf_our_port(&departure->peer);
    const struct alf_exempt *ports = exempt.lookup((void *)&first);
    struct alf_candidate candidate = {.question.address = alf_address_of(&departure->peer), .port = port};

    return ports && (alf_is_exempt(ports, port + ALF_UDP) || ALF_CALL(could_be_client, &candidate));
}

/* A connect() or a sendto(). Its fields are blurred, and each stage is a step, or a hardened verifier would walk the
 * rules once for each way of writing the destination. */
struct alf_call {
    struct alf_departure departure;
    u64 udp, zero;
};

u64 alf_step_normalise(void *state)
{
    struct alf_call *call = state;
    struct alf_peer *peer = &call->departure.peer;
    struct alf_address to = alf_address_of(peer);

    if (to.version == 6 && alf_is_mapped(&to))
        to = (struct alf_address){4, .half = {to.half[1] >> 32}};
    if (!(to.half[0] | to.half[1])) { /* The reply will come from loopback. */
        if (to.version == 4)
            to.half[0] = ALF_LOOPBACK4;
        else
            to.half[1] = __builtin_bswap64(1);
    }
    peer->head = alf_blur(to.version << 32 | (peer->head & 0xffffffff), call->zero);
    peer->half[0] = alf_blur(to.half[0], call->zero);
    peer->half[1] = alf_blur(to.half[1], call->zero);
    return 0;
}

u64 alf_step_judge_call(void *state)
{
    const struct alf_call *call = state;
    const struct alf_peer *peer = &call->departure.peer;
    struct alf_address to = alf_address_of(peer);

    return alf_blur(alf_may_reach(&to, alf_their_port(peer) + (call->udp & ALF_UDP), false), call->zero);
}

/* `datagram` tells sendto() from connect(). */
ALF_INLINE int alf_leaves(struct bpf_sock_addr *hook, const struct alf_address *to, bool datagram)
{
    u64 port = __builtin_bswap16(hook->user_port), protocol = hook->protocol;
    u64 udp = alf_equal(protocol, ALF_PROTO_UDP) | alf_equal(protocol, ALF_PROTO_UDP_LITE);

    /* A connected socket that sends control messages comes here too, with no address. Ping sockets connect. */
    if ((datagram && !port) || alf_is_icmp(protocol) || !(udp || ALF_OUTGOING))
        return 1;
    if (alf_is_left_alone(hook))
        return 1;
    struct bpf_sock *sk = hook->sk;
    u64 zero = alf_zero_from(port << 48 | port << 32 | hook->user_family);
    struct alf_call call = {{sk, alf_peer(to, (u64)sk->src_port << 16 | port), zero}, alf_blur(udp, zero), zero};
    struct alf_departure *departure = &call.departure;

    ALF_CALL(normalise, &call);
    if (call.udp)
        departure->standing = alf_blur(ALF_CALL(find_standing, departure), call.zero);
    if (ALF_OUTGOING && !alf_blur(alf_is_answer(departure), call.zero) && !ALF_CALL(judge_call, &call))
        return 0;
    if (call.udp && datagram)
        ALF_CALL(note_datagram, departure);
    /* Without its history, a socket for a client could later pass for one of the service's own. */
    return !call.udp || datagram || ALF_CALL(note_connect, departure) || !departure->standing;
}

/* For 0.0.0.0 and ::, the kernel may pick any address of this machine, such as the one that the socket is bound to.
 * Outgoing rules judge them as loopback, so these two make that the real destination. */
ALF_INLINE int alf_leaves4(struct bpf_sock_addr *call, bool datagram)
{
    if (ALF_OUTGOING && !call->user_ip4)
        call->user_ip4 = ALF_LOOPBACK4;
    struct alf_address to = {4, .half = {call->user_ip4}};

    return alf_leaves(call, &to, datagram);
}

ALF_INLINE int alf_leaves6(struct bpf_sock_addr *call, bool datagram)
{
    volatile u32 *word = call->user_ip6;

    if (ALF_OUTGOING && !(word[0] | word[1] | word[3])) {
        if (!word[2])
            word[3] = __builtin_bswap32(1);
        else if (word[2] == __builtin_bswap32(0xffff))
            word[3] = ALF_LOOPBACK4;
    }
    struct alf_address to = {6, .half = {word[0] | (u64)word[1] << 32, word[2] | (u64)word[3] << 32}};

    return alf_leaves(call, &to, datagram);
}

/* The kernel names the address of an IPv6 socket's IPv4 peer on every send, although connect() has judged it. */
ALF_INLINE bool alf_is_for_mapped_peer(const struct bpf_sock_addr *call)
{
    const volatile struct bpf_sock *sk = call->sk;

    return sk->state == BPF_TCP_ESTABLISHED && sk->family == ALF_AF_INET6 && sk->dst_port == call->user_port &&
           !(sk->dst_ip6[0] | sk->dst_ip6[1] | (sk->dst_ip6[2] ^ __builtin_bswap32(0xffff)) | (sk->dst_ip6[3] ^ call->user_ip4));
}

int alf_entry_send4(struct bpf_sock_addr *call)
{
    return alf_is_for_mapped_peer(call) || alf_leaves4(call, true);
}

int alf_entry_send6(struct bpf_sock_addr *call)
{
    return alf_leaves6(call, true);
}

int alf_entry_connect4(struct bpf_sock_addr *call)
{
    return alf_leaves4(call, false);
}

int alf_entry_connect6(struct bpf_sock_addr *call)
{
    return alf_leaves6(call, false);
}

int alf_entry_bind(struct bpf_sock_addr *call)
{
    if (call->protocol == ALF_PROTO_UDP && !alf_is_left_alone(call))
        alf_claim_port(call);
    return 1;
}
