/* Which network namespace a socket is in. The root cgroup has the sockets of all of them.
 *
 * Before Linux 6.15 an ingress program cannot ask for that. So it compares the socket's pointer to its namespace,
 * which is in the part of `struct sock` that all kernels lay out alike. Each new socket proves that this is so. */
#pragma once
#include "table.h"

enum { ALF_NAMESPACE_WORD = 6, ALF_COOKIE_WORD = 11, ALF_FLAGS_WORD = 12, ALF_SOCK_BROADCAST = 6 };

/* By its number, because BCC may put an older helper in place of the name. */
#define alf_read_kernel(to, from) ((long (*)(void *, u32, const void *))113)(to, sizeof(to), from)

BPF_ARRAY(home, struct alf_home, 1);

ALF_INLINE struct alf_home *alf_home(void)
{
    u64 first = 0;

    return home.lookup((void *)&first);
}

ALF_INLINE u64 alf_namespace_of(const void *sk)
{
    u64 word[ALF_NAMESPACE_WORD + 1];

    return alf_read_kernel(word, sk) ? 0 : word[ALF_NAMESPACE_WORD];
}

/* In doubt, a socket is ours, and is filtered. */
u64 alf_step_is_elsewhere(void *state)
{
    const struct __sk_buff *skb = state;
    const struct alf_home *ours = alf_home();
    u64 theirs = alf_namespace_of(skb->sk);

    return ours && ours->pointer && theirs && theirs != ours->pointer;
}

/* For the hooks that can ask. */
ALF_INLINE bool alf_is_called_elsewhere(void *hook)
{
    const struct alf_home *ours = alf_home();

    return !ours || bpf_get_netns_cookie(hook) != ours->cookie;
}

/* For a socket that is known to be ours. */
ALF_INLINE void alf_check_pointer(const void *sk)
{
    struct alf_home *ours = alf_home();

    if (ours && ours->pointer != alf_namespace_of(sk))
        ours->pointer = 0;
}

/* The loader runs this once, on a made-up packet, which the kernel gives a socket in the loader's namespace. */
int alf_entry_learn(struct __sk_buff *skb)
{
    struct alf_home *ours = alf_home();

    if (ours)
        ours->pointer = alf_namespace_of(skb->sk);
    return 0;
}

/* A service's filter hooks setsockopt() to learn this. On the root cgroup that hook would break calls of other kinds,
 * such as AF_ALG's. The cookie shows that the flags are where they are expected. */
ALF_INLINE bool alf_may_broadcast(struct bpf_sock_addr *call)
{
    u64 word[ALF_FLAGS_WORD + 1], cookie = bpf_get_socket_cookie(call);

    return !alf_read_kernel(word, call->sk) && word[ALF_COOKIE_WORD] == cookie &&
           word[ALF_FLAGS_WORD] >> ALF_SOCK_BROADCAST & 1;
}
