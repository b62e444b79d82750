/* file_list.h: expands the user's paths, folders and patterns into a list of files. */
#ifndef KL_DATA_FORMATS_FILE_LIST_H
#define KL_DATA_FORMATS_FILE_LIST_H

#include <stdint.h>

#include "base/error.h"
#include "base/util.h"
#include "data/formats/file_rules.h"

/* Adds the file `path`, or the files under that folder or matching that pattern, sorted by bytes. In a folder
 * it skips hidden files, markers such as _SUCCESS, and READMEs. It also skips the folder `avoid` (which may
 * be NULL) and its parent, so that a job's own files are not taken for its data. The path may be in a bucket.
 */
kl_code kl_files_expand(const char *path, const char *avoid, kl_strings *files, kl_error *err);

/* Takes out of `files` those that the `paths` also lead to, by whatever name, unless none would be left.
 * *removed gets their names. A path that leads nowhere is passed over. */
kl_code kl_files_exclude(kl_strings *files, const char *const *paths, size_t path_count, kl_strings *removed,
                         kl_error *err);

/* Refuses a pipe, which cannot be read twice, and a missing file. It asks nothing of a bucket. */
kl_code kl_files_check_regular(const kl_strings *files, kl_error *err);
/* Refuses the same, and gives the facts of each file. The caller frees *facts, also after a failure. */
kl_code kl_files_examine(const kl_strings *files, kl_file_facts **facts, kl_error *err);
/* Mixes each file's version into *stamp, and raises *changed_us to the wall time of the latest change. */
kl_code kl_files_stamp(const kl_strings *files, uint64_t *stamp, uint64_t *changed_us, kl_error *err);

#endif
