#include "master/process.h"

#include <errno.h>
#include <stdlib.h>
#include <unistd.h>

#include "base/clock.h"
#include "base/hash.h"
#include "base/system_info.h"
#include "checkpoint/model_integrity.h"
#include "job/job_dir.h"
#include "job/job_lock.h"
#include "net/loop.h"
#include "store/election.h"

enum { RETRY_MS = 200, COMPLAINT_MS = 10000 };

/* One try at being master, from the election to the end of the term. */
typedef struct {
    const kl_master_options *options;
    kl_master_config config;
    kl_storage storage;
    uint32_t least_term;
    bool over; /* No further try is needed. */
    kl_loop *loop;
    kl_election *election;
    kl_master *master;
    kl_recorder *recorder;
    kl_usage_meter meter;
} master_process;

static kl_code win(master_process *t, kl_error *err) {
    kl_code said = KL_OK;
    for (uint64_t said_ms = 0;;) {
        uint32_t last_term;
        if (kl_job_dir_check_id(&t->storage, t->config.self.job_id, err)) return err->code;
        t->over = *t->options->stop || kl_job_dir_is_done(&t->storage);
        if (t->over) return KL_OK;
        if (kl_master_last_term(&t->storage, &last_term, err)) return err->code;
        kl_code rc = kl_election_try(t->election, &t->config.self, KL_MAX(last_term, t->least_term), err);
        *t->options->ready = !rc || rc == KL_EAGAIN;
        /* The last master may have left because it finished the job. */
        if (!rc) t->over = kl_job_dir_is_done(&t->storage);
        if (rc != KL_EAGAIN && rc != KL_EUNAVAILABLE) return rc;
        if (rc != said || (rc == KL_EUNAVAILABLE && kl_now_ms() - said_ms > COMPLAINT_MS)) {
            kl_logf(&t->options->log, "%s%s", err->text, rc == KL_EAGAIN ? "" : "; still trying");
            said = rc;
            said_ms = kl_now_ms();
        }
        if (rc == KL_EUNAVAILABLE) kl_sleep_ms(RETRY_MS);
        while (rc == KL_EAGAIN && kl_storage_is_remote(&t->storage) && !*t->options->stop &&
               kl_election_leader_answers(t->election))
            continue;
    }
}

static kl_history_update update(master_process *t) {
    return kl_master_history_update(t->master,
                                    (kl_process_facts){t->options->url, kl_recorder_kept_step(t->recorder),
                                                       kl_usage_read(&t->meter, kl_now_us())});
}

/* Failures are ignored, because the outcome is also returned. */
static void write_last_status(master_process *t) {
    json_t *status = kl_master_status(t->master);
    kl_error ignored;
    if (status) kl_storage_put_json(&t->storage, KL_STATUS_FILE, status, KL_PUT_REPORT, &ignored);
    kl_recorder_finish(t->recorder, update(t), status);
    json_decref(status);
}

static kl_code lead(master_process *t, kl_error *err) {
    kl_job_dir_sweep_reports(t->config.folder);
    if (kl_master_open(kl_loop_io(t->loop), &t->storage, &t->config, &t->master, err)) return err->code;
    if (kl_recorder_open(&t->storage, t->config.self.term, &t->options->log, &t->recorder, err))
        return err->code;
    const kl_master_end *end = kl_master_outcome(t->master);
    while (end->fate == KL_MASTER_WORKING && !kl_election_is_lost(t->election)) {
        kl_recorder_offer(t->recorder, update(t), kl_now_us());
        kl_loop_turn(t->loop, kl_master_machine(t->master));
        if (*t->options->stop)
            (*t->options->stop == SIGTERM ? kl_master_hand_over : kl_master_stop)(t->master);
    }
    kl_loop_stop(t->loop); /* It waits for the I/O tasks, so none can overwrite the last status. */
    t->over = end->fate != KL_MASTER_WORKING && end->fate != KL_MASTER_SUPERSEDED;
    /* A successor or a preemption may be waiting, so this last write does not wait for the disk. */
    if (t->over) kl_control_write(&t->storage, kl_master_control(t->master), KL_PUT_REPORT, &(kl_error){0});
    t->least_term = KL_MAX(end->term_seen, t->config.self.term);
    if (end->fate == KL_MASTER_HANDED_OVER)
        kl_logf(&t->options->log, "master %u hands over", t->config.pid);
    else if (t->over)
        write_last_status(t);
    else
        kl_logf(&t->options->log, "this master's term is over: a later one has begun");
    if (end->fate != KL_MASTER_FAILED) return KL_OK;
    *err = end->err;
    return err->code;
}

static kl_code try_once(master_process *t, kl_error *err) {
    const kl_master_options *options = t->options;
    kl_leader *self = &t->config.self;
    self->id = kl_random_id();
    t->election = NULL;
    t->master = NULL;
    t->recorder = NULL;
    kl_access access;
    if (kl_job_dir_check_id(&t->storage, self->job_id, err) ||
        kl_access_of_job(t->config.folder, self->job_id, true, &access, err))
        return err->code;
    kl_code rc = kl_loop_open(&options->log, &t->loop, err);
    if (!rc) kl_loop_set_access(t->loop, &access);
    if (!rc) kl_loop_set_storage(t->loop, &t->storage);
    if (!rc)
        rc = kl_loop_listen(t->loop, options->listen, options->advertise, self->address, sizeof self->address,
                            err);
    if (!rc) rc = kl_election_open(options->store, &t->storage, &options->log, &t->election, err);
    if (!rc) rc = win(t, err);
    if (!rc && !t->over) rc = lead(t, err);
    kl_loop_close(t->loop);
    kl_recorder_close(t->recorder);
    kl_master_close(t->master);
    kl_election_close(t->election);
    return rc;
}

kl_code kl_master_serve(const kl_master_options *options, kl_error *err) {
    kl_host_name host = kl_this_host();
    kl_path folder;
    master_process t = {.options = options,
                        .config = {.folder = folder.text,
                                   .host = host.text,
                                   .pid = (uint32_t)getpid(),
                                   .supervised = kl_this_launch(),
                                   .policy = options->policy}};
    if (kl_storage_open(&t.storage, options->folder, err) ||
        kl_job_dir_create(&t.storage, &t.config.self.job_id, err))
        return err->code;
    folder = t.storage.url;
    if (!kl_storage_is_remote(&t.storage) && !realpath(options->folder, folder.text))
        return kl_fail(err, KL_EIO, errno, "resolve %s", options->folder);
    if (kl_storage_open(&t.storage, folder.text, err)) return err->code;
    kl_folder_lock lock = {0}; /* A supervisor holds the lock for its own master. */
    kl_code rc = kl_this_launch() ? KL_OK : kl_job_lock(options->folder, true, &lock, err);
    if (!rc && !t.config.supervised) rc = kl_model_repair(&t.storage, &options->log, err);
    kl_job_dir_guard(&t.storage, t.config.self.job_id);
    while (!rc && !t.over) rc = try_once(&t, err);
    /* With no supervisor, nobody else would drop the uploads that killed processes left. */
    if (!rc && !t.config.supervised && kl_storage_is_remote(&t.storage) && kl_job_dir_is_done(&t.storage))
        kl_job_dir_sweep(folder.text);
    kl_job_unlock(&lock);
    return rc;
}
