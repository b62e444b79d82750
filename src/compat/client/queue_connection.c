#include "compat/client/queue_connection.h"

#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <time.h>
#include <unistd.h>

#include "base/clock.h"
#include "base/hash.h"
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
    kl_error trouble; /* This says why no master is reachable. */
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
    kl_queue_connection *line = (kl_queue_connection *)machine;
    kl_queue_reply reply;
    if (!kl_queue_reply_read(frame->head, &reply)) return;
    line->heard_us = kl_loop_io(line->loop)->now_us;
    line->patience_us = line->complaint_us;
    pthread_mutex_lock(&line->mutex);
    if (reply.number == line->number && line->answered < line->number) {
        kl_buf_assign(&line->reply, frame->head);
        line->answered = line->number;
        pthread_cond_signal(&line->replied);
    }
    pthread_mutex_unlock(&line->mutex);
}

/* Fails the open request, as if the master had refused it. */
static void refuse(kl_queue_connection *line) {
    pthread_mutex_lock(&line->mutex);
    if (line->answered < line->number) {
        line->reply.size = 0;
        kl_queue_reply_write(
            &line->reply, &(kl_queue_reply){line->number, line->trouble.code, .cause = line->trouble.text});
        line->answered = line->number;
        pthread_cond_signal(&line->replied);
    }
    pthread_mutex_unlock(&line->mutex);
}

static void on_closed(kl_machine *machine, kl_conn *conn, int cause) {
    (void)conn;
    kl_queue_connection *line = (kl_queue_connection *)machine;
    line->conn = NULL;
    if (kl_access_is_refusal(cause, &line->trouble)) {
        kl_error_prefix(&line->trouble, "the master at %s", line->address);
        refuse(line);
    } else {
        kl_error_set(&line->trouble, KL_EUNAVAILABLE, cause, "the master at %s", line->address);
    }
}

/* Returns true if the master's address has changed. */
static bool look_up(kl_queue_connection *line) {
    kl_buf value = {0};
    kl_revision revision;
    kl_code rc = kl_store_get(line->store, KL_QUEUE_ADDRESS_KEY, &value, &revision, &line->trouble);
    if (!rc && !revision) rc = kl_fail(&line->trouble, KL_ENOTFOUND, 0, "etcd names no master");
    kl_access access;
    if (!rc) rc = kl_shared_secret_look_up(line->store, &access, &line->trouble);
    if (!rc) kl_loop_set_access(line->loop, &access);
    /* Waiting will not cure a wrong password or the like. */
    if (rc == KL_EINVAL && !*line->address) refuse(line);
    bool changed = !rc && strcmp(line->address, (char *)value.data) != 0;
    if (changed) snprintf(line->address, sizeof line->address, "%s", (char *)value.data);
    kl_buf_free(&value);
    return changed;
}

/* The connection to a silent master is kept until etcd names another, because closing it would make that
 * master take the task back. */
static void find_master(kl_queue_connection *line, kl_io *io) {
    if (line->conn)
        kl_error_set(&line->trouble, KL_EUNAVAILABLE, 0, "the master at %s is silent", line->address);
    if (line->store && look_up(line) && line->conn) {
        io->close(io, line->conn);
        line->conn = NULL;
    }
    if (!line->conn && *line->address) {
        line->conn = io->connect(io, line->address);
        line->sent = line->heartbeat_us = 0;
    }
    line->look_us = io->now_us + RETRY_US;
}

static void on_tick(kl_machine *machine) {
    kl_queue_connection *line = (kl_queue_connection *)machine;
    kl_io *io = kl_loop_io(line->loop);
    uint64_t silence_us = io->now_us - line->heard_us;
    if (silence_us > line->patience_us && line->trouble.code) {
        kl_logf(&line->log, "%s; still trying", line->trouble.text);
        line->patience_us = 2 * silence_us;
    }
    if (io->now_us >= line->look_us && (!line->conn || silence_us > SILENCE_US)) find_master(line, io);
    if (!line->conn || io->now_us < line->heartbeat_us) return;
    line->heartbeat_us = io->now_us + KL_QUEUE_HEARTBEAT_US;
    kl_buf head = {0};
    pthread_mutex_lock(&line->mutex);
    kl_queue_request heartbeat = {KL_QUEUE_HEARTBEAT, .trainer = line->trainer, .group = line->asked_group};
    pthread_mutex_unlock(&line->mutex);
    kl_queue_request_write(&head, &heartbeat);
    if (!head.failed) io->send(io, line->conn, kl_span_of(&head), NULL);
    kl_buf_free(&head);
}

static void send_request(kl_queue_connection *line) {
    kl_io *io = kl_loop_io(line->loop);
    pthread_mutex_lock(&line->mutex);
    if (line->conn && line->answered < line->number && line->sent < line->number) {
        io->send(io, line->conn, kl_span_of(line->sent ? &line->request : &line->first_request), NULL);
        line->sent = line->number;
    }
    pthread_mutex_unlock(&line->mutex);
}

static void *run(void *context) {
    kl_queue_connection *line = context;
    on_tick(&line->machine);
    while (!line->thread.stopping) {
        send_request(line);
        kl_loop_turn(line->loop, &line->machine);
    }
    return NULL;
}

static kl_code aim(kl_queue_connection *line, const kl_queue_options *options, kl_error *err) {
    if (options->endpoints) return kl_store_open_endpoints(options->endpoints, &line->store, err);
    kl_address address;
    if (kl_address_parse(options->address ? options->address : "", &address, err)) return kl_error_code(err);
    if (!address.port)
        return kl_fail(err, KL_EINVAL, 0, "'%s' has no port: write HOST:PORT", options->address);
    kl_address_format(&address, line->address, sizeof line->address);
    return KL_OK;
}

kl_code kl_queue_connection_open(const kl_queue_options *options, kl_queue_connection **out, kl_error *err) {
    kl_queue_connection *line = calloc(1, sizeof *line);
    *out = NULL;
    if (!line) return kl_fail_memory(err);
    line->machine = (kl_machine){.receive = on_receive, .closed = on_closed, .tick = on_tick};
    line->log = options->log;
    line->trainer = kl_random_id();
    line->group = options->group;
    line->complaint_us =
        (uint64_t)(options->complaint_ms ? options->complaint_ms : DEFAULT_COMPLAINT_MS) * 1000;
    line->patience_us = line->complaint_us;
    pthread_mutex_init(&line->mutex, NULL);
    pthread_cond_init(&line->replied, NULL);
    kl_access access;
    kl_code rc = aim(line, options, err);
    if (!rc) rc = line->store ? kl_access_from_environment(&access, err) : kl_access_of_user(&access, err);
    if (!rc) rc = kl_loop_open(&line->log, &line->loop, err);
    if (!rc) kl_loop_set_access(line->loop, &access);
    if (!rc) line->heard_us = kl_loop_io(line->loop)->now_us;
    if (!rc) rc = kl_thread_start(&line->thread, run, line, err);
    if (rc)
        kl_queue_connection_close(line);
    else
        *out = line;
    return rc;
}

void kl_queue_connection_close(kl_queue_connection *line) {
    if (!line) return;
    kl_thread_tell_to_stop(&line->thread);
    if (line->store) kl_store_interrupt(line->store);
    if (line->loop) kl_loop_wake(line->loop);
    kl_thread_join(&line->thread);
    kl_loop_close(line->loop);
    kl_store_close(line->store);
    kl_buf_free(&line->request);
    kl_buf_free(&line->first_request);
    kl_buf_free(&line->reply);
    pthread_cond_destroy(&line->replied);
    pthread_mutex_destroy(&line->mutex);
    free(line);
}

/* A forked child inherits its parent's thread-local values, so the pid is mixed in to give it a group of its
 * own. */
static uint64_t group_of_this_thread(void) {
    static _Thread_local uint64_t id;
    if (!id) id = kl_random_id();
    return kl_mix(id + (uint64_t)getpid()) | 1;
}

bool kl_queue_connection_post(kl_queue_connection *line, const kl_queue_request *request) {
    kl_queue_request own = *request;
    own.trainer = line->trainer;
    own.group = line->group ? line->group : group_of_this_thread();
    pthread_mutex_lock(&line->mutex);
    line->asked_group = own.group;
    line->request.size = line->first_request.size = 0;
    kl_queue_request_write(&line->first_request, &own);
    if (own.question != KL_QUEUE_DATASET) own.patterns = (kl_span){0};
    kl_queue_request_write(&line->request, &own);
    bool posted = !line->request.failed && !line->first_request.failed;
    line->number = posted ? own.number : line->answered;
    pthread_mutex_unlock(&line->mutex);
    kl_loop_wake(line->loop);
    return posted;
}

bool kl_queue_connection_await(kl_queue_connection *line, uint64_t deadline_ms, kl_buf *head) {
    struct timespec deadline = {(time_t)(deadline_ms / 1000), (long)(deadline_ms % 1000) * 1000000};
    pthread_mutex_lock(&line->mutex);
    while (line->answered < line->number && kl_now_ms() < deadline_ms)
        pthread_cond_clockwait(&line->replied, &line->mutex, CLOCK_MONOTONIC, &deadline);
    bool answered = line->answered == line->number;
    if (answered) {
        kl_buf spare = *head;
        *head = line->reply;
        line->reply = spare;
    }
    pthread_mutex_unlock(&line->mutex);
    return answered;
}
