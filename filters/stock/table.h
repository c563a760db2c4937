/* The configured rules: one block of memory, swapped whole on a reload.
 * alfwrapper/bpf/image.py writes it, and alfwrapper/bpf/layouts.py defines its structs.
 *
 * With CAP_BPF alone, Linux 6.1 refuses a narrow store to a stack slot that holds a
 * known number. So all that the stock socket filter keeps on its stack is 64 bits wide. */
#pragma once
#include "steps.h"
#include "switches.h"
#include "layouts.h" /* Generated. */

#define ALF_SECOND 1000000000ULL

/* Hides a value from the optimiser, which would drop a mask that the verifier
 * needs, or turn arithmetic back into a branch. */
#define ALF_OPAQUE(value) asm volatile("" : "+r"(value))

struct alf_page {
    u8 byte[ALF_PAGE];
};

BPF_ARRAY(template, struct alf_page, 1);
BPF_ARRAY_OF_MAPS(rules, "template", 1);

/* Taken once per packet, so that a packet never sees two sets of rules. */
struct alf_table {
    void *pages;
    const struct alf_rules *rules; /* Those of one section. The plain one's are at the start of the first page. */
    const u8 *first_page;
};

ALF_INLINE bool alf_open(struct alf_table *table)
{
    u64 first = 0;

    table->pages = rules.lookup((void *)&first);
    if (!table->pages)
        return false;
    table->rules = bpf_map_lookup_elem(table->pages, &first);
    table->first_page = (const u8 *)table->rules;
    return table->rules;
}

/* A call costs more than a whole search where returns are hardened, so a short list stays in the first page. */
ALF_INLINE const u8 *alf_page(const struct alf_table *table, u64 offset)
{
    u64 number = offset / ALF_PAGE;

    return number ? bpf_map_lookup_elem(table->pages, &number) : table->first_page;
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

ALF_INLINE void alf_enter_section(struct alf_table *table, u64 number)
{
    u64 offset = number * ALF_SECTION_SIZE;

    ALF_OPAQUE(offset);
    table->rules = (const void *)(table->first_page + (offset & (ALF_MAX_SECTIONS - 1) * ALF_SECTION_SIZE));
}

/* Turns to the section that holds for a port. */
ALF_INLINE bool alf_choose_section(struct alf_table *table, u64 slot)
{
    u64 list = table->rules->sections_at;
    /* A table without sections has no such list, and any of its zeros will do. Then there is one way on. */
    u64 at = list ? list + slot : __builtin_offsetof(struct alf_rules, zero);
    const u8 *number = alf_item(table->pages, alf_blur(at, table->rules->zero), 1);

    if (number)
        alf_enter_section(table, *number);
    return number;
}
