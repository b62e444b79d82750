/* queue_store.h: the task queue's keys in etcd. Calls block; one thread at a time.
 *
 *     master/lock      who leads, under a lease. Every other write depends on it
 *     master/addr      where trainers find the leader
 *     master/data/<i>  the list of chunks, compressed, in pieces; written once
 *     master/state     the progress, as JSON; written after every change
 *
 * A master that finds no state also reads master/resume_pass (compat/etcd/resume_pass.h). */
#ifndef KL_COMPAT_QUEUE_QUEUE_STORE_H
#define KL_COMPAT_QUEUE_QUEUE_STORE_H

#include "compat/queue/task_state.h"
#include "data/formats/recordio_index.h"

typedef struct kl_queue_store kl_queue_store;

typedef struct {
    kl_recordio_index chunks;
    uint64_t chunks_per_task;
    uint64_t patterns_hash;
} kl_queue_dataset;

/* `id` and `address` are this master's. The caller owns *out. */
kl_code kl_queue_store_open(const char *endpoints, uint32_t ttl_ms, uint64_t id, const char *address,
                            const kl_log *log, kl_queue_store **out, kl_error *err);
void kl_queue_store_close(kl_queue_store *queue_store); /* Releases the lock, and accepts NULL. */

/* Tries once to become the leader. On success the outputs hold what the last leader left; the caller frees
 * them either way. Try again after KL_EUNAVAILABLE, and after KL_EAGAIN, which means that another master
 * leads; the call has then already waited a moment. */
kl_code kl_queue_store_lead(kl_queue_store *queue_store, kl_queue_dataset *dataset, kl_tasks *tasks,
                            kl_error *err);
/* These give KL_ECONFLICT once another master has led; after KL_EUNAVAILABLE, try again. `dataset` is NULL
 * until there is one, and then never changes. `tasks` is from kl_tasks_to_json, and stays the caller's. */
kl_code kl_queue_store_save(kl_queue_store *queue_store, const kl_queue_dataset *dataset, json_t *tasks,
                            kl_error *err);
/* Checks that this master still leads, and writes again what etcd has lost. */
kl_code kl_queue_store_check(kl_queue_store *queue_store, kl_error *err);
/* Returns the pass that the pservers had reached before etcd lost the queue, as of the last check, or 0. */
uint32_t kl_queue_store_resume_pass(const kl_queue_store *queue_store);

#endif
