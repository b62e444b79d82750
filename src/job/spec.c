/* spec.c: declaring a job, and cutting it into partitions. */
#include "job/spec.h"

#include <math.h>
#include <stdlib.h>
#include <string.h>

#include "base/fs.h"
#include "job/dtype.h"
#include "job/optimizer_settings.h"
#include "job/sampler.h"
#include "job/table_shards.h"

enum {
    LONGEST_NAME = 1024,
    LONGEST_TEXT = 32 << 20,
    MAX_PARTITIONS = 1 << 20,
    LARGEST_BLOCK = 1 << 18, /* This counts elements. */
    LEAST_BLOCKS = 64,       /* With this many, even a small model can use every server. */
};

static const char *const section_names[] = {"tensors", "tables", "aliases"};

kl_code kl_spec_new(const kl_job *job, kl_spec **out, kl_error *err) {
    *out = NULL;
    kl_job settled = *job;
    kl_batch_schedule strides = {0};
    if (kl_sampler_settle(&settled, err) || kl_schedule_check(&job->schedule, err) ||
        kl_batch_schedule_parse(job->batch_schedule, &settled, &strides, err))
        return err->code;
    kl_spec *spec = calloc(1, sizeof *spec);
    if (!spec) return kl_fail_memory(err);
    spec->strides = strides;
    spec->json = json_pack("{s{} so s[] s{} s{} s{} s{}}", "settings", "job", kl_run_to_json(&settled),
                           "groups", "tensors", "tables", "aliases", "metadata");
    if (!spec->json) {
        kl_spec_free(spec);
        return kl_fail_memory(err);
    }
    spec->job = kl_run_from_json(json_object_get(spec->json, "job"));
    *out = spec;
    return KL_OK;
}

void kl_spec_free(kl_spec *spec) {
    if (!spec) return;
    free(spec->groups.at);
    free(spec->tensors.at);
    free(spec->tables.at);
    free(spec->partitions.at);
    free(spec->text);
    json_decref(spec->json);
    free(spec);
}

static kl_code check_open(const kl_spec *spec, kl_error *err) {
    return spec->text ? kl_fail(err, KL_EINVAL, 0, "nothing can be declared once the job has started")
                      : KL_OK;
}

static json_t *find(const kl_spec *spec, const char *section, const char *name) {
    return json_object_get(json_object_get(spec->json, section), name);
}

static bool is_declared(const kl_spec *spec, const char *name) {
    for (size_t i = 0; i < KL_COUNT(section_names); i++)
        if (find(spec, section_names[i], name)) return true;
    return false;
}

static kl_code check_name(const kl_spec *spec, const char *name, kl_error *err) {
    if (check_open(spec, err)) return err->code;
    json_t *utf8 = name ? json_string(name) : NULL;
    bool valid = utf8 && *name && strlen(name) <= LONGEST_NAME;
    json_decref(utf8);
    return valid ? KL_OK : kl_fail(err, KL_EINVAL, 0, "a name must be 1 to %d bytes of UTF-8", LONGEST_NAME);
}

/* Every name in the model file must be distinct, and a table is saved as NAME.keys and NAME.rows. */
static kl_code check_new_name(const kl_spec *spec, const char *name, bool is_table, kl_error *err) {
    if (check_name(spec, name, err)) return err->code;
    bool taken = is_declared(spec, name) || !strcmp(name, "__metadata__");
    const char *dot = strrchr(name, '.');
    if (dot && (!strcmp(dot, ".keys") || !strcmp(dot, ".rows")))
        taken |= find(spec, "tables", kl_path_of("%.*s", (int)(dot - name), name).text) != NULL;
    if (is_table)
        taken |= is_declared(spec, kl_path_of("%s.keys", name).text) ||
                 is_declared(spec, kl_path_of("%s.rows", name).text);
    return taken ? kl_fail(err, KL_EINVAL, 0, "the name '%s' is taken", name) : KL_OK;
}

static kl_code check_group(const kl_spec *spec, const char *name, uint32_t group, kl_error *err) {
    if (group < spec->groups.count) return KL_OK;
    return kl_fail(err, KL_EINVAL, 0, "'%s' is in group %u, which has not been added", name, group);
}

/* Takes over `value`. Returns the section's own copy of the name, or NULL if out of memory. */
static const char *put(kl_spec *spec, const char *section, const char *name, json_t *value) {
    json_t *object = json_object_get(spec->json, section);
    if (json_object_set_new(object, name, value)) return NULL;
    return json_object_iter_key(json_object_iter_at(object, name));
}

kl_code kl_spec_add_group(kl_spec *spec, const kl_optimizer *optimizer, kl_error *err) {
    if (check_open(spec, err) || kl_optimizer_check(optimizer, err)) return err->code;
    if (spec->groups.count == KL_MAX_GROUPS)
        return kl_fail(err, KL_EINVAL, 0, "a job has at most %d groups", KL_MAX_GROUPS);
    if (!kl_list_reserve(&spec->groups, spec->groups.count + 1) ||
        json_array_append_new(json_object_get(spec->json, "groups"), kl_optimizer_to_json(optimizer)))
        return kl_fail_memory(err);
    spec->groups.at[spec->groups.count++] = *optimizer;
    return KL_OK;
}

bool kl_spec_suits_group(const kl_spec *spec, uint32_t group, const kl_optimizer *optimizer) {
    const kl_optimizer *declared = &spec->groups.at[group];
    return optimizer->kind == declared->kind && optimizer->centered == declared->centered &&
           optimizer->amsgrad == declared->amsgrad && (optimizer->momentum == 0 || declared->momentum != 0);
}

bool kl_spec_scheduled(const kl_spec *spec, uint64_t step, kl_optimizers *out) {
    double factor = step ? kl_schedule_factor(&spec->job.schedule, step, kl_sampler_steps(&spec->job)) : 1;
    if (!kl_list_reserve(out, spec->groups.count)) return false;
    out->count = spec->groups.count;
    for (size_t g = 0; g < out->count; g++) {
        out->at[g] = spec->groups.at[g];
        out->at[g].lr *= factor;
    }
    return true;
}

kl_code kl_spec_add_tensor(kl_spec *spec, const kl_tensor *tensor, kl_error *err) {
    const char *name = tensor->name;
    if (check_new_name(spec, name, false, err)) return err->code;
    if (spec->tensors.count == KL_MAX_TENSORS)
        return kl_fail(err, KL_EINVAL, 0, "a job has at most %d tensors", KL_MAX_TENSORS);
    if ((unsigned)tensor->role > (spec->job.worker_updates ? KL_SAVED_STATE : KL_FROZEN) ||
        !kl_dtype_known(tensor->dtype))
        return kl_fail(err, KL_EINVAL, 0, "'%s' has an unknown role or element type", name);
    kl_spec_tensor added = {.declared = *tensor};
    if (tensor->rank > KL_MAX_RANK ||
        !kl_shape_bytes(tensor->dtype, tensor->rank, tensor->shape, &added.size_bytes))
        return kl_fail(err, KL_EINVAL, 0, "'%s' has more than %d axes or 2^48 bytes", name, KL_MAX_RANK);
    if (tensor->role != KL_PARAMETER)
        added.declared.group = 0;
    else if (spec->job.worker_updates && tensor->group != KL_NO_GROUP)
        return kl_fail(err, KL_EINVAL, 0, "'%s' must be in KL_NO_GROUP, since the workers run the update",
                       name);
    else if (!spec->job.worker_updates && check_group(spec, name, tensor->group, err))
        return err->code;
    else if (tensor->dtype != KL_F32)
        return kl_fail(err, KL_EINVAL, 0, "'%s' is %s, but a parameter must be F32", name,
                       kl_dtype_name(tensor->dtype));

    if (!kl_list_reserve(&spec->tensors, spec->tensors.count + 1)) return kl_fail_memory(err);
    json_t *json = kl_shape_to_json(tensor->dtype, tensor->rank, tensor->shape);
    static const char *const roles[] = {KL_ROLE_NAMES};
    if (json_object_update_new(
            json, json_pack("{ss si}", "role", roles[tensor->role], "group", (int)added.declared.group))) {
        json_decref(json);
        return kl_fail_memory(err);
    }
    added.declared.name = put(spec, "tensors", name, json);
    if (!added.declared.name) return kl_fail_memory(err);
    spec->tensors.at[spec->tensors.count++] = added;
    return KL_OK;
}

kl_code kl_spec_add_table(kl_spec *spec, const kl_table_config *table, kl_error *err) {
    const char *name = table->name;
    if (check_new_name(spec, name, true, err) || check_group(spec, name, table->group, err)) return err->code;
    if (spec->tables.count == KL_MAX_TABLES)
        return kl_fail(err, KL_EINVAL, 0, "a job has at most %d tables", KL_MAX_TABLES);
    if (!table->width || table->width > KL_MAX_WIDTH)
        return kl_fail(err, KL_EINVAL, 0, "the width of '%s' must be between 1 and %d", name, KL_MAX_WIDTH);
    if (!isfinite(table->init_scale) || table->init_scale < 0)
        return kl_fail(err, KL_EINVAL, 0, "the initial scale of '%s' must be a finite number, 0 or more",
                       name);
    if (table->rows > INT32_MAX)
        return kl_fail(err, KL_EINVAL, 0, "'%s' has a fixed size of over 2^31 rows", name);
    if (table->rows && (table->init_scale > 0 || table->admit_count > 1 || table->evict_steps))
        return kl_fail(err, KL_EINVAL, 0, "'%s' has a fixed size, so no initial scale, admission or eviction",
                       name);

    if (!kl_list_reserve(&spec->tables, spec->tables.count + 1)) return kl_fail_memory(err);
    kl_spec_table added = {.declared = *table};
    added.declared.name =
        put(spec, "tables", name,
            json_pack("{si si sf sI sI sI}", "width", (int)table->width, "group", (int)table->group,
                      "init_scale", (double)table->init_scale, "admit_count", (json_int_t)table->admit_count,
                      "evict_steps", (json_int_t)table->evict_steps, "rows", (json_int_t)table->rows));
    if (!added.declared.name) return kl_fail_memory(err);
    spec->tables.at[spec->tables.count++] = added;
    return KL_OK;
}

kl_code kl_spec_add_alias(kl_spec *spec, const char *alias, const char *name, kl_error *err) {
    if (check_new_name(spec, alias, false, err) || check_name(spec, name, err)) return err->code;
    if (!find(spec, "tensors", name) &&
        !json_integer_value(json_object_get(find(spec, "tables", name), "rows")))
        return kl_fail(err, KL_EINVAL, 0,
                       "'%s' cannot stand for '%s': that is no tensor or table of fixed size", alias, name);
    return put(spec, "aliases", alias, json_string(name)) ? KL_OK : kl_fail_memory(err);
}

kl_code kl_spec_add_text(kl_spec *spec, const char *section, const char *name, const char *value,
                         kl_error *err) {
    if (check_name(spec, name, err)) return err->code;
    if (find(spec, section, name) || !strcmp(name, "kilter"))
        return kl_fail(err, KL_EINVAL, 0, "the name '%s' is taken in the job's %s", name, section);
    json_t *text = value ? json_string(value) : NULL;
    if (!text) return kl_fail(err, KL_EINVAL, 0, "the value of '%s' must be UTF-8 text", name);
    return put(spec, section, name, text) ? KL_OK : kl_fail_memory(err);
}

/* The section is left out until it is needed, since stored specs without it must keep their text. */
kl_code kl_spec_add_fingerprint(kl_spec *spec, const char *name, json_t *fingerprint, kl_error *err) {
    kl_code rc = check_name(spec, name, err);
    if (!rc && find(spec, "fingerprints", name))
        rc = kl_fail(err, KL_EINVAL, 0, "the name '%s' is taken in the job's fingerprints", name);
    if (!rc && !json_object_get(spec->json, "fingerprints") &&
        json_object_set_new(spec->json, "fingerprints", json_object()))
        rc = kl_fail_memory(err);
    if (!rc && !put(spec, "fingerprints", name, json_incref(fingerprint))) rc = kl_fail_memory(err);
    json_decref(fingerprint);
    return rc;
}

static kl_code add_partition(kl_spec *spec, kl_partition partition, kl_error *err) {
    if (spec->partitions.count == MAX_PARTITIONS)
        return kl_fail(err, KL_EINVAL, 0, "the model is too large: over %d blocks of %d values",
                       MAX_PARTITIONS, LARGEST_BLOCK);
    return kl_list_push(&spec->partitions, partition) ? KL_OK : kl_fail_memory(err);
}

/* Checkpoints and gradient norms are per partition, so this cut must never change. */
static kl_code cut(kl_spec *spec, kl_error *err) {
    uint64_t elements = 0, block = 1;
    for (size_t t = 0; t < spec->tensors.count; t++)
        elements += KL_MIN(
            spec->tensors.at[t].size_bytes / kl_dtype_bytes(spec->tensors.at[t].declared.dtype), UINT32_MAX);
    while (block < LARGEST_BLOCK && block * 2 * LEAST_BLOCKS <= elements) block *= 2;

    spec->partitions.count = 0;
    for (uint32_t t = 0; t < spec->tensors.count; t++) {
        kl_spec_tensor *tensor = &spec->tensors.at[t];
        uint64_t block_bytes = block * kl_dtype_bytes(tensor->declared.dtype);
        tensor->first_partition = (uint32_t)spec->partitions.count;
        for (uint64_t at = 0; at < tensor->size_bytes; at += block_bytes) {
            uint32_t size = (uint32_t)KL_MIN(block_bytes, tensor->size_bytes - at);
            if (add_partition(spec, (kl_partition){.owner = t, .offset_bytes = at, .size_bytes = size}, err))
                return err->code;
        }
        tensor->partition_count = (uint32_t)spec->partitions.count - tensor->first_partition;
    }
    spec->dense_partitions = (uint32_t)spec->partitions.count;
    for (uint32_t t = 0; t < spec->tables.count; t++) {
        spec->tables.at[t].first_partition = (uint32_t)spec->partitions.count;
        for (uint32_t shard = 0; shard < KL_SHARDS; shard++)
            if (add_partition(spec, (kl_partition){.is_table = true, .owner = t, .shard = shard}, err))
                return err->code;
    }
    return spec->partitions.count ? KL_OK
                                  : kl_fail(err, KL_EINVAL, 0, "the job has no tensor or table to train");
}

static bool has_one_state_last(const kl_spec *spec) {
    size_t t = 0;
    while (t < spec->tensors.count && spec->tensors.at[t].declared.role != KL_SAVED_STATE) t++;
    return t + 1 == spec->tensors.count && spec->tensors.at[t].size_bytes;
}

kl_code kl_spec_seal(kl_spec *spec, kl_error *err) {
    if (spec->text) return KL_OK;
    if (spec->job.worker_updates && !has_one_state_last(spec))
        return kl_fail(err, KL_EINVAL, 0, "the role KL_SAVED_STATE is the library's own");
    if (cut(spec, err)) return err->code;
    char *text = json_dumps(spec->json, JSON_COMPACT | JSON_REAL_PRECISION(17));
    if (!text) return kl_fail_memory(err);
    if (strlen(text) > LONGEST_TEXT) {
        free(text);
        return kl_fail(err, KL_EINVAL, 0, "the job's names, settings and metadata take over %d MiB",
                       LONGEST_TEXT >> 20);
    }
    spec->text = text;
    return KL_OK;
}
