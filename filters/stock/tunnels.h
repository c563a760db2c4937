/* The UDP ports of the kernel itself. WireGuard and VXLAN take their packets before a cgroup's program runs, so these
 * ports are judged when the kernel looks for the socket. There, a dropped packet is answered as by a closed port. */
#pragma once
#include "arriving.h"
#include "namespace.h"
#include "tally.h"

struct alf_tunnels_bytes { /* See peers.h. */
    u8 byte[ALF_TUNNELS_SIZE];
};

BPF_F_TABLE("array", int, struct alf_tunnels_bytes, tunnels, 1, BPF_F_MMAPABLE);

ALF_INLINE struct alf_tunnels *alf_tunnels(void)
{
    u64 first = 0;

    return (void *)tunnels.lookup((void *)&first);
}

/* The kernel's own sockets do not come here, so they are the ones that have no history when they are bound. */
int alf_entry_create(struct bpf_sock *sk)
{
    if (alf_is_called_elsewhere(sk))
        return 1;
    alf_check_pointer(sk);
    if (sk->protocol == ALF_PROTO_UDP)
        alf_history(sk, 1);
    return 1;
}

/* A tunnel starts to take packets only after this. */
int alf_entry_bound(struct bpf_sock *sk)
{
    struct alf_tunnels *known = alf_tunnels();

    if (known && sk->protocol == ALF_PROTO_UDP && !alf_is_called_elsewhere(sk) && !alf_history(sk, 0))
        known->bound[alf_index(2 * sk->src_port + (sk->family == ALF_AF_INET6), 2 * 65536)] = bpf_get_socket_cookie(sk);
    return 1;
}

ALF_INLINE bool alf_is_tunnel(u64 port)
{
    const struct alf_tunnels *known = alf_tunnels();
    u64 at = 2 * alf_index(port, 65536);

    return !known || known->bound[at] != known->gone[at] || known->bound[at + 1] != known->gone[at + 1];
}

/* As alf_passes() in verdict.h, for what can be told without the packet. MAC= cannot, so it lets nobody in. */
ALF_INLINE u64 alf_tunnel_reason(const struct alf_table *table, const struct alf_event *event, u64 ports)
{
    u64 listing = alf_interface_is_trusted(table, event->ifindex) ? ALF_TRUST : alf_listing(table, &event->source);
    const struct alf_rules *rules = table->rules;

    if (listing == ALF_TRUST)
        return 0;
    if (!alf_interface_matches(table, event->ifindex))
        return ALF_R_INTERFACE;
    if (rules->macs.count)
        return ALF_R_MAC;
    if (listing == ALF_DENY)
        return ALF_R_DENIED;
    if (listing == ALF_NOT_LISTED && !(ALF_KNOCKS && alf_granted(table, &event->source, true)))
        return ALF_R_UNLISTED;
    if (ALF_FLOW_RATE && rules->flow_rate_at && !alf_within_flow_rate(table, &event->source, false, ports))
        return ALF_R_RATE;
    return ALF_RATE && rules->rate_interval_ns && !alf_within_rate(table, &event->source, false, 1) ? ALF_R_RATE : 0;
}

int alf_entry_lookup(struct bpf_sk_lookup *packet)
{
    u64 port = packet->local_port;

    if (packet->protocol != ALF_PROTO_UDP || !alf_is_tunnel(port) || packet->ingress_ifindex == ALF_LOOPBACK_INDEX)
        return SK_PASS;
    struct alf_event event = {.source = {4, .word = {packet->remote_ip4}}, .ifindex = packet->ingress_ifindex};
    struct alf_table table;

    if (packet->family == ALF_AF_INET6) {
        const volatile u32 *word = packet->remote_ip6;

        event.source = (struct alf_address){6, .word = {word[0], word[1], word[2], word[3]}};
    }
    if (!alf_open(&table) || (ALF_SECTIONS && !alf_choose_section(&table, port + ALF_UDP)))
        return SK_DROP;
    u64 reason = alf_tunnel_reason(&table, &event, port << 16 | __builtin_bswap16(packet->remote_port));

    alf_report(&event, reason, port + ALF_UDP);
    if (reason && table.rules->dry_run)
        alf_tally(0, port + ALF_UDP, &event.source);
    return reason && !table.rules->dry_run ? SK_DROP : SK_PASS;
}
