/* worker.h: a worker's side of the protocol, as a state machine. Its caller computes the gradients, between
 * events. Only one thread at a time may call. */
#ifndef KL_WORKER_WORKER_H
#define KL_WORKER_WORKER_H

#include "worker/updater.h"

typedef struct kl_worker kl_worker;

/* `spec` must be sealed, and point to the caller's tensors. It and the texts of `hello` must outlive the
 * worker. The caller owns *out, which is NULL on failure. */
kl_code kl_worker_open(kl_io *io, const kl_spec *spec, const kl_hello *hello, kl_worker **out, kl_error *err);
/* It is NULL unless the workers run the update. The caller must then give it its `initial_state`, makes its
 * requests there, and may look rows up anywhere in a step. */
kl_updater *kl_worker_updater(kl_worker *worker);
void kl_worker_close(kl_worker *worker); /* Call it once the driver has stopped. It accepts NULL. */
kl_machine *kl_worker_machine(kl_worker *worker);
/* The link's `ended` tells the caller to stop. Every failure ends the link, even a lack of memory. */
kl_link *kl_worker_link(kl_worker *worker);
/* Whether a master has asked this worker to run a server, with the worker's id as its `host_worker`. */
bool kl_worker_is_to_host(const kl_worker *worker);
/* Tells the worker which master the store names as the leader. */
void kl_worker_follow(kl_worker *worker, const kl_leader *leader);

/* Works on the leases, and returns true once there is a task. Until then, call it after every event. The
 * caller's tensors are written only during that wait.
 *
 * The functions below work on that task, and kl_worker_submit ends it. They mirror those of kilter/client.h,
 * which has checked their arguments. They do nothing if the task's lease has been lost. */
bool kl_worker_poll(kl_worker *worker, kl_task *task);

void kl_worker_lookup(kl_worker *worker, uint32_t table, const uint64_t *keys, size_t count);
/* Returns true once the lookup is over and `rows` is filled. If the lease was lost, the rows are zeros. */
bool kl_worker_looked_up(kl_worker *worker, float *rows);
void kl_worker_add_rows(kl_worker *worker, uint32_t table, const uint64_t *keys, size_t count,
                        const float *gradients);
void kl_worker_tune(kl_worker *worker, uint32_t group, const kl_optimizer *optimizer);
/* Returns false if there is no room for the name. */
bool kl_worker_log(kl_worker *worker, const char *name, double value, double weight);
void kl_worker_weigh(kl_worker *worker, double weight);
void kl_worker_set_count(kl_worker *worker, uint32_t records);
void kl_worker_submit(kl_worker *worker, const float *const *gradients, double loss);

#endif
