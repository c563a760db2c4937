/* Lets the service bind a UDP port on which the keeper hears tokens. See alfwrapper/enforce/keeper/token_ports.py.
 *
 * A hook cannot wait for the keeper to close its socket. But that socket has SO_REUSEADDR, so the bind succeeds
 * if the service's has it too. The keeper is told, and lets go. */
#pragma once
#include "table.h"

BPF_F_TABLE("array", int, struct alf_held, held, 1, BPF_F_MMAPABLE);
BPF_RINGBUF_OUTPUT(wanted, 1);

enum { ALF_SOL_SOCKET = 1, ALF_SO_REUSEADDR = 2, ALF_SO_BROADCAST = 6 };

ALF_INLINE void alf_claim_port(struct bpf_sock_addr *call)
{
    u64 first = 0, on = 1, port = __builtin_bswap16(call->user_port);
    const struct alf_held *ports = held.lookup((void *)&first);

    ALF_OPAQUE(port);
    if (!ports || !ports->port[port & 0xffff])
        return;
    struct alf_claim claim = {bpf_get_socket_cookie(call), port};
    bpf_setsockopt(call, ALF_SOL_SOCKET, ALF_SO_REUSEADDR, &on, 4);
    wanted.ringbuf_output(&claim, sizeof(claim), 0);
}
