/* run_log.h: what has happened in this run: events, recoveries, each worker's tally of slots, and the pace.
 *
 * It is only for people, and no decision depends on it. So it may reach a successor through the status file,
 * which can be stale or missing, and running out of memory here only loses an entry. */
#ifndef KL_MASTER_RUN_LOG_H
#define KL_MASTER_RUN_LOG_H

#include "master/step.h"

/* The time that a lost process costs: from the last commit before the loss until the job passes `reached`. */
typedef struct {
    kl_role role;
    int64_t reached, replayed;
    uint64_t since_wall_us;
} kl_stall;

typedef struct {
    uint64_t id, slots;
    uint32_t pid;
} kl_worker_tally;

typedef struct {
    kl_io *io;
    uint32_t term;
    bool changed; /* Something has happened that the status file should show at once. Anyone may set it. */
    json_t *events, *recoveries, *builds;
    KL_LIST(kl_stall) stalls;
    KL_LIST(kl_worker_tally) tallies;
    uint64_t verified_slots;

    /* Until this master has a commit and a checkpoint of its own, these are what its predecessor reported. */
    int64_t step;
    int64_t saved_step; /* -1 if there is none. */
    uint64_t samples, committed_wall_us;
    uint64_t origin_wall_us; /* When training would have begun, had the job never been stopped. */

    struct {
        uint64_t since_us, since_samples;
        int64_t since_step;
        kl_times spent; /* By all workers together, since then. */
        double samples_per_second;
        uint64_t step_us;
        kl_times times; /* By one worker in one step. */
    } pace;
} kl_run_log;

/* `status` is the last master's, or NULL. A master that does not take over keeps only the job's progress and
 * recoveries. Returns false if memory runs out. The caller frees the log in either case. */
bool kl_run_log_open(kl_run_log *log, kl_io *io, const kl_master_config *config, const json_t *status,
                     bool took_over);
void kl_run_log_free(kl_run_log *log);
/* Adds the fields that the status and the result share. Returns false if memory runs out. */
bool kl_run_log_describe(const kl_run_log *log, json_t *json);
/* What only a successor needs, for the "master" field of the status. The caller owns it. */
json_t *kl_run_log_for_successor(const kl_run_log *log);

typedef enum { KL_QUIETLY, KL_ALOUD } kl_loudness;
/* Keeps it among the latest events. KL_ALOUD also writes it to the process's log. */
void kl_run_log_event(kl_run_log *log, kl_loudness loudness, const char *kind, const char *fmt, ...)
    KL_PRINTF(4, 5);

/* Returns the index of the worker's tally, or SIZE_MAX if there is no room for one. */
size_t kl_run_log_add_worker(kl_run_log *log, const kl_hello *hello);
void kl_run_log_begin_stall(kl_run_log *log, kl_role lost);
/* Ends the stalls that began before that step. */
void kl_run_log_end_stalls(kl_run_log *log, int64_t passed);
/* A recovery has ended at `commit`. `is_first` says that it was the first of this master's to end. */
void kl_run_log_note_install(kl_run_log *log, const kl_commit *commit, kl_install_mode mode, bool is_first,
                             bool took_over);
void kl_run_log_note_times(kl_run_log *log, kl_times times);
void kl_run_log_note_commit(kl_run_log *log, const kl_commit *commit, const kl_step *step);
/* Call it on every tick once a model is installed. `workers_per_step` is how many share a step's slots. */
void kl_run_log_update_pace(kl_run_log *log, uint64_t workers_per_step);

#endif
