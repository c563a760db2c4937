/* Follows each source through a sequence of distinct ports. */
#pragma once
#include "grants.h"

struct alf_knocker {
    struct alf_prefix grantee;
    u64 sequence;
};

struct alf_progress {
    u64 until, heard, strays;
};

BPF_TABLE("lru_hash", struct alf_knocker, struct alf_progress, steps, 65536);

/* A port's place in the sequence, from 1. 0 when it has none. */
ALF_INLINE u64 alf_place(const struct alf_sequence *sequence, u32 port)
{
    u64 number = (u64)port * sequence->multiplier >> 26;

    ALF_OPAQUE(number);
    u32 slot = sequence->slot[number & 63];
    return slot >> 8 == port ? slot & 0xff : 0;
}

/* Counts a packet at that place. True when it finishes the sequence. */
ALF_INLINE bool alf_advance_knock(const struct alf_table *table, const struct alf_sequence *sequence,
                                  const struct alf_address *source, u64 place)
{
    struct alf_knocker knocker = {alf_grantee(table, source), sequence->id};
    struct alf_progress *progress = steps.lookup(&knocker);

    if (place == 1) {
        struct alf_progress first = {bpf_ktime_get_boot_ns() + table->rules->timeout_ns, 1, 0};

        if (sequence->count > 1)
            steps.update(&knocker, &first);
        return sequence->count == 1;
    }
    if (!progress || place == progress->heard)
        return false;
    if (!place && ++progress->strays <= ALF_MAX_STRAYS)
        return false;
    bool next = place == progress->heard + 1 && bpf_ktime_get_boot_ns() < progress->until;
    if (next && place < sequence->count) {
        progress->heard = place;
        progress->strays = 0;
        return false;
    }
    steps.delete(&knocker);
    return next;
}
