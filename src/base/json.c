#include "base/json.h"

#include <inttypes.h>
#include <math.h>
#include <stdlib.h>
#include <string.h>

json_t *kl_json_text(const char *text) {
    json_t *json = json_string(text);
    char *plain = json ? NULL : strdup(text);
    if (!plain) return json;
    for (char *c = plain; *c; c++)
        if (*c & 0x80) *c = '?';
    json = json_string(plain);
    free(plain);
    return json;
}

json_t *kl_json_real(double value) { return isfinite(value) ? json_real(value) : json_null(); }
json_t *kl_json_id(uint64_t id) { return json_sprintf("%016" PRIx64, id); }

const char *kl_json_get_text(const json_t *object, const char *key) {
    const char *text = json_string_value(json_object_get(object, key));
    return text ? text : "";
}

int64_t kl_json_get_integer(const json_t *object, const char *key) {
    return json_integer_value(json_object_get(object, key));
}

double kl_json_get_real(const json_t *object, const char *key) {
    return json_number_value(json_object_get(object, key));
}

uint64_t kl_json_get_id(const json_t *object, const char *key) {
    return strtoull(kl_json_get_text(object, key), NULL, 16);
}

kl_code kl_json_parse_object(const kl_buf *text, const char *name, json_t **out, kl_error *err) {
    json_error_t problem;
    json_t *json = json_loadb(text->size ? (const char *)text->data : "", text->size, 0, &problem);
    *out = json_is_object(json) ? json : NULL;
    if (*out) return KL_OK;
    kl_error_set(err, KL_ECORRUPT, 0, "%s is damaged (%s)", name, json ? "not an object" : problem.text);
    json_decref(json);
    return KL_ECORRUPT;
}

void kl_json_write_line(kl_buf *out, const json_t *json) {
    char *text = json_dumps(json, 0);
    if (text) kl_buf_printf(out, "%s\n", text);
    out->failed |= !text;
    free(text);
}
