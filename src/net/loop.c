#include "net/loop.h"

#include <sched.h>
#include <signal.h>
#include <stdlib.h>
#include <strings.h>

#include "base/clock.h"
#include "base/shm.h"
#include "base/system.h"
#include "net/loop_state.h"

enum { LONGEST_GAP_US = 5 * KL_TICK_US, COMPLAINT_US = 10000000, TRIM_US = 2000000 };
enum { SHORT_WAIT_US = 150, SHORT_WAITS = 16 };

static void on_tick(uv_timer_t *timer);

static void set_resting(kl_loop *loop, bool resting) {
    uint64_t ms = (resting ? KL_RESTING_TICK_US : KL_TICK_US) / 1000;
    loop->resting = resting;
    uv_timer_start(&loop->timer, on_tick, ms, ms);
}

void kl_loop_note_activity(kl_loop *loop) {
    if (loop->ticking) return;
    loop->active_us = loop->io.now_us;
    if (loop->resting) set_resting(loop, false);
}

void kl_loop_read_clock(kl_loop *loop) {
    uint64_t real_us = kl_now_us();
    uint64_t longest_us = loop->resting ? KL_RESTING_TICK_US + KL_TICK_US : LONGEST_GAP_US;
    loop->io.now_us += KL_MIN(real_us - loop->real_us, longest_us);
    loop->real_us = real_us;
    loop->stirred = true;
    loop->io.wall_us = kl_wall_us();
}

void kl_loop_complain(kl_loop *loop, const kl_error *trouble) {
    if (loop->io.now_us < loop->complaint_us) return;
    loop->complaint_us = loop->io.now_us + COMPLAINT_US;
    kl_logf(&loop->io.log, "%s", trouble->text);
}

static void io_close(kl_io *io, kl_conn *conn) {
    (void)io;
    kl_connection *c = (kl_connection *)conn;
    kl_connection_end(c, 0);
    c->cause = 0;
}

static void note_writing(kl_connection *c) {
    if (!c->queued_bytes) return;
    size_t queued = uv_stream_get_write_queue_size((uv_stream_t *)&c->tcp);
    if (queued < c->queued_bytes) c->conn.moved_us = c->loop->io.now_us;
    c->queued_bytes = queued;
}

static void on_wake(uv_async_t *wake) {
    kl_loop_read_clock(wake->loop->data);
    kl_io_tasks_collect(wake->loop->data);
    kl_dialer_advance(wake->loop->data);
}

static void on_tick(uv_timer_t *timer) {
    kl_loop *loop = timer->loop->data;
    kl_loop_read_clock(loop);
    for (kl_connection *c = TAILQ_FIRST(&loop->connections[KL_PROVED]); c; c = TAILQ_NEXT(c, entry))
        note_writing(c);
    kl_dialer_advance(loop);
    kl_listener_drop_idlers(loop);
    kl_shm_transport_collect(&loop->lenders, true);
    if (loop->machine && loop->machine->place && loop->io.now_us >= loop->trim_us) {
        loop->trim_us = loop->io.now_us + TRIM_US;
        kl_shm_trim();
    }
    loop->ticking = true;
    if (loop->machine) loop->machine->tick(loop->machine);
    loop->ticking = false;
    if (!loop->resting && loop->io.now_us - loop->active_us > KL_REST_AFTER_US) set_resting(loop, true);
    uv_stop(&loop->uv); /* or libuv would go on to wait, with the machine's caller none the wiser */
}

static uint64_t io_stopwatch(kl_io *io) {
    (void)io;
    return kl_now_us();
}

static void ignore_signal(int number) { (void)number; }

/* A handler, not SIG_IGN, which programs that we start would inherit. */
static void survive_broken_pipes(void) {
    struct sigaction action;
    if (sigaction(SIGPIPE, NULL, &action) || action.sa_handler != SIG_DFL) return;
    sigaction(SIGPIPE, &(struct sigaction){.sa_handler = ignore_signal, .sa_flags = SA_RESTART}, NULL);
}

kl_code kl_transport_from_environment(bool *only_tcp, kl_error *err) {
    const char *transport = kl_environment("KILTER_TRANSPORT");
    *only_tcp = transport && !strcasecmp(transport, "tcp");
    if (transport && !*only_tcp && strcasecmp(transport, "auto") != 0)
        return kl_fail(err, KL_EINVAL, 0, "KILTER_TRANSPORT is '%.40s': write auto or tcp", transport);
    return KL_OK;
}

kl_code kl_loop_open(const kl_log *log, kl_loop **out, kl_error *err) {
    *out = NULL;
    bool only_tcp;
    if (kl_transport_from_environment(&only_tcp, err)) return kl_error_code(err);
    kl_loop *loop = calloc(1, sizeof *loop);
    if (!loop) return kl_fail_memory(err);
    loop->only_tcp = only_tcp;
    int status = uv_loop_init(&loop->uv);
    if (!status && (status = uv_async_init(&loop->uv, &loop->wake, on_wake))) uv_loop_close(&loop->uv);
    if (status) {
        free(loop);
        return kl_fail(err, KL_EIO, -status, "start an event loop");
    }
    loop->uv.data = loop;
    loop->io = (kl_io){.connect = kl_dialer_connect,
                       .send = kl_connection_send,
                       .close = io_close,
                       .start = kl_io_tasks_start,
                       .stopwatch = io_stopwatch,
                       .thread_pool = kl_thread_pool_new(kl_usable_cores())};
    pthread_mutex_init(&loop->mutex, NULL);
    for (size_t stage = 0; stage < KL_ENDED; stage++) TAILQ_INIT(&loop->connections[stage]);
    if (log) loop->io.log = *log;
    kl_loop_read_clock(loop);
    uv_tcp_init(&loop->uv, &loop->listener);
    uv_tcp_init(&loop->uv, &loop->unix_socket_listener);
    uv_timer_init(&loop->uv, &loop->timer);
    set_resting(loop, false);
    kl_loop_note_activity(loop);
    survive_broken_pipes();
    *out = loop;
    return KL_OK;
}

static void close_handle(uv_handle_t *handle, void *spared) {
    if (handle != spared && !uv_is_closing(handle)) uv_close(handle, NULL);
}

/* Peers see the sockets close at once, however long an I/O task takes. An I/O task wakes the loop as it ends.
 */
void kl_loop_stop(kl_loop *loop) {
    loop->machine = NULL;
    for (size_t stage = 0; stage < KL_ENDED; stage++)
        for (kl_connection *c; (c = TAILQ_FIRST(&loop->connections[stage]));) kl_connection_end(c, 0);
    uv_walk(&loop->uv, close_handle, &loop->wake);
    kl_io_tasks_await(loop);
    uv_walk(&loop->uv, close_handle, NULL);
    uv_run(&loop->uv, UV_RUN_DEFAULT);
}

void kl_loop_close(kl_loop *loop) {
    if (!loop) return;
    kl_loop_stop(loop);
    uv_loop_close(&loop->uv);
    pthread_mutex_destroy(&loop->mutex);
    kl_shm_transport_free(&loop->lenders);
    kl_thread_pool_free(loop->io.thread_pool);
    free(loop->borrowed.at);
    free(loop->copies.stretches.at);
    kl_buf_free(&loop->note);
    kl_buf_free(&loop->output);
    free(loop);
}

kl_io *kl_loop_io(kl_loop *loop) { return &loop->io; }

void kl_loop_set_storage(kl_loop *loop, kl_storage *storage) { loop->storage = storage; }

void kl_loop_work_alone(kl_loop *loop) {
    kl_thread_pool_free(loop->io.thread_pool);
    loop->io.thread_pool = NULL;
}

void kl_loop_set_access(kl_loop *loop, const kl_access *access) {
    pthread_mutex_lock(&loop->mutex);
    loop->access = *access;
    loop->has_access = true;
    pthread_mutex_unlock(&loop->mutex);
}

/* Waking a core takes longer than a small message does, so after a row of short waits the next begins awake.
 * Where steps compute for longer, or the machine is crowded, there is no such row, and no core is kept busy.
 */
void kl_loop_turn(kl_loop *loop, kl_machine *machine) {
    uint64_t start_us = kl_now_us();
    loop->machine = machine;
    loop->stirred = false;
    while (loop->short_waits == SHORT_WAITS && !loop->stirred && kl_now_us() - start_us < SHORT_WAIT_US) {
        uv_run(&loop->uv, UV_RUN_NOWAIT);
        if (!loop->stirred) sched_yield();
    }
    if (!loop->stirred) uv_run(&loop->uv, UV_RUN_ONCE);
    bool was_short = loop->stirred && loop->real_us - start_us < SHORT_WAIT_US;
    loop->short_waits = was_short ? KL_MIN(loop->short_waits + 1, SHORT_WAITS) : 0;
}

void kl_loop_wake(kl_loop *loop) { uv_async_send(&loop->wake); }
