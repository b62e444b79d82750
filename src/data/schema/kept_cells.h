/* kept_cells.h: carries the cells of chosen columns beside a record, as they were written. The model need not
 * know those columns. */
#ifndef KL_DATA_SCHEMA_KEPT_CELLS_H
#define KL_DATA_SCHEMA_KEPT_CELLS_H

#include "data/formats/format.h"
#include "data/schema/columns.h"

/* Zeroed, it keeps nothing. Once it is made, threads may share it. */
typedef struct {
    const char *const *list;
    size_t count;
    kl_names names;
} kl_kept_columns;

/* Borrows the list. KL_EINVAL if a name repeats. The caller frees out->names, also after a failure. */
kl_code kl_kept_columns_make(const char *const *list, size_t count, kl_kept_columns *out, kl_error *err);
/* Sets source->kept for a source that is bound to `columns`. KL_EDATA if it lacks a kept column. */
kl_code kl_kept_columns_bind(const kl_kept_columns *kept, const kl_columns *columns, kl_source *source,
                             kl_error *err);

/* Each thread has its own. Zeroed is ready. */
typedef struct {
    KL_LIST(uint32_t) firsts; /* For each kept column, one more than the index of its first cell, or 0. */
    kl_buf text;
} kl_cell_keeper;

/* Sets keeper->text to the row's kept cells. A list's items are joined by '|', and pairs by blanks. */
void kl_keep_cells(const kl_kept_columns *kept, const kl_source *source, const kl_row *row,
                   kl_cell_keeper *keeper);
void kl_cell_keeper_free(kl_cell_keeper *keeper);
/* Takes the next cell off such a text. */
kl_text kl_next_kept_cell(kl_text *cells);

#endif
