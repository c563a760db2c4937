/* Lets in whoever first knocks from the listed source ports, in order.
 *
 *     alfwrapper --set ports,0,7000 --set ports,1,8000 --set ports,2,9000 knocking.c PROGRAM
 */
#include "alfwrapper.h"
#pragma alfwrapper sequence ports

#define SECOND 1000000000ULL
#define TIME_TO_KNOCK (10 * SECOND)
#define TIME_OPEN (30 * SECOND)

struct index { u32 value; } __attribute__((packed));
struct portnumber { u16 value; } __attribute__((packed));
struct progress { u64 until; u64 heard; };

BPF_HASH(ports, struct index, struct portnumber, 1024);
/* Two maps, so that a flood of first knocks cannot push out a grant. */
BPF_TABLE("lru_hash", struct alf_address, struct progress, knocking, 65536);
BPF_TABLE("lru_hash", struct alf_address, u64, grants, 16384);

ALF_INLINE int port_at(u32 position)
{
    struct index key = {position};
    struct portnumber *port = ports.lookup(&key);

    return port ? port->value : -1;
}

int filter(struct __sk_buff *skb)
{
    struct alf_address from;

    if (alf_established(skb))
        return ALF_PASS;
    if (!alf_source(skb, &from))
        return ALF_DROP;

    u64 now = bpf_ktime_get_boot_ns(), *open_until = grants.lookup(&from);
    if (open_until && now < *open_until)
        return ALF_PASS;
    if (!alf_opening(skb))
        return ALF_DROP;

    int port = alf_source_port(skb);
    struct progress next = {now + TIME_TO_KNOCK, 1}, *so_far = knocking.lookup(&from);
    bool under_way = so_far && now < so_far->until;

    if (under_way && port == port_at(so_far->heard)) {
        next = (struct progress){so_far->until, so_far->heard + 1};
    } else if (port != port_at(0)) {
        if (under_way && port != port_at(so_far->heard - 1))
            knocking.delete(&from);
        return ALF_DROP;
    }
    if (port_at(next.heard) >= 0) {
        knocking.update(&from, &next);
    } else {
        now += TIME_OPEN;
        grants.update(&from, &now);
        knocking.delete(&from);
    }
    return ALF_DROP;
}
