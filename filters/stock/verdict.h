/* The verdict of the stock rules on an incoming packet, in the order that docs/rules.md gives.
 * ALF_<KIND> is a switch that is on for each kind of rule in use. See switches.h.
 *
 * This does not know which hook the packet came from. The including file declares `struct alf_packet`,
 * which has at least `skb`, and these functions of it:
 *
 *     alf_packet_source(packet, &address)   false when the source cannot be read
 *     alf_packet_is_tcp(packet)
 *     alf_packet_is_opening(packet)         a datagram, or the SYN that asks for a connection
 *     alf_packet_source_port(packet), alf_packet_port(packet)
 *     alf_packet_socket_port(packet)        for events; it is 0 in a test run
 *     alf_packet_payload_at(packet)         an offset for bpf_skb_load_bytes()
 *     alf_packet_ports(packet)              the destination port above the source port
 *     alf_packet_review(packet, reason)     the reason that stands, or 0 to pass the packet after all
 *     alf_hears_only_tokens()               on the UDP socket that hears tokens for a TCP service
 *
 * reject.h names two more.
 */
#pragma once
#define alf_packet_is_for_tcp(packet) (alf_packet_is_tcp(packet) || alf_hears_only_tokens())
#define alf_packet_slot(packet) (alf_packet_port(packet) + (alf_packet_is_for_tcp(packet) ? 0 : ALF_UDP))
#define alf_reported_slot(packet) (alf_packet_socket_port(packet) + (alf_packet_is_for_tcp(packet) ? 0 : ALF_UDP))
#include "addresses.h"
#include "grants.h"
#include "links.h"
#include "rate.h"
#include "reject.h"
#include "report.h"
#include "sequence.h"
#include "token.h"

/* A socket with UDP_GRO gets several datagrams as one packet. */
ALF_INLINE u64 alf_datagrams(const struct alf_packet *packet)
{
    u64 size = alf_packet_is_tcp(packet) ? 0 : packet->skb->gso_size;

    return size ? (packet->skb->len - alf_packet_payload_at(packet) + size - 1) / size : 1;
}

/* Returns 0 when the packet goes on to the rate limit. */
ALF_INLINE u64 alf_unlisted(const struct alf_table *table, const struct alf_packet *packet, struct alf_event *event)
{
    const struct alf_sequence *sequence = &table->rules->source_ports;

    if (ALF_SOURCE_PORTS && sequence->count && alf_packet_is_opening(packet)) {
        u64 place = alf_place(sequence, ALF_KNOCK_TCP | alf_packet_source_port(packet));

        if (alf_advance_knock(table, sequence, &event->source, place)) {
            event->grantor = sequence->id;
            return ALF_R_GRANTED;
        }
        if (place)
            return ALF_R_KNOCK;
    }
    /* UDP has no connection to outlive a grant. */
    if (ALF_KNOCKS && alf_granted(table, &event->source, !alf_packet_is_tcp(packet)))
        return 0;
    return table->rules->closed ? ALF_R_UNLISTED : 0;
}

ALF_INLINE u64 alf_screen(const struct alf_table *table, const struct alf_packet *packet, struct alf_event *event,
                          u64 *listing)
{
    if (!alf_packet_source(packet, &event->source))
        return ALF_R_MALFORMED;
    if (ALF_HARDENED && (ALF_SECTIONS || ALF_TRUSTED_INTERFACES)) { /* The other kinds need the room more. */
        event->source.version = alf_blur(event->source.version, table->rules->zero);
        event->source.half[0] = alf_blur(event->source.half[0], table->rules->zero);
        event->source.half[1] = alf_blur(event->source.half[1], table->rules->zero);
    }
    *listing = alf_interface_is_trusted(table, event->ifindex) ? ALF_TRUST : alf_listing(table, &event->source);
    if (*listing == ALF_TRUST)
        return 0;
    if (!alf_interface_matches(table, event->ifindex))
        return ALF_R_INTERFACE;
    if (!alf_mac_matches(table, packet->skb))
        return ALF_R_MAC;
    return *listing == ALF_DENY ? ALF_R_DENIED : 0;
}

ALF_INLINE u64 alf_limit(const struct alf_table *table, const struct alf_packet *packet, const struct alf_address *source)
{
    u64 tcp = alf_packet_is_tcp(packet);

    if (ALF_FLOW_RATE && table->rules->flow_rate_at && !alf_within_flow_rate(table, source, tcp, alf_packet_ports(packet)))
        return ALF_R_RATE;
    if (ALF_RATE && table->rules->rate_interval_ns && !alf_within_rate(table, source, tcp, alf_datagrams(packet)))
        return ALF_R_RATE;
    return 0;
}

/* Before a user's filter, it returns 2 for a packet that passes only in a dry run, and so is counted already. */
ALF_INLINE u64 alf_passes(struct alf_packet *packet)
{
    struct alf_table table;

    if (!alf_open(&table))
        return alf_late(false);
    if (ALF_SECTIONS && !alf_choose_section(&table, alf_packet_slot(packet)))
        return false;

    struct alf_event event; /* Its other fields are written later, and a hardened filter pays for each store. */
    event.ifindex = packet->skb->ingress_ifindex;
    event.grantor = event.clock_ahead_ms = 0;
    u64 listing = ALF_DENY, reason = alf_screen(&table, packet, &event, &listing), pass = table.rules->dry_run;
    struct alf_token token;

    if (ALF_KNOCKS) {
        reason = alf_blur(reason, table.rules->zero);
        listing = alf_blur(listing, table.rules->zero);
    }
    if (ALF_KEYS && alf_read_token(&table, packet, &token)) {
        pass = false; /* Not even a dry run shows the program a token. */
        if (!reason)
            reason = alf_redeem(&table, packet, &token, &event);
    } else if (alf_hears_only_tokens()) {
        return false;
    }
    if (!reason && listing == ALF_NOT_LISTED)
        reason = alf_unlisted(&table, packet, &event);
    if ((ALF_SOURCE_PORTS || ALF_KEYS) && reason == ALF_R_GRANTED)
        alf_grant(&table, &event.source, event.grantor);
    if ((ALF_RATE || ALF_FLOW_RATE) && !reason && listing != ALF_TRUST && alf_packet_is_opening(packet))
        reason = alf_limit(&table, packet, &event.source);
    reason = alf_packet_review(packet, reason);
    if (reason || !ALF_CHAINED) /* Behind a user's filter, the end of the chain counts a pass. */
        alf_report(&event, reason, alf_reported_slot(packet));
    alf_reject(&table, packet, reason);
    return !reason ? 1 : pass ? 1 + ALF_CHAINED : 0;
}
