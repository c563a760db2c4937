/* Signed knocks. docs/programming.md defines the token. */
#pragma once
#include "blake2s.h"
#include "grants.h"
#include "report.h"

BPF_ARRAY(clock, struct alf_clock, 1);
BPF_TABLE("lru_hash", struct alf_tag, struct alf_address, seen, 16384);
BPF_RINGBUF_OUTPUT(spent, 16); /* The keeper writes these down for the next start. */

static u64 (*const alf_tai_ns)(void) = (void *)208; /* bpf_ktime_get_tai_ns, which older BCC lacks */

#define ALF_MAGIC __builtin_bswap32(0x414c464b)

/* A search through merged datagrams that all have a token's size. */
struct alf_scan {
    struct __sk_buff *skb;
    u64 at;
};

/* Moves on, unless it is at a token. It has no branch, so the verifier follows the whole search once. */
u64 alf_step_scan_one(void *state)
{
    struct alf_scan *scan = state;
    u64 magic = 0;

    bpf_skb_load_bytes(scan->skb, scan->at, &magic, 4); /* Past the end, it gives zeros. */
    scan->at += sizeof(struct alf_token) & alf_at_most(1, magic ^ ALF_MAGIC);
    return 0;
}

#define ALF_SCAN(times, step, state) _Pragma("unroll") for (int i = 0; i < (times); i++) ALF_CALL(step, state)

u64 alf_step_scan_5(void *state)
{
    ALF_SCAN(5, scan_one, state);
    return 0;
}

u64 alf_step_scan_25(void *state)
{
    ALF_SCAN(5, scan_5, state);
    return 0;
}

/* Where a datagram or a SYN with a token's size starts, or 0. A socket with UDP_GRO gets up to 128
 * datagrams as one packet, all of one size but for the last. */
ALF_INLINE u64 alf_token_at(const struct alf_table *table, const struct alf_packet *packet)
{
    u64 at = alf_packet_payload_at(packet), length = packet->skb->len - at;
    u64 size = alf_packet_is_for_tcp(packet) ? 0 : packet->skb->gso_size;

    if (size != sizeof(struct alf_token))
        return (size ? length % size : length) == sizeof(struct alf_token) ? at + length - sizeof(struct alf_token) : 0;
    struct alf_scan scan = {packet->skb, at + table->rules->zero};
    ALF_SCAN(6, scan_25, &scan);
    return scan.at;
}

/* True when the packet holds something with a token's size and first bytes. */
ALF_INLINE bool alf_read_token(const struct alf_table *table, const struct alf_packet *packet, struct alf_token *token)
{
    u64 at = alf_token_at(table, packet);

    if (!at)
        return false;
    *token = (struct alf_token){}; /* With CAP_BPF alone, the verifier wants it written first. */
    return !bpf_skb_load_bytes(packet->skb, at, token, sizeof(*token)) && token->magic == ALF_MAGIC &&
           alf_packet_is_opening(packet);
}

/* Gives ALF_R_GRANTED, with whom to admit in `event`, or the reason why not. */
ALF_INLINE u64 alf_redeem(const struct alf_table *table, const struct alf_packet *packet,
                          const struct alf_token *token, struct alf_event *event)
{
    u64 first = 0;
    u64 key_id = __builtin_bswap32(token->key_id);
    s64 key = alf_find(table, &table->rules->grantors, key_id);

    if (key < 0)
        return ALF_R_UNKNOWN_KEY;
    event->grantor = key_id;
    const u32 *keyed = alf_item(table->pages, table->rules->keys_at + key * 32, 32);
    if (!keyed || !alf_authentic(keyed, (const u32 *)token, (const u32 *)token->tag))
        return ALF_R_FORGED;
    struct alf_clock *times = clock.lookup((void *)&first);
    if (!times || token->version != 1 || (token->family && token->family != 4 && token->family != 6))
        return ALF_R_MALFORMED;
    if (__builtin_bswap16(token->port) != alf_packet_port(packet))
        return ALF_R_WRONG_PORT;

    struct alf_spent used = {{{token->tag[0], token->tag[1]}}, __builtin_bswap64(token->time_ms)};
    s64 ahead = used.time_ms - (alf_tai_ns() / 1000000 - times->tai_ahead_ms), skew = table->rules->skew_ms;
    event->clock_ahead_ms = ahead;
    if (ahead > skew || ahead < -skew) {
        times->last_skew_ms = ahead;
        return ALF_R_CLOCK_SKEW;
    }
    /* An earlier filter may have taken it. Ages are compared, so a step of the clock locks no one out. */
    if (-ahead >= (s64)((bpf_ktime_get_boot_ns() - times->started_ns) / 1000000))
        return ALF_R_BEFORE_START;

    if (seen.insert(&used.tag, &event->source)) {
        const struct alf_address *sender = seen.lookup(&used.tag);
        bool same = sender && sender->version == event->source.version && sender->half[0] == event->source.half[0] &&
                    sender->half[1] == event->source.half[1];

        /* A client sends each token twice: in a SYN and in a datagram. */
        return same ? ALF_R_KNOCK : ALF_R_REPLAYED;
    }
    spent.ringbuf_output(&used, sizeof(used), 0);
    if (token->family)
        event->source = (struct alf_address){token->family, .half = {token->admit[0], token->admit[1]}};
    return ALF_R_GRANTED;
}
