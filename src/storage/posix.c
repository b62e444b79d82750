/* A key is a path below the folder, and a put is a temporary file that is renamed. */
#include "storage/posix.h"

#include <errno.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

typedef struct {
    kl_upload upload;
    kl_atomic_file file;
    bool made_folder; /* The file's folder is new, so the folders above it have changed too. */
} posix_upload;

static kl_code posix_get(kl_storage *storage, const char *key, uint64_t offset, size_t most_bytes,
                         kl_buf *out, uint64_t *size_bytes, kl_error *err) {
    kl_file *file;
    kl_code rc = kl_file_open(kl_storage_name(storage, key).text, KL_FILE_READ, &file, size_bytes, err);
    size_t n = rc || offset >= *size_bytes ? 0 : KL_MIN(*size_bytes - offset, most_bytes);
    if (n) {
        uint8_t *bytes = kl_buf_extend(out, n);
        rc = bytes ? kl_file_read(file, offset, bytes, n, err) : kl_fail_memory(err);
    }
    kl_file_close(file);
    return rc;
}

static kl_code posix_list(kl_storage *storage, const char *prefix, kl_strings *names, kl_error *err) {
    kl_code rc = kl_fs_list(kl_storage_name(storage, prefix).text, names, err);
    return rc == KL_ENOTFOUND ? KL_OK : rc;
}

static kl_code posix_remove(kl_storage *storage, const char *key, kl_error *err) {
    return kl_fs_remove_tree(kl_storage_name(storage, key).text, err);
}

/* The folders that the key names are made, but never the storage's own: once that has been deleted, nothing
 * must bring it back. */
static kl_code posix_begin_put(kl_storage *storage, const char *key, kl_upload **out, kl_error *err) {
    bool made_folder = false;
    for (const char *slash = strchr(key, '/'); slash; slash = strchr(slash + 1, '/')) {
        kl_path folder = kl_path_of("%s/%.*s", storage->url.text, (int)(slash - key), key);
        made_folder = access(folder.text, F_OK);
        if (made_folder && kl_fs_make_folder(folder.text, err)) return err->code;
    }
    posix_upload *put = malloc(sizeof *put);
    if (!put) return kl_fail_memory(err);
    put->upload.storage = storage;
    put->made_folder = made_folder;
    kl_code rc = kl_atomic_file_open(&put->file, kl_storage_name(storage, key).text, err);
    if (rc)
        free(put);
    else
        *out = &put->upload;
    return rc;
}

static kl_code posix_write(kl_upload *upload, const void *bytes, size_t n, kl_error *err) {
    return kl_file_append(((posix_upload *)upload)->file.file, bytes, n, err);
}

/* A link fails if its name is taken. A file system that has no links gets a rename, which does not. */
static kl_code publish_if_absent(kl_atomic_file *file, kl_error *err) {
    bool is_absent = access(file->path.text, F_OK);
    if (kl_atomic_file_finish(file, is_absent, err)) return err->code;
    if (is_absent && !link(file->temporary.text, file->path.text)) return KL_OK;
    if (is_absent && errno != EEXIST) return kl_atomic_file_publish(file, false, err);
    return kl_fail(err, KL_ECONFLICT, 0, "%s exists already", file->path.text);
}

/* A file survives a loss of power only if its folder has been synced, and a new folder likewise. */
static kl_code sync_folders(const posix_upload *put, kl_error *err) {
    kl_path path = put->file.path;
    for (char *slash; (slash = strrchr(path.text + strlen(put->upload.storage->url.text), '/'));) {
        *slash = '\0';
        if (kl_fs_sync_folder(path.text, err)) return err->code;
        if (!put->made_folder) break;
    }
    return KL_OK;
}

static kl_code posix_commit(kl_upload *upload, kl_put_mode mode, kl_error *err) {
    kl_atomic_file *file = &((posix_upload *)upload)->file;
    kl_code rc = mode == KL_PUT_IF_ABSENT ? publish_if_absent(file, err)
                                          : kl_atomic_file_finish(file, mode == KL_PUT_DURABLE, err);
    if (!rc && mode != KL_PUT_IF_ABSENT) rc = kl_atomic_file_publish(file, false, err);
    return rc || mode == KL_PUT_REPORT ? rc : sync_folders((posix_upload *)upload, err);
}

static void posix_end_put(kl_upload *upload) {
    kl_atomic_file_close(&((posix_upload *)upload)->file);
    free(upload);
}

void kl_posix_open(kl_storage *storage, const char *folder) {
    static const kl_storage_backend posix = {.get = posix_get,
                                             .list = posix_list,
                                             .remove = posix_remove,
                                             .begin_put = posix_begin_put,
                                             .write = posix_write,
                                             .commit = posix_commit,
                                             .end_put = posix_end_put};
    *storage = (kl_storage){.backend = &posix, .url = kl_path_of("%s", folder)};
}
