/* unseen.h: notices a column of a test or prediction file whose values the training data mostly lacks. A
 * model knows nothing of those, and the usual cause is another spelling, another unit or another column. */
#ifndef KL_DATA_SCHEMA_UNSEEN_H
#define KL_DATA_SCHEMA_UNSEEN_H

#include "data/schema/record_encoding.h"

typedef struct {
    const kl_column *column;
    const kl_moments *moments; /* It is NULL for categories. */
    size_t offset;             /* Where a record holds the column's value. */
    uint32_t judged, unseen, missing;
} kl_unseen_count;

/* Zeroed, it watches nothing. free(unseen.at) releases it. */
typedef KL_LIST(kl_unseen_count) kl_unseen;

bool kl_unseen_open(kl_unseen *unseen, const kl_encoding *encoding); /* false if out of memory */
void kl_unseen_add(kl_unseen *unseen, kl_text record);
/* Appends a line for each such column. */
void kl_unseen_describe(const kl_unseen *unseen, kl_buf *out);

#endif
