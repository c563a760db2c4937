/* The stock rules on a cgroup: for every socket that its processes create, now or later.
 * `filter` sees what comes in, from the IP header on. The other entries see what the service does.
 * All of them return 1 to let it through. docs/architecture.md explains how UDP is treated.
 *
 * ALF_GUARD is on for a guard without outgoing rules. Like the socket filter that it stands in for, it judges every
 * datagram, and remembers nothing. */
#include "stock/headers.h"

enum { ALF_PROTO_TCP = 6, ALF_PROTO_UDP = 17, ALF_PROTO_SCTP = 132, ALF_PROTO_UDP_LITE = 136, ALF_SOCK_RAW = 3 };
enum { ALF_AF_INET6 = 10 };
#define alf_is_plain(protocol) ((protocol) == ALF_PROTO_TCP || (protocol) == ALF_PROTO_UDP)
#define alf_is_udp(protocol) ((protocol) == ALF_PROTO_UDP || (protocol) == ALF_PROTO_UDP_LITE)
#define alf_is_icmp(protocol) ((protocol) == 1 || (protocol) == 58)
#define ALF_LOOPBACK4 __builtin_bswap32(0x7f000001)

struct alf_packet {
    struct __sk_buff *skb;
    u64 tcp, port;
    u64 ports, transport; /* Where that header starts. On TCP, both are found only for the rules that need them. */
    u64 reasons;          /* As bits, those for a drop that do not hold for it. The top two are defined below. */
    struct alf_address source;
};

#define alf_packet_source(packet, to) (*(to) = (packet)->source, (packet)->source.version)
#define alf_packet_is_tcp(packet) ((packet)->tcp)
#define alf_packet_port(packet) ((packet)->port)
#define alf_packet_ports(packet) ((packet)->ports)
#define alf_packet_source_port(packet) ((packet)->ports & 0xffff)
#define alf_hears_only_tokens() false

/* The packet passes although the rules have not admitted it, and its sender counts as a client although they have not.
 * These share `reasons`, because the stack is nearly full. */
#define ALF_EXCUSED (1ULL << 62)
#define ALF_KEEP (1ULL << 63)

/* Whoever gets no further than the rate limit is a client. So is one that a broadcast lets in, or an echo would
 * count as a request and keep it in. */
ALF_INLINE u64 alf_packet_review(struct alf_packet *packet, u64 reason)
{
    u64 excused = -(packet->reasons >> reason & 1);

    packet->reasons |= (excused & ALF_EXCUSED) | ((excused | alf_equal(reason, ALF_R_RATE)) & ALF_KEEP);
    return reason & ~excused;
}

ALF_INLINE bool alf_packet_is_opening(const struct alf_packet *packet)
{
    return !packet->tcp || (alf_load(packet->skb, packet->transport + 13, 1) & 0x16) == 0x02;
}

ALF_INLINE u64 alf_packet_payload_at(const struct alf_packet *packet)
{
    return packet->transport + (packet->tcp ? alf_load(packet->skb, packet->transport + 12, 1) >> 4 << 2 : 8);
}

#include "stock/verdict.h"
#include "stock/requests.h"
#include "stock/outgoing.h"
#include "stock/routes.h"
#include "stock/token_ports.h"

BPF_ARRAY(exempt, struct alf_exempt, 1);

ALF_INLINE u64 alf_is_exempt(const struct alf_exempt *ports, u64 slot)
{
    return ports->word[alf_index(slot / 64, 2 * ALF_UDP / 64)] >> slot % 64 & 1;
}

ALF_INLINE bool alf_admits(struct alf_packet *packet)
{
    u64 first = 0;
    const struct alf_exempt *ports = exempt.lookup((void *)&first);

    return ports && (alf_is_exempt(ports, packet->port + (packet->tcp ? 0 : ALF_UDP)) || (!ports->refuse && alf_passes(packet)));
}

/* Each stage fills in some of the packet, blurred. For a hardened verifier it is also a step, so that nothing else
 * is carried over from the many ways through it. */
#define ALF_STAGE(name, packet) (ALF_HARDENED ? ALF_CALL(name, packet) : alf_##name(packet))

ALF_INLINE u64 alf_find_source(struct alf_packet *packet)
{
    struct alf_address source;
    u64 zero = alf_unknown_zero(packet->skb);

    alf_read_source(packet->skb, &source);
    packet->source.version = alf_blur(source.version, zero);
    packet->source.half[0] = alf_blur(source.half[0], zero);
    packet->source.half[1] = alf_blur(source.half[1], zero);
    return 0;
}

ALF_INLINE u64 alf_find_ports(struct alf_packet *packet)
{
    u64 transport = alf_transport_at(packet->skb), zero = alf_unknown_zero(packet->skb);

    packet->ports = alf_blur(alf_read_ports(packet->skb, transport), zero);
    packet->transport = alf_blur(transport, zero);
    packet->source.version = alf_blur(transport ? packet->source.version : 0, zero); /* 0 counts as malformed. */
    return 0;
}

u64 alf_step_find_source(void *packet)
{
    return alf_find_source(packet);
}

u64 alf_step_find_ports(void *packet)
{
    return alf_find_ports(packet);
}

/* What the tests so far have shown of a packet would make a hardened verifier walk the rules once for each outcome. */
u64 alf_step_blur_packet(void *state)
{
    struct alf_packet *packet = state;
    u64 zero = alf_unknown_zero(packet->skb);

    packet->tcp = alf_blur(packet->tcp, zero);
    packet->port = alf_blur(packet->port, zero);
    packet->ports = alf_blur(packet->ports, zero);
    packet->transport = alf_blur(packet->transport, zero);
    packet->reasons = alf_blur(packet->reasons, zero);
    packet->source.version = alf_blur(packet->source.version, zero);
    return 0;
}

#define alf_address_of(peer) ((struct alf_address){(peer)->head >> 32, .half = {(peer)->half[0], (peer)->half[1]}})

/* A banned peer's datagram is left to the rules, where only Trust= lets it in. */
u64 alf_step_is_banned(void *state)
{
    const struct alf_peer *peer = state;
    struct alf_question question = {.address = alf_address_of(peer)};

    return !alf_open(&question.table) || ALF_CALL(look_up_live, &question) == ALF_DENY;
}

/* One of ALF_UNASKED and the others. */
ALF_INLINE u64 alf_expectation(const struct alf_packet *packet, u64 connected)
{
    const struct alf_peers *known = alf_peers();
    struct alf_peer peer = alf_peer(&packet->source, packet->ports);

    if (!known || !(connected || alf_may_be_expected(known, &peer)) || !packet->source.version)
        return ALF_UNASKED;
    struct alf_arrival arrival = {packet->skb, peer, connected};
    u64 found = ALF_CALL(recognise, &arrival);
    return found && found != ALF_EARLIER_CLIENT && alf_any_live() && ALF_CALL(is_banned, &arrival.peer) ? ALF_UNASKED : found;
}

/* A server may well get a client's datagram just after it has asked a group. So there, explicit rules still hold. */
ALF_INLINE u64 alf_excuses(const struct alf_packet *packet)
{
    u64 explicit = 1 << ALF_R_DENIED | 1 << ALF_R_INTERFACE | 1 << ALF_R_MAC;

    return 1 << ALF_R_UNLISTED | (explicit & alf_at_most(ALF_FIRST_EPHEMERAL_PORT, packet->port));
}

u64 alf_step_keep_client(void *peer)
{
    struct alf_peers *known = alf_peers();

    if (known)
        alf_keep_client(known, peer);
    return 0;
}

ALF_INLINE void alf_note_sender(const struct alf_packet *packet, bool passes)
{
    if (passes && !(packet->reasons & ALF_EXCUSED)) {
        struct alf_peers *known = alf_peers();
        struct alf_peer peer = alf_peer(&packet->source, packet->ports);

        if (known)
            alf_note_heard(known, &peer);
    } else if (packet->reasons & ALF_KEEP) {
        struct alf_peer peer = alf_peer(&packet->source, packet->ports);

        ALF_CALL(keep_client, &peer);
    }
}

ALF_INLINE bool alf_remembers(const struct alf_packet *packet)
{
    if (ALF_GUARD)
        return false;
    u64 tcp = packet->tcp;
    ALF_OPAQUE(tcp); /* Or the two tests become one, and the switch cuts nothing off. */
    return !tcp;
}

int filter(struct __sk_buff *skb)
{
    struct bpf_sock *sk = skb->sk;

    if (!sk)
        return 0;
    u64 protocol = alf_next_header(skb), state = sk->state;
    bool connected = state != BPF_TCP_LISTEN && state != BPF_TCP_CLOSE;

    if (protocol == ALF_PROTO_TCP && connected)
        return 1;
    u64 port = sk->src_port, raw = false;
    /* An extension header, another protocol, or perhaps a raw socket, which has its protocol in place of a port. */
    if (!alf_is_plain(protocol) || port == protocol) {
        if (!(sk = bpf_sk_fullsock(sk)))
            return 0;
        protocol = sk->protocol == ALF_PROTO_UDP_LITE ? ALF_PROTO_UDP : sk->protocol;
        raw = sk->type == ALF_SOCK_RAW;
        /* Ping sockets and most raw ones have no port to protect. The rest, such as SCTP, count as TCP. */
        if (raw ? !alf_is_plain(protocol) : alf_is_icmp(protocol) || (protocol != ALF_PROTO_UDP && connected))
            return 1;
    }

    u64 zero = alf_unknown_zero(skb), tcp = alf_blur(protocol != ALF_PROTO_UDP, zero);
    u64 is_connected = alf_blur(connected, zero);
    struct alf_packet packet = {skb, tcp, alf_blur(port, zero), zero, zero, zero};

    raw = alf_blur(raw, zero);
    ALF_STAGE(find_source, &packet);
    if (!packet.tcp || raw || ALF_KEYS || ALF_SOURCE_PORTS || ALF_RATE || ALF_FLOW_RATE)
        ALF_STAGE(find_ports, &packet);
    packet.port ^= (packet.port ^ packet.ports >> 16) & -raw;
    if (alf_remembers(&packet)) {
        u64 expectation = alf_blur(alf_expectation(&packet, is_connected), zero);

        if (expectation == ALF_REPLY)
            return 1;
        if (expectation)
            packet.reasons = alf_blur(expectation == ALF_GROUP_ANSWER ? alf_excuses(&packet) : ALF_KEEP, zero);
    }
    if (ALF_HARDENED)
        ALF_CALL(blur_packet, &packet);
    bool passes = alf_admits(&packet);
    if (alf_remembers(&packet))
        alf_note_sender(&packet, passes);
    return passes ? 1 : 0;
}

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

int alf_entry_bind(struct bpf_sock_addr *call)
{
    if (call->protocol == ALF_PROTO_UDP)
        alf_claim_port(call);
    return 1;
}
