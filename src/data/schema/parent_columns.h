/* parent_columns.h: reads new data as an earlier model read its own, so that the model's weights still apply.
 */
#ifndef KL_DATA_SCHEMA_PARENT_COLUMNS_H
#define KL_DATA_SCHEMA_PARENT_COLUMNS_H

#include "data/schema/columns.h"

/* Replaces `columns`, which have kinds but no places or statistics, by the parent's in their order, followed
 * by those that the parent lacks. So the parent's dense numbers and keys stay as they were. A column that the
 * data lacks or ignores becomes `absent`, and the label keeps the parent's classes and scaling. KL_EINVAL if
 * a flag contradicts the parent, if the data has none of its inputs, or if it lacks its label and --label
 * named no other. The caller still frees both, but the parent is of no further use. */
kl_code kl_columns_inherit(kl_columns *columns, kl_columns *parent, bool label_named, kl_error *err);

#endif
