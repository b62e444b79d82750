/* master_link.h: a member's connection to whichever master leads. Part of the worker's and the server's
 * machine. */
#ifndef KL_PROTO_MASTER_LINK_H
#define KL_PROTO_MASTER_LINK_H

#include "job/partition_map.h"
#include "proto/message.h"

enum {
    KL_HEARTBEAT_US = 200000,
    KL_DEFAULT_TIMEOUT_MS = 3000, /* of silence, after which a peer is lost */
};

/* What the store says of the master. */
typedef struct {
    uint64_t id, job_id;
    uint32_t term;
    char address[KL_ADDRESS_BYTES];
} kl_leader;

typedef struct {
    kl_io *io;
    kl_hello hello; /* the machine fills in who it is, with texts that outlive the link */
    kl_leader leader;
    kl_conn *conn;
    bool welcomed;
    uint64_t timeout_us, heard_us, retry_us;
    uint64_t welcomed_us,
        parting_us;   /* when it last had a master, and how long it may have none if leaving */
    bool ended;       /* the member is to leave, */
    kl_error outcome; /* because the job is done (KL_OK) or for this */
} kl_link;

/* What an event meant for the machine. */
typedef enum {
    KL_LINK_NOTHING,
    KL_LINK_ORDER, /* the message is for the machine, from a master that it must obey */
    KL_LINK_LOST,  /* what that master ordered is void */
} kl_link_event;

void kl_link_init(kl_link *link, kl_io *io, const kl_hello *hello);
kl_link_event kl_link_follow(kl_link *link, const kl_leader *leader);
kl_link_event kl_link_receive(kl_link *link, const kl_frame *frame, kl_message *message);
kl_link_event kl_link_tick(kl_link *link);
void kl_link_closed(kl_link *link); /* link->conn has closed: the master is lost */
void kl_link_drop(kl_link *link);   /* the same, from our side: it will join anew */
/* Drops the message if there is no master. */
void kl_link_send(kl_link *link, const kl_message *message);
/* Asks the master to be released, which ends it with KL_EDRAINED. So does having no master for `patience_us`.
 */
void kl_link_leave(kl_link *link, uint64_t patience_us);
/* The first cause stands. NULL: the job is done. */
void kl_link_end(kl_link *link, const kl_error *cause);
/* Asks the master to fail the job, and ends. */
void kl_link_abort(kl_link *link, const kl_error *cause);

/* Connects to a server of this job, and sends the ATTACH that must come first. Returns NULL if out of memory.
 */
kl_conn *kl_link_attach(const kl_link *link, const kl_holder *server);

#endif
