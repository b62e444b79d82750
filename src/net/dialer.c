#include "net/dialer.h"

#include <unistd.h>

#include "net/connection.h"
#include "net/unix_socket.h"

/* This applies only while the host has another address to try. */
enum { ADDRESS_PATIENCE_US = 500000 };

static void try_target(kl_connection *c);

static void on_abandoned(uv_handle_t *handle) {
    kl_connection *c = handle->data;
    if (c->stage == KL_ENDED) {
        kl_connection_free(c);
        return;
    }
    kl_connection_open_socket(c);
    c->target = c->target->ai_next;
    try_target(c);
}

/* Callers take ECONNREFUSED as proof that a process is gone. So if any address was silent, and the process
 * may still be there, the cause is ETIMEDOUT. */
static void give_up_target(kl_connection *c, int cause) {
    bool silent = c->cause == ETIMEDOUT;
    bool refused = cause == ECONNREFUSED || c->cause == ECONNREFUSED;
    c->cause = silent || cause == ETIMEDOUT ? ETIMEDOUT : refused ? ECONNREFUSED : cause;
    if (c->target->ai_next)
        kl_connection_close_socket(c, on_abandoned);
    else
        kl_connection_end(c, c->cause);
}

static void begin(kl_connection *c) {
    kl_resolver_close(c->lookup);
    c->lookup = NULL;
    kl_connection_begin(c);
}

static void on_connected(uv_connect_t *request, int status) {
    kl_connection *c = request->handle->data;
    if (uv_is_closing((uv_handle_t *)&c->tcp)) return;
    if (status)
        give_up_target(c, -status);
    else
        begin(c);
}

static bool connect_unix_socket(kl_connection *c) {
    int fd = c->loop->only_tcp ? -1 : kl_unix_socket_connect(c->target->ai_addr, c->target->ai_addrlen);
    c->unix_socket = fd >= 0 && !uv_tcp_open(&c->tcp, fd);
    if (fd >= 0 && !c->unix_socket) close(fd);
    return c->unix_socket;
}

static void try_target(kl_connection *c) {
    c->since_us = c->loop->io.now_us;
    if (connect_unix_socket(c)) {
        kl_connection_guard_socket(c);
        begin(c);
        return;
    }
    int status = uv_tcp_connect(&c->connecting, &c->tcp, c->target->ai_addr, on_connected);
    kl_connection_guard_socket(c);
    if (status) give_up_target(c, -status);
}

static void advance(kl_connection *c) {
    kl_error problem;
    if (!c->lookup || !kl_resolver_is_done(c->lookup)) return;
    if (c->target) {
        if (c->target->ai_next && c->loop->io.now_us - c->since_us > ADDRESS_PATIENCE_US)
            give_up_target(c, ETIMEDOUT);
    } else if ((c->target = kl_resolver_result(c->lookup, &problem))) {
        try_target(c);
    } else {
        kl_loop_warn(c->loop, &problem);
        kl_connection_end(c, EHOSTUNREACH);
    }
}

void kl_dialer_advance(kl_loop_state *loop) {
    for (kl_connection *c = TAILQ_FIRST(&loop->connections[KL_DIALING]), *next; c; c = next) {
        next = TAILQ_NEXT(c, entry);
        advance(c);
    }
}

static void wake(void *handle) { uv_async_send(handle); }

kl_conn *kl_dialer_connect(kl_io *io, const char *text) {
    kl_connection *c = kl_connection_new((kl_loop_state *)io, false);
    if (!c) return NULL;
    kl_address address;
    if (kl_address_parse(text, &address, &(kl_error){0}))
        kl_connection_end(c, EHOSTUNREACH);
    else if ((c->lookup = kl_resolver_begin(&address, wake, &c->loop->wake)))
        advance(c);
    else
        kl_connection_end(c, ENOMEM);
    return &c->conn;
}
