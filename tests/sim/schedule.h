/* schedule.h: one job under one schedule of faults, which a seed decides or a test scripts. */
#ifndef KL_SIM_SCHEDULE_H
#define KL_SIM_SCHEDULE_H

#include <stdbool.h>
#include <stdint.h>
#include <stdio.h>

#include "sim/cluster.h"

enum { SIM_FAULT_KINDS = 22, SIM_RULES = 24 };

/* The rules are named in the order of their bits in proto/rule_switches.h. */
#define SIM_RULE_NAMES                                                                                       \
    "schema|wait|term|staleness|roll-forward|silence|live-list|durable-end|preemption|pass-by|killer-slot|"  \
    "idle-control|save-best|pin-best|verdict|parent|snapshot|revision|lineage|lost-state|last-copy|digests|" \
    "go-on|hold-commit"

const char *sim_fault_name(int kind);

typedef struct {
    sim_failure failure;
    char problem[1200]; /* It describes the failure, and is empty if there was none. */
    uint64_t struck[SIM_FAULT_KINDS];
    uint64_t lost_replies; /* These are changes to storage that took effect with no answer. */
    uint64_t convictions;  /* The workers that were found faulty. */
    bool poison_named;     /* The job rightly failed on a poison slot. */
    bool continued;        /* The job had a parent, and was compared with one job as long as both. */
    bool grew;             /* The batch size grew. */
    bool stopped_early, workers_updated;
    uint64_t events; /* Equal seeds give equal counts of events. */
} sim_verdict;

/* `trace` may be NULL. */
sim_verdict sim_run(uint64_t seed, uint32_t broken_rules, FILE *trace);
/* Draws only faults that must cost no step: kills while every partition has two copies, drains and resizes.
 */
sim_verdict sim_run_without_replay(uint64_t seed, uint32_t broken_rules, FILE *trace);
/* Runs a job to its end with no more faults, after a test has caused its own, and judges it as sim_run does.
 * The caller still frees the cluster. */
sim_verdict sim_run_rest(sim_cluster *cluster);

#endif
