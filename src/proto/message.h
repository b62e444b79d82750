/* message.h: what the roles say to each other. docs/architecture.md tells when.
 *
 * Texts and spans of a message that was read are borrowed from its frame. */
#ifndef KL_PROTO_MESSAGE_H
#define KL_PROTO_MESSAGE_H

#include "base/system.h"
#include "job/commit.h"
#include "net/io.h"

typedef enum {
    /* A member and the master. */
    KL_HELLO,
    KL_WELCOME,
    KL_HEARTBEAT,
    KL_END,   /* to a member: leave, for `outcome` */
    KL_ABORT, /* to the master: fail the job, for `outcome` */
    KL_LEAVE, /* to the master: take my work off me, then send END */
    /* The master and a server. */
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
    /* The master and a worker. */
    KL_MAP,
    KL_HOST, /* run a server */
    KL_LEASE,
    KL_DONE,
    KL_FAILED,
    /* A worker and a server. FETCH is from another server. */
    KL_ATTACH,
    KL_PULL,
    KL_LOOKUP,
    KL_PUSH,
    KL_FETCH,
    KL_REPLY,
    /* Anyone and the master, which answers each with a report. */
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
    uint64_t id;     /* new in every process */
    uint64_t launch; /* what its supervisor calls it, or 0 */
    uint32_t pid;
    const char *host;
    const char *address;      /* a server's */
    uint64_t host_worker;     /* a server's: the id of the worker that it runs in, or 0 */
    const char *build, *spec; /* a worker's */
    uint64_t job_id;
    uint32_t term;      /* the highest that it has obeyed, */
    uint64_t master_id; /* and whose that was */
    bool leaving;
} kl_hello;

typedef struct {
    uint32_t code; /* a kl_code */
    const char *text;
} kl_outcome;

typedef enum { KL_KEEP, KL_RESTORE, KL_EMPTY } kl_install_mode;
typedef enum { KL_INITIALISE, KL_TRAIN, KL_EVALUATE } kl_work;
typedef enum { KL_SERVED, KL_STALE, KL_FULL } kl_reply_status;
/* Whether DONE is to carry a digest of the gradient, and whether the gradient is then pushed as well. */
typedef enum { KL_NO_DIGEST, KL_WITH_DIGEST, KL_ONLY_DIGEST } kl_proof;
enum { KL_NOBODY = 0 };

typedef struct {
    uint32_t work;
    int64_t step;    /* in the data */
    int64_t version; /* to compute on: exactly this one, or in async mode at least this one */
    kl_attempt attempt;
    uint64_t floor;    /* attempts numbered below this are dead, */
    kl_span live;      /* but for these (u64 each, rising) */
    bool checkpointed; /* step 0 will not be needed again */
    uint32_t proof;
    uint32_t stride; /* as in kl_task */
    bool sampled;    /* for the noise scale: DONE is to carry each slot's sum of squares */
} kl_lease;

/* What a lease took a worker, in microseconds. */
typedef struct {
    uint64_t pull, compute, push;
} kl_times;

#define KL_UNCHANGED UINT32_MAX
typedef struct {
    uint32_t workers, servers;
} kl_size;

typedef struct {
    kl_message_type type;
    kl_generation generation; /* in every message that belongs to one */
    kl_outcome outcome;       /* END, ABORT, INSTALLED, SAVED, COPIED */
    kl_usage usage;           /* PULSE */
    union {
        kl_hello hello; /* also STANDBY */
        kl_size size;   /* SCALE */
        struct {
            uint64_t master_id;
            uint32_t timeout_ms;
        } welcome;
        uint64_t id; /* PULSE: the member's. CRASHED, PREEMPTED: its launch */
        struct {
            kl_generation installed; /* 0: it holds nothing */
            kl_span map, chain;
            kl_span held; /* a bit for each partition */
        } state;
        struct {
            const char *spec;
            kl_span from, to; /* maps */
            kl_span chain;    /* for the last round, which is to end at its last commit; else empty */
        } copy;
        struct {
            uint32_t mode;
            const char *spec, *checkpoint;
            kl_span map, chain; /* it is to end at the last commit of the chain */
        } install;
        kl_span bytes; /* MEASURE: the step's attempts. NORMS: an f64 for each partition that it is the
                          primary of. COMMIT. MAP */
        struct {
            const char *name;
            int64_t since; /* only what changed after this version need be written */
        } save;
        struct {
            const char *name;
            uint64_t file_bytes;
            kl_span extents;
        } saved;
        kl_lease lease;
        struct {
            uint64_t attempt;
            bool is_finite;
            double squares;     /* in async mode with clipping: of the gradient that was pushed */
            kl_span slots;      /* for each, its loss and sum of squares (f64) and its metrics */
            kl_span optimizers; /* if the worker tuned them */
            uint64_t digest;
            uint32_t trained; /* slots, in these times; 0 for other work */
            kl_times times;
            kl_span keys; /* for each table, how many it looked up and how many it pushed (u32 each) */
        } done;
        struct {
            uint64_t attempt;
            uint64_t blamed; /* a server's id, or KL_NOBODY */
        } failed;
        struct {
            uint64_t job_id, server_id;
        } attach;
        struct {
            int64_t version;  /* PULL, LOOKUP. FETCH: at least this one */
            int64_t held;     /* PULL: only what changed after this version is sent */
            uint64_t near;    /* PULL: as in kl_map_reader */
            kl_lease lease;   /* PUSH */
            kl_span sections; /* LOOKUP, PUSH. FETCH: as in pserver/transfer_send.c */
        } request;
        struct {
            uint32_t verdict;
            kl_span sections; /* to a PULL or FETCH */
        } reply;
        const char *report; /* the status, as JSON */
    };
} kl_message;

void kl_message_write(kl_buf *out, const kl_message *message);
bool kl_message_read(kl_span head, kl_message *message); /* false unless it is exactly one message */
/* `body` may be NULL. With no memory for the head, the peer gets one that makes it hang up. */
void kl_send(kl_io *io, kl_conn *conn, const kl_message *message, const kl_pieces *body);

/* A section says what the next part of a body is: a dense partition, or `rows` rows of a shard. Partitions
 * rise. A dense part is its bytes. Rows are keys in a LOOKUP, and keys, counts and gradients in a PUSH. Each
 * part of a PUSH is padded to 8 bytes. With compression its gradients are bfloat16 (kl_spec_packs). For a
 * buffer, `rows` is 1 if the part is a difference to add, and 0 if it is the new values. */
typedef struct {
    uint32_t partition, rows;
} kl_section;

void kl_section_write(kl_buf *out, kl_section section);
/* False at the end, and if the reader fails. */
bool kl_section_read(kl_reader *in, kl_section *section);
static inline uint64_t kl_padding(uint64_t size) { return -size & 7; }

#endif
