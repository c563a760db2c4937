/* What a finished knock of any kind leaves behind. */
#pragma once
#include "addresses.h"

#define ALF_KNOCKS (ALF_SOURCE_PORTS || ALF_SEQUENCE || ALF_KEYS)

/* Only finished knocks write here, so no flood of half-finished ones evicts a grant. */
BPF_TABLE("lru_hash", struct alf_prefix, struct alf_grant, grants, 16384);

ALF_INLINE struct alf_prefix alf_grantee(const struct alf_table *table, const struct alf_address *address)
{
    u64 version = address->version;

    if (table->rules->wide)
        return (struct alf_prefix){ALF_HEAD(version, version == 4 ? 24 : 64), {alf_network(address, 0xffffff00).half[0]}};
    return (struct alf_prefix){ALF_HEAD(version, version == 4 ? 32 : 128), {address->half[0], address->half[1]}};
}

ALF_INLINE void alf_grant(const struct alf_table *table, const struct alf_address *address, u64 grantor)
{
    struct alf_prefix grantee = alf_grantee(table, address);
    struct alf_grant grant = {bpf_ktime_get_boot_ns() + table->rules->open_ns, grantor};

    grants.update(&grantee, &grant);
}

ALF_INLINE bool alf_granted(const struct alf_table *table, const struct alf_address *address, bool renew)
{
    struct alf_prefix grantee = alf_grantee(table, address);
    struct alf_grant *grant = grants.lookup(&grantee);

    if (!grant)
        return false;
    u64 now = bpf_ktime_get_boot_ns();
    /* The swap that removes a key revokes its grants in the same instant. */
    if (now >= grant->until || alf_find(table, &table->rules->grantors, grant->grantor) < 0)
        return false;
    if (renew)
        grant->until = now + table->rules->open_ns;
    return true;
}
