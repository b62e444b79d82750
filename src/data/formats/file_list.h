/* file_list.h: from what the user typed to a list of files. */
#ifndef KL_DATA_FORMATS_FILE_LIST_H
#define KL_DATA_FORMATS_FILE_LIST_H

#include <stdint.h>

#include "base/error.h"
#include "base/util.h"

/* Adds the file `path`, or the files under that folder or matching that pattern, sorted by bytes. In a folder
 * it passes over hidden files, markers such as _SUCCESS, READMEs, and the folder `avoid` (may be NULL) with
 * its parent: a job's own files are not its data. */
kl_code kl_files_expand(const char *path, const char *avoid, kl_strings *files, kl_error *err);

/* Mixes into *stamp what changes when a file does: not its path. Raises *changed_us to the wall time of the
 * latest change. Refuses a pipe, which cannot be read twice. */
kl_code kl_files_stamp(const kl_strings *files, uint64_t *stamp, uint64_t *changed_us, kl_error *err);

#endif
