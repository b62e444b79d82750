#include "monitor/recorder.h"

#include <stdlib.h>

#include "base/clock.h"
#include "base/json.h"
#include "base/thread.h"
#include "job/job_dir.h"
#include "monitor/history.h"
#include "monitor/tensorboard.h"

enum { OFFER_US = 200000, MANY_LOSSES = 512, REST_MS = 60000, BUCKET_SAVE_MS = 10000 };

struct kl_recorder {
    kl_storage *storage;
    uint32_t term;
    const kl_log *log;
    kl_thread thread;
    uint64_t offered_us;
    _Atomic int64_t kept_step;

    /* While `busy` is set, only the thread may touch the fields below. */
    atomic_bool busy;
    json_t *status;
    int64_t step;
    kl_buf losses;
    kl_history history;
    kl_tensorboard board;
    int64_t first_open_epoch;
    uint64_t saved_ms;
    bool complained;
};

static void complain(kl_recorder *r, const kl_error *err) {
    if (!r->complained) kl_logf(r->log, "warning: the job's history will have gaps: %s", err->text);
    r->complained = true;
}

static void take_over(kl_recorder *r) {
    kl_error err;
    if (kl_history_open(&r->history, r->storage->url.text, r->term, &err)) complain(r, &err);
    if (r->history.json && kl_history_save(&r->history, &err)) complain(r, &err);
    if (kl_tensorboard_open(&r->board, r->storage->url.text, &err)) complain(r, &err);
}

/* The job never passes an epoch before its record is written, so a record that is missing for an earlier
 * epoch will not appear later. */
static void add_epochs(kl_recorder *r, double time_s) {
    int64_t current = KL_MIN(kl_history_period(r->status), UINT32_MAX);
    for (int64_t epoch = KL_MAX(kl_json_get_integer(r->history.json, "epoch") + 1, r->first_open_epoch);
         epoch <= current; epoch++) {
        json_t *record;
        kl_error absent;
        if (kl_job_dir_read_epoch(r->storage, (uint32_t)epoch, &record, &absent)) continue;
        kl_tensorboard_add_epoch(&r->board, time_s, record);
        kl_history_add_epoch(&r->history, record);
        json_decref(record);
    }
    r->first_open_epoch = KL_MAX(r->first_open_epoch, current);
}

/* A bucket's requests cost money, so most updates of a job there are only kept in memory. */
static void record(kl_recorder *r, bool is_last) {
    bool saves = is_last || !kl_storage_is_remote(r->storage) || kl_now_ms() - r->saved_ms >= BUCKET_SAVE_MS;
    if (saves && r->history.json && kl_history_is_superseded(&r->history)) kl_history_close(&r->history);
    kl_error err;
    /* These logs are appended to beside the storage, so its guard does not cover them. */
    if (!r->history.json || (saves && kl_job_dir_check_id(r->storage, r->storage->owner, &err) == KL_EFAILED))
        return;
    double time_s = (double)kl_wall_us() / 1e6;
    kl_tensorboard_add_losses(&r->board, time_s, r->step, kl_span_of(&r->losses),
                              kl_json_get_integer(r->status, "total_steps"));
    kl_history_add_losses(&r->history, r->step, kl_span_of(&r->losses));
    kl_history_add_status(&r->history, r->status);
    if (!saves) return;
    r->saved_ms = kl_now_ms();
    add_epochs(r, time_s);
    /* TensorBoard's file is saved first, since a successor looks only for the epochs after the history's
     * last. */
    if (kl_tensorboard_save(&r->board, time_s, &err)) complain(r, &err);
    if (kl_history_save(&r->history, &err)) complain(r, &err);
}

static void *run(void *context) {
    kl_recorder *r = context;
    take_over(r);
    while (kl_thread_rest(&r->thread, REST_MS)) {
        if (!r->busy) continue;
        record(r, false);
        r->kept_step = KL_MAX(r->kept_step, r->step);
        r->busy = false;
    }
    return NULL;
}

kl_code kl_recorder_open(kl_storage *storage, uint32_t term, const kl_log *log, kl_recorder **out,
                         kl_error *err) {
    kl_recorder *r = *out = calloc(1, sizeof *r);
    if (!r) return kl_fail_memory(err);
    r->storage = storage;
    r->term = term;
    r->log = log;
    if (!kl_thread_start(&r->thread, run, r, err)) return KL_OK;
    free(r);
    *out = NULL;
    return kl_error_code(err);
}

static void take(kl_recorder *r, kl_history_update update) {
    json_decref(r->status);
    r->status = json_incref(update.status);
    r->step = update.step;
    if (!kl_buf_assign(&r->losses, update.losses)) kl_buf_free(&r->losses);
}

void kl_recorder_offer(kl_recorder *r, kl_history_update update, uint64_t now_us) {
    if (r->busy || (update.status == r->status && update.step == r->step)) return;
    int64_t unkept = update.step - r->kept_step;
    bool urgent = unkept > (update.trained ? 0 : MANY_LOSSES);
    if (!urgent && now_us - r->offered_us < OFFER_US) return;
    r->offered_us = now_us;
    take(r, update);
    r->busy = true;
    sem_post(&r->thread.wake);
}

int64_t kl_recorder_kept_step(const kl_recorder *r) { return r->kept_step; }

void kl_recorder_finish(kl_recorder *r, kl_history_update update, json_t *status) {
    kl_thread_join(&r->thread);
    update.status = status;
    take(r, update);
    record(r, true);
}

void kl_recorder_close(kl_recorder *r) {
    if (!r) return;
    kl_thread_join(&r->thread);
    kl_history_close(&r->history);
    kl_tensorboard_close(&r->board);
    json_decref(r->status);
    kl_buf_free(&r->losses);
    free(r);
}
