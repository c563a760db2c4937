/* Repetition without loops.
 *
 * With CAP_BPF alone, Linux 6.1 and 6.12 refuse every loop: the verifier also follows the
 * mispredicted branch, which never ends. Unrolled, the filter would be too large to attach.
 * So a loop's body is a function, a step, and only the calls are unrolled. BCC cannot link
 * a call, so ALF_CALL(NAME, ...) calls a made-up helper, and alfwrapper/bpf/linker.py points
 * that call at the function alf_step_NAME.
 *
 * ALF_HARDENED is 1 for such a loader. The kernel then adds barriers against speculation,
 * and the filter gives up some fast paths to stay small enough. */
#pragma once
#include "../alfwrapper.h"

/* Otherwise a misspelt name in an #if would leave code out in silence. */
#pragma clang diagnostic error "-Wundef"

#define ALF_CALL(step, state) ((u64(*)(void *))ALF_STEP_##step)(state)

#if ALF_HARDENED
#define ALF_LOOP _Pragma("unroll") for
#else
#define ALF_LOOP _Pragma("nounroll") for /* It leaves more room for a user's filter. */
#endif

/* Takes a step until it gives 0, at most so many times. */
#define ALF_REPEAT(times, step, state) ALF_LOOP (int i = 0; i < (times) && ALF_CALL(step, state); i++)

/* A result that is made only on the way out. The compiler would store it before each test that may lead there, and
 * with CAP_BPF alone the kernel puts a barrier behind nearly every store to the stack. */
ALF_INLINE u64 alf_late(u64 result)
{
    asm volatile("" : "+r"(result));
    return result;
}

/* The same number, but the verifier knows nothing about it, since it cannot know that `zero` is 0. Where many ways
 * through the code meet, it then takes them for one. Otherwise Linux 6.1 verifies the rest for each, and gives up. */
ALF_INLINE u64 alf_blur(u64 value, u64 zero)
{
    asm volatile("%0 += %1" : "+r"(value) : "r"(zero));
    return value;
}
