#include "operator/observed_state.h"

void kl_observed_free(kl_observed *observed) {
    json_decref(observed->record);
    for (kl_pod_role role = 0; role < KL_POD_ROLES; role++) json_decref(observed->workloads[role]);
    json_decref(observed->pods);
    json_decref(observed->events);
    *observed = (kl_observed){0};
}

kl_pod_role kl_role_of(const json_t *object) {
    kl_pod_role role = 0;
    while (role < KL_POD_ROLES && strcmp(kl_label_of(object, KL_ROLE_LABEL), kl_pod_role_name(role)) != 0)
        role++;
    return role;
}

json_t *kl_observed_recorded(const kl_training_job *job, const kl_observed *observed, const char *key) {
    if (!kl_is_current(job, observed->record)) return NULL;
    return json_loads(kl_json_get_text(kl_at(observed->record, "data"), key), 0, NULL);
}

uint32_t kl_observed_workers(const kl_training_job *job, const kl_observed *observed) {
    const json_t *workload = observed->workloads[KL_POD_WORKER];
    return kl_is_current(job, workload) ? (uint32_t)kl_integer_at(workload, "spec.parallelism") : 0;
}

bool kl_is_held(const kl_training_job *job, const kl_observed *observed) {
    const json_t *workload = observed->workloads[KL_POD_WORKER];
    return kl_is_current(job, workload) ? json_is_true(kl_at(workload, "spec.suspend")) : job->suspended;
}

kl_code kl_observed_fetch_workloads(kl_kube *kube, const kl_training_job *job, kl_observed *observed,
                                    kl_error *err) {
    for (kl_pod_role role = 0; role < KL_POD_ROLES; role++) {
        kl_path name = kl_workload_name(job, role);
        bool is_job = role >= KL_POD_WORKER;
        kl_kube_target target = {is_job ? "batch/v1" : "apps/v1", is_job ? "jobs" : "replicasets",
                                 job->namespace, .name = name.text};
        json_decref(observed->workloads[role]);
        kl_code rc = kl_kube_call(kube, KL_KUBE_GET, &target, NULL, &observed->workloads[role], err);
        if (rc && rc != KL_ENOTFOUND) return rc;
    }
    return KL_OK;
}
