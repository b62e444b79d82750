/* spec_parse.c: reading a sealed spec, and saying how two differ. */
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "base/bytes.h"
#include "base/fs.h"
#include "base/json.h"
#include "job/dtype.h"
#include "job/fingerprint.h"
#include "job/optimizer_settings.h"
#include "job/parent.h"
#include "job/spec.h"

static uint32_t get_u32(const json_t *object, const char *key) {
    return (uint32_t)kl_json_get_integer(object, key);
}

static kl_code parse_tensor(kl_spec *spec, const char *name, const json_t *json, kl_error *err) {
    const char *role = kl_json_get_text(json, "role");
    kl_tensor tensor = {.name = name, .group = get_u32(json, "group")};
    static const char *const roles[] = {KL_ROLE_NAMES};
    while (tensor.role < KL_SAVED_STATE && strcmp(role, roles[tensor.role]) != 0) tensor.role++;
    if (!kl_shape_from_json(json, &tensor.dtype, &tensor.rank, tensor.shape))
        return kl_fail(err, KL_ECORRUPT, 0, "'%s' has no valid shape", name);
    return kl_spec_add_tensor(spec, &tensor, err);
}

static kl_code parse_table(kl_spec *spec, const char *name, const json_t *json, kl_error *err) {
    kl_table_config table = {.name = name,
                             .width = get_u32(json, "width"),
                             .group = get_u32(json, "group"),
                             .init_scale = (float)kl_json_get_real(json, "init_scale"),
                             .admit_count = get_u32(json, "admit_count"),
                             .evict_steps = get_u32(json, "evict_steps"),
                             .rows = (uint64_t)kl_json_get_integer(json, "rows")};
    return kl_spec_add_table(spec, &table, err);
}

/* Declares everything again, so that a text passes the same checks as a worker's calls. */
static kl_code declare(kl_spec *spec, const json_t *json, kl_error *err) {
    const char *name;
    json_t *value;
    size_t index;
    const json_t *parent = json_object_get(json, "parent");
    if (parent && kl_spec_set_parent(spec, parent, err)) return err->code;
    json_array_foreach(json_object_get(json, "groups"), index, value) {
        kl_optimizer optimizer;
        if (kl_optimizer_from_json(value, &optimizer, err) || kl_spec_add_group(spec, &optimizer, err))
            return err->code;
    }
    json_object_foreach(json_object_get(json, "tensors"), name, value) {
        if (parse_tensor(spec, name, value, err)) return err->code;
    }
    json_object_foreach(json_object_get(json, "tables"), name, value) {
        if (parse_table(spec, name, value, err)) return err->code;
    }
    json_object_foreach(json_object_get(json, "aliases"), name, value) {
        if (kl_spec_add_alias(spec, name, json_string_value(value), err)) return err->code;
    }
    static const char *const sections[] = {"settings", "metadata"};
    for (size_t i = 0; i < KL_COUNT(sections); i++) {
        json_object_foreach(json_object_get(json, sections[i]), name, value) {
            if (kl_spec_add_text(spec, sections[i], name, json_string_value(value), err)) return err->code;
        }
    }
    json_object_foreach(json_object_get(json, "fingerprints"), name, value) {
        if (kl_spec_add_fingerprint(spec, name, json_incref(value), err)) return err->code;
    }
    if (!json_equal(spec->json, json))
        return kl_fail(err, KL_ECORRUPT, 0, "they hold something that this version does not know");
    return kl_spec_check_parent(spec, err) ? err->code : kl_spec_seal(spec, err);
}

kl_code kl_spec_parse(const char *text, kl_spec **out, kl_error *err) {
    *out = NULL;
    json_error_t problem;
    json_t *json = json_loads(text, 0, &problem);
    if (!json) return kl_fail(err, KL_ECORRUPT, 0, "the job's settings are damaged: %s", problem.text);
    kl_job job = kl_run_from_json(json_object_get(json, "job"));
    kl_spec *spec = NULL;
    kl_code rc = kl_spec_new(&job, &spec, err);
    if (!rc) rc = declare(spec, json, err);
    json_decref(json);
    if (!rc) {
        *out = spec;
        return KL_OK;
    }
    kl_spec_free(spec);
    if (rc != KL_ENOMEM) err->code = KL_ECORRUPT;
    return kl_wrap(err, "the job's settings are damaged");
}

enum { MOST_NAMED = 3, LONGEST_VALUE = 72 };

typedef struct {
    kl_buf text;
    size_t count;
} differences;

static void show(kl_buf *out, const json_t *value) {
    char *dumped = value ? json_dumps(value, JSON_ENCODE_ANY | JSON_REAL_PRECISION(15)) : NULL;
    const char *text = json_is_string(value) ? json_string_value(value) : dumped ? dumped : "absent";
    int length = (int)strnlen(text, LONGEST_VALUE);
    while (length && (text[length] & 0xc0) == 0x80) length--; /* Do not cut inside a character. */
    kl_buf_printf(out, "%.*s%s", length, *text ? text : "''", text[length] ? "..." : "");
    free(dumped);
}

/* `depth` is how many levels of objects to go down before values are shown whole. */
static void compare(differences *found, const char *what, json_t *job, json_t *newcomer, int depth) {
    if (job == newcomer || json_equal(job, newcomer)) return;
    if (depth && json_is_object(job) && json_is_object(newcomer)) {
        const char *name, *space = *what ? " " : "";
        json_t *value;
        json_object_foreach(job, name, value) {
            compare(found, kl_path_of("%s%s%s", what, space, name).text, value,
                    json_object_get(newcomer, name), depth - 1);
        }
        json_object_foreach(newcomer, name, value) {
            if (!json_object_get(job, name))
                compare(found, kl_path_of("%s%s%s", what, space, name).text, NULL, value, 0);
        }
    } else if (++found->count <= MOST_NAMED) {
        kl_buf_printf(&found->text, "%s%.200s is ", found->count > 1 ? "; " : "", what);
        show(&found->text, newcomer);
        kl_buf_printf(&found->text, " here, but ");
        show(&found->text, job);
        kl_buf_printf(&found->text, " in the job");
    }
}

static void compare_specs(differences *found, const json_t *job, const json_t *newcomer) {
    static const struct {
        const char *section, *what;
    } sections[] = {
        {"settings", ""}, {"job", ""}, {"tensors", "tensor"}, {"tables", "table"}, {"aliases", "tied name"}};
    json_t *parent = json_object_get(job, "parent"), *new_parent = json_object_get(newcomer, "parent");
    compare(found, "the parent", json_object_get(parent, "path"), json_object_get(new_parent, "path"), 0);
    if (!found->count)
        compare(found, "the SHA-256 of the parent's model", json_object_get(parent, "model_sha256"),
                json_object_get(new_parent, "model_sha256"), 0);
    if (found->count) return;
    for (size_t i = 0; i < KL_COUNT(sections); i++) {
        const char *section = sections[i].section;
        compare(found, sections[i].what, json_object_get(job, section), json_object_get(newcomer, section),
                2);
        if (found->count && !i)
            /* The worker's own settings explain a difference best, and the other differences follow from
             * them. */
            return;
    }
    json_t *groups = json_object_get(job, "groups"), *new_groups = json_object_get(newcomer, "groups");
    for (size_t g = 0; g < KL_MAX(json_array_size(groups), json_array_size(new_groups)); g++)
        compare(found, kl_path_of("optimizer group %zu", g).text, json_array_get(groups, g),
                json_array_get(new_groups, g), 1);
    compare(found, "what is not taken from the parent:", json_object_get(parent, "changes"),
            json_object_get(new_parent, "changes"), 1);
    if (!found->count)
        compare(found, "metadata", json_object_get(job, "metadata"), json_object_get(newcomer, "metadata"),
                1);
}

/* A fingerprint that only one side has is ignored, since a worker leaves out what it cannot reproduce. */
static void compare_fingerprints(differences *found, const json_t *job, const json_t *newcomer) {
    const char *name;
    json_t *kept;
    json_object_foreach(json_object_get(job, "fingerprints"), name, kept) {
        const json_t *shown = json_object_get(json_object_get(newcomer, "fingerprints"), name);
        if (shown && !kl_fingerprint_matches(kept, shown) && ++found->count <= MOST_NAMED)
            kl_buf_printf(&found->text, "%s%.200s differs from the job's", found->count > 1 ? "; " : "",
                          name);
    }
}

/* The caller frees the result, which is NULL if out of memory. */
static char *text_without_fingerprints(json_t *json) {
    json_t *rest = json_copy(json);
    json_object_del(rest, "fingerprints");
    char *text = json_dumps(rest, JSON_COMPACT | JSON_REAL_PRECISION(17));
    json_decref(rest);
    return text;
}

/* Texts are compared, since json_equal ignores the order that numbers the tensors and tables. */
static bool declare_the_same(json_t *job, json_t *newcomer) {
    char *ours = text_without_fingerprints(job), *theirs = text_without_fingerprints(newcomer);
    bool same = ours && theirs && !strcmp(ours, theirs);
    free(ours);
    free(theirs);
    return same;
}

kl_code kl_spec_match(const kl_spec *job, const char *newcomer, kl_error *err) {
    if (!strcmp(job->text, newcomer)) return KL_OK;
    json_t *json = json_loads(newcomer, 0, NULL);
    differences found = {0};
    bool same = declare_the_same(job->json, json);
    if (same)
        compare_fingerprints(&found, job->json, json);
    else
        compare_specs(&found, job->json, json);
    json_decref(json);
    if (same && !found.count) return KL_OK;
    if (!found.count)
        kl_buf_printf(&found.text, "its tensors, tables or settings are declared in another order");
    if (found.count > MOST_NAMED) kl_buf_printf(&found.text, "; and %zu more", found.count - MOST_NAMED);
    if (same)
        kl_buf_printf(&found.text,
                      ". Either the data or the code has changed, or it depends on random numbers "
                      "with no seed, or on the order of a Python set: for that, start every "
                      "worker with PYTHONHASHSEED=0, and without -E or -I");
    kl_code rc = kl_fail(err, KL_ECONFLICT, 0, "%s",
                         found.text.failed ? "the settings differ" : (char *)found.text.data);
    kl_buf_free(&found.text);
    return rc;
}
