/* Counters for `status` and events for `watch` and Log=. */
#pragma once
#include "table.h"

#define ALF_EVENTS_PER_SECOND 1000

BPF_PERCPU_ARRAY(counters, u64, ALF_REASONS);
BPF_F_TABLE("array", int, struct alf_watch, watch, 1, BPF_F_MMAPABLE);
BPF_RINGBUF_OUTPUT(events, 16);

ALF_INLINE void alf_count(u64 reason)
{
    u64 *counter = counters.lookup((void *)&reason);

    if (counter)
        *counter += 1;
}

/* NULL unless such an event is wanted. */
ALF_INLINE struct alf_watch *alf_watcher(u64 reason)
{
    u64 first = 0;

    if (reason <= ALF_R_UNPARSED)
        return NULL;
    struct alf_watch *watcher = watch.lookup((void *)&first);
    return watcher && watcher->until ? watcher : NULL;
}

ALF_INLINE void alf_send(struct alf_watch *watcher, struct alf_event *event, u64 reason, u64 slot)
{
    event->reason = slot << 32 | reason;
    event->time = bpf_ktime_get_boot_ns();
    if (event->time > watcher->until) {
        watcher->until = 0;
        return;
    }
    if (event->time / ALF_SECOND != watcher->second) {
        watcher->second = event->time / ALF_SECOND;
        watcher->sent = 0;
    }
    /* A flood of drops must not hide a grant. */
    if ((watcher->sent++ >= ALF_EVENTS_PER_SECOND && reason != ALF_R_GRANTED) ||
        events.ringbuf_output(event, sizeof(*event), 0))
        __sync_fetch_and_add(&watcher->left_out, 1);
}

/* A macro, so that the packet's slot is read only while someone watches. */
#define alf_report(event, reason, slot)                      \
    do {                                                     \
        alf_count(reason);                                   \
        struct alf_watch *watcher = alf_watcher(reason);     \
        if (watcher)                                         \
            alf_send(watcher, event, reason, slot);          \
    } while (0)
