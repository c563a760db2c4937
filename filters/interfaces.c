/* Lets in what arrives on the listed interfaces.
 *
 *     alfwrapper --set interfaces,0,lo --set interfaces,1,eth0 interfaces.c PROGRAM
 *
 * The names are looked up once, at the start. --interface follows them.
 */
#include "alfwrapper.h"

struct index { u32 value; } __attribute__((packed));
struct interface { u32 ifindex; } __attribute__((packed));

BPF_F_TABLE("hash", struct interface, struct index, interfaces, 65536, BPF_F_NO_PREALLOC);

int filter(struct __sk_buff *skb)
{
    struct interface arrived_on = {skb->ingress_ifindex};

    return alf_established(skb) || interfaces.lookup(&arrived_on) ? ALF_PASS : ALF_DROP;
}
