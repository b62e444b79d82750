#include "launch/broadcast_connection.h"

#include <errno.h>
#include <poll.h>
#include <stdlib.h>

#include "base/clock.h"
#include "base/thread.h"
#include "net/loop.h"

/* This stands in for a job's id, so that no other server with the same secret is taken for a chief. */
static const uint64_t broadcast_id = 0x66666f646e6168;

struct kl_broadcast_connection {
    kl_machine machine; /* It comes first, so that events can cast it to the connection. */
    kl_loop *loop;
    kl_address_text address;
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
    kl_broadcast_connection *connection = (kl_broadcast_connection *)machine;
    kl_io *io = kl_loop_io(connection->loop);
    kl_buf reply = {0};
    connection->answer(connection->context, kl_reader_of(frame->head), &reply);
    if (reply.failed)
        io->close(io, conn);
    else
        io->send(io, conn, kl_span_of(&reply), NULL);
    kl_buf_free(&reply);
}

static void on_reply(kl_machine *machine, kl_conn *conn, const kl_frame *frame) {
    (void)conn;
    kl_broadcast_connection *connection = (kl_broadcast_connection *)machine;
    kl_buf_assign(&connection->reply, frame->head);
    connection->answered = true;
}

static void on_closed(kl_machine *machine, kl_conn *conn, int cause) {
    (void)conn;
    kl_broadcast_connection *connection = (kl_broadcast_connection *)machine;
    connection->conn = NULL;
    connection->cause = cause;
}

static void *serve(void *context) {
    kl_broadcast_connection *connection = context;
    while (!connection->thread.stopping) kl_loop_turn(connection->loop, &connection->machine);
    return NULL;
}

static kl_code start(kl_broadcast_connection *connection, kl_access access, const kl_log *log,
                     kl_error *err) {
    if (kl_loop_open(log, &connection->loop, err)) return err->code;
    kl_loop_work_alone(connection->loop);
    access.job_id = broadcast_id;
    kl_loop_set_access(connection->loop, &access);
    if (!connection->answer) return KL_OK;
    char advertised[sizeof connection->address.text];
    if (kl_loop_listen(connection->loop, connection->address.text, NULL, advertised, sizeof advertised, err))
        return kl_fail(err, KL_EIO, err->os_errno, "change --handoff-port: listen at %s",
                       connection->address.text);
    return kl_thread_start(&connection->thread, serve, connection, err);
}

kl_code kl_broadcast_connection_open(const kl_address *address, const kl_access *access,
                                     kl_broadcast_answer *answer, void *context, const kl_log *log,
                                     kl_broadcast_connection **out, kl_error *err) {
    kl_broadcast_connection *connection = *out = calloc(1, sizeof *connection);
    if (!connection) return kl_fail_memory(err);
    connection->machine = (kl_machine){.receive = answer ? on_request : on_reply, .closed = on_closed};
    connection->answer = answer;
    connection->context = context;
    connection->address = kl_address_format(address);
    if (!start(connection, *access, log, err)) return KL_OK;
    kl_broadcast_connection_close(connection);
    *out = NULL;
    return kl_error_code(err);
}

void kl_broadcast_connection_close(kl_broadcast_connection *connection) {
    if (!connection) return;
    kl_thread_tell_to_stop(&connection->thread);
    if (connection->loop) kl_loop_wake(connection->loop);
    kl_thread_join(&connection->thread);
    kl_loop_close(connection->loop);
    kl_buf_free(&connection->reply);
    free(connection);
}

static bool is_readable(int fd) { return poll(&(struct pollfd){.fd = fd, .events = POLLIN}, 1, 0) > 0; }

kl_code kl_broadcast_connection_ask(kl_broadcast_connection *connection, kl_span request, uint32_t timeout_ms,
                                    int cancel_fd, kl_reader *reply, kl_error *err) {
    kl_io *io = kl_loop_io(connection->loop);
    connection->answered = false;
    connection->cause = 0;
    if (!connection->conn) connection->conn = io->connect(io, connection->address.text);
    if (!connection->conn) return kl_fail_memory(err);
    io->send(io, connection->conn, request, NULL);
    uint64_t deadline_ms = kl_now_ms() + timeout_ms;
    while (connection->conn && !connection->answered && kl_now_ms() < deadline_ms && !is_readable(cancel_fd))
        kl_loop_turn(connection->loop, &connection->machine);
    *reply = kl_reader_of(kl_span_of(&connection->reply));
    if (connection->answered) return connection->reply.failed ? kl_fail_memory(err) : KL_OK;
    if (connection->conn) io->close(io, connection->conn); /* A late reply must not pass for the next one. */
    connection->conn = NULL;
    if (kl_access_is_refusal(connection->cause, err))
        return kl_wrap(err, "the chief, at %s", connection->address.text);
    if (connection->cause == EPROTO || connection->cause == ESTALE)
        return kl_fail(err, KL_EINVAL, 0, "another program listens at %s: change --handoff-port",
                       connection->address.text);
    return kl_fail(err, KL_EAGAIN, 0, "the chief, at %s, does not answer", connection->address.text);
}
