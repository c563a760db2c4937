/* The last block of keyed BLAKE2s (RFC 7693), for a 48-byte message and a 16-byte tag.
 * The key's own block is compressed once, by the loader. */
#pragma once
#include "table.h"

#define ALF_ROTATE(x, n) ((x) >> (n) | (x) << (32 - (n)))
#define ALF_HALF_MIX(a, b, c, d, word, first, second) \
    v[a] += v[b] + (word);                            \
    v[d] = ALF_ROTATE(v[d] ^ v[a], first);            \
    v[c] += v[d];                                     \
    v[b] = ALF_ROTATE(v[b] ^ v[c], second)
/* The fence keeps the state in the stack, a mix at a time, rather than in spilled registers. */
#define ALF_MIX(a, b, c, d, i)                  \
    ALF_HALF_MIX(a, b, c, d, m[i], 16, 12);     \
    ALF_HALF_MIX(a, b, c, d, m[i + 1], 8, 7);   \
    asm volatile("" : : "r"(v), "r"(m) : "memory")

/* Without CAP_PERFMON the stack cannot be indexed by a variable, so each round's order
 * of words is code. A digit of `order` names a word, and those past the message are zero. */
#define ALF_WORD(order, i) m[i] = (order >> (60 - 4 * (i)) & 15) < 12 ? message[(order >> (60 - 4 * (i)) & 15) % 12] : 0
#define ALF_WORDS(order, i) ALF_WORD(order, i); ALF_WORD(order, i + 1); ALF_WORD(order, i + 2); ALF_WORD(order, i + 3)
#define ALF_ORDER(number, order) \
    case number: ALF_WORDS(order, 0); ALF_WORDS(order, 4); ALF_WORDS(order, 8); ALF_WORDS(order, 12); break

/* Takes the same time wherever the tag differs. */
ALF_INLINE bool alf_authentic(const u32 *keyed, const volatile u32 *message, const u32 *tag)
{
    u32 v[16] = {keyed[0], keyed[1], keyed[2], keyed[3], keyed[4], keyed[5], keyed[6], keyed[7],
                 0x6a09e667, 0xbb67ae85, 0x3c6ef372, 0xa54ff53a,
                 0x510e527f ^ (64 + 48), 0x9b05688c, ~0x1f83d9ab, 0x5be0cd19};
    volatile u32 m[16];

    /* A loop, because Linux 6.1 attaches about 2,500 instructions. */
#pragma nounroll
    for (u64 round = 0; round < 10; round++) {
        switch (round) {
            ALF_ORDER(0, 0x0123456789abcdefULL);
            ALF_ORDER(1, 0xea489fd61c02b753ULL);
            ALF_ORDER(2, 0xb8c052fdae367194ULL);
            ALF_ORDER(3, 0x7931dcbe265a40f8ULL);
            ALF_ORDER(4, 0x905724afe1bc683dULL);
            ALF_ORDER(5, 0x2c6a0b834d75fe19ULL);
            ALF_ORDER(6, 0xc51fed4a0763928bULL);
            ALF_ORDER(7, 0xdb7ec13950f4862aULL);
            ALF_ORDER(8, 0x6fe9b308c2d714a5ULL);
            ALF_ORDER(9, 0xa2847615fb9e3cd0ULL);
        }
        ALF_MIX(0, 4, 8, 12, 0);
        ALF_MIX(1, 5, 9, 13, 2);
        ALF_MIX(2, 6, 10, 14, 4);
        ALF_MIX(3, 7, 11, 15, 6);
        ALF_MIX(0, 5, 10, 15, 8);
        ALF_MIX(1, 6, 11, 12, 10);
        ALF_MIX(2, 7, 8, 13, 12);
        ALF_MIX(3, 4, 9, 14, 14);
    }
    u32 wrong = 0;
#pragma unroll
    for (int i = 0; i < 4; i++)
        wrong |= keyed[i] ^ v[i] ^ v[i + 8] ^ tag[i];
    return !wrong;
}
