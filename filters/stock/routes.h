/* Finds a source route in a packet that is leaving. It names a first hop that no connect or sendmsg hook has seen.
 * A socket option or a control message sets one, and neither needs privilege. */
#pragma once
#include "headers.h"

enum { ALF_END_OF_OPTIONS = 0, ALF_NO_OPTION = 1, ALF_LOOSE_ROUTE = 131, ALF_STRICT_ROUTE = 137, ALF_ROUTING = 43 };

/* Moves on, unless it is at a route. It has no branch, so the verifier follows the whole walk once. */
u64 alf_step_skip_option(void *state)
{
    struct alf_walk *walk = state;
    u64 option = alf_load(walk->skb, walk->at, 2), type = option & 0xff;
    u64 length = (alf_equal(type, ALF_END_OF_OPTIONS) & 40) | (alf_equal(type, ALF_NO_OPTION) & 1) |
                 (alf_at_most(2, type) & option >> 8 & 0xff);

    walk->at += alf_blur(length & ~alf_equal(type, ALF_LOOSE_ROUTE) & ~alf_equal(type, ALF_STRICT_ROUTE), walk->zero);
    return 0;
}

/* The same for the headers that the kernel may put before a routing header: hop-by-hop and destination options. */
u64 alf_step_skip_options_header(void *state)
{
    struct alf_walk *walk = state;
    u64 header = alf_load(walk->skb, walk->at, 2), skips = alf_equal(walk->next, 0) | alf_equal(walk->next, 60);

    walk->at += alf_blur(skips & ((header >> 8 & 0xff) * 8 + 8), walk->zero);
    walk->next = alf_blur(((skips & header) | (~skips & walk->next)) & 0xff, walk->zero);
    return 0;
}

u64 alf_step_has_route(void *skb)
{
    u64 zero = alf_unknown_zero(skb);

    if (alf_is_ipv4((struct __sk_buff *)skb)) {
        struct alf_walk walk = {skb, zero + 20, zero, zero};

#pragma unroll
        for (int i = 0; i < 40; i++)
            ALF_CALL(skip_option, &walk);
        return alf_blur(alf_at_most(walk.at + 1, (alf_load(skb, 0, 1) & 15) * 4), zero);
    }
    struct alf_walk walk = {skb, zero + 40, zero + alf_load(skb, 6, 1), zero};
    ALF_CALL(skip_options_header, &walk);
    ALF_CALL(skip_options_header, &walk);
    return alf_blur(alf_equal(walk.next, ALF_ROUTING), zero);
}
