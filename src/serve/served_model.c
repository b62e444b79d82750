#include "serve/served_model.h"

#include <sys/stat.h>

#include "base/clock.h"
#include "base/json.h"
#include "job/job_dir.h"
#include "storage/storage.h"

enum {
    SETTLE_MS =
        40, /* A change must last this long, so that a job's model and its result are both in place. */
    WRITER_MS = 5000, /* A file that stays open for writing, but unchanged, is taken after this long. */
    REMOTE_MS = 5000, /* A bucket is asked this often. */
};

static uint64_t stamp_file(const char *path, uint64_t stamp) {
    struct stat info = {0};
    stat(path, &info);
    int64_t facts[] = {(int64_t)info.st_dev, (int64_t)info.st_ino, info.st_size,        info.st_mtim.tv_sec,
                       info.st_mtim.tv_nsec, info.st_ctim.tv_sec,  info.st_ctim.tv_nsec};
    return kl_hash(facts, sizeof facts, stamp);
}

/* A model is verified by its job's result, so a new result may make a refused one sound. */
static uint64_t stamp_local(const char *path) {
    kl_path file = kl_model_file_at(path);
    const char *slash = strrchr(file.text, '/');
    kl_path result = kl_path_of("%.*s" KL_RESULT_FILE, slash ? (int)(slash + 1 - file.text) : 0, file.text);
    return stamp_file(result.text, stamp_file(file.text, 0));
}

static kl_code stamp_object(const char *folder, const char *key, uint64_t *stamp, kl_error *err) {
    kl_storage storage;
    kl_buf none = {0};
    uint64_t size_bytes, version = 0;
    if (kl_storage_open(&storage, folder, err)) return err->code;
    storage.is_impatient = true;
    kl_code rc = kl_storage_get_versioned(&storage, key, 0, 1, &none, &size_bytes, &version, err);
    kl_buf_free(&none);
    *stamp = kl_derive(*stamp, version);
    return rc == KL_ENOTFOUND ? KL_OK : rc;
}

/* While the bucket does not answer, the model counts as unchanged. */
static uint64_t stamp_remote(const kl_served_model *model) {
    const char *name = strrchr(model->path, '/') + 1, *dot = strrchr(name, '.');
    bool is_file = dot && !strcmp(dot, ".safetensors");
    kl_path folder = kl_path_of(
        "%.*s", (int)(is_file ? name - 1 - model->path : (ptrdiff_t)strlen(model->path)), model->path);
    uint64_t stamp = 0;
    kl_error err;
    if (!stamp_object(folder.text, is_file ? name : KL_MODEL_FILE, &stamp, &err) &&
        !stamp_object(folder.text, KL_RESULT_FILE, &stamp, &err))
        return stamp;
    kl_logf(&model->log, "warning: cannot look for a newer model: %s", err.text);
    return model->tried;
}

static uint64_t stamp(const kl_served_model *model) {
    return kl_is_bucket_url(model->path) ? stamp_remote(model) : stamp_local(model->path);
}

static void count_load(kl_served_model *model) {
    model->loaded_s = kl_wall_us() / 1000000;
    model->loads++;
}

kl_code kl_served_model_open(kl_served_model *model, const char *path, const kl_log *log, kl_error *err) {
    *model = (kl_served_model){.path = path, .log = *log};
    pthread_mutex_init(&model->lock, NULL);
    model->tried = model->seen = stamp(model);
    if (kl_model_version_open(path, true, log, &model->current, err)) return err->code;
    count_load(model);
    return KL_OK;
}

void kl_served_model_close(kl_served_model *model) {
    kl_model_version_close(model->current);
    pthread_mutex_destroy(&model->lock);
}

kl_model_version *kl_served_model_acquire(kl_served_model *model) {
    pthread_mutex_lock(&model->lock);
    kl_model_version *version = model->current;
    version->users++;
    pthread_mutex_unlock(&model->lock);
    return version;
}

static void tell_new_inputs(const kl_served_model *model, const kl_predictor *fresh) {
    for (const kl_column *c = fresh->columns.list.at; c < fresh->columns.list.at + fresh->columns.list.count;
         c++)
        if (kl_column_is_input(c) && !kl_predictor_reads(model->current->predictor, c->name))
            kl_logf(&model->log, "warning: the new model has the input '%s', which requests must now have",
                    c->name);
}

static void replace(kl_served_model *model, kl_model_version *version) {
    tell_new_inputs(model, version->predictor);
    pthread_mutex_lock(&model->lock);
    KL_SWAP(model->current, version);
    pthread_mutex_unlock(&model->lock);
    while (version->users) kl_sleep_ms(1);
    kl_model_version_close(version);
    count_load(model);
    kl_logf(&model->log, "serving the new model in %s", model->path);
}

kl_code kl_served_model_refresh(kl_served_model *model, kl_error *err) {
    if (kl_model_version_yield(model->current, err))
        return kl_wrap(err, "the model's file is being overwritten");
    if (kl_now_ms() < model->next_look_ms) return KL_OK;
    uint64_t found = stamp(model), now_ms = kl_now_ms();
    if (kl_is_bucket_url(model->path) && found == model->seen) model->next_look_ms = now_ms + REMOTE_MS;
    if (found != model->seen) model->seen = found, model->seen_ms = now_ms;
    if (found == model->tried || now_ms - model->seen_ms < SETTLE_MS) return KL_OK;
    kl_model_version *version;
    kl_error problem;
    kl_code rc = kl_model_version_open(model->path, now_ms - model->seen_ms > WRITER_MS, &model->log,
                                       &version, &problem);
    if (rc == KL_EAGAIN || stamp(model) != found) {
        kl_model_version_close(version);
        return KL_OK;
    }
    if (rc != KL_EUNAVAILABLE) model->tried = found;
    if (!rc) {
        replace(model, version);
    } else {
        model->refusals++;
        kl_logf(&model->log, "warning: keeping the model in use: %s", problem.text);
    }
    return KL_OK;
}
