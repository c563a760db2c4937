/* Rate=N/PERIOD: a source may spend N at once, and earns them back evenly. */
#pragma once
#include "addresses.h"

/* When each source will have earned everything back. The least recent source makes room. */
BPF_TABLE("lru_hash", struct alf_address, u64, rates, 65536);

ALF_INLINE bool alf_within_rate(const struct alf_table *table, const struct alf_address *address, u64 count)
{
    struct alf_address source = alf_network(address, 0xffffffff);
    u64 now = bpf_ktime_get_boot_ns(), cost = count * table->rules->rate_interval_ns, first = now + cost;
    u64 latest = now + table->rules->rate_period_ns;

    source.version |= (u64)table->rules->section << 8; /* Each section has a budget of its own. */
    u64 *rested = rates.lookup(&source);
    if (!rested)
        return first <= latest && !rates.update(&source, &first);
    if (*rested < now)
        *rested = now;
    if (*rested > latest) /* A debt from a slower rate, before a reload. */
        *rested = latest;
    if (*rested + cost > latest)
        return false;
    __sync_fetch_and_add(rested, cost);
    return true;
}
