/* control.h: the control record, which holds the decisions about a running job that are in no commit.
 *
 * The leading master owns the record and stores it when it changes (master/control.h). Its successor starts
 * from it. Other processes read it to find the master, and a supervisor resets it between runs, when there is
 * no master. A record is a plain value that owns no memory. Any thread may call these functions. */
#ifndef KL_JOB_CONTROL_H
#define KL_JOB_CONTROL_H

#include "job/batch_schedule.h"
#include "job/commit.h"
#include "job/partition_map.h"
#include "storage/storage.h"

enum { KL_MOST_FAULTY_WORKERS = 100, KL_MOST_RECORDED_TIMINGS = 32 };

typedef enum { KL_RUN_STOPPED, KL_RUN_RUNNING, KL_RUN_DONE, KL_RUN_FAILED } kl_run_state;
const char *kl_run_state_name(kl_run_state state);

/* A worker that --verify caught computing a wrong gradient. */
typedef struct {
    uint64_t id, launch; /* As in kl_hello. */
    uint32_t pid;
    int64_t step;
    char host[64];
} kl_faulty_worker;

/* A slot of training that failed the job, by ending every worker that took it. `step` is 0 if there is none.
 */
typedef struct {
    int64_t step;
    uint32_t stride, slot;
} kl_poison_slot;

/* What autoscaling has measured and tried so far. The fields are those of autoscale/goodput.h. */
typedef struct {
    uint32_t workers, stride;
    double slot_s, update_s;
} kl_recorded_timing;

typedef struct {
    uint32_t count;
    kl_recorded_timing timings[KL_MOST_RECORDED_TIMINGS];
    double stayed_s;
    uint32_t returns;
    bool returned;
} kl_recorded_goodput;

/* A zeroed record is that of a job that has never run. */
typedef struct {
    kl_run_state state;                     /* It stays KL_RUN_RUNNING if the master dies or hands over. */
    char error[sizeof((kl_error){0}).text]; /* Why the run failed. */
    kl_poison_slot poison;

    struct {
        uint64_t id;   /* 0 if no master has led since a supervisor began or ended its run. */
        uint32_t term; /* Every later master must have a higher term. */
        char address[KL_ADDRESS_BYTES];
        kl_path folder; /* The job's folder as that master saw it, which tells a copy from the original. */
        bool supervised;
        uint32_t given_workers, given_servers; /* The size on its command line. */
        uint64_t alive_wall_us;                /* When it last stored the record. */
    } master;

    uint32_t workers, servers; /* The size that the job should have. */
    bool workers_pinned;       /* `kilter scale` has set the workers, so autoscaling leaves them alone. */
    uint32_t scale_requests;   /* `kilter scale` sees this rise if it asked the right master. */
    char strategy[32];         /* The name of the strategy in use, which `auto` may have chosen. */
    uint32_t faulty_count;
    kl_faulty_worker faulty[KL_MOST_FAULTY_WORKERS]; /* The oldest come first. */

    /* The planned batch sizes, in the text form of job/batch_schedule.h, or "". After a rollback the plan
     * reaches beyond the last commit, and no change may be added to it before step `batches_until`. */
    char batch_schedule[(KL_MOST_STRIDES + 1) * 22];
    int64_t batches_until;

    kl_generation generation; /* The last one that every holder installed. Older copies may be out of date. */
    uint64_t saved_wall_us;   /* When the last checkpoint was made, or else when the wait for one began. */

    kl_recorded_goodput goodput;
} kl_control;

/* On failure *out is zeroed; the code is KL_ENOTFOUND if the job has no record. A folder of release 0.1.0 has
 * none, so this reads the same fields from the status that the release kept them in. */
kl_code kl_control_read(kl_storage *storage, kl_control *out, kl_error *err);
/* Replaces the record atomically. It does nothing if the stored record
 * is of a later term, so that a deposed master does not hide its successor. */
kl_code kl_control_write(kl_storage *storage, const kl_control *control, kl_put_mode mode, kl_error *err);
/* For a supervisor that has no master running: stores `state` and `error`, which may be NULL, and forgets the
 * last master, so that the next one starts a new run and does not take over. */
kl_code kl_control_reset(kl_storage *storage, kl_run_state state, const char *error, kl_error *err);

/* The record as it is stored. The caller owns it; it is NULL if memory runs out. */
json_t *kl_control_to_json(const kl_control *control);
/* The parts of it that the status shows too. The caller owns them likewise. */
json_t *kl_control_master_to_json(const kl_control *control);
json_t *kl_size_to_json(uint32_t workers, uint32_t servers);
json_t *kl_control_faulty_to_json(const kl_control *control);
json_t *kl_poison_slot_to_json(kl_poison_slot poison);

#endif
