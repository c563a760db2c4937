/* The stock filters are compiled once, with every kind of rule. Switches choose among the kinds at load time.
 *
 * layouts.h defines ALF_<NAME> as ALF_SWITCH(number) for each one. Use it as a condition, never in an #if.
 * A switch is a jump that no compiler would emit, since it tests the frame pointer. alfwrapper/bpf/switches.py
 * decides each such jump, and removes the code that can then no longer be reached, along with the maps that only
 * that code uses. So a kind that is not in use costs no time, no memory and no work of the verifier. */
#pragma once

#define ALF_SWITCH(number)                                       \
    ({                                                           \
        __label__ on;                                            \
        bool is_on = true;                                       \
                                                                 \
        asm goto("if r10 == %0 goto %l1" : : "i"(number) : : on); \
        is_on = false;                                           \
    on:                                                          \
        is_on;                                                   \
    })
