/* message.h: the messages between the roles, and their encoding. docs/architecture.md says when each is sent.
 *
 * The texts and spans of a message that was read point into its frame. */
#ifndef KL_PROTO_MESSAGE_H
#define KL_PROTO_MESSAGE_H

#include "base/system_info.h"
#include "job/commit.h"
#include "net/io.h"

typedef enum {
    /* These pass between a member (a worker or a server) and the master. */
    KL_HELLO,
    KL_WELCOME,
    KL_HEARTBEAT,
    KL_END,   /* The master tells a member to stop, with an `outcome`. */
    KL_ABORT, /* A member asks the master to fail the job, with an `outcome`. */
    KL_LEAVE, /* A member asks to be relieved of its work, and then sent END. */
    /* These pass between the master and a server. Each order but COMMIT is followed by its answer. */
    KL_FENCE,
    KL_STATE,
    KL_INSTALL,
    KL_INSTALLED,
    KL_MEASURE,
    KL_NORMS,
    KL_COMMIT,
    KL_SAVE,
    KL_SAVED,
    KL_COPY,
    KL_COPIED,
    /* These pass between the master and a worker. */
    KL_MAP,
    KL_HOST, /* The worker is to start a server in its own process. */
    KL_LEASE,
    KL_DONE,
    KL_FAILED,
    KL_PROGRESS, /* If the workers run the update, this tells each the end of the log, and it answers with */
    KL_POSITION, /* this whenever it waits there. */
    /* A worker sends these to a server, except FETCH, which another server sends. ATTACH opens the
     * connection, and each request gets a REPLY. */
    KL_ATTACH,
    KL_PULL,
    KL_LOOKUP,
    KL_PUSH,
    KL_FETCH,
    KL_REPLY,
    /* Anyone may send these to the master, which answers each with a REPORT. */
    KL_QUERY,
    KL_CRASHED,
    KL_PREEMPTED, /* A supervisor is about to kill a worker, for no fault of its slots. */
    KL_STANDBY,
    KL_SCALE,
    KL_REPORT,
} kl_message_type;

/* After so many timeouts, a worker that lives but keeps the job waiting may be taken to hang. */
enum { KL_HANG_TIMEOUTS = 3 };

typedef enum { KL_WORKER, KL_PSERVER, KL_MASTER } kl_role;
const char *kl_role_name(kl_role role);

typedef struct {
    uint32_t role;
    uint64_t id;     /* Every process draws a new one. */
    uint64_t launch; /* Its supervisor's number for it, or 0. */
    uint32_t pid;
    const char *host;
    const char *address;      /* Where a server listens. */
    uint64_t host_worker;     /* The id of the worker that a server runs in, or 0. */
    const char *build, *spec; /* Only a worker sends these. */
    uint64_t job_id;
    uint32_t term;      /* The highest term that it has obeyed. */
    uint64_t master_id; /* The master that had that term. */
    bool leaving;
} kl_hello;

typedef struct {
    uint32_t code; /* This is a kl_code. */
    const char *text;
} kl_outcome;

typedef enum { KL_KEEP, KL_RESTORE, KL_EMPTY } kl_install_mode;
/* The kinds of task. Each has a row in master/task_kinds.c. */
typedef enum { KL_INITIALISE, KL_TRAIN, KL_EVALUATE, KL_SNAPSHOT, KL_WORK_KINDS } kl_work;
static inline uint32_t kl_work_slots(const kl_job *job, kl_work work) {
    return work == KL_TRAIN ? job->slots : work == KL_EVALUATE ? job->evaluation_slots : 1;
}

typedef enum { KL_SERVED, KL_STALE, KL_FULL } kl_reply_status;
/* Whether DONE is to carry a digest of the gradient, and whether the gradient is then pushed as well. */
typedef enum { KL_NO_DIGEST, KL_WITH_DIGEST, KL_ONLY_DIGEST } kl_proof;
enum { KL_NOBODY = 0 };

typedef struct {
    uint32_t work;
    int64_t step; /* The position in the data. */
    /* The version of the weights to compute on. In async mode, a later one will also do. */
    int64_t version;
    uint32_t revision; /* If the workers run the update, a version's amendments count as well. */
    kl_attempt attempt;
    /* Attempts with a lower number will never be committed, unless they are in `live`. */
    uint64_t floor;
    kl_span live;      /* A list of attempt numbers (u64), in rising order. */
    bool checkpointed; /* A checkpoint exists, so step 0 will not be needed again. */
    uint32_t proof;
    uint32_t stride; /* See kl_task. */
    bool sampled;    /* DONE must carry each slot's squared norm, for the gradient noise scale. */
} kl_lease;

typedef enum {
    KL_WAITS_FOR_STATE, /* It has no copy of the model that counts. */
    KL_WAITS_FOR_SERVERS,
    KL_WAITS_FOR_VALUE,
    KL_WAITS_FOR_SLOTS,
    KL_WAITS_BETWEEN_STEPS,
} kl_updater_wait;

/* Where a worker that runs the update has come to. worker/updater.h describes the log. */
typedef struct {
    uint32_t wait;
    uint64_t commit_hash,
        taken_bytes; /* The last commit that it took, and how much of the values after it. */
    int64_t step;    /* It is in this step, or has finished it. */
    bool stops;
    bool has_strayed; /* Its script has asked for something else than the others' did. */
    uint64_t blamed;  /* A server that it cannot reach, or KL_NOBODY. */
    kl_span values;   /* All those after the commit, if it has more than the master has told it. */
    kl_span digests;  /* As in kl_commit, if the master has asked for them. */
} kl_position;

/* How long a worker spent on a lease, in microseconds. */
typedef struct {
    uint64_t pull, compute, push;
} kl_times;

#define KL_UNCHANGED UINT32_MAX
typedef struct {
    uint32_t workers, servers;
} kl_size;

typedef struct {
    kl_message_type type;
    kl_generation generation; /* Every message that belongs to a generation has this. */
    kl_outcome outcome;       /* END, ABORT, INSTALLED, SAVED and COPIED have this. */
    kl_usage usage;           /* HEARTBEAT has this. */
    union {
        kl_hello hello; /* HELLO and STANDBY have this. */
        kl_size size;   /* SCALE has this. */
        struct {
            uint64_t master_id;
            uint32_t timeout_ms;
        } welcome;
        /* In HEARTBEAT, this is the member's id. In CRASHED and PREEMPTED, it is its `launch`. */
        uint64_t id;
        struct {
            kl_generation installed; /* This is 0 if the server holds nothing. */
            kl_span map, chain;
            kl_span held; /* It has a bit for each partition. */
        } state;
        struct {
            const char *spec;
            kl_span from, to; /* The current partition map, and the next. */
            /* This is empty until the last round, which must end at the chain's last commit. */
            kl_span chain;
        } copy;
        struct {
            uint32_t mode;
            const char *spec, *checkpoint;
            kl_span map, chain; /* The server must end up at the chain's last commit. */
        } install;
        /* MEASURE has the step's attempts here, COMMIT a commit, and MAP a partition map. NORMS has a squared
         * norm (f64) for each partition of which the server is the primary. */
        kl_span bytes;
        struct {
            const char *name;
            int64_t since; /* Only what changed after this version has to be written. */
        } save;
        struct {
            const char *name;
            uint64_t file_bytes;
            kl_span extents;
        } saved;
        kl_lease lease;
        struct {
            kl_span commit, values;
            bool runs_call; /* This worker is to run the call that follows those values. */
            bool wants_digests, checkpointed;
        } progress;
        kl_position position;
        struct {
            uint64_t attempt;
            bool is_finite;
            /* In async mode with clipping, this is the squared norm of the pushed gradient. */
            double squares;
            kl_span slots;      /* Each slot's loss (f64), squared norm (f64) and metrics. */
            kl_span optimizers; /* This is empty unless the worker tuned them. */
            uint64_t digest;
            uint32_t trained; /* How many slots `times` covers. It is 0 for work other than training. */
            kl_times times;
            /* For each table, how many keys were looked up and how many pushed (u32 each). */
            kl_span keys;
            kl_span digests; /* Those of a snapshot, as in kl_commit. */
        } done;
        struct {
            uint64_t attempt;
            uint64_t blamed; /* A server's id, or KL_NOBODY. */
        } failed;
        struct {
            uint64_t job_id, server_id;
        } attach;
        struct {
            int64_t version;   /* The version that a PULL or LOOKUP reads. A FETCH accepts a later one. */
            uint32_t revision; /* As in kl_lease. */
            int64_t held; /* A PULL gets what changed after this version, and the partitions in `sections`. */
            uint64_t near;  /* A PULL passes this to kl_map_reader. */
            kl_lease lease; /* A PUSH carries the lease that it answers. */
            /* A LOOKUP or PUSH has kl_sections here. For a FETCH, see pserver/transfer.c. */
            kl_span sections;
        } request;
        struct {
            uint32_t verdict;
            kl_span sections; /* Only the reply to a PULL or FETCH has these. */
        } reply;
        const char *report; /* The job's status, as JSON. */
    };
} kl_message;

void kl_message_write(kl_buf *out, const kl_message *message);
/* Returns false unless the head is exactly one message. */
bool kl_message_read(kl_span head, kl_message *message);
/* `body` may be NULL. If there is no memory for the head, an invalid one is sent, so that the peer hangs up.
 */
void kl_send(kl_io *io, kl_conn *conn, const kl_message *message, const kl_pieces *body);

/* A section describes the next part of a body: a dense partition, or `rows` rows of a table's shard. Sections
 * come in rising order of partition.
 *
 * A dense part is its bytes. In a LOOKUP, rows are keys. In a PUSH they are keys, then counts, then
 * gradients, and each part is padded to 8 bytes. With compression, a PUSH's gradients are bfloat16
 * (kl_spec_packs). For a buffer, `rows` is 1 if the part is a difference to add, and 0 if it is the new
 * values. For a piece of the workers' saved state, `rows` is its size in bytes. */
typedef struct {
    uint32_t partition, rows;
} kl_section;

void kl_section_write(kl_buf *out, kl_section section);
/* Returns false at the end of the input, or if the reader fails. */
bool kl_section_read(kl_reader *in, kl_section *section);
static inline uint64_t kl_padding(uint64_t size) { return -size & 7; }

#endif
