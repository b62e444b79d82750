#include "library/companion.h"

#include <errno.h>
#include <string.h>

#include "base/clock.h"
#include "base/system.h"
#include "net/address.h"

enum { RETRY_MS = 1000, LONGEST_RETRY_MS = 60000 };

/* The worker trains on without it. Another may do better where one was sent away or could not listen, but
 * not where this process has reached one of its limits. */
static void *serve(void *context) {
    kl_companion *companion = context;
    kl_error err;
    for (uint32_t wait_ms = RETRY_MS; kl_pserver_serve(&companion->options, &err) && err.code != KL_EFAILED;
         wait_ms = KL_MIN(2 * wait_ms, LONGEST_RETRY_MS)) {
        if (err.os_errno == ENOMEM || err.os_errno == EMFILE || err.os_errno == EAGAIN) {
            companion->failure = err;
            kl_error_prefix(&companion->failure, "this worker's server");
            break;
        }
        kl_logf(&companion->options.log, "this worker's server has ended: %s", err.text);
        if (companion->draining || !kl_thread_rest(&companion->thread, wait_ms)) break;
    }
    companion->ended = true;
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

kl_code kl_companion_start(kl_companion *companion, const char *store, const char *folder,
                           const kl_link *worker, kl_error *err) {
    static const sig_atomic_t never;
    companion->folder = kl_path_of("%s", folder);
    companion->options = (kl_pserver_options){.store = store,
                                              .folder = companion->folder.text,
                                              .listen = choose_interface(worker->leader.address),
                                              .partner = worker->hello.id,
                                              .quit = &companion->thread.stopping,
                                              .drain = &companion->draining,
                                              .stop = &never,
                                              .ready = &companion->ready,
                                              .log = worker->port->log};
    return kl_thread_start(&companion->thread, serve, companion, err);
}

void kl_companion_hand_over(kl_companion *companion) {
    companion->draining = true;
    while (companion->thread.started && !companion->ended) kl_sleep_ms(KL_TICK_US / 1000);
}

void kl_companion_stop(kl_companion *companion) { kl_thread_join(&companion->thread); }
