/* Tells the replies to a service's own datagrams from its clients' requests. Whoever sent first decides.
 * So an answer to a client opens no way in for that client, and is not outgoing traffic. */
#pragma once
#include "table.h"

#define ALF_REPLY_TIME (120 * ALF_SECOND)

/* Two maps, so that a flood of clients cannot push out the service's own requests. */
BPF_TABLE("lru_hash", struct alf_peer, u64, flows, 8192); /* Until when a reply is expected. */
BPF_TABLE("lru_hash", struct alf_peer, u64, clients, 16384);

ALF_INLINE struct alf_peer alf_peer(const struct alf_address *address, u64 our_port, u64 their_port)
{
    return (struct alf_peer){address->version << 32 | our_port << 16 | their_port, {address->half[0], address->half[1]}};
}

ALF_INLINE bool alf_is_client(struct alf_peer *peer)
{
    return clients.lookup(peer);
}

ALF_INLINE void alf_note_client(struct alf_peer *peer)
{
    u64 present = 1;

    if (!alf_is_client(peer))
        clients.update(peer, &present);
}

ALF_INLINE bool alf_is_pending(struct alf_peer *peer)
{
    const u64 *until = flows.lookup(peer);

    return until && bpf_ktime_get_boot_ns() < *until;
}

/* A connected socket hears only the peer that the service chose, unless that peer came as a client. */
ALF_INLINE bool alf_is_reply(struct alf_peer *peer, bool connected)
{
    return connected ? !alf_is_client(peer) : alf_is_pending(peer);
}

ALF_INLINE void alf_expect_reply(struct alf_peer *peer)
{
    /* A socket that is older than the filter may still be answering requests that the filter never saw.
     * For as long as that may last, its port has an entry with no peer. */
    struct alf_peer port_alone = {peer->head & 0xffff0000};
    u64 until = bpf_ktime_get_boot_ns() + ALF_REPLY_TIME;

    if (!alf_is_pending(&port_alone))
        flows.update(peer, &until);
}
