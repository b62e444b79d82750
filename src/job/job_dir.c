#include "job/job_dir.h"

#include <errno.h>
#include <fcntl.h>
#include <fnmatch.h>
#include <stdlib.h>
#include <string.h>
#include <sys/stat.h>
#include <unistd.h>

#include "base/hash.h"
#include "base/json.h"

enum { FORMAT = 1 };

static const char *const own_names[] = {KL_MODEL_FILE, KL_RESULT_FILE, KL_STATUS_FILE, "spec.json",
                                        "checkpoints", "epochs",       KL_HISTORY_FILE};

kl_code kl_job_dir_id(kl_disk *disk, const char *folder, uint64_t *job_id, kl_error *err) {
    kl_path path = kl_path_of("%s/job.json", folder);
    json_t *json;
    if (kl_fs_read_json(disk, path.text, &json, err)) return err->code;
    int64_t format = kl_json_get_integer(json, "kilter_format");
    *job_id = kl_json_get_id(json, "id");
    json_decref(json);
    if (format > FORMAT)
        return kl_fail(err, KL_EINVAL, 0, "%s was made by a newer Kilter: upgrade this one", folder);
    if (format < 1 || !*job_id)
        return kl_fail(err, KL_ECORRUPT, 0, "%s is not Kilter's: choose another --out", path.text);
    return KL_OK;
}

kl_code kl_job_dir_check_id(const char *folder, uint64_t job_id, kl_error *err) {
    uint64_t found;
    kl_code rc = kl_job_dir_id(kl_disk_real(), folder, &found, err);
    if (rc == KL_EIO || rc == KL_ENOMEM || (!rc && found == job_id)) return rc;
    return kl_fail(err, KL_EFAILED, 0, "%s %s, so the job that was running in it has ended", folder,
                   rc ? "has been deleted or moved" : "now holds another job");
}

/* Devices are not compared, since two mounts of one share have different numbers. */
bool kl_job_dir_is_copy(const char *folder, const char *original) {
    struct stat here, there;
    uint64_t job_id;
    kl_error ignored;
    return !stat(folder, &here) && !stat(original, &there) && here.st_ino != there.st_ino &&
           !kl_job_dir_id(kl_disk_real(), folder, &job_id, &ignored) &&
           !kl_job_dir_check_id(original, job_id, &ignored);
}

/* A job writes these, and deletes from them. Without a job.json they are somebody else's. */
static kl_code check_unused(kl_disk *disk, const char *folder, kl_error *err) {
    for (size_t i = 0; i < KL_COUNT(own_names); i++) {
        uint64_t id;
        if (access(kl_path_of("%s/%s", folder, own_names[i]).text, F_OK) ||
            !kl_job_dir_id(disk, folder, &id, err))
            continue;
        return kl_fail(err, KL_EINVAL, 0, "%s already holds %s, but no Kilter job: choose another --out",
                       folder, own_names[i]);
    }
    return KL_OK;
}

/* By link, not rename: of several processes that start at once, the first decides. */
static kl_code offer_id(kl_disk *disk, const char *folder, kl_error *err) {
    kl_path path = kl_path_of("%s/job.json", folder);
    kl_buf text = {0};
    kl_buf_printf(&text, "{\"kilter_format\": %d, \"id\": \"%016llx\"}\n", FORMAT,
                  (unsigned long long)kl_random_id());
    kl_atomic_file draft = {0};
    kl_code rc = text.failed ? kl_fail_memory(err) : kl_atomic_file_open(&draft, disk, path.text, err);
    if (!rc) rc = disk->append(disk, draft.file, text.data, text.size, err);
    bool is_new = access(path.text, F_OK);
    if (!rc) rc = kl_atomic_file_finish(&draft, is_new, err);
    if (!rc && is_new && link(draft.temporary.text, path.text) && errno != EEXIST)
        rc = kl_atomic_file_publish(&draft, true, err); /* a file system with no links */
    kl_atomic_file_close(&draft);
    kl_buf_free(&text);
    return rc;
}

kl_code kl_job_dir_create(const char *folder, uint64_t *job_id, kl_error *err) {
    kl_disk *disk = kl_disk_real();
    if (check_unused(disk, folder, err)) return err->code;
    if (kl_fs_make_folders(disk, folder, err) || offer_id(disk, folder, err))
        return kl_fail(err, KL_EIO, 0, "cannot write to %s (%s): choose another --out", folder,
                       strerror(err->os_errno));
    return kl_job_dir_id(disk, folder, job_id, err);
}

/* Locks of the open file, which unlike flock can be asked about without being taken. */
kl_code kl_job_dir_lock(const char *folder, bool shared, int *fd, kl_error *err) {
    kl_path path = kl_path_of("%s/lock", folder);
    *fd = open(path.text, O_RDWR | O_CREAT | O_CLOEXEC, 0666);
    if (*fd < 0) return kl_fail(err, KL_EIO, errno, "create %s", path.text);
    if (!fcntl(*fd, F_OFD_SETLK, &(struct flock){.l_type = shared ? F_RDLCK : F_WRLCK})) return KL_OK;
    int cause = errno;
    close(*fd);
    *fd = -1;
    if (cause != EAGAIN && cause != EACCES) return kl_fail(err, KL_EIO, cause, "lock %s", path.text);
    return kl_fail(err, KL_ECONFLICT, 0, "a job is already running in %s: stop it, or choose another --out",
                   folder);
}

bool kl_job_dir_is_locked(const char *folder) {
    struct flock lock = {.l_type = F_WRLCK};
    int fd = open(kl_path_of("%s/lock", folder).text, O_RDONLY | O_CLOEXEC);
    bool locked = fd >= 0 && !fcntl(fd, F_OFD_GETLK, &lock) && lock.l_type != F_UNLCK;
    if (fd >= 0) close(fd);
    return locked;
}

static void remove_drafts(const char *folder, const char *of) {
    kl_disk *disk = kl_disk_real();
    kl_strings names = {0};
    kl_error ignored; /* what stays does no harm */
    kl_path pattern = kl_path_of("%s.????????????????.tmp", of);
    disk->list(disk, folder, &names, &ignored);
    for (size_t n = 0; n < names.count; n++)
        if (!fnmatch(pattern.text, names.at[n], 0))
            disk->remove(disk, kl_path_of("%s/%s", folder, names.at[n]).text, &ignored);
    kl_strings_free(&names);
}

void kl_job_dir_sweep(const char *folder) {
    for (size_t i = 0; i < KL_COUNT(own_names); i++) remove_drafts(folder, own_names[i]);
    remove_drafts(kl_path_of("%s/epochs", folder).text, "*.json");
}

void kl_job_dir_sweep_reports(const char *folder) {
    static const char *const reports[] = {KL_STATUS_FILE, KL_HISTORY_FILE, KL_PLAN_FILE};
    for (size_t i = 0; i < KL_COUNT(reports); i++) remove_drafts(folder, reports[i]);
}

static bool exists(kl_disk *disk, const char *folder, const char *name) {
    kl_file *file;
    kl_error ignored;
    if (disk->open(disk, kl_path_of("%s/%s", folder, name).text, KL_FILE_READ, &file, NULL, &ignored))
        return false;
    disk->close(disk, file);
    return true;
}

static bool has_trained(kl_disk *disk, const char *folder) {
    kl_strings names = {0};
    kl_error ignored;
    bool found = false;
    disk->list(disk, folder, &names, &ignored);
    for (size_t n = 0; n < names.count; n++)
        found |= !strcmp(names.at[n], "checkpoints") || !strcmp(names.at[n], "epochs") ||
                 !strcmp(names.at[n], KL_MODEL_FILE) || !strcmp(names.at[n], KL_RESULT_FILE);
    kl_strings_free(&names);
    return found;
}

kl_code kl_job_dir_read_spec(kl_disk *disk, const char *folder, kl_spec **out, kl_error *err) {
    kl_path path = kl_path_of("%s/spec.json", folder);
    kl_buf text = {0};
    *out = NULL;
    bool trained = has_trained(disk, folder); /* This is asked first, since the spec is written first. */
    kl_code rc = kl_fs_read(disk, path.text, (size_t)64 << 20, &text, err);
    if (rc == KL_ENOTFOUND && trained)
        rc = kl_fail(err, KL_ECORRUPT, 0,
                     "%s is missing, so nothing says what the job in that folder was trained on: put it "
                     "back, or choose another --out",
                     path.text);
    kl_write_u8(&text, 0);
    if (!rc && text.failed) rc = kl_fail_memory(err);
    if (!rc && kl_spec_parse((char *)text.data, out, err)) rc = kl_wrap(err, "%s", path.text);
    kl_buf_free(&text);
    return rc == KL_ENOTFOUND ? KL_OK : rc;
}

kl_code kl_job_dir_write_spec(kl_disk *disk, const char *folder, const kl_spec *spec, kl_error *err) {
    return kl_fs_write(disk, kl_path_of("%s/spec.json", folder).text, spec->text, strlen(spec->text), true,
                       err);
}

kl_code kl_job_dir_explain_conflict(const char *folder, kl_error *err) {
    return kl_fail(err, KL_ECONFLICT, 0,
                   "%s holds a different job (%s): use the same data and settings, or another --out", folder,
                   err->text);
}

kl_code kl_job_dir_check_spec(kl_disk *disk, const char *folder, const kl_spec *spec, kl_error *err) {
    kl_spec *stored;
    kl_code rc = kl_job_dir_read_spec(disk, folder, &stored, err);
    if (stored && kl_spec_match(stored, spec->text, err)) rc = kl_job_dir_explain_conflict(folder, err);
    kl_spec_free(stored);
    return rc;
}

bool kl_status_is_live(const json_t *status) {
    const char *state = kl_json_get_text(status, "state");
    return !strcmp(state, "running") || !strcmp(state, "paused");
}

bool kl_job_dir_is_done(kl_disk *disk, const char *folder) {
    return exists(disk, folder, KL_RESULT_FILE) && exists(disk, folder, KL_MODEL_FILE);
}

kl_path kl_job_dir_epoch_path(const char *folder, uint32_t epoch) {
    return kl_path_of("%s/epochs/%06u.json", folder, epoch);
}

kl_code kl_job_dir_last_epoch(kl_disk *disk, const char *folder, uint32_t *epoch, kl_error *err) {
    kl_strings names = {0};
    kl_code rc = disk->list(disk, kl_path_of("%s/epochs", folder).text, &names, err);
    *epoch = 0;
    for (size_t i = 0; i < names.count; i++) {
        char *end;
        uint32_t number = (uint32_t)strtoul(names.at[i], &end, 10);
        if (!strcmp(end, ".json")) *epoch = KL_MAX(*epoch, number);
    }
    kl_strings_free(&names);
    return rc == KL_ENOTFOUND ? KL_OK : rc;
}

kl_code kl_job_dir_write_epoch(kl_disk *disk, const char *folder, uint32_t epoch, const json_t *record,
                               kl_error *err) {
    if (disk->make_folder(disk, kl_path_of("%s/epochs", folder).text, err)) return err->code;
    return kl_fs_write_json(disk, kl_job_dir_epoch_path(folder, epoch).text, record, true, err);
}
