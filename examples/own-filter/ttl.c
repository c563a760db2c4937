/* Lets in packets whose TTL or hop limit is high enough.
 * Every router lowers it, so only a neighbour's packet can arrive with 255. */
#include "alfwrapper.h"

BPF_ARRAY(least_ttl, u32, 1);

int filter(struct __sk_buff *skb)
{
    int first = 0;
    u32 *least = least_ttl.lookup(&first);
    u32 ttl;

    if (alf_established(skb))
        return ALF_PASS;
    if (load_byte(skb, ALF_NETWORK) >> 4 == 4)
        ttl = load_byte(skb, ALF_NETWORK + 8);
    else
        ttl = load_byte(skb, ALF_NETWORK + 7);
    return least && ttl >= *least ? ALF_PASS : ALF_DROP;
}
