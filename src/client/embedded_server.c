#include "client/embedded_server.h"

#include <errno.h>

#include "base/clock.h"
#include "base/system_info.h"
#include "net/address.h"

enum { RETRY_MS = 1000, LONGEST_RETRY_MS = 60000 };

/* The worker can train without its server. A server that was dismissed, or could not listen, is started again
 * after a pause. That would not help if the process has reached one of its limits, so that is reported. */
static void *serve(void *context) {
    kl_embedded_server *server = context;
    kl_error err;
    for (uint32_t wait_ms = RETRY_MS; kl_pserver_serve(&server->options, &err) && err.code != KL_EFAILED;
         wait_ms = KL_MIN(2 * wait_ms, LONGEST_RETRY_MS)) {
        if (err.os_errno == ENOMEM || err.os_errno == EMFILE || err.os_errno == EAGAIN) {
            server->failure = err;
            kl_error_prefix(&server->failure, "this worker's server");
            break;
        }
        kl_logf(&server->options.log, "this worker's server has ended: %s", err.text);
        if (server->draining || !kl_thread_rest(&server->thread, wait_ms)) break;
    }
    server->ended = true;
    return NULL;
}

/* The server listens only on loopback if the master is there, and otherwise on every interface. */
static const char *choose_interface(const char *master) {
    const char *given = kl_environment("KILTER_LISTEN");
    kl_address address;
    struct sockaddr_storage socket;
    kl_error ignored; /* The worker has already reached this address. */
    if (given) return given;
    if (kl_address_parse(master, &address, &ignored) || kl_address_resolve(&address, &socket, &ignored))
        return "0.0.0.0";
    if (socket.ss_family == AF_INET6) return kl_is_loopback((struct sockaddr *)&socket) ? "::1" : "::";
    return kl_is_loopback((struct sockaddr *)&socket) ? "127.0.0.1" : "0.0.0.0";
}

kl_code kl_embedded_server_start(kl_embedded_server *server, const char *store, const char *folder,
                                 const kl_link *worker, kl_error *err) {
    static const sig_atomic_t never;
    server->folder = kl_path_of("%s", folder);
    server->options = (kl_pserver_options){.store = store,
                                           .folder = server->folder.text,
                                           .listen = choose_interface(worker->leader.address),
                                           .host_worker = worker->hello.id,
                                           .quit = &server->thread.stopping,
                                           .drain = &server->draining,
                                           .stop = &never,
                                           .ready = &server->ready,
                                           .log = worker->io->log};
    return kl_thread_start(&server->thread, serve, server, err);
}

void kl_embedded_server_hand_over(kl_embedded_server *server) {
    server->draining = true;
    while (server->thread.started && !server->ended) kl_sleep_ms(KL_TICK_US / 1000);
}

void kl_embedded_server_stop(kl_embedded_server *server) { kl_thread_join(&server->thread); }
