#include "data/formats/shard_writer.h"

#include <errno.h>
#include <fcntl.h>
#include <string.h>
#include <sys/file.h>
#include <sys/stat.h>
#include <unistd.h>

#include "base/hash.h"

enum { SUFFIX_BYTES = 6, MOST_MARKER_BYTES = 1 << 20 };

static kl_shard_set name_set(const char *prefix) {
    const char *slash = strrchr(prefix, '/'), *stem = slash ? slash + 1 : prefix;
    int lead = (int)(stem - prefix);
    return (kl_shard_set){.prefix = kl_path_of("%s", prefix),
                          .folder = slash ? kl_path_of("%.*s", KL_MAX(lead - 1, 1), prefix) : kl_path_of("."),
                          .staging = kl_path_of("%.*s.%s.converting", lead, prefix, stem),
                          .marker = kl_path_of("%.*s.%s.incomplete", lead, prefix, stem),
                          .lock = -1};
}

static kl_path final_path(const kl_shard_set *set, uint32_t shard) {
    return kl_path_of("%s-%05u", set->prefix.text, shard);
}

kl_path kl_shard_set_staged_path(const kl_shard_set *set, uint32_t shard) {
    return kl_path_of("%s/%05u", set->staging.text, shard);
}

static bool is_suffix(const char *text) {
    return text[0] == '-' && strlen(text) == SUFFIX_BYTES &&
           strspn(text + 1, "0123456789") == SUFFIX_BYTES - 1;
}

kl_code kl_shard_check_complete(const char *path, kl_error *err) {
    size_t length = strlen(path);
    if (length <= SUFFIX_BYTES || !is_suffix(path + length - SUFFIX_BYTES)) return KL_OK;
    kl_shard_set set = name_set(kl_path_of("%.*s", (int)(length - SUFFIX_BYTES), path).text);
    if (access(set.marker.text, F_OK)) return KL_OK;
    return kl_fail(
        err, KL_EDATA, 0,
        "%s is part of a conversion that has not finished, as %s shows: run kilter data convert again", path,
        set.marker.text);
}

/* Refuses any shard with this prefix, because one left from a larger set would be read together with the new
 * ones. */
static kl_code refuse_existing(const kl_shard_set *set, kl_error *err) {
    kl_strings names = {0};
    const char *prefix = set->prefix.text, *slash = strrchr(prefix, '/'), *stem = slash ? slash + 1 : prefix;
    kl_code rc = kl_fs_list(set->folder.text, &names, err);
    for (size_t i = 0; !rc && i < names.count; i++)
        if (!strncmp(names.at[i], stem, strlen(stem)) && is_suffix(names.at[i] + strlen(stem)))
            rc = kl_fail(err, KL_ECONFLICT, 0,
                         "%s%s exists already; remove the old shards, or choose another --out", prefix,
                         names.at[i] + strlen(stem));
    kl_strings_free(&names);
    return rc == KL_ENOTFOUND ? KL_OK : rc;
}

kl_code kl_shard_set_check(const char *prefix, kl_error *err) {
    kl_shard_set set = name_set(prefix);
    return access(set.marker.text, F_OK) ? refuse_existing(&set, err) : KL_OK;
}

/* Returns a hash that survives a rename but differs for another file of the same name. It is 0 if the file is
 * absent. */
static uint64_t identity_of(const char *path) {
    struct stat status;
    if (stat(path, &status)) return 0;
    int64_t facts[] = {status.st_size, status.st_mtim.tv_sec, status.st_mtim.tv_nsec};
    return kl_hash(facts, sizeof facts, 0) | 1;
}

/* Removes the shards whose identities the marker lists. The marker goes too, unless some other file has taken
 * a shard's name. */
static kl_code roll_back(const kl_shard_set *set, kl_error *err) {
    kl_buf marker = {0};
    kl_code rc = kl_fs_read(set->marker.text, MOST_MARKER_BYTES, &marker, err);
    if (rc == KL_ENOTFOUND) return KL_OK;
    kl_reader reader = {.at = marker.data, .left = marker.size};
    bool all_gone = true;
    for (uint32_t shard = 0; !rc && reader.left >= sizeof(uint64_t); shard++) {
        kl_path path = final_path(set, shard);
        uint64_t found = identity_of(path.text), listed = kl_read_u64(&reader);
        if (found == listed)
            rc = kl_fs_remove(path.text, err);
        else if (found)
            all_gone = false;
    }
    kl_buf_free(&marker);
    if (!rc) rc = kl_fs_sync_folder(set->folder.text, err);
    return rc || !all_gone ? rc : kl_fs_remove(set->marker.text, err);
}

/* Takes the staging folder's lock. A lock file with no links belonged to a writer that has just finished, and
 * excludes nobody. */
static kl_code lock_staging(kl_shard_set *set, kl_error *err) {
    if (kl_private_folder_make(set->staging.text, err) && err->os_errno != EEXIST) return err->code;
    kl_path path = kl_path_of("%s/lock", set->staging.text);
    struct stat status;
    if (lstat(set->staging.text, &status) || !S_ISDIR(status.st_mode))
        return kl_fail(err, KL_ECONFLICT, 0, "%s is in the way: remove it", set->staging.text);
    int fd = open(path.text, O_RDWR | O_CREAT | O_CLOEXEC, 0600);
    if (fd < 0) return kl_fail(err, KL_EIO, errno, "create %s", path.text);
    if ((flock(fd, LOCK_EX | LOCK_NB) && errno == EWOULDBLOCK) || fstat(fd, &status) || !status.st_nlink) {
        close(fd);
        return kl_fail(err, KL_ECONFLICT, 0, "another conversion is writing %s-*: choose another --out",
                       set->prefix.text);
    }
    set->lock = fd;
    return KL_OK;
}

static kl_code remove_staged(const kl_shard_set *set, kl_error *err) {
    kl_strings names = {0};
    kl_code rc = kl_fs_list(set->staging.text, &names, err);
    for (size_t i = 0; !rc && i < names.count; i++)
        if (strcmp(names.at[i], "lock") != 0)
            rc = kl_fs_remove(kl_path_of("%s/%s", set->staging.text, names.at[i]).text, err);
    kl_strings_free(&names);
    return rc;
}

kl_code kl_shard_set_open(const char *prefix, kl_shard_set *out, kl_error *err) {
    *out = name_set(prefix);
    if (kl_fs_make_folders(out->folder.text, err) || lock_staging(out, err) || remove_staged(out, err) ||
        roll_back(out, err))
        return err->code;
    return refuse_existing(out, err);
}

static kl_code write_marker(const kl_shard_set *set, uint32_t count, kl_error *err) {
    kl_buf marker = {0};
    kl_path staged = kl_path_of("%s/marker", set->staging.text);
    for (uint32_t shard = 0; shard < count; shard++)
        kl_write_u64(&marker, identity_of(kl_shard_set_staged_path(set, shard).text));
    kl_code rc =
        marker.failed ? kl_fail_memory(err) : kl_fs_write(staged.text, marker.data, marker.size, true, err);
    kl_buf_free(&marker);
    if (!rc) rc = kl_fs_rename(staged.text, set->marker.text, err);
    return rc ? rc : kl_fs_sync_folder(set->folder.text, err);
}

kl_code kl_shard_set_publish(kl_shard_set *set, uint32_t count, kl_permissions permissions, kl_error *err) {
    for (uint32_t shard = 0; shard < count; shard++)
        if (kl_permissions_apply(permissions, kl_shard_set_staged_path(set, shard).text, err))
            return err->code;
    if (refuse_existing(set, err)) return err->code;
    kl_code rc = write_marker(set, count, err);
    for (uint32_t shard = 0; !rc && shard < count; shard++)
        rc = kl_fs_rename(kl_shard_set_staged_path(set, shard).text, final_path(set, shard).text, err);
    if (!rc) rc = kl_fs_sync_folder(set->folder.text, err);
    if (!rc) rc = kl_fs_remove(set->marker.text, err);
    if (!rc) return kl_fs_sync_folder(set->folder.text, err);
    kl_error ignored; /* If this fails too, the marker stays and has readers refuse the shards. */
    roll_back(set, &ignored);
    return rc;
}

/* The lock's file is unlinked while it is held, but the folder only after it is closed: until then NFS keeps
 * the file there under another name. */
void kl_shard_set_close(kl_shard_set *set) {
    if (set->lock < 0) return;
    kl_error ignored; /* The next writer removes what is left. */
    remove_staged(set, &ignored);
    unlink(kl_path_of("%s/lock", set->staging.text).text);
    close(set->lock);
    rmdir(set->staging.text);
    set->lock = -1;
}
