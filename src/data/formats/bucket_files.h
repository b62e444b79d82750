/* bucket_files.h: finds data files in a bucket, by the rules that file_list.h has for folders. A file's path
 * is its URL. */
#ifndef KL_DATA_FORMATS_BUCKET_FILES_H
#define KL_DATA_FORMATS_BUCKET_FILES_H

#include "data/formats/file_rules.h"
#include "storage/storage.h"

/* Opens the bucket of a URL, and points *key at the rest of the URL. */
kl_code kl_bucket_open(const char *url, kl_storage *bucket, const char **key, kl_error *err);
/* As kl_files_expand. It may add nothing. */
kl_code kl_bucket_files_expand(const char *url, const char *avoid, kl_strings *files, kl_error *err);
/* Fills in the facts of those of the files that are in a bucket, with many requests at once. */
kl_code kl_bucket_files_examine(const kl_strings *files, kl_file_facts *facts, kl_error *err);

#endif
