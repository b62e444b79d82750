/* members.h: the workers and servers that are connected to the master, and the masters that stand by.
 *
 * Invariant 2: no two members have the same id, and each member is the tag of its connection. */
#ifndef KL_MASTER_MEMBERS_H
#define KL_MASTER_MEMBERS_H

#include "base/fs.h"
#include "master/config.h"

enum { KL_MAX_MEMBERS = 4096, KL_RECENT = 8 };

/* The latest KL_RECENT samples of a duration. `count` is the number that have ever been taken. */
typedef struct {
    uint64_t us[KL_RECENT], count;
} kl_recent;

/* The slots that a worker was leased at one time, from `first` up to `end`. A zeroed one is empty. */
typedef struct {
    kl_work work;
    int64_t step;
    uint32_t stride, first, end;
    uint64_t since_us;
    bool reported_stuck;
} kl_assignment;

/* Where a worker that runs the update is, as far as the master knows. */
typedef enum {
    KL_UPDATER_UPDATING, /* It has not yet reported from the end of the log. */
    KL_UPDATER_ABSENT,   /* It has fallen behind or hangs, and does not count until it reports again. */
    KL_UPDATER_EMPTY,    /* It needs a snapshot. */
    KL_UPDATER_LOADING,
    KL_UPDATER_ASKING, /* It waits for a call's value, or is running the call. */
    KL_UPDATER_BETWEEN_STEPS,
    KL_UPDATER_WANTS_SLOTS,
} kl_updater_state;

typedef struct {
    kl_updater_state state;
    uint64_t since_us;
    int64_t step; /* This and the next three are from its last kl_position. */
    bool stops, blames;
    kl_buf digests;
    uint32_t falls;    /* How often it has lately fallen behind. */
    uint64_t retry_us; /* No snapshot is taken for it before this. */
} kl_member_updater;

/* What a module knows about one member lives here, so that it ends with the member. */
typedef struct {
    kl_conn *conn;
    kl_role role;
    uint64_t id, launch, host_worker; /* These are as in kl_hello. */
    uint32_t pid;
    char host[64], address[KL_ADDRESS_BYTES];
    uint64_t joined_us, heard_us;
    uint64_t told_us; /* When it was last sent a heartbeat or a lease. */
    kl_usage usage;
    bool leaving;
    bool hung_up;   /* Its connection was closed from its side, as when a process dies. */
    bool preempted; /* Its supervisor is about to kill it. */

    /* Set at a worker's admission. */
    size_t tally;   /* Its index in the run log's tallies, or SIZE_MAX. */
    uint64_t build; /* A hash of the text that names its build. */

    /* Kept for a worker by scheduler.c. */
    uint32_t busy;            /* The leases that it has not answered, including withdrawn ones. */
    kl_assignment assignment; /* It stays until `busy` is 0. */
    uint32_t blame;           /* The leases in a row that it failed for lack of a server. */
    bool failed;              /* It has failed one in this step. */

    /* Kept for a worker by load_balance.c. */
    kl_recent pull, slot, push;
    uint64_t excluded_us; /* Since when it has been too slow to get any slot, or 0. */
    uint32_t trials;      /* The steps in which it is to get one anyway. */

    /* Kept for a worker by updaters.c. */
    kl_member_updater updater;
    bool is_unready; /* Its copy of the model is not where the step needs it. */
    bool is_kept;    /* It is leaving, but must first reach a snapshot. */

    /* Kept for a worker by stragglers.c. */
    uint64_t computed_us; /* When it was last seen to use the CPU in an evaluation. */
    uint64_t hung_us;     /* When its supervisor was asked to end it, or 0. */

    /* Kept by placement.c. */
    bool hosting;     /* This worker has been asked to run a server. */
    uint32_t ordinal; /* This server's, as in kl_holder. */

    /* Kept for a server by recovery.c. The last four are what it reported when it was last fenced. */
    int position; /* Its index in the map, or -1 if it holds nothing. */
    uint32_t partitions;
    kl_generation installed;
    kl_buf map, chain, held;

    /* The answers that a server still has to send. */
    bool owes;      /* To the last FENCE, INSTALL or MEASURE. */
    bool saving;    /* To the last SAVE. */
    bool copying;   /* To the last COPY. */
    bool receiving; /* It gains partitions in the move that is under way. */
} kl_member;

static inline bool kl_member_is_idle(const kl_member *worker) {
    return !worker->busy && !worker->is_unready && (!worker->leaving || worker->is_kept);
}

typedef struct {
    uint32_t pid;
    char host[64];
    uint64_t heard_us;
} kl_standby;

typedef struct {
    kl_io *io;
    const kl_master_config *config;
    KL_LIST(kl_member *) workers, servers; /* In the order of joining. */
    KL_LIST(kl_standby) standbys;
    uint64_t joined_us; /* When the latest member joined. */
    uint64_t watched_us;
} kl_members;

/* The list owns the new member. Returns NULL if memory runs out. */
kl_member *kl_members_add(kl_members *members, kl_conn *conn, const kl_hello *hello);
/* The caller then owns the member, and its connection. */
void kl_members_remove(kl_members *members, kl_member *member);
void kl_member_free(kl_member *member);
void kl_members_free(kl_members *members);

static inline size_t kl_members_count(const kl_members *members) {
    return members->workers.count + members->servers.count;
}
/* The workers come first, then the servers. */
kl_member *kl_members_at(const kl_members *members, size_t index);
kl_member *kl_members_find(const kl_members *members, uint64_t id);
/* These two leave out members that are leaving. A `hosted` server is one that runs inside a worker. */
uint32_t kl_members_count_workers(const kl_members *members);
uint32_t kl_members_count_servers(const kl_members *members, bool hosted);
/* Training pauses with fewer workers than this. */
uint32_t kl_members_workers_needed(const kl_members *members);
/* For example "worker 7 on node2". The host is left out if it is the master's. */
kl_path kl_members_name(const kl_members *members, const kl_member *member);

/* Sends to every server that is in the map, and notes which answer each then owes. */
void kl_members_tell_holders(kl_members *members, const kl_message *message);
/* Whether any server has yet to answer the last FENCE, INSTALL or MEASURE. */
bool kl_members_owe_answers(const kl_members *members);

/* Returns true if this standby was not known. */
bool kl_members_note_standby(kl_members *members, const kl_hello *hello);
/* Forgets silent standbys. Returns true when it is time to call the next two for every member. */
bool kl_members_tick(kl_members *members);
bool kl_members_is_silent(const kl_members *members, const kl_member *member);
/* Sends a heartbeat if one is due, and returns whether it did. */
bool kl_members_send_heartbeat(kl_members *members, kl_member *member);

#endif
