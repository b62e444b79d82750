/* master_fixture.h: a context for testing one of the master's modules alone, with no process or socket. The
 * test plays master.c: it calls the module, moves the clock, and reads what was sent. */
#ifndef KL_TEST_MASTER_FIXTURE_H
#define KL_TEST_MASTER_FIXTURE_H

#include "master/scheduler.h"
#include "sim/storage.h"

enum { FIXTURE_MEMBERS = 32, FIXTURE_MESSAGES = 256, FIXTURE_TIMEOUT_MS = 1000 };

/* A message that was sent. Its spans and texts are no longer valid. */
typedef struct {
    const kl_member *to;
    kl_message message;
} fixture_message;

typedef struct {
    kl_io io; /* It comes first, so that the fixture can be found from it. */
    sim_storage store;
    kl_io_task *task; /* The last one that was started. */
    kl_conn conns[FIXTURE_MEMBERS];
    size_t joined;
    fixture_message sent[FIXTURE_MESSAGES];
    size_t sent_count;

    /* The context points to these, so a test may set them. The last commit starts as that of step 0. */
    kl_context ctx;
    kl_generation generation;
    kl_map map;
    kl_commit commit;
    kl_buf commit_bytes, call_values;
    kl_manifest checkpoint;
    kl_poison poison;
    kl_stragglers stragglers;
    kl_scheduler scheduler;
} master_fixture;

/* The job has one small tensor. Its records, batch size and epochs get values if they are 0. */
master_fixture *fixture_open(kl_job job);
void fixture_close(master_fixture *f);

/* Ids count from 1, and a member's launch and pid equal its id. */
kl_member *fixture_join(master_fixture *f, kl_role role);
/* Loses the worker as if its process had died, and frees it. */
void fixture_kill(master_fixture *f, kl_member *worker);
/* Begins the training step after the last commit, and leases what can be leased. */
void fixture_begin_step(master_fixture *f);
/* The worker reports that lease as done. Returns whether its attempt was accepted. */
bool fixture_finish(master_fixture *f, const fixture_message *lease);
/* Runs the task that was started last, which must be busy. */
void fixture_run_task(master_fixture *f);

#endif
