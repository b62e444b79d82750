#include "data/formats/copy_permissions.h"

#include <errno.h>
#include <linux/posix_acl.h>
#include <stdlib.h>
#include <string.h>
#include <sys/stat.h>
#include <sys/xattr.h>
#include <unistd.h>

#define ACL_ATTRIBUTE "system.posix_acl_access"

/* Whether the file has no ACL, or one whose groups and named users all have `right`. The mode alone does not
 * tell, since its group bits are then only the most that any of them may have. */
static bool acl_allows(const char *path, unsigned right) {
    uint8_t bytes[4096];
    ssize_t size = getxattr(path, ACL_ATTRIBUTE, bytes, sizeof bytes);
    if (size < 0) return errno == ENODATA || errno == ENOTSUP;
    kl_reader reader = {.at = bytes, .left = (size_t)size};
    kl_read_u32(&reader); /* Skip the version. */
    while (reader.left && !reader.failed) {
        uint32_t entry = kl_read_u32(&reader), tag = entry & 0xffff, rights = entry >> 16;
        kl_read_u32(&reader); /* Skip the id of the user or group. */
        if (tag != ACL_USER_OBJ && tag != ACL_OTHER && !(rights & right)) return false;
    }
    return !reader.failed;
}

/* `right` is S_IROTH for a file, and S_IXOTH for a folder on the way to one. */
static void narrow_by(kl_permissions *p, const char *path, unsigned right) {
    struct stat status;
    if (stat(path, &status) || !(status.st_mode & right << 3) || !acl_allows(path, right)) {
        p->readers = KL_READERS_OWNER;
        return;
    }
    if (status.st_mode & right) return;
    if (p->readers == KL_READERS_EVERYONE)
        *p = (kl_permissions){.readers = KL_READERS_GROUP, .group = status.st_gid, .group_writes = true};
    if (p->group != status.st_gid) p->readers = KL_READERS_OWNER;
    if (!(status.st_mode & S_IWGRP)) p->group_writes = false;
}

/* The real path of the nearest folder at or above `path` that exists, with a slash at its end. */
static kl_path nearest_existing(const char *path) {
    kl_path rest = kl_path_of("%s%s", *path == '/' ? "" : "./", path), real;
    while (!realpath(rest.text, real.text)) {
        char *slash = strrchr(rest.text, '/');
        if (!slash) return kl_path_of("/");
        *slash = '\0';
    }
    return kl_path_of("%s/", real.text);
}

static void narrow_by_file(kl_permissions *p, const char *file, const kl_path *destination) {
    kl_path real;
    if (!realpath(file, real.text)) {
        p->readers = KL_READERS_OWNER;
        return;
    }
    narrow_by(p, real.text, S_IROTH);
    for (char *slash = strrchr(real.text, '/'); slash > real.text; slash = strrchr(real.text, '/')) {
        if (!strncmp(real.text, destination->text, (size_t)(slash - real.text) + 1)) return;
        *slash = '\0';
        narrow_by(p, real.text, S_IXOTH);
    }
}

void kl_permissions_narrow(kl_permissions *p, const kl_strings *files, const char *destination) {
    kl_path folder = nearest_existing(destination);
    for (size_t i = 0; i < files->count && p->readers != KL_READERS_OWNER; i++)
        narrow_by_file(p, files->at[i], &folder);
}

/* An ACL that was inherited from the folder would let in users who are not in the group. Where the owner may
 * not give the file to that group, the group gets nothing. */
static bool give_to_group(const char *path, gid_t group) {
    if (removexattr(path, ACL_ATTRIBUTE) && errno != ENODATA && errno != ENOTSUP) return false;
    return !chown(path, (uid_t)-1, group);
}

kl_code kl_permissions_apply(kl_permissions p, const char *path, kl_error *err) {
    if (p.readers == KL_READERS_EVERYONE) return KL_OK;
    struct stat status;
    if (stat(path, &status)) return kl_fail(err, KL_EIO, errno, "open %s", path);
    mode_t allowed = S_IRWXU | S_ISGID;
    if (p.readers == KL_READERS_GROUP && give_to_group(path, p.group))
        allowed |= p.group_writes ? S_IRWXG : S_IRGRP | S_IXGRP;
    if (!(status.st_mode & ALLPERMS & ~allowed) || !chmod(path, status.st_mode & allowed)) return KL_OK;
    return kl_fail(err, KL_EIO, errno,
                   "%s cannot be made as private as the data; choose a place that keeps file modes", path);
}

kl_code kl_private_folder_make(const char *path, kl_error *err) {
    return mkdir(path, S_IRWXU) ? kl_fail(err, KL_EIO, errno, "create folder %s", path) : KL_OK;
}
