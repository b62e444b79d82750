#include "client/embedded_server.h"

#include <errno.h>
#include <string.h>

#include "base/clock.h"
#include "base/system.h"
#include "net/address.h"

enum { RETRY_MS = 1000, LONGEST_RETRY_MS = 60000 };

/* The worker trains on without it. Another may do better where one was sent away or could not listen, but
 * not where this process has reached one of its limits. */
static void *serve(void *context) {
    kl_embedded_server *embedded_server = context;
    kl_error err;
    for (uint32_t wait_ms = RETRY_MS;
         kl_pserver_serve(&embedded_server->options, &err) && err.code != KL_EFAILED;
         wait_ms = KL_MIN(2 * wait_ms, LONGEST_RETRY_MS)) {
        if (err.os_errno == ENOMEM || err.os_errno == EMFILE || err.os_errno == EAGAIN) {
            embedded_server->failure = err;
            kl_error_prefix(&embedded_server->failure, "this worker's server");
            break;
        }
        kl_logf(&embedded_server->options.log, "this worker's server has ended: %s", err.text);
        if (embedded_server->draining || !kl_thread_rest(&embedded_server->thread, wait_ms)) break;
    }
    embedded_server->ended = true;
    return NULL;
}

/* As far as the master can be reached, and no further. */
static const char *choose_interface(const char *master) {
    const char *given = kl_environment("KILTER_LISTEN");
    kl_address address;
    struct sockaddr_storage socket;
    kl_error ignored; /* the worker has reached it */
    if (given) return given;
    if (kl_address_parse(master, &address, &ignored) || kl_address_resolve(&address, &socket, &ignored))
        return "0.0.0.0";
    if (socket.ss_family == AF_INET6) return kl_is_loopback((struct sockaddr *)&socket) ? "::1" : "::";
    return kl_is_loopback((struct sockaddr *)&socket) ? "127.0.0.1" : "0.0.0.0";
}

kl_code kl_embedded_server_start(kl_embedded_server *embedded_server, const char *store, const char *folder,
                                 const kl_link *worker, kl_error *err) {
    static const sig_atomic_t never;
    embedded_server->folder = kl_path_of("%s", folder);
    embedded_server->options = (kl_pserver_options){.store = store,
                                                    .folder = embedded_server->folder.text,
                                                    .listen = choose_interface(worker->leader.address),
                                                    .host_worker = worker->hello.id,
                                                    .quit = &embedded_server->thread.stopping,
                                                    .drain = &embedded_server->draining,
                                                    .stop = &never,
                                                    .ready = &embedded_server->ready,
                                                    .log = worker->io->log};
    return kl_thread_start(&embedded_server->thread, serve, embedded_server, err);
}

void kl_embedded_server_hand_over(kl_embedded_server *embedded_server) {
    embedded_server->draining = true;
    while (embedded_server->thread.started && !embedded_server->ended) kl_sleep_ms(KL_TICK_US / 1000);
}

void kl_embedded_server_stop(kl_embedded_server *embedded_server) {
    kl_thread_join(&embedded_server->thread);
}
