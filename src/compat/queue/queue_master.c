#include "compat/queue/queue_master.h"

#include <inttypes.h>
#include <stdlib.h>
#include <string.h>

#include "base/hash.h"
#include "compat/protocol/queue_messages.h"
#include "proto/message.h"

enum {
    MAX_TRAINERS = 4096,    /* This keeps the stored state under 256 KiB. */
    RETURN_US = 5000000,    /* The last master's trainers have this long to find this one. */
    ATTENTIVE_US = 1000000, /* A trainer that has been silent for longer is given no task. */
    CHECK_US = 500000,      /* The master checks this often that it still leads. */
    RETRY_US = 200000,
};

typedef struct {
    kl_conn *conn;
    uint64_t heard_us, given_us;
    bool called_slow, has_worked;
    kl_queue_request request; /* This is its last request. The texts and spans in it are no longer valid. */
    bool waiting;             /* That request has not been answered yet. */
    kl_buf patterns;          /* These are the patterns that it sent, kept until there is a data set. */
    uint64_t patterns_hash;
    kl_buf reply; /* This is sent once the state of `reply_version` has been saved in etcd. */
    uint64_t reply_version;
} trainer;

struct kl_queue_master {
    kl_machine machine; /* This comes first, so that its pointer can be cast to the master. */
    kl_io *io;
    const kl_queue_master_options *options;
    uint64_t id;
    kl_queue_dataset dataset;
    kl_tasks tasks;
    KL_LIST(trainer *) trainers;
    uint64_t saver_until_us, return_until_us;
    uint32_t announced_pass;
    kl_error failure;

    kl_io_task indexing;
    kl_buf patterns;
    kl_queue_dataset indexed;
    /* `first_pass` is the pass that a trainer reports, and `resume_pass` the one that the pservers recorded.
     */
    uint32_t first_pass, resume_pass;

    kl_queue_store *queue_store;
    kl_io_task storing;
    json_t *snapshot; /* This is the state being saved, or NULL if the I/O task only checks the lock. */
    bool checking, with_dataset, unreachable;
    /* `version` rises with every change of `tasks`. A reply waits until its version has been saved, so a
     * successor never contradicts what a trainer was told. */
    uint64_t version, saving_version, saved_version, check_us, retry_us;
};

static void settle(kl_queue_master *m);

static uint64_t wall_ms(const kl_queue_master *m) { return m->io->wall_us / 1000; }

static void reply(kl_queue_master *m, trainer *t, kl_queue_reply answer) {
    answer.number = t->request.number;
    answer.pass = m->tasks.pass;
    t->waiting = false;
    t->reply.size = 0;
    t->reply_version = m->version;
    kl_queue_reply_write(&t->reply, &answer);
    if (t->reply.failed) kl_error_set(&m->failure, KL_ENOMEM, 0, "out of memory");
}

static size_t chunks_of(const kl_queue_master *m, uint64_t task, size_t *first) {
    *first = task * m->dataset.chunks_per_task;
    return KL_MIN(m->dataset.chunks_per_task, m->dataset.chunks.list.count - *first);
}

static void log_task(const kl_queue_master *m, uint64_t task, const char *event, const char *cause) {
    size_t first, count = chunks_of(m, task, &first);
    kl_recordio_chunk chunk = m->dataset.chunks.list.at[first];
    kl_logf(&m->options->warning, "task %" PRIu64 " (%zu chunk%s from %s, offset %" PRIu64 ") %s: %s", task,
            count, count == 1 ? "" : "s", m->dataset.chunks.files.at[chunk.file], chunk.offset, event, cause);
}

/* A task that keeps failing stays in the queue, so that no trainer can end well without its records. */
static void fail_task(kl_queue_master *m, trainer *t, kl_open_task *task, const char *cause) {
    const kl_queue_master_options *options = m->options;
    uint64_t number = task->task;
    uint32_t failures = task->failures + 1;
    bool again = kl_tasks_fail(&m->tasks, task, options->discards ? options->failure_limit : UINT32_MAX);
    if (!again || failures <= options->failure_limit) {
        log_task(m, number, again ? "returns to the queue" : "is discarded for this pass", cause);
        return;
    }
    log_task(m, number, "keeps failing, and the pass cannot end without it", cause);
    if (t->request.question != KL_QUEUE_TASK) return;
    kl_error err;
    kl_error_set(
        &err, KL_EDATA, 0,
        "a task has failed %u time%s: %.700s; mend the file and start the trainers again, or give the "
        "master -failed-task=discard to train without it",
        failures, failures == 1 ? "" : "s", cause);
    reply(m, t, (kl_queue_reply){.code = err.code, .cause = err.text});
}

/* The master cannot tell a kill from a crash, so neither counts against the task. */
static void take_back(kl_queue_master *m, kl_open_task *task, const char *cause) {
    log_task(m, task->task, "returns to the queue", cause);
    kl_tasks_return(&m->tasks, task);
    kl_queue_run_note_loss(&m->tasks.run, wall_ms(m));
    m->version++;
}

/* Applies the trainer's report on its task. The outcome counts only for the attempt that the ticket names. If
 * the trainer holds another task than the one it reports, that task returns to the queue. */
static void take_report(kl_queue_master *m, trainer *t) {
    const kl_queue_request *request = &t->request;
    kl_open_task *task = kl_tasks_held_by(&m->tasks, request->trainer);
    /* An equal number means that the request is a repeat. */
    if (!task || task->ticket == request->number) return;
    uint32_t outcome = task->ticket == request->ticket ? request->outcome : KL_TASK_RETURNED;
    if (outcome == KL_TASK_KEPT) return;
    m->version++;
    if (outcome == KL_TASK_CONSUMED)
        kl_tasks_finish(&m->tasks, task);
    else if (outcome == KL_TASK_RETURNED)
        kl_tasks_return(&m->tasks, task);
    else
        fail_task(m, t, task, request->cause);
}

static void give_task(kl_queue_master *m, trainer *t, uint64_t task) {
    kl_buf chunks = {0};
    size_t first, count = chunks_of(m, task, &first);
    kl_recordio_index_encode(&m->dataset.chunks, first, count, &chunks);
    t->given_us = m->io->now_us;
    t->called_slow = false;
    t->has_worked = true;
    m->tasks.run.id = t->request.process.run;
    if (chunks.failed || chunks.size > KL_MAX_HEAD_BYTES / 2)
        reply(m, t,
              (kl_queue_reply){.code = KL_ENOMEM, .cause = "the task is too large: lower -chunk-per-task"});
    else
        reply(m, t, (kl_queue_reply){.yes = true, .chunks = kl_span_of(&chunks)});
    kl_buf_free(&chunks);
}

static void offer_task(kl_queue_master *m, trainer *t) {
    kl_tasks *tasks = &m->tasks;
    if (t->request.pass < tasks->pass) {
        reply(
            m, t,
            (kl_queue_reply){.discarded = t->request.pass + 1 == tasks->pass ? tasks->discarded_before : 0});
        return;
    }
    if (t->request.pass > tasks->pass || m->io->now_us - t->heard_us > ATTENTIVE_US) return;
    const kl_open_task *task = kl_tasks_held_by(tasks, t->request.trainer);
    if (!task && (task = kl_tasks_take(tasks, t->request.trainer, t->request.number))) m->version++;
    if (task) give_task(m, t, task->task);
}

/* A group is the clients that one thread reads in turn. If one of them waited for the pass to end while
 * another held a task, the thread would deadlock. So the waiting client is told that its pass is over. */
static void avoid_group_deadlock(kl_queue_master *m, trainer *t) {
    for (size_t i = 0; t->waiting && i < m->trainers.count; i++) {
        const kl_queue_request *other = &m->trainers.at[i]->request;
        if (other->group == t->request.group && kl_tasks_held_by(&m->tasks, other->trainer))
            reply(m, t, (kl_queue_reply){0});
    }
}

static bool elect_saver(kl_queue_master *m, const kl_queue_request *request) {
    if (m->tasks.saver && m->tasks.saver != request->saver && m->io->now_us < m->saver_until_us) return false;
    m->tasks.saver = request->saver;
    m->tasks.saver_ms = request->block_ms;
    m->saver_until_us = m->io->now_us + (uint64_t)request->block_ms * 1000;
    m->version++;
    return true;
}

static bool is_between_passes(const kl_tasks *tasks) { return tasks->pass && !tasks->next; }

static bool comes_after_the_run(const kl_queue_master *m, const trainer *t) {
    bool has_trainers = false;
    for (size_t i = 0; i < m->trainers.count; i++) has_trainers |= m->trainers.at[i]->has_worked;
    return is_between_passes(&m->tasks) &&
           !kl_queue_run_includes(&m->tasks.run, &t->request.process, has_trainers, wall_ms(m));
}

/* Tracks whether this trainer belongs to the current run. If the master has lost its state, a trainer that
 * remembers a pass shows that the run goes on. A lost trainer's place is kept for -task-timout-dur after the
 * last pass. */
static void note_process(kl_queue_master *m, const kl_queue_request *request) {
    kl_queue_run *run = &m->tasks.run;
    if (request->pass && request->patterns.size && !run->pass_began_ms) run->pass_began_ms = wall_ms(m);
    uint64_t kept_until_ms = KL_MAX(run->pass_began_ms, run->vacant_since_ms) + m->options->timeout_ms;
    if (is_between_passes(&m->tasks) && wall_ms(m) > kept_until_ms) run->vacancies = 0;
    if (kl_queue_run_fill_vacancy(run, &request->process, wall_ms(m))) m->version++;
}

static void answer(kl_queue_master *m, trainer *t) {
    uint32_t question = t->request.question;
    if (question == KL_QUEUE_SAVE)
        reply(m, t, (kl_queue_reply){.yes = elect_saver(m, &t->request)});
    else if (question == KL_QUEUE_PASS)
        reply(m, t, (kl_queue_reply){.yes = comes_after_the_run(m, t)});
    else if (question == KL_QUEUE_DATASET && m->tasks.count)
        reply(m, t, (kl_queue_reply){.yes = t->patterns_hash == m->dataset.patterns_hash});
    else if (m->tasks.count)
        offer_task(m, t);
}

static void run_indexing(kl_io_task *io_task, kl_storage *storage) {
    (void)storage;
    kl_queue_master *m = io_task->context;
    KL_LIST(const char *) patterns = {0};
    io_task->code = KL_OK;
    for (size_t at = 0; !io_task->code && at < m->patterns.size;
         at += strlen((char *)m->patterns.data + at) + 1)
        if (!kl_list_push(&patterns, (char *)m->patterns.data + at))
            io_task->code = kl_fail_memory(&io_task->err);
    if (!io_task->code)
        io_task->code = kl_recordio_index_index(patterns.at, patterns.count, &m->options->warning,
                                                &m->indexed.chunks, &io_task->err);
    free(patterns.at);
}

static void refuse_dataset(kl_queue_master *m, const kl_error *err) {
    kl_logf(&m->options->warning, "%s", err->text);
    kl_recordio_index_free(&m->indexed.chunks);
    for (size_t i = 0; i < m->trainers.count; i++) {
        trainer *t = m->trainers.at[i];
        if (t->patterns_hash != m->indexed.patterns_hash) continue;
        kl_buf_free(&t->patterns);
        if (t->waiting) reply(m, t, (kl_queue_reply){.code = err->code, .cause = err->text});
    }
}

/* A master that has lost its state goes on from the latest pass that anybody remembers. */
static void skip_to_pass(kl_queue_master *m, uint32_t pass) {
    if (!m->tasks.count || pass <= m->tasks.pass) return;
    kl_logf(&m->options->warning,
            "the queue's state was lost, and the job had reached pass %u: that pass starts over", pass);
    m->tasks.pass = m->announced_pass = pass;
    m->tasks.next = m->tasks.open.count = m->tasks.discarded = m->tasks.discarded_before = 0;
    m->version++;
}

static void end_indexing(kl_io_task *io_task) {
    kl_queue_master *m = io_task->context;
    if (io_task->code) {
        refuse_dataset(m, &io_task->err);
    } else {
        m->dataset = m->indexed;
        m->indexed.chunks = (kl_recordio_index){0};
        m->tasks.count = (m->dataset.chunks.list.count - 1) / m->dataset.chunks_per_task + 1;
        skip_to_pass(m, KL_MAX(m->first_pass, m->resume_pass));
        m->check_us = 0; /* No trainer is answered before a fresh look at the pservers' pass. */
        m->version++;
        kl_logf(&m->options->info, "the data set has %zu files, %zu chunks and %" PRIu64 " tasks",
                m->dataset.chunks.files.count, m->dataset.chunks.list.count, m->tasks.count);
    }
    settle(m);
}

static void start_indexing(kl_queue_master *m, trainer *t) {
    if (m->tasks.count || m->indexing.busy || !t->patterns.size) return;
    if (!kl_buf_assign(&m->patterns, kl_span_of(&t->patterns))) return;
    m->indexed.patterns_hash = t->patterns_hash;
    m->indexed.chunks_per_task = m->options->chunks_per_task;
    m->first_pass = t->request.pass;
    m->io->start(m->io, &m->indexing);
}

static void run_storing(kl_io_task *io_task, kl_storage *storage) {
    (void)storage;
    kl_queue_master *m = io_task->context;
    io_task->code = m->checking ? kl_queue_store_check(m->queue_store, &io_task->err) : KL_OK;
    if (!io_task->code && m->snapshot)
        io_task->code = kl_queue_store_save(m->queue_store, m->with_dataset ? &m->dataset : NULL, m->snapshot,
                                            &io_task->err);
}

static void end_storing(kl_io_task *io_task) {
    kl_queue_master *m = io_task->context;
    bool unreachable = io_task->code == KL_EUNAVAILABLE;
    if (unreachable && !m->unreachable)
        kl_logf(&m->options->warning, "no task is given out until etcd answers: %s", io_task->err.text);
    if (!io_task->code && m->unreachable) kl_logf(&m->options->warning, "etcd answers again");
    m->unreachable = unreachable;
    if (unreachable)
        m->retry_us = m->io->now_us + RETRY_US;
    else if (io_task->code)
        m->failure = io_task->err;
    else if (m->snapshot)
        m->saved_version = m->saving_version;
    json_decref(m->snapshot);
    m->snapshot = NULL;
    m->resume_pass = kl_queue_store_resume_pass(m->queue_store);
    skip_to_pass(m, m->resume_pass);
    settle(m);
}

/* One write covers all the changes since the last. */
static void start_storing(kl_queue_master *m) {
    uint64_t now_us = m->io->now_us;
    if (!m->queue_store) m->saved_version = m->version;
    if (!m->queue_store || m->storing.busy || m->failure.code || now_us < m->retry_us) return;
    m->checking = now_us >= m->check_us;
    if (m->checking) m->check_us = now_us + CHECK_US;
    if (m->saved_version < m->version) m->snapshot = kl_tasks_to_json(&m->tasks);
    m->saving_version = m->version;
    m->with_dataset = m->tasks.count;
    if (m->snapshot || m->checking) m->io->start(m->io, &m->storing);
}

/* Does all that the last event has made possible: answers requests, starts a save, and sends the replies
 * whose state has been saved. */
static void settle(kl_queue_master *m) {
    if (m->announced_pass != m->tasks.pass) {
        uint64_t discarded = m->tasks.discarded_before;
        kl_logf(discarded ? &m->options->warning : &m->options->info,
                "pass %u is over: %" PRIu64 " tasks done, %" PRIu64 " discarded", m->tasks.pass - 1,
                m->tasks.count - discarded, discarded);
        m->announced_pass = m->tasks.pass;
        m->tasks.run.pass_began_ms = wall_ms(m);
    }
    for (size_t i = 0; i < m->trainers.count; i++) {
        start_indexing(m, m->trainers.at[i]);
        if (m->trainers.at[i]->waiting) answer(m, m->trainers.at[i]);
    }
    start_storing(m);
    for (size_t i = 0; i < m->trainers.count && !m->failure.code; i++) {
        trainer *t = m->trainers.at[i];
        const kl_queue_request *request = &t->request;
        if (request->question == KL_QUEUE_TASK && request->pass == m->tasks.pass &&
            m->tasks.next == m->tasks.count)
            avoid_group_deadlock(m, t);
        if (!t->reply.size || t->reply_version > m->saved_version) continue;
        m->io->send(m->io, t->conn, kl_span_of(&t->reply), NULL);
        t->reply.size = 0;
    }
}

static void free_trainer(trainer *t) {
    kl_buf_free(&t->patterns);
    kl_buf_free(&t->reply);
    free(t);
}

/* Removes a trainer. If `cause` is NULL it has only reconnected, and keeps its task. */
static void forget(kl_queue_master *m, trainer *t, const char *cause) {
    kl_open_task *task = cause ? kl_tasks_held_by(&m->tasks, t->request.trainer) : NULL;
    if (task) {
        take_back(m, task, cause);
    } else if (cause && t->waiting && t->request.question == KL_QUEUE_TASK) {
        kl_queue_run_note_loss(&m->tasks.run, wall_ms(m));
        m->version++;
    }
    for (size_t i = 0; i < m->trainers.count; i++)
        if (m->trainers.at[i] == t) kl_list_remove(&m->trainers, i);
    free_trainer(t);
}

static trainer *find_trainer(const kl_queue_master *m, uint64_t id) {
    for (size_t i = 0; i < m->trainers.count; i++)
        if (m->trainers.at[i]->request.trainer == id) return m->trainers.at[i];
    return NULL;
}

static trainer *admit(kl_queue_master *m, kl_conn *conn, uint64_t id) {
    trainer *t = find_trainer(m, id);
    if (t) {
        m->io->close(m->io, t->conn);
        forget(m, t, NULL);
    }
    t = m->trainers.count < MAX_TRAINERS ? calloc(1, sizeof *t) : NULL;
    if (t && kl_list_push(&m->trainers, t)) {
        *t = (trainer){.conn = conn, .request.trainer = id, .given_us = m->io->now_us};
        return conn->tag = t;
    }
    free(t);
    return NULL;
}

static void send_now(kl_queue_master *m, kl_conn *conn, const kl_queue_reply *answer) {
    kl_buf head = {0};
    kl_queue_reply_write(&head, answer);
    if (!head.failed) m->io->send(m->io, conn, kl_span_of(&head), NULL);
    kl_buf_free(&head);
}

/* Handles a frame that is no queue request. A standby master sends such a query to see whether this one is
 * alive. */
static void answer_probe(kl_queue_master *m, kl_conn *conn, kl_span head) {
    kl_message query;
    if (!conn->tag && kl_message_read(head, &query) && query.type == KL_QUERY) {
        kl_path report = kl_path_of("{\"master\":{\"id\":\"%016" PRIx64 "\"}}", m->id);
        kl_send(m->io, conn, &(kl_message){KL_REPORT, .report = report.text}, NULL);
        return;
    }
    if (conn->tag) forget(m, conn->tag, "its trainer sent nonsense");
    m->io->close(m->io, conn);
}

static void on_receive(kl_machine *machine, kl_conn *conn, const kl_frame *frame) {
    kl_queue_master *m = (kl_queue_master *)machine;
    kl_queue_request request;
    if (!kl_queue_request_read(frame->head, &request)) {
        answer_probe(m, conn, frame->head);
        return;
    }
    trainer *t = conn->tag ? conn->tag : admit(m, conn, request.trainer);
    if (t) t->heard_us = m->io->now_us;
    if (request.question == KL_QUEUE_HEARTBEAT) {
        /* A trainer that kept its task through a master's restart sends only heartbeats. */
        if (t) t->request.group = request.group;
        send_now(m, conn, &(kl_queue_reply){0});
    } else if (!t) {
        send_now(m, conn,
                 &(kl_queue_reply){request.number, KL_ENOMEM,
                                   .cause = "the master has its limit of 4096 trainers"});
    } else {
        if (request.patterns.size)
            t->patterns_hash = kl_hash(request.patterns.data, request.patterns.size, 0);
        if (request.patterns.size && !m->tasks.count) kl_buf_assign(&t->patterns, request.patterns);
        t->request = request;
        t->waiting = true;
        t->reply.size = 0;
        note_process(m, &request);
        take_report(m, t);
        settle(m);
    }
}

static void on_closed(kl_machine *machine, kl_conn *conn, int cause) {
    (void)cause;
    kl_queue_master *m = (kl_queue_master *)machine;
    if (conn->tag) forget(m, conn->tag, "its trainer is gone");
    settle(m);
}

static void watch_trainer(kl_queue_master *m, trainer *t) {
    uint64_t now_us = m->io->now_us, timeout_us = m->options->timeout_ms * 1000;
    if (now_us - t->heard_us > timeout_us) {
        m->io->close(m->io, t->conn);
        forget(m, t, "its trainer has been silent for -task-timout-dur");
    } else if (!t->called_slow && t->heard_us > t->given_us + timeout_us) {
        const kl_open_task *task = kl_tasks_held_by(&m->tasks, t->request.trainer);
        if (task)
            log_task(m, task->task, "takes longer than -task-timout-dur", "its trainer lives, and keeps it");
        t->called_slow = true;
    }
}

static void on_tick(kl_machine *machine) {
    kl_queue_master *m = (kl_queue_master *)machine;
    uint64_t now_us = m->io->now_us;
    for (size_t i = m->trainers.count; i--;) watch_trainer(m, m->trainers.at[i]);
    if (m->return_until_us && now_us >= m->return_until_us) {
        m->return_until_us = 0;
        for (size_t i = m->tasks.open.count; i--;) {
            kl_open_task *task = &m->tasks.open.at[i];
            if (task->holder && !find_trainer(m, task->holder))
                take_back(m, task, "its trainer did not come back");
        }
    }
    if (m->tasks.saver && now_us >= m->saver_until_us) {
        m->tasks.saver = 0;
        m->version++;
    }
    settle(m);
}

kl_queue_master *kl_queue_master_open(kl_io *io, const kl_queue_master_options *options, uint64_t id,
                                      kl_queue_store *queue_store, kl_queue_dataset *dataset,
                                      kl_tasks *tasks) {
    kl_queue_master *m = malloc(sizeof *m);
    if (!m) return NULL;
    *m = (kl_queue_master){.machine = {.receive = on_receive, .closed = on_closed, .tick = on_tick},
                           .io = io,
                           .options = options,
                           .id = id,
                           .dataset = *dataset,
                           .tasks = *tasks,
                           .saver_until_us = io->now_us + (uint64_t)tasks->saver_ms * 1000,
                           .return_until_us = io->now_us + RETURN_US,
                           .announced_pass = tasks->pass,
                           .indexing = {.run = run_indexing, .done = end_indexing, .context = m},
                           .resume_pass = queue_store ? kl_queue_store_resume_pass(queue_store) : 0,
                           .queue_store = queue_store,
                           .storing = {.run = run_storing, .done = end_storing, .context = m}};
    *dataset = (kl_queue_dataset){0};
    *tasks = (kl_tasks){0};
    return m;
}

void kl_queue_master_close(kl_queue_master *m) {
    if (!m) return;
    for (size_t i = 0; i < m->trainers.count; i++) free_trainer(m->trainers.at[i]);
    free(m->trainers.at);
    kl_tasks_free(&m->tasks);
    kl_recordio_index_free(&m->dataset.chunks);
    kl_recordio_index_free(&m->indexed.chunks);
    kl_buf_free(&m->patterns);
    json_decref(m->snapshot);
    free(m);
}

kl_machine *kl_queue_master_machine(kl_queue_master *m) { return &m->machine; }

const kl_error *kl_queue_master_failure(const kl_queue_master *m) {
    return m->failure.code ? &m->failure : NULL;
}
