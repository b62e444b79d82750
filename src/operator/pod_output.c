#include "operator/pod_output.h"

#include "base/util.h"
#include "operator/manifests.h"
#include "operator/pod_diagnosis.h"

enum {
    /* With these limits three roles fit in the megabyte of a ConfigMap. */
    PODS_PER_ROLE = 16,
    KEPT_BYTES = 16 << 10,
    KEPT_LINES = 200,
    PATIENCE_MS = 3000, /* A node that does not answer must not hold up the operator for each of its pods. */
};

static kl_code read_run(kl_kube *kube, const json_t *pod, uint32_t lines, bool previous, kl_buf *out,
                        kl_error *err) {
    kl_path query =
        kl_path_of("container=%s&previous=%s%s", kl_text_at(kl_main_container(pod), "name"),
                   previous ? "true" : "false", lines ? kl_path_of("&tailLines=%u", lines).text : "");
    kl_kube_target target = {
        "v1", "pods", kl_text_at(pod, "metadata.namespace"), kl_name_of(pod), "log", .query = query.text};
    return kl_kube_get_text(kube, &target, out, err);
}

kl_code kl_pod_output_read(kl_kube *kube, const json_t *pod, uint32_t lines, kl_buf *out, kl_error *err) {
    const json_t *container = kl_main_container(pod);
    /* While a container waits to be restarted, both requests give its last run. */
    bool waits = !container || kl_at(container, "state.waiting");
    if (kl_at(container, "lastState.terminated") && read_run(kube, pod, lines, true, out, err) && waits)
        return err->code;
    return waits ? KL_OK : read_run(kube, pod, lines, false, out, err);
}

json_t *kl_pod_output_text(kl_buf *output, size_t most_bytes) {
    size_t from = output->size - KL_MIN(output->size, most_bytes);
    for (size_t i = from; i < output->size; i++)
        if (!output->data[i]) output->data[i] = '?';
    kl_write_u8(output, 0);
    return output->failed ? NULL : kl_json_text((const char *)output->data + from);
}

void kl_pod_output_save(kl_kube *kube, const kl_training_job *job, const kl_observed *observed,
                        const kl_log *log) {
    uint32_t saved[KL_POD_ROLES] = {0};
    uint64_t deadline_ms = kl_now_ms() + PATIENCE_MS;
    json_t *data = json_object(), *pod;
    kl_error err;
    size_t i;
    json_array_foreach(observed->pods, i, pod) {
        kl_pod_role role = kl_role_of(pod);
        if (role >= KL_POD_MONITOR || !kl_is_current(job, pod) || kl_pod_has_ended(pod) ||
            kl_is_terminating(pod) || saved[role] == PODS_PER_ROLE)
            continue;
        kl_buf output = {0};
        kl_code rc = kl_pod_output_read(kube, pod, KEPT_LINES, &output, &err);
        if (rc && rc != KL_ENOTFOUND) kl_logf(log, "a pod's output was not kept: %s", err.text);
        if (!rc && output.size)
            saved[role] +=
                !json_object_set_new(data, kl_name_of(pod), kl_pod_output_text(&output, KEPT_BYTES));
        kl_buf_free(&output);
        if (rc && kl_now_ms() > deadline_ms) break;
    }
    kl_path name = kl_output_name(job->name);
    json_t *patch = json_pack("{sO}", "data", data);
    if (json_object_size(data) &&
        kl_kube_call(kube, KL_KUBE_MERGE_PATCH,
                     &(kl_kube_target){"v1", "configmaps", job->namespace, .name = name.text}, patch, NULL,
                     &err))
        kl_logf(log, "the pods' output was not kept: %s", err.text);
    json_decref(patch);
    json_decref(data);
}
