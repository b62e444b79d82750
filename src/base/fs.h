/* fs.h: whole files and folders of this machine's file system. */
#ifndef KL_BASE_FS_H
#define KL_BASE_FS_H

#include <jansson.h>
#include <limits.h>
#include <stdio.h>

#include "base/bytes.h"
#include "base/file.h"

/* One byte more than the system takes, so that a path cut to fit is refused and names no other file. */
typedef struct {
    char text[PATH_MAX + 1];
} kl_path;

kl_path kl_path_of(const char *fmt, ...) KL_PRINTF(1, 2);

#define KL_S3_SCHEME "s3://"

/* Whether the path is of the form s3://BUCKET/PATH. Accepts NULL. */
bool kl_is_bucket_url(const char *path);
/* This is kl_path_check for a path that may also be in a bucket. */
kl_code kl_path_or_bucket_check(const char *path, kl_error *err);

/* Appends the file to `out`. KL_ECORRUPT if it has more than limit_bytes. */
kl_code kl_fs_read(const char *path, size_t limit_bytes, kl_buf *out, kl_error *err);
/* The caller owns *out, which is NULL on failure. KL_ECORRUPT unless it is an object of at most 256 MiB. */
kl_code kl_fs_read_json(const char *path, json_t **out, kl_error *err);

/* Returns the rest of the first line that starts with `prefix`, without its newline. It is for the kernel's
 * files, which have no size, and is empty if there is no such file or line. */
kl_path kl_fs_find_line(const char *path, const char *prefix);
/* Appends what is left of a file or pipe, but stops once `out` has more than limit_bytes. The caller tests
 * that, ferror and out->failed. */
void kl_fs_read_stream(FILE *file, size_t limit_bytes, kl_buf *out);

/* Reads all the events that an inotify watch on a folder has, and returns whether one is about that name. If
 * `or_unknown`, an event with no name counts too, such as the one for a full queue. */
bool kl_fs_was_touched(int inotify_fd, const char *name, bool or_unknown);

/* A file that appears whole or not at all. It is written beside its place, under a name ending in ".tmp". */
typedef struct {
    kl_file *file; /* The caller appends to this. */
    kl_path path, temporary;
    bool exists; /* The temporary file has been made, and not yet published or removed. */
} kl_atomic_file;

kl_code kl_atomic_file_open(kl_atomic_file *atomic, const char *path, kl_error *err);
/* Closes the temporary file, after syncing it if `durable`. After a failure it can only be closed. */
kl_code kl_atomic_file_finish(kl_atomic_file *atomic, bool durable, kl_error *err);
/* Finishes it, unless that has been done, and puts it in place. If `durable`, it then survives a loss of
 * power. */
kl_code kl_atomic_file_publish(kl_atomic_file *atomic, bool durable, kl_error *err);
/* This must always be called last. It removes what was not published, and accepts a zeroed struct. */
void kl_atomic_file_close(kl_atomic_file *atomic);

/* These write through an atomic file. */
kl_code kl_fs_write(const char *path, const void *bytes, size_t n, bool durable, kl_error *err);
kl_code kl_fs_write_json(const char *path, const json_t *json, bool durable, kl_error *err);

/* Makes the folder and its parents. */
kl_code kl_fs_make_folders(const char *path, kl_error *err);
/* The path may be absent already. */
kl_code kl_fs_remove_tree(const char *path, kl_error *err);

#endif
