#include "job/saved_state.h"

#include <string.h>

#include "base/shm.h"
#include "job/dtype.h"

enum { HEAD_BYTES = 8, LEAST_ELEMENTS = 64 };

/* The declared size only decides the number of pieces, and what the servers are expected to need. It is that
 * of Adam's two moments. */
kl_code kl_state_declare(kl_spec *spec, kl_error *err) {
    kl_tensor state = {".state", KL_SAVED_STATE, KL_F32, 1, {LEAST_ELEMENTS}, 0, NULL};
    for (size_t t = 0; t < spec->tensors.count; t++)
        if (spec->tensors.at[t].declared.role == KL_PARAMETER)
            state.shape[0] += 2 * spec->tensors.at[t].size_bytes / sizeof(float);
    return kl_spec_add_tensor(spec, &state, err);
}

uint64_t kl_state_limit(const kl_spec *spec) {
    return (uint64_t)kl_spec_state(spec)->partition_count * KL_MAX_STATE_PIECE - HEAD_BYTES;
}

/* In shared memory, a push to a server on this host needs no further copy. */
void *kl_state_new(const kl_spec *spec, size_t size_bytes, kl_blob **out) {
    size_t unit = 8 * (size_t)kl_spec_state(spec)->partition_count, used = HEAD_BYTES + size_bytes;
    kl_blob *state = *out = kl_shm_blob((used + unit - 1) / unit * unit);
    if (!state) return NULL;
    memcpy(state->data, &(uint64_t){size_bytes}, HEAD_BYTES);
    memset(state->data + used, 0, state->size - used);
    return state->data + HEAD_BYTES;
}

bool kl_state_bytes(const kl_blob *state, kl_span *bytes) {
    kl_reader in = {.at = state->data, .left = state->size};
    bytes->size = kl_read_u64(&in);
    bytes->data = kl_read_bytes(&in, bytes->size);
    return !in.failed;
}
