/* worker.h: a worker's side of the protocol, as a state machine. The caller computes, between its events. */
#ifndef KL_WORKER_WORKER_H
#define KL_WORKER_WORKER_H

#include "proto/master_link.h"

typedef struct kl_worker kl_worker;

/* `spec` is sealed and has the caller's tensors. It, and the texts of `hello`, must outlive the worker. */
kl_code kl_worker_open(kl_io *io, const kl_spec *spec, const kl_hello *hello, kl_worker **out, kl_error *err);
void kl_worker_close(kl_worker *worker); /* once its driver has stopped; accepts NULL */
kl_machine *kl_worker_machine(kl_worker *worker);
/* Its `ended` says when to stop. Whatever goes wrong, running out of memory too, ends it. */
kl_link *kl_worker_link(kl_worker *worker);
/* Whether a master has asked for a server beside this worker, with the worker's id as its partner. */
bool kl_worker_is_to_host(const kl_worker *worker);
/* An event: the store names this leader. */
void kl_worker_follow(kl_worker *worker, const kl_leader *leader);

/* Gets on with the leases, and is true once there is a task; call it after every event until then. Only from
 * here to then are the caller's tensors written. The functions below are for that task, and kl_worker_submit
 * ends it. They informer kilter/client.h, take only arguments that it has checked, and do nothing if the task
 * has become void. */
bool kl_worker_poll(kl_worker *worker, kl_task *task);

void kl_worker_lookup(kl_worker *worker, uint32_t table, const uint64_t *keys, size_t count);
/* True once the lookup is over, and `rows` is filled. */
bool kl_worker_looked_up(kl_worker *worker, float *rows);
void kl_worker_add_rows(kl_worker *worker, uint32_t table, const uint64_t *keys, size_t count,
                        const float *gradients);
void kl_worker_tune(kl_worker *worker, uint32_t group, const kl_optimizer *optimizer);
bool kl_worker_log(kl_worker *worker, const char *name,
                   double value); /* false if there is no room for the name */
void kl_worker_submit(kl_worker *worker, const float *const *gradients, double loss);

#endif
