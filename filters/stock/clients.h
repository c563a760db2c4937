/* Who has lately been a UDP client, so that what the service sends to it is an answer and not a request.
 *
 * A table of clients would fill. Here a client stamps five cells, as in a Bloom filter, and a peer counts as a client
 * while all of its cells are fresh. So no number of others can push a client out, and no CPU waits for another.
 * A crowd can make a stranger look like a client, but three of the cells are exact: the stranger must be reached from
 * a port that has clients, on a port that clients use, in a /16 that clients come from. */
#pragma once
#include "addresses.h"
#include "grants.h"
#include "peers.h"

#define ALF_CELLS(known, peer)                                       \
    {                                                                \
        &(known)->by_our_port[alf_our_port(peer)],                   \
        &(known)->by_network[alf_index((peer)->half[0], 65536)],     \
        &(known)->by_their_port[alf_their_port(peer)],               \
        &(known)->by_address[alf_hash_address(peer) >> 48],          \
        &(known)->by_peer[alf_hash_peer(peer) >> 48],                \
    }
#define ALF_EACH_CELL _Pragma("unroll") for (int i = 0; i < 5; i++)

/* Most clients share the first two cells. Writing them each time would move them from CPU to CPU. */
#define ALF_STAMP_CELLS(known, peer, field)                \
    ({                                                     \
        u64 now = alf_stamp(known);                             \
        struct alf_cell *cell[] = ALF_CELLS(known, peer);  \
                                                           \
        if ((cell[0]->field ^ now) | (cell[1]->field ^ now)) \
            cell[0]->field = cell[1]->field = now;         \
        cell[2]->field = cell[3]->field = cell[4]->field = now; \
    })

/* The rules have admitted its datagram. */
ALF_INLINE void alf_note_heard(struct alf_peers *known, const struct alf_peer *peer)
{
    ALF_STAMP_CELLS(known, peer, heard);
}

/* It stays a client for as long as the conversation goes on, whatever the rules say of it by then. */
ALF_INLINE void alf_keep_client(struct alf_peers *known, const struct alf_peer *peer)
{
    ALF_STAMP_CELLS(known, peer, kept);
}

enum { ALF_HEARD = 1, ALF_CLIENT = 2 }; /* Whoever was heard is a client too. */

ALF_INLINE u64 alf_recall(struct alf_peers *known, const struct alf_peer *peer)
{
    u64 now = alf_stamp(known), heard = 1, client = 1;
    struct alf_cell *cell[] = ALF_CELLS(known, peer);

    ALF_EACH_CELL {
        u64 fresh = alf_is_fresh(cell[i]->heard, now);

        heard &= fresh;
        client &= fresh | alf_is_fresh(cell[i]->kept, now);
    }
    return heard * ALF_HEARD | client * ALF_CLIENT;
}

/* A server's socket that is older than the filter has clients that the filter never saw. */
ALF_INLINE u64 alf_port_is_older(const struct alf_peers *known, const struct alf_peer *peer)
{
    u64 port = alf_our_port(peer);

    return known->older_ports[port / 64] >> port % 64 & 1;
}

#define alf_has_fixed_port(peer) (alf_our_port(peer) < ALF_FIRST_EPHEMERAL_PORT)

/* Whether it is so soon after the attach that such a socket may still be busy with those clients.
 * On the machine that must not cost the answers of time and name servers, which some daemons ask from a fixed port. */
ALF_INLINE bool alf_is_settling(const struct alf_peers *known, const struct alf_peer *peer, u64 time)
{
    if (ALF_ON_MACHINE && (alf_their_port(peer) == 123 || alf_their_port(peer) == 53))
        return false;
    return known->attached_ns && alf_port_is_older(known, peer) &&
           bpf_ktime_get_boot_ns() < known->attached_ns + (alf_has_fixed_port(peer) ? time : ALF_SECOND / 4);
}

u64 alf_step_has_grant(void *state)
{
    const struct alf_question *question = state;

    return alf_granted(&question->table, &question->address, false);
}

/* Whether the incoming rules admit an address on a UDP port. Bans and the conditions on a packet are left out. */
struct alf_candidate {
    struct alf_question question;
    u64 port;
};

u64 alf_step_could_be_client(void *state)
{
    struct alf_candidate *candidate = state;
    struct alf_question *question = &candidate->question;
    struct alf_table *table = &question->table;

    if (!alf_open(table) || (ALF_SECTIONS && !alf_choose_section(table, candidate->port + ALF_UDP)))
        return false;
    if (table->rules->dry_run || table->rules->trusted_interfaces.count)
        return true;
    u64 listing = ALF_CALL(look_up, question);
    if (listing == ALF_ALLOW || listing == ALF_TRUST || (listing == ALF_NOT_LISTED && !table->rules->closed))
        return true;
    if (alf_any_live() && ALF_CALL(look_up_live, question) == ALF_ALLOW)
        return true;
    return ALF_KNOCKS && ALF_CALL(has_grant, question);
}
