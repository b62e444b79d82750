/* unused_columns.h: which columns a format may leave unread, so that one that it cannot read does no harm. */
#ifndef KL_DATA_FORMATS_UNUSED_COLUMNS_H
#define KL_DATA_FORMATS_UNUSED_COLUMNS_H

#include "data/formats/format.h"

/* A message that takes the column's name, what it is, and its name again. */
#define KL_UNREADABLE_COLUMN "column '%s' is %s, which Kilter does not read; pass --ignore '%s'"

/* Says whether the known columns ignore this one, or the list `ignore`, which may be NULL, names it. */
bool kl_is_ignored_column(const kl_known_columns *known, const char *ignore, kl_text name);
/* It is also true of a column that the model, if there is one, does not have. */
bool kl_is_unused_column(const kl_known_columns *known, const char *ignore, kl_text name);

#endif
