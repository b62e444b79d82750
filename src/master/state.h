/* state.h: what the files of the master's machine share. */
#ifndef KL_MASTER_STATE_H
#define KL_MASTER_STATE_H

#include "autoscale/goodput.h"
#include "checkpoint/model_export.h"
#include "job/sampler.h"
#include "master/control.h"
#include "placement/cost_model.h"

enum { KL_MAX_MEMBERS = 4096 };
enum { KL_RECENT = 8 };

/* The latest few of some duration. */
typedef struct {
    uint64_t us[KL_RECENT], count;
} kl_recent;

/* The slots that a worker was dealt together, from `first` up to `end`. Zeroed is none. */
typedef struct {
    kl_work work;
    int64_t step;
    uint32_t stride, first, end;
    uint64_t since_us;
    bool named; /* The log has said that the worker is stuck in them. */
} kl_assignment;

typedef struct {
    kl_conn *conn;
    kl_role role;
    uint64_t id, launch;
    uint32_t pid;
    char host[64];
    uint64_t heard_us, told_us; /* the second is of its last heartbeat or lease */
    kl_usage usage;             /* as of its last heartbeat */
    uint64_t joined_us;
    bool leaving;
    bool hung_up; /* Its connection was closed from its side, as when a process dies. */

    /* A worker. */
    size_t worker_stats;
    uint64_t build;      /* a hash */
    uint32_t busy;       /* leases not yet answered, void ones too */
    uint32_t blame;      /* failures in a row */
    bool failed;         /* in this step */
    bool hosting;        /* it has been asked to run a server */
    bool preempted;      /* Its supervisor is about to kill it. */
    kl_assignment dealt; /* It stays until every lease is answered, even if those have become void. */
    kl_recent pull, slot, push;
    uint64_t excluded_us; /* since when it has been too slow for a share; else 0 */
    uint32_t trials;      /* steps in which it is to get one anyway */

    /* A server. */
    char address[KL_ADDRESS_BYTES];
    uint64_t host_worker; /* as in kl_hello */
    int position;         /* in the map, or -1 */
    uint32_t ordinal;     /* as in kl_holder */
    uint32_t partitions;  /* that it holds */
    bool owes;            /* an answer to the last FENCE, INSTALL or MEASURE */
    bool saving;
    bool receiving, copying; /* it gains partitions in this move; it owes a COPIED */
    kl_generation installed; /* these four as of its last STATE */
    kl_buf map, chain, held;
} kl_member;

typedef enum {
    KL_GATHERING,  /* recovery: servers are fenced, and awaited */
    KL_SEARCHING,  /* recovery: for a checkpoint */
    KL_INSTALLING, /* recovery: servers take the new generation */
    KL_LEASING,
    KL_VERIFYING,
    KL_MEASURING,           /* the gradient's norm, to clip it or for the noise scale */
    KL_RECORDING,           /* an epoch's metrics */
    KL_MOVING,              /* the last round of a move */
    KL_AWAITING_CHECKPOINT, /* until this version has a checkpoint: to stop, to finish, or to let the last
                               server go */
    KL_EXPORTING,
    KL_OVER,
} kl_phase;

/* One that is live, or accepted. */
typedef struct {
    kl_attempt attempt;
    int64_t step, version;
    kl_member *worker; /* NULL once accepted */
    size_t worker_stats;
    uint64_t start_us;
    uint32_t queued; /* slots that its worker was dealt, up to its end */
    bool late;
} kl_granted;

typedef struct {
    uint64_t worker, launch, digest;
    uint32_t pid;
} kl_vote;

/* An accepted attempt, and what those who computed its slots got. */
typedef struct {
    kl_attempt attempt; /* numbered as the lease that is out */
    kl_member *asked;
    uint64_t asked_us; /* or since when it has waited for somebody to ask */
    uint32_t lates;    /* times that it was taken from a worker for being late */
    kl_vote votes[3];
    uint32_t vote_count;
    bool confirmed;
} kl_check;

typedef enum { KL_NO_MOVE, KL_COPYING, KL_CAUGHT_UP, KL_LAST_ROUND, KL_ARRIVED } kl_move_stage;

typedef struct {
    uint32_t pid;
    char host[64];
    uint64_t heard_us;
} kl_standby;

typedef struct {
    bool suspect; /* a worker was lost with it, so it is leased alone */
    double loss, squares;
    kl_metrics metrics;
} kl_slot_result;

/* A worker that was lost with slots. It counts against a slot only if the worker had that one alone. */
typedef struct {
    uint64_t worker, launch, lost_us;
    kl_assignment held;
    bool crashed; /* Its supervisor has said so. */
    bool killed;  /* It died without notice, and nothing has shown that to be a preemption. */
} kl_strike;

/* A loss, from the last commit before it until the job passes the step that it had reached. */
typedef struct {
    kl_role role;
    int64_t reached, replayed;
    uint64_t since_wall_us;
} kl_stall;

typedef struct {
    uint64_t id, slots;
    uint32_t pid;
} kl_worker_stats;

/* Commits that are being timed together. */
typedef struct {
    uint32_t workers, stride;
    uint32_t cold; /* still to be left out */
    uint64_t commits, us, slots, slot_us;
} kl_window;

struct kl_master {
    kl_machine machine; /* first, so that a machine is its master */
    kl_io *io;
    kl_master_config config;
    kl_catalog catalog;
    kl_master_end end;
    kl_phase phase;
    bool stopping;
    bool handing_over;
    int64_t parting_step; /* to have a checkpoint of by then */
    kl_controller control;
    bool awaits_workers; /* at the start */
    KL_LIST(kl_standby) standbys;
    uint64_t watched_us;

    kl_spec *spec; /* NULL until a worker has declared the job */
    kl_io_task spec_io_task;
    uint64_t declared_us, joined_us;       /* when the first worker came; and the latest member */
    KL_LIST(kl_member *) workers, servers; /* in the order of joining */

    kl_generation generation;
    kl_generation settled; /* the last that was installed everywhere */
    kl_map map;
    kl_buf map_bytes;
    uint32_t copies;  /* the fewest that a partition has */
    kl_commit commit; /* the last */
    kl_buf commit_bytes;

    struct {
        uint64_t since_us, patience_us;
        bool expects_copies;  /* servers that hold partitions may be about to call */
        bool from_checkpoint; /* even if there are copies: they may be of a damaged one */
        kl_install_mode mode;
        kl_buf target;            /* the chain being installed */
        kl_checkpoint_name below; /* checkpoints from this one on are damaged */
        bool saw_damage;
        kl_io_task search;
        kl_generation searching;
        kl_checkpoint_name searching_below;
        kl_manifest found, restoring;
        kl_strings damaged;
    } recovery;

    struct {
        kl_move_stage stage;
        kl_map next;
        bool due;                      /* the servers have changed since it was last looked at */
        bool evacuating;               /* some are leaving, and only a checkpoint can take their partitions */
        uint64_t changed_us, stage_us; /* when the servers last changed; when this stage began */
        uint64_t retry_us;
        uint32_t failures; /* in a row */
    } move;

    struct {
        kl_strategy strategy; /* the policy's, or what auto has chosen */
        bool uses[2];         /* servers of their own; servers in the workers */
        uint64_t cluster;     /* a hash of the one that `evidence` is about */
        kl_cost_measurements evidence;
        kl_strategy_choice choice;
        KL_LIST(kl_table_keys) keys, counting; /* in a step; since `since_us` */
        uint64_t since_us, push_us, slots, due_us;
        int64_t since_update;
        bool stale; /* the file is */
        uint64_t written_us;
        kl_io_task io_task;
        json_t *writing;
    } plan;

    struct {
        kl_work work;
        int64_t number; /* in the data; in async mode, that of the lease last accepted */
        uint32_t stride;
        bool cut_short; /* by the epoch's end, or by a change of stride */
        bool sampled;   /* for the noise scale */
        uint32_t slot_count, covered;
        kl_slot_result *slots;
        KL_LIST(kl_granted) granted; /* by number */
        bool open;                   /* some slot may need a worker */
        bool dealt;                  /* at least once, */
        bool redealt;                /* or more, so that leases may overlap */
        bool is_finite;
        bool verified;
        KL_LIST(kl_check) checks;
        double squares;
        kl_optimizers tuned;
        double *norms; /* one for each partition */
        uint64_t since_us;
        uint64_t next_attempt,
            slot_us;            /* these two outlast the step; the second is what a slot usually takes */
        uint64_t evaluation_us; /* The longest that an evaluation has taken under this master, or 0. */
    } step;

    struct {
        KL_LIST(kl_strike) strikes; /* The oldest come first. */
        kl_assignment accused;      /* The slot that is on trial, if `pause_us` is not 0. */
        uint64_t pause_us;          /* How long workers stay idle before each try of it. */
        uint64_t quiet_us;          /* When a worker was last killed. */
    } poison;

    struct {
        kl_manifest newest;   /* durable, and of this master's */
        kl_manifest building; /* has a name while servers write */
        kl_manifest sealing;  /* the I/O task's */
        kl_io_task io_task;
        kl_error tidy_err;
        kl_checkpoint_name tried;
        uint64_t start_us, due_us;
        bool whole; /* the next must not build on `newest` */
        char fault[sizeof((kl_error){0}).text];
    } save;

    struct {
        kl_io_task io_task;
        uint32_t last, writing; /* epochs, from 1 */
        json_t *record;
        uint64_t retry_us; /* When a write that failed is to be tried again; else 0. */
        kl_error fault;
    } epochs;

    struct {
        kl_goodput model;
        kl_window window;
        kl_sizer sizer;
        json_t *speedup;
    } goodput;

    struct {
        kl_batch_schedule plan; /* after a rollback it reaches beyond the commit */
        uint32_t stride;        /* the last that was leased whole */
    } batching;

    struct {
        kl_io_task io_task;
        json_t *result;
    } finish;

    struct {
        kl_io_task io_task;
        json_t *writing;
        uint64_t due_us, nagged_us;
        kl_process_facts process_facts;
        bool deserted, found_done; /* the I/O task's: no worker is here; and the folder has the result */
        int64_t step;              /* shown while the last commit is unknown */
        int64_t saved_step; /* of an earlier master's checkpoint, shown until there is a `newest`; or -1 */
        uint64_t samples, origin_wall_us, committed_wall_us;
        uint64_t paced_us, paced_samples;
        double samples_per_second;
        KL_LIST(kl_stall) stalls;
        KL_LIST(kl_worker_stats) all_worker_stats;
        kl_times spent, times; /* by all workers since the pace was taken; by one in a step */
        uint64_t step_us;
        int64_t paced_step;
        uint64_t verified_slots;
        json_t *recoveries, *builds, *events;
    } report;
};

static inline bool kl_master_is_recovering(const kl_master *m) { return m->phase <= KL_INSTALLING; }
static inline bool kl_master_is_finished(const kl_master *m) {
    return m->commit.step == (int64_t)kl_sampler_commits(&m->spec->job);
}

static inline uint64_t kl_master_timeout_us(const kl_master *m) { return m->config.policy.timeout_ms * 1000; }

static inline bool kl_master_schedules_lanes(const kl_master *m) {
    return m->spec->job.async && m->step.work == KL_TRAIN;
}

/* master.c */
void kl_master_finish(kl_master *m, kl_master_fate fate); /* tells the members, if it concerns them */
void kl_master_fail(kl_master *m, kl_code code, const char *fmt, ...) KL_PRINTF(3, 4);
bool kl_master_need(kl_master *m, bool allocated); /* fails the job unless so */

/* members.c */
void kl_master_hello(kl_master *m, kl_conn *conn, const kl_hello *hello);
kl_member *kl_master_member(const kl_master *m, uint64_t id);
/* Frees the member, and goes on without it. Its connection is the caller's to close. */
void kl_master_lose(kl_master *m, kl_member *member, const char *why);
void kl_master_evict(kl_master *m, kl_member *member, const char *why); /* closes it too */
/* The same, for one that is told why it must end. */
void kl_master_dismiss(kl_master *m, kl_member *member, kl_outcome outcome, const char *why);
void kl_master_on_leave(kl_master *m, kl_member *member);
void kl_master_release_leavers(kl_master *m);
/* "worker 7", with " on HOST" unless that is the master's: in containers all have the same pid. */
kl_path kl_master_name(const kl_master *m, const kl_member *member);
void kl_master_on_standby(kl_master *m, const kl_hello *hello);
uint32_t kl_master_count_workers(const kl_master *m); /* that are staying */
uint32_t kl_master_workers_needed(const kl_master *m);
void kl_master_watch_members(kl_master *m);
void kl_master_tell_holders(kl_master *m, const kl_message *message);
bool kl_master_is_owed(const kl_master *m);
void kl_member_free(kl_member *member);

/* recovery.c */
void kl_master_recover(kl_master *m);
void kl_master_fence(kl_master *m, kl_member *server);
bool kl_master_on_state(kl_master *m, kl_member *server, const kl_message *state);
void kl_master_on_installed(kl_master *m, kl_member *server, const kl_message *installed);
void kl_master_gather(kl_master *m); /* goes on, if what it waits for has come */
void kl_master_send_map(kl_master *m, kl_member *worker);

/* reconcile.c */
typedef enum { KL_COPIES_WHOLE, KL_COPIES_AWAITED, KL_COPIES_LOST } kl_copies;
/* What the servers' states add up to. If they are whole, sets the map and the chain to install. */
kl_copies kl_master_find_copies(kl_master *m);

/* placement.c: `hosted` are the servers that run in workers. */
uint32_t kl_master_servers_wanted(const kl_master *m, bool hosted);
uint32_t kl_master_count_servers(const kl_master *m, bool hosted); /* that are staying */
bool kl_master_lacks_servers(const kl_master *m);
bool kl_master_awaits_hosts(const kl_master *m); /* before a model is loaded into the workers */
bool kl_master_can_place(const kl_master *m);
void kl_master_recruit_hosts(kl_master *m);
kl_holder kl_holder_of(const kl_member *server);
/* Makes the map that the job should have with the servers that it has, if it can be placed on them. */
bool kl_master_place(kl_master *m, kl_map *goal);

/* auto_strategy.c */
void kl_master_adopt_strategy(kl_master *m, kl_strategy_kind kind); /* also once the spec is known */
void kl_master_note_traffic(kl_master *m, const kl_message *done);
void kl_master_distrust_hosts(kl_master *m); /* one of their servers could not be reached */
void kl_master_restart_measuring(kl_master *m);
void kl_master_plan(kl_master *m);

/* rebalance.c */
void kl_master_servers_changed(kl_master *m);
void kl_master_consider_moving(kl_master *m);
void kl_master_end_move(kl_master *m); /* between two steps, once it has caught up */
void kl_master_on_copied(kl_master *m, kl_member *server, const kl_message *copied);

/* load_balance.c */
void kl_master_note_times(kl_master *m, kl_member *worker, uint32_t slots, kl_times times);
/* How many of `slots` each of these workers should take. Reorders them; returns how many get some. */
uint32_t kl_master_balance_load(kl_master *m, kl_member **workers, uint32_t count, uint32_t slots,
                                uint32_t *shares);

/* goodput.c */
void kl_master_time_slots(kl_master *m, uint32_t slots, kl_times times);
void kl_master_time_commit(kl_master *m);
void kl_master_describe_goodput(const kl_master *m, json_t *status);
void kl_master_recall_goodput(kl_master *m, const json_t *status);

/* adaptive_batch.c */
void kl_master_choose_stride(kl_master *m); /* of the step that is about to be leased */
void kl_master_sample_noise(kl_master *m, double squares);
void kl_master_apply_gain(kl_master *m); /* to the commit that is being made */
bool kl_master_may_change_batch(const kl_master *m);
void kl_master_consider_batch(kl_master *m, uint32_t workers); /* after a commit, with a timing */
void kl_master_describe_batching(const kl_master *m, json_t *json);
void kl_master_recall_batching(kl_master *m);

/* verify.c */
bool kl_master_is_to_verify(const kl_master *m); /* the next update */
void kl_master_add_check(kl_master *m, const kl_member *worker, kl_attempt attempt, uint64_t digest);
void kl_master_schedule_checks(kl_master *m);
/* `digest` is NULL if the worker failed, or is lost. */
void kl_master_on_checked(kl_master *m, kl_member *worker, const uint64_t *digest);
bool kl_master_is_check(const kl_master *m, const kl_member *worker, kl_generation generation,
                        uint64_t attempt);

/* scheduler.c */
void kl_master_lease(kl_master *m, kl_work work, int64_t step);
void kl_master_schedule(kl_master *m);
bool kl_master_on_done(kl_master *m, kl_member *worker, const kl_message *done);
void kl_master_on_failed(kl_master *m, kl_member *worker, const kl_message *failed);
void kl_master_take_back(kl_master *m, kl_member *worker);

/* Adds a lease to the list, and sends those from that index on. */
bool kl_master_grant(kl_master *m, kl_member *worker, int64_t step, uint32_t first, uint32_t count,
                     uint32_t queued);
void kl_master_send_leases(kl_master *m, size_t from);

/* stragglers.c */
void kl_master_find_stragglers(kl_master *m);
uint64_t kl_master_late_us(const kl_master *m, uint32_t slots); /* after which so many slots are late */
void kl_master_name_if_hung(kl_master *m, kl_member *worker);

/* poison.c */
void kl_master_note_lost_worker(kl_master *m, const kl_member *worker);
void kl_master_note_returned_worker(kl_master *m, uint64_t id); /* It had only lost its connection. */
void kl_master_on_crash(kl_master *m, uint64_t launch);
void kl_master_on_preemption(kl_master *m, uint64_t launch);
void kl_master_recall_suspects(kl_master *m); /* Marks those of the step that is being leased. */
void kl_master_clear_slots(kl_master *m, int64_t step, kl_attempt done);
bool kl_master_pauses_for_trial(const kl_master *m);
void kl_master_describe_poison(const kl_master *m, json_t *status);

/* async.c */
void kl_master_schedule_lanes(kl_master *m);

/* committer.c */
void kl_master_next(kl_master *m); /* between two steps: decides what comes */
void kl_master_retry_record(kl_master *m);
void kl_master_on_covered(kl_master *m);
void kl_master_on_verified(kl_master *m);
bool kl_master_on_norms(kl_master *m, kl_member *server, const kl_message *norms);

/* checkpointer.c */
void kl_master_consider_saving(kl_master *m);
bool kl_master_on_saved(kl_master *m, kl_member *server, const kl_message *saved);
void kl_master_abandon_save(kl_master *m);

/* history_feed.c */
void kl_master_note_step_loss(kl_master *m, double loss); /* of the step that is about to be committed */
void kl_master_add_usage(json_t *process, kl_usage usage);

/* events.c */
bool kl_master_recall(kl_master *m, const json_t *status);
size_t kl_master_worker_stats(kl_master *m, const kl_hello *hello); /* SIZE_MAX if it is not counted */
/* Logs it, and keeps it among the latest events. */
void kl_master_event(kl_master *m, const char *kind, const char *fmt, ...) KL_PRINTF(3, 4);
void kl_master_note(kl_master *m, const char *kind, const char *fmt, ...) KL_PRINTF(3, 4); /* unlogged */
void kl_master_note_loss(kl_master *m, kl_role role);
void kl_master_note_install(kl_master *m, int64_t step_before);
void kl_master_note_commit(kl_master *m);
void kl_master_end_stalls(kl_master *m, int64_t passed);

/* status.c */
void kl_master_publish(kl_master *m);
json_t *kl_master_result(kl_master *m);

#endif
