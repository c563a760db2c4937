/* Lets in well-formed DNS queries only: no responses, updates or notifications.
 *
 *     alfwrapper run --listen udp:53 --filter dns.c -- PROGRAM
 *
 * A TCP stream can be cut into packets anywhere, so TCP is left to the server.
 * The loop needs root or CAP_PERFMON on Linux 6.1 and 6.12.
 */
#include "alfwrapper_read.h"

#define HEADER 12
#define MAX_LABEL 63
#define MAX_NAME 255
#define RESPONSE_OR_OPCODE 0xf800 /* Both are zero in a standard query. */
#define TYPE_OPT 41

/* Returns the offset after a name, or -1. The first name in a message has nothing to point back to. */
ALF_INLINE s64 skip_name(struct __sk_buff *skb, s64 start)
{
    u64 used = 0;

#pragma nounroll
    for (u64 labels = 0; labels <= MAX_NAME / 2; labels++) {
        u64 length = 0;

        if (bpf_skb_load_bytes(skb, start + used, &length, 1) || length > MAX_LABEL)
            return -1;
        used += 1 + length;
        if (!length)
            return used <= MAX_NAME ? start + used : -1;
    }
    return -1;
}

int filter(struct __sk_buff *skb)
{
    if (ALF_TCP)
        return ALF_PASS;

    s64 at = alf_payload_offset(skb), additional = alf_read16(skb, at + 10);

    /* One question, no answers and no authority records. */
    if (additional < 0 || alf_read16(skb, at + 2) & RESPONSE_OR_OPCODE || alf_read16(skb, at + 4) != 1 ||
        alf_read32(skb, at + 6) != 0)
        return ALF_DROP;
    at = skip_name(skb, at + HEADER);
    if (at < 0)
        return ALF_DROP;
    at += 4; /* The question's type and class. */

    /* An EDNS record has an empty name, and its data's length is at offset 9. */
    if (additional && alf_read8(skb, at) == 0 && alf_read16(skb, at + 1) == TYPE_OPT) {
        s64 length = alf_read16(skb, at + 9);

        if (length < 0)
            return ALF_DROP;
        at += 11 + length;
        additional--;
    }
    /* One more record may follow, for a signature (TSIG). The server checks that one. */
    if (additional)
        return additional == 1 && at + 11 <= skb->len ? ALF_PASS : ALF_DROP;
    return at == skb->len ? ALF_PASS : ALF_DROP;
}
