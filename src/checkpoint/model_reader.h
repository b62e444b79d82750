/* model_reader.h: what Kilter itself needs of the model reader, beside kilter/model.h. */
#ifndef KL_CHECKPOINT_MODEL_READER_H
#define KL_CHECKPOINT_MODEL_READER_H

#include "kilter/model.h"

/* As kl_model_open, but without reading the whole file to verify it. This is for a model that the master has
 * just written: each of its workers would otherwise read all of a table of which it needs little. */
kl_code kl_model_open_unverified(const char *path, kl_model **out, kl_error *err);

/* Lets go of the pages that have been read. They come back from the file when they are next needed. */
void kl_model_release_pages(const kl_model *model);
/* Replaces the file's mapping by a copy at the same address, so that the file may then be written into. Other
 * threads may go on reading meanwhile. */
kl_code kl_model_detach(kl_model *model, kl_error *err);

#endif
