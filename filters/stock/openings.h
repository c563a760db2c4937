/* The sockets that the machine leaves to filters of their own. alfwrapper/enforce/openings.py keeps these maps.
 * An opening is for a cgroup, by its id, or for one socket, by its cookie with ALF_BY_COOKIE. */
#pragma once
#include "addresses.h"
#include "links.h"

#define ALF_MAX_DEPTH 16

BPF_F_TABLE("hash", u64, struct alf_opening, openings, ALF_MAX_OPENINGS, BPF_F_NO_PREALLOC);
BPF_F_TABLE("hash", u64, struct alf_slots, open_slots, ALF_MAX_OPENINGS, BPF_F_NO_PREALLOC);
/* The tables of the filters that have Trust= or TrustInterface=, which win over the machine's bans. */
BPF_HASH_OF_MAPS(trusting, u64, "template", ALF_MAX_OPENINGS);

struct alf_opener {
    struct __sk_buff *skb;
    u64 slot;
    u64 is_elsewhere; /* In another namespace every port is open, and the question is only whether bans hold. */
};

ALF_INLINE bool alf_opens(const struct alf_opener *opener, u64 key)
{
    const struct alf_opening *opening = openings.lookup(&key);

    if (!opening || opener->is_elsewhere)
        return opening;
    if (opening->only_root && bpf_get_socket_uid(opener->skb))
        return false;
    if (opening->extent != ALF_SOME_PORTS)
        return opening->extent == ALF_ALL_PORTS;
    const struct alf_slots *slots = open_slots.lookup(&key);
    return slots && slots->bits[alf_index(opener->slot / 8, sizeof(slots->bits))] >> opener->slot % 8 & 1;
}

/* The key of the opening, or 0. The time that it takes depends on the socket's depth alone. */
u64 alf_step_find_opening(void *state)
{
    const struct alf_opener *opener = state;

    ALF_LOOP (int level = 1; level <= ALF_MAX_DEPTH; level++) {
        u64 id = bpf_skb_ancestor_cgroup_id(opener->skb, level);

        if (!id)
            break;
        if (alf_opens(opener, id))
            return id;
    }
    u64 key = bpf_get_socket_cookie(opener->skb) | ALF_BY_COOKIE;
    return alf_opens(opener, key) ? key : 0;
}

/* A source on a port that the machine's other rules do not decide. */
struct alf_visit {
    struct alf_question question;
    u64 slot, ifindex, opening;
};

ALF_INLINE bool alf_is_trusted(struct alf_visit *visit)
{
    struct alf_table *table = &visit->question.table;

    return ALF_CALL(look_up, &visit->question) == ALF_TRUST || alf_interface_is_trusted(table, visit->ifindex);
}

ALF_INLINE bool alf_opener_trusts(struct alf_visit *visit)
{
    struct alf_table *table = &visit->question.table;
    u64 first = 0;

    if (!(table->pages = trusting.lookup(&visit->opening)) || !(table->rules = bpf_map_lookup_elem(table->pages, &first)))
        return false;
    table->first_page = (const u8 *)table->rules;
    return alf_choose_section(table, visit->slot) && alf_is_trusted(visit);
}

enum { ALF_WELCOME, ALF_BANNED, ALF_BANNED_AND_REFUSED, ALF_BANNED_IN_DRY_RUN };

ALF_INLINE u64 alf_standing_of(struct alf_visit *visit)
{
    struct alf_table *table = &visit->question.table;

    if (!visit->question.address.version || !alf_open(table) || !alf_choose_section(table, visit->slot))
        return ALF_BANNED;
    u64 banned = table->rules->dry_run ? ALF_BANNED_IN_DRY_RUN : table->rules->rejects ? ALF_BANNED_AND_REFUSED : ALF_BANNED;

    if (ALF_CALL(look_up_live, &visit->question) != ALF_DENY || alf_is_trusted(visit) || alf_opener_trusts(visit))
        return ALF_WELCOME;
    return banned;
}
