/* added_columns.h: the columns that a file gets from outside itself: those of the `key=value` folders in its
 * path, and empty ones for the columns that only other files have. */
#ifndef KL_DATA_FORMATS_ADDED_COLUMNS_H
#define KL_DATA_FORMATS_ADDED_COLUMNS_H

#include "data/formats/format.h"

/* The folders that all the files' paths start with. */
typedef struct {
    size_t bytes;       /* This counts the final slash. */
    uint64_t inherited; /* Bit n is set if a parent model has the column of the nth `key=value` among them. */
} kl_shared_folders;

/* `parent_columns` is as in kl_data_options, and may be NULL. */
kl_shared_folders kl_shared_folders_of(const kl_strings *files, const char *parent_columns);
/* Mixes into `seed` whatever of the paths can become a column. */
uint64_t kl_folder_columns_hash(const kl_strings *files, uint64_t seed);

/* Adds the columns of an open source's folders, unless the file has them itself. A folder that all the files
 * share says nothing about a record, and may be a name such as runs/lr=0.1, so it counts only if a model
 * already has its column. Returns false if out of memory. */
bool kl_add_folder_columns(kl_source *source, kl_shared_folders shared);
/* Adds those of `all_names` that a source with a header lacks. */
kl_code kl_add_missing_columns(kl_source *source, const kl_strings *all_names, kl_error *err);

/* Adds the cells to a good row. A record that names its own columns gets them first, so that its last column
 * is still its own. */
void kl_added_columns_fill(const kl_source *source, kl_row *row);
void kl_added_columns_free(kl_source *source);

#endif
