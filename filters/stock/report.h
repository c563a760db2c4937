/* Counters for `status` and events for `watch`. */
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

ALF_INLINE void alf_report(struct alf_event *event, u64 reason)
{
    u64 first = 0;

    alf_count(reason);
    if (reason <= ALF_R_UNPARSED)
        return;
    struct alf_watch *watcher = watch.lookup((void *)&first);
    if (!watcher || !watcher->until)
        return;
    event->time = bpf_ktime_get_boot_ns();
    if (event->time > watcher->until) {
        watcher->until = 0;
        return;
    }
    if (event->time / ALF_SECOND != watcher->second) {
        watcher->second = event->time / ALF_SECOND;
        watcher->sent = 0;
    }
    event->reason = reason;
    /* A flood of drops must not hide a grant. */
    if ((watcher->sent++ >= ALF_EVENTS_PER_SECOND && reason != ALF_R_GRANTED) ||
        events.ringbuf_output(event, sizeof(*event), 0))
        __sync_fetch_and_add(&watcher->left_out, 1);
}
