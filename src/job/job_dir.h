/* job_dir.h: the job's folder, which every process of a job can reach. docs/formats.md lists its files. */
#ifndef KL_JOB_JOB_DIR_H
#define KL_JOB_JOB_DIR_H

#include "job/spec.h"
#include "storage/storage.h"

#define KL_SPEC_FILE "spec.json"
#define KL_MODEL_FILE "model.safetensors"
#define KL_RESULT_FILE "result.json"
#define KL_CURVES_FILE "curves.json"
#define KL_PLAN_FILE "plan.json"
#define KL_STRATEGY_FILE "strategy.copy.json"
#define KL_CONTROL_FILE "control.json"
#define KL_STATUS_FILE "status.json"
#define KL_HISTORY_FILE "history.jsonl"
#define KL_CHECKPOINTS_FOLDER "checkpoints"
#define KL_VALIDATION_FOLDER "validation"
#define KL_TENSORBOARD_FOLDER "tensorboard"
#define KL_TOKEN_FILE "page.token"

/* Makes the folder and the job's id, unless they exist, and proves that it can be written. */
kl_code kl_job_dir_create(kl_storage *storage, uint64_t *job_id, kl_error *err);
/* KL_ENOTFOUND if the folder holds no job. */
kl_code kl_job_dir_id(kl_storage *storage, uint64_t *job_id, kl_error *err);
/* KL_EFAILED if the folder no longer holds that job. */
kl_code kl_job_dir_check_id(kl_storage *storage, uint64_t job_id, kl_error *err);
/* From now on every change to the storage first passes that check. Users delete the folder of a running job
 * and start another under the same path, which the first must then leave alone. */
void kl_job_dir_guard(kl_storage *storage, uint64_t job_id);

/* The caller owns *out, which is NULL if no worker has declared the job yet. KL_ECORRUPT if the job has
 * trained, and its spec is gone: nothing then says what it was trained on. */
kl_code kl_job_dir_read_spec(kl_storage *storage, kl_spec **out, kl_error *err);
kl_code kl_job_dir_write_spec(kl_storage *storage, const kl_spec *spec, kl_error *err);
/* KL_ECONFLICT, with the differences and the remedy, if the folder's job is another than `spec`. */
kl_code kl_job_dir_check_spec(kl_storage *storage, const kl_spec *spec, kl_error *err);
/* Adds the folder and the remedy to an error of kl_spec_match. */
kl_code kl_job_dir_explain_conflict(const char *folder, kl_error *err);

/* Whether a status is that of a job whose processes are meant to be there: it is running, or paused. */
bool kl_status_is_live(const json_t *status);

/* Whether the model and the result are both there. */
bool kl_job_dir_is_done(kl_storage *storage);

/* Epochs count from 1. The caller owns *record, which is NULL on failure. */
kl_code kl_job_dir_read_epoch(kl_storage *storage, uint32_t epoch, json_t **record, kl_error *err);
kl_code kl_job_dir_write_epoch(kl_storage *storage, uint32_t epoch, const json_t *record, kl_error *err);
/* Gives the last epoch that has a record, or 0. */
kl_code kl_job_dir_last_epoch(kl_storage *storage, uint32_t *epoch, kl_error *err);

/* Whether this machine has both folders, and they are two with the same job in them. A copy has the job's id
 * and secret, and the address of its master, so nothing else tells it from the original. */
bool kl_job_dir_is_copy(kl_storage *storage, const char *original);
/* For the holder of the lock, with no process running: removes the temporary files or the
 * unfinished uploads that killed ones left. */
void kl_job_dir_sweep(const char *folder);
/* For a new master: only those of the reports that are rewritten all the time. An earlier master may still be
 * alive, and can lose one of these without harm. */
void kl_job_dir_sweep_reports(const char *folder);

#endif
