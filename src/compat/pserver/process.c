#include "compat/pserver/process.h"

#include <errno.h>
#include <fcntl.h>
#include <stdatomic.h>
#include <stdlib.h>
#include <sys/file.h>
#include <sys/stat.h>
#include <unistd.h>

#include "base/clock.h"
#include "base/hash.h"
#include "base/json.h"
#include "base/restart_state.h"
#include "compat/etcd/registry.h"
#include "compat/etcd/secret.h"
#include "compat/pserver/checkpoints.h"
#include "compat/pserver/choose_index.h"
#include "compat/pserver/server.h"
#include "compat/retry.h"

enum { RETRY_MS = 100, LOCK_PATIENCE_MS = 1000 };

typedef struct {
    const kl_standalone_options *options;
    char address[KL_ADDRESS_BYTES];
    kl_loop *loop;
    kl_shared_secret *shared_secret;
    kl_lease_lock *lock;
    kl_index_search *search;
    int lock_fd;
    kl_pserver_checkpoints checkpoints;
    kl_parameter_set restored;
    kl_standalone *server;
    kl_error refusal; /* Once `refused` is set, this says why the server must not start afresh. */
    atomic_bool refused;
} pserver_process;

static bool holds_index(void *context) {
    const pserver_process *p = context;
    return !p->refused && (!p->lock || kl_lease_lock_is_held(p->lock));
}

static kl_code save(void *context, const kl_parameter_set *set, kl_error *err) {
    pserver_process *p = context;
    uint32_t count; /* The count is written again, in case etcd was wiped. */
    if (p->lock && kl_registry_count(p->checkpoints.store, p->checkpoints.server_count, &count, err))
        return err->code;
    kl_code rc = kl_pserver_checkpoints_save(&p->checkpoints, set, err);
    if (rc == KL_EFAILED && !p->refused) {
        p->refusal = *err;
        p->refused = true;
    }
    return rc;
}

/* Repeats the step until it succeeds or fails for good, or the process is told to stop. */
static kl_code retry(pserver_process *p, kl_code (*step)(void *, kl_error *), kl_error *err) {
    const kl_standalone_options *o = p->options;
    kl_retry_policy policy = {.stop = o->stop,
                              .standby_log = &o->info,
                              .outage_log = &o->warning,
                              .quiet_ms = o->dial_timeout_ms,
                              .standby_pause_ms = RETRY_MS};
    return kl_retry(policy, step, p, err);
}

static kl_code join(void *context, kl_error *err) {
    pserver_process *p = context;
    uint32_t wanted = (uint32_t)p->options->server_count, *count = &p->checkpoints.server_count,
             known = *count;
    if (kl_shared_secret_settle(p->shared_secret, err) ||
        kl_registry_count(p->checkpoints.store, wanted, count, err))
        return err->code;
    if (*count != wanted && *count != known)
        kl_logf(&p->options->warning, "-num-pservers is %u, but /ps_desired in etcd is %u, and that counts",
                wanted, *count);
    return kl_index_search_try(p->search, p->lock, err);
}

static kl_code fail_to_restore(const pserver_process *p, kl_error cause, kl_error *err) {
    return kl_fail(err, KL_ECORRUPT, 0,
                   "cannot restore pserver %u: %s; check -checkpoint-path, which all servers must share. To "
                   "train afresh, end the job's endpoints with /A-NEW-NAME",
                   p->checkpoints.index, cause.text);
}

static kl_code restore(void *context, kl_error *err) {
    pserver_process *p = context;
    return kl_pserver_checkpoints_restore(&p->checkpoints, &p->restored, err);
}

/* Any job may have used the default folder, so a job with no name is told apart by its id in etcd. The id
 * survives the loss of etcd, because a running server writes it back, and a server's restart, because the
 * launcher's restart state keeps it. */
static kl_code identify_job(void *context, kl_error *err) {
    pserver_process *p = context;
    json_t *note = kl_restart_state_read();
    kl_access access = {.job_id = kl_json_get_id(note, "job")};
    json_decref(note);
    if (!access.job_id && (kl_shared_secret_settle(p->shared_secret, err) ||
                           kl_shared_secret_look_up(p->checkpoints.store, &access, err)))
        return err->code;
    p->checkpoints.name_hash = access.job_id;
    kl_restart_state_write(json_pack("{so}", "job", kl_json_id(access.job_id)));
    return KL_OK;
}

static kl_code claim_index(pserver_process *p, kl_error *err) {
    const kl_standalone_options *o = p->options;
    if (kl_store_open_endpoints(o->endpoints, &p->checkpoints.store, err) ||
        kl_lease_lock_open(o->endpoints, (uint32_t)o->ttl_s * 1000, &o->warning, &p->lock, err))
        return kl_wrap(err, "-etcd-endpoint");
    p->checkpoints.lock = p->lock;
    p->checkpoints.name_hash = kl_endpoints_name_hash(o->endpoints);
    p->checkpoints.address = p->address;
    bool is_anonymous = o->folder_is_default && !p->checkpoints.name_hash;
    if (kl_shared_secret_open(o->endpoints, p->loop, &p->shared_secret, err) ||
        (is_anonymous && retry(p, identify_job, err)) ||
        kl_index_search_open(&p->checkpoints, (uint32_t)o->server_count, &p->search, err) ||
        retry(p, join, err))
        return err->code;
    return retry(p, restore, err) ? fail_to_restore(p, *err, err) : KL_OK;
}

/* A predecessor that was killed just now may need a moment to let go. */
static kl_code lock_index(pserver_process *p, kl_error *err) {
    kl_path path = kl_path_of("%s/index-%u.lock", p->checkpoints.folder.text, p->checkpoints.index);
    p->lock_fd = open(path.text, O_RDWR | O_CREAT | O_CLOEXEC, 0666);
    if (p->lock_fd < 0) return kl_fail(err, KL_EIO, errno, "open %s", path.text);
    uint64_t until_ms = kl_now_ms() + LOCK_PATIENCE_MS;
    for (; flock(p->lock_fd, LOCK_EX | LOCK_NB); kl_sleep_ms(RETRY_MS)) {
        if (errno != EWOULDBLOCK) return kl_fail(err, KL_EIO, errno, "lock %s", path.text);
        if (kl_now_ms() >= until_ms)
            return kl_fail(
                err, KL_ECONFLICT, 0,
                "another pserver with -index=%u is running in %s: change -index, or for another job "
                "-checkpoint-path",
                p->checkpoints.index, p->checkpoints.folder.text);
    }
    return KL_OK;
}

/* With no etcd, the embedded store in the folder names the checkpoints. */
static kl_code fix_index(pserver_process *p, kl_error *err) {
    p->checkpoints.index = (uint32_t)p->options->index;
    kl_access access;
    if (kl_access_of_user(&access, err) ||
        kl_store_open(NULL, p->checkpoints.folder.text, NULL, &p->checkpoints.store, err))
        return err->code;
    kl_loop_set_access(p->loop, &access);
    if (lock_index(p, err)) return err->code;
    if (restore(p, err)) kl_logf(&p->options->warning, "only a new run can use this server: %s", err->text);
    return KL_OK;
}

static kl_code take_index(pserver_process *p, kl_error *err) {
    const kl_standalone_options *o = p->options;
    if (o->folder_is_default) mkdir(o->folder, S_IRWXU); /* The check below reports a failure. */
    if (kl_pserver_checkpoints_check_folder(o->folder, err))
        return kl_fail(err, KL_EIO, 0, "-checkpoint-path: %s; name a folder that can be written", err->text);
    if (!realpath(o->folder, p->checkpoints.folder.text)) p->checkpoints.folder = kl_path_of("%s", o->folder);
    return o->index < 0 ? claim_index(p, err) : fix_index(p, err);
}

/* If the lock had to be taken again, etcd may have lost everything. A save writes this server's keys back. */
static void serve(pserver_process *p) {
    uint32_t times_taken = 1;
    while (!*p->options->stop && !p->refused && !(p->lock && kl_lease_lock_is_lost(p->lock))) {
        kl_loop_turn(p->loop, kl_standalone_machine(p->server));
        if (!p->lock || kl_lease_lock_times_taken(p->lock) == times_taken) continue;
        times_taken = kl_lease_lock_times_taken(p->lock);
        kl_standalone_save_soon(p->server);
    }
    kl_loop_stop(p->loop);
}

static kl_code run(pserver_process *p, kl_error *err) {
    const kl_standalone_options *o = p->options;
    kl_standalone_config config = {.index = p->checkpoints.index,
                                   .lineage = kl_random_id(),
                                   .save_interval_us = o->checkpoint_interval_ms * 1000,
                                   .restored_for_old_clients = !p->lock,
                                   .warning = o->warning,
                                   .context = p,
                                   .holds_index = holds_index,
                                   .save = save};
    p->server = kl_standalone_new(kl_loop_io(p->loop), &config, &p->restored);
    if (!p->server) return kl_fail_memory(err);
    kl_logf(&o->info, "pserver %u is serving at %s", config.index, p->address);
    serve(p);
    if (p->refused) return fail_to_restore(p, p->refusal, err);
    if (p->lock && kl_lease_lock_is_lost(p->lock))
        return kl_fail(err, KL_EFAILED, 0, "another pserver has taken index %u, so this one stops",
                       config.index);
    const kl_parameter_set *unsaved = kl_standalone_unsaved(p->server);
    kl_code rc = unsaved ? save(p, unsaved, err) : KL_OK;
    if (rc == KL_EUNAVAILABLE && p->lock)
        rc = kl_pserver_checkpoints_save_aside(&p->checkpoints, unsaved, err);
    return rc ? kl_wrap(err, "no last checkpoint was saved") : KL_OK;
}

kl_code kl_standalone_serve(const kl_standalone_options *options, kl_error *err) {
    pserver_process p = {.options = options,
                         .lock_fd = -1,
                         .checkpoints = {.info = options->info, .warning = options->warning}};
    kl_code rc = kl_loop_open(&options->info, &p.loop, err);
    if (!rc)
        rc = kl_loop_listen(p.loop, options->listen, options->advertise, p.address, sizeof p.address, err);
    if (!rc) rc = take_index(&p, err);
    if (!rc && !*options->stop) rc = run(&p, err);
    kl_shared_secret_close(p.shared_secret);
    kl_loop_close(p.loop);
    kl_standalone_free(p.server);
    kl_parameters_free(&p.restored);
    kl_pserver_checkpoints_free(&p.checkpoints);
    kl_store_close(p.checkpoints.store);
    kl_lease_lock_close(p.lock);
    kl_index_search_close(p.search);
    if (p.lock_fd >= 0) close(p.lock_fd);
    return rc;
}
