/* Interface=, TrustInterface= and MAC=. */
#pragma once
#include "search.h"

/* The hashes of each interface's name, by its index, and of its alternative names, by its index and their number from 1.
 * The keeper follows the changes. They are two maps because a client of the first release fills only `links`. */
BPF_F_TABLE("hash", u32, u64, links, 16384, BPF_F_NO_PREALLOC);
BPF_F_TABLE("hash", u64, u64, altnames, 16384, BPF_F_NO_PREALLOC);

struct alf_naming {
    struct alf_member name;
    const struct alf_rules *plain;
    u64 key, found;
};

/* Returns 0 at a name that is in the set, and after the last one. It looks in a hash table of the names in all
 * such sets, because a search for each name would be too much for the verifier. */
u64 alf_step_next_altname(void *state)
{
    struct alf_naming *naming = state;

    naming->key += 1ULL << 32;
    const u64 *hash = altnames.lookup(&naming->key);
    if (!hash)
        return 0;
    u64 wanted = *hash ^ naming->name.set->values_at;
    u64 at = naming->plain->names_at + (wanted & naming->plain->names_mask) * sizeof(struct alf_names);
    const struct alf_names *bucket = alf_item(naming->name.search.pages, at, sizeof(*bucket));

    if (!bucket)
        return 0;
#pragma unroll
    for (int i = 0; i < sizeof(*bucket) / sizeof(u64); i++)
        if (bucket->name[i] == wanted)
            return naming->found += 1, 0;
    return 1;
}

u64 alf_step_has_name(void *state)
{
    struct alf_naming *naming = state;
    struct alf_member *name = &naming->name;
    const u64 *hash = links.lookup((void *)&naming->key);

    if (!hash)
        return name->zero;
    name->search.low = *hash;
    if (name->search.low == name->set->first || (s64)ALF_CALL(find, name) >= 0)
        return name->zero + 1;
    naming->found = name->zero;
    ALF_REPEAT(ALF_ALTNAMES, next_altname, naming);
    return naming->found;
}

ALF_INLINE bool alf_interface_is_in(const struct alf_table *table, const struct alf_set *names, u64 ifindex)
{
    struct alf_naming naming;

    naming.key = alf_blur(ifindex, table->rules->zero);
    naming.plain = (const void *)table->first_page;
    naming.name.set = names;
    naming.name.zero = table->rules->zero;
    naming.name.search.pages = table->pages;
    return ALF_CALL(has_name, &naming);
}

ALF_INLINE bool alf_interface_matches(const struct alf_table *table, u64 ifindex)
{
    const struct alf_set *names = &table->rules->interfaces;

    return !ALF_INTERFACES || !names->count || alf_interface_is_in(table, names, ifindex);
}

ALF_INLINE bool alf_interface_is_trusted(const struct alf_table *table, u64 ifindex)
{
    const struct alf_set *names = &table->rules->trusted_interfaces;

    return ALF_TRUSTED_INTERFACES && names->count && alf_interface_is_in(table, names, ifindex);
}

#define ALF_NO_MAC (1ULL << 48)

ALF_INLINE u64 alf_read_mac(struct __sk_buff *skb)
{
    /* From the destination address to the IP header's eighth byte, placed so that the words fall right. */
    u64 link[3] = {}, network = 0;

    if (bpf_skb_load_bytes_relative(skb, 0, (u8 *)link + 2, 22, BPF_HDR_START_MAC) ||
        bpf_skb_load_bytes_relative(skb, 0, &network, 8, BPF_HDR_START_NET))
        return ALF_NO_MAC;
    /* On tun the link header is the IP header, whose bytes the sender picks. In a tunnel it is the
     * carrier's. So the IP header must come right behind an Ethernet header, and not be it. */
    if (link[2] != network || link[0] >> 16 == network << 16 >> 16 || link[1] >> 48 != skb->protocol)
        return ALF_NO_MAC;
    return link[1] << 16 >> 16;
}

u64 alf_step_read_mac(void *skb)
{
    return alf_read_mac(skb);
}

ALF_INLINE bool alf_mac_matches(const struct alf_table *table, struct __sk_buff *skb)
{
    if (!ALF_MACS || !table->rules->macs.count)
        return true;
    u64 mac = ALF_HARDENED ? ALF_CALL(read_mac, skb) : alf_read_mac(skb);

    return alf_find(table, &table->rules->macs, alf_blur(mac, table->rules->zero)) >= 0;
}
