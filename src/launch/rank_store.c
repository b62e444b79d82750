#include "launch/rank_store.h"

#include <inttypes.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "base/hash.h"
#include "base/json.h"
#include "kube/object_fields.h"

#define API "coordination.k8s.io/v1"
/* The annotation has a line for each rank, which is "UID IP" or empty. */
#define RANKS_KEY "kilter.dev/ranks"
#define SELECTOR_KEY "kilter.dev/selector"

enum { FORBIDDEN = 403, MOST_TRIES = 20 };

void kl_rank_store_free(kl_rank_store *ranks) {
    free(ranks->assignment.at);
    free(ranks->recorded.at);
}

static bool parse_ranks(const char *text, kl_rank_assignment *out) {
    for (out->count = 0; *text && out->count < KL_MAX_RANKS; text += *text == '\n') {
        char line[sizeof(kl_rank_holder)];
        kl_rank_holder holder = {0};
        snprintf(line, sizeof line, "%.*s", (int)strcspn(text, "\n"), text);
        if (sscanf(line, "%47s %47s", holder.uid, holder.ip) != 2) *holder.uid = '\0';
        if (!kl_list_push(out, holder)) return false;
        text += strcspn(text, "\n");
    }
    return true;
}

static json_t *format_ranks(const kl_rank_assignment *assignment) {
    kl_buf text = {0};
    for (const kl_rank_holder *holder = assignment->at; holder < assignment->at + assignment->count; holder++)
        kl_buf_printf(&text, "%s%s%s\n", holder->uid, *holder->uid ? " " : "", holder->ip);
    json_t *json = text.failed ? NULL : json_string(kl_buf_text(&text));
    kl_buf_free(&text);
    return json;
}

static json_t *reference_to(const kl_pod *pod) {
    if (!pod->owner)
        return json_pack("{ss ss ss ss}", "apiVersion", "v1", "kind", "Pod", "name", pod->name, "uid",
                         pod->uid);
    json_t *reference = json_deep_copy(pod->owner);
    json_object_del(reference, "controller");
    json_object_del(reference, "blockOwnerDeletion");
    return reference;
}

/* Kubernetes deletes the record with the last of its owners. Those are the holders' controllers, and the
 * holders that have no controller. */
static json_t *owners_of(const kl_rank_assignment *assignment, const kl_pods *pods) {
    json_t *by_uid = json_object(), *owners = json_array(), *reference;
    for (size_t i = 0; i < assignment->count; i++) {
        const kl_pod *pod = kl_pods_find(pods, assignment->at[i].uid);
        if (pod)
            json_object_set_new(by_uid, pod->owner ? kl_json_get_text(pod->owner, "uid") : pod->uid,
                                reference_to(pod));
    }
    const char *uid;
    json_object_foreach(by_uid, uid, reference) json_array_append(owners, reference);
    json_decref(by_uid);
    return owners;
}

static kl_code write_record(kl_rank_store *r, kl_kube_target target, const json_t *old, const kl_pods *pods,
                            kl_error *err) {
    uint32_t generation =
        r->generation + (r->recorded.count && !kl_rank_assignment_equal(&r->assignment, &r->recorded));
    json_t *lease = json_pack(
        "{ss ss s{ss sO* so s{so so}} s{sI}}", "apiVersion", API, "kind", "Lease", "metadata", "name",
        target.name, "resourceVersion", kl_at(old, "metadata.resourceVersion"), "ownerReferences",
        owners_of(&r->assignment, pods), "annotations", SELECTOR_KEY, kl_json_text(r->selector), RANKS_KEY,
        format_ranks(&r->assignment), "spec", "leaseTransitions", (json_int_t)generation);
    if (!lease) return kl_fail_memory(err);
    if (!old) target.name = NULL;
    kl_code rc = kl_kube_call(r->kube, old ? KL_KUBE_UPDATE : KL_KUBE_CREATE, &target, lease, NULL, err);
    json_decref(lease);
    if (rc) return rc;
    r->generation = generation;
    return kl_rank_assignment_copy(&r->recorded, &r->assignment) ? KL_OK : kl_fail_memory(err);
}

/* If there is no record it may have been deleted, so what was last read from it still stands. */
static kl_code read_record(kl_rank_store *r, const kl_kube_target *target, json_t **lease, kl_error *err) {
    kl_code rc = kl_kube_call(r->kube, KL_KUBE_GET, target, NULL, lease, err);
    if (rc) return rc == KL_ENOTFOUND ? KL_OK : rc;
    r->generation = (uint32_t)kl_integer_at(*lease, "spec.leaseTransitions");
    return parse_ranks(kl_annotation_of(*lease, RANKS_KEY), &r->recorded) ? KL_OK : kl_fail_memory(err);
}

static bool misses_a_holder(const kl_rank_assignment *assignment, const kl_pods *pods) {
    for (size_t i = 0; i < assignment->count; i++)
        if (*assignment->at[i].uid && !kl_pods_find(pods, assignment->at[i].uid)) return true;
    return false;
}

static bool is_full(const kl_rank_store *r) {
    return kl_rank_assignment_taken(&r->assignment) >= KL_MAX(r->count, 1);
}

static kl_code assign(kl_rank_store *r, const kl_rank_assignment *before, const kl_pods *pods,
                      kl_error *err) {
    return kl_rank_assignment_assign(before, pods, r->count, &r->assignment) ? KL_OK : kl_fail_memory(err);
}

static kl_code try_to_agree(kl_rank_store *r, const kl_pods *pods, kl_error *err) {
    kl_path name = kl_path_of("kilter-ranks-%016" PRIx64, kl_hash(r->selector, strlen(r->selector), 0));
    kl_kube_target target = {API, "leases", kl_pods_namespace(r->kube), .name = name.text};
    json_t *lease = NULL;
    kl_pods fresh = {0};
    kl_code rc = read_record(r, &target, &lease, err);
    /* A holder may be newer than our list. Only a list that is newer than the record shows that it is gone.
     */
    if (!rc && misses_a_holder(&r->recorded, pods)) {
        rc = kl_pods_list(r->kube, r->selector, &fresh, err);
        pods = &fresh;
    }
    if (!rc) rc = assign(r, &r->recorded, pods, err);
    if (!rc && !r->only_looks && is_full(r) &&
        !(lease && kl_rank_assignment_equal(&r->assignment, &r->recorded)))
        rc = write_record(r, target, lease, pods, err);
    kl_pods_free(&fresh);
    json_decref(lease);
    return rc;
}

static kl_code agree(kl_rank_store *r, const kl_pods *pods, kl_error *err) {
    for (int i = 0; i < MOST_TRIES; i++) {
        kl_code rc = try_to_agree(r, pods, err);
        if (rc != KL_ECONFLICT && rc != KL_ENOTFOUND) return rc;
    }
    return kl_fail(err, KL_EUNAVAILABLE, 0, "the ranks of %s keep changing: %s", r->selector, err->text);
}

static bool all_have_an_index(const kl_pods *pods) {
    for (size_t i = 0; i < pods->list.count; i++)
        if (pods->list.at[i].index == KL_NO_INDEX) return false;
    return true;
}

static kl_code do_without_record(kl_rank_store *r, const kl_pods *pods, kl_error *err) {
    if (!r->warned && !r->only_looks && !all_have_an_index(pods)) {
        r->warned = true;
        kl_logf(r->log,
                "the ranks of %s follow the pods' addresses, so they may shift when a pod is replaced. For "
                "stable ones, allow get, create and update on leases, or use an Indexed Job (%s)",
                r->selector, r->refusal.text);
    }
    r->generation = 0;
    return assign(r, NULL, pods, err);
}

kl_code kl_rank_store_settle(kl_rank_store *ranks, const kl_pods *pods, kl_error *err) {
    if (ranks->forbidden) return do_without_record(ranks, pods, err);
    if (assign(ranks, &ranks->recorded, pods, err)) return err->code;
    /* The record changes only for a reason that shows in the pods. */
    if (kl_rank_assignment_equal(&ranks->assignment, &ranks->recorded)) return KL_OK;
    if (!is_full(ranks) && kl_pods_count(pods, "Running") + kl_pods_count(pods, "Succeeded") < ranks->count)
        return KL_OK;
    kl_code rc = agree(ranks, pods, err);
    if (rc != KL_EINVAL || kl_kube_status(ranks->kube) != FORBIDDEN) return rc;
    ranks->forbidden = true;
    ranks->refusal = *err;
    return do_without_record(ranks, pods, err);
}
