#include "base/file.h"

#include <dirent.h>
#include <errno.h>
#include <fcntl.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/stat.h>
#include <unistd.h>

struct kl_file {
    int fd;
    char path[];
};

static kl_code refused(kl_error *err, const char *verb, const char *path) {
    return kl_fail(err, errno == ENOENT ? KL_ENOTFOUND : KL_EIO, errno, "%s %s", verb, path);
}

void kl_file_close(kl_file *file) {
    if (file && file->fd >= 0) close(file->fd);
    free(file);
}

kl_code kl_file_open(const char *path, kl_file_mode mode, kl_file **out, uint64_t *size_bytes,
                     kl_error *err) {
    static const int flags[] = {[KL_FILE_READ] = O_RDONLY,
                                [KL_FILE_CREATE] = O_WRONLY | O_CREAT | O_EXCL,
                                [KL_FILE_APPEND] = O_WRONLY | O_CREAT | O_APPEND};
    *out = NULL;
    kl_file *file = malloc(sizeof *file + strlen(path) + 1);
    if (!file) return kl_fail_memory(err);
    memcpy(file->path, path, strlen(path) + 1);
    file->fd = open(path, flags[mode] | O_CLOEXEC, 0666);
    struct stat info;
    if (file->fd < 0 || fstat(file->fd, &info)) {
        kl_code rc = refused(err, mode == KL_FILE_READ ? "open" : "create", path);
        kl_file_close(file);
        return rc;
    }
    if (size_bytes) *size_bytes = (uint64_t)info.st_size;
    *out = file;
    return KL_OK;
}

kl_code kl_file_read(kl_file *file, uint64_t offset, void *bytes, size_t n, kl_error *err) {
    for (size_t done = 0; done < n;) {
        ssize_t got = pread(file->fd, (char *)bytes + done, n - done, (off_t)(offset + done));
        if (got == 0) return kl_fail(err, KL_ECORRUPT, 0, "%s is cut short", file->path);
        if (got < 0 && errno != EINTR) return refused(err, "read", file->path);
        if (got > 0) done += (size_t)got;
    }
    return KL_OK;
}

kl_code kl_file_append(kl_file *file, const void *bytes, size_t n, kl_error *err) {
    for (size_t done = 0; done < n;) {
        ssize_t put = write(file->fd, (const char *)bytes + done, n - done);
        if (put < 0 && errno != EINTR) return refused(err, "write", file->path);
        if (put > 0) done += (size_t)put;
    }
    return KL_OK;
}

kl_code kl_file_sync(kl_file *file, kl_error *err) {
    return fsync(file->fd) ? refused(err, "sync", file->path) : KL_OK;
}

kl_code kl_file_finish(kl_file *file, kl_error *err) {
    kl_code rc = close(file->fd) ? refused(err, "close", file->path) : KL_OK;
    free(file);
    return rc;
}

kl_code kl_fs_rename(const char *from, const char *to, kl_error *err) {
    return rename(from, to) ? refused(err, "replace", to) : KL_OK;
}

kl_code kl_fs_remove(const char *path, kl_error *err) {
    return remove(path) ? refused(err, "remove", path) : KL_OK;
}

kl_code kl_fs_make_folder(const char *path, kl_error *err) {
    struct stat info;
    if (!stat(path, &info) && S_ISDIR(info.st_mode)) return KL_OK;
    if (!mkdir(path, 0777)) return KL_OK;
    if (errno == EEXIST) { /* It was made meanwhile, or a file has its name. */
        if (!stat(path, &info) && S_ISDIR(info.st_mode)) return KL_OK;
        errno = ENOTDIR;
    }
    return refused(err, "create folder", path);
}

kl_code kl_fs_sync_folder(const char *path, kl_error *err) {
    int fd = open(path, O_RDONLY | O_DIRECTORY | O_CLOEXEC);
    if (fd < 0) return refused(err, "open", path);
    /* EINVAL comes from a file system that cannot sync a folder. */
    kl_code rc = fsync(fd) && errno != EINVAL ? refused(err, "sync", path) : KL_OK;
    close(fd);
    return rc;
}

kl_code kl_fs_list(const char *path, kl_strings *names, kl_error *err) {
    DIR *folder = opendir(path);
    if (!folder) return refused(err, "list", path);
    kl_code rc = KL_OK;
    while (!rc) {
        errno = 0;
        struct dirent *entry = readdir(folder);
        if (!entry) {
            if (errno) rc = refused(err, "list", path);
            break;
        }
        if (!strcmp(entry->d_name, ".") || !strcmp(entry->d_name, "..")) continue;
        if (!kl_strings_add(names, entry->d_name)) rc = kl_fail_memory(err);
    }
    closedir(folder);
    kl_strings_sort(names);
    return rc;
}
