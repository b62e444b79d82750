/* diagnosis.h: what a status means: how long is left, and what to do about a job that stands still. */
#ifndef KL_MONITOR_DIAGNOSIS_H
#define KL_MONITOR_DIAGNOSIS_H

#include <jansson.h>
#include <stdint.h>

/* At the present speed; negative if that is unknown, or the job is not running. */
double kl_seconds_left(const json_t *status);
/* What to do if the job keeps waiting for what the status's `waiting_for` says. A static text. */
const char *kl_stall_advice(const json_t *status);

/* For a status whose master does not answer, at that time: marks it as stalled once that has lasted. */
void kl_diagnosis_note_silence(json_t *status, uint64_t wall_us);
/* Adds `seconds_left` and `advice` where they apply. */
void kl_diagnosis_add(json_t *status);

#endif
