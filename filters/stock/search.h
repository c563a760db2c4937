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

/* Blurred, so that a hardened verifier follows each step once, whichever way led to the search. */
ALF_INLINE struct alf_search alf_new_search(void *pages, u64 items_at, u64 count, u64 high, u64 low, u64 zero)
{
    if (!ALF_HARDENED)
        return (struct alf_search){pages, items_at, 0, count, high, low};
    return (struct alf_search){
        pages, alf_blur(items_at, zero), zero, alf_blur(count, zero), alf_blur(high, zero), alf_blur(low, zero),
    };
}

/* All ones when a - b - borrow_in needs a borrow. */
ALF_INLINE u64 alf_borrow(u64 a, u64 b, u64 borrow_in)
{
    s64 sign = (~a & b) | (~(a ^ b) & (a - b + borrow_in));

    ALF_OPAQUE(sign);
    return sign >> 63;
}

/* All ones when an item is not above the value. `size` is 4 for a value in `high`, or 16. */
ALF_INLINE u64 alf_reached(const u64 *item, u64 size, u64 high, u64 low)
{
    if (size == 4)
        return alf_at_most(*(const u32 *)item, high);
    if (!ALF_HARDENED && high != item[1]) /* Nearly always, so this branch is predicted, and halves the arithmetic. */
        return ~alf_borrow(high, item[1], 0);
    return ~alf_borrow(high, item[1], alf_borrow(low, item[0], 0));
}

ALF_INLINE u64 alf_offset(const struct alf_search *search, u64 size, u64 ahead)
{
    return search->items_at + (search->at + ahead) * size;
}

/* Halves what is left, and gives 0 when that is one item. `page` holds the middle one. */
ALF_INLINE u64 alf_halve_in(struct alf_search *search, u64 size, const u8 *page)
{
    u64 half = search->left / 2;
    const u64 *item = alf_within(page, alf_offset(search, size, half), size);

    if (!item)
        return 0;
    search->at += half & alf_reached(item, size, search->high, search->low);
    search->left -= half;
    return search->left / 2;
}

ALF_INLINE u64 alf_halve(struct alf_search *search, u64 size)
{
    u64 number = alf_offset(search, size, search->left / 2) / ALF_PAGE;

    return alf_halve_in(search, size, bpf_map_lookup_elem(search->pages, &number));
}

u64 alf_step_halve4(void *search)
{
    return alf_halve(search, 4);
}

u64 alf_step_halve16(void *search)
{
    return alf_halve(search, 16);
}

/* Five million entries make fewer than 2^24 ranges. */
ALF_INLINE u64 alf_search(struct alf_search *search, u64 size)
{
#if ALF_HARDENED
    /* A step too many changes nothing, so only every third result is tested. That keeps the filter small. */
#define ALF_HALVE(search) (size == 4 ? ALF_CALL(halve4, search) : ALF_CALL(halve16, search))
#pragma unroll
    for (int i = 0; i < 24 / 3; i++)
        if (ALF_HALVE(search), ALF_HALVE(search), !ALF_HALVE(search))
            break;
#else
    u64 open_page = -1, at = search->at, left = search->left; /* These stay in registers, so no step waits for a store. */
    const u8 *page = NULL;

#pragma nounroll
    for (u64 step = 0; step < 24; step++) {
        u64 number = (search->items_at + (at + left / 2) * size) / ALF_PAGE;

        if (number != open_page) /* Most searches stay in one page, and a call costs more than a step. */
            page = bpf_map_lookup_elem(search->pages, &number);
        open_page = number;
        struct alf_search own = {NULL, search->items_at, at, left, search->high, search->low};
        u64 more = alf_halve_in(&own, size, page);

        at = own.at;
        left = own.left;
        if (!more)
            break;
    }
    search->at = at;
    search->left = left;
#endif
    return 0;
}

u64 alf_step_search4(void *search)
{
    return alf_search(search, 4);
}

u64 alf_step_search16(void *search)
{
    return alf_search(search, 16);
}

/* The search is part of it, because behind a user's filter the steps have little stack of their own. */
struct alf_member {
    const struct alf_set *set;
    u64 zero;
    struct alf_search search; /* The caller fills in `pages`, and the value as `low`. */
};

/* A step, because several rules need it, and there is no room for a copy in each. */
u64 alf_step_find(void *state)
{
    struct alf_member *member = state;
    struct alf_search *search = &member->search;
    const struct alf_set *set = member->set;

    if (set->count < 2)
        return -1;
    *search = alf_new_search(search->pages, set->values_at, set->count, 0, search->low, member->zero);
    ALF_CALL(search16, search);
    const u64 *found = alf_item(search->pages, search->items_at + search->at * 16, 16);
    return found && *found == search->low ? search->at : -1;
}

/* The position of a value in a sorted set of 16-byte items, or -1. */
ALF_INLINE s64 alf_find(const struct alf_table *table, const struct alf_set *set, u64 value)
{
    struct alf_member member;

    if (value == set->first)
        return 0;
    member.set = set;
    member.zero = table->rules->zero;
    member.search.pages = table->pages;
    member.search.low = value;
    return ALF_CALL(find, &member);
}
