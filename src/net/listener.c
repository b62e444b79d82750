#include "net/listener.h"

#include <stdio.h>
#include <string.h>
#include <sys/resource.h>
#include <unistd.h>

#include "base/rlimits.h"
#include "net/address_probe.h"
#include "net/connection.h"
#include "net/unix_socket.h"

enum {
    MOST_CONNECTIONS = 16384,
    MOST_STRANGERS = 1024,
    SPARE_DESCRIPTORS = 256, /* These stay free for checkpoints and the store, whatever peers do. */
    PROOF_PATIENCE_US = 10000000,
    BACKLOG = 4096,
};

static size_t allow_connections(void) {
    size_t descriptors = kl_rlimit_raise(RLIMIT_NOFILE, MOST_CONNECTIONS + SPARE_DESCRIPTORS);
    return descriptors - KL_MIN(descriptors / 2, SPARE_DESCRIPTORS);
}

/* At the limit, the oldest connection that has not finished its handshake is closed. A real member needs only
 * a moment for that, and tries again. A connection that shares memory counts for two pipes as well. */
static void on_accept(uv_stream_t *listener, int status) {
    kl_loop_state *loop = listener->loop->data;
    kl_loop_read_clock(loop);
    kl_connection *c = status ? NULL : kl_connection_new(loop, true);
    if (!c) return;
    if (uv_accept(listener, (uv_stream_t *)&c->tcp)) {
        kl_connection_end(c, 0);
        return;
    }
    c->unix_socket = listener == (uv_stream_t *)&loop->unix_socket_listener;
    kl_connection_guard_socket(c);
    size_t strangers = loop->counts[KL_STRANGER];
    if (strangers > MOST_STRANGERS ||
        strangers + loop->counts[KL_PROVED] + 2 * loop->lenders.count > loop->most_connections)
        kl_connection_end(TAILQ_FIRST(&loop->connections[KL_STRANGER]), 0);
    if (c->stage != KL_ENDED) {
        kl_connection_begin(c);
        return;
    }
    kl_error full;
    kl_error_set(&full, KL_ENOMEM, 0, "refusing connections beyond %zu%s", loop->most_connections,
                 loop->most_connections < MOST_CONNECTIONS ? ": raise `ulimit -n`" : "");
    kl_loop_warn(loop, &full);
}

void kl_listener_drop_idlers(kl_loop_state *loop) {
    for (kl_connection *c; (c = TAILQ_FIRST(&loop->connections[KL_STRANGER])) &&
                           loop->io.now_us - c->since_us > PROOF_PATIENCE_US;)
        kl_connection_end(c, 0);
}

/* Only an address of this machine is tested. Any other may lead here through a NAT that cannot be seen from
 * here. */
static bool leads_nowhere(const kl_address *address) {
    kl_error err;
    return (kl_address_is_numeric(address) || !strcmp(address->host, "localhost")) &&
           kl_is_this_machine(address) && kl_probe(address, -1, &err) && err.os_errno == ECONNREFUSED;
}

/* A failure is ignored, since peers then use TCP. */
static void listen_unix_socket(kl_loop_state *loop, const struct sockaddr *bound) {
    int fd = loop->only_tcp ? -1 : kl_unix_socket_bind(bound);
    if (fd < 0) return;
    if (uv_tcp_open(&loop->unix_socket_listener, fd))
        close(fd);
    else
        uv_listen((uv_stream_t *)&loop->unix_socket_listener, BACKLOG, on_accept);
}

kl_code kl_listener_open(kl_loop_state *loop, const char *listen, const char *advertise, char *address,
                         size_t capacity, kl_error *err) {
    kl_address bound, told;
    struct sockaddr_storage socket;
    if (!listen) listen = "127.0.0.1";
    if (kl_address_parse(listen, &bound, err) || kl_address_resolve(&bound, &socket, err))
        return kl_wrap(err, "--listen");
    if (kl_address_parse(advertise ? advertise : listen, &told, err)) return kl_wrap(err, "--advertise");
    loop->most_connections = allow_connections();
    int size = sizeof socket, status = uv_tcp_bind(&loop->listener, (struct sockaddr *)&socket, 0);
    if (!status) status = uv_listen((uv_stream_t *)&loop->listener, BACKLOG, on_accept);
    if (!status) status = uv_tcp_getsockname(&loop->listener, (struct sockaddr *)&socket, &size);
    if (status) return kl_fail(err, KL_EIO, -status, "--listen %s", listen);
    listen_unix_socket(loop, (struct sockaddr *)&socket);
    bound = kl_address_of((struct sockaddr *)&socket);
    if (!told.port) told.port = bound.port;
    kl_address_replace_wildcard(&told);
    snprintf(address, capacity, "%s", kl_address_format(&told).text);
    if (!advertise || !leads_nowhere(&told)) return KL_OK;
    return kl_fail(err, KL_EUNAVAILABLE, 0,
                   "nothing listens at %s, and this process is at %s: correct --advertise or --listen",
                   address, kl_address_format(&bound).text);
}
