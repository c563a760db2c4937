/* The host-wide block list: whatever no rule denies passes. */
#include "stock/addresses.h"
#include "stock/frame.h"
#include "stock/report.h"

/* Live entries for every TCP port, then for every UDP port. */
BPF_F_TABLE("array", u32, struct alf_port_entry, ports, 2 * 65536, BPF_F_MMAPABLE);

ALF_INLINE bool alf_port_denied(const struct alf_table *table, u32 slot)
{
    const struct alf_port_entry *entry = alf_any_live() ? ports.lookup(&slot) : NULL;

    if (entry && (entry->allow_until | entry->deny_until)) {
        u64 listing = alf_unexpired(entry->allow_until, entry->deny_until);

        if (listing)
            return listing == ALF_DENY;
    }
    if (!table->rules->ports_at)
        return false;
    const u8 *denied = alf_item(table->pages, table->rules->ports_at + slot, 1);
    return !denied || *denied;
}

ALF_INLINE u64 alf_judge(const struct alf_table *table, struct alf_frame *frame, struct alf_address *source, u64 *to)
{
    u64 type = alf_skip_ethernet(frame);

    if (!(type == ALF_IPV4 ? alf_skip_ipv4(frame, source) : type == ALF_IPV6 && alf_skip_ipv6(frame, source)))
        return type == ALF_ARP ? ALF_R_PASSED : ALF_R_UNPARSED;
    if (type == ALF_IPV6 && alf_is_mapped(source)) /* Else a sender could choose which family's rules judge it. */
        return ALF_R_MALFORMED;

    u64 protocol = frame->protocol, slot = 0;
    if (protocol == ALF_PROTO_TCP || protocol == ALF_PROTO_UDP || protocol == ALF_ICMPV6) {
        const u8 *header = alf_peek(frame, 4);

        if (!header)
            protocol = ALF_UNREADABLE;
        else if (protocol != ALF_ICMPV6)
            *to = slot = (protocol == ALF_PROTO_UDP) << 16 | ALF_BE16(header, 2);
        else if (frame->on_link && header[0] >= 133 && header[0] <= 137) /* Neighbour discovery */
            return ALF_R_PASSED;
    }
    u64 listing = alf_listing(table, source);
    if (listing)
        return listing == ALF_DENY ? ALF_R_DENIED : ALF_R_PASSED;
    if (protocol == ALF_UNREADABLE)
        return ALF_R_UNPARSED;
    return slot && alf_port_denied(table, slot) ? ALF_R_PORT : ALF_R_PASSED;
}

int filter(struct xdp_md *packet)
{
    struct alf_frame frame = {(const u8 *)(long)packet->data, (const u8 *)(long)packet->data_end};
    struct alf_event event = {.ifindex = packet->ingress_ifindex};
    struct alf_table table;

    if (!alf_open(&table))
        return XDP_DROP;
    frame.zero = table.rules->zero;
    u64 slot = 0, reason = alf_judge(&table, &frame, &event.source, &slot);
    alf_report(&event, reason, slot);
    return reason <= ALF_R_UNPARSED || table.rules->dry_run ? XDP_PASS : XDP_DROP;
}
