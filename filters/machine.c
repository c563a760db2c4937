/* The machine's filter, on the root cgroup. It closes the ports of one network namespace, but for those whose
 * programs have filters of their own. The entries return 1 to let a packet or a call through.
 * It reads kernel memory, so it is never hardened. */
#define ALF_ON_MACHINE 1
#define ALF_LOOPBACK_INDEX 1
#include "stock/namespace.h"

ALF_INLINE bool alf_is_left_alone(struct bpf_sock_addr *hook);

#include "stock/calls.h"
#include "stock/openings.h"
#include "stock/tunnels.h"

enum { ALF_DNS = 53, ALF_DHCP_SERVER = 67, ALF_DHCP_CLIENT = 68, ALF_DHCP6_CLIENT = 546, ALF_DHCP6_SERVER = 547 };
enum { ALF_SSDP = 1900, ALF_MDNS = 5353, ALF_LLMNR = 5355 };

/* Until when each bridge counts as a local one, by its index. The keeper renews that. */
BPF_F_TABLE("hash", u32, u64, bridges, 16384, BPF_F_NO_PREALLOC);
/* Marks the sockets on which root's keepers hear signed knocks. Their own filter drops everything. */
BPF_SK_STORAGE(hearing, u64);

u64 alf_step_note_broadcast(void *state)
{
    struct bpf_sock_addr *call = state;
    struct alf_history *history;

    if (alf_may_broadcast(call) && (history = alf_history(call->sk, 1)))
        history->may_broadcast = 1;
    return 0;
}

/* A request from another namespace must not open the same port here. */
ALF_INLINE bool alf_is_left_alone(struct bpf_sock_addr *hook)
{
    if (alf_is_called_elsewhere(hook))
        return true;
    ALF_CALL(note_broadcast, hook);
    return false;
}

#define alf_is_link_local(first) (((first) & 0xc0ff) == 0x80fe) /* From the first half of an IPv6 address. */

/* Some providers send DHCPv6 replies from a global address, but only a neighbour can reach a link-local one. */
ALF_INLINE bool alf_is_lease(const struct alf_packet *packet)
{
    if (packet->tcp)
        return false;
    if (packet->source.version == 4)
        return packet->ports == (ALF_DHCP_CLIENT << 16 | ALF_DHCP_SERVER);
    return packet->port == ALF_DHCP6_CLIENT && alf_is_link_local(alf_load(packet->skb, 24, 8));
}

ALF_INLINE bool alf_is_from_guest(const struct alf_packet *packet)
{
    u64 port = packet->port, ifindex = packet->skb->ingress_ifindex;

    if (port != ALF_DNS && (packet->tcp || (port != ALF_DHCP_SERVER && port != ALF_DHCP6_SERVER)))
        return false;
    const u64 *until = bridges.lookup((void *)&ifindex);
    return until && bpf_ktime_get_boot_ns() < *until;
}

/* Routers pass on neither these groups nor a link-local source, and they lower the hop limit. */
ALF_INLINE bool alf_is_discovery(const struct alf_packet *packet)
{
    struct __sk_buff *skb = packet->skb;
    struct alf_table table;

    if ((packet->port != ALF_MDNS && packet->port != ALF_LLMNR && packet->port != ALF_SSDP) || packet->tcp ||
        !alf_open(&table) || !table.rules->discovery)
        return false;
    if (packet->source.version == 4) {
        u64 to = __builtin_bswap32(alf_load(skb, 16, 4));

        return to >> 8 == 0xe00000 || to == 0xeffffffa || alf_load(skb, 8, 1) == 255;
    }
    return alf_load(skb, 24, 2) == 0x02ff || alf_is_link_local(packet->source.half[0]) || alf_load(skb, 7, 1) == 255;
}

ALF_INLINE bool alf_hears_tokens(const struct alf_packet *packet)
{
    struct bpf_sock *sk = packet->skb->sk;

    return !packet->tcp && sk && (sk = bpf_sk_fullsock(sk)) && hearing.sk_storage_get(sk, 0, 0);
}

#define ALF_NO_OPENING 1 /* Only bans decide, although no filter has opened the port. It is the root cgroup's id. */

/* 0 if the machine's rules decide. */
u64 alf_step_find_exemption(void *state)
{
    struct alf_packet *packet = state;
    u64 zero = alf_unknown_zero(packet->skb);

    packet->reasons = alf_blur(alf_is_discovery(packet) << ALF_R_UNLISTED, zero);
    return alf_blur(alf_is_from_guest(packet) || alf_hears_tokens(packet) ? ALF_NO_OPENING : 0, zero);
}

/* As a step, its stack would come on top of that of the rules. This way the two share theirs. */
ALF_INLINE bool alf_escapes_bans(const struct alf_packet *packet, u64 opening)
{
    struct alf_visit visit = {.question.address = packet->source, .slot = alf_packet_slot(packet), .opening = opening};

    visit.ifindex = ALF_CALL(is_elsewhere, packet->skb) ? 0 : packet->skb->ingress_ifindex;
    visit.ifindex = alf_blur(visit.ifindex, alf_unknown_zero(packet->skb));
    u64 standing = alf_standing_of(&visit);

    if (standing == ALF_WELCOME)
        return true;
    struct alf_event event = {.source = packet->source, .ifindex = visit.ifindex};
    alf_report(&event, ALF_R_DENIED, visit.slot);
    if (ALF_REJECT && standing == ALF_BANNED_AND_REFUSED)
        alf_refuse(packet);
    return standing == ALF_BANNED_IN_DRY_RUN;
}

u64 alf_step_tally_packet(void *state)
{
    const struct alf_packet *packet = state;

    alf_tally(bpf_skb_cgroup_id(packet->skb), alf_packet_slot(packet), &packet->source);
    return 0;
}

/* For a port that is left to another filter. That one knows its own replies. */
ALF_INLINE bool alf_passes_opening(struct alf_packet *packet, u64 opening)
{
    packet->reasons = 0;
    return !alf_any_live() || alf_escapes_bans(packet, opening);
}

ALF_INLINE bool alf_passes_rules(struct alf_packet *packet, u64 connected)
{
    if (!packet->tcp) {
        u64 zero = alf_unknown_zero(packet->skb), expectation = alf_blur(alf_expectation(packet, connected), zero);

        if (expectation == ALF_REPLY) {
            packet->reasons = ALF_EXCUSED; /* Its sender is no client. */
            return true;
        }
        if (expectation)
            packet->reasons |= alf_blur(expectation == ALF_GROUP_ANSWER ? alf_excuses(packet) : ALF_KEEP, zero);
    }
    if (!alf_passes(packet))
        return false;
    if (packet->reasons & ALF_FAULTED)
        ALF_CALL(tally_packet, packet);
    return true;
}

ALF_INLINE u64 alf_opening_of(const struct alf_packet *packet, u64 is_elsewhere)
{
    struct alf_opener opener = {packet->skb, alf_packet_slot(packet), is_elsewhere};

    return ALF_CALL(find_opening, &opener);
}

int filter(struct __sk_buff *skb)
{
    struct bpf_sock *sk = skb->sk;

    if (!sk)
        return 0;
    u64 protocol = alf_next_header(skb), state = sk->state;
    bool connected = state != BPF_TCP_LISTEN && state != BPF_TCP_CLOSE;

    if ((protocol == ALF_PROTO_TCP && connected) || skb->ingress_ifindex == ALF_LOOPBACK_INDEX)
        return 1;
    u64 port = sk->src_port;
    /* As in cgroup.c. But a raw socket has no port, and whoever may open one can read the link itself. */
    if (!alf_is_plain(protocol) || port == protocol) {
        if (!(sk = bpf_sk_fullsock(sk)))
            return 0;
        protocol = sk->protocol == ALF_PROTO_UDP_LITE ? ALF_PROTO_UDP : sk->protocol;
        if (sk->type == ALF_SOCK_RAW || alf_is_icmp(protocol) || (protocol != ALF_PROTO_UDP && connected))
            return 1;
    }

    u64 zero = alf_unknown_zero(skb), is_connected = alf_blur(connected, zero);
    struct alf_packet packet = {skb, alf_blur(protocol != ALF_PROTO_UDP, zero), alf_blur(port, zero), zero, zero, zero};
    u64 is_elsewhere = alf_blur(ALF_CALL(is_elsewhere, skb), zero);

    if (is_elsewhere && !alf_any_live())
        return 1;
    u64 opening = alf_blur(alf_opening_of(&packet, is_elsewhere), zero);

    ALF_CALL(find_source, &packet);
    if (ALF_REJECT)
        ALF_CALL(find_ports, &packet);
    if (is_elsewhere)
        return !opening || alf_passes_opening(&packet, opening);
    if (!ALF_REJECT && (!packet.tcp || ALF_KEYS || ALF_SOURCE_PORTS || ALF_RATE || ALF_FLOW_RATE))
        ALF_CALL(find_ports, &packet);
    if (!opening && alf_is_lease(&packet))
        return 1;
    ALF_CALL(blur_packet, &packet);
    opening = alf_blur(opening ?: ALF_CALL(find_exemption, &packet), zero);
    bool passes = opening ? alf_passes_opening(&packet, opening) : alf_passes_rules(&packet, is_connected);

    if (!packet.tcp)
        alf_note_sender(&packet, passes);
    return passes ? 1 : 0;
}
