#include "operator/pod_diagnosis.h"

#include <signal.h>
#include <stdarg.h>
#include <stdio.h>

#include "base/util.h"
#include "operator/observed_state.h"

void kl_pod_diagnosis_note(kl_pod_diagnosis *diagnosis, const char *reason, const char *fmt, ...) {
    if (*diagnosis->reason) return;
    snprintf(diagnosis->reason, sizeof diagnosis->reason, "%s", reason);
    va_list args;
    va_start(args, fmt);
    vsnprintf(diagnosis->message, sizeof diagnosis->message, fmt, args);
    va_end(args);
    for (char *c = diagnosis->message; (c = strchr(c, '\n'));) *c = ' ';
}

const json_t *kl_main_container(const json_t *pod) {
    const json_t *containers = kl_at(pod, "status.containerStatuses"), *container;
    size_t i;
    json_array_foreach(containers, i, container) {
        if (kl_is_at(container, "name", kl_label_of(pod, KL_ROLE_LABEL))) return container;
    }
    return json_array_get(containers, 0);
}

bool kl_pod_is_working(const json_t *pod) {
    if (!kl_is_at(pod, "status.phase", "Running") || kl_is_terminating(pod)) return false;
    return !kl_condition_of(pod, "Ready", "False") && !kl_at(kl_main_container(pod), "state.terminated");
}

bool kl_pod_has_succeeded(const json_t *pod) {
    const json_t *end = kl_at(kl_main_container(pod), "state.terminated");
    if (kl_is_terminating(pod)) return false;
    return kl_is_at(pod, "status.phase", "Succeeded") ||
           (end && !kl_integer_at(end, "exitCode") && !kl_pod_was_disrupted(pod));
}

/* Only the kubelet's message tells this from an eviction because the node is short of something. */
static bool exceeded_own_storage(const json_t *pod) {
    const char *message = kl_text_at(pod, "status.message");
    return kl_is_at(pod, "status.reason", "Evicted") &&
           (strstr(message, "ephemeral local storage usage exceeds") ||
            strstr(message, "exceeded its local ephemeral storage limit") ||
            strstr(message, "Usage of EmptyDir volume"));
}

bool kl_pod_was_disrupted(const json_t *pod) {
    return kl_is_terminating(pod) ||
           (kl_condition_of(pod, "DisruptionTarget", "True") && !exceeded_own_storage(pod));
}

/* Makes the container's last run *newest, if that crashed and is later. */
static void see_container(const json_t *pod, const json_t *container, bool is_init, kl_crash *newest) {
    const json_t *end = kl_at(container, "state.terminated");
    if (!end) end = kl_at(container, "lastState.terminated");
    int64_t status = kl_integer_at(end, "exitCode"), ended_s = kl_seconds_at(end, "finishedAt");
    /* The kubelet makes up a status for a container that went with a restart of its node. */
    bool vanished = kl_is_at(end, "reason", "Unknown") || kl_is_at(end, "reason", "ContainerStatusUnknown");
    if (!status || vanished || (newest->pod && ended_s < newest->ended_s)) return;
    bool restarted = kl_at(container, "state.running"),
         stopped = status == 128 + SIGTERM && !kl_is_at(end, "reason", "OOMKilled");
    /* When an init container fails, the kubelet stops the sidecars before it. */
    if (is_init && stopped) return;
    /* A command that cannot be started has no time of starting. */
    int64_t began_s = kl_seconds_at(end, "startedAt");
    *newest = (kl_crash){.pod = pod,
                         .end = end,
                         .init_container = is_init ? kl_text_at(container, "name") : NULL,
                         .began_s = began_s > 0 ? began_s : ended_s,
                         .ended_s = ended_s,
                         .count = (uint32_t)kl_integer_at(container, "restartCount") + !restarted,
                         .restarted = restarted,
                         .stopped = stopped};
}

static kl_crash storage_eviction(const json_t *pod) {
    const json_t *end = kl_at(kl_main_container(pod), "state.terminated");
    int64_t ended_s = KL_MAX(kl_seconds_at(end, "finishedAt"),
                             kl_seconds_at(kl_condition_of(pod, "Ready", "False"), "lastTransitionTime"));
    ended_s = KL_MAX(ended_s, kl_seconds_at(pod, "metadata.creationTimestamp"));
    return (kl_crash){.pod = pod, .end = end, .began_s = ended_s, .ended_s = ended_s, .count = 1};
}

kl_crash kl_pod_crash(const json_t *pod) {
    kl_crash newest = {0};
    if (kl_pod_was_disrupted(pod)) return newest;
    if (exceeded_own_storage(pod)) return storage_eviction(pod);
    /* The node sets status.reason when it evicts a pod or refuses to run it. A deadline is how a pod is ended
     * whose sidecar outlives a crash. */
    if (*kl_text_at(pod, "status.reason") && !kl_is_at(pod, "status.reason", "DeadlineExceeded"))
        return newest;
    const json_t *main = kl_main_container(pod), *container;
    size_t i;
    json_array_foreach(kl_at(pod, "status.containerStatuses"), i, container) {
        if (container == main || kl_is_at(container, "name", "etcd"))
            see_container(pod, container, false, &newest);
    }
    if (newest.pod || kl_at(main, "state.running") || kl_at(main, "state.terminated")) return newest;
    json_array_foreach(kl_at(pod, "status.initContainerStatuses"), i, container) {
        see_container(pod, container, true, &newest);
    }
    return newest;
}

/* Returns ": " and the text's last line, which in a Python traceback is the exception. */
static kl_path last_line(const char *text) {
    size_t end = strlen(text);
    while (end && (unsigned char)text[end - 1] <= ' ') end--;
    size_t begin = end;
    while (begin && text[begin - 1] != '\n') begin--;
    return kl_path_of("%s%.*s", begin < end ? ": " : "", (int)(end - begin), text + begin);
}

void kl_pod_diagnosis_note_crash(kl_pod_diagnosis *diagnosis, const kl_crash *crash) {
    kl_path who = crash->init_container ? kl_path_of("the init container %s of %s", crash->init_container,
                                                     kl_name_of(crash->pod))
                                        : kl_path_of("%s", kl_name_of(crash->pod));
    const char *name = who.text, *limit = kl_text_at(json_array_get(kl_at(crash->pod, "spec.containers"), 0),
                                                     "resources.limits.memory");
    int status = (int)kl_integer_at(crash->end, "exitCode");
    kl_path said = last_line(kl_text_at(crash->end, "message"));
    if (exceeded_own_storage(crash->pod))
        kl_pod_diagnosis_note(diagnosis, "Evicted", "%s was evicted%s", name,
                              last_line(kl_text_at(crash->pod, "status.message")).text);
    else if (kl_is_at(crash->end, "reason", "OOMKilled") && *limit && !crash->init_container)
        kl_pod_diagnosis_note(diagnosis, "OOMKilled",
                              "%s ran out of its %s of memory: raise spec.%s.resources.limits.memory", name,
                              limit, kl_role_field(kl_role_of(crash->pod)));
    else if (kl_is_at(crash->end, "reason", "OOMKilled"))
        kl_pod_diagnosis_note(diagnosis, "OOMKilled", "%s ran out of memory", name);
    else if (kl_is_at(crash->end, "reason", "StartError"))
        kl_pod_diagnosis_note(diagnosis, "StartError", "%s could not start its command%s", name, said.text);
    else if (crash->stopped)
        kl_pod_diagnosis_note(diagnosis, "Crashed",
                              "%s exited with status 143, though Kubernetes did not stop it%s", name,
                              said.text);
    else if (status > 128 && status < 128 + 32)
        kl_pod_diagnosis_note(diagnosis, "Crashed", "%s died of signal %d (%s)%s", name, status - 128,
                              strsignal(status - 128), said.text);
    else
        kl_pod_diagnosis_note(diagnosis, "Crashed", "%s exited with status %d%s", name, status, said.text);
}

const json_t *kl_newest_event(const json_t *events, const json_t *object) {
    size_t i;
    const json_t *event, *newest = NULL;
    json_array_foreach(events, i, event) {
        /* A pod's own conditions say whether these still hold. */
        if (kl_is_at(event, "reason", "FailedScheduling") || kl_is_at(event, "reason", "Unhealthy")) continue;
        if (kl_is_at(event, "involvedObject.uid", kl_text_at(object, "metadata.uid")) &&
            strcmp(kl_text_at(event, "lastTimestamp"), kl_text_at(newest, "lastTimestamp")) >= 0)
            newest = event;
    }
    return newest;
}

/* The scheduler's message goes on to explain why it preempts nothing, which is of no help to the user. */
static int length_before_preemption(const char *message) {
    static const char *const tails[] = {" no new claims to deallocate", " preemption:", ". not found"};
    size_t length = strlen(message);
    for (size_t i = 0; i < KL_COUNT(tails); i++) {
        const char *tail = strstr(message, tails[i]);
        if (tail) length = KL_MIN(length, (size_t)(tail - message));
    }
    return (int)length;
}

void kl_pod_diagnosis_note_delay(kl_pod_diagnosis *diagnosis, const json_t *pod, const json_t *events) {
    const char *name = kl_name_of(pod);
    if (kl_is_terminating(pod)) return;
    const json_t *unscheduled = kl_condition_of(pod, "PodScheduled", "False"), *container;
    if (unscheduled) {
        const char *message = kl_text_at(unscheduled, "message");
        kl_pod_diagnosis_note(diagnosis, "Unschedulable", "%s has no node: %.*s", name,
                              length_before_preemption(message), message);
    }
    size_t i;
    json_array_foreach(kl_at(pod, "status.containerStatuses"), i, container) {
        const char *reason = kl_text_at(container, "state.waiting.reason");
        /* This matches a family of reasons: ErrImagePull, ImagePullBackOff, CreateContainerError and so
         * on. */
        if (strstr(reason, "Err") || strstr(reason, "Image"))
            kl_pod_diagnosis_note(diagnosis, reason, "%s cannot start: %s", name,
                                  kl_text_at(container, "state.waiting.message"));
    }
    const json_t *event = kl_is_at(pod, "status.phase", "Pending") ? kl_newest_event(events, pod) : NULL;
    if (event)
        kl_pod_diagnosis_note(diagnosis, kl_text_at(event, "reason"), "%s cannot start: %s", name,
                              kl_text_at(event, "message"));
}
