/* The last block of keyed BLAKE2s (RFC 7693), for a 48-byte message and a 16-byte tag.
 * The key's own block is compressed once, by the loader. */
#pragma once
#include "steps.h"

#define ALF_ROTATE(x, n) ((x) >> (n) | (x) << (32 - (n)))
#define ALF_HALF_MIX(a, b, c, d, word, first, second) \
    v[a] += v[b] + (word);                            \
    v[d] = ALF_ROTATE(v[d] ^ v[a], first);            \
    v[c] += v[d];                                     \
    v[b] = ALF_ROTATE(v[b] ^ v[c], second)
/* The fence puts the state back after each mix, so that the compiler spills none of it. */
#define ALF_MIX(a, b, c, d, i)                  \
    ALF_HALF_MIX(a, b, c, d, m[i], 16, 12);     \
    ALF_HALF_MIX(a, b, c, d, m[i + 4], 8, 7);   \
    asm volatile("" : : : "memory")

/* Each round's order of words is code, which spares the verifier an index.
 * A digit of `order` names a word, and those past the message are zero. The two words of a mix lie four apart. */
#define ALF_WORD(order, i) \
    m[((i) & 8) + (i) % 2 * 4 + (i) % 8 / 2] = (order >> (60 - 4 * (i)) & 15) < 12 ? message[(order >> (60 - 4 * (i)) & 15) % 12] : 0
#define ALF_WORDS(order, i) ALF_WORD(order, i); ALF_WORD(order, i + 1); ALF_WORD(order, i + 2); ALF_WORD(order, i + 3)
#define ALF_ORDERED_ROUND(order) \
    ALF_WORDS(order, 0); ALF_WORDS(order, 4); ALF_WORDS(order, 8); ALF_WORDS(order, 12); ALF_CALL(round, room)

/* Not on the stack, where with CAP_BPF alone each store would get a speculation barrier.
 * Packets reach a socket filter with softirqs off, so a CPU runs one at a time. */
struct alf_scratch {
    u32 state[16], words[16];
};
BPF_PERCPU_ARRAY(scratch, struct alf_scratch, 1);

/* Mixes the column that starts here. Its words lie in the same column of `words`. */
u64 alf_step_column(void *top)
{
    u32 *v = top;
    const u32 *m = v + 16;

    ALF_MIX(0, 4, 8, 12, 0);
    return 0;
}

ALF_INLINE void alf_round(struct alf_scratch *room)
{
    u32 *v = room->state;
    const u32 *m = room->words;

#pragma unroll
    for (int i = 0; i < 4; i++) {
        if (ALF_HARDENED || ALF_CHAINED) { /* A call is slower, but those filters need the room. */
            ALF_CALL(column, v + i);
        } else {
            ALF_MIX(i, 4 + i, 8 + i, 12 + i, i);
        }
    }
    ALF_MIX(0, 5, 10, 15, 8);
    ALF_MIX(1, 6, 11, 12, 9);
    ALF_MIX(2, 7, 8, 13, 10);
    ALF_MIX(3, 4, 9, 14, 11);
}

u64 alf_step_round(void *room)
{
    alf_round(room);
    return 0;
}

/* Takes the same time wherever the tag differs. */
ALF_INLINE bool alf_authentic(const u32 *keyed, const volatile u32 *message, const volatile u32 *tag)
{
    u64 first = 0;
    struct alf_scratch *room = scratch.lookup((void *)&first);

    if (!room)
        return false;
    u32 *v = room->state;
    volatile u32 *m = room->words;

#pragma unroll
    for (int i = 0; i < 8; i++)
        v[i] = keyed[i];
    v[8] = 0x6a09e667, v[9] = 0xbb67ae85, v[10] = 0x3c6ef372, v[11] = 0xa54ff53a;
    v[12] = 0x510e527f ^ (64 + 48), v[13] = 0x9b05688c, v[14] = ~0x1f83d9ab, v[15] = 0x5be0cd19;

    ALF_ORDERED_ROUND(0x0123456789abcdefULL);
    ALF_ORDERED_ROUND(0xea489fd61c02b753ULL);
    ALF_ORDERED_ROUND(0xb8c052fdae367194ULL);
    ALF_ORDERED_ROUND(0x7931dcbe265a40f8ULL);
    ALF_ORDERED_ROUND(0x905724afe1bc683dULL);
    ALF_ORDERED_ROUND(0x2c6a0b834d75fe19ULL);
    ALF_ORDERED_ROUND(0xc51fed4a0763928bULL);
    ALF_ORDERED_ROUND(0xdb7ec13950f4862aULL);
    ALF_ORDERED_ROUND(0x6fe9b308c2d714a5ULL);
    ALF_ORDERED_ROUND(0xa2847615fb9e3cd0ULL);

    u32 wrong = 0;
#pragma unroll
    for (int i = 0; i < 4; i++)
        wrong |= keyed[i] ^ v[i] ^ v[i + 8] ^ tag[i];
    return !wrong;
}
