/* The stock rules on a cgroup: for every socket that its processes create, now or later.
 * `filter` sees what comes in, from the IP header on. The other entries see connect() and sendto().
 * All of them return 1 to let it through. */
#include "alfwrapper.h"

enum { ALF_PROTO_TCP = 6, ALF_PROTO_UDP = 17, ALF_PROTO_UDP_LITE = 136 };
#define ALF_LOOPBACK4 __builtin_bswap32(0x7f000001)

struct alf_packet {
    struct __sk_buff *skb;
    u64 tcp, connected, port;
    u64 source_port, transport; /* Where that header starts. On TCP, both are found only for the rules that need them. */
    struct alf_address source;
};

/* In network order. With CAP_BPF alone, Linux 6.1 refuses narrow stores to the stack, so the variable is wide. */
ALF_INLINE u64 alf_load(struct __sk_buff *skb, u64 offset, u64 size)
{
    u64 value = 0;

    bpf_skb_load_bytes(skb, offset, &value, size);
    return value;
}

#define alf_packet_source(packet, to) (*(to) = (packet)->source, (packet)->source.version)
#define alf_packet_is_tcp(packet) ((packet)->tcp)
#define alf_packet_port(packet) ((packet)->port)
#define alf_packet_source_port(packet) ((packet)->source_port)
#define alf_hears_only_tokens() false

ALF_INLINE bool alf_packet_is_opening(const struct alf_packet *packet)
{
    return !packet->tcp || (alf_load(packet->skb, packet->transport + 13, 1) & 0x16) == 0x02;
}

ALF_INLINE u64 alf_packet_payload_at(const struct alf_packet *packet)
{
    return packet->transport + (packet->tcp ? alf_load(packet->skb, packet->transport + 12, 1) >> 4 << 2 : 8);
}

#include "stock/headers.h"
#include "stock/verdict.h"
#include "stock/peers.h"
#include "stock/outgoing.h"

BPF_ARRAY(exempt, struct alf_exempt, 1);

ALF_INLINE bool alf_admits(const struct alf_packet *packet)
{
    u64 first = 0, slot = packet->port + (packet->tcp ? 0 : ALF_UDP), word = slot / 64;
    const struct alf_exempt *ports = exempt.lookup((void *)&first);

    ALF_OPAQUE(word);
    if (ports && ports->word[word & (2 * ALF_UDP / 64 - 1)] >> slot % 64 & 1)
        return true;
    return ports && !ports->refuse && alf_passes(packet);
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

ALF_INLINE u64 alf_find_source_port(struct alf_packet *packet)
{
    u64 transport = alf_transport_at(packet->skb), zero = alf_unknown_zero(packet->skb);

    packet->source_port = alf_blur(alf_read_source_port(packet->skb, transport), zero);
    packet->transport = alf_blur(transport, zero);
    packet->source.version = alf_blur(transport ? packet->source.version : 0, zero); /* 0 counts as malformed. */
    return 0;
}

ALF_INLINE struct alf_peer alf_sender(const struct alf_packet *packet)
{
    return alf_peer(&packet->source, packet->port, packet->source_port);
}

#define alf_has_sender(packet) (!(packet)->tcp && (packet)->source.version)

ALF_INLINE u64 alf_answers_us(struct alf_packet *packet)
{
    struct alf_peer peer = alf_sender(packet);

    return alf_has_sender(packet) && alf_is_reply(&peer, packet->connected);
}

u64 alf_step_find_source(void *packet)
{
    return alf_find_source(packet);
}

u64 alf_step_find_source_port(void *packet)
{
    return alf_find_source_port(packet);
}

u64 alf_step_answers_us(void *packet)
{
    return alf_answers_us(packet);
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
    u64 port = sk->src_port;
    if (protocol != ALF_PROTO_TCP && protocol != ALF_PROTO_UDP) { /* An extension header, or another protocol. */
        if (!(sk = bpf_sk_fullsock(sk)))
            return 0;
        protocol = sk->protocol == ALF_PROTO_UDP_LITE ? ALF_PROTO_UDP : sk->protocol;
        /* Raw and ping sockets have no port to protect. The rest, such as SCTP, count as TCP. */
        if (sk->type == 3 || protocol == 1 || protocol == 58 || (protocol != ALF_PROTO_UDP && connected))
            return 1;
    }

    u64 zero = alf_unknown_zero(skb), tcp = alf_blur(protocol != ALF_PROTO_UDP, zero);
    struct alf_packet packet = {skb, tcp, alf_blur(connected, zero), alf_blur(port, zero), zero, zero};

    ALF_STAGE(find_source, &packet);
    if (!packet.tcp || ALF_KEYS || ALF_SOURCE_PORTS || ALF_RATE)
        ALF_STAGE(find_source_port, &packet);
    if (!packet.tcp && ALF_STAGE(answers_us, &packet))
        return 1;
    if (!alf_admits(&packet))
        return 0;
    if (alf_has_sender(&packet)) {
        struct alf_peer peer = alf_sender(&packet);

        alf_note_client(&peer);
    }
    return 1;
}

/* `datagram` tells sendto() from connect(). */
ALF_INLINE int alf_leaves(struct bpf_sock_addr *call, struct alf_address *to, bool datagram)
{
    u64 port = __builtin_bswap16(call->user_port), protocol = call->protocol;
    bool udp = protocol == ALF_PROTO_UDP || protocol == ALF_PROTO_UDP_LITE;

    /* A connected socket that sends control messages comes here too, with no address. Ping sockets connect. */
    if ((datagram && !port) || protocol == 1 || protocol == 58)
        return 1;
    if (to->version == 6 && alf_is_mapped(to))
        *to = (struct alf_address){4, .half = {to->half[1] >> 32}};
    if (!(to->half[0] | to->half[1])) { /* The reply will come from loopback. */
        if (to->version == 4)
            to->half[0] = ALF_LOOPBACK4;
        else
            to->half[1] = __builtin_bswap64(1);
    }

    struct alf_peer peer = alf_peer(to, call->sk->src_port, port);
    if (udp && alf_is_client(&peer))
        return 1;
    if (ALF_OUTGOING && !alf_may_reach(to, port + (udp ? ALF_UDP : 0)))
        return 0;
    if (datagram)
        alf_expect_reply(&peer);
    return 1;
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

int alf_entry_send4(struct bpf_sock_addr *call)
{
    return alf_leaves4(call, true);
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
