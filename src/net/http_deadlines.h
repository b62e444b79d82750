/* http_deadlines.h: drops the connections of an HTTP server that take too long. libmicrohttpd's own timeout
 * starts again with every byte, so a client that trickles could keep a connection for ever. Any thread may
 * call. */
#ifndef KL_NET_HTTP_DEADLINES_H
#define KL_NET_HTTP_DEADLINES_H

#include "base/thread.h"

enum {
    KL_HTTP_IDLE_MS = 120000, /* This long may pass between two requests. */
    KL_HTTP_HURRIED_MS =
        1000, /* It replaces that when the server drains, and every limit when it is crowded. */
};

typedef enum { KL_HTTP_TRANSFERRING, KL_HTTP_HANDLING, KL_HTTP_IDLE } kl_http_phase;

typedef struct kl_http_timer {
    int fd;
    _Atomic uint64_t state; /* It holds the phase, and the time at which that began. */
    struct kl_http_timer *previous, *next;
} kl_http_timer;

/* Set the first two fields, and zero the rest. */
typedef struct {
    uint32_t transfer_ms; /* A request must arrive within this time, and so must its reply be taken. */
    size_t crowd;         /* The server is crowded with this many connections. */
    atomic_bool draining;
    atomic_size_t count;
    pthread_mutex_t lock;
    kl_http_timer *first;
    kl_thread thread;
} kl_http_deadlines;

kl_code kl_http_deadlines_start(kl_http_deadlines *deadlines, kl_error *err);
void kl_http_deadlines_stop(kl_http_deadlines *deadlines); /* accepts one that was never started */
/* A new connection is transferring. Remove its timer before closing its socket. */
void kl_http_timer_add(kl_http_deadlines *deadlines, kl_http_timer *timer, int fd);
void kl_http_timer_remove(kl_http_deadlines *deadlines, kl_http_timer *timer);
void kl_http_timer_enter(kl_http_timer *timer, kl_http_phase phase);

#endif
