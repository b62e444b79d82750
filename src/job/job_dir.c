#include "job/job_dir.h"

#include <fnmatch.h>
#include <stdlib.h>
#include <string.h>
#include <sys/stat.h>

#include "base/hash.h"
#include "base/json.h"

#define ID_FILE "job.json"
#define EPOCHS_FOLDER "epochs"

enum { FORMAT = 1, MOST_SPEC_BYTES = 64 << 20 };

/* A job writes these and deletes from them. It has trained if one of the first TRAINED_NAMES is there. */
enum { TRAINED_NAMES = 4 };
static const char *const own_names[] = {KL_MODEL_FILE, KL_RESULT_FILE, KL_CHECKPOINTS_FOLDER,
                                        EPOCHS_FOLDER, KL_STATUS_FILE, KL_CONTROL_FILE,
                                        KL_SPEC_FILE,  KL_HISTORY_FILE};

/* Gives one of the first `count` of those names that the folder has, or NULL. */
static const char *find_own_name(kl_storage *storage, size_t count) {
    kl_strings names = {0};
    const char *found = NULL;
    kl_storage_list(storage, "", &names, &(kl_error){0});
    for (size_t i = 0; !found && i < count; i++)
        for (size_t n = 0; n < names.count; n++)
            if (!strcmp(names.at[n], own_names[i])) found = own_names[i];
    kl_strings_free(&names);
    return found;
}

kl_code kl_job_dir_id(kl_storage *storage, uint64_t *job_id, kl_error *err) {
    json_t *json;
    if (kl_storage_get_json(storage, ID_FILE, &json, err)) return kl_error_code(err);
    int64_t format = kl_json_get_integer(json, "kilter_format");
    *job_id = kl_json_get_id(json, "id");
    json_decref(json);
    if (format > FORMAT)
        return kl_fail(err, KL_EINVAL, 0, "%s was made by a newer Kilter: upgrade this one",
                       storage->url.text);
    if (format < 1 || !*job_id)
        return kl_fail(err, KL_ECORRUPT, 0, "%s/" ID_FILE " is not Kilter's: choose another --out",
                       storage->url.text);
    return KL_OK;
}

kl_code kl_job_dir_check_id(kl_storage *storage, uint64_t job_id, kl_error *err) {
    uint64_t found;
    kl_code rc = kl_job_dir_id(storage, &found, err);
    if (rc == KL_EIO || rc == KL_ENOMEM || rc == KL_EUNAVAILABLE || (!rc && found == job_id)) return rc;
    return kl_fail(err, KL_EFAILED, 0, "%s %s, so the job that was running in it has ended",
                   storage->url.text, rc ? "has been deleted or moved" : "now holds another job");
}

static kl_code check_owner(kl_storage *storage, kl_error *err) {
    return kl_job_dir_check_id(storage, storage->owner, err);
}

void kl_job_dir_guard(kl_storage *storage, uint64_t job_id) {
    storage->check_owner = check_owner;
    storage->owner = job_id;
}

/* Of several processes that start at once, the first decides the id, and all read it back. */
kl_code kl_job_dir_create(kl_storage *storage, uint64_t *job_id, kl_error *err) {
    /* A job's id in a bucket is never written again, since some servers would replace it. */
    bool is_remote = kl_storage_is_remote(storage);
    kl_code rc = is_remote ? kl_job_dir_id(storage, job_id, err) : KL_ENOTFOUND;
    if (rc != KL_ENOTFOUND) return rc;
    const char *folder = storage->url.text, *used = find_own_name(storage, KL_COUNT(own_names));
    if (used && kl_job_dir_id(storage, job_id, err))
        return kl_fail(err, KL_EINVAL, 0, "%s already holds %s, but no Kilter job: choose another --out",
                       folder, used);
    kl_path text = kl_path_of("{\"kilter_format\": %d, \"id\": \"%016llx\"}\n", FORMAT,
                              (unsigned long long)kl_random_id());
    rc = is_remote ? KL_OK : kl_fs_make_folders(folder, err);
    if (!rc) rc = kl_storage_put(storage, ID_FILE, text.text, strlen(text.text), KL_PUT_IF_ABSENT, err);
    if (rc && rc != KL_ECONFLICT && is_remote) return rc;
    if (rc && rc != KL_ECONFLICT)
        return kl_fail(err, KL_EIO, 0, "cannot write to %s (%s): choose another --out", folder,
                       strerror(err->os_errno));
    return kl_job_dir_id(storage, job_id, err);
}

kl_code kl_job_dir_read_spec(kl_storage *storage, kl_spec **out, kl_error *err) {
    kl_path name = kl_storage_name(storage, KL_SPEC_FILE);
    kl_buf text = {0};
    *out = NULL;
    bool has_trained =
        find_own_name(storage, TRAINED_NAMES); /* The spec is written first, so it is read last. */
    kl_code rc = kl_storage_get(storage, KL_SPEC_FILE, MOST_SPEC_BYTES, &text, err);
    if (rc == KL_ENOTFOUND && has_trained)
        rc = kl_fail(err, KL_ECORRUPT, 0,
                     "%s is missing, so nothing says what the job in that folder was trained on: put it "
                     "back, or choose another --out",
                     name.text);
    kl_write_u8(&text, 0);
    if (!rc && text.failed) rc = kl_fail_memory(err);
    if (!rc && kl_spec_parse((char *)text.data, out, err)) rc = kl_wrap(err, "%s", name.text);
    kl_buf_free(&text);
    return rc == KL_ENOTFOUND ? KL_OK : rc;
}

kl_code kl_job_dir_write_spec(kl_storage *storage, const kl_spec *spec, kl_error *err) {
    return kl_storage_put(storage, KL_SPEC_FILE, spec->text, strlen(spec->text), KL_PUT_DURABLE, err);
}

kl_code kl_job_dir_explain_conflict(const char *folder, kl_error *err) {
    return kl_fail(err, KL_ECONFLICT, 0,
                   "%s holds a different job (%s): use the same data and settings, or another --out", folder,
                   err->text);
}

kl_code kl_job_dir_check_spec(kl_storage *storage, const kl_spec *spec, kl_error *err) {
    kl_spec *stored;
    kl_code rc = kl_job_dir_read_spec(storage, &stored, err);
    if (stored && kl_spec_match(stored, spec->text, err))
        rc = kl_job_dir_explain_conflict(storage->url.text, err);
    if (stored && rc && kl_job_dir_is_done(storage))
        rc =
            kl_fail(err, rc, 0, "%s. A new job can go on from this one's model, with --from %s or start_from",
                    err->text, storage->url.text);
    kl_spec_free(stored);
    return rc;
}

bool kl_status_is_live(const json_t *status) {
    const char *state = kl_json_get_text(status, "state");
    return !strcmp(state, "running") || !strcmp(state, "paused");
}

bool kl_job_dir_is_done(kl_storage *storage) {
    uint64_t size_bytes;
    kl_error ignored;
    return !kl_storage_stat(storage, KL_RESULT_FILE, &size_bytes, &ignored) &&
           !kl_storage_stat(storage, KL_MODEL_FILE, &size_bytes, &ignored);
}

static kl_path epoch_key(uint32_t epoch) { return kl_path_of(EPOCHS_FOLDER "/%06u.json", epoch); }

kl_code kl_job_dir_read_epoch(kl_storage *storage, uint32_t epoch, json_t **record, kl_error *err) {
    return kl_storage_get_json(storage, epoch_key(epoch).text, record, err);
}

kl_code kl_job_dir_write_epoch(kl_storage *storage, uint32_t epoch, const json_t *record, kl_error *err) {
    return kl_storage_put_json(storage, epoch_key(epoch).text, record, KL_PUT_DURABLE, err);
}

kl_code kl_job_dir_last_epoch(kl_storage *storage, uint32_t *epoch, kl_error *err) {
    kl_strings names = {0};
    kl_code rc = kl_storage_list(storage, EPOCHS_FOLDER, &names, err);
    *epoch = 0;
    for (size_t i = 0; i < names.count; i++) {
        char *end;
        uint32_t number = (uint32_t)strtoul(names.at[i], &end, 10);
        if (!strcmp(end, ".json")) *epoch = KL_MAX(*epoch, number);
    }
    kl_strings_free(&names);
    return rc;
}

/* Devices are not compared, since two mounts of one share have different numbers. */
bool kl_job_dir_is_copy(kl_storage *storage, const char *original) {
    struct stat here, there;
    kl_storage other;
    uint64_t job_id;
    kl_error ignored;
    /* A prefix of a bucket has only one name. */
    if (kl_storage_is_remote(storage) || kl_is_bucket_url(original))
        return *original && strcmp(storage->url.text, original) != 0;
    return !stat(storage->url.text, &here) && !stat(original, &there) && here.st_ino != there.st_ino &&
           !kl_job_dir_id(storage, &job_id, &ignored) && !kl_storage_open(&other, original, &ignored) &&
           !kl_job_dir_check_id(&other, job_id, &ignored);
}

static void remove_temporaries(const char *folder, const char *of) {
    kl_strings names = {0};
    kl_error ignored; /* what stays does no harm */
    kl_path pattern = kl_path_of("%s.????????????????.tmp", of);
    kl_fs_list(folder, &names, &ignored);
    for (size_t n = 0; n < names.count; n++)
        if (!fnmatch(pattern.text, names.at[n], 0))
            kl_fs_remove(kl_path_of("%s/%s", folder, names.at[n]).text, &ignored);
    kl_strings_free(&names);
}

void kl_job_dir_sweep(const char *folder) {
    kl_storage bucket;
    if (kl_is_bucket_url(folder) && !kl_storage_open(&bucket, folder, &(kl_error){0})) {
        bucket.is_impatient = true;
        kl_storage_abort_uploads(&bucket, &(kl_error){0}); /* The next sweep tries again. */
        return;
    }
    for (size_t i = 0; i < KL_COUNT(own_names); i++) remove_temporaries(folder, own_names[i]);
    remove_temporaries(folder, ID_FILE);
    remove_temporaries(kl_path_of("%s/" EPOCHS_FOLDER, folder).text, "*.json");
}

void kl_job_dir_sweep_reports(const char *folder) {
    static const char *const reports[] = {KL_CONTROL_FILE, KL_STATUS_FILE, KL_HISTORY_FILE, KL_PLAN_FILE};
    if (kl_is_bucket_url(folder)) return;
    for (size_t i = 0; i < KL_COUNT(reports); i++) remove_temporaries(folder, reports[i]);
}
