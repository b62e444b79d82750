#include "base/fs.h"

#include <errno.h>
#include <inttypes.h>
#include <stdarg.h>
#include <string.h>
#include <sys/inotify.h>
#include <unistd.h>

#include "base/hash.h"
#include "base/json.h"

kl_path kl_path_of(const char *fmt, ...) {
    kl_path path;
    va_list args;
    va_start(args, fmt);
    vsnprintf(path.text, sizeof path.text, fmt, args);
    va_end(args);
    return path;
}

kl_code kl_fs_read(const char *path, size_t limit_bytes, kl_buf *out, kl_error *err) {
    kl_file *file;
    uint64_t size;
    kl_code rc = kl_file_open(path, KL_FILE_READ, &file, &size, err);
    if (rc) return rc;
    if (size > limit_bytes) {
        rc = kl_fail(err, KL_ECORRUPT, 0, "%s is larger than the limit of %zu bytes", path, limit_bytes);
    } else {
        uint8_t *bytes = kl_buf_extend(out, size);
        rc = bytes ? kl_file_read(file, 0, bytes, size, err) : kl_fail_memory(err);
    }
    kl_file_close(file);
    return rc;
}

kl_code kl_fs_read_json(const char *path, json_t **out, kl_error *err) {
    kl_buf text = {0};
    *out = NULL;
    kl_code rc = kl_fs_read(path, (size_t)256 << 20, &text, err);
    if (!rc) rc = kl_json_parse_object(&text, path, out, err);
    kl_buf_free(&text);
    return rc;
}

kl_path kl_fs_find_line(const char *path, const char *prefix) {
    FILE *file = fopen(path, "re");
    char line[1024];
    bool found = false;
    while (file && !found && fgets(line, sizeof line, file)) found = !strncmp(line, prefix, strlen(prefix));
    if (file) fclose(file);
    const char *rest = found ? line + strlen(prefix) : "";
    return kl_path_of("%.*s", (int)strcspn(rest, "\n"), rest);
}

void kl_fs_read_stream(FILE *file, size_t limit_bytes, kl_buf *out) {
    char block[4096];
    while (!feof(file) && !ferror(file) && !out->failed && out->size <= limit_bytes)
        kl_write_bytes(out, block, fread(block, 1, sizeof block, file));
}

bool kl_fs_was_touched(int inotify_fd, const char *name, bool or_unknown) {
    _Alignas(struct inotify_event) char events[4096];
    bool touched = false;
    for (ssize_t size; (size = read(inotify_fd, events, sizeof events)) > 0;) {
        for (size_t at = 0; at < (size_t)size;) {
            const struct inotify_event *event = (const struct inotify_event *)(events + at);
            touched |= event->len ? !strcmp(event->name, name) : or_unknown;
            at += sizeof *event + event->len;
        }
    }
    return touched;
}

kl_code kl_atomic_file_open(kl_atomic_file *atomic, const char *path, kl_error *err) {
    atomic->path = kl_path_of("%s", path);
    atomic->temporary = kl_path_of("%s.%016" PRIx64 ".tmp", path, kl_random_id());
    kl_code rc = kl_file_open(atomic->temporary.text, KL_FILE_CREATE, &atomic->file, NULL, err);
    atomic->exists = !rc;
    return rc;
}

static kl_path parent_of(const char *path) {
    const char *slash = strrchr(path, '/');
    return slash ? kl_path_of("%.*s", (int)KL_MAX(slash - path, 1), path) : kl_path_of(".");
}

kl_code kl_atomic_file_finish(kl_atomic_file *atomic, bool durable, kl_error *err) {
    kl_file *file = atomic->file;
    if (!file) return KL_OK;
    if (durable && kl_file_sync(file, err)) return err->code;
    atomic->file = NULL;
    return kl_file_finish(file, err);
}

kl_code kl_atomic_file_publish(kl_atomic_file *atomic, bool durable, kl_error *err) {
    if (kl_atomic_file_finish(atomic, durable, err) ||
        kl_fs_rename(atomic->temporary.text, atomic->path.text, err))
        return err->code;
    atomic->exists = false;
    return durable ? kl_fs_sync_folder(parent_of(atomic->path.text).text, err) : KL_OK;
}

void kl_atomic_file_close(kl_atomic_file *atomic) {
    if (!atomic->exists) return;
    kl_error ignored; /* The caller has the cause already. */
    kl_file_close(atomic->file);
    kl_fs_remove(atomic->temporary.text, &ignored);
    atomic->file = NULL;
    atomic->exists = false;
}

kl_code kl_fs_write(const char *path, const void *bytes, size_t n, bool durable, kl_error *err) {
    kl_atomic_file atomic = {0};
    kl_code rc = kl_atomic_file_open(&atomic, path, err);
    if (!rc) rc = kl_file_append(atomic.file, bytes, n, err);
    if (!rc) rc = kl_atomic_file_publish(&atomic, durable, err);
    kl_atomic_file_close(&atomic);
    return rc;
}

kl_code kl_fs_write_json(const char *path, const json_t *json, bool durable, kl_error *err) {
    kl_buf text = {0};
    kl_json_write_line(&text, json);
    kl_code rc = text.failed ? kl_fail_memory(err) : kl_fs_write(path, text.data, text.size, durable, err);
    kl_buf_free(&text);
    return rc;
}

kl_code kl_fs_make_folders(const char *path, kl_error *err) {
    kl_code rc = kl_fs_make_folder(path, err);
    if (rc != KL_ENOTFOUND || !strchr(path, '/')) return rc;
    kl_path part = kl_path_of("%s", path);
    for (char *slash = strchr(part.text + 1, '/'); slash; slash = strchr(slash + 1, '/')) {
        *slash = '\0';
        if (kl_fs_make_folder(part.text, err)) return err->code;
        *slash = '/';
    }
    return kl_fs_make_folder(path, err);
}

kl_code kl_fs_remove_tree(const char *path, kl_error *err) {
    kl_code rc = kl_fs_remove(path, err); /* Trying this first means that a link is never followed. */
    if (rc == KL_EIO && (err->os_errno == ENOTEMPTY || err->os_errno == EEXIST)) {
        kl_strings names = {0};
        rc = kl_fs_list(path, &names, err);
        for (size_t i = 0; !rc && i < names.count; i++)
            rc = kl_fs_remove_tree(kl_path_of("%s/%s", path, names.at[i]).text, err);
        kl_strings_free(&names);
        if (!rc) rc = kl_fs_remove(path, err);
    }
    return rc == KL_ENOTFOUND ? KL_OK : rc;
}
