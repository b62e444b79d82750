/* discover_pods.c: a job's members are the pods that selectors match. */
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "base/json.h"
#include "launch/membership.h"
#include "launch/rank_store.h"

enum { PATIENCE_MS = 5000 }; /* A call to the API server may hold up the launcher for this long. */

typedef struct {
    kl_pod_watch watch;
    kl_rank_store ranks;
} group;

typedef struct {
    kl_finder finder; /* It comes first, so that a finder can be cast to this struct. */
    kl_pod_search search;
    const kl_log *log;
    kl_kube *kube;
    group groups[KL_TASK_TYPES];
    /* This pod's uid, once it has been seen among the pods of its task type. */
    char uid[sizeof(kl_rank_holder){0}.uid];
    kl_rank_assignment others; /* The holders of the ranks, while this pod is a spare. */
    bool formed;
} pod_finder;

static const kl_pod *self_of(const pod_finder *f) {
    return *f->uid ? kl_pods_find(&f->groups[f->search.task_type].watch.pods, f->uid) : NULL;
}

static kl_code update(pod_finder *f, kl_error *err) {
    kl_code rc = KL_OK;
    for (kl_task_type task_type = 0; task_type < KL_TASK_TYPES; task_type++) {
        kl_error cause;
        if (!f->search.task_types[task_type].selector) continue;
        if (kl_pod_watch_update(&f->groups[task_type].watch, &cause) && rc != KL_EINVAL)
            rc = (*err = cause).code;
        f->finder.fds[task_type] = kl_pod_watch_fd(&f->groups[task_type].watch);
    }
    /* A job that is already running is not ended because a permission has been withdrawn. */
    return rc == KL_EINVAL && f->formed ? (err->code = KL_EUNAVAILABLE) : rc;
}

static void identify(pod_finder *f) {
    for (kl_task_type task_type = 0; f->search.is_member && !*f->uid && task_type < KL_TASK_TYPES;
         task_type++) {
        const kl_pod_watch *watch = &f->groups[task_type].watch;
        bool meant = f->search.task_type == KL_ANY_TASK_TYPE || f->search.task_type == task_type;
        const kl_pod *self = meant ? kl_pods_find_self(&watch->pods) : NULL;
        /* A terminating pod with our name may be the one that we replace. */
        if (!self || kl_pod_is(self, "Terminating")) continue;
        snprintf(f->uid, sizeof f->uid, "%s", self->uid);
        f->search.task_type = task_type;
    }
}

/* Without this, the Job would go on making pods that all end here. */
static void fail_the_job(pod_finder *f, const kl_pod *failed) {
    if (strcmp(kl_json_get_text(failed->owner, "kind"), "Job") != 0) return;
    kl_kube_target job = {"batch/v1", "jobs", kl_pods_namespace(f->kube),
                          .name = kl_json_get_text(failed->owner, "name")};
    json_t *patch = json_pack("{s{si}}", "spec", "backoffLimit", 0);
    kl_error err;
    if (kl_kube_call(f->kube, KL_KUBE_MERGE_PATCH, &job, patch, NULL, &err))
        kl_logf(f->log, "the Job %s will fail only at its backoffLimit: %s", job.name, err.text);
    json_decref(patch);
}

static kl_code check_failures(pod_finder *f, kl_error *err) {
    const kl_pods *workers = &f->groups[KL_TASK_TYPE_WORKERS].watch.pods;
    const kl_pod *last = NULL, *self = self_of(f);
    uint32_t count = 0;
    for (size_t i = 0; !f->formed && i < workers->list.count; i++)
        if (kl_pod_has_crashed(&workers->list.at[i])) last = &workers->list.at[i], count++;
    if (!last || count <= f->search.max_failed) return KL_OK;
    if (self && f->search.task_type == KL_TASK_TYPE_WORKERS) fail_the_job(f, self);
    return kl_fail(err, KL_EFAILED, 0, "%u of the pods with %s failed, such as %s, and --max-failed is %u",
                   count, f->search.task_types[KL_TASK_TYPE_WORKERS].selector, last->name,
                   f->search.max_failed);
}

static kl_code settle(pod_finder *f, kl_task_type task_type, kl_error *err) {
    group *g = &f->groups[task_type];
    const kl_pods *pods = &g->watch.pods;
    if (!g->watch.changed || (f->search.task_types[task_type].kind == KL_SNAPSHOT && f->formed)) return KL_OK;
    if (f->search.task_types[task_type].kind == KL_COUNTED) {
        if (!kl_rank_assignment_choose_oldest(pods, g->ranks.count, &g->ranks.assignment))
            return kl_fail_memory(err);
    } else if (kl_rank_store_settle(&g->ranks, pods, err)) {
        return f->formed ? (err->code = KL_EUNAVAILABLE) : err->code;
    }
    g->watch.changed = false;
    return KL_OK;
}

static kl_code check_complete(const pod_finder *f, kl_task_type task_type, kl_error *err) {
    const group *g = &f->groups[task_type];
    uint32_t taken = kl_rank_assignment_taken(&g->ranks.assignment);
    if (taken >= g->ranks.count) return KL_OK;
    return kl_fail(err, KL_EAGAIN, 0, "%u of %u pods with %s are running%s", taken, g->ranks.count,
                   g->ranks.selector, kl_pods_describe_trouble(&g->watch.pods, false).text);
}

static kl_code check_index(const group *g, const kl_pod *self, kl_error *err) {
    const kl_rank_assignment *assignment = &g->ranks.assignment;
    if (!g->ranks.count || self->index == KL_NO_INDEX || !kl_pod_is_live(self) ||
        kl_rank_assignment_rank_of(assignment, self->uid) >= 0)
        return KL_OK;
    if ((size_t)self->index >= assignment->count)
        return kl_fail(err, KL_ECONFLICT, 0,
                       "this pod's index, or its annotation " KL_RANK_ANNOTATION ", must be from 0 to %zu",
                       assignment->count - 1);
    const kl_pod *holder = kl_pods_find(&g->watch.pods, assignment->at[self->index].uid);
    return kl_fail(err, KL_ECONFLICT, 0, "this pod asks for rank %d, which %s has", self->index,
                   holder ? holder->name : "another");
}

static kl_code report_unseen(const pod_finder *f, kl_error *err) {
    kl_task_type task_type =
        f->search.task_type == KL_ANY_TASK_TYPE ? KL_TASK_TYPE_WORKERS : f->search.task_type;
    return kl_fail(err, KL_EAGAIN, 0,
                   "this pod is not among the running pods with %s: check its labels, or set POD_NAME",
                   f->search.task_types[task_type].selector);
}

static kl_code place_self(pod_finder *f, kl_membership *out, kl_error *err) {
    const kl_pod *self = self_of(f);
    if (!self) return report_unseen(f, err);
    const group *g = &f->groups[f->search.task_type];
    out->task_type = f->search.task_type;
    snprintf(out->owner_uid, sizeof out->owner_uid, "%s", kl_json_get_text(self->owner, "uid"));
    out->rank = kl_rank_assignment_rank_of(&g->ranks.assignment, f->uid);
    if (out->rank >= 0) return KL_OK;
    if (kl_pod_is(self, "Terminating") || kl_pod_is(self, "Failed"))
        return kl_fail(err, KL_ECONFLICT, 0, "this pod is %s, and its rank is another's now", self->status);
    if (!kl_pod_is_live(self)) return report_unseen(f, err);
    out->spare = true;
    return kl_rank_assignment_copy(&f->others, &g->ranks.assignment) ? KL_OK : kl_fail_memory(err);
}

static kl_code fill(const pod_finder *f, kl_membership *out, kl_error *err) {
    for (kl_task_type task_type = 0; task_type < KL_TASK_TYPES; task_type++) {
        const kl_rank_store *ranks = &f->groups[task_type].ranks;
        out->generation += ranks->generation;
        for (size_t i = 0; i < ranks->assignment.count; i++) {
            kl_address member = {0};
            snprintf(member.host, sizeof member.host, "%s", ranks->assignment.at[i].ip);
            if (*member.host && !kl_list_push(&out->task_types[task_type], member))
                return kl_fail_memory(err);
        }
    }
    return KL_OK;
}

static kl_code look(kl_finder *finder, kl_membership *out, kl_error *err) {
    pod_finder *f = (pod_finder *)finder;
    *out = (kl_membership){.rank = -1, .in_pods = true};
    if (update(f, err)) return err->code;
    identify(f);
    const kl_pod *self = self_of(f);
    if (*f->uid && !self) return kl_fail(err, KL_ECONFLICT, 0, "this pod has been removed from the job");
    if (check_failures(f, err)) return err->code;
    if (self && kl_rank_assignment_are_done(&f->others, &f->groups[f->search.task_type].watch.pods)) {
        out->spare = out->done = true;
        return KL_OK;
    }
    for (kl_task_type task_type = 0; task_type < KL_TASK_TYPES; task_type++)
        if (settle(f, task_type, err)) return err->code;
    if (self && check_index(&f->groups[f->search.task_type], self, err)) return err->code;
    for (kl_task_type task_type = KL_TASK_TYPES; task_type--;)
        if (check_complete(f, task_type, err)) return err->code;
    if (f->search.is_member && place_self(f, out, err)) return err->code;
    f->formed |= !out->spare;
    return out->spare ? KL_OK : fill(f, out, err);
}

static void close_finder(kl_finder *finder) {
    pod_finder *f = (pod_finder *)finder;
    for (kl_task_type task_type = 0; task_type < KL_TASK_TYPES; task_type++) {
        kl_pod_watch_close(&f->groups[task_type].watch);
        kl_rank_store_free(&f->groups[task_type].ranks);
    }
    kl_kube_close(f->kube);
    free(f->others.at);
    free(f);
}

kl_code kl_find_in_pods(const kl_pod_search *search, int cancel_fd, const kl_log *log, kl_finder **out,
                        kl_error *err) {
    pod_finder *f = calloc(1, sizeof *f);
    *out = NULL;
    if (!f) return kl_fail_memory(err);
    *f = (pod_finder){.finder = {look, close_finder, {-1, -1, -1}}, .search = *search, .log = log};
    if (kl_kube_open(&(kl_kube_options){.patience_ms = PATIENCE_MS}, cancel_fd, &f->kube, err)) {
        free(f);
        return kl_error_code(err);
    }
    for (kl_task_type task_type = 0; task_type < KL_TASK_TYPES; task_type++) {
        const char *selector = search->task_types[task_type].selector;
        bool snapshot = search->task_types[task_type].kind == KL_SNAPSHOT;
        f->groups[task_type] = (group){
            {.kube = f->kube, .selector = selector, .log = log},
            {f->kube, selector, selector && !snapshot ? search->task_types[task_type].count : 0,
             .only_looks = snapshot && !(search->is_member && search->task_type == task_type), .log = log}};
    }
    *out = &f->finder;
    return KL_OK;
}
