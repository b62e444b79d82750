#include "store/leader_watch.h"

#include <errno.h>
#include <stdlib.h>
#include <string.h>

#include "base/clock.h"
#include "base/thread.h"
#include "job/job_dir.h"
#include "proto/master_query.h"
#include "store/leader_record.h"

enum { WATCH_MS = 2500, RETRY_MS = 200, FIRST_COMPLAINT_MS = 5000 };
enum { ABSENCE_CACHE_MS = 65000 }; /* NFS remembers that a file is absent for up to a minute by default. */
/* These count failed connections to one master. One is tried at each heartbeat. */
enum { FIRST_COMPLAINT_CALLS = 25, CALLS_PER_COMPLAINT = 300 };

struct kl_leader_watch {
    kl_machine heartbeat_machine; /* This comes first, so that its pointer can be cast to the watch. */
    kl_loop *heartbeat_loop, *member_loop;
    kl_conn *conn;
    uint64_t member_id, heartbeat_master, heartbeat_us, failed_calls;
    kl_usage_meter meter;
    kl_store *store;
    kl_log log;
    /* These say whether the user named the job's folder, or gave it a name in the store. With neither, a
     * finished job in the store may be somebody else's. */
    bool own_folder, own_name;
    bool is_embedded;
    uint64_t unseen_ms;  /* This is when a live master's folder first seemed absent, or 0. */
    uint64_t passed_job; /* This finished job has been logged as not being ours. */
    kl_thread finding, heartbeat_thread;

    pthread_mutex_t mutex; /* This guards `state`. */
    kl_leader_state news;
    atomic_bool changed;
};

static void begin_update(kl_leader_watch *p) { pthread_mutex_lock(&p->mutex); }

static void end_update(kl_leader_watch *p) {
    p->changed = true;
    pthread_mutex_unlock(&p->mutex);
    if (p->member_loop) kl_loop_wake(p->member_loop);
}

static kl_leader_state current_news(kl_leader_watch *p) {
    pthread_mutex_lock(&p->mutex);
    kl_leader_state news = p->news;
    pthread_mutex_unlock(&p->mutex);
    return news;
}

bool kl_leader_watch_poll(kl_leader_watch *p, kl_leader_state *news) {
    if (!p->changed) return false;
    p->changed = false;
    *news = current_news(p);
    if (p->member_loop && news->leader.id) kl_loop_set_access(p->member_loop, &news->access);
    return true;
}

/* Returns KL_ENOTFOUND if the folder seems to hold no job. */
static kl_code check_folder(kl_storage *storage, const kl_leader_record *master, kl_access *access,
                            kl_error *err) {
    const char *folder = storage->url.text;
    uint64_t id;
    kl_code rc = kl_job_dir_id(storage, &id, err);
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

static void give_up(kl_leader_watch *p, const kl_error *cause) {
    begin_update(p);
    p->news.err = *cause;
    end_update(p);
}

/* On NFS, a process that looked before the master wrote may still see an empty folder for a while. */
static bool may_yet_appear(kl_leader_watch *p, const kl_error *cause) {
    if (!p->unseen_ms) {
        p->unseen_ms = kl_now_ms();
        kl_logf(&p->log, "%s; waiting %d s, in case the file system is behind", cause->text,
                ABSENCE_CACHE_MS / 1000);
    }
    return kl_now_ms() - p->unseen_ms < ABSENCE_CACHE_MS;
}

/* Returns whether the record is of a finished job that this process has no reason to take for its own. */
static bool is_strangers_end(kl_leader_watch *p, const kl_leader_record *job) {
    if (p->own_folder || p->own_name || job->leader.job_id == p->news.leader.job_id ||
        !kl_job_is_done_in(job->folder.text, job->leader.job_id))
        return false;
    if (p->passed_job != job->leader.job_id)
        kl_logf(&p->log,
                "the last job in this store, in %s, is done: waiting for a new one's master. If that job is "
                "this process's own, name its folder with --out or KILTER_OUT",
                job->folder.text);
    p->passed_job = job->leader.job_id;
    return true;
}

static void announce(kl_leader_watch *p, const kl_leader_record *master) {
    kl_storage storage = p->news.storage;
    kl_access access;
    kl_error err;
    if (!p->own_folder && kl_storage_open(&storage, master->folder.text, &err)) return;
    bool record_was_copied = p->is_embedded && kl_job_dir_is_copy(&storage, master->folder.text);
    if (record_was_copied || is_strangers_end(p, master)) return;
    kl_code rc = check_folder(&storage, master, &access, &err);
    if (rc) {
        if (!is_alive(&master->leader) || (rc == KL_ENOTFOUND && may_yet_appear(p, &err))) return;
        if (err.code == KL_ENOTFOUND) err.code = KL_EINVAL;
        give_up(p, &err);
        return;
    }
    p->unseen_ms = 0;
    begin_update(p);
    p->news.leader = master->leader;
    p->news.access = access;
    if (!p->own_folder) p->news.storage = storage;
    end_update(p);
}

/* A process that was given no folder, and starts after the job has ended, learns that from the last master's
 * record. */
static kl_code look_for_the_end(kl_leader_watch *p, kl_error *err) {
    kl_leader_record last;
    if (p->own_folder || p->news.leader.id) return KL_OK;
    if (kl_leader_record_get(p->store, KL_LAST_KEY, &last, err)) return err->code;
    if (!last.revision || is_strangers_end(p, &last) || !p->own_name ||
        !kl_job_is_done_in(last.folder.text, last.leader.job_id))
        return KL_OK;
    kl_logf(&p->log, "the job of this name, in %s, is done already", last.folder.text);
    begin_update(p);
    p->news.done = !kl_storage_open(&p->news.storage, last.folder.text, err);
    end_update(p);
    return KL_OK;
}

static kl_code find_once(kl_leader_watch *p, bool *has_master, kl_error *err) {
    kl_leader_record master;
    if (kl_leader_record_get(p->store, KL_LEADER_KEY, &master, err)) return err->code;
    if (!*master.folder.text) master.folder = p->news.storage.url; /* A relay does not give the path. */
    *has_master = master.leader.term;
    if (*has_master && master.leader.id != p->news.leader.id)
        announce(p, &master);
    else if (look_for_the_end(p, err))
        return err->code;
    kl_code rc = kl_store_watch(p->store, KL_LEADER_KEY, master.revision, WATCH_MS, err);
    return rc == KL_EAGAIN ? KL_OK : rc;
}

static void *find(void *context) {
    kl_leader_watch *p = context;
    uint64_t content_ms = kl_now_ms(), patience_ms = FIRST_COMPLAINT_MS;
    while (!p->finding.stopping) {
        kl_error err;
        bool has_master = false;
        kl_code rc = find_once(p, &has_master, &err);
        /* Waiting will not cure a wrong password or the like. */
        if (rc == KL_EINVAL && !p->news.leader.id) give_up(p, &err);
        if (rc == KL_ENOMEM || (rc && err.os_errno == EMFILE)) give_up(p, &err);
        if (rc && !kl_thread_rest(&p->finding, RETRY_MS)) break;
        /* If the store is down but a master is known, that master logs the outage for the whole job. */
        if (rc ? p->news.leader.id : has_master || current_news(p).done) {
            content_ms = kl_now_ms();
            patience_ms = FIRST_COMPLAINT_MS;
        } else if (kl_now_ms() - content_ms >= (rc ? patience_ms - FIRST_COMPLAINT_MS : patience_ms)) {
            kl_logf(&p->log, "%s; still trying", rc ? err.text : "the store names no master");
            patience_ms *= 2;
        }
    }
    return NULL;
}

static void on_receive(kl_machine *machine, kl_conn *conn, const kl_frame *frame) {
    (void)machine, (void)conn, (void)frame;
}

static void on_closed(kl_machine *machine, kl_conn *conn, int cause) {
    (void)conn;
    kl_leader_watch *p = (kl_leader_watch *)machine;
    kl_leader_state news = current_news(p);
    kl_error err;
    p->conn = NULL;
    if (news.done || news.leader.id != p->heartbeat_master) return;
    if (kl_access_is_refusal(cause, &err)) {
        kl_error_prefix(&err, "the master at %s", news.leader.address);
        give_up(p, &err);
    } else if (cause != ECONNRESET && ++p->failed_calls % CALLS_PER_COMPLAINT == FIRST_COMPLAINT_CALLS) {
        kl_logf(&p->log,
                "cannot reach the master at %s (%s): if it is running, check its --advertise; still trying",
                news.leader.address, cause == ESTALE ? "another job is there" : strerror(cause));
    }
}

/* Once a master is known, another job that has since finished in its folder does not count. */
static bool has_ended(kl_leader_state *news) {
    if (news->leader.id) return kl_job_is_done_in(news->storage.url.text, news->leader.job_id);
    return *news->storage.url.text && kl_job_dir_is_done(&news->storage);
}

static void on_tick(kl_machine *machine) {
    kl_leader_watch *p = (kl_leader_watch *)machine;
    kl_io *io = kl_loop_io(p->heartbeat_loop);
    if (io->now_us < p->heartbeat_us) return;
    p->heartbeat_us = io->now_us + KL_HEARTBEAT_US;
    kl_leader_state news = current_news(p);
    /* The master never answers heartbeats, so a dead connection cannot be told from a live one. One on which
     * nothing has moved for long is simply made again. */
    if (p->conn && (p->heartbeat_master != news.leader.id ||
                    io->now_us - p->conn->moved_us > (uint64_t)300 * KL_HEARTBEAT_US)) {
        io->close(io, p->conn);
        p->conn = NULL;
    }
    if (!p->conn && !news.done && has_ended(&news)) {
        begin_update(p);
        p->news.done = true;
        end_update(p);
    }
    if (p->heartbeat_master != news.leader.id) {
        kl_loop_set_access(p->heartbeat_loop, &news.access);
        p->failed_calls = 0;
    }
    if (!p->conn && news.leader.id && !news.done) p->conn = io->connect(io, news.leader.address);
    p->heartbeat_master = news.leader.id;
    kl_usage usage = kl_usage_read(&p->meter, kl_now_us());
    if (p->conn) kl_send(io, p->conn, &(kl_message){KL_HEARTBEAT, .usage = usage, .id = p->member_id}, NULL);
}

static void *heartbeat(void *context) {
    kl_leader_watch *p = context;
    on_tick(&p->heartbeat_machine);
    while (!p->heartbeat_thread.stopping) kl_loop_turn(p->heartbeat_loop, &p->heartbeat_machine);
    return NULL;
}

kl_code kl_leader_watch_open(const char *url, const char *folder, uint64_t member_id, kl_loop *loop,
                             const kl_log *log, kl_leader_watch **out, kl_error *err) {
    *out = NULL;
    if (!url && !folder)
        return kl_fail(err, KL_EINVAL, 0,
                       "no job to join: name its folder (--out) or its store (--store), or use `kilter run`");
    kl_leader_watch *p = calloc(1, sizeof *p);
    if (!p) return kl_fail_memory(err);
    p->heartbeat_machine = (kl_machine){.receive = on_receive, .closed = on_closed, .tick = on_tick};
    p->member_id = member_id;
    p->member_loop = loop;
    p->log = *log;
    p->own_folder = folder;
    p->own_name = kl_url_identifies_job(url);
    p->is_embedded = !url;
    pthread_mutex_init(&p->mutex, NULL);
    if ((folder && kl_storage_open(&p->news.storage, folder, err)) ||
        kl_access_from_environment(&p->news.access, err) ||
        kl_store_open(url, folder, KL_DEFAULT_JOB_NAME, &p->store, err) ||
        kl_loop_open(NULL, &p->heartbeat_loop, err) || kl_thread_start(&p->finding, find, p, err) ||
        kl_thread_start(&p->heartbeat_thread, heartbeat, p, err)) {
        kl_leader_watch_close(p);
        return kl_error_code(err);
    }
    *out = p;
    return KL_OK;
}

void kl_leader_watch_close(kl_leader_watch *p) {
    if (!p) return;
    kl_thread_tell_to_stop(&p->finding);
    kl_thread_tell_to_stop(&p->heartbeat_thread);
    if (p->store) kl_store_interrupt(p->store);
    if (p->heartbeat_loop) kl_loop_wake(p->heartbeat_loop);
    kl_thread_join(&p->finding);
    kl_thread_join(&p->heartbeat_thread);
    kl_loop_close(p->heartbeat_loop);
    kl_store_close(p->store);
    pthread_mutex_destroy(&p->mutex);
    free(p);
}

kl_code kl_leader_watch_find_folder(const char *url, const kl_log *log, kl_path *folder, kl_error *err) {
    kl_leader_watch *p;
    kl_leader_state news = {0};
    if (kl_leader_watch_open(url, NULL, 0, NULL, log, &p, err)) return kl_error_code(err);
    while (!kl_leader_watch_poll(p, &news)) kl_sleep_ms(KL_TICK_US / 1000);
    kl_leader_watch_close(p);
    *folder = news.storage.url;
    *err = news.err;
    return err->code;
}
