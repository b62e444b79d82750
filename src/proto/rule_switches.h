/* rule_switches.h: rules of the protocol that the simulator can switch off, to show that each is needed. */
#ifndef KL_PROTO_RULE_SWITCHES_H
#define KL_PROTO_RULE_SWITCHES_H

#include "net/io.h"

typedef enum {
    KL_RULE_SCHEMA = 1 << 0, /* A worker that declares another job is refused. */
    KL_RULE_WAIT = 1 << 1,   /* A pull waits until its version is applied. */
    KL_RULE_TERM = 1 << 2,   /* No two masters use one term, and members refuse a lower one. */
    /* In async mode, no lease is given that could make a gradient too stale. */
    KL_RULE_STALENESS = 1 << 3,
    KL_RULE_ROLL_FORWARD = 1 << 4, /* A server that missed the last commit is given it. */
    KL_RULE_SILENCE = 1 << 5,      /* A silent member counts as lost. */
    KL_RULE_LIVE_LIST = 1 << 6,    /* Servers drop the attempts that a lease no longer lists. */
    KL_RULE_DURABLE_END = 1 << 7,  /* Members are released only once the model is durable. */
    KL_RULE_PREEMPTION = 1 << 8,   /* A lost worker counts as a crash only if its supervisor says so. */
    /* Work with no usual time, such as step 0 or an evaluation, can be late too. */
    KL_RULE_PASS_BY = 1 << 9,
    KL_RULE_KILLER_SLOT = 1 << 10,  /* A slot whose workers are all killed fails the job. */
    KL_RULE_IDLE_CONTROL = 1 << 11, /* Kills count against a slot only while idle workers are spared. */
    KL_RULE_SAVE_BEST = 1 << 12,    /* A new best is committed only once its weights have a checkpoint. */
    KL_RULE_PIN_BEST = 1 << 13,     /* The checkpoint of the best step is not deleted. */
    KL_RULE_VERDICT =
        1 << 14, /* An evaluation is due until a commit has its verdict, even if it has a record. */
    KL_RULE_PARENT = 1 << 15,     /* Until a job has a checkpoint, every rollback reads its parent again. */
                                  /* The next eight are for jobs whose workers run the update. */
    KL_RULE_SNAPSHOT = 1 << 16,   /* Only a snapshot is checkpointed. */
    KL_RULE_REVISION = 1 << 17,   /* A request waits for the amendments to its version as well. */
    KL_RULE_LINEAGE = 1 << 18,    /* A worker takes a commit only if it continues the worker's own history. */
    KL_RULE_LOST_STATE = 1 << 19, /* The job rolls back if no worker has the state. */
    KL_RULE_LAST_COPY = 1 << 20,  /* The last worker with the state takes a snapshot before it leaves. */
    KL_RULE_DIGESTS = 1 << 21,    /* Workers' weights are compared before each snapshot. */
    KL_RULE_GO_ON = 1 << 22,      /* The step after a snapshot is leased while workers load that. */
    KL_RULE_HOLD_COMMIT = 1 << 23, /* That step is not committed until they have loaded it. */
} kl_rule;

static inline bool kl_obeys(const kl_io *io, kl_rule rule) { return !(io->broken_rules & rule); }

#endif
