/* What the configured entries say of an address. alfwrapper/bpf/buckets.py writes this part of the table.
 *
 * The prefixes are flattened into sorted ranges that cover every address. A range's tag is a byte:
 * its listing in the top two bits, and below them the rule, for `explain`.
 *
 * An address's top is all of an IPv4 one, or the first half of an IPv6 one. Its leading bits pick a
 * bucket, which holds its ranges itself, so that most lookups wait for memory only once. A bucket
 * has 16 slots as wide as a top, and repeats its last range to fill them. A slot is a range's tag,
 * and above that the top of its start, less the first byte, which the whole bucket shares.
 *
 * Two kinds of bucket also have a spill, which is their ranges' whole starts and then their tags: a
 * crowded one, and one with a range that starts inside an IPv6 /64. All that lies outside the buckets
 * shares an outer one at each end, which is crowded as soon as it has two ranges.
 *
 * A bucket's first range starts before the bucket, so its slot has room for a `struct alf_spill`. */
#pragma once
#include "search.h"

ALF_INLINE u64 alf_read(const u8 *slot, u64 size)
{
    return size == 4 ? *(const u32 *)slot : *(const u64 *)slot;
}

/* The last slot whose start is not above the key. */
ALF_INLINE u64 alf_slot(const u8 *slot, u64 size, u64 key)
{
#pragma unroll
    for (u64 half = ALF_SLOTS / 2 * size; half >= size; half /= 2) {
        u64 start = alf_read(slot + half, size) >> 8;

        if (!ALF_HARDENED) {
            slot += half & alf_at_most(start, key);
            ALF_OPAQUE(slot);
        } else if (start <= key) { /* A variable offset would get a long guard against speculation. */
            slot += half;
            ALF_OPAQUE(slot);
        }
    }
    return alf_read(slot, size);
}

ALF_INLINE const void *alf_bucket(const struct alf_table *table, const struct alf_ranges *ranges, u64 size, u64 top)
{
    u64 number = top >> ranges->shift;

    if (number < ranges->base)
        number = 0;
    else
        number = 1 + (number - ranges->base < ranges->inner ? number - ranges->base : ranges->inner);
    u64 offset = ranges->buckets_at + number * ALF_SLOTS * size;
    return alf_within(alf_page(table, offset), offset, ALF_SLOTS * size);
}

/* `size` is that of a top: 4 or 8. */
ALF_INLINE u64 alf_configured(const struct alf_table *table, const struct alf_ranges *ranges, u64 size, u64 top, u64 low)
{
    const struct alf_spill *bucket = alf_bucket(table, ranges, size, top);

    if (!bucket)
        return ALF_DENY;
    u64 head = bucket->first_and_tag;
    /* A hardened verifier would walk the search anew for each way through the slots, so there it is one or the other. */
    if ((u8)head != ALF_CROWDED && !(ALF_HARDENED && size == 8 && bucket->count)) {
        u64 key = top & ((1ULL << (8 * size - 8)) - 1), slot = alf_slot((const u8 *)bucket, size, key);

        if (ALF_HARDENED || size == 4 || !bucket->count || slot >> 8 != key)
            return slot >> 6 & 3;
    }

    u64 zero = table->rules->zero, width = size == 4 ? 4 : 16, starts_at = ranges->spills_at + (head >> 8) * width;
    u64 tags_at = alf_blur(starts_at + bucket->count * width, zero);
    struct alf_search search = alf_new_search(table->pages, starts_at, bucket->count, top, low, zero);
    if (size == 4)
        ALF_CALL(search4, &search);
    else
        ALF_CALL(search16, &search);
    u64 offset = tags_at + search.at;
    const u8 *tag = alf_within(alf_page(table, offset), offset, 1);
    return tag && search.left == 1 ? *tag >> 6 : ALF_DENY;
}
