#include "launch/broadcast_connection.h"

#include <errno.h>
#include <poll.h>
#include <stdio.h>
#include <stdlib.h>

#include "base/clock.h"
#include "base/thread.h"
#include "net/address.h"
#include "net/loop.h"

/* This stands in for a job's id, so that no other server with the same secret is taken for a chief. */
static const uint64_t broadcast_id = 0x66666f646e6168;

struct kl_broadcast_connection {
    kl_machine machine; /* It comes first, so that events can cast it to the connection. */
    kl_loop *loop;
    char address[sizeof(kl_address) + 8];
    kl_buf reply;

    /* These are used by the end that listens. */
    kl_thread thread;
    kl_broadcast_answer *answer;
    void *context;

    /* These are used by the end that calls. */
    kl_conn *conn;
    bool answered;
    int cause;
};

static void on_request(kl_machine *machine, kl_conn *conn, const kl_frame *frame) {
    kl_broadcast_connection *link = (kl_broadcast_connection *)machine;
    kl_io *io = kl_loop_io(link->loop);
    kl_buf reply = {0};
    link->answer(link->context, kl_reader_of(frame->head), &reply);
    if (reply.failed)
        io->close(io, conn);
    else
        io->send(io, conn, kl_span_of(&reply), NULL);
    kl_buf_free(&reply);
}

static void on_reply(kl_machine *machine, kl_conn *conn, const kl_frame *frame) {
    (void)conn;
    kl_broadcast_connection *link = (kl_broadcast_connection *)machine;
    kl_buf_assign(&link->reply, frame->head);
    link->answered = true;
}

static void on_closed(kl_machine *machine, kl_conn *conn, int cause) {
    (void)conn;
    kl_broadcast_connection *link = (kl_broadcast_connection *)machine;
    link->conn = NULL;
    link->cause = cause;
}

static void on_tick(kl_machine *machine) { (void)machine; }

static void *serve(void *context) {
    kl_broadcast_connection *link = context;
    while (!link->thread.stopping) kl_loop_turn(link->loop, &link->machine);
    return NULL;
}

static kl_code start(kl_broadcast_connection *link, kl_access access, const kl_log *log, kl_error *err) {
    if (kl_loop_open(log, &link->loop, err)) return err->code;
    kl_loop_work_alone(link->loop);
    access.job_id = broadcast_id;
    kl_loop_set_access(link->loop, &access);
    if (!link->answer) return KL_OK;
    char advertised[sizeof link->address];
    if (kl_loop_listen(link->loop, link->address, NULL, advertised, sizeof advertised, err))
        return kl_fail(err, KL_EIO, err->os_errno, "change --handoff-port: listen at %s", link->address);
    return kl_thread_start(&link->thread, serve, link, err);
}

kl_code kl_broadcast_connection_open(const char *address, const kl_access *access,
                                     kl_broadcast_answer *answer, void *context, const kl_log *log,
                                     kl_broadcast_connection **out, kl_error *err) {
    kl_broadcast_connection *link = *out = calloc(1, sizeof *link);
    if (!link) return kl_fail_memory(err);
    link->machine =
        (kl_machine){.receive = answer ? on_request : on_reply, .closed = on_closed, .tick = on_tick};
    link->answer = answer;
    link->context = context;
    snprintf(link->address, sizeof link->address, "%s", address);
    if (!start(link, *access, log, err)) return KL_OK;
    kl_broadcast_connection_close(link);
    *out = NULL;
    return kl_error_code(err);
}

void kl_broadcast_connection_close(kl_broadcast_connection *link) {
    if (!link) return;
    kl_thread_tell_to_stop(&link->thread);
    if (link->loop) kl_loop_wake(link->loop);
    kl_thread_join(&link->thread);
    kl_loop_close(link->loop);
    kl_buf_free(&link->reply);
    free(link);
}

static bool is_readable(int fd) { return poll(&(struct pollfd){.fd = fd, .events = POLLIN}, 1, 0) > 0; }

kl_code kl_broadcast_connection_ask(kl_broadcast_connection *link, kl_span request, uint32_t timeout_ms,
                                    int cancel_fd, kl_reader *reply, kl_error *err) {
    kl_io *io = kl_loop_io(link->loop);
    link->answered = false;
    link->cause = 0;
    if (!link->conn) link->conn = io->connect(io, link->address);
    if (!link->conn) return kl_fail_memory(err);
    io->send(io, link->conn, request, NULL);
    uint64_t deadline_ms = kl_now_ms() + timeout_ms;
    while (link->conn && !link->answered && kl_now_ms() < deadline_ms && !is_readable(cancel_fd))
        kl_loop_turn(link->loop, &link->machine);
    *reply = kl_reader_of(kl_span_of(&link->reply));
    if (link->answered) return link->reply.failed ? kl_fail_memory(err) : KL_OK;
    if (link->conn) io->close(io, link->conn); /* A late reply must not pass for the next one. */
    link->conn = NULL;
    if (kl_access_is_refusal(link->cause, err)) return kl_wrap(err, "the chief, at %s", link->address);
    if (link->cause == EPROTO || link->cause == ESTALE)
        return kl_fail(err, KL_EINVAL, 0, "another program listens at %s: change --handoff-port",
                       link->address);
    return kl_fail(err, KL_EAGAIN, 0, "the chief, at %s, does not answer", link->address);
}
