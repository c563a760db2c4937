/* Reads an Ethernet frame as far as the transport header. */
#pragma once
#include "table.h"

#define ALF_BE16(bytes, at) ((bytes)[at] << 8 | (bytes)[(at) + 1])

enum { ALF_ARP = 0x0806, ALF_IPV4 = 0x0800, ALF_IPV6 = 0x86dd, ALF_8021Q = 0x8100, ALF_8021AD = 0x88a8 };
enum {
    ALF_HOP_BY_HOP = 0, ALF_PROTO_TCP = 6, ALF_PROTO_UDP = 17, ALF_ROUTING = 43, ALF_FRAGMENT = 44,
    ALF_AUTHENTICATION = 51, ALF_ICMPV6 = 58, ALF_OPTIONS = 60,
    ALF_LATER_FRAGMENT = 256, ALF_UNREADABLE = 257, /* In place of a protocol. */
};

struct alf_frame {
    const u8 *start, *end;
    u64 zero, at, protocol;
    bool on_link; /* Whole, and with a hop limit that no router has touched. */
};

/* Adding an unknown zero makes all offsets look alike to the verifier. Else it walks
 * each combination of tags and headers, and Linux 6.1 gives up. */
ALF_INLINE void alf_advance(struct alf_frame *frame, u64 length)
{
    frame->at += length + frame->zero;
}

/* The next bytes, or NULL when the frame is shorter. Sixteen headers end below 2^16 - 2^14. */
ALF_INLINE const u8 *alf_peek(const struct alf_frame *frame, u64 size)
{
    u64 at = frame->at;

    ALF_OPAQUE(at);
    if (at > 0xc000)
        return NULL;
    const u8 *bytes = frame->start + at;
    ALF_OPAQUE(bytes);
    return bytes + size > frame->end ? NULL : bytes;
}

/* Gives the EtherType, or 0. */
ALF_INLINE u64 alf_skip_ethernet(struct alf_frame *frame)
{
    alf_advance(frame, 12);
#pragma unroll
    for (int tags = 0; tags <= 4; tags++) {
        const u8 *bytes = alf_peek(frame, 2);

        if (!bytes)
            break;
        u64 type = ALF_BE16(bytes, 0);
        if (type != ALF_8021Q && type != ALF_8021AD) {
            alf_advance(frame, 2);
            return type;
        }
        alf_advance(frame, 4);
    }
    return 0;
}

ALF_INLINE bool alf_skip_ipv4(struct alf_frame *frame, struct alf_address *source)
{
    const u8 *ip = alf_peek(frame, 20);

    if (!ip)
        return false;
    *source = (struct alf_address){4, .half = {*(const u32 *)(ip + 12)}};
    u64 length = (ip[0] & 15) * 4;
    frame->protocol = length < 20 ? ALF_UNREADABLE : ALF_BE16(ip, 6) & 0x1fff ? ALF_LATER_FRAGMENT : ip[9];
    alf_advance(frame, length);
    return true;
}

ALF_INLINE bool alf_skip_ipv6(struct alf_frame *frame, struct alf_address *source)
{
    const u8 *ip = alf_peek(frame, 40);

    if (!ip)
        return false;
    *source = (struct alf_address){6, .half = {*(const u64 *)(ip + 8), *(const u64 *)(ip + 16)}};
    frame->on_link = ip[7] == 255;
    alf_advance(frame, 40);

    u64 next = ip[6];
    frame->protocol = ALF_UNREADABLE;
#pragma nounroll
    for (int headers = 0; headers <= 16; headers++) {
        if (next != ALF_HOP_BY_HOP && next != ALF_ROUTING && next != ALF_OPTIONS && next != ALF_FRAGMENT &&
            next != ALF_AUTHENTICATION) {
            frame->protocol = next;
            break;
        }
        const u8 *header = alf_peek(frame, 8);
        if (!header)
            break;
        u64 length = next == ALF_AUTHENTICATION ? header[1] * 4 + 8 : header[1] * 8 + 8;
        if (next == ALF_FRAGMENT) {
            frame->on_link = false;
            if (ALF_BE16(header, 2) & 0xfff8) {
                frame->protocol = ALF_LATER_FRAGMENT;
                break;
            }
            length = 8;
        }
        next = header[0];
        alf_advance(frame, length);
    }
    return true;
}
