/* On Docker's own cgroup. Its proxy shows every client to a container as the gateway, which the container trusts.
 * So a port there stays closed to other machines until its socket is listed, which is once it has the rules. */
#include "alfwrapper.h"

#define ALF_LOOPBACK_INDEX 1

BPF_F_TABLE("hash", u64, u64, opened, 262144, BPF_F_NO_PREALLOC); /* By the socket's cookie. */

int filter(struct __sk_buff *skb)
{
    const struct bpf_sock *sk = skb->sk;

    if (!sk)
        return 0;
    /* A UDP socket is in the state CLOSE until it connects. */
    if ((sk->state != BPF_TCP_LISTEN && sk->state != BPF_TCP_CLOSE) || skb->ingress_ifindex == ALF_LOOPBACK_INDEX)
        return 1;
    u64 cookie = bpf_get_socket_cookie(skb);
    return opened.lookup(&cookie) ? 1 : 0;
}
