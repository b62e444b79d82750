#include "serve/model_version.h"

#include <fcntl.h>
#include <signal.h>
#include <stdlib.h>
#include <sys/stat.h>
#include <sys/statvfs.h>
#include <unistd.h>

#include "checkpoint/model_reader.h"
#include "job/job_dir.h"

kl_path kl_model_file_at(const char *path) {
    struct stat info;
    return kl_path_of(!stat(path, &info) && S_ISDIR(info.st_mode) ? "%s/" KL_MODEL_FILE : "%s", path);
}

static bool are_finite(const float *values, size_t count) {
    bool finite = true;
    for (size_t i = 0; i < count; i++) finite &= isfinite(values[i]) != 0;
    return finite;
}

/* Outside its job's folder a model has no checksum, so this is all that can show damage to its values. */
static kl_code check_values(const kl_predictor *model, const char *path, kl_error *err) {
    const kl_network *net = &model->network;
    kl_model_tensor rows = {0};
    if (model->keys && kl_model_find(model->file, KL_FEATURE_TABLE ".rows", &rows, err)) return err->code;
    bool sound = are_finite(rows.values, rows.size_bytes / sizeof(float));
    for (uint32_t i = 0; i < net->weight_count; i++)
        sound &= are_finite(net->weights[i].values, kl_weights_count(&net->weights[i]));
    for (size_t i = 0; model->sparse_scaler.used && i < KL_SPARSE_SCALES; i++)
        sound &= isfinite(model->sparse_scaler.sizes[i]) && model->sparse_scaler.sizes[i] > 0;
    for (size_t i = 1; model->keys && i < model->key_count; i++) sound &= model->keys[i - 1] < model->keys[i];
    kl_model_release_pages(model->file);
    if (sound) return KL_OK;
    return kl_fail(err, KL_ECORRUPT, 0, "%s is damaged: a weight is not finite, or its keys are out of order",
                   path);
}

static bool may_be_written(int fd) {
    struct stat file;
    struct statvfs system;
    return fstat(fd, &file) || fstatvfs(fd, &system) ||
           (file.st_mode & (S_IWUSR | S_IWGRP | S_IWOTH) && !(system.f_flag & ST_RDONLY));
}

/* Returns 0 or an errno. The signal that tells of a writer is one that is ignored by default. */
static int take_lease(int fd) {
    return fcntl(fd, F_SETSIG, SIGURG) || fcntl(fd, F_SETLEASE, F_RDLCK) ? errno : 0;
}

static kl_code open_predictor(kl_model_version *v, const char *path, bool impatient, const kl_log *log,
                              kl_error *err) {
    kl_path file = kl_model_file_at(path);
    /* A model in a bucket has no such file, and is mapped from a copy of this process's own. */
    v->lease_fd = open(file.text, O_RDONLY | O_CLOEXEC | O_NONBLOCK);
    int refusal = v->lease_fd < 0 ? 0 : take_lease(v->lease_fd);
    if (refusal == EAGAIN && !impatient) return kl_fail(err, KL_EAGAIN, 0, "%s is being written", file.text);
    if (kl_predictor_open(path, &v->predictor, err)) return kl_error_code(err);
    if (refusal && may_be_written(v->lease_fd)) {
        kl_logf(log,
                "copying %s into memory, as nothing would tell of a process that writes into it; `chmod a-w` "
                "avoids the copy",
                file.text);
        if (kl_model_detach(v->predictor->file, err)) return err->code;
    }
    if (refusal) close(v->lease_fd), v->lease_fd = -1;
    return check_values(v->predictor, path, err);
}

kl_code kl_model_version_open(const char *path, bool impatient, const kl_log *log, kl_model_version **out,
                              kl_error *err) {
    kl_model_version *v = *out = calloc(1, sizeof *v);
    if (!v) return kl_fail_memory(err);
    if (!open_predictor(v, path, impatient, log, err)) return KL_OK;
    kl_model_version_close(v);
    *out = NULL;
    return kl_error_code(err);
}

void kl_model_version_close(kl_model_version *v) {
    if (!v) return;
    kl_predictor_close(v->predictor);
    if (v->lease_fd >= 0) close(v->lease_fd);
    free(v);
}

kl_code kl_model_version_yield(kl_model_version *v, kl_error *err) {
    if (v->lease_fd < 0 || fcntl(v->lease_fd, F_GETLEASE) == F_RDLCK) return KL_OK;
    if (kl_model_detach(v->predictor->file, err)) return err->code;
    close(v->lease_fd);
    v->lease_fd = -1;
    return KL_OK;
}
