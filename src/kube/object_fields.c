#include "kube/object_fields.h"

#include <math.h>
#include <stdlib.h>
#include <time.h>

#include "base/util.h"

#define TIME_FORMAT "%Y-%m-%dT%H:%M:%S"

json_t *kl_at(const json_t *object, const char *path) {
    for (;; path++) {
        size_t length = strcspn(path, ".");
        json_t *value = json_object_getn(object, path, length);
        path += length;
        if (!*path) return json_is_null(value) ? NULL : value;
        object = value;
    }
}

const char *kl_text_at(const json_t *object, const char *path) {
    const char *text = json_string_value(kl_at(object, path));
    return text ? text : "";
}

int64_t kl_seconds_at(const json_t *object, const char *path) {
    struct tm parts = {0};
    return strptime(kl_text_at(object, path), TIME_FORMAT, &parts) ? timegm(&parts) : 0;
}

json_t *kl_time_text(int64_t seconds) {
    char text[32] = "";
    struct tm parts;
    if (gmtime_r(&(time_t){seconds}, &parts)) strftime(text, sizeof text, TIME_FORMAT "Z", &parts);
    return json_string(text);
}

unsigned long kl_pod_index(const json_t *pod) {
    return strtoul(kl_annotation_of(pod, "batch.kubernetes.io/job-completion-index"), NULL, 10);
}

const json_t *kl_condition_of(const json_t *object, const char *type, const char *status) {
    size_t i;
    const json_t *conditions = kl_at(object, "status.conditions"), *condition;
    json_array_foreach(conditions, i, condition) {
        if (kl_is_at(condition, "type", type) && kl_is_at(condition, "status", status)) return condition;
    }
    return NULL;
}

static double value_of(const char *text) {
    static const struct {
        const char *suffix;
        double factor;
    } units[] = {{"", 1},        {"n", 1e-9},    {"u", 1e-6},    {"m", 1e-3},
                 {"k", 1e3},     {"M", 1e6},     {"G", 1e9},     {"T", 1e12},
                 {"P", 1e15},    {"E", 1e18},    {"Ki", 0x1p10}, {"Mi", 0x1p20},
                 {"Gi", 0x1p30}, {"Ti", 0x1p40}, {"Pi", 0x1p50}, {"Ei", 0x1p60}};
    char *end;
    double number = strtod(text, &end);
    for (size_t i = 0; end != text && i < KL_COUNT(units); i++)
        if (!strcmp(end, units[i].suffix)) return number * units[i].factor;
    return -1;
}

int64_t kl_quantity_milli(const json_t *quantity) {
    double value = json_is_number(quantity)   ? json_number_value(quantity)
                   : json_is_string(quantity) ? value_of(json_string_value(quantity))
                                              : -1;
    return value >= 0 ? (int64_t)KL_MIN(ceil(value * 1000 - 1e-6), 0x1p62) : -1;
}

int64_t kl_requested_milli(const json_t *resources, const char *name) {
    const json_t *request = json_object_get(kl_at(resources, "requests"), name);
    return KL_MAX(kl_quantity_milli(request ? request : json_object_get(kl_at(resources, "limits"), name)),
                  0);
}
