/* saved_state.h: how the bytes that workers that run the update save beside its tensors are stored.
 *
 * Their size is not known when the job is declared, and may change. So the spec has one tensor for them whose
 * partitions hold pieces of any size. The pieces are equally long, and together they are the number of the
 * caller's bytes (u64), those bytes, and zeros. */
#ifndef KL_JOB_SAVED_STATE_H
#define KL_JOB_SAVED_STATE_H

#include "base/blob.h"
#include "base/codec.h"
#include "job/spec.h"

enum { KL_MAX_STATE_PIECE = 128 << 20 };

/* Adds that tensor, as the spec's last. */
kl_code kl_state_declare(kl_spec *spec, kl_error *err);
/* The most bytes that a caller may save. This and the next need a sealed spec. */
uint64_t kl_state_limit(const kl_spec *spec);
/* Makes *out, which the caller owns, and returns where the caller's bytes go. Both are NULL if out of memory.
 */
void *kl_state_new(const kl_spec *spec, size_t size_bytes, kl_blob **out);
/* Lends the caller's bytes. Returns false unless the blob is a state. */
bool kl_state_bytes(const kl_blob *state, kl_span *bytes);

#endif
