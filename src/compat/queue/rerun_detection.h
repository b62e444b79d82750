/* rerun_detection.h: tells a trainer that joins a run late from one that runs a finished job again. Both find
 * that the passes have been made, but only the first may take that for success. It does no I/O and reads no
 * clock. Times count from 1970, because they outlive a master. */
#ifndef KL_COMPAT_QUEUE_RERUN_DETECTION_H
#define KL_COMPAT_QUEUE_RERUN_DETECTION_H

#include <jansson.h>

#include "compat/protocol/queue_messages.h"

/* A zeroed one knows of no run. The owner frees replacements.at. */
typedef struct {
    uint64_t id;            /* This is the hash of the run's KILTER_RUN_ID, or 0. */
    uint64_t pass_began_ms; /* This is 0 if it is not known. */
    uint32_t vacancies;     /* This counts the lost trainers that have not been replaced. */
    uint64_t vacant_since_ms;
    KL_LIST(uint64_t) replacements; /* These processes filled a vacancy. They are not stored. */
} kl_queue_run;

void kl_queue_run_note_loss(kl_queue_run *run, uint64_t now_ms);
/* Counts the process as a lost trainer's replacement if it started after the loss, and returns whether it
 * did. */
bool kl_queue_run_fill_vacancy(kl_queue_run *run, const kl_queue_process *process, uint64_t now_ms);
/* KILTER_RUN_ID decides, if both have one. Otherwise a process belongs to the run if the run's trainers are
 * still there, if it was running when the last pass ended, or if it filled a vacancy. */
bool kl_queue_run_includes(const kl_queue_run *run, const kl_queue_process *process, bool has_trainers,
                           uint64_t now_ms);

json_t *kl_queue_run_to_json(const kl_queue_run *run);   /* Returns NULL if out of memory. */
kl_queue_run kl_queue_run_from_json(const json_t *json); /* accepts NULL */

#endif
