/* The work of IPAddressAllow= with IPAddressDeny=any, for IPv6: on every packet of a cgroup, in both directions,
 * one lookup of the other end's address in the kernel's LPM trie. */
#include <alfwrapper.h>

struct key { u32 length, word[4]; };

BPF_LPM_TRIE(entries, struct key, u64, 5000000);

int filter(struct __sk_buff *skb)
{
    struct key key = {128};

    if (skb->protocol != __builtin_bswap16(0x86dd) || bpf_skb_load_bytes(skb, EGRESS ? 24 : 8, key.word, 16))
        return 0;
    u64 *listed = entries.lookup(&key);

    return listed != NULL;
}
