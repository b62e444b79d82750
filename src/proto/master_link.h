/* master_link.h: the connection from a member (a worker or a server) to whichever master leads. It is part of
 * the member's state machine. It reconnects by itself, and refuses a master whose term is lower than one that
 * it has obeyed. */
#ifndef KL_PROTO_MASTER_LINK_H
#define KL_PROTO_MASTER_LINK_H

#include "job/partition_map.h"
#include "proto/message.h"

enum {
    KL_HEARTBEAT_US = 200000,
    KL_DEFAULT_TIMEOUT_MS = 3000, /* A peer that is silent for this long is lost. */
};

/* What the store says of the master. */
typedef struct {
    uint64_t id, job_id;
    uint32_t term;
    char address[KL_ADDRESS_BYTES];
} kl_leader;

typedef struct {
    kl_io *io;
    kl_hello hello; /* The machine fills in its identity, with texts that outlive the link. */
    kl_leader leader;
    kl_conn *conn;
    bool welcomed;
    uint64_t timeout_us, heard_us, retry_us;
    /* When it last had a master, and how long a member that is leaving waits for one. */
    uint64_t welcomed_us, parting_us;
    bool ended;       /* The member must stop. */
    kl_error outcome; /* Why it ended. KL_OK means that the job is done. */
} kl_link;

/* What an event meant for the machine. */
typedef enum {
    KL_LINK_NOTHING,
    KL_LINK_ORDER, /* The message is an order from a master that the machine must obey. */
    KL_LINK_LOST,  /* The master is gone, and all that it ordered is void. */
} kl_link_event;

void kl_link_init(kl_link *link, kl_io *io, const kl_hello *hello);
kl_link_event kl_link_follow(kl_link *link, const kl_leader *leader);
kl_link_event kl_link_receive(kl_link *link, const kl_frame *frame, kl_message *message);
kl_link_event kl_link_tick(kl_link *link);
void kl_link_closed(kl_link *link); /* Call it when link->conn has closed. */
void kl_link_drop(kl_link *link);   /* Hangs up and joins again, which the master takes as a loss. */
/* The message is discarded if no master has welcomed the member. */
void kl_link_send(kl_link *link, const kl_message *message);
/* Asks the master to release this member. The link ends with KL_EDRAINED when it does, or once there has been
 * no master for `patience_us`. */
void kl_link_leave(kl_link *link, uint64_t patience_us);
/* Ends the link, unless it has ended already. A NULL cause means that the job is done. */
void kl_link_end(kl_link *link, const kl_error *cause);
/* Asks the master to fail the job, and ends the link. */
void kl_link_abort(kl_link *link, const kl_error *cause);

/* Connects to a server of this job, and sends the ATTACH that must come first. Returns NULL if out of memory.
 */
kl_conn *kl_link_attach(const kl_link *link, const kl_holder *server);

#endif
