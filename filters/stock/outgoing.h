/* ConnectAllow= and ConnectDeny=. Each group of ports has a list of ranges, like that of the incoming rules. */
#pragma once
#include "addresses.h"
#include "report.h"

/* How often each destination was refused, or in a dry run would have been. */
BPF_TABLE("lru_hash", struct alf_destination, u64, refusals, 4096);

struct alf_route {
    struct alf_table table;
    struct alf_destination to;
};

/* A step, for the same reason as alf_step_look_up. */
u64 alf_step_look_up_destination(void *state)
{
    const struct alf_route *route = state;
    const struct alf_table *table = &route->table;
    u64 at = table->rules->destination_ports_at + route->to.slot;
    const u8 *group = alf_within(alf_page(table, at), at, 1);

    if (!group)
        return ALF_DENY;
    at = table->rules->destinations_at + *group * sizeof(struct alf_destinations);
    const struct alf_destinations *lists = alf_within(alf_page(table, at), at, sizeof(*lists));
    return lists ? alf_listed_in(table, &lists->v4, &lists->v6, &route->to.address) + table->rules->zero : ALF_DENY;
}

/* No rule allows a packet that `is_routed`: one that names further destinations. */
ALF_INLINE bool alf_may_reach(const struct alf_address *address, u64 slot, bool is_routed)
{
    struct alf_route route = {.to = {*address, slot}};

    if (!alf_open(&route.table))
        return false;
    const struct alf_rules *plain = route.table.rules;
    if (!plain->destination_ports_at) /* A reload has removed the outgoing rules. */
        return true;
    u64 listing = is_routed ? ALF_DENY : ALF_CALL(look_up_destination, &route), once = 1;
    if (listing == ALF_ALLOW || (listing == ALF_NOT_LISTED && !plain->outgoing_closed)) {
        alf_count(ALF_R_SENT);
        return true;
    }

    u64 *count = refusals.lookup(&route.to);
    if (count)
        __sync_fetch_and_add(count, 1);
    else
        refusals.update(&route.to, &once);
    struct alf_event event = {.source = *address, .grantor = slot};
    alf_report(&event, ALF_R_REFUSED, 0);
    return plain->dry_run != plain->outgoing_differs;
}
