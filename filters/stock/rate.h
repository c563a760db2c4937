/* Rate=N/PERIOD: a source may spend N at once, and earns them back evenly. */
#pragma once
#include "addresses.h"

/* When each source will have earned everything back. The least recent source makes room. */
BPF_TABLE("lru_hash", struct alf_address, u64, rates, 65536);

ALF_INLINE bool alf_within_rate(const struct alf_table *table, const struct alf_address *address)
{
    struct alf_address source = alf_network(address, 0xffffffff);
    u64 now = bpf_ktime_get_boot_ns(), interval = table->rules->rate_interval_ns, first = now + interval;
    u64 *rested = rates.lookup(&source);

    if (!rested)
        return !rates.update(&source, &first);
    if (*rested < now)
        *rested = now;
    if (*rested > now + table->rules->rate_period_ns) /* A debt from a slower rate, before a reload. */
        *rested = now + table->rules->rate_period_ns;
    if (*rested + interval > now + table->rules->rate_period_ns)
        return false;
    __sync_fetch_and_add(rested, interval);
    return true;
}
