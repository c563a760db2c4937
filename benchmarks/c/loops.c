/* The timed loops. In Python, the interpreter's own cost would pull every ratio towards 1.
 * Each gives nanoseconds, or a negative errno. */
#define _GNU_SOURCE
#include <errno.h>
#include <linux/bpf.h>
#include <netinet/in.h>
#include <poll.h>
#include <string.h>
#include <sys/socket.h>
#include <sys/syscall.h>
#include <time.h>
#include <unistd.h>

/* Loopback and veth deliver in a softirq on the sender's stack, so this covers the receiver too.
 * A kernel with CONFIG_IRQ_TIME_ACCOUNTING leaves that out, unless it is booted with tsc=noirqtime. */
static long cpu_time(void)
{
    struct timespec now;

    clock_gettime(CLOCK_THREAD_CPUTIME_ID, &now);
    return now.tv_sec * 1000000000L + now.tv_nsec;
}

/* Moves `total` bytes over a connection whose two ends are both ours. */
long stream(long from, long to, long total)
{
    static char chunk[65536];
    long start = cpu_time(), sent = 0, received = 0;

    while (received < total) {
        long count = sent == received ? send(from, chunk, sizeof(chunk), MSG_DONTWAIT | MSG_NOSIGNAL) : 0;

        if (count < 0)
            return -errno;
        sent += count;
        if ((count = recv(to, chunk, sizeof(chunk), MSG_DONTWAIT)) > 0)
            received += count;
        else if (!count || errno != EAGAIN || poll(&(struct pollfd){to, POLLIN, 0}, 1, 5000) != 1)
            return -ETIMEDOUT;
    }
    long spent = cpu_time() - start;

    while (received < sent) {
        long count = recv(to, chunk, sizeof(chunk), 0);

        if (count <= 0)
            return -EPIPE;
        received += count;
    }
    return (double)spent * total / sent;
}

/* Connects from each peer to `own`, or with `outgoing` from `own` to each peer.
 * Then accepts and resets, which leaves nothing in TIME_WAIT. */
long handshakes(long listener, long port, const struct in6_addr *peers, long count, long outgoing, const struct in6_addr *own)
{
    long start = cpu_time();

    for (long i = 0; i < count; i++) {
        struct sockaddr_in6 from = {.sin6_family = AF_INET6, .sin6_addr = outgoing ? *own : peers[i]};
        struct sockaddr_in6 to = {
            .sin6_family = AF_INET6, .sin6_port = htons(port), .sin6_addr = outgoing ? peers[i] : *own};
        int client = socket(AF_INET6, SOCK_STREAM | SOCK_NONBLOCK, 0), server = -1;

        setsockopt(client, SOL_SOCKET, SO_LINGER, &(struct linger){1, 0}, sizeof(struct linger));
        if (!bind(client, (void *)&from, sizeof(from)) &&
            (!connect(client, (void *)&to, sizeof(to)) || errno == EINPROGRESS))
            server = accept(listener, NULL, NULL);
        int error = errno;

        close(client);
        if (server < 0)
            return -error;
        close(server);
    }
    return cpu_time() - start;
}

/* Sends a datagram from each source to ::1. The server echoes it, and the client reads the echo. */
long echoes(long server, long client, long port, const struct in6_addr *sources, long count)
{
    struct sockaddr_in6 to = {.sin6_family = AF_INET6, .sin6_port = htons(port), .sin6_addr = in6addr_loopback}, from;
    struct {
        struct cmsghdr header;
        struct in6_pktinfo source;
    } control = {{CMSG_LEN(sizeof(struct in6_pktinfo)), IPPROTO_IPV6, IPV6_PKTINFO}};
    char data[64] = {};
    struct msghdr message = {&to, sizeof(to), &(struct iovec){data, sizeof(data)}, 1, &control, sizeof(control)};
    long start = cpu_time();

    setsockopt(client, SOL_SOCKET, SO_RCVTIMEO, &(struct timeval){2}, sizeof(struct timeval));
    for (long i = 0; i < count; i++) {
        socklen_t size = sizeof(from);

        control.source.ipi6_addr = sources[i];
        if (sendmsg(client, &message, 0) < 0 || recvfrom(server, data, sizeof(data), 0, (void *)&from, &size) < 0 ||
            sendto(server, data, sizeof(data), 0, (void *)&from, size) < 0 || recv(client, data, sizeof(data), 0) < 0)
            return -errno;
    }
    return cpu_time() - start;
}

/* Sends frames of one size from a bound packet socket. */
long inject(long sock, char *frames, long size, long count)
{
    enum { BATCH = 64 };
    struct mmsghdr messages[BATCH];
    struct iovec parts[BATCH];
    long start = cpu_time();

    for (long done = 0, sent; done < count; done += sent) {
        long batch = count - done < BATCH ? count - done : BATCH;

        for (long i = 0; i < batch; i++) {
            parts[i] = (struct iovec){frames + (done + i) * size, size};
            messages[i] = (struct mmsghdr){.msg_hdr = {.msg_iov = &parts[i], .msg_iovlen = 1}};
        }
        if ((sent = sendmmsg(sock, messages, batch, 0)) < 0)
            return -errno;
    }
    return cpu_time() - start;
}

/* One BPF_PROG_TEST_RUN for each frame: `repeat` would only show a hot cache and a trained predictor.
 * Adds up the kernel's own timing of the program. That is wall time, so a run that was interrupted
 * is left out, and the others stand in for it. */
long judge(long program, const char *frames, long size, long count, char *results)
{
    enum { INTERRUPTED = 20000 };
    long total = 0, kept = 0;

    for (long i = 0; i < count; i++) {
        union bpf_attr run;

        memset(&run, 0, sizeof(run));
        run.test.prog_fd = program;
        run.test.data_in = (long)(frames + i * size);
        run.test.data_size_in = size;
        if (syscall(SYS_bpf, BPF_PROG_TEST_RUN, &run, sizeof(run)))
            return -errno;
        results[i] = run.test.retval;
        if (run.test.duration < INTERRUPTED)
            total += run.test.duration, kept++;
    }
    return kept ? (double)total * count / kept : -ERANGE;
}

/* Gives many keys of a map the same value. */
long fill(long map, const char *keys, long size, long count, const char *value)
{
    long start = cpu_time();

    for (long i = 0; i < count; i++) {
        union bpf_attr update;

        memset(&update, 0, sizeof(update));
        update.map_fd = map;
        update.key = (long)(keys + i * size);
        update.value = (long)value;
        if (syscall(SYS_bpf, BPF_MAP_UPDATE_ELEM, &update, sizeof(update)))
            return -errno;
    }
    return cpu_time() - start;
}
