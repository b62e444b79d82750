/* status_poller.h: keeps a supervisor's copy of the job's status, by asking the master again and again.
 *
 * The poller finds the master in the control record and keeps one connection to it. No call waits for the
 * master, so a frozen one cannot hold up the supervisor. One thread at a time. */
#ifndef KL_SUPERVISOR_STATUS_POLLER_H
#define KL_SUPERVISOR_STATUS_POLLER_H

#include <jansson.h>

#include "net/loop.h"

typedef struct {
    kl_machine machine;
    kl_storage *storage;
    uint64_t job_id;
    kl_loop *loop;
    kl_conn *conn;      /* It is NULL while there is no master to ask. */
    uint64_t master_id; /* The master that `conn` was opened to. */
    uint64_t asked_ms;  /* When the unanswered question was sent, or 0 if there is none. */
    uint64_t heard_ms;  /* When the last answer came. */
    json_t *status;     /* The last answer. It outlasts its master, but is NULL once the run has ended. */
} kl_status_poller;

/* The poller must not move, and `storage` must outlive it. The caller closes it, also after a failure. */
kl_code kl_status_poller_open(kl_status_poller *poller, kl_storage *storage, uint64_t job_id, kl_error *err);
void kl_status_poller_close(kl_status_poller *poller);

/* Sends a question, unless the present master still owes an answer. */
void kl_status_poller_ask(kl_status_poller *poller);
/* Does the I/O that is ready, and returns whether a new status has come. */
bool kl_status_poller_collect(kl_status_poller *poller);
/* Returns when to collect next, or UINT64_MAX if no answer is expected. */
uint64_t kl_status_poller_due_ms(const kl_status_poller *poller, uint64_t now_ms);
/* Returns whether a master is being asked that has not answered yet, so that `status` is not from it. */
bool kl_status_poller_has_new_master(const kl_status_poller *poller);

#endif
