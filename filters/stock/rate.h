/* Rate= and FlowRate=, as N/PERIOD: a source may spend N at once, and earns them back evenly. */
#pragma once
#include "addresses.h"

#define ALF_FLOW_TIME (120 * ALF_SECOND)

/* When each source will have earned everything back. The least recent source makes room. */
BPF_TABLE("lru_hash", struct alf_address, u64, rates, 65536);
/* Until when each UDP flow that FlowRate= has admitted stays open. One that is pushed out counts as new again. */
BPF_TABLE("lru_hash", struct alf_peer, u64, open_flows, 65536);

struct alf_charge {
    struct alf_address budget;
    u64 cost_ns, period_ns;
};

/* A step, because two rules need it, and there is no room for a copy in each. */
u64 alf_step_spend(void *state)
{
    struct alf_charge *charge = state;
    u64 now = bpf_ktime_get_boot_ns(), first = now + charge->cost_ns, latest = now + charge->period_ns;
    u64 *rested = rates.lookup(&charge->budget);

    if (!rested)
        return first <= latest && !rates.update(&charge->budget, &first);
    if (*rested < now)
        *rested = now;
    if (*rested > latest) /* A debt from a slower rate, before a reload. */
        *rested = latest;
    if (*rested + charge->cost_ns > latest)
        return false;
    __sync_fetch_and_add(rested, charge->cost_ns);
    return true;
}

/* A source has a budget for each section, protocol and rule. */
ALF_INLINE bool alf_spend(const struct alf_table *table, const struct alf_address *source, u64 tcp, u64 flows,
                          u64 cost_ns, u64 period_ns)
{
    struct alf_charge charge = {alf_network(source, 0xffffffff), cost_ns, period_ns};

    charge.budget.version |= (u64)table->rules->section << 8 | tcp << 16 | flows << 17;
    return ALF_CALL(spend, &charge);
}

ALF_INLINE bool alf_within_rate(const struct alf_table *table, const struct alf_address *source, u64 tcp, u64 count)
{
    return alf_spend(table, source, tcp, false, count * table->rules->rate_interval_ns, table->rules->rate_period_ns);
}

struct alf_flow {
    struct alf_peer peer;
    u64 may_open;
};

/* Gives whether the flow is open now. */
u64 alf_step_renew_flow(void *state)
{
    struct alf_flow *flow = state;
    u64 now = bpf_ktime_get_boot_ns(), until = now + ALF_FLOW_TIME;

    if (flow->may_open)
        return !open_flows.update(&flow->peer, &until);
    u64 *open = open_flows.lookup(&flow->peer);
    if (!open || *open <= now)
        return false;
    *open = until;
    return true;
}

/* `ports` has ours above theirs. */
ALF_INLINE bool alf_renew_flow(const struct alf_address *source, u64 ports, u64 may_open)
{
    struct alf_flow flow = {{source->version << 32 | ports, {source->half[0], source->half[1]}}, may_open};

    return ALF_CALL(renew_flow, &flow);
}

ALF_INLINE bool alf_within_flow_rate(const struct alf_table *table, const struct alf_address *source, u64 tcp, u64 ports)
{
    if (!tcp && alf_renew_flow(source, ports, false))
        return true;
    const struct alf_pace *pace = alf_within(table->first_page, table->rules->flow_rate_at, sizeof(*pace));
    if (!pace || !alf_spend(table, source, tcp, true, pace->interval_ns, pace->period_ns))
        return false;
    if (!tcp)
        alf_renew_flow(source, ports, true);
    return true;
}
