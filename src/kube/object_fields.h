/* object_fields.h: reading Kubernetes objects. A path is keys joined by dots. Whatever is absent, or of
 * another type, gives NULL, "" or 0, and every object may be NULL. What is returned is borrowed. */
#ifndef KL_KUBE_OBJECT_FIELDS_H
#define KL_KUBE_OBJECT_FIELDS_H

#include <stdbool.h>
#include <string.h>

#include "base/clock.h"
#include "base/json.h"

json_t *kl_at(const json_t *object, const char *path);
const char *kl_text_at(const json_t *object, const char *path);
static inline int64_t kl_integer_at(const json_t *object, const char *path) {
    return json_integer_value(kl_at(object, path));
}
static inline int64_t kl_integer_or(const json_t *object, const char *path, int64_t otherwise) {
    return kl_at(object, path) ? kl_integer_at(object, path) : otherwise;
}
static inline bool kl_is_at(const json_t *object, const char *path, const char *text) {
    return !strcmp(kl_text_at(object, path), text);
}
int64_t kl_seconds_at(const json_t *object, const char *path); /* Parses a time into seconds since 1970. */
json_t *kl_time_text(int64_t seconds);                         /* The caller owns the result. */
static inline int64_t kl_wall_s(void) { return (int64_t)(kl_wall_us() / 1000000); }

static inline const char *kl_name_of(const json_t *object) { return kl_text_at(object, "metadata.name"); }
static inline const char *kl_label_of(const json_t *object, const char *label) {
    return kl_json_get_text(kl_at(object, "metadata.labels"), label);
}
static inline const char *kl_annotation_of(const json_t *object, const char *name) {
    return kl_json_get_text(kl_at(object, "metadata.annotations"), name);
}
static inline bool kl_is_terminating(const json_t *object) {
    return kl_at(object, "metadata.deletionTimestamp");
}
static inline bool kl_pod_has_ended(const json_t *pod) {
    return kl_is_at(pod, "status.phase", "Succeeded") || kl_is_at(pod, "status.phase", "Failed");
}
unsigned long kl_pod_index(const json_t *pod); /* Returns its index in an Indexed Job. */
/* Returns the condition of this type if it has this status, and otherwise NULL. */
const json_t *kl_condition_of(const json_t *object, const char *type, const char *status);

/* Returns how much of one resource a container's `resources` take, in thousandths: the request, or else the
 * limit. */
int64_t kl_requested_milli(const json_t *resources, const char *name);
/* Converts a quantity such as "500m" or 2 to thousandths, rounded up. Returns -1 if it is not a quantity. */
int64_t kl_quantity_milli(const json_t *quantity);

#endif
