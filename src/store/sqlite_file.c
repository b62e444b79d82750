#include "store/sqlite_file.h"

#include <fcntl.h>
#include <fnmatch.h>
#include <string.h>
#include <sys/file.h>
#include <unistd.h>

#include "base/clock.h"

enum { MAX_FILE_BYTES = 256 << 20, PATIENCE_MS = 50 };

kl_code kl_sqlite_fail(sqlite3 *db, kl_error *err) {
    if (sqlite3_errcode(db) == SQLITE_NOMEM) return kl_fail_memory(err);
    return kl_fail(err, KL_ECORRUPT, 0, "%s", sqlite3_errmsg(db));
}

static kl_code open_copy(const kl_buf *image, sqlite3 **db, kl_error *err) {
    if (sqlite3_open_v2(":memory:", db, SQLITE_OPEN_READWRITE, NULL)) return kl_sqlite_fail(*db, err);
    sqlite3_int64 size = (sqlite3_int64)image->size;
    if (!size) return KL_OK;
    unsigned char *copy = sqlite3_malloc64(image->size);
    if (!copy) return kl_fail_memory(err);
    memcpy(copy, image->data, image->size);
    unsigned flags = SQLITE_DESERIALIZE_FREEONCLOSE | SQLITE_DESERIALIZE_RESIZEABLE;
    return sqlite3_deserialize(*db, "main", copy, size, size, flags) ? kl_sqlite_fail(*db, err) : KL_OK;
}

static kl_code save(sqlite3 *db, kl_atomic_file *temporary, kl_error *err) {
    sqlite3_int64 size;
    unsigned char *image = sqlite3_serialize(db, "main", &size, 0);
    if (!image) return kl_fail_memory(err);
    kl_code rc = kl_file_append(temporary->file, image, (size_t)size, err);
    sqlite3_free(image);
    if (!rc) rc = kl_atomic_file_publish(temporary, false, err);
    return rc == KL_ENOTFOUND ? kl_fail(err, KL_EAGAIN, 0, "%s has too many writers", temporary->path.text)
                              : rc;
}

/* Saves the result through `temporary`, unless that is NULL. */
static kl_code visit_file(const char *folder, kl_sqlite_visit *visit, void *context,
                          kl_atomic_file *temporary, kl_error *err) {
    kl_path path = kl_path_of("%s/" KL_SQLITE_FILE_NAME, folder);
    kl_buf image = {0};
    sqlite3 *db = NULL;
    kl_code rc = kl_fs_read(path.text, MAX_FILE_BYTES, &image, err);
    if (!rc || rc == KL_ENOTFOUND) rc = open_copy(&image, &db, err);
    if (!rc) rc = visit(db, context, err);
    if (!rc && temporary) rc = save(db, temporary, err);
    if (rc == KL_ECORRUPT) rc = kl_wrap(err, "%s is damaged; delete it and run the command again", path.text);
    sqlite3_close(db);
    kl_buf_free(&image);
    return rc;
}

kl_code kl_sqlite_file_read(const char *folder, kl_sqlite_visit *visit, void *context, kl_error *err) {
    return visit_file(folder, visit, context, NULL, err);
}

/* Takes the writers' lock, and returns its descriptor or -1. The lock only saves writers from having to
 * retry, so it is safe to go on without it. If its holder keeps it too long, the file is unlinked and the
 * next writer makes a new one. */
static int lock_writers(const char *folder) {
    kl_path path = kl_path_of("%s/" KL_SQLITE_FILE_NAME ".lock", folder);
    int fd = open(path.text, O_RDWR | O_CREAT | O_CLOEXEC, 0666);
    for (uint64_t start_ms = kl_now_ms(); fd >= 0 && flock(fd, LOCK_EX | LOCK_NB) != 0; kl_sleep_ms(1)) {
        if (kl_now_ms() - start_ms < PATIENCE_MS) continue;
        unlink(path.text);
        break;
    }
    return fd;
}

static kl_code delete_rival_files(const char *folder, const kl_atomic_file *own, kl_error *err) {
    kl_strings names = {0};
    kl_code rc = kl_fs_list(folder, &names, err);
    for (size_t i = 0; !rc && i < names.count; i++) {
        if (fnmatch(KL_SQLITE_FILE_NAME ".*.tmp", names.at[i], 0) != 0) continue;
        kl_path path = kl_path_of("%s/%s", folder, names.at[i]);
        if (strcmp(path.text, own->temporary.text) != 0) rc = kl_fs_remove_tree(path.text, err);
    }
    kl_strings_free(&names);
    return rc;
}

kl_code kl_sqlite_file_change(const char *folder, kl_sqlite_visit *visit, void *context, kl_error *err) {
    int lock_fd = lock_writers(folder);
    kl_atomic_file temporary;
    kl_code rc = kl_atomic_file_open(&temporary, kl_path_of("%s/" KL_SQLITE_FILE_NAME, folder).text, err);
    if (!rc) rc = delete_rival_files(folder, &temporary, err);
    if (!rc) rc = visit_file(folder, visit, context, &temporary, err);
    kl_atomic_file_close(&temporary);
    if (lock_fd >= 0) close(lock_fd);
    return rc;
}
