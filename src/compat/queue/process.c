/* process.c: drives the task queue with real sockets and etcd. */
#include <inttypes.h>

#include "base/hash.h"
#include "compat/etcd/secret.h"
#include "compat/queue/queue_master.h"
#include "compat/retry.h"
#include "job/partition_map.h"

typedef struct {
    const kl_queue_master_options *options;
    uint64_t id;
    char address[KL_ADDRESS_BYTES];
    kl_loop *loop;
    kl_shared_secret *shared_secret;
    kl_queue_store *queue_store;
    kl_queue_dataset dataset;
    kl_tasks tasks;
    kl_queue_master *master;
} queue_process;

static void drop_state(queue_process *s) {
    kl_recordio_index_free(&s->dataset.chunks);
    kl_tasks_free(&s->tasks);
}

static kl_code try_to_lead(void *context, kl_error *err) {
    queue_process *s = context;
    drop_state(s); /* A try that failed may have loaded part of it. */
    if (kl_shared_secret_settle(s->shared_secret, err)) return err->code;
    return kl_queue_store_lead(s->queue_store, &s->dataset, &s->tasks, err);
}

static kl_code await_leadership(queue_process *s, kl_error *err) {
    const kl_queue_master_options *options = s->options;
    if (kl_queue_store_open(options->endpoints, options->ttl_ms, s->id, s->address, &options->warning,
                            &s->queue_store, err) ||
        kl_shared_secret_open(options->endpoints, s->loop, &s->shared_secret, err))
        return err->code;
    kl_retry_policy policy = {
        .stop = options->stop, .standby_log = &options->warning, .outage_log = &options->warning};
    return kl_retry(policy, try_to_lead, s, err);
}

static kl_code admit_own_user(queue_process *s, kl_error *err) {
    kl_access access;
    if (kl_access_of_user(&access, err)) return err->code;
    kl_loop_set_access(s->loop, &access);
    return KL_OK;
}

static void announce(const queue_process *s) {
    const kl_queue_master_options *options = s->options;
    const kl_tasks *tasks = &s->tasks;
    if (!s->queue_store)
        kl_logf(&options->warning, "-endpoints is empty, so the queue's state will end with this process");
    if (tasks->count)
        kl_logf(&options->info, "resuming pass %u with %" PRIu64 " of %" PRIu64 " tasks left", tasks->pass,
                tasks->count - tasks->next + tasks->open.count, tasks->count);
    if (tasks->count && s->dataset.chunks_per_task != options->chunks_per_task)
        kl_logf(&options->warning, "-chunk-per-task stays %" PRIu64 ", as when the data set was given",
                s->dataset.chunks_per_task);
    kl_logf(&options->info, "the task queue is at %s", s->address);
}

static kl_code lead(queue_process *s, kl_error *err) {
    announce(s);
    s->master =
        kl_queue_master_open(kl_loop_io(s->loop), s->options, s->id, s->queue_store, &s->dataset, &s->tasks);
    if (!s->master) return kl_fail_memory(err);
    const kl_error *failure = NULL;
    while (!*s->options->stop && !(failure = kl_queue_master_failure(s->master)))
        kl_loop_turn(s->loop, kl_queue_master_machine(s->master));
    return failure ? kl_fail(err, KL_EFAILED, 0, "%s", failure->text) : KL_OK;
}

kl_code kl_queue_master_serve(const kl_queue_master_options *options, kl_error *err) {
    queue_process s = {.options = options, .id = kl_random_id()};
    kl_code rc = kl_loop_open(&options->warning, &s.loop, err);
    if (!rc)
        rc = kl_loop_listen(s.loop, options->listen, options->advertise, s.address, sizeof s.address, err);
    if (!rc) rc = *options->endpoints ? await_leadership(&s, err) : admit_own_user(&s, err);
    if (!rc && !*options->stop) rc = lead(&s, err);
    kl_shared_secret_close(s.shared_secret);
    kl_loop_close(s.loop);
    kl_queue_master_close(s.master);
    kl_queue_store_close(s.queue_store);
    drop_state(&s);
    return rc;
}
