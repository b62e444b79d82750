#include "net/loop.h"

#include <sched.h>
#include <signal.h>
#include <stdlib.h>
#include <strings.h>

#include "base/clock.h"
#include "base/shm.h"
#include "base/system_info.h"
#include "net/connection.h"
#include "net/dialer.h"
#include "net/io_tasks.h"
#include "net/listener.h"

enum { TRIM_US = 2000000, SHORT_WAIT_US = 150, SHORT_WAITS = 16 };

struct kl_loop {
    kl_loop_state state; /* It comes first, so that the state and its `io` can be cast to the loop. */
    kl_storage *storage;
    kl_io_task_runner runners[KL_MOST_IO_TASKS];
    uint64_t trim_us;
    int short_waits; /* How many turns in a row have had an event within SHORT_WAIT_US. */
};

static void io_start(kl_io *io, kl_io_task *task) {
    kl_loop *loop = (kl_loop *)io;
    kl_loop_note_activity(&loop->state);
    kl_io_tasks_start(loop->runners, task, loop->storage, &loop->state.wake);
}

/* The machine must not be told of a connection that it closed itself, even one that had already failed. */
static void io_close(kl_io *io, kl_conn *conn) {
    (void)io;
    kl_connection *c = (kl_connection *)conn;
    kl_connection_end(c, 0);
    c->cause = 0;
}

/* libuv reports a write only at its end, so the progress of a large one shows only in its shrinking queue. */
static void note_write_progress(kl_connection *c) {
    if (!c->sending.queued_bytes) return;
    size_t queued = uv_stream_get_write_queue_size((uv_stream_t *)&c->tcp);
    if (queued < c->sending.queued_bytes) c->conn.moved_us = c->loop->io.now_us;
    c->sending.queued_bytes = queued;
}

static void on_wake(uv_async_t *wake) {
    kl_loop *loop = wake->loop->data;
    kl_loop_read_clock(&loop->state);
    if (loop->state.machine) kl_io_tasks_collect(loop->runners);
    kl_dialer_advance(&loop->state);
}

static void on_tick(uv_timer_t *timer) {
    kl_loop *loop = timer->loop->data;
    kl_loop_state *state = &loop->state;
    kl_loop_read_clock(state);
    for (kl_connection *c = TAILQ_FIRST(&state->connections[KL_PROVED]); c; c = TAILQ_NEXT(c, entry))
        note_write_progress(c);
    kl_dialer_advance(state);
    kl_listener_drop_idlers(state);
    kl_shm_transport_collect(&state->lenders, true);
    if (state->machine && state->machine->place && state->io.now_us >= loop->trim_us) {
        loop->trim_us = state->io.now_us + TRIM_US;
        kl_shm_trim();
    }
    state->ticking = true;
    if (state->machine && state->machine->tick) state->machine->tick(state->machine);
    state->ticking = false;
    if (!state->resting && state->io.now_us - state->active_us > KL_REST_AFTER_US)
        kl_loop_set_resting(state, true);
    /* Without this, libuv would go on to wait, and the caller would not see what the tick has changed. */
    uv_stop(&state->uv);
}

static uint64_t io_stopwatch(kl_io *io) {
    (void)io;
    return kl_now_us();
}

static void ignore_signal(int number) { (void)number; }

/* This installs a handler, because the programs that we start would inherit SIG_IGN. */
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
    kl_loop_state *state = &loop->state;
    state->only_tcp = only_tcp;
    int status = uv_loop_init(&state->uv);
    if (!status && (status = uv_async_init(&state->uv, &state->wake, on_wake))) uv_loop_close(&state->uv);
    if (status) {
        free(loop);
        return kl_fail(err, KL_EIO, -status, "start an event loop");
    }
    state->uv.data = loop;
    state->io = (kl_io){.connect = kl_dialer_connect,
                        .send = kl_connection_send,
                        .close = io_close,
                        .start = io_start,
                        .stopwatch = io_stopwatch,
                        .thread_pool = kl_thread_pool_new(kl_usable_cores())};
    pthread_mutex_init(&state->mutex, NULL);
    for (size_t stage = 0; stage < KL_ENDED; stage++) TAILQ_INIT(&state->connections[stage]);
    if (log) state->io.log = *log;
    kl_loop_read_clock(state);
    uv_tcp_init(&state->uv, &state->listener);
    uv_tcp_init(&state->uv, &state->unix_socket_listener);
    uv_timer_init(&state->uv, &state->timer);
    uv_timer_start(&state->timer, on_tick, KL_TICK_US / 1000, KL_TICK_US / 1000);
    kl_loop_note_activity(state);
    survive_broken_pipes();
    *out = loop;
    return KL_OK;
}

static void close_handle(uv_handle_t *handle, void *spared) {
    if (handle != spared && !uv_is_closing(handle)) uv_close(handle, NULL);
}

/* The sockets close first, so that peers notice at once, however long an I/O task takes. The wake handle
 * closes last, since a task signals it as it ends. */
void kl_loop_stop(kl_loop *loop) {
    kl_loop_state *state = &loop->state;
    state->machine = NULL;
    for (size_t stage = 0; stage < KL_ENDED; stage++)
        for (kl_connection *c; (c = TAILQ_FIRST(&state->connections[stage]));) kl_connection_end(c, 0);
    uv_walk(&state->uv, close_handle, &state->wake);
    kl_io_tasks_await(loop->runners);
    uv_walk(&state->uv, close_handle, NULL);
    uv_run(&state->uv, UV_RUN_DEFAULT);
}

void kl_loop_close(kl_loop *loop) {
    if (!loop) return;
    kl_loop_state *state = &loop->state;
    kl_loop_stop(loop);
    uv_loop_close(&state->uv);
    pthread_mutex_destroy(&state->mutex);
    kl_shm_transport_free(&state->lenders);
    kl_thread_pool_free(state->io.thread_pool);
    free(state->borrowed.at);
    free(state->copies.ranges.at);
    kl_buf_free(&state->note);
    kl_buf_free(&state->output);
    free(loop);
}

kl_code kl_loop_listen(kl_loop *loop, const char *listen, const char *advertise, char *address,
                       size_t capacity, kl_error *err) {
    return kl_listener_open(&loop->state, listen, advertise, address, capacity, err);
}

kl_io *kl_loop_io(kl_loop *loop) { return &loop->state.io; }

void kl_loop_set_storage(kl_loop *loop, kl_storage *storage) { loop->storage = storage; }

void kl_loop_work_alone(kl_loop *loop) {
    kl_thread_pool_free(loop->state.io.thread_pool);
    loop->state.io.thread_pool = NULL;
}

void kl_loop_set_access(kl_loop *loop, const kl_access *access) {
    pthread_mutex_lock(&loop->state.mutex);
    loop->state.access = *access;
    loop->state.has_access = true;
    pthread_mutex_unlock(&loop->state.mutex);
}

/* Waking a core takes longer than sending a small message, so after a run of short waits the loop polls
 * before it sleeps. If steps compute for longer, or the machine is crowded, no such run occurs and no core is
 * kept busy. */
void kl_loop_turn(kl_loop *loop, kl_machine *machine) {
    kl_loop_state *state = &loop->state;
    uint64_t start_us = kl_now_us();
    state->machine = machine;
    state->had_event = false;
    while (loop->short_waits == SHORT_WAITS && !state->had_event && kl_now_us() - start_us < SHORT_WAIT_US) {
        uv_run(&state->uv, UV_RUN_NOWAIT);
        if (!state->had_event) sched_yield();
    }
    if (!state->had_event) uv_run(&state->uv, UV_RUN_ONCE);
    bool was_short = state->had_event && state->real_us - start_us < SHORT_WAIT_US;
    loop->short_waits = was_short ? KL_MIN(loop->short_waits + 1, SHORT_WAITS) : 0;
}

void kl_loop_wake(kl_loop *loop) { uv_async_send(&loop->state.wake); }
