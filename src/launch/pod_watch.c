#include "launch/pod_watch.h"

#include <netdb.h>
#include <poll.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "base/clock.h"
#include "base/system_info.h"
#include "kube/object_fields.h"
#include "launch/env_settings.h"
#include "net/address.h"

enum { MOST_DESCRIBED = 4, POLL_MS = 1000 };

static int index_of(const json_t *pod) {
    const char *text = kl_annotation_of(pod, KL_RANK_ANNOTATION);
    if (!*text) text = kl_annotation_of(pod, "batch.kubernetes.io/job-completion-index");
    if (!*text) text = kl_label_of(pod, "apps.kubernetes.io/pod-index");
    if (!*text) return KL_NO_INDEX;
    char *end;
    long index = strtol(text, &end, 10);
    return *end || index < 0 || index > KL_BAD_INDEX ? KL_BAD_INDEX : (int)index;
}

static const json_t *controller_of(const json_t *pod) {
    const json_t *owners = kl_at(pod, "metadata.ownerReferences");
    for (size_t i = 0; i < json_array_size(owners); i++)
        if (json_is_true(kl_at(json_array_get(owners, i), "controller"))) return json_array_get(owners, i);
    return NULL;
}

static kl_pod pod_of(const json_t *object) {
    return (kl_pod){.name = kl_name_of(object),
                    .uid = kl_text_at(object, "metadata.uid"),
                    .ip = kl_text_at(object, "status.podIP"),
                    .created = kl_text_at(object, "metadata.creationTimestamp"),
                    .status = kl_is_terminating(object) ? "Terminating" : kl_text_at(object, "status.phase"),
                    .owner = controller_of(object),
                    .index = index_of(object),
                    .object = object};
}

static int by_uid(const void *a, const void *b) {
    return strcmp(((const kl_pod *)a)->uid, ((const kl_pod *)b)->uid);
}

kl_code kl_pods_set(kl_pods *pods, json_t *items, kl_error *err) {
    size_t count = json_array_size(items);
    if (!kl_list_reserve(&pods->list, count + 1)) return kl_fail_memory(err);
    json_decref(pods->items);
    pods->items = json_incref(items);
    pods->list.count = count;
    for (size_t i = 0; i < count; i++) pods->list.at[i] = pod_of(json_array_get(items, i));
    qsort(pods->list.at, count, sizeof(kl_pod), by_uid);
    return KL_OK;
}

void kl_pods_free(kl_pods *pods) {
    free(pods->list.at);
    json_decref(pods->items);
    *pods = (kl_pods){0};
}

const kl_pod *kl_pods_find(const kl_pods *pods, const char *uid) {
    if (!pods->list.count) return NULL;
    return bsearch(&(kl_pod){.uid = uid}, pods->list.at, pods->list.count, sizeof(kl_pod), by_uid);
}

uint32_t kl_pods_count(const kl_pods *pods, const char *status) {
    uint32_t count = 0;
    for (size_t i = 0; i < pods->list.count; i++) count += kl_pod_is(&pods->list.at[i], status);
    return count;
}

bool kl_pod_is(const kl_pod *pod, const char *status) { return !strcmp(pod->status, status); }
bool kl_pod_is_live(const kl_pod *pod) { return kl_pod_is(pod, "Running") && *pod->ip; }

bool kl_pod_is_ready(const kl_pod *pod) {
    const json_t *containers = kl_at(pod->object, "status.containerStatuses");
    for (size_t i = 0; i < json_array_size(containers); i++)
        if (!json_is_true(json_object_get(json_array_get(containers, i), "ready"))) return false;
    return json_array_size(containers);
}

/* Older clusters give only the reason. */
bool kl_pod_has_crashed(const kl_pod *pod) {
    static const char *const blameless[] = {"Evicted",  "Preempting",   "Terminated",
                                            "Shutdown", "NodeShutdown", "NodeLost"};
    for (size_t i = 0; i < KL_COUNT(blameless); i++)
        if (kl_is_at(pod->object, "status.reason", blameless[i])) return false;
    return kl_pod_is(pod, "Failed") && !kl_condition_of(pod->object, "DisruptionTarget", "True");
}

static const char *reason_of(const kl_pod *pod) {
    const char *reason = kl_text_at(pod->object, "status.reason");
    const json_t *containers = kl_at(pod->object, "status.containerStatuses");
    for (size_t i = 0; !*reason && i < json_array_size(containers); i++) {
        reason = kl_text_at(json_array_get(containers, i), "state.waiting.reason");
        if (!*reason) reason = kl_text_at(json_array_get(containers, i), "state.terminated.reason");
    }
    return *reason ? reason : kl_text_at(kl_condition_of(pod->object, "PodScheduled", "False"), "reason");
}

kl_path kl_pods_describe_trouble(const kl_pods *pods, bool must_be_ready) {
    kl_path out = {""};
    size_t count = 0;
    for (size_t i = 0; i < pods->list.count; i++) {
        const kl_pod *pod = &pods->list.at[i];
        bool runs = kl_pod_is(pod, "Running");
        if ((must_be_ready ? kl_pod_is_ready(pod) : runs) || count++ >= MOST_DESCRIBED) continue;
        out = kl_path_of("%s; %s is %s", out.text, pod->name, runs ? "not ready" : pod->status);
        if (*reason_of(pod)) out = kl_path_of("%s (%s)", out.text, reason_of(pod));
    }
    return count > MOST_DESCRIBED ? kl_path_of("%s; and %zu more", out.text, count - MOST_DESCRIBED) : out;
}

/* ---- Which pod this is ---- */

/* The kubelet mounts /etc/hosts from a folder that is named after the pod, even on the host's network. */
static bool read_mounted_uid(char uid[64]) {
    FILE *mounts = kl_environment("KUBERNETES_SERVICE_HOST") ? fopen("/proc/self/mountinfo", "re") : NULL;
    *uid = '\0';
    for (char line[4096]; mounts && !*uid && fgets(line, sizeof line, mounts);) {
        const char *end = strstr(line, "/etc-hosts /etc/hosts "), *start = end;
        while (start && start > line && start[-1] != '/') start--;
        if (start) snprintf(uid, 64, "%.*s", (int)(end - start), start);
    }
    if (mounts) fclose(mounts);
    return *uid;
}

static const kl_pod *find_named(const kl_pods *pods, const char *name) {
    for (size_t i = 0; i < pods->list.count; i++)
        if (!strcmp(pods->list.at[i].name, name)) return &pods->list.at[i];
    return NULL;
}

/* Pods on the host's network share an address, so it says nothing of them. */
static const kl_pod *find_at(const kl_pods *pods, const char *ip) {
    for (const kl_pod *pod = pods->list.at; pod < pods->list.at + pods->list.count; pod++)
        if (kl_pod_is_live(pod) && !strcmp(pod->ip, ip) &&
            !json_is_true(kl_at(pod->object, "spec.hostNetwork")))
            return pod;
    return NULL;
}

static const kl_pod *find_by_host(const kl_pods *pods) {
    const kl_pod *pod = find_named(pods, kl_this_host().text);
    if (pod) return pod;
    if (kl_environment("POD_IP")) return find_at(pods, kl_environment("POD_IP"));
    kl_address host = {0};
    struct sockaddr_storage found;
    snprintf(host.host, sizeof host.host, "%s", kl_this_host().text);
    if (kl_address_resolve(&host, &found, &(kl_error){0}) ||
        getnameinfo((struct sockaddr *)&found, sizeof found, host.host, sizeof host.host, NULL, 0,
                    NI_NUMERICHOST))
        return NULL;
    return find_at(pods, host.host);
}

const kl_pod *kl_pods_find_self(const kl_pods *pods) {
    char uid[64];
    if (!pods->list.count) return NULL;
    if (kl_environment("POD_UID")) return kl_pods_find(pods, kl_environment("POD_UID"));
    if (kl_environment("POD_NAME")) return find_named(pods, kl_environment("POD_NAME"));
    const kl_pod *pod = read_mounted_uid(uid) ? kl_pods_find(pods, uid) : NULL;
    return pod ? pod : find_by_host(pods);
}

/* ---- Asking the server ---- */

const char *kl_pods_namespace(const kl_kube *kube) {
    return kl_variable_or("NAMESPACE", kl_kube_namespace(kube));
}

static kl_kube_target target_of(const kl_kube *kube, const char *selector) {
    return (kl_kube_target){"v1", "pods", kl_pods_namespace(kube), .labels = *selector ? selector : NULL};
}

kl_code kl_pods_list(kl_kube *kube, const char *selector, kl_pods *pods, kl_error *err) {
    kl_kube_target target = target_of(kube, selector);
    json_t *list;
    if (kl_kube_list(kube, &target, &list, err)) return err->code;
    kl_code rc = kl_pods_set(pods, json_object_get(list, "items"), err);
    json_decref(list);
    return rc;
}

static kl_code poll_once(kl_pod_watch *w, kl_error *err) {
    if (kl_now_ms() < w->poll_ms) return w->failure.code ? (*err = w->failure).code : KL_OK;
    kl_code rc = kl_pods_list(w->kube, w->selector, &w->pods, err);
    w->poll_ms = kl_now_ms() + POLL_MS;
    w->changed |= !rc;
    return rc;
}

/* Falls back on polling, since the roles made for Paddle's old scripts allow listing pods but not watching
 * them. */
static kl_code fall_back(kl_pod_watch *w, kl_error *err) {
    kl_error refusal = *err;
    kl_informer_close(w->informer);
    w->informer = NULL;
    if (poll_once(w, err)) return err->code;
    kl_logf(w->log, "changes are seen up to a second late: %s", refusal.text);
    return KL_OK;
}

static kl_code read_informer(kl_pod_watch *w, kl_error *err) {
    kl_kube_target target = target_of(w->kube, w->selector);
    if (!w->informer && kl_informer_open(w->kube, &target, &w->informer, err)) return err->code;
    bool has_changed = poll(&(struct pollfd){.fd = kl_informer_fd(w->informer), .events = POLLIN}, 1, 0) > 0;
    if (!has_changed && w->pods.items && !w->failure.code) return KL_OK;
    json_t *items;
    kl_code rc = kl_informer_read(w->informer, &items, err);
    if (rc) return rc == KL_EINVAL ? fall_back(w, err) : rc;
    rc = kl_pods_set(&w->pods, items, err);
    json_decref(items);
    w->changed = true;
    return rc;
}

kl_code kl_pod_watch_update(kl_pod_watch *watch, kl_error *err) {
    kl_code rc = watch->poll_ms ? poll_once(watch, err) : read_informer(watch, err);
    watch->failure.code = KL_OK;
    if (rc) watch->failure = *err;
    return rc;
}

int kl_pod_watch_fd(const kl_pod_watch *watch) {
    return watch->informer ? kl_informer_fd(watch->informer) : -1;
}

void kl_pod_watch_close(kl_pod_watch *watch) {
    kl_informer_close(watch->informer);
    kl_pods_free(&watch->pods);
}
