#include "kilter/queue.h"

#include <inttypes.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#include "base/clock.h"
#include "base/hash.h"
#include "base/json.h"
#include "base/restart_state.h"
#include "compat/client/queue_connection.h"
#include "compat/etcd/endpoints.h"
#include "data/formats/recordio_index.h"

enum { CLOSE_MS = 1000, FIRST_LOG_MS = 30000 };

struct kl_recordio {
    kl_recordio_index chunks;
    size_t next;
    kl_buf records;
};

struct kl_queue {
    kl_queue_connection *connection;
    kl_log log;
    uint32_t patience_ms;
    pid_t pid;
    kl_buf patterns, head;
    uint32_t pass;      /* This is the last pass that a master named. */
    uint64_t name_hash; /* This is the hash of the job's name in etcd. */

    kl_queue_request asked;
    bool unanswered;
    uint64_t asked_ms, log_after_ms;

    kl_recordio task;
    bool first_is_read; /* The task's first chunk is in task.records, and has yet to be returned. */
    uint64_t ticket;    /* This identifies the task. It is 0 once the master knows how the task ended. */
    kl_task_outcome outcome;
    kl_error cause;
};

kl_code kl_recordio_open(const char *const *patterns, size_t count, const kl_log *log, kl_recordio **out,
                         kl_error *err) {
    *out = calloc(1, sizeof **out);
    if (!*out) return kl_fail_memory(err);
    if (!kl_recordio_index_index(patterns, count, log, &(*out)->chunks, err)) return KL_OK;
    kl_recordio_close(*out);
    *out = NULL;
    return err->code;
}

kl_code kl_recordio_read(kl_recordio *files, const void **records, size_t *size, kl_error *err) {
    *records = NULL;
    *size = files->records.size = 0;
    while (!files->records.size && files->next < files->chunks.list.count)
        if (kl_recordio_index_read(&files->chunks, files->next++, &files->records, err)) return err->code;
    *records = files->records.data;
    *size = files->records.size;
    return KL_OK;
}

void kl_recordio_close(kl_recordio *files) {
    if (!files) return;
    kl_recordio_index_free(&files->chunks);
    kl_buf_free(&files->records);
    free(files);
}

kl_code kl_queue_open(const kl_queue_options *options, kl_queue **out, kl_error *err) {
    kl_queue *queue = *out = calloc(1, sizeof *queue);
    if (!queue) return kl_fail_memory(err);
    queue->log = options->log;
    queue->patience_ms = options->patience_ms;
    queue->pid = getpid();
    queue->name_hash = options->endpoints ? kl_endpoints_name_hash(options->endpoints) : 0;
    if (!kl_queue_connection_open(options, &queue->connection, err)) return KL_OK;
    free(queue);
    *out = NULL;
    return err->code;
}

static bool is_repeated(const kl_queue *queue, const kl_queue_request *request) {
    const kl_queue_request *asked = &queue->asked;
    return queue->unanswered && asked->question == request->question && asked->pass == request->pass &&
           asked->saver == request->saver && asked->outcome == queue->outcome;
}

static bool post(kl_queue *queue, kl_queue_request request) {
    if (is_repeated(queue, &request)) return true;
    request.number = queue->asked.number + 1;
    request.ticket = queue->ticket;
    request.outcome = queue->outcome;
    request.cause = queue->cause.text;
    request.patterns = kl_span_of(&queue->patterns);
    queue->asked = request;
    queue->asked_ms = kl_now_ms();
    queue->log_after_ms = FIRST_LOG_MS;
    return queue->unanswered = kl_queue_connection_post(queue->connection, &request);
}

static void log_wait(kl_queue *queue) {
    if (queue->asked.question == KL_QUEUE_TASK)
        kl_logf(&queue->log,
                "no task of pass %u for %" PRIu64 " s (the job was last seen in pass %u); still waiting",
                queue->asked.pass, queue->log_after_ms / 1000, queue->pass);
    queue->log_after_ms *= 2;
}

/* The launcher's restart state keeps the pass through a restart of this trainer, in case the master has lost
 * its state together with etcd. */
static uint64_t restart_state_key(const kl_queue *queue) {
    return kl_hash(queue->patterns.data, queue->patterns.size, queue->name_hash);
}

static void recall_pass(kl_queue *queue) {
    json_t *restart_state = kl_restart_state_read();
    if (restart_state && kl_json_get_id(restart_state, "job") == restart_state_key(queue))
        queue->pass = (uint32_t)kl_json_get_integer(restart_state, "pass");
    json_decref(restart_state);
}

static void note_pass(kl_queue *queue, uint32_t pass) {
    if (pass != queue->pass && queue->patterns.size)
        kl_restart_state_write(json_pack("{so so sI}", "job", kl_json_id(restart_state_key(queue)), "name",
                                         kl_json_id(queue->name_hash), "pass", (json_int_t)pass));
    queue->pass = pass;
}

static kl_code ask(kl_queue *queue, kl_queue_request request, kl_queue_reply *reply, kl_error *err) {
    if (queue->pid != getpid())
        return kl_fail(err, KL_EINVAL, 0, "this client was opened before a fork: open one in each process");
    if (!post(queue, request)) return kl_fail_memory(err);
    uint64_t deadline_ms = queue->patience_ms ? kl_now_ms() + queue->patience_ms : UINT64_MAX;
    while (!kl_queue_connection_await(
        queue->connection, KL_MIN(deadline_ms, queue->asked_ms + queue->log_after_ms), &queue->head)) {
        if (kl_now_ms() >= queue->asked_ms + queue->log_after_ms) log_wait(queue);
        if (kl_now_ms() >= deadline_ms) return kl_fail(err, KL_EAGAIN, 0, "the master has not answered yet");
    }
    queue->unanswered = false;
    if (queue->outcome != KL_TASK_KEPT) queue->ticket = 0;
    if (!kl_queue_reply_read(kl_span_of(&queue->head), reply)) return kl_fail_memory(err);
    if (reply->code) return kl_fail(err, (kl_code)reply->code, 0, "%s", reply->cause);
    note_pass(queue, reply->pass);
    return KL_OK;
}

void kl_queue_close(kl_queue *queue) {
    if (!queue || queue->pid != getpid()) return; /* A forked child has the memory, but not the thread. */
    kl_queue_give_back(queue, NULL);
    bool owes_report = queue->ticket || (queue->unanswered && queue->asked.question == KL_QUEUE_TASK);
    if (owes_report && post(queue, (kl_queue_request){KL_QUEUE_PASS, .pass = queue->pass}))
        kl_queue_connection_await(queue->connection, kl_now_ms() + CLOSE_MS, &queue->head);
    kl_queue_connection_close(queue->connection);
    kl_buf_free(&queue->task.records);
    kl_buf_free(&queue->patterns);
    kl_buf_free(&queue->head);
    free(queue);
}

kl_code kl_queue_set_dataset(kl_queue *queue, const char *const *patterns, size_t count, kl_error *err) {
    if (!count) return kl_fail(err, KL_EINVAL, 0, "no dataset specified");
    queue->patterns.size = 0;
    for (size_t i = 0; i < count; i++) kl_write_bytes(&queue->patterns, patterns[i], strlen(patterns[i]) + 1);
    if (!queue->pass) recall_pass(queue);
    kl_queue_reply reply = {0};
    kl_code rc;
    if (queue->patterns.failed || queue->patterns.size > KL_MAX_HEAD_BYTES / 2)
        rc = kl_fail(err, KL_EINVAL, 0, "the paths take over 32 MiB: name the files by patterns");
    else
        rc = ask(queue, (kl_queue_request){KL_QUEUE_DATASET, .pass = queue->pass}, &reply, err);
    if (rc && rc != KL_EAGAIN) kl_buf_free(&queue->patterns);
    if (!rc && !reply.yes)
        kl_logf(&queue->log, "the job has another data set already, so %s is not used", *patterns);
    return rc;
}

kl_code kl_queue_pass(kl_queue *queue, uint32_t *pass, kl_error *err) {
    kl_queue_reply reply;
    kl_code rc = ask(queue, (kl_queue_request){KL_QUEUE_PASS, .pass = queue->pass}, &reply, err);
    *pass = queue->pass;
    return rc;
}

kl_code kl_queue_check_run(kl_queue *queue, bool has_finished, kl_error *err) {
    kl_queue_reply reply;
    if (ask(queue, (kl_queue_request){KL_QUEUE_PASS, .pass = queue->pass}, &reply, err))
        return kl_error_code(err);
    if (reply.yes || has_finished)
        return kl_fail(
            err, KL_ECONFLICT, 0,
            "the queue is finished: an earlier run made its first %u passes. To train afresh, end the "
            "etcd endpoints of all the job's processes with /A-NEW-NAME, or restart a master that has "
            "no etcd. To train on, start at pass %u",
            reply.pass, reply.pass);
    kl_logf(&queue->log, "this trainer joins late: the job has made %u passes", reply.pass);
    return KL_OK;
}

static void end_task(kl_queue *queue, kl_task_outcome outcome, const char *cause) {
    kl_recordio_index_free(&queue->task.chunks);
    queue->first_is_read = false;
    if (queue->outcome != KL_TASK_KEPT) return;
    queue->outcome = outcome;
    snprintf(queue->cause.text, sizeof queue->cause.text, "%s", cause ? cause : "");
}

void kl_queue_give_back(kl_queue *queue, const char *cause) {
    end_task(queue, cause ? KL_TASK_UNREADABLE : KL_TASK_RETURNED, cause);
}

/* Every chunk is read once before any is returned. Otherwise the chunks before a damaged one would be trained
 * on again at every attempt. They are read backwards, which leaves the first in the buffer. */
static kl_code begin_task(kl_queue *queue, kl_span chunks, kl_error *err) {
    kl_recordio *task = &queue->task;
    kl_reader in = kl_reader_of(chunks);
    queue->ticket = queue->asked.number;
    queue->outcome = KL_TASK_KEPT;
    if (!kl_recordio_index_decode(&in, &task->chunks)) return kl_fail_memory(err);
    for (size_t i = task->chunks.list.count; i--;)
        if (kl_recordio_index_read(&task->chunks, i, &task->records, err)) return err->code;
    task->next = 1;
    queue->first_is_read = task->records.size;
    return KL_OK;
}

kl_code kl_queue_next_task(kl_queue *queue, uint32_t pass, bool *got, kl_error *err) {
    kl_queue_reply reply;
    *got = false;
    end_task(queue, KL_TASK_CONSUMED, NULL);
    for (;;) {
        if (ask(queue, (kl_queue_request){KL_QUEUE_TASK, .pass = pass}, &reply, err))
            return kl_error_code(err);
        if (!reply.yes) break;
        *got = !begin_task(queue, reply.chunks, err);
        if (*got) return KL_OK;
        kl_logf(&queue->log, "a task cannot be read: %s", err->text);
        kl_queue_give_back(queue, err->text);
    }
    if (reply.discarded)
        kl_logf(&queue->log, "pass %u lacks %" PRIu64 " discarded task%s; the master's log names the files",
                pass, reply.discarded, reply.discarded == 1 ? "" : "s");
    return KL_OK;
}

kl_code kl_queue_read(kl_queue *queue, const void **records, size_t *size, kl_error *err) {
    if (queue->first_is_read) {
        queue->first_is_read = false;
        *records = queue->task.records.data;
        *size = queue->task.records.size;
        return KL_OK;
    }
    if (!kl_recordio_read(&queue->task, records, size, err)) return KL_OK;
    kl_queue_give_back(queue, err->text);
    return err->code;
}

kl_code kl_queue_request_save(kl_queue *queue, const char *trainer, uint32_t block_ms, bool *granted,
                              kl_error *err) {
    *granted = false;
    if (!trainer || !*trainer) return kl_fail(err, KL_EINVAL, 0, "trainer id is empty");
    kl_queue_request request = {KL_QUEUE_SAVE, .pass = queue->pass,
                                .saver = kl_hash(trainer, strlen(trainer), 0) | 1, .block_ms = block_ms};
    kl_queue_reply reply;
    if (ask(queue, request, &reply, err)) return kl_error_code(err);
    *granted = reply.yes;
    return KL_OK;
}
