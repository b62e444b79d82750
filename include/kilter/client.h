/* client.h: a worker. Declare the job, then compute whatever kl_client_next hands out:
 *
 *     kl_client_open(&job, NULL, &client, &err);
 *     kl_client_add_group(client, &optimizer, &err);
 *     kl_client_add_tensor(client, &weights, &err);
 *     while (!kl_client_next(client, &task, &err) && task.kind != KL_TASK_END) {
 *         ... the gradient of the mean loss over kl_client_records(client, &task, records) ...
 *         kl_client_submit(client, gradients, loss, &err);
 *     }
 *
 * Every worker of a job declares the same; one that does not is refused with the difference named. Groups,
 * tensors and tables are each numbered from 0 in the order added. A worker may see a step twice or never.
 * One thread at a time per client, but for the functions marked pure. A forked child may only close it. */
#ifndef KILTER_CLIENT_H
#define KILTER_CLIENT_H

#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>

#include "kilter/error.h"
#include "kilter/model.h"
#include "kilter/optimizer.h"
#include "kilter/tensor.h"

typedef struct kl_client kl_client;

/* How gradients travel. With feedback a worker adds what one push left out to its next, so the model's last
 * bits depend on who computed what. */
typedef enum { KL_UNCOMPRESSED, KL_BFLOAT16, KL_BFLOAT16_FEEDBACK } kl_compression;

/* What decides the result. */
typedef struct {
    uint64_t records;    /* in the data set */
    uint32_t batch_size; /* of a whole step */
    uint32_t epochs;     /* may be 0 if there is a max_steps */
    uint32_t slots;      /* 0: batch_size / 64, rounded down to a power of two, between 1 and 16. With
                            max_batch_size: the same of the two sizes' geometric mean, and at least 2 */
    uint64_t seed;
    double clip_norm; /* the largest global norm of a step's gradient; 0: no clipping */
    kl_schedule schedule;
    bool evaluate; /* KL_TASK_EVALUATE comes after each epoch, and after the last step */
    /* In async mode each slot is an update of its own, in the order of arrival, so the model varies from run
     * to run. At most `staleness` other updates come between the weights that it read and its own; negative:
     * twice `slots`. */
    bool async;
    int32_t staleness;
    kl_compression compression;
    /* Unless 0, the batch may grow to this, which is at least twice batch_size, in multiples of that, and the
     * learning rate with it. The model then depends on timing, unless `batch_schedule` (copied) is that of an
     * earlier job's result. */
    uint32_t max_batch_size;
    const char *batch_schedule;
    uint64_t max_steps; /* the job ends here, unless its epochs end sooner; 0: no limit */
    /* Each of the next three implies `evaluate`. */
    uint64_t evaluate_every;   /* evaluate after so many steps, in place of each epoch */
    uint32_t evaluation_slots; /* an evaluation is so many tasks, which the workers share; 0 is taken as 1 */
    /* The name (copied) of a figure that evaluations log. The job's model is then that of the evaluation with
     * the lowest value, or with `monitor_max` the highest. The earliest wins a tie. */
    const char *monitor;
    bool monitor_max;
    uint32_t patience; /* the job ends after so many evaluations in a row with no new best; 0: it does not */
    /* A finished job's folder, or a model file, whose tensors and tables take the place of the initial
     * values. A job also gives its optimizer state. It is copied. NULL: $KILTER_FROM, if that is set; "":
     * none. */
    const char *start_from;
    /* kl_client_open sets these to the steps and epochs of all ancestors, so that the order of records and
     * the random numbers go on from there. */
    uint64_t earlier_steps;
    uint32_t earlier_epochs;
    /* Every worker runs the update of the dense tensors itself, for every step: see kl_client_request. */
    bool worker_updates;
} kl_job;

/* What does not. Zeroed, it suits a worker that `kilter run` started. */
typedef struct {
    const char *store;    /* as --store; NULL: $KILTER_STORE, else the embedded store of `folder` */
    const char *folder;   /* the job folder; NULL: $KILTER_OUT, else the one that the store names */
    const char *build;    /* names the gradient code, such as "torch 2.5, 1 thread"; a mismatch is reported */
    uint32_t patience_ms; /* a call that has waited this long gives KL_EAGAIN; 0: it keeps waiting */
    kl_log log;
} kl_client_options;

typedef enum {
    KL_PARAMETER, /* float32, trained by its group's optimizer */
    KL_BUFFER,    /* changed by the worker in place, and reset before every slot. A step keeps the mean of the
                     slots' values if it is float32, else the value of the first slot that changed it */
    KL_FROZEN,    /* never changes after step 0 */
    KL_ASSIGNED,  /* with worker_updates: changed by the workers' update, and stored by snapshots */
    KL_SAVED_STATE, /* the library's own, for the bytes of kl_client_reserve */
} kl_tensor_role;

/* With worker_updates, every parameter is in this group. It has no optimizer, and is in no model file: it
 * receives the whole batch's gradient. */
#define KL_NO_GROUP UINT32_MAX

typedef struct {
    const char *name;
    kl_tensor_role role;
    kl_dtype dtype;
    uint32_t rank;
    uint64_t shape[KL_MAX_RANK];
    uint32_t group; /* of a parameter */
    /* The caller's, contiguous, apart from all others, and valid until kl_client_close. It holds the initial
     * values when kl_client_next is first called; from then on kl_client_next, and no other function, writes
     * the job's values into it.
     */
    void *values;
} kl_tensor;

/* An embedding table: a row of `width` floats for each 64-bit key, kept on the parameter servers. A step
 * updates only the rows that it names. */
typedef struct {
    const char *name;
    uint32_t width;
    uint32_t group;
    float init_scale;     /* an unseen row is uniform in +-init_scale, by seed, table name and key */
    uint32_t admit_count; /* a key gets a row once it has come this often; 0 or 1: at once */
    uint32_t evict_steps; /* a key is forgotten after this many steps without it; 0: never */
    /* A table of fixed size has the keys 0 to rows - 1, starts as `initial` ([rows, width], the caller's
     * until kl_client_close), and is saved as an ordinary tensor. It has no init_scale, admission or
     * eviction. */
    uint64_t rows;
    const float *initial;
} kl_table_config;

typedef enum {
    KL_TASK_TRAIN,    /* compute one slot, then call kl_client_submit */
    KL_TASK_EVALUATE, /* measure the model after `step`, then call kl_client_submit with no gradients */
    KL_TASK_END,      /* the job is done: the tensors, and kl_client_lookup, give the final model */
    /* The rest come only with worker_updates. These four end with kl_client_submit, with no gradients. */
    KL_TASK_LOAD,  /* the tensors hold the snapshot of `step`: take the rest of it from kl_client_bytes */
    KL_TASK_FLUSH, /* if the weights are kept elsewhere, such as on a GPU, copy them to the tensors */
    KL_TASK_SAVE,  /* do the same, and write all other state to kl_client_reserve */
    KL_TASK_CALL,  /* run the call for all workers, and write its value to kl_client_reserve */
    /* These three need no submit. */
    KL_TASK_STEP,   /* begin `step`. It lasts until a kl_client_next that has no request */
    KL_TASK_UPDATE, /* the pass is over, and kl_client_update says what it has brought */
    KL_TASK_RESULT, /* kl_client_bytes has the call's value */
} kl_task_kind;

typedef struct {
    kl_task_kind kind;
    uint64_t
        step; /* from 1. In exact mode the tensors hold the result of step - 1; when evaluating, of `step` */
    uint32_t epoch; /* from 0 */
    uint32_t slot;  /* of the step, or of the evaluation */
    uint32_t count; /* of records in the slot; never 0 in a task that kl_client_next gives for training */
    uint64_t seed;  /* for the task's random numbers; both of its halves are well mixed */
    /* With max_batch_size, how many steps from `step` on make one update. Otherwise 1; 0 is taken as 1. */
    uint32_t stride;
} kl_task;

/* On success the caller owns *out. `options` may be NULL. Nothing is contacted until kl_client_next, except
 * that a job with a parent asks the store for a folder that was not given. */
KL_API kl_code kl_client_open(const kl_job *job, const kl_client_options *options, kl_client **out,
                              kl_error *err);
/* Leaves the job, which goes on without this worker. Accepts NULL. */
KL_API void kl_client_close(kl_client *client);

/* Declarations, all before the first kl_client_next. Strings are copied. */
KL_API kl_code kl_client_add_group(kl_client *client, const kl_optimizer *optimizer, kl_error *err);
KL_API kl_code kl_client_add_tensor(kl_client *client, const kl_tensor *tensor, kl_error *err);
KL_API kl_code kl_client_add_table(kl_client *client, const kl_table_config *table, kl_error *err);
/* Saves the tensor or fixed-size table `name` under `alias` too: for tied weights. */
KL_API kl_code kl_client_add_alias(kl_client *client, const char *alias, const char *name, kl_error *err);
/* Lets a declared tensor or table start from its initial values, whether or not the job's parent has it. The
 * parent may then also have some that this job lacks. */
KL_API kl_code kl_client_start_afresh(kl_client *client, const char *name, kl_error *err);
/* Anything else that workers, and a resumed job, must agree on, such as the checksum of the data. */
KL_API kl_code kl_client_add_setting(kl_client *client, const char *name, const char *value, kl_error *err);
/* The same, and also saved in the model file. */
KL_API kl_code kl_client_add_metadata(kl_client *client, const char *name, const char *value, kl_error *err);
/* Shows values that every worker can reproduce, such as a few of the records. The job keeps a short summary
 * of its first worker's, and refuses a worker, or a resumed run, whose values of that name differ. A name
 * that only one of the two has is not compared. With a `tolerance` of 0 the values must be equal. Otherwise
 * their distance may be about that fraction of their Euclidean norm, which allows for other CPUs' rounding.
 */
KL_API kl_code kl_client_add_fingerprint(kl_client *client, const char *name, const double *values,
                                         size_t count, double tolerance, kl_error *err);

/* Ends the declarations and checks them, also against the job's parent. The first kl_client_next does that
 * too. */
KL_API kl_code kl_client_seal(kl_client *client, kl_error *err);
/* Waits for the next task, through any failure of the job's other processes. KL_ECONFLICT: the job was
 * declared otherwise. KL_EFAILED: it has failed. KL_EDRAINED: see kl_client_drain. */
KL_API kl_code kl_client_next(kl_client *client, kl_task *task, kl_error *err);

/* Pure: the job as declared, with its defaults filled in; its number of steps; what a slot of any step holds
 * (to prefetch; a stride is cut to what the epoch and max_batch_size allow); and the indices of a task's
 * `count` records, for data that can be read in any order. */
KL_API const kl_job *kl_client_job(const kl_client *client);
KL_API uint64_t kl_client_steps(const kl_client *client);
KL_API kl_task kl_client_peek(const kl_client *client, uint64_t step, uint32_t stride, uint32_t slot);
KL_API void kl_client_records(const kl_client *client, const kl_task *task, uint64_t *indices);

/* The job's folder, borrowed; known at the latest once kl_client_next has given a task. */
KL_API const char *kl_client_folder(const kl_client *client);
/* After KL_TASK_END, opens the final model without reading all of it to verify it again. The caller owns
 * *out, which may outlive the client. */
KL_API kl_code kl_client_open_model(const kl_client *client, kl_model **out, kl_error *err);

/* Fills rows ([count, width]) for keys that may repeat; each crosses the network once. If the job has moved
 * on meanwhile, the rows are zero and kl_client_submit discards the task. */
KL_API kl_code kl_client_lookup(kl_client *client, uint32_t table, const uint64_t *keys, size_t count,
                                float *rows, kl_error *err);
/* Adds gradients ([count, width], copied) to the task's. Those of one key add up in the order given. */
KL_API kl_code kl_client_add_rows(kl_client *client, uint32_t table, const uint64_t *keys, size_t count,
                                  const float *gradients, kl_error *err);
/* Replaces a group's settings for the task's step, in place of kl_job.schedule. They must be a function of
 * the step alone, and need no optimizer state that those declared lack. */
KL_API kl_code kl_client_tune(kl_client *client, uint32_t group, const kl_optimizer *optimizer,
                              kl_error *err);
/* Adds a figure to the epoch's record, which counts each slot once: the mean over the slots' records, or an
 * evaluation's value. At most 32 names of 47 bytes each for training, and as many for evaluation. */
KL_API kl_code kl_client_log(kl_client *client, const char *name, double value, kl_error *err);
/* The same for a mean over `weight` items, such as the records of an evaluation's slot. The record has the
 * weighted mean of the slots' values, added up in the order of the slots. */
KL_API kl_code kl_client_log_weighted(kl_client *client, const char *name, double value, double weight,
                                      kl_error *err);
/* Says what the slot's loss was divided by, if not by its records: its labels, say, or the sum of their
 * weights. The step then has the gradient and the loss of the whole batch, and a slot of weight 0 adds
 * nothing. KL_LOSS_IS_SUM, in all of a step's slots, has them added up. In async mode a slot is an update of
 * its own, so there any weight above 0 counts as the default. */
#define KL_LOSS_IS_SUM (-1.0)
KL_API kl_code kl_client_weigh(kl_client *client, double weight, kl_error *err);
/* Says how many records the slot really had, if the caller has left some out or makes its own batches. That
 * is then its default weight, and what the job counts. With 0 the slot is skipped. */
KL_API kl_code kl_client_set_count(kl_client *client, uint32_t records, kl_error *err);
/* Ends the task, without waiting. gradients[i] is the gradient of the slot's mean loss for tensor i, and is
 * not kept. NULL, there or for the whole array, means none: what has none in any slot is not updated. */
KL_API kl_code kl_client_submit(kl_client *client, const float *const *gradients, double loss, kl_error *err);
/* With worker_updates, every worker makes the same requests in a step, and kl_client_next then answers. */
typedef enum {
    KL_REQUEST_PASS, /* over the batch, at least one a step: this worker's KL_TASK_TRAIN, then KL_TASK_UPDATE
                      */
    KL_REQUEST_CALL, /* one worker gets KL_TASK_CALL, and all get KL_TASK_RESULT */
    KL_REQUEST_STOP, /* this step is the job's last. There is no answer */
} kl_request;
KL_API kl_code kl_client_request(kl_client *client, kl_request request, kl_error *err);

typedef struct {
    const char *name;
    double value;
} kl_figure;

typedef struct {
    /* The job has gone on without this worker, or gone back. It has been given no gradient or value: it must
     * finish the step with no effect outside the process, and will then get KL_TASK_LOAD. */
    bool is_void;
    bool is_skipped;          /* a gradient was not finite, so none is given */
    double loss;              /* of the whole batch */
    const bool *has_gradient; /* for each tensor, whether it has received one */
    const kl_figure *figures; /* the whole batch's means of what its slots have logged */
    uint32_t figure_count;
} kl_update;
/* Both are valid until the next kl_client_next. After KL_TASK_END the bytes are the final state, or NULL if
 * the job's last checkpoint has been deleted. */
KL_API const kl_update *kl_client_update(const kl_client *client);
KL_API const void *kl_client_bytes(const kl_client *client, size_t *size_bytes);
/* Before kl_client_reserve, gives kl_client_bytes the final state of the job's parent, if that has one. */
KL_API kl_code kl_client_read_parent_state(kl_client *client, kl_error *err);
/* Lends memory to fill with the state or the value that the task asks for; before the first kl_client_next,
 * with the initial state, which ends the declarations. A value may have 16 MiB. */
KL_API kl_code kl_client_reserve(kl_client *client, size_t size_bytes, void **memory, kl_error *err);

/* Fails the whole job, for a cause that another worker would meet too. */
KL_API void kl_client_fail(kl_client *client, const char *reason);
/* Asks to leave the job, as on SIGTERM; safe in a signal handler or another thread. The slots that this
 * worker has been dealt still come, then kl_client_next gives KL_EDRAINED. */
KL_API void kl_client_drain(kl_client *client);

/* Fills rows ([count, width]) with what the keys read as while they have no row, in a job of that seed. */
KL_API void kl_table_initial(const kl_table_config *table, uint64_t seed, const uint64_t *keys, size_t count,
                             float *rows);

#endif
