/* The stock rules on a cgroup: for every socket that its processes create, now or later.
 * `filter` sees what comes in, from the IP header on. The other entries see connect() and sendto().
 * All of them return 1 to let it through. */
#include "alfwrapper.h"

enum { ALF_PROTO_TCP = 6, ALF_PROTO_UDP = 17, ALF_PROTO_UDP_LITE = 136 };

struct alf_packet {
    struct __sk_buff *skb;
    u64 tcp, port;
    u64 transport; /* Where that header starts. It is found only for the rules that read it. */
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
#define alf_packet_source_port(packet) alf_read_source_port((packet)->skb, (packet)->transport)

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
#if ALF_OUTGOING
#include "stock/outgoing.h"
#endif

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

    struct alf_packet packet = {skb, protocol != ALF_PROTO_UDP, port};
    alf_read_source(skb, &packet.source);
    if ((!packet.tcp || ALF_KEYS || ALF_SOURCE_PORTS || ALF_RATE) && !(packet.transport = alf_transport_at(skb)))
        packet.source.version = 0; /* It counts as malformed. */

    struct alf_peer peer = {};
    if (!packet.tcp && packet.source.version) {
        peer = alf_peer(&packet.source, port, alf_packet_source_port(&packet));
        if (alf_is_reply(&peer, connected))
            return 1;
    }
    if (!alf_admits(&packet))
        return 0;
    if (peer.head)
        alf_note_client(&peer);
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
    if (!(to->half[0] | to->half[1])) { /* The kernel takes 0.0.0.0 and :: for this machine. */
        if (to->version == 4)
            to->half[0] = __builtin_bswap32(0x7f000001);
        else
            to->half[1] = __builtin_bswap64(1);
    }

    struct alf_peer peer = alf_peer(to, call->sk->src_port, port);
    if (udp && alf_is_client(&peer))
        return 1;
#if ALF_OUTGOING
    if (!alf_may_reach(to, port + (udp ? ALF_UDP : 0)))
        return 0;
#endif
    if (datagram)
        alf_expect_reply(&peer);
    return 1;
}

ALF_INLINE int alf_leaves4(struct bpf_sock_addr *call, bool datagram)
{
    struct alf_address to = {4, .half = {call->user_ip4}};

    return alf_leaves(call, &to, datagram);
}

ALF_INLINE int alf_leaves6(struct bpf_sock_addr *call, bool datagram)
{
    const volatile u32 *word = call->user_ip6;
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

#if ALF_OUTGOING
int alf_entry_connect4(struct bpf_sock_addr *call)
{
    return alf_leaves4(call, false);
}

int alf_entry_connect6(struct bpf_sock_addr *call)
{
    return alf_leaves6(call, false);
}
#endif
