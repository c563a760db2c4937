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
    const u8 *at, *end;
    u64 protocol;
    bool on_link; /* Whole, and with a hop limit that no router has touched. */
};

/* Gives the last EtherType that could be read. */
ALF_INLINE u64 alf_skip_ethernet(struct alf_frame *frame)
{
    frame->at += 12;
    u64 type = 0;

#pragma nounroll
    for (u64 tags = 0; tags <= 8; tags++) {
        ALF_OPAQUE(type);
        if (frame->at + 2 > frame->end)
            break;
        type = ALF_BE16(frame->at, 0);
        if (type != ALF_8021Q && type != ALF_8021AD)
            break;
        frame->at += 4;
    }
    frame->at += 2;
    return type;
}

ALF_INLINE bool alf_skip_ipv4(struct alf_frame *frame, struct alf_address *source)
{
    const u8 *ip = frame->at;

    if (ip + 20 > frame->end)
        return false;
    *source = (struct alf_address){4, {*(const u32 *)(ip + 12)}};
    u64 length = (ip[0] & 15) * 4;
    frame->protocol = length < 20 ? ALF_UNREADABLE : ALF_BE16(ip, 6) & 0x1fff ? ALF_LATER_FRAGMENT : ip[9];
    frame->at += length;
    return true;
}

ALF_INLINE bool alf_skip_ipv6(struct alf_frame *frame, struct alf_address *source)
{
    const u8 *ip = frame->at;

    if (ip + 40 > frame->end)
        return false;
    const u32 *word = (const u32 *)(ip + 8);
    *source = (struct alf_address){6, {word[0], word[1], word[2], word[3]}};
    if (alf_is_mapped(source))
        *source = (struct alf_address){4, {word[3]}};
    frame->on_link = ip[7] == 255;
    frame->at += 40;

    u64 next = ip[6];
    frame->protocol = ALF_UNREADABLE;
#pragma nounroll
    for (int headers = 0; headers <= 16; headers++) {
        const u8 *header = frame->at;

        if (next != ALF_HOP_BY_HOP && next != ALF_ROUTING && next != ALF_OPTIONS && next != ALF_FRAGMENT &&
            next != ALF_AUTHENTICATION) {
            frame->protocol = next;
            break;
        }
        if (header + 8 > frame->end)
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
        frame->at += length;
    }
    return true;
}
