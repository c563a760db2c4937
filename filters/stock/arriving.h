/* A packet as a cgroup's ingress program reads it, and what is known of a datagram's sender.
 * The including file defines ALF_ON_MACHINE. */
#pragma once
#include "headers.h"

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
    u64 reasons;          /* As bits, those for a drop that do not hold for it. The top three are defined below. */
    struct alf_address source;
};

#define alf_packet_source(packet, to) (*(to) = (packet)->source, (packet)->source.version)
#define alf_packet_is_tcp(packet) ((packet)->tcp)
#define alf_packet_port(packet) ((packet)->port)
#define alf_packet_socket_port alf_packet_port
#define alf_packet_ports(packet) ((packet)->ports)
#define alf_packet_source_port(packet) ((packet)->ports & 0xffff)
#define alf_hears_only_tokens() false

/* The packet passes although the rules have not admitted it, and its sender counts as a client although they have not.
 * These share `reasons`, because the stack is nearly full. */
#define ALF_EXCUSED (1ULL << 62)
#define ALF_KEEP (1ULL << 63)
#define ALF_FAULTED (1ULL << 61) /* On the machine: the rules have a reason to drop it, if only in a dry run. */

/* Whoever gets no further than the rate limit is a client. So is one that a broadcast lets in, or an echo would
 * count as a request and keep it in. */
ALF_INLINE u64 alf_packet_review(struct alf_packet *packet, u64 reason)
{
    u64 excused = -(packet->reasons >> reason & 1);

    packet->reasons |= (excused & ALF_EXCUSED) | ((excused | alf_equal(reason, ALF_R_RATE)) & ALF_KEEP);
    if (ALF_ON_MACHINE && reason & ~excused)
        packet->reasons |= ALF_FAULTED;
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

/* A raw socket gets only a copy of what may be another program's packet. */
ALF_INLINE u64 alf_rejectable_protocol(struct __sk_buff *skb)
{
    struct bpf_sock *sk = skb->sk;

    return sk && (sk = bpf_sk_fullsock(sk)) && sk->type != ALF_SOCK_RAW && alf_is_plain(sk->protocol) ? sk->protocol : 0;
}

#define alf_packet_ports_at(packet) ((packet)->transport)

#include "verdict.h"
#include "requests.h"

BPF_ARRAY(exempt, struct alf_exempt, 1);

ALF_INLINE u64 alf_is_exempt(const struct alf_exempt *ports, u64 slot)
{
    return ports->word[alf_index(slot / 64, 2 * ALF_UDP / 64)] >> slot % 64 & 1;
}

ALF_INLINE u64 alf_admits(struct alf_packet *packet)
{
    u64 first = 0;
    const struct alf_exempt *ports = exempt.lookup((void *)&first);

    if (!ports)
        return alf_late(false);
    if (alf_is_exempt(ports, packet->port + (packet->tcp ? 0 : ALF_UDP)))
        return alf_late(true);
    return ports->refuse ? alf_late(false) : alf_passes(packet);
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
