/* What the live and the configured entries say of an address. */
#pragma once
#include "buckets.h"

/* The head of a `struct alf_prefix`. */
#define ALF_HEAD(version, length) ((version) << 32 | (32 + (length)))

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

u64 alf_step_uncover(void *state)
{
    return alf_uncover(state);
}

ALF_INLINE u64 alf_listed_in(const struct alf_table *table, const struct alf_ranges *v4, const struct alf_ranges *v6,
                             const struct alf_address *address)
{
    if (address->version == 4)
        return alf_configured(table, v4, 4, __builtin_bswap32(address->word[0]), 0);
    return alf_configured(table, v6, 8, __builtin_bswap64(address->half[0]), __builtin_bswap64(address->half[1]));
}

/* The verifier tries very many ways through a lookup. In a step that gives an unknown number,
 * they all end alike, so the rest of the filter is verified once rather than for each of them. */
struct alf_question {
    struct alf_table table;
    struct alf_address address;
};

u64 alf_step_look_up_live(void *state)
{
    const struct alf_question *question = state;
    const struct alf_address *address = &question->address;
    u64 zero = question->table.rules->zero;
    struct alf_uncovering found = {{alf_blur(ALF_HEAD(address->version, 128), zero), {address->half[0], address->half[1]}}};

    ALF_REPEAT(ALF_MAX_NESTING + 1, uncover, &found);
    return found.listing + zero;
}

ALF_INLINE u64 alf_look_up(const struct alf_table *table, const struct alf_address *address)
{
    return alf_listed_in(table, &table->rules->v4, &table->rules->v6, address) + table->rules->zero;
}

u64 alf_step_look_up(void *state)
{
    const struct alf_question *question = state;

    return alf_look_up(&question->table, &question->address);
}

/* A live entry comes before every configured one but Trust=. Root's filter makes no call until there are such entries. */
ALF_INLINE u64 alf_listing(const struct alf_table *table, const struct alf_address *address)
{
    struct alf_question question;

    if (ALF_HARDENED)
        question = (struct alf_question){*table, *address};
    u64 listing = ALF_HARDENED ? ALF_CALL(look_up, &question) : alf_look_up(table, address);

    if (listing != ALF_TRUST && alf_any_live()) {
        if (!ALF_HARDENED)
            question = (struct alf_question){*table, *address};
        listing = ALF_CALL(look_up_live, &question) ?: listing;
    }
    return alf_blur(listing, table->rules->zero);
}

/* Cuts an IPv6 address to its /64, and an IPv4 one by a mask in host order. */
ALF_INLINE struct alf_address alf_network(const struct alf_address *address, u32 mask4)
{
    u64 mask = address->version == 4 ? __builtin_bswap32(mask4) : ~0ULL;

    ALF_OPAQUE(mask);
    return (struct alf_address){address->version, .half = {address->half[0] & mask}};
}
