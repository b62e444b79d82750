/* model_reader.h: what Kilter itself needs of the model reader, beside kilter/model.h. */
#ifndef KL_CHECKPOINT_MODEL_READER_H
#define KL_CHECKPOINT_MODEL_READER_H

#include "kilter/model.h"

/* As kl_model_open, but without reading the whole file to verify it. This is for a model that the master has
 * just written: each of its workers would otherwise read all of a table of which it needs little. */
kl_code kl_model_open_unverified(const char *path, kl_model **out, kl_error *err);

#endif
