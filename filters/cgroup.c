/* The stock rules on a cgroup: for every socket that its processes create, now or later.
 * `filter` sees what comes in, from the IP header on. The other entries see what the service does.
 * All of them return 1 to let it through. docs/internals.md explains how UDP is treated.
 *
 * ALF_GUARD is on for a guard without outgoing rules. Like the socket filter that it stands in for, it judges every
 * datagram, and remembers nothing. */
#define ALF_ON_MACHINE 0
#define alf_is_left_alone(hook) false
#include "stock/calls.h"
#include "stock/routes.h"

int filter(struct __sk_buff *skb)
{
    struct bpf_sock *sk = skb->sk;

    if (!sk)
        return alf_late(0);
    u64 protocol = alf_next_header(skb), state = sk->state;
    bool connected = state != BPF_TCP_LISTEN && state != BPF_TCP_CLOSE;

    if (protocol == ALF_PROTO_TCP && connected)
        return alf_late(1);
    u64 port = sk->src_port, raw = false;
    /* An extension header, another protocol, or perhaps a raw socket, which has its protocol in place of a port. */
    if (!alf_is_plain(protocol) || port == protocol) {
        if (!(sk = bpf_sk_fullsock(sk)))
            return alf_late(0);
        protocol = sk->protocol == ALF_PROTO_UDP_LITE ? ALF_PROTO_UDP : sk->protocol;
        raw = sk->type == ALF_SOCK_RAW;
        /* Ping sockets and most raw ones have no port to protect. The rest, such as SCTP, count as TCP. */
        if (raw ? !alf_is_plain(protocol) : alf_is_icmp(protocol) || (protocol != ALF_PROTO_UDP && connected))
            return alf_late(1);
    }

    u64 zero = alf_unknown_zero(skb), is_connected = alf_blur(connected, zero);
    struct alf_packet packet; /* With no initialiser, which would store a source only to have it replaced. */

    packet.skb = skb;
    packet.tcp = alf_blur(protocol != ALF_PROTO_UDP, zero);
    packet.port = alf_blur(port, zero);
    packet.ports = packet.transport = packet.reasons = zero;
    raw = alf_blur(raw, zero);
    ALF_STAGE(find_source, &packet);
    if (!packet.tcp || raw || ALF_KEYS || ALF_SOURCE_PORTS || ALF_RATE || ALF_FLOW_RATE || ALF_REJECT)
        ALF_STAGE(find_ports, &packet);
    packet.port ^= (packet.port ^ packet.ports >> 16) & -raw;
    if (alf_remembers(&packet)) {
        u64 expectation = alf_blur(alf_expectation(&packet, is_connected), zero);

        if (expectation == ALF_REPLY)
            return alf_late(1);
        if (expectation)
            packet.reasons = alf_blur(expectation == ALF_GROUP_ANSWER ? alf_excuses(&packet) : ALF_KEEP, zero);
    }
    if (ALF_HARDENED)
        ALF_CALL(blur_packet, &packet);
    u64 passes = alf_admits(&packet);
    if (alf_remembers(&packet))
        alf_note_sender(&packet, passes);
    return passes ? 1 : 0;
}

/* A packet on its way out that no connect or sendmsg hook may have judged. Its fields are blurred. */
struct alf_leaving {
    struct alf_packet packet; /* Its `source` is the destination. */
    u64 protocol, is_routed, zero;
};

u64 alf_step_read_leaving(void *state)
{
    struct alf_leaving *leaving = state;
    struct __sk_buff *skb = leaving->packet.skb;
    u64 zero = leaving->zero, six = alf_at_most(1, skb->protocol ^ __builtin_bswap16(0x0800));

    leaving->packet.source.version = alf_blur(4 + (six & 2), zero);
    leaving->packet.source.half[0] = alf_blur((alf_load(skb, 16, 4) & ~six) | (alf_load(skb, 24, 8) & six), zero);
    leaving->packet.source.half[1] = alf_blur(alf_load(skb, 32, 8) & six, zero);
    return 0;
}

u64 alf_step_answers_over_udp_lite(void *state)
{
    struct alf_leaving *leaving = state;
    const struct alf_packet *packet = &leaving->packet;
    struct bpf_sock *sk = packet->skb->sk;

    if (!sk || !(sk = bpf_sk_fullsock(sk)))
        return leaving->zero;
    struct alf_departure departure = {sk, alf_peer(&packet->source, (packet->ports << 16 | packet->ports >> 16) & 0xffffffff)};
    departure.standing = alf_blur(ALF_CALL(find_standing, &departure), leaving->zero);
    return alf_blur(alf_is_answer(&departure), leaving->zero);
}

u64 alf_step_judge_leaving(void *state)
{
    const struct alf_leaving *leaving = state;
    u64 udp = alf_equal(leaving->protocol, ALF_PROTO_UDP) | alf_equal(leaving->protocol, ALF_PROTO_UDP_LITE);
    u64 slot = (leaving->packet.ports >> 16 & 0xffff) + (udp & ALF_UDP);

    return alf_may_reach(&leaving->packet.source, slot, leaving->is_routed);
}

/* Only with outgoing rules. It stops what the hooks above cannot see: a source route, and other protocols. */
ALF_INLINE bool alf_may_leave(struct __sk_buff *skb)
{
    struct bpf_sock *sk = skb->sk;

    if (!sk || !(sk = bpf_sk_fullsock(sk))) /* The kernel gives this hook a full socket. */
        return false;
    if (sk->type == ALF_SOCK_RAW)
        return true;
    u64 zero = alf_unknown_zero(skb);
    struct alf_leaving leaving = {{skb, zero, zero, zero, zero, zero}, zero + sk->protocol, zero, zero};

    leaving.is_routed = ALF_CALL(has_route, skb);
    if (!leaving.is_routed && (alf_is_plain(leaving.protocol) || alf_is_icmp(leaving.protocol)))
        return true;
    ALF_CALL(read_leaving, &leaving);
    ALF_CALL(find_ports, &leaving.packet);
    /* Only an INIT chunk opens an SCTP association. */
    if (!leaving.is_routed && leaving.protocol == ALF_PROTO_SCTP && alf_load(skb, leaving.packet.transport + 12, 1) != 1)
        return true;
    if (!leaving.is_routed && leaving.protocol == ALF_PROTO_UDP_LITE && ALF_CALL(answers_over_udp_lite, &leaving))
        return true;
    return ALF_CALL(judge_leaving, &leaving);
}

/* 0 for an IPv4 header with options. */
#define alf_plain_protocol(header) ((header)[0] == 0x45 ? (header)[9] : (header)[0] >> 4 == 6 ? (header)[6] : 0)

int alf_entry_egress(struct __sk_buff *skb)
{
    const u8 *header = alf_in_place(skb, 20);
    u64 protocol = 0;

    if (header) {
        protocol = alf_plain_protocol(header);
    } else {
        u64 start[2] = {};

        bpf_skb_load_bytes(skb, 0, start, sizeof(start));
        protocol = alf_plain_protocol((const u8 *)start);
    }
    return alf_is_plain(protocol) || alf_may_leave(skb);
}

int alf_entry_options(struct bpf_sockopt *call)
{
    struct alf_history *history;

    if (call->level == ALF_SOL_SOCKET && call->optname == ALF_SO_BROADCAST && (history = alf_history(call->sk, 1)))
        history->may_broadcast = 1;
    if (call->optlen > 4096) /* The hook gets only the first page. This makes the kernel use the caller's own value. */
        call->optlen = 0;
    return 1;
}
