/* The least that any address rule must do: it reads the source, and looks nothing up. */
#include <alfwrapper.h>

BPF_HASH(entries, u32, u32, 1);

int filter(struct __sk_buff *skb)
{
    struct alf_address source;

    return alf_source(skb, &source) == PASSES ? ALF_PASS : ALF_DROP;
}
