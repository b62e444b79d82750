#include "store/leader_watch.h"

#include <errno.h>
#include <stdlib.h>
#include <string.h>

#include "base/clock.h"
#include "base/thread.h"
#include "job/job_dir.h"
#include "job/job_lock.h"
#include "proto/master_query.h"
#include "store/leader_record.h"

enum { WATCH_MS = 2500, RETRY_MS = 200, FIRST_COMPLAINT_MS = 5000 };
/* A bucket is read only while the master has not answered a heartbeat for this long. The reads slow down once
 * that has lasted. */
enum { ANSWER_MS = 700, FAST_POLL_MS = 100, SLOW_POLL_MS = 1000, FAST_POLLING_MS = 10000 };
enum { ABSENCE_CACHE_MS = 65000 }; /* NFS remembers that a file is absent for up to a minute by default. */
/* These count failed connections to one master. One is tried at each heartbeat. */
enum { FIRST_COMPLAINT_CALLS = 25, CALLS_PER_COMPLAINT = 300 };

struct kl_leader_watch {
    kl_machine heartbeat_machine; /* This comes first, so that its pointer can be cast to the watch. */
    kl_loop *heartbeat_loop, *member_loop;
    kl_conn *conn;
    uint64_t member_id, heartbeat_master, heartbeat_us, failed_calls;
    kl_usage_meter meter;
    kl_store *store; /* It is NULL if the job's bucket is its store. */
    kl_storage bucket;
    kl_claim_view masters;
    _Atomic uint64_t
        answered_ms; /* When a master in a bucket last answered a heartbeat, or 0 if it hung up. */
    uint64_t end_check_us;
    kl_log log;
    /* These say whether the user named the job's folder, or gave it a name in the store. With neither, a
     * finished job in the store may be somebody else's. */
    bool own_folder, own_name;
    bool is_embedded;
    uint64_t unseen_ms;   /* This is when a live master's folder first seemed absent, or 0. */
    uint64_t ignored_job; /* This finished job has been logged as not being ours. */
    kl_thread finder, heartbeat_thread;

    pthread_mutex_t mutex; /* This guards `state`. */
    kl_leader_state state;
    atomic_bool changed;
};

static void begin_update(kl_leader_watch *self) { pthread_mutex_lock(&self->mutex); }

static void end_update(kl_leader_watch *self) {
    self->changed = true;
    pthread_mutex_unlock(&self->mutex);
    if (self->member_loop) kl_loop_wake(self->member_loop);
}

static kl_leader_state current_state(kl_leader_watch *self) {
    pthread_mutex_lock(&self->mutex);
    kl_leader_state state = self->state;
    pthread_mutex_unlock(&self->mutex);
    return state;
}

bool kl_leader_watch_poll(kl_leader_watch *self, kl_leader_state *state) {
    if (!self->changed) return false;
    self->changed = false;
    *state = current_state(self);
    if (self->member_loop && state->leader.id) kl_loop_set_access(self->member_loop, &state->access);
    return true;
}

/* Returns KL_ENOTFOUND if the folder seems to hold no job. */
static kl_code check_folder(kl_storage *storage, const kl_leader_record *master, kl_access *access,
                            kl_error *err) {
    const char *folder = storage->url.text;
    uint64_t id;
    kl_code rc = kl_job_dir_id(storage, &id, err);
    if (rc && kl_storage_is_remote(storage)) return rc;
    if (rc)
        return kl_fail(err, rc == KL_ENOTFOUND ? rc : KL_EINVAL, 0,
                       "the master's job folder, %s, must be shared with this machine (%s): mount it, and "
                       "name it with --out",
                       master->folder.text, err->text);
    if (id != master->leader.job_id || kl_job_dir_is_copy(storage, master->folder.text))
        return kl_fail(err, KL_ECONFLICT, 0,
                       "%s is not the folder of the job that the store names (%s): check --out and --store",
                       folder, master->folder.text);
    return kl_access_of_job(folder, id, false, access, err);
}

/* A mismatch with the leader record is an error only if that master is alive, since a dead one may have left
 * the record behind. */
static bool is_alive(const kl_leader *leader) {
    json_t *status;
    kl_error err;
    kl_code rc = kl_ask(&(kl_access){.job_id = leader->job_id}, leader->address, leader->id,
                        &(kl_message){.type = KL_QUERY}, 1000, &status, &err);
    json_decref(status);
    return !rc || rc == KL_ECONFLICT;
}

static void report_failure(kl_leader_watch *self, const kl_error *cause) {
    begin_update(self);
    self->state.err = *cause;
    end_update(self);
}

/* On NFS, a process that looked before the master wrote may still see an empty folder for a while. */
static bool may_yet_appear(kl_leader_watch *self, const kl_error *cause) {
    if (!self->unseen_ms) {
        self->unseen_ms = kl_now_ms();
        kl_logf(&self->log, "%s; waiting %d s, in case the file system is behind", cause->text,
                ABSENCE_CACHE_MS / 1000);
    }
    return kl_now_ms() - self->unseen_ms < ABSENCE_CACHE_MS;
}

/* Returns whether the record is of a finished job that this process has no reason to take for its own. */
static bool is_unrelated_finished_job(kl_leader_watch *self, const kl_leader_record *job) {
    if (self->own_folder || self->own_name || job->leader.job_id == self->state.leader.job_id ||
        !kl_job_is_done_in(job->folder.text, job->leader.job_id))
        return false;
    if (self->ignored_job != job->leader.job_id)
        kl_logf(&self->log,
                "the last job in this store, in %s, is done: waiting for a new one's master. If that job is "
                "this process's own, name its folder with --out or KILTER_OUT",
                job->folder.text);
    self->ignored_job = job->leader.job_id;
    return true;
}

static void announce(kl_leader_watch *self, const kl_leader_record *master) {
    kl_storage storage = self->state.storage;
    kl_access access;
    kl_error err;
    if (!self->own_folder && kl_storage_open(&storage, master->folder.text, &err)) return;
    bool record_was_copied = self->is_embedded && kl_job_dir_is_copy(&storage, master->folder.text);
    if (record_was_copied || is_unrelated_finished_job(self, master)) return;
    kl_storage polled = kl_storage_impatient(&storage, &self->finder.stopping);
    kl_code rc = check_folder(&polled, master, &access, &err);
    if (rc == KL_EUNAVAILABLE) return;
    if (rc) {
        if (!is_alive(&master->leader) || (rc == KL_ENOTFOUND && may_yet_appear(self, &err))) return;
        if (err.code == KL_ENOTFOUND) err.code = KL_EINVAL;
        report_failure(self, &err);
        return;
    }
    self->unseen_ms = 0;
    begin_update(self);
    self->state.leader = master->leader;
    self->state.access = access;
    if (!self->own_folder) self->state.storage = storage;
    end_update(self);
}

/* A process that was given no folder, and starts after the job has ended, learns that from the last master's
 * record. */
static kl_code check_if_finished(kl_leader_watch *self, kl_error *err) {
    kl_leader_record last;
    if (self->own_folder || self->state.leader.id) return KL_OK;
    if (kl_leader_record_get(self->store, KL_LAST_KEY, &last, err)) return err->code;
    if (!last.revision || is_unrelated_finished_job(self, &last) || !self->own_name ||
        !kl_job_is_done_in(last.folder.text, last.leader.job_id))
        return KL_OK;
    kl_logf(&self->log, "the job of this name, in %s, is done already", last.folder.text);
    begin_update(self);
    self->state.done = !kl_storage_open(&self->state.storage, last.folder.text, err);
    end_update(self);
    return KL_OK;
}

static kl_code find_once(kl_leader_watch *self, bool *has_master, kl_error *err) {
    kl_leader_record master;
    if (kl_leader_record_get(self->store, KL_LEADER_KEY, &master, err)) return err->code;
    if (!*master.folder.text) master.folder = self->state.storage.url; /* A relay does not give the path. */
    *has_master = master.leader.term;
    if (*has_master && master.leader.id != self->state.leader.id)
        announce(self, &master);
    else if (check_if_finished(self, err))
        return err->code;
    kl_code rc = kl_store_watch(self->store, KL_LEADER_KEY, master.revision, WATCH_MS, err);
    return rc == KL_EAGAIN ? KL_OK : rc;
}

static kl_code find_in_bucket(kl_leader_watch *self, uint64_t *needed_since_ms, bool *has_master,
                              kl_error *err) {
    *has_master = kl_now_ms() - self->answered_ms < ANSWER_MS;
    if (*has_master || current_state(self).done) {
        kl_thread_rest(&self->finder, KL_HEARTBEAT_US / 1000);
        *needed_since_ms = kl_now_ms();
        return KL_OK;
    }
    uint64_t job_id;
    kl_code rc = self->masters.number ? KL_OK : kl_job_dir_id(&self->bucket, &job_id, err);
    if (!rc && !self->masters.number) self->masters = kl_job_masters_view(&self->bucket, job_id);
    if (!rc) rc = kl_claim_view_advance(&self->masters, err);
    /* A process that has never read the bucket has the wrong key or the like, which waiting will not cure. */
    if (rc == KL_EIO && !self->masters.storage) return err->code = KL_EINVAL;
    if (rc && rc != KL_ENOTFOUND) return rc;
    kl_leader_record master;
    kl_leader_record_from_json(kl_claim_view_value(&self->masters), &master);
    if (master.leader.id && master.leader.id != self->state.leader.id) announce(self, &master);
    *has_master = self->state.leader.id; /* The heartbeats' thread reports one that cannot be reached. */
    kl_thread_rest(&self->finder,
                   kl_now_ms() - *needed_since_ms < FAST_POLLING_MS ? FAST_POLL_MS : SLOW_POLL_MS);
    return KL_OK;
}

static void *find(void *context) {
    kl_leader_watch *self = context;
    uint64_t healthy_ms = kl_now_ms(), patience_ms = FIRST_COMPLAINT_MS, needed_since_ms = healthy_ms;
    while (!self->finder.stopping) {
        kl_error err;
        bool has_master = false;
        kl_code rc = self->store ? find_once(self, &has_master, &err)
                                 : find_in_bucket(self, &needed_since_ms, &has_master, &err);
        /* Waiting will not cure a wrong password or the like. */
        if (rc == KL_EINVAL && !self->state.leader.id) report_failure(self, &err);
        if (rc == KL_ENOMEM || (rc && err.os_errno == EMFILE)) report_failure(self, &err);
        if (rc && !kl_thread_rest(&self->finder, RETRY_MS)) break;
        /* If the store is down but a master is known, that master logs the outage for the whole job. */
        if (rc ? self->state.leader.id : has_master || current_state(self).done) {
            healthy_ms = kl_now_ms();
            patience_ms = FIRST_COMPLAINT_MS;
        } else if (kl_now_ms() - healthy_ms >= (rc ? patience_ms - FIRST_COMPLAINT_MS : patience_ms)) {
            kl_logf(&self->log, "%s; still trying", rc ? err.text : "the store names no master");
            patience_ms *= 2;
        }
    }
    return NULL;
}

static void on_receive(kl_machine *machine, kl_conn *conn, const kl_frame *frame) {
    (void)conn, (void)frame;
    ((kl_leader_watch *)machine)->answered_ms = kl_now_ms();
}

static void on_closed(kl_machine *machine, kl_conn *conn, int cause) {
    (void)conn;
    kl_leader_watch *self = (kl_leader_watch *)machine;
    kl_leader_state state = current_state(self);
    kl_error err;
    self->conn = NULL;
    if (atomic_exchange(&self->answered_ms, 0) && !self->store) sem_post(&self->finder.wake);
    if (state.done || state.leader.id != self->heartbeat_master) return;
    if (kl_access_is_refusal(cause, &err)) {
        kl_error_prefix(&err, "the master at %s", state.leader.address);
        report_failure(self, &err);
    } else if (cause != ECONNRESET && ++self->failed_calls % CALLS_PER_COMPLAINT == FIRST_COMPLAINT_CALLS) {
        kl_logf(&self->log,
                "cannot reach the master at %s (%s): if it is running, check its --advertise; still trying",
                state.leader.address, cause == ESTALE ? "another job is there" : strerror(cause));
    }
}

/* Once a master is known, another job that has since finished in its folder does not count. */
static bool has_ended(kl_leader_watch *self, const kl_leader_state *state, uint64_t now_us) {
    if (!*state->storage.url.text || now_us < self->end_check_us) return false;
    kl_storage storage = kl_storage_impatient(&state->storage, &self->heartbeat_thread.stopping);
    bool is_done =
        kl_job_dir_is_done(&storage) &&
        (!state->leader.id || !kl_job_dir_check_id(&storage, state->leader.job_id, &(kl_error){0}));
    if (kl_storage_is_remote(&storage)) self->end_check_us = kl_now_us() + (uint64_t)SLOW_POLL_MS * 1000;
    return is_done;
}

static void on_tick(kl_machine *machine) {
    kl_leader_watch *self = (kl_leader_watch *)machine;
    kl_io *io = kl_loop_io(self->heartbeat_loop);
    if (io->now_us < self->heartbeat_us) return;
    self->heartbeat_us = io->now_us + KL_HEARTBEAT_US;
    kl_leader_state state = current_state(self);
    /* Only a master in a bucket answers heartbeats, so a dead connection may pass for a live one. One on
     * which nothing has moved for long is simply made again. */
    if (self->conn && (self->heartbeat_master != state.leader.id ||
                       io->now_us - self->conn->moved_us > (uint64_t)300 * KL_HEARTBEAT_US)) {
        io->close(io, self->conn);
        self->conn = NULL;
    }
    if (!self->conn && !state.done && has_ended(self, &state, io->now_us)) {
        begin_update(self);
        self->state.done = true;
        end_update(self);
    }
    if (self->answered_ms) self->end_check_us = 0; /* A master that hangs up may have finished the job. */
    if (self->heartbeat_master != state.leader.id) {
        kl_loop_set_access(self->heartbeat_loop, &state.access);
        self->failed_calls = 0;
    }
    if (!self->conn && state.leader.id && !state.done) self->conn = io->connect(io, state.leader.address);
    self->heartbeat_master = state.leader.id;
    kl_usage usage = kl_usage_read(&self->meter, kl_now_us());
    if (self->conn)
        kl_send(io, self->conn, &(kl_message){KL_HEARTBEAT, .usage = usage, .id = self->member_id}, NULL);
}

static void *heartbeat(void *context) {
    kl_leader_watch *self = context;
    on_tick(&self->heartbeat_machine);
    while (!self->heartbeat_thread.stopping) kl_loop_turn(self->heartbeat_loop, &self->heartbeat_machine);
    return NULL;
}

kl_code kl_leader_watch_open(const char *url, const char *folder, uint64_t member_id, kl_loop *loop,
                             const kl_log *log, kl_leader_watch **out, kl_error *err) {
    *out = NULL;
    if (!url && !folder)
        return kl_fail(err, KL_EINVAL, 0,
                       "no job to join: name its folder (--out) or its store (--store), or use `kilter run`");
    kl_leader_watch *self = calloc(1, sizeof *self);
    if (!self) return kl_fail_memory(err);
    self->heartbeat_machine = (kl_machine){.receive = on_receive, .closed = on_closed, .tick = on_tick};
    self->member_id = member_id;
    self->member_loop = loop;
    self->log = *log;
    self->own_folder = folder;
    self->own_name = kl_url_identifies_job(url);
    self->is_embedded = !url;
    pthread_mutex_init(&self->mutex, NULL);
    kl_code rc = folder ? kl_storage_open(&self->state.storage, folder, err) : KL_OK;
    self->bucket = kl_storage_impatient(&self->state.storage, &self->finder.stopping);
    if (rc || kl_access_from_environment(&self->state.access, err) ||
        ((url || !kl_is_bucket_url(folder)) &&
         kl_store_open(url, folder, KL_DEFAULT_JOB_NAME, &self->store, err)) ||
        kl_loop_open(NULL, &self->heartbeat_loop, err) || kl_thread_start(&self->finder, find, self, err) ||
        kl_thread_start(&self->heartbeat_thread, heartbeat, self, err)) {
        kl_leader_watch_close(self);
        return kl_error_code(err);
    }
    *out = self;
    return KL_OK;
}

void kl_leader_watch_close(kl_leader_watch *self) {
    if (!self) return;
    kl_thread_tell_to_stop(&self->finder);
    kl_thread_tell_to_stop(&self->heartbeat_thread);
    if (self->store) kl_store_interrupt(self->store);
    if (self->heartbeat_loop) kl_loop_wake(self->heartbeat_loop);
    kl_thread_join(&self->heartbeat_thread); /* It may wake the finder, so it ends first. */
    kl_thread_join(&self->finder);
    kl_loop_close(self->heartbeat_loop);
    kl_store_close(self->store);
    kl_claim_view_free(&self->masters);
    pthread_mutex_destroy(&self->mutex);
    free(self);
}

kl_code kl_leader_watch_find_folder(const char *url, const kl_log *log, kl_path *folder, kl_error *err) {
    kl_leader_watch *self;
    kl_leader_state state = {0};
    if (kl_leader_watch_open(url, NULL, 0, NULL, log, &self, err)) return kl_error_code(err);
    while (!kl_leader_watch_poll(self, &state)) kl_sleep_ms(KL_TICK_US / 1000);
    kl_leader_watch_close(self);
    *folder = state.storage.url;
    *err = state.err;
    return err->code;
}
