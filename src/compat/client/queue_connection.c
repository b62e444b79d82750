#include "compat/client/queue_connection.h"

#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <time.h>
#include <unistd.h>

#include "base/clock.h"
#include "base/hash.h"
#include "base/system_info.h"
#include "base/thread.h"
#include "compat/etcd/secret.h"
#include "job/partition_map.h"
#include "net/address.h"

enum { RETRY_US = 100000, SILENCE_US = 1000000, DEFAULT_COMPLAINT_MS = 5000 };

struct kl_queue_connection {
    kl_machine machine; /* This comes first, so that its pointer can be cast to the connection. */
    kl_thread thread;
    kl_loop *loop;
    kl_store *store; /* This is NULL if the master's address is fixed. */
    kl_log log;
    uint64_t trainer, group, complaint_us;

    /* Only the background thread uses these. */
    char address[KL_ADDRESS_BYTES];
    kl_error problem; /* This says why no master is reachable. */
    kl_conn *conn;
    uint64_t sent; /* This is the number of the last request sent on `conn`. */
    uint64_t heard_us, look_us, heartbeat_us, patience_us;

    pthread_mutex_t mutex; /* This guards the fields below. */
    pthread_cond_t replied;
    uint64_t number, answered;
    uint64_t asked_group; /* This is the group of the last request. */
    /* `first_request` also has the data set's patterns, for a new connection. */
    kl_buf request, first_request;
    kl_buf reply;
};

static void on_receive(kl_machine *machine, kl_conn *conn, const kl_frame *frame) {
    (void)conn;
    kl_queue_connection *self = (kl_queue_connection *)machine;
    kl_queue_reply reply;
    if (!kl_queue_reply_read(frame->head, &reply)) return;
    self->heard_us = kl_loop_io(self->loop)->now_us;
    self->patience_us = self->complaint_us;
    pthread_mutex_lock(&self->mutex);
    if (reply.number == self->number && self->answered < self->number) {
        kl_buf_assign(&self->reply, frame->head);
        self->answered = self->number;
        pthread_cond_signal(&self->replied);
    }
    pthread_mutex_unlock(&self->mutex);
}

/* Fails the open request, as if the master had refused it. */
static void refuse(kl_queue_connection *self) {
    pthread_mutex_lock(&self->mutex);
    if (self->answered < self->number) {
        self->reply.size = 0;
        kl_queue_reply_write(
            &self->reply, &(kl_queue_reply){self->number, self->problem.code, .cause = self->problem.text});
        self->answered = self->number;
        pthread_cond_signal(&self->replied);
    }
    pthread_mutex_unlock(&self->mutex);
}

static void on_closed(kl_machine *machine, kl_conn *conn, int cause) {
    (void)conn;
    kl_queue_connection *self = (kl_queue_connection *)machine;
    self->conn = NULL;
    if (kl_access_is_refusal(cause, &self->problem)) {
        kl_error_prefix(&self->problem, "the master at %s", self->address);
        refuse(self);
    } else {
        kl_error_set(&self->problem, KL_EUNAVAILABLE, cause, "the master at %s", self->address);
    }
}

/* Returns true if the master's address has changed. */
static bool look_up(kl_queue_connection *self) {
    kl_path value;
    kl_revision revision;
    kl_code rc = kl_store_get_text(self->store, KL_QUEUE_ADDRESS_KEY, &value, &revision, &self->problem);
    if (!rc && !revision) rc = kl_fail(&self->problem, KL_ENOTFOUND, 0, "etcd names no master");
    kl_access access;
    if (!rc) rc = kl_shared_secret_look_up(self->store, &access, &self->problem);
    if (!rc) kl_loop_set_access(self->loop, &access);
    /* Waiting will not cure a wrong password or the like. */
    if (rc == KL_EINVAL && !*self->address) refuse(self);
    bool changed = !rc && strcmp(self->address, value.text) != 0;
    if (changed) snprintf(self->address, sizeof self->address, "%s", value.text);
    return changed;
}

/* The connection to a silent master is kept until etcd names another, because closing it would make that
 * master take the task back. */
static void find_master(kl_queue_connection *self, kl_io *io) {
    if (self->conn)
        kl_error_set(&self->problem, KL_EUNAVAILABLE, 0, "the master at %s is silent", self->address);
    if (self->store && look_up(self) && self->conn) {
        io->close(io, self->conn);
        self->conn = NULL;
    }
    if (!self->conn && *self->address) {
        self->conn = io->connect(io, self->address);
        self->sent = self->heartbeat_us = 0;
    }
    self->look_us = io->now_us + RETRY_US;
}

static void on_tick(kl_machine *machine) {
    kl_queue_connection *self = (kl_queue_connection *)machine;
    kl_io *io = kl_loop_io(self->loop);
    uint64_t silence_us = io->now_us - self->heard_us;
    if (silence_us > self->patience_us && self->problem.code) {
        kl_logf(&self->log, "%s; still trying", self->problem.text);
        self->patience_us = 2 * silence_us;
    }
    if (io->now_us >= self->look_us && (!self->conn || silence_us > SILENCE_US)) find_master(self, io);
    if (!self->conn || io->now_us < self->heartbeat_us) return;
    self->heartbeat_us = io->now_us + KL_QUEUE_HEARTBEAT_US;
    kl_buf head = {0};
    pthread_mutex_lock(&self->mutex);
    kl_queue_request heartbeat = {KL_QUEUE_HEARTBEAT, .trainer = self->trainer, .group = self->asked_group};
    pthread_mutex_unlock(&self->mutex);
    kl_queue_request_write(&head, &heartbeat);
    if (!head.failed) io->send(io, self->conn, kl_span_of(&head), NULL);
    kl_buf_free(&head);
}

static void send_request(kl_queue_connection *self) {
    kl_io *io = kl_loop_io(self->loop);
    pthread_mutex_lock(&self->mutex);
    if (self->conn && self->answered < self->number && self->sent < self->number) {
        io->send(io, self->conn, kl_span_of(self->sent ? &self->request : &self->first_request), NULL);
        self->sent = self->number;
    }
    pthread_mutex_unlock(&self->mutex);
}

static void *run(void *context) {
    kl_queue_connection *self = context;
    on_tick(&self->machine);
    while (!self->thread.stopping) {
        send_request(self);
        kl_loop_turn(self->loop, &self->machine);
    }
    return NULL;
}

static kl_code set_target(kl_queue_connection *self, const kl_queue_options *options, kl_error *err) {
    if (options->endpoints) return kl_store_open_endpoints(options->endpoints, &self->store, err);
    kl_address address;
    if (kl_address_parse(options->address ? options->address : "", &address, err)) return kl_error_code(err);
    if (!address.port)
        return kl_fail(err, KL_EINVAL, 0, "'%s' has no port: write HOST:PORT", options->address);
    snprintf(self->address, sizeof self->address, "%s", kl_address_format(&address).text);
    return KL_OK;
}

kl_code kl_queue_connection_open(const kl_queue_options *options, kl_queue_connection **out, kl_error *err) {
    kl_queue_connection *self = calloc(1, sizeof *self);
    *out = NULL;
    if (!self) return kl_fail_memory(err);
    self->machine = (kl_machine){.receive = on_receive, .closed = on_closed, .tick = on_tick};
    self->log = options->log;
    self->trainer = kl_random_id();
    self->group = options->group;
    self->complaint_us =
        (uint64_t)(options->complaint_ms ? options->complaint_ms : DEFAULT_COMPLAINT_MS) * 1000;
    self->patience_us = self->complaint_us;
    pthread_mutex_init(&self->mutex, NULL);
    pthread_cond_init(&self->replied, NULL);
    kl_access access;
    kl_code rc = set_target(self, options, err);
    if (!rc) rc = self->store ? kl_access_from_environment(&access, err) : kl_access_of_user(&access, err);
    if (!rc) rc = kl_loop_open(&self->log, &self->loop, err);
    if (!rc) kl_loop_set_access(self->loop, &access);
    if (!rc) self->heard_us = kl_loop_io(self->loop)->now_us;
    if (!rc) rc = kl_thread_start(&self->thread, run, self, err);
    if (rc)
        kl_queue_connection_close(self);
    else
        *out = self;
    return rc;
}

void kl_queue_connection_close(kl_queue_connection *self) {
    if (!self) return;
    kl_thread_tell_to_stop(&self->thread);
    if (self->store) kl_store_interrupt(self->store);
    if (self->loop) kl_loop_wake(self->loop);
    kl_thread_join(&self->thread);
    kl_loop_close(self->loop);
    kl_store_close(self->store);
    kl_buf_free(&self->request);
    kl_buf_free(&self->first_request);
    kl_buf_free(&self->reply);
    pthread_cond_destroy(&self->replied);
    pthread_mutex_destroy(&self->mutex);
    free(self);
}

static uint64_t process_id, started_ms;

static uint64_t since_boot_ms(void) {
    struct timespec now;
    clock_gettime(CLOCK_BOOTTIME, &now);
    return (uint64_t)now.tv_sec * 1000 + (uint64_t)now.tv_nsec / 1000000;
}

/* The kernel rounds the start down to a tick, so the next tick is taken: a process then never seems older
 * than it is. Without /proc, it counts as started now. */
static void identify_process(void) {
    process_id = kl_random_id();
    started_ms = since_boot_ms();
    kl_process_info self = kl_process_info_read("self");
    if (self.state)
        started_ms = KL_MIN(started_ms, (self.born_ticks + 1) * 1000 / (uint64_t)sysconf(_SC_CLK_TCK));
}

/* The master tells from this whether the trainer belongs to the run that made the passes so far. A child that
 * is forked after the first call counts as its parent. */
static kl_queue_process this_process(void) {
    static pthread_once_t once = PTHREAD_ONCE_INIT;
    pthread_once(&once, identify_process);
    const char *run = kl_environment("KILTER_RUN_ID");
    return (kl_queue_process){process_id, since_boot_ms() - started_ms,
                              run ? kl_hash(run, strlen(run), 0) | 1 : 0};
}

/* A forked child inherits its parent's thread-local values, so the pid is mixed in to give it a group of its
 * own. */
static uint64_t group_of_this_thread(void) {
    static _Thread_local uint64_t id;
    if (!id) id = kl_random_id();
    return kl_mix(id + (uint64_t)getpid()) | 1;
}

bool kl_queue_connection_post(kl_queue_connection *self, const kl_queue_request *request) {
    kl_queue_request own = *request;
    own.trainer = self->trainer;
    own.process = this_process();
    own.group = self->group ? self->group : group_of_this_thread();
    pthread_mutex_lock(&self->mutex);
    self->asked_group = own.group;
    self->request.size = self->first_request.size = 0;
    kl_queue_request_write(&self->first_request, &own);
    if (own.question != KL_QUEUE_DATASET) own.patterns = (kl_span){0};
    kl_queue_request_write(&self->request, &own);
    bool posted = !self->request.failed && !self->first_request.failed;
    self->number = posted ? own.number : self->answered;
    pthread_mutex_unlock(&self->mutex);
    kl_loop_wake(self->loop);
    return posted;
}

bool kl_queue_connection_await(kl_queue_connection *self, uint64_t deadline_ms, kl_buf *head) {
    struct timespec deadline = {(time_t)(deadline_ms / 1000), (long)(deadline_ms % 1000) * 1000000};
    pthread_mutex_lock(&self->mutex);
    while (self->answered < self->number && kl_now_ms() < deadline_ms)
        pthread_cond_clockwait(&self->replied, &self->mutex, CLOCK_MONOTONIC, &deadline);
    bool answered = self->answered == self->number;
    if (answered) KL_SWAP(*head, self->reply);
    pthread_mutex_unlock(&self->mutex);
    return answered;
}
