/* final_state.h: reads the state that the workers of a finished job saved beside its model. */
#ifndef KL_CHECKPOINT_FINAL_STATE_H
#define KL_CHECKPOINT_FINAL_STATE_H

#include "base/blob.h"
#include "checkpoint/manifest.h"

/* It comes from the checkpoint that the model file was made from, and is laid out as job/saved_state.h says.
 * The caller owns *out, which is NULL on failure. KL_ENOTFOUND if that checkpoint has been deleted. */
kl_code kl_final_state_read(kl_storage *storage, const kl_spec *spec, kl_blob **out, kl_error *err);

#endif
