/* usage: fake_workers JOB_FOLDER WORKERS STEPS MASTER_PID SERVER_PID
 *
 * Simulates many workers of a real master and server: each is the real state machine with connections of its
 * own, but all are on one thread, and have a tiny model and one slot. Prints the CPU time that a step takes
 * the master and the server. */
#include <stdio.h>
#include <stdlib.h>
#include <time.h>

#include "base/clock.h"
#include "base/hash.h"
#include "store/leader_watch.h"
#include "worker/worker.h"

enum { FLOATS = 16, WARM_STEPS = 5 };

typedef struct {
    kl_io io; /* first, so that a port is its member */
    kl_worker *worker;
    kl_conn *heartbeats; /* as in store/leader_watch.h; it has no tag */
    uint64_t slots;
} member;

/* A connection as one member sees it. The real one's tag is this. */
typedef struct {
    kl_conn conn; /* first, likewise */
    kl_conn *real;
    member *owner;
} line;

static kl_io *real;
static member *members;
static uint32_t count;
static uint64_t step, heartbeat_us;

static kl_conn *open_line(kl_io *io, const char *address) {
    line *l = malloc(sizeof *l);
    if (!l) abort();
    *l = (line){{.moved_us = real->now_us}, real->connect(real, address), (member *)io};
    if (!l->real) abort();
    l->real->tag = l;
    return &l->conn;
}

static void send_on_line(kl_io *io, kl_conn *conn, kl_span head, const kl_pieces *body) {
    (void)io;
    real->send(real, ((line *)conn)->real, head, body);
}

static void close_line(kl_io *io, kl_conn *conn) {
    (void)io;
    real->close(real, ((line *)conn)->real);
    free(conn);
}

/* By the real one, those that come late on the one thread would seem slow, and the master would spare them.
 */
static uint64_t stand_still(kl_io *io) {
    (void)io;
    return 0;
}

static kl_machine *wake(member *m) {
    m->io.now_us = real->now_us;
    return kl_worker_machine(m->worker);
}

static void work(member *m) {
    static const float gradient[FLOATS] = {1};
    for (kl_task task; kl_worker_poll(m->worker, &task); m->slots++) {
        step = task.step;
        kl_worker_submit(m->worker, (const float *[]){gradient}, 0);
    }
}

static void on_place(kl_machine *all, kl_conn *conn, const kl_frame *frame, kl_pieces *into) {
    (void)all;
    line *l = conn->tag;
    kl_machine *one = wake(l->owner);
    one->place(one, &l->conn, frame, into);
}

static void on_receive(kl_machine *all, kl_conn *conn, const kl_frame *frame) {
    (void)all;
    line *l = conn->tag;
    member *owner = l->owner;
    kl_machine *one = wake(owner);
    one->receive(one, &l->conn, frame);
    work(owner);
}

static void on_closed(kl_machine *all, kl_conn *conn, int cause) {
    (void)all;
    line *l = conn->tag;
    for (member *m = members; !l && m < members + count; m++)
        if (m->heartbeats == conn) m->heartbeats = NULL;
    if (!l) return;
    kl_machine *one = wake(l->owner);
    one->closed(one, &l->conn, cause);
    free(l);
}

static void on_tick(kl_machine *all) {
    (void)all;
    bool heartbeat_thread = real->now_us >= heartbeat_us;
    if (heartbeat_thread) heartbeat_us = real->now_us + KL_HEARTBEAT_US;
    for (member *m = members; m < members + count; m++) {
        kl_machine *one = wake(m);
        one->tick(one);
        const kl_link *link = kl_worker_link(m->worker);
        if (!m->heartbeats && link->welcomed) m->heartbeats = real->connect(real, link->leader.address);
        if (m->heartbeats && heartbeat_thread)
            kl_send(real, m->heartbeats, &(kl_message){KL_HEARTBEAT, .id = link->hello.id}, NULL);
        work(m);
    }
}

static kl_code declare(uint64_t steps, kl_spec **spec, kl_error *err) {
    static float weights[FLOATS];
    kl_job job = {.records = steps * count, .batch_size = count, .epochs = 1, .slots = count};
    kl_optimizer sgd = kl_optimizer_defaults(KL_SGD);
    kl_tensor tensor = {.name = "weights", .rank = 1, .shape = {FLOATS}, .values = weights};
    if (kl_spec_new(&job, spec, err) || kl_spec_add_group(*spec, &sgd, err) ||
        kl_spec_add_tensor(*spec, &tensor, err))
        return err->code;
    return kl_spec_seal(*spec, err);
}

static kl_code join(const kl_spec *spec, const kl_leader *leader, kl_error *err) {
    members = calloc(count, sizeof *members);
    if (!members) return kl_fail_memory(err);
    for (member *m = members; m < members + count; m++) {
        m->io = (kl_io){.now_us = real->now_us,
                        .connect = open_line,
                        .send = send_on_line,
                        .close = close_line,
                        .stopwatch = stand_still};
        kl_hello hello = {.id = kl_random_id(), .host = "crowd"};
        if (kl_worker_open(&m->io, spec, &hello, &m->worker, err)) return err->code;
        kl_worker_follow(m->worker, leader);
    }
    return KL_OK;
}

static double cpu_us(const char *pid) {
    clockid_t clock;
    struct timespec spent;
    if (clock_getcpuclockid((pid_t)strtol(pid, NULL, 10), &clock) || clock_gettime(clock, &spent)) abort();
    return (double)spent.tv_sec * 1e6 + (double)spent.tv_nsec / 1e3;
}

static kl_code run_to(kl_loop *loop, uint64_t last_step, kl_error *err) {
    static kl_machine all = {on_place, on_receive, on_closed, on_tick};
    const kl_link *link = kl_worker_link(members->worker);
    while (step < last_step && !link->ended) kl_loop_turn(loop, &all);
    return link->ended ? kl_fail(err, KL_EFAILED, 0, "the job ended: %s", link->outcome.text) : KL_OK;
}

static kl_code measure(char **argv, kl_error *err) {
    uint64_t steps = strtoull(argv[3], NULL, 10);
    kl_spec *spec;
    kl_loop *loop;
    kl_leader_watch *leader_watch;
    kl_leader_state news = {0};
    if (declare(2 * (WARM_STEPS + steps), &spec, err) || kl_loop_open(NULL, &loop, err) ||
        kl_leader_watch_open(NULL, argv[1], 0, loop, &(kl_log){0}, &leader_watch, err))
        return err->code;
    while (!kl_leader_watch_poll(leader_watch, &news)) kl_sleep_ms(10);
    if ((*err = news.err).code) return err->code;
    real = kl_loop_io(loop);
    if (join(spec, &news.leader, err) || run_to(loop, WARM_STEPS, err)) return err->code;
    double master_us = cpu_us(argv[4]), server_us = cpu_us(argv[5]);
    uint64_t first_step = step;
    for (uint32_t i = 0; i < count; i++) members[i].slots = 0;
    if (run_to(loop, first_step + steps, err)) return err->code;
    steps = step - first_step;
    uint64_t fewest = UINT64_MAX;
    for (uint32_t i = 0; i < count; i++) fewest = KL_MIN(fewest, members[i].slots);
    printf("{\"master_us\": %f, \"server_us\": %f, \"fewest_slots\": %llu}\n",
           (cpu_us(argv[4]) - master_us) / (double)steps, (cpu_us(argv[5]) - server_us) / (double)steps,
           (unsigned long long)fewest);
    return KL_OK;
}

int main(int argc, char **argv) {
    if (argc != 6 || !(count = (uint32_t)strtoul(argv[2], NULL, 10))) {
        fputs("usage: fake_workers JOB_FOLDER WORKERS STEPS MASTER_PID SERVER_PID\n", stderr);
        return 2;
    }
    kl_error err;
    kl_code rc = measure(argv, &err);
    if (rc) fprintf(stderr, "fake_workers: %s\n", err.text);
    return rc ? 1 : 0;
}
