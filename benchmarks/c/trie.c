/* The work of IPAddressAllow= with IPAddressDeny=any, or of IPAddressDeny= alone, as a socket filter:
 * one lookup in the kernel's LPM trie, on every packet. */
#include <alfwrapper.h>

struct key { u32 length, word[VERSION == 4 ? 1 : 4]; };

BPF_LPM_TRIE(entries, struct key, u64, 5000000);

int filter(struct __sk_buff *skb)
{
    struct key key = {8 * sizeof(key.word)};

    if (skb->protocol != __builtin_bswap16(VERSION == 4 ? 0x0800 : 0x86dd) ||
        bpf_skb_load_bytes_relative(skb, VERSION == 4 ? 12 : 8, key.word, sizeof(key.word), BPF_HDR_START_NET))
        return ALF_DROP;
    u64 *listed = entries.lookup(&key);

    return !!listed == ALLOW ? ALF_PASS : ALF_DROP;
}
