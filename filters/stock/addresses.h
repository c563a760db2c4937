/* What the live and the configured entries say of an address. */
#pragma once
#include "search.h"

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
BPF_ARRAY(any_live, u64, 1); /* Set before the first entry is added. Until then a packet is spared the trie. */

ALF_INLINE bool alf_any_live(void)
{
    u64 first = 0;
    const u64 *any = any_live.lookup((void *)&first);

    return !any || *any;
}

ALF_INLINE u64 alf_unexpired(u64 allow_until, u64 deny_until)
{
    u64 now = bpf_ktime_get_boot_ns();

    return now < deny_until ? ALF_DENY : now < allow_until ? ALF_ALLOW : ALF_NOT_LISTED;
}

struct alf_uncovering {
    struct alf_prefix key;
    u64 listing;
};

/* Gives 1 when the entry has expired, and the one beneath must be looked up. */
ALF_INLINE u64 alf_uncover(struct alf_uncovering *state)
{
    const struct alf_entry *entry = live.lookup(&state->key);

    state->listing = entry ? alf_unexpired(entry->allow_until, entry->deny_until) : ALF_NOT_LISTED;
    if (!entry || state->listing)
        return 0;
    state->listing = ALF_DENY; /* Should the steps run out. */
    u64 head = state->key.head >> 32;
    ALF_OPAQUE(head);
    state->key.head = ALF_HEAD(head, entry->length - 1);
    return 1;
}

u64 alf_step_4(void *state) /* ALF_UNCOVER */
{
    return alf_uncover(state);
}

ALF_INLINE u64 alf_live(const struct alf_address *address)
{
    if (!alf_any_live())
        return ALF_NOT_LISTED;
    struct alf_uncovering state = {{ALF_HEAD(address->version, 128), {address->half[0], address->half[1]}}};

    ALF_REPEAT(ALF_MAX_NESTING + 1, ALF_UNCOVER, &state);
    return state.listing;
}

/* The configured prefixes are flattened into sorted ranges that cover every address.
 * The leading bits pick a bucket: the few ranges that are left to search. */
struct alf_bucket {
    u32 first, count;
    u64 tags; /* Of the eight ranges from `first` on. A tag's low bits name the rule, for `explain`. */
};

ALF_INLINE const struct alf_bucket *alf_bucket(const struct alf_table *table, const struct alf_ranges *ranges, u64 top)
{
    u64 number = top < ranges->base ? 0 : (top - ranges->base) >> ranges->shift;

    if (number > ranges->last_bucket)
        number = ranges->last_bucket;
    u64 offset = ranges->buckets_at + number * sizeof(struct alf_bucket);
    return alf_within(alf_page(table, offset), offset, sizeof(struct alf_bucket));
}

/* `size` is 4 for an IPv4 address, which is all in `high`, or 16. */
ALF_INLINE u64 alf_configured(const struct alf_table *table, const struct alf_ranges *ranges, u64 size, u64 high, u64 low)
{
    const struct alf_bucket *bucket = alf_bucket(table, ranges, high);

    if (!bucket)
        return ALF_DENY;
    if (bucket->count == 1)
        return bucket->tags >> 6 & 3;

    u64 offset = ranges->starts_at + bucket->first * size;
    if (!ALF_HARDENED && bucket->count <= 8 && offset % ALF_PAGE <= ALF_PAGE - 8 * size) {
        /* Ranges past the bucket's own start above the address, so all eight can be searched. */
        u64 tags = bucket->tags, at = 0;
        const u8 *page = alf_page(table, offset);

        if (!page)
            return ALF_DENY;
        /* Asks for all their cache lines at once, where the search would wait for each in turn. */
        *(const volatile u8 *)alf_within(page, offset + size, size);
        *(const volatile u8 *)alf_within(page, offset + 7 * size, size);
#pragma unroll
        for (u64 half = 4; half; half /= 2)
            at |= half & alf_reached(alf_within(page, offset + (at + half) * size, size), size, high, low);
        return tags >> at * 8 >> 6 & 3;
    }

    struct alf_search search = {table->pages, ranges->starts_at, bucket->first, bucket->count, high, low};
    ALF_CALL(size == 4 ? ALF_SEARCH4 : ALF_SEARCH16, &search);
    const u8 *tag = alf_item(table->pages, ranges->tags_at + search.at, 1);
    return tag && search.left == 1 ? *tag >> 6 : ALF_DENY;
}

ALF_INLINE u64 alf_listing(const struct alf_table *table, const struct alf_address *address)
{
    u64 listing = alf_live(address);

    if (listing)
        return listing;
    if (address->version == 4)
        return alf_configured(table, &table->rules->v4, 4, __builtin_bswap32(address->word[0]), 0);
    return alf_configured(table, &table->rules->v6, 16, __builtin_bswap64(address->half[0]),
                          __builtin_bswap64(address->half[1]));
}

/* Cuts an IPv6 address to its /64, and an IPv4 one by a mask in host order. */
ALF_INLINE struct alf_address alf_network(const struct alf_address *address, u32 mask4)
{
    u64 mask = address->version == 4 ? __builtin_bswap32(mask4) : ~0ULL;

    ALF_OPAQUE(mask);
    return (struct alf_address){address->version, .half = {address->half[0] & mask}};
}
