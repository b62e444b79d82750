/* queue_master.h: the master of Paddle's mode, which hands out RecordIO chunks to trainers as tasks. */
#ifndef KL_COMPAT_QUEUE_QUEUE_MASTER_H
#define KL_COMPAT_QUEUE_QUEUE_MASTER_H

#include <signal.h>

#include "compat/queue/queue_store.h"
#include "net/io.h"

typedef struct {
    const char *endpoints; /* These name etcd. If they are empty, the state is kept in memory. */
    const char *listen, *advertise;
    uint32_t ttl_ms;
    uint64_t timeout_ms; /* A trainer that is silent for this long loses its task. */
    uint32_t failure_limit;
    /* If this is true, a task beyond `failure_limit` is discarded. If not, the trainer that reported it
     * fails. */
    bool discards;
    uint64_t chunks_per_task;
    const volatile sig_atomic_t *stop;
    kl_log info, warning;
} kl_queue_master_options;

/* Stands by while another master leads, then serves until *stop is set or it is superseded. */
kl_code kl_queue_master_serve(const kl_queue_master_options *options, kl_error *err);

/* This is the state machine, as in net/io.h. It sends no reply until the state behind it has been stored. */
typedef struct kl_queue_master kl_queue_master;

/* Takes the contents of `dataset` and `tasks`, and borrows the rest. `queue_store` may be NULL. Returns NULL
 * if out of memory. */
kl_queue_master *kl_queue_master_open(kl_io *io, const kl_queue_master_options *options, uint64_t id,
                                      kl_queue_store *queue_store, kl_queue_dataset *dataset,
                                      kl_tasks *tasks);
void kl_queue_master_close(kl_queue_master *master); /* accepts NULL */
kl_machine *kl_queue_master_machine(kl_queue_master *master);
/* Returns why the master cannot go on, or NULL while it can. */
const kl_error *kl_queue_master_failure(const kl_queue_master *master);

#endif
