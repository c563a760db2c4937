/* Binary search in the table, without branches. */
#pragma once
#include "steps.h"
#include "table.h"

/* All ones when a <= b, for values below 2^63. A branch here would be mispredicted half the time. */
ALF_INLINE u64 alf_at_most(u64 a, u64 b)
{
    s64 difference = a - b - 1;

    ALF_OPAQUE(difference);
    return difference >> 63;
}

/* A binary search: `left` items from `at` on may still be the last one that is not above the value. */
struct alf_search {
    void *pages;
    u64 items_at, at, left, high, low;
};

/* All ones when a - b - borrow_in needs a borrow. */
ALF_INLINE u64 alf_borrow(u64 a, u64 b, u64 borrow_in)
{
    s64 sign = (~a & b) | (~(a ^ b) & (a - b + borrow_in));

    ALF_OPAQUE(sign);
    return sign >> 63;
}

/* Halves what is left, and gives 0 when that is one item. `size` is 4 for a value in `high`, or 16. */
ALF_INLINE u64 alf_halve(struct alf_search *search, u64 size)
{
    u64 half = search->left / 2;
    const u64 *item = alf_item(search->pages, search->items_at + (search->at + half) * size, size);

    if (!item)
        return 0;
    if (size == 16)
        search->at += half & ~alf_borrow(search->high, item[1], alf_borrow(search->low, item[0], 0));
    else
        search->at += half & alf_at_most(*(const u32 *)item, search->high);
    search->left -= half;
    return search->left / 2;
}

u64 alf_step_0(void *search) /* ALF_HALVE4 */
{
    return alf_halve(search, 4);
}

u64 alf_step_1(void *search) /* ALF_HALVE16 */
{
    return alf_halve(search, 16);
}

/* Five million entries make fewer than 2^24 ranges. */
u64 alf_step_2(void *search) /* ALF_SEARCH4 */
{
    ALF_REPEAT(24, ALF_HALVE4, search);
    return 0;
}

u64 alf_step_3(void *search) /* ALF_SEARCH16 */
{
    ALF_REPEAT(24, ALF_HALVE16, search);
    return 0;
}

/* The position of a value in a sorted set of 16-byte items, or -1. */
ALF_INLINE s64 alf_find(const struct alf_table *table, const struct alf_set *set, u64 value)
{
    struct alf_search search = {table->pages, set->values_at, 0, set->count, 0, value};

    if (!search.left)
        return -1;
    ALF_CALL(ALF_SEARCH16, &search);
    const u64 *found = alf_item(table->pages, search.items_at + search.at * 16, 16);
    return found && *found == search.low ? search.at : -1;
}
