/* What the live and the configured entries say of an address. */
#pragma once
#include "table.h"

enum alf_listing { ALF_NOT_LISTED, ALF_ALLOW, ALF_DENY };

struct alf_prefix {
    u64 head, half[2];
};

/* An LPM trie takes 32 bits of length, and then matches the rest: the version, and the address. */
#define ALF_HEAD(version, length) ((version) << 32 | (32 + (length)))

struct alf_entry {
    u64 allow_until, deny_until, length;
};

BPF_LPM_TRIE(live, struct alf_prefix, struct alf_entry, ALF_MAX_LIVE);

ALF_INLINE u64 alf_unexpired(u64 allow_until, u64 deny_until)
{
    u64 now = bpf_ktime_get_boot_ns();

    return now < deny_until ? ALF_DENY : now < allow_until ? ALF_ALLOW : ALF_NOT_LISTED;
}

ALF_INLINE u64 alf_live(const struct alf_address *address)
{
    struct alf_prefix key = {ALF_HEAD(address->version, 128), {address->half[0], address->half[1]}};

#pragma nounroll
    for (u64 depth = 0; depth <= ALF_MAX_NESTING; depth++) {
        const struct alf_entry *entry = live.lookup(&key);

        if (!entry)
            return ALF_NOT_LISTED;
        u64 listing = alf_unexpired(entry->allow_until, entry->deny_until);
        if (listing)
            return listing;
        /* An expired entry uncovers the one beneath. */
        key.head = ALF_HEAD(address->version, entry->length - 1);
    }
    return ALF_DENY;
}

/* The configured prefixes are flattened into sorted ranges that cover every address.
 * The leading bits pick a bucket: the few ranges that are left to search. */
struct alf_bucket {
    u32 first, count;
};

ALF_INLINE const struct alf_bucket *alf_bucket(const struct alf_table *table, const struct alf_ranges *ranges, u64 top)
{
    u64 number = top < ranges->base ? 0 : (top - ranges->base) >> ranges->shift;

    if (number > ranges->last_bucket)
        number = ranges->last_bucket;
    return alf_item(table, ranges->buckets_at + number * 8, 8);
}

/* All ones when a - b - borrow_in needs a borrow. */
ALF_INLINE u64 alf_borrow(u64 a, u64 b, u64 borrow_in)
{
    s64 sign = (~a & b) | (~(a ^ b) & (a - b + borrow_in));

    ALF_OPAQUE(sign);
    return sign >> 63;
}

/* `size` is a constant: 4 for IPv4, whose address is `high`, and 16 for IPv6. */
ALF_INLINE u64 alf_search(const struct alf_table *table, const struct alf_ranges *ranges, u64 size, u64 high, u64 low)
{
    const struct alf_bucket *bucket = alf_bucket(table, ranges, high);

    if (!bucket)
        return ALF_DENY;
    u64 at = bucket->first, left = bucket->count;
#pragma nounroll
    for (u64 step = 0; left > 1; step++) {
        u64 half = left / 2;
        const void *start = alf_item(table, ranges->starts_at + (at + half) * size, size);

        if (!start || step == 24) /* Five million entries make fewer than 2^24 ranges. */
            return ALF_DENY;
        if (size == 4)
            at += half & alf_at_most(*(const u32 *)start, high);
        else
            at += half & ~alf_borrow(high, ((const u64 *)start)[1], alf_borrow(low, *(const u64 *)start, 0));
        left -= half;
    }
    const u8 *tag = alf_item(table, ranges->tags_at + at, 1);
    return tag ? *tag >> 6 : ALF_DENY; /* The low bits name the rule, for `explain`. */
}

ALF_INLINE u64 alf_listing(const struct alf_table *table, const struct alf_address *address)
{
    u64 listing = alf_live(address);

    if (listing)
        return listing;
    if (address->version == 4)
        return alf_search(table, &table->rules->v4, 4, __builtin_bswap32(address->word[0]), 0);
    return alf_search(table, &table->rules->v6, 16, __builtin_bswap64(address->half[0]),
                      __builtin_bswap64(address->half[1]));
}

/* Cuts an IPv6 address to its /64, and an IPv4 one by a mask in host order. */
ALF_INLINE struct alf_address alf_network(const struct alf_address *address, u32 mask4)
{
    u64 mask = address->version == 4 ? __builtin_bswap32(mask4) : ~0ULL;

    ALF_OPAQUE(mask);
    return (struct alf_address){address->version, .half = {address->half[0] & mask}};
}
