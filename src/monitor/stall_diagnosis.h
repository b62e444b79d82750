/* stall_diagnosis.h: what a status means: how long is left, and what to do about a job that stands still. */
#ifndef KL_MONITOR_STALL_DIAGNOSIS_H
#define KL_MONITOR_STALL_DIAGNOSIS_H

#include <jansson.h>
#include <stdint.h>

/* What a job that stands still is waiting for. */
typedef enum {
    KL_WAIT_MASTER,
    KL_WAIT_DECLARATION, /* No worker has declared the job yet. */
    KL_WAIT_MORE_WORKERS,
    KL_WAIT_FREE_WORKER,
    KL_WAIT_MORE_SERVERS,
    KL_WAIT_DISK,
    KL_WAIT_MODEL_FILE,
    KL_WAIT_SERVER_DISK,   /* A server is writing its checkpoint or loading its partitions. */
    KL_WAIT_SERVER_ANSWER, /* A server owes any other reply. */
    KL_WAIT_NEW_WORKER,    /* A worker has the awaited slots, and has not yet finished any. */
    KL_WAIT_BUSY_WORKER,   /* A worker has the awaited work. */
    KL_WAIT_IDLE_WORKER,   /* The same, but the worker is known to use less than KL_IDLE_CORES. */
    KL_WAIT_NOTHING,
} kl_wait_reason;

#define KL_IDLE_CORES 0.02

/* Returns a static text that says what to do if the wait goes on. */
const char *kl_wait_advice(kl_wait_reason reason);

/* Returns the time to the end at the present speed, or -1 if that is unknown or the job is not running. */
double kl_seconds_left(const json_t *status);
/* For the last report of a master that does not answer: marks it as stalled if the report is old enough. */
void kl_diagnosis_note_silence(json_t *status, uint64_t wall_us);
/* Adds `seconds_left` where it applies, and removes what holds only while a job runs. */
void kl_diagnosis_add(json_t *status);

#endif
