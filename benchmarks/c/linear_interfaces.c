/* The same baseline as linear_subnets.c, for ingress interfaces. */
#include <alfwrapper.h>

BPF_HASH(entries, u32, u32, ENTRIES);

int filter(struct __sk_buff *skb)
{
    u32 arrived_on = skb->ingress_ifindex;

#pragma unroll
    for (u32 i = 0; i < ENTRIES; i++) {
        u32 index = i;
        const u32 *ifindex = entries.lookup(&index);

        if (!ifindex)
            return ALF_DROP;
        if (*ifindex == arrived_on)
            return ALF_PASS;
    }
    return ALF_DROP;
}
