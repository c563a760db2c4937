/* The configured rules: one block of memory, swapped whole on a reload.
 * alfwrapper/loading/table.py writes it. Fields that end in _at are offsets into it.
 *
 * With CAP_BPF alone, Linux 6.1 refuses a narrow store to a stack slot that holds a
 * known number. So all that the stock socket filter keeps on its stack is 64 bits wide. */
#pragma once
#include "../alfwrapper.h"

#define ALF_SECOND 1000000000ULL

/* Hides a value from the optimiser, which would drop a mask that the verifier
 * needs, or turn arithmetic back into a branch. */
#define ALF_OPAQUE(value) asm volatile("" : "+r"(value))

struct alf_ranges {
    u64 base;
    u32 shift, inner, buckets_at, spills_at;
};

struct alf_set {
    u32 values_at, count;
    u64 first; /* Most sets have no other. */
};

struct alf_sequence {
    u64 id;
    u32 count, multiplier; /* Which gives each of its ports a slot of its own. */
    u32 slot[64];          /* The port, then 8 bits for its place. */
};

struct alf_rules {
    u32 notes_at, notes_size;
    u8 dry_run, closed, wide, unused;
    u32 ports_at;
    struct alf_ranges v4, v6;
    struct alf_set interfaces, macs, grantors;
    u64 keys_at, open_ns, timeout_ns, skew_ms, rate_interval_ns, rate_period_ns;
    struct alf_sequence source_ports, sequence;
    u64 zero; /* Which the verifier cannot know. */
};
_Static_assert(sizeof(struct alf_rules) == 712, "the header in table.py");

struct alf_page {
    u8 byte[ALF_PAGE];
};

BPF_ARRAY(template, struct alf_page, 1);
BPF_ARRAY_OF_MAPS(rules, "template", 1);

/* Taken once per packet, so that a packet never sees two sets of rules. */
struct alf_table {
    void *pages;
    const struct alf_rules *rules;
};

ALF_INLINE bool alf_open(struct alf_table *table)
{
    u64 first = 0;

    table->pages = rules.lookup((void *)&first);
    if (!table->pages)
        return false;
    table->rules = bpf_map_lookup_elem(table->pages, &first);
    return table->rules;
}

/* A call costs more than a whole search where returns are hardened, so a short list stays in the first page. */
ALF_INLINE const u8 *alf_page(const struct alf_table *table, u64 offset)
{
    u64 number = offset / ALF_PAGE;

    return number ? bpf_map_lookup_elem(table->pages, &number) : table->rules;
}

/* An item whose size is a power of two. It is aligned, so it lies within one page. */
ALF_INLINE const void *alf_within(const u8 *page, u64 offset, u64 size)
{
    if (!page)
        return NULL;
    ALF_OPAQUE(offset);
    return page + (offset & (ALF_PAGE - size));
}

ALF_INLINE const void *alf_item(void *pages, u64 offset, u64 size)
{
    u64 number = offset / ALF_PAGE;

    return alf_within(bpf_map_lookup_elem(pages, &number), offset, size);
}
