/* positive_class.h: the class whose probability a classifier predicts. */
#ifndef KL_DATA_SCHEMA_POSITIVE_CLASS_H
#define KL_DATA_SCHEMA_POSITIVE_CLASS_H

#include "data/schema/columns.h"

/* Finds the class that --positive names, in any spelling that a test file could use. KL_EINVAL if it is none.
 */
kl_code kl_class_find(const kl_columns *columns, const char *name, size_t *index, kl_error *err);
/* Leaves the label with two classes, of which the second is the named one. Of more, all others become one. */
kl_code kl_columns_choose_positive(kl_columns *columns, const char *name, kl_error *err);

#endif
