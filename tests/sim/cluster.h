/* cluster.h: a whole job in a simulated world: the real machines, and stand-ins for the store and the
 * supervisor. */
#ifndef KL_SIM_CLUSTER_H
#define KL_SIM_CLUSTER_H

#include "master/master.h"
#include "pserver/server.h"
#include "sim/invariants.h"
#include "sim/model.h"

#define SIM_FOLDER "job"

enum { SIM_HANG_IN_CALL = 1 << KL_WORK_KINDS };

typedef struct sim_cluster sim_cluster;

typedef struct sim_process sim_process;
struct sim_process {
    sim_cluster *cluster;
    sim_node *node;
    kl_role role;
    kl_master *master;
    sim_master_history history;
    kl_pserver *server;
    kl_worker *worker;
    kl_link *link;
    kl_master_fate fate; /* How a master ended, unless it was killed. */
    uint64_t frozen_until_us;
    bool cut_off_from_store; /* It hears of no new leader. */
    bool hangs;              /* This worker sends heartbeats, and never does anything else again. */
    char host[8];
    uint32_t slowness; /* How many times as long as usual this worker takes. */

    sim_model model;
    kl_task task;
    enum { SIM_WAITING, SIM_LOOKING_UP, SIM_COMPUTING } doing;
    sim_process *host_worker; /* A worker and the server in it point at each other, and die together. */
};

struct sim_cluster {
    sim_world world;
    sim_recipe recipe;
    struct sim_parent *parent; /* This and its folder are NULL unless the job continues another. */
    kl_storage *parent_storage;
    uint32_t workers, servers; /* The supervisor keeps so many running. */
    uint32_t replicas;
    kl_strategy_kind strategy;
    double verify;
    uint64_t checkpoint_ms, staging_bytes;
    KL_LIST(sim_process *) processes; /* Dead processes stay in the list. */

    /* These stand in for the store. */
    kl_leader leader, former_leader;
    uint32_t last_term;
    sim_process *leading;

    /* The next workers to take this slot are killed: a few by preemption, or all because it is poison. */
    struct {
        uint32_t kills;
        bool is_poison;
        uint64_t step, last_kill_us;
        uint32_t slot;
    } hunt;
    bool poison_named; /* The job has rightly failed, and named that slot. */
    /* Workers are preempted on a timer, and meanwhile no slot can be finished between two kills. */
    struct {
        uint32_t kills;
        uint64_t period_us;
        bool takes_all;
    } storm;
    uint32_t hangs_on; /* A bit for each kl_work, and one for calls. The next worker to be leased that work
                          hangs. */
    uint64_t staging_full_us; /* When a server last refused a push for lack of room, or 0. */
    bool has_faulty_worker;   /* A job gets only one, since two could outvote a sound worker. */
    bool has_damage;          /* Only one checkpoint is damaged, since a job may not survive two. */

    sim_failure failure; /* The first thing that was found wrong. */
    char problem[1200];  /* Its description. */
};

/* The caller sets the recipe and the numbers, after this and before the first event. */
void sim_cluster_init(sim_cluster *cluster, uint64_t seed);
void sim_cluster_free(sim_cluster *cluster);
/* Whether the job is done and its members have left, has rightly failed on a poison slot, or went wrong. */
bool sim_cluster_is_over(sim_cluster *cluster);
/* Keeps the first failure, and ignores SIM_NO_FAILURE. The text gives the details. */
void sim_cluster_fail(sim_cluster *cluster, sim_failure failure, const char *fmt, ...) KL_PRINTF(3, 4);

/* A new master wins the election, whether or not the last is alive. */
void sim_start_master(sim_cluster *cluster, uint32_t least_term);
void sim_start_worker(sim_cluster *cluster, bool is_impostor);
void sim_drain(sim_process *process); /* This is what SIGTERM does. */
void sim_resize(sim_cluster *cluster, uint32_t workers, uint32_t servers);
void sim_kill(sim_process *process);
/* Tells a member of the leader before the present one, and then of the present one again. */
void sim_mislead(sim_process *member);

#endif
