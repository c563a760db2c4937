/* What a dry run of the machine's rules would have dropped, by port and cgroup. */
#pragma once
#include "table.h"

BPF_TABLE("lru_hash", struct alf_tally_key, struct alf_tally, tallies, 4096);
BPF_ARRAY(no_tally, struct alf_tally, 1); /* All zeros. There is no room for that on the stack. */

ALF_INLINE void alf_tally(u64 cgroup, u64 slot, const struct alf_address *source)
{
    struct alf_tally_key key = {cgroup, slot};
    struct alf_tally *tally = tallies.lookup(&key);

    if (!tally) {
        u64 first = 0;

        if ((tally = no_tally.lookup((void *)&first)))
            tallies.insert(&key, tally);
        if (!(tally = tallies.lookup(&key)))
            return;
    }
    __sync_fetch_and_add(&tally->packets, 1);
#pragma unroll
    for (int i = 0; i < sizeof(tally->source) / sizeof(*source); i++) {
        struct alf_address *known = &tally->source[i];

        if (!known->version)
            *known = *source;
        if (!((known->version ^ source->version) | (known->half[0] ^ source->half[0]) | (known->half[1] ^ source->half[1])))
            return;
    }
    tally->has_more = true;
}
