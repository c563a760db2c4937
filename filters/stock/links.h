/* Interface=, TrustInterface= and MAC=. */
#pragma once
#include "search.h"

#if ALF_INTERFACES || ALF_TRUSTED_INTERFACES
/* By each interface's index, the hashes of its name and of its alternative names. The keeper follows the changes.
 * They are two maps because a client of the first release gets this filter from the broker, and fills only `links`. */
#define ALF_ALTNAMES 5
struct alf_altnames {
    u64 name[ALF_ALTNAMES]; /* The unused ones are zero. */
};
BPF_F_TABLE("hash", u32, u64, links, 16384, BPF_F_NO_PREALLOC);
BPF_F_TABLE("hash", u32, struct alf_altnames, altnames, 16384, BPF_F_NO_PREALLOC);

/* Returns 0 for a name that is in the set, and for an unused one. */
u64 alf_step_other_name(void *state)
{
    const struct alf_member *name = state;

    return name->value && name->value != name->set->first && (s64)ALF_CALL(find, state) < 0;
}

ALF_INLINE bool alf_interface_is_in(const struct alf_table *table, const struct alf_set *names, u64 ifindex)
{
    const u64 *main = links.lookup((void *)&ifindex);

    if (!main)
        return false;
    struct alf_member name = {table->pages, names, *main};
    if (!ALF_CALL(other_name, &name))
        return name.value;
    const struct alf_altnames *others = altnames.lookup((void *)&ifindex);
    if (!others)
        return false;
#pragma unroll
    for (int i = 0; i < ALF_ALTNAMES; i++) {
        name.value = others->name[i];
        if (!ALF_CALL(other_name, &name))
            return name.value;
    }
    return false;
}
#endif

#if ALF_INTERFACES
#define alf_interface_matches(table, ifindex) \
    (!(table)->rules->interfaces.count || alf_interface_is_in(table, &(table)->rules->interfaces, ifindex))
#else
#define alf_interface_matches(table, ifindex) true
#endif

#if ALF_TRUSTED_INTERFACES
#define alf_interface_is_trusted(table, ifindex) \
    ((table)->rules->trusted_interfaces.count && alf_interface_is_in(table, &(table)->rules->trusted_interfaces, ifindex))
#else
#define alf_interface_is_trusted(table, ifindex) false
#endif

#if ALF_MACS
ALF_INLINE bool alf_mac_matches(const struct alf_table *table, struct __sk_buff *skb)
{
    if (!table->rules->macs.count)
        return true;
    /* From the destination address to the IP header's eighth byte, placed so that the words fall right. */
    u64 link[3] = {}, network = 0;

    if (bpf_skb_load_bytes_relative(skb, 0, (u8 *)link + 2, 22, BPF_HDR_START_MAC) ||
        bpf_skb_load_bytes_relative(skb, 0, &network, 8, BPF_HDR_START_NET))
        return false;
    /* On tun the link header is the IP header, whose bytes the sender picks. In a tunnel it is the
     * carrier's. So the IP header must come right behind an Ethernet header, and not be it. */
    if (link[2] != network || link[0] >> 16 == network << 16 >> 16 || link[1] >> 48 != skb->protocol)
        return false;
    return alf_find(table, &table->rules->macs, link[1] << 16 >> 16) >= 0;
}
#else
#define alf_mac_matches(table, skb) true
#endif
