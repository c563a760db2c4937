/* Lets in the listed subnets and nobody else.
 *
 *     alfwrapper --set allow6,0,2001:db8::/32 --set allow4,0,192.0.2.0/24 subnets.c PROGRAM
 */
#include "alfwrapper.h"

struct index { u32 value; } __attribute__((packed));
struct prefix4 { u32 length; u32 word[1]; } __attribute__((packed));
struct prefix6 { u32 length; u32 word[4]; } __attribute__((packed));

BPF_LPM_TRIE(allow4, struct prefix4, struct index, 5000000);
BPF_LPM_TRIE(allow6, struct prefix6, struct index, 5000000);

int filter(struct __sk_buff *skb)
{
    struct alf_address from;

    if (alf_established(skb))
        return ALF_PASS;
    if (!alf_source(skb, &from))
        return ALF_DROP;
    if (from.version == 4) {
        struct prefix4 key = {32, {from.word[0]}};
        return allow4.lookup(&key) ? ALF_PASS : ALF_DROP;
    }
    struct prefix6 key = {128, {from.word[0], from.word[1], from.word[2], from.word[3]}};
    return allow6.lookup(&key) ? ALF_PASS : ALF_DROP;
}
