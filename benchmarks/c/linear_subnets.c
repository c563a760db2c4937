/* A baseline in the manner of Scholz et al.: IPv6 subnets in a hash map by index,
 * tried in turn in an unrolled loop, on every packet. */
#include <alfwrapper.h>

struct subnet { u64 high, low, length; };

BPF_HASH(entries, u32, struct subnet, ENTRIES);

ALF_INLINE u64 load_long(struct __sk_buff *skb, int at)
{
    return (u64)load_word(skb, at) << 32 | load_word(skb, at + 4);
}

int filter(struct __sk_buff *skb)
{
    if (load_byte(skb, ALF_NETWORK) >> 4 != 6)
        return ALF_DROP;
    u64 high = load_long(skb, ALF_NETWORK + 8), low = load_long(skb, ALF_NETWORK + 16);

#pragma unroll
    for (u32 i = 0; i < ENTRIES; i++) {
        u32 index = i;
        const struct subnet *subnet = entries.lookup(&index);

        if (!subnet)
            return ALF_DROP;
        if (subnet->length <= 64 ? !((high ^ subnet->high) >> (64 - subnet->length))
                                 : high == subnet->high && !((low ^ subnet->low) >> (128 - subnet->length)))
            return ALF_PASS;
    }
    return ALF_DROP;
}
