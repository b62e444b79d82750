/* updater.h: the part of a worker's state machine that keeps the caller's own copy of the model in step.
 *
 * The copy is a function of a log: the commits since a snapshot, and after each the values of the calls that
 * one worker ran for all. The master sends the log's end, and the caller takes its entries in order. Taking a
 * commit pulls its gradient, which the servers keep only until the next. A copy that is not on the master's
 * log, or has fallen behind the servers, is lost. Its caller cannot be stopped in the middle of a step, so it
 * finishes that step with void results, and then loads a snapshot. */
#ifndef KL_WORKER_UPDATER_H
#define KL_WORKER_UPDATER_H

#include "worker/row_lookup.h"

typedef struct {
    kl_commit commit;
    uint64_t hash;
    kl_buf values; /* Each is a span (base/codec.h). */
} kl_log_entry;

/* Where the caller is in its loop. */
typedef enum { KL_AT_BOUNDARY, KL_IN_STEP, KL_IN_PASS, KL_IN_CALL } kl_loop_place;

typedef struct {
    const kl_spec *spec;
    kl_link *link;
    kl_server_requests *exchange;
    void *const *bases; /* As in the worker: for a buffer, this is what the servers hold. */
    void **starts;      /* For a buffer, this is what every slot of the pass starts from. */

    /* With `has_state`, the first entry is the commit that the caller took last. Without, it is a snapshot to
     * load, if there is one. */
    KL_LIST(kl_log_entry) log;
    bool has_state;
    size_t taken_bytes; /* The caller has had so much of the first entry's values. */
    kl_loop_place place;
    int64_t step; /* The caller is in this step, or has finished it. */
    bool stops;
    uint32_t passes; /* Those that it has asked for in that step. */
    bool has_reserved;
    kl_task_kind given; /* The last task that it gave, or KL_TASK_END once that has been submitted. */

    /* These are from the master's last PROGRESS. The generation is 0 while there is no master. */
    kl_generation generation;
    size_t told_bytes;
    bool runs_call, wants_digests, checkpointed;
    bool must_report, has_strayed;

    /* The request that the servers have, and the commit that it is about. */
    enum { KL_NO_REQUEST, KL_LOADING_SNAPSHOT, KL_PULLING_GRADIENT, KL_LOOKING_UP } request;
    uint64_t request_hash, resume_us;

    /* Each of these has an item for every tensor. */
    uint64_t *digests; /* Of the caller's values, if `is_digested`. */
    uint64_t *stored;  /* Of the values in the servers' snapshot. */
    bool *has_gradient;
    bool is_digested;

    kl_blob *state, *initial_state; /* It owns both, which are laid out as job/saved_state.h says. */
    kl_buf result;                  /* The value of the call that this worker ran, as a span. */
    bool has_result;
    kl_update update;
    kl_metrics figures; /* The update's figures point to these, through the next. */
    kl_figure named[KL_MAX_METRICS];
    kl_span bytes; /* What the last task brought: a state or a value. */

    uint32_t table; /* A lookup outside the slots is kept, since it must outlast a recovery. */
    KL_LIST(uint64_t) keys;
} kl_updater;

/* The arguments must outlive it. Returns NULL if out of memory. */
kl_updater *kl_updater_new(const kl_spec *spec, kl_link *link, kl_server_requests *exchange,
                           void *const *bases);
void kl_updater_free(kl_updater *updater); /* It accepts NULL. */
void kl_updater_drop_initial_state(kl_updater *updater);

/* Returns false if the message makes no sense, or there is no memory for it. */
bool kl_updater_on_progress(kl_updater *updater, const kl_message *progress);
/* Where a section of a pull's reply goes. Returns NULL if it makes no sense. */
void *kl_updater_place(kl_updater *updater, kl_section section, size_t *size_bytes);

typedef enum {
    KL_UPDATER_WAITS,
    KL_UPDATER_HAS_TASK,
    KL_UPDATER_IS_FREE, /* It has told the master where it is, and the worker may turn to its leases. */
    KL_UPDATER_LACKS_MEMORY,
} kl_updater_turn;

/* Call it only while the worker has no lease under way. It ends the caller's step, unless the caller has made
 * a request. */
kl_updater_turn kl_updater_poll(kl_updater *updater, kl_task *task);
/* Whether the lease can be computed now. A lease that cannot must be given up, unless it begins a step. */
bool kl_updater_suits(const kl_updater *updater, const kl_lease *lease);
/* If the lease is for the step that follows, this makes that step the task, and returns true. */
bool kl_updater_begins_step(kl_updater *updater, const kl_lease *lease, kl_task *task);

void kl_updater_request(kl_updater *updater, kl_request request);
/* Notes the caller's buffers as those that each slot starts from. */
void kl_updater_keep_buffers(kl_updater *updater);
/* Gives memory for the bytes of a KL_TASK_SAVE or a KL_TASK_CALL, or NULL. */
void *kl_updater_reserve(kl_updater *updater, size_t size_bytes);
/* Ends the open task and returns true, if kl_updater_poll gave it. */
bool kl_updater_submit(kl_updater *updater);

/* Computes `digests`, of `tensors` if that is not NULL, and else of the caller's own. */
void kl_updater_digest(kl_updater *updater, void *const *tensors);
/* The same for step 0. A job with a parent gets its weights from there, so its digests are not known. */
void kl_updater_digest_initial(kl_updater *updater, void *const *tensors);
/* What a snapshot, or with `is_initial` step 0, pushes for a partition of the state. */
kl_piece kl_updater_state_piece(const kl_updater *updater, uint32_t partition, bool is_initial);
/* Whether a snapshot must push the tensor. It need not if the servers have its values. */
bool kl_updater_has_changed(const kl_updater *updater, uint32_t tensor);

/* A lookup outside the slots. Returns false if out of memory. */
bool kl_updater_begin_lookup(kl_updater *updater, uint32_t table, const uint64_t *keys, size_t count);
/* Gives KL_UPDATER_HAS_TASK once `lookup` has the rows, and KL_UPDATER_IS_FREE if the step is void. */
kl_updater_turn kl_updater_poll_lookup(kl_updater *updater, kl_row_lookup *lookup);

#endif
