/* The safe reads, at an offset that the verifier cannot know. */
#include "alfwrapper_read.h"
int filter(struct __sk_buff *skb)
{
    int at = load_word(skb, 8);
    return alf_read16(skb, at) == load_half(skb, at) && alf_read8(skb, ALF_NETWORK) > 0 ? ALF_PASS : ALF_DROP;
}
