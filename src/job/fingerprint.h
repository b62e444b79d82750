/* fingerprint.h: short summaries of arrays, by which a job tells whether a worker has the same data.
 *
 * An exact fingerprint is a hash. One with a tolerance is a few random projections of the values, which move
 * little when the values move little, so that another CPU's rounding does not count as a difference. Job
 * folders keep fingerprints, so the way in which they are computed must never change. */
#ifndef KL_JOB_FINGERPRINT_H
#define KL_JOB_FINGERPRINT_H

#include <jansson.h>
#include <stdbool.h>
#include <stddef.h>

/* The caller owns the result, which is NULL if out of memory. `tolerance` is as in kl_client_add_fingerprint.
 */
json_t *kl_fingerprint_new(const double *values, size_t count, double tolerance);

/* Compares two fingerprints within the tolerance of `kept`. Either may be any JSON, and a malformed one
 * matches only itself. */
bool kl_fingerprint_matches(const json_t *kept, const json_t *shown);

#endif
