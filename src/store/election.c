#include "store/election.h"

#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#include "base/clock.h"
#include "job/job_dir.h"
#include "job/job_lock.h"
#include "proto/master_query.h"
#include "store/leader_record.h"
#include "store/lease_renewer.h"

enum { TTL_MS = KL_DEFAULT_TIMEOUT_MS, RETRY_MS = 250, PROBE_MS = 200, WATCH_MS = 100 };

struct kl_election {
    kl_store *store; /* The renewer owns it, and alone uses it once the election is won. */
    kl_storage *storage;
    bool is_embedded;
    bool claims_name; /* Members that have no folder will take the name for this job's identity. */
    kl_leader_record own;
    /* This is the leader that a standby last saw. While its revision is not 0, a watch has shown that it is
     * still current, so the next try need not read it again. */
    kl_leader_record followed;
    kl_renewer renewer;
    kl_access access; /* It is for probes, and is read once. */
    /* These take the place of the store and the renewer in a bucket. */
    kl_storage bucket;
    kl_claim_view masters;
    kl_claim *claim;
};

static kl_code claim(kl_election *election, kl_revision revision, kl_error *err) {
    election->own.revision = revision;
    if (kl_store_grant(election->store, TTL_MS, &election->renewer.lease, err)) return err->code;
    return kl_leader_record_swap(election->store, KL_LEADER_KEY, &election->own, election->renewer.lease,
                                 err);
}

static kl_code write_last(kl_election *election, kl_revision revision, kl_error *err) {
    kl_leader_record last = election->own;
    last.revision = revision;
    return kl_leader_record_swap(election->store, KL_LAST_KEY, &last, 0, err);
}

/* If the lease ran out or the store was wiped, this master takes the key back and keeps its term, unless
 * another master has been elected in the meantime. */
static kl_code check_keys(void *context, uint64_t renewed_ms, kl_error *err) {
    (void)renewed_ms;
    kl_election *election = context;
    kl_leader_record leader, last;
    if (kl_leader_record_get(election->store, KL_LEADER_KEY, &leader, err)) return err->code;
    if (leader.revision) {
        election->renewer.lost = leader.leader.id != election->own.leader.id;
        return KL_OK;
    }
    if (kl_leader_record_get(election->store, KL_LAST_KEY, &last, err)) return err->code;
    election->renewer.lost = last.revision && last.leader.id != election->own.leader.id;
    if (election->renewer.lost) return KL_OK;
    if (kl_job_dir_check_id(election->storage, election->own.leader.job_id, err) || claim(election, 0, err))
        return err->code;
    return last.revision ? KL_OK : write_last(election, 0, err);
}

kl_code kl_election_open(const char *url, kl_storage *storage, const kl_log *log, kl_election **out,
                         kl_error *err) {
    kl_election *election = calloc(1, sizeof *election);
    *out = NULL;
    if (!election) return kl_fail_memory(err);
    if ((url || !kl_storage_is_remote(storage)) &&
        kl_store_open(url, storage->url.text, KL_DEFAULT_JOB_NAME, &election->store, err)) {
        free(election);
        return kl_error_code(err);
    }
    election->renewer = (kl_renewer){.store = election->store,
                                     .period_ms = TTL_MS / 3,
                                     .retry_ms = RETRY_MS,
                                     .log = *log,
                                     .outage_note = "training goes on, but nothing can join",
                                     .check_keys = check_keys,
                                     .context = election};
    election->is_embedded = !url;
    election->claims_name = kl_url_identifies_job(url) && !kl_this_launch();
    election->storage = storage;
    election->bucket = kl_storage_impatient(storage, NULL);
    election->own.folder = storage->url;
    *out = election;
    return KL_OK;
}

void kl_election_close(kl_election *election) {
    if (!election) return;
    kl_renewer_close(&election->renewer);
    kl_claim_release(election->claim);
    kl_claim_view_free(&election->masters);
    free(election);
}

bool kl_election_is_lost(const kl_election *election) {
    return election->claim ? kl_claim_is_lost(election->claim) : election->renewer.lost;
}

static kl_code ask_leader(kl_election *election, const kl_leader *leader, bool stands_by, kl_error *err) {
    kl_access *access = &election->access;
    json_t *status;
    if (!access->has_secret && kl_access_of_job(election->own.folder.text, 0, false, access, err))
        return err->code;
    access->job_id = leader->job_id;
    kl_host_name host = kl_this_host();
    kl_message question = {stands_by ? KL_STANDBY : KL_QUERY,
                           .hello = {.pid = (uint32_t)getpid(), .host = host.text}};
    kl_code rc = kl_ask(access, leader->address, leader->id, &question, PROBE_MS, &status, err);
    json_decref(status);
    return rc;
}

bool kl_election_leader_answers(kl_election *election) {
    const kl_leader *leader = &election->followed.leader;
    if (!leader->id) return false;
    kl_sleep_ms(WATCH_MS);
    election->followed.revision = 0;
    return !ask_leader(election, leader, true, &(kl_error){0});
}

/* Returns KL_ENOTFOUND only if the leader is certainly gone. A leader that does not answer in time counts as
 * alive, and so does the leader of another job, which refuses the question. */
static kl_code probe(kl_election *election, const kl_leader *leader, const kl_leader *self, bool stands_by,
                     kl_error *err) {
    if (!leader->id || !strcmp(leader->address, self->address)) return KL_ENOTFOUND;
    kl_code rc = ask_leader(election, leader, stands_by, err);
    return rc == KL_EUNAVAILABLE ? KL_OK : rc;
}

/* A worker or server that knows only the job's name, and finds no master, assumes that the finished job of
 * that name is its own. So no new job may take the name while that finished job's folder exists. */
static kl_code check_name(const kl_election *election, uint64_t job_id, kl_error *err) {
    kl_leader_record last;
    if (!election->claims_name) return KL_OK;
    if (kl_leader_record_get(election->store, KL_LAST_KEY, &last, err)) return err->code;
    if (!last.revision || last.leader.job_id == job_id ||
        !kl_job_is_done_in(last.folder.text, last.leader.job_id))
        return KL_OK;
    return kl_fail(
        err, KL_EINVAL, 0,
        "this name in the store belongs to the finished job in %s, whose model new workers would be "
        "given: end --store with /ANOTHER-NAME",
        last.folder.text);
}

/* The leader key is taken before the term is chosen, so that a later leader always has a higher term. */
static kl_code become_leader(kl_election *election, kl_revision revision, uint32_t least_term,
                             kl_error *err) {
    kl_leader_record last;
    if (claim(election, revision, err) || kl_leader_record_get(election->store, KL_LAST_KEY, &last, err))
        return err->code;
    election->own.leader.term = KL_MAX(last.leader.term, least_term) + 1;
    if (write_last(election, last.revision, err)) return err->code;
    return kl_leader_record_swap(election->store, KL_LEADER_KEY, &election->own, election->renewer.lease,
                                 err);
}

static kl_code claim_in_bucket(kl_election *election, kl_leader *self, uint32_t last_term, kl_error *err) {
    election->own.leader = *self;
    election->own.leader.term = last_term + 1;
    json_t *record = kl_leader_record_to_json(&election->own);
    kl_code rc = record ? kl_claim_take(&election->masters, record, TTL_MS / 3, &election->claim, err)
                        : kl_fail_memory(err);
    json_decref(record);
    if (rc == KL_ECONFLICT) return kl_fail(err, KL_EAGAIN, 0, "standing by: another master was quicker");
    if (!rc) self->term = election->own.leader.term;
    return rc;
}

/* A leader that answers keeps its place even if it cannot renew its claim, since it can still train. */
static kl_code try_in_bucket(kl_election *election, kl_leader *self, uint32_t least_term, kl_error *err) {
    kl_claim_view *masters = &election->masters;
    kl_leader_record *current = &election->followed;
    if (!masters->storage) *masters = kl_job_masters_view(&election->bucket, self->job_id);
    if (kl_claim_view_refresh(masters, err)) return err->code;
    kl_leader_record_from_json(kl_claim_view_value(masters), current);
    bool is_free = kl_claim_view_is_free(masters); /* The time that the question takes is no silence. */
    bool is_gone = !current->leader.id || !strcmp(current->leader.address, self->address) ||
                   kl_job_dir_is_copy(election->storage, current->folder.text);
    kl_code rc = is_gone ? KL_ENOTFOUND : ask_leader(election, &current->leader, true, err);
    if (rc == KL_ENOTFOUND || (rc && is_free))
        return claim_in_bucket(election, self, KL_MAX(current->leader.term, least_term), err);
    if (rc && rc != KL_EUNAVAILABLE) return rc;
    return kl_fail(err, KL_EAGAIN, 0, "standing by: the master at %s leads", current->leader.address);
}

kl_code kl_election_try(kl_election *election, kl_leader *self, uint32_t least_term, kl_error *err) {
    if (!election->store) return try_in_bucket(election, self, least_term, err);
    kl_leader_record current = election->followed;
    election->followed.revision = 0;
    if (!current.revision && kl_leader_record_get(election->store, KL_LEADER_KEY, &current, err))
        return err->code;
    /* The embedded store was copied with the folder, so its record is of a master that leads the original. */
    bool is_copy = kl_job_dir_is_copy(election->storage, current.folder.text);
    kl_code rc = is_copy && election->is_embedded ? KL_ENOTFOUND
                                                  : probe(election, &current.leader, self, !is_copy, err);
    if (rc != KL_ENOTFOUND) {
        if (current.leader.job_id != self->job_id || is_copy)
            return kl_fail(err, KL_ECONFLICT, 0,
                           "the job in %s runs under this name in the store: end --store with /ANOTHER-NAME",
                           current.folder.text);
        if (rc) return rc;
        if (kl_store_watch(election->store, KL_LEADER_KEY, current.revision, WATCH_MS, err) == KL_EAGAIN)
            election->followed = current;
        return kl_fail(err, KL_EAGAIN, 0, "standing by: the master at %s leads", current.leader.address);
    }
    if (check_name(election, self->job_id, err)) return err->code;
    election->own.leader = *self;
    election->own.leader.term = 0;
    rc = become_leader(election, current.revision, least_term, err);
    if (rc == KL_ECONFLICT || rc == KL_ENOTFOUND)
        return kl_fail(err, KL_EAGAIN, 0, "standing by: another master was quicker");
    if (rc) return rc;
    self->term = election->own.leader.term;
    return kl_renewer_start(&election->renewer, err);
}
