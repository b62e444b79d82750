#include "operator/node_fit.h"

#include <stdlib.h>

#include "base/util.h"

#define MOST_OF_ANYTHING ((int64_t)1 << 46) /* This cap keeps sums over a cluster from overflowing. */

static int64_t whole(int64_t milli) { return KL_MIN((KL_MAX(milli, 0) + 999) / 1000, MOST_OF_ANYTHING); }

static kl_resources resources_of(json_t *quantities) {
    kl_resources sum = {0};
    const char *name;
    const json_t *quantity;
    json_object_foreach(quantities, name, quantity) {
        const char *slash = strchr(name, '/');
        if (!strcmp(name, "cpu"))
            sum.millicpu = KL_MIN(KL_MAX(kl_quantity_milli(quantity), 0), MOST_OF_ANYTHING);
        if (!strcmp(name, "memory")) sum.memory_bytes = whole(kl_quantity_milli(quantity));
        if (slash && !strcmp(slash, "/gpu")) sum.gpus += whole(kl_quantity_milli(quantity));
    }
    return sum;
}

kl_resources kl_node_capacity(const json_t *node) { return resources_of(kl_at(node, "status.allocatable")); }

static kl_resources container_request(const json_t *container) {
    json_t *limits = kl_at(container, "resources.limits"),
           *quantities = limits ? json_copy(limits) : json_object();
    json_object_update(quantities, kl_at(container, "resources.requests"));
    kl_resources request = resources_of(quantities);
    json_decref(quantities);
    return request;
}

static kl_resources larger_of(kl_resources a, kl_resources b) {
    return (kl_resources){KL_MAX(a.millicpu, b.millicpu), KL_MAX(a.memory_bytes, b.memory_bytes),
                          KL_MAX(a.gpus, b.gpus)};
}

kl_resources kl_pod_request(const json_t *pod_spec) {
    kl_resources sum = {0}, peak = {0};
    size_t i;
    const json_t *container;
    json_array_foreach(kl_at(pod_spec, "initContainers"), i, container) {
        kl_resources now = container_request(container);
        kl_resources_add(&now, sum, 1);
        if (kl_is_at(container, "restartPolicy", "Always")) sum = now; /* A sidecar keeps running. */
        peak = larger_of(peak, now);
    }
    json_array_foreach(kl_at(pod_spec, "containers"), i, container) {
        kl_resources_add(&sum, container_request(container), 1);
    }
    sum = larger_of(peak, sum);
    kl_resources_add(&sum, resources_of(kl_at(pod_spec, "overhead")), 1);
    return sum;
}

static bool is_tolerated(const json_t *taint, const json_t *pod_spec) {
    size_t i;
    const json_t *toleration;
    json_array_foreach(kl_at(pod_spec, "tolerations"), i, toleration) {
        const char *key = kl_text_at(toleration, "key"), *effect = kl_text_at(toleration, "effect");
        if ((!*key || kl_is_at(taint, "key", key)) && (!*effect || kl_is_at(taint, "effect", effect)) &&
            (kl_is_at(toleration, "operator", "Exists") ||
             kl_is_at(taint, "value", kl_text_at(toleration, "value"))))
            return true;
    }
    /* Clouds have the API server add this toleration to pods that ask for the resource. */
    const json_t *resources = kl_at(json_array_get(kl_at(pod_spec, "containers"), 0), "resources");
    return kl_is_at(taint, "effect", "PreferNoSchedule") ||
           kl_requested_milli(resources, kl_text_at(taint, "key"));
}

static bool meets(const char *value, const json_t *requirement) {
    const json_t *values = kl_at(requirement, "values"), *item;
    bool listed = false;
    size_t i;
    json_array_foreach(values, i, item) {
        listed |= value && json_is_string(item) && !strcmp(value, json_string_value(item));
    }
    if (kl_is_at(requirement, "operator", "In")) return listed;
    if (kl_is_at(requirement, "operator", "NotIn")) return !listed;
    if (kl_is_at(requirement, "operator", "Exists")) return value;
    if (kl_is_at(requirement, "operator", "DoesNotExist")) return !value;
    const char *bound = json_string_value(json_array_get(values, 0));
    if (!value || !bound) return false;
    int order = KL_COMPARE(strtoll(value, NULL, 10), strtoll(bound, NULL, 10));
    return order == (kl_is_at(requirement, "operator", "Gt") ? 1 : -1);
}

static bool meets_term(const json_t *node, const json_t *term) {
    size_t i;
    const json_t *labels = kl_at(node, "metadata.labels"), *requirement;
    json_array_foreach(kl_at(term, "matchExpressions"), i, requirement) {
        if (!meets(json_string_value(json_object_get(labels, kl_text_at(requirement, "key"))), requirement))
            return false;
    }
    json_array_foreach(kl_at(term, "matchFields"), i, requirement) {
        /* The node's name is the only field allowed. */
        if (!meets(kl_name_of(node), requirement)) return false;
    }
    return true;
}

bool kl_node_admits(const json_t *node, const json_t *pod_spec) {
    if (json_is_true(kl_at(node, "spec.unschedulable")) || !kl_condition_of(node, "Ready", "True"))
        return false;
    size_t i;
    const char *label;
    const json_t *item;
    json_array_foreach(kl_at(node, "spec.taints"), i, item) {
        if (!is_tolerated(item, pod_spec)) return false;
    }
    json_object_foreach(kl_at(pod_spec, "nodeSelector"), label, item) {
        if (!json_equal(item, json_object_get(kl_at(node, "metadata.labels"), label))) return false;
    }
    const json_t *terms = kl_at(
        pod_spec, "affinity.nodeAffinity.requiredDuringSchedulingIgnoredDuringExecution.nodeSelectorTerms");
    json_array_foreach(terms, i, item) {
        if (meets_term(node, item)) return true;
    }
    return !terms;
}
