#include "operator/crd_schema.h"

#include <pthread.h>
#include <regex.h>

#include "base/flags.h"
#include "base/fs.h"
#include "base/yaml.h"
#include "kube/object_fields.h"

extern const char kl_crd_text[];
__asm__(".pushsection .rodata\n"
        "kl_crd_text: .incbin \"" KILTER_CRD_FILE "\"\n"
        ".byte 0\n"
        ".popsection");

static json_t *crd;

static void read_crd(void) {
    kl_error ignored; /* The text is our own, so only a lack of memory can make this fail. */
    kl_yaml_parse(kl_span_of_text(kl_crd_text), "the CRD", &crd, &ignored);
}

static kl_code check(const json_t *schema, const json_t *value, const char *path, kl_error *err);

static kl_code check_type(const char *type, const json_t *value, const char *path, kl_error *err) {
    const char *wanted = NULL;
    if (!strcmp(type, "object") && !json_is_object(value)) wanted = "a map of fields";
    if (!strcmp(type, "array") && !json_is_array(value)) wanted = "a list";
    if (!strcmp(type, "string") && !json_is_string(value)) wanted = "text: put it in quotes";
    if (!strcmp(type, "integer") && !json_is_integer(value)) wanted = "a whole number";
    if (!strcmp(type, "boolean") && !json_is_boolean(value)) wanted = "true or false";
    return wanted ? kl_fail(err, KL_EINVAL, 0, "%s must be %s", path, wanted) : KL_OK;
}

static kl_code refuse_unknown(json_t *properties, const char *key, const char *path, kl_error *err) {
    const char *known;
    const json_t *schema;
    json_object_foreach(properties, known, schema) {
        if (kl_edit_distance(key, known) <= 2)
            return kl_fail(err, KL_EINVAL, 0, "%s has no field '%.80s'; did you mean '%s'?", path, key,
                           known);
    }
    return kl_fail(err, KL_EINVAL, 0, "%s has no field '%.80s'; `kubectl explain tj.%s` lists them", path,
                   key, path);
}

static kl_code check_object(const json_t *schema, const json_t *object, const char *path, kl_error *err) {
    json_t *properties = kl_at(schema, "properties");
    const json_t *value;
    const char *key;
    json_object_foreach((json_t *)object, key, value) {
        const json_t *field =
            properties ? json_object_get(properties, key) : kl_at(schema, "additionalProperties");
        if (properties && !field && !kl_at(schema, "x-kubernetes-preserve-unknown-fields"))
            return refuse_unknown(properties, key, path, err);
        if (field && !json_is_null(value) && check(field, value, kl_path_of("%s.%.80s", path, key).text, err))
            return err->code;
    }
    size_t i;
    json_array_foreach(kl_at(schema, "required"), i, value) {
        if (!kl_at(object, json_string_value(value)))
            return kl_fail(err, KL_EINVAL, 0, "%s.%s is missing", path, json_string_value(value));
    }
    return KL_OK;
}

static kl_code check_array(const json_t *schema, const json_t *array, const char *path, kl_error *err) {
    size_t i;
    const json_t *item;
    if (kl_at(schema, "minItems") && !json_array_size(array))
        return kl_fail(err, KL_EINVAL, 0, "%s is empty", path);
    json_array_foreach(array, i, item) {
        if (check(kl_at(schema, "items"), item, kl_path_of("%s[%zu]", path, i).text, err)) return err->code;
    }
    return KL_OK;
}

static bool matches(const char *pattern, const char *text) {
    regex_t regex;
    if (regcomp(&regex, pattern, REG_EXTENDED | REG_NOSUB)) return false;
    bool found = !regexec(&regex, text, 0, NULL, 0);
    regfree(&regex);
    return found;
}

static kl_code check_choice(const json_t *choices, const json_t *value, const char *path, kl_error *err) {
    size_t i;
    const json_t *choice;
    kl_path list = {""};
    json_array_foreach(choices, i, choice) {
        if (json_equal(choice, value)) return KL_OK;
        list = kl_path_of("%s%s%s", list.text, i ? ", " : "", json_string_value(choice));
    }
    return kl_fail(err, KL_EINVAL, 0, "%s must be one of %s", path, list.text);
}

static kl_code check_text(const json_t *schema, const json_t *value, const char *path, kl_error *err) {
    const char *pattern = kl_text_at(schema, "pattern");
    if (kl_at(schema, "minLength") && !json_string_length(value))
        return kl_fail(err, KL_EINVAL, 0, "%s is empty", path);
    if (*pattern && !matches(pattern, json_string_value(value)))
        return kl_fail(err, KL_EINVAL, 0, "%s must be an absolute path, or s3://BUCKET/PATH", path);
    return kl_at(schema, "enum") ? check_choice(kl_at(schema, "enum"), value, path, err) : KL_OK;
}

static kl_code check_integer(const json_t *schema, json_int_t value, const char *path, kl_error *err) {
    json_int_t least = kl_integer_at(schema, "minimum"), most = kl_integer_or(schema, "maximum", INT32_MAX);
    if (value >= least && value <= most) return KL_OK;
    return kl_fail(err, KL_EINVAL, 0, "%s must be from %lld to %lld", path, least, most);
}

static kl_code check_quantity(const json_t *schema, const json_t *value, const char *path, kl_error *err) {
    if (kl_quantity_milli(value) >= 0 &&
        (json_is_number(value) || matches(kl_text_at(schema, "pattern"), json_string_value(value))))
        return KL_OK;
    return kl_fail(err, KL_EINVAL, 0, "%s must be a quantity, such as 2, 500m or 4Gi", path);
}

/* This implements only the part of OpenAPI that the CRD uses. There, only a quantity has no type, and only a
 * path has a pattern. */
static kl_code check(const json_t *schema, const json_t *value, const char *path, kl_error *err) {
    if (!kl_at(schema, "type")) return check_quantity(schema, value, path, err);
    if (check_type(kl_text_at(schema, "type"), value, path, err)) return err->code;
    switch (json_typeof(value)) {
    case JSON_OBJECT: return check_object(schema, value, path, err);
    case JSON_ARRAY: return check_array(schema, value, path, err);
    case JSON_STRING: return check_text(schema, value, path, err);
    case JSON_INTEGER: return check_integer(schema, json_integer_value(value), path, err);
    default: return KL_OK;
    }
}

kl_code kl_schema_check(const json_t *spec, kl_error *err) {
    static pthread_once_t once = PTHREAD_ONCE_INIT;
    pthread_once(&once, read_crd);
    const json_t *version = json_array_get(kl_at(json_array_get(crd, 0), "spec.versions"), 0);
    if (!version) return kl_fail_memory(err);
    if (!spec) return kl_fail(err, KL_EINVAL, 0, "spec is missing");
    return check(kl_at(version, "schema.openAPIV3Schema.properties.spec"), spec, "spec", err);
}
