#include "job/parent.h"

#include <inttypes.h>
#include <string.h>

#include "base/fs.h"
#include "base/json.h"
#include "job/dtype.h"
#include "job/fingerprint.h"
#include "job/optimizer_settings.h"
#include "job/run.h"
#include "job/sampler.h"

/* A job that is continued every hour must not grow without end. */
enum { MOST_ANCESTORS = 1000 };

json_t *kl_spec_parent(const kl_spec *spec) { return json_object_get(spec->json, "parent"); }

static json_t *section_of_parent(const kl_spec *spec, const char *section) {
    return json_object_get(json_object_get(kl_spec_parent(spec), "spec"), section);
}

static json_t *find_in_parent(const kl_spec *spec, const char *section, const char *name) {
    return json_object_get(section_of_parent(spec, section), kl_spec_name_in_parent(spec, name));
}

static json_t *changes_of(const kl_spec *spec) { return json_object_get(kl_spec_parent(spec), "changes"); }

kl_code kl_spec_set_parent(kl_spec *spec, const json_t *parent, kl_error *err) {
    int64_t steps = kl_json_get_integer(parent, "total_steps"),
            epochs = kl_json_get_integer(parent, "total_epochs");
    if (!*kl_json_get_text(parent, "path") || steps < 0 || steps > INT64_MAX / 2 || epochs < 0 ||
        !json_is_object(json_object_get(parent, "changes")))
        return kl_fail(err, KL_ECORRUPT, 0, "the description of the parent makes no sense");
    spec->job.earlier_steps = (uint64_t)steps;
    spec->job.earlier_epochs = (uint32_t)epochs;
    if (json_object_set_new(spec->json, "parent", json_deep_copy(parent))) return kl_fail_memory(err);
    spec->job.start_from = kl_json_get_text(kl_spec_parent(spec), "path");
    return KL_OK;
}

/* Takes `change`, which is NULL if memory ran out. */
static kl_code add_change(kl_spec *spec, const char *name, json_t *change, kl_error *err) {
    kl_code rc = KL_OK;
    if (spec->text)
        rc = kl_fail(err, KL_EINVAL, 0, "nothing can be declared once the job has started");
    else if (!json_object_get(json_object_get(spec->json, "tensors"), name) &&
             !json_object_get(json_object_get(spec->json, "tables"), name))
        rc = kl_fail(err, KL_EINVAL, 0, "there is no tensor or table '%s'", name);
    else if (kl_spec_parent(spec) && json_object_set(changes_of(spec), name, change))
        rc = kl_fail_memory(err);
    json_decref(change);
    return rc;
}

kl_code kl_spec_start_afresh(kl_spec *spec, const char *name, kl_error *err) {
    return add_change(spec, name, json_null(), err);
}

kl_code kl_spec_remap(kl_spec *spec, const char *name, uint32_t axis, const kl_index_runs *runs,
                      kl_error *err) {
    json_t *list = json_array();
    for (const kl_index_run *run = runs->at; list && run < runs->at + runs->count; run++) {
        json_t *item = json_pack("[III]", (json_int_t)run->to, (json_int_t)run->from, (json_int_t)run->count);
        if (!json_array_append_new(list, item)) continue;
        json_decref(list);
        list = NULL;
    }
    return add_change(spec, name, json_pack("{si so}", "axis", (int)axis, "runs", list), err);
}

static uint64_t item_of(const json_t *list, size_t index) {
    return (uint64_t)json_integer_value(json_array_get(list, index));
}

kl_code kl_spec_remapping(const kl_spec *spec, const char *name, int *axis, kl_index_runs *runs,
                          kl_error *err) {
    const json_t *change = json_object_get(changes_of(spec), name), *run;
    size_t index;
    *axis = json_is_object(change) ? kl_json_get_integer(change, "axis") != 0 : -1;
    json_array_foreach(json_object_get(change, "runs"), index, run) {
        if (!kl_list_push(runs, (kl_index_run){item_of(run, 0), item_of(run, 1), item_of(run, 2)}))
            return kl_fail_memory(err);
    }
    return KL_OK;
}

/* This is kl_tensor_is_in_model, for a declaration that may be the parent's. */
static bool is_in_model(const json_t *declared) {
    return kl_json_get_integer(declared, "group") >= 0 &&
           strcmp(kl_json_get_text(declared, "role"), "state") != 0;
}

bool kl_spec_inherits(const kl_spec *spec, const char *name) {
    return kl_spec_parent(spec) &&
           is_in_model(json_object_get(json_object_get(spec->json, "tensors"), name)) &&
           !json_is_null(json_object_get(changes_of(spec), name));
}

const char *kl_spec_name_in_parent(const kl_spec *spec, const char *name) {
    const char *original = json_string_value(json_object_get(section_of_parent(spec, "aliases"), name));
    return original ? original : name;
}

bool kl_spec_inherits_state(const kl_spec *spec, const char *name, uint32_t group) {
    const json_t *trained = find_in_parent(spec, "tables", name),
                 *tensor = find_in_parent(spec, "tensors", name);
    if (!strcmp(kl_json_get_text(tensor, "role"), "parameter")) trained = tensor;
    const json_t *settings =
        json_array_get(section_of_parent(spec, "groups"), (size_t)kl_json_get_integer(trained, "group"));
    kl_optimizer theirs;
    return kl_spec_inherits(spec, name) && trained && settings &&
           !kl_optimizer_from_json(settings, &theirs, &(kl_error){0}) &&
           kl_optimizers_share_state(&theirs, &spec->groups.at[group]);
}

uint64_t kl_spec_earlier_updates(const kl_spec *spec, const kl_table_config *table) {
    if (!kl_spec_inherits_state(spec, table->name, table->group)) return 0;
    return (uint64_t)kl_json_get_integer(find_in_parent(spec, "tables", table->name), "updates");
}

bool kl_spec_inherited_seed(const kl_spec *spec, const kl_table_config *table, uint64_t *seed) {
    *seed = kl_json_get_id(find_in_parent(spec, "tables", table->name), "seed");
    return kl_spec_inherits(spec, table->name);
}

static bool has_same_samples(const kl_spec *spec) {
    static const char of_data[] = "the dataset's ";
    const char *name;
    json_t *ours;
    bool compared = false;
    json_object_foreach(json_object_get(spec->json, "fingerprints"), name, ours) {
        if (strncmp(name, of_data, strlen(of_data)) != 0) continue;
        const json_t *theirs = json_object_get(section_of_parent(spec, "fingerprints"), name);
        if (!theirs || !kl_fingerprint_matches(theirs, ours)) return false;
        compared = true;
    }
    return compared;
}

bool kl_spec_repeats_parent(const kl_spec *spec) {
    kl_job job = kl_run_from_json(section_of_parent(spec, "job"));
    if (job.records != spec->job.records || !job.batch_size ||
        kl_json_get_integer(kl_spec_parent(spec), "step") <
            (int64_t)(kl_sampler_epoch_steps(&job) * kl_sampler_step_commits(&job)))
        return false;
    const json_t *checksum = json_object_get(json_object_get(spec->json, "settings"), "data");
    return checksum ? json_equal(checksum, json_object_get(section_of_parent(spec, "settings"), "data"))
                    : has_same_samples(spec);
}

/* Describes a tensor or table as a message shows it. Two can share weights only if these texts are equal. */
static kl_path describe(const json_t *declared) {
    kl_dtype dtype;
    uint32_t rank;
    uint64_t shape[KL_MAX_RANK];
    if (!declared) return kl_path_of("absent");
    int64_t rows = kl_json_get_integer(declared, "rows"), width = kl_json_get_integer(declared, "width");
    if (!kl_shape_from_json(declared, &dtype, &rank, shape))
        return rows ? kl_path_of("a table of %" PRId64 " rows of %" PRId64, rows, width)
                    : kl_path_of("a table of width %" PRId64, width);
    kl_path text = kl_path_of("%s [", kl_dtype_name(dtype));
    for (uint32_t axis = 0; axis < rank; axis++)
        text = kl_path_of("%s%s%" PRIu64, text.text, axis ? ", " : "", shape[axis]);
    return kl_path_of("%s]", text.text);
}

static bool run_fits(uint64_t first, uint64_t count, uint64_t length) {
    return first <= length && count <= length - first;
}

static bool remapping_fits(const json_t *change, const json_t *ours, const json_t *theirs) {
    const json_t *to = json_object_get(ours, "shape"), *from = json_object_get(theirs, "shape"), *run;
    size_t axis = kl_json_get_integer(change, "axis") != 0, index;
    bool fits = json_array_size(to) == 2 && json_array_size(from) == 2 &&
                item_of(to, !axis) == item_of(from, !axis) &&
                json_equal(json_object_get(ours, "dtype"), json_object_get(theirs, "dtype"));
    json_array_foreach(json_object_get(change, "runs"), index, run) {
        fits &= run_fits(item_of(run, 0), item_of(run, 2), item_of(to, axis)) &&
                run_fits(item_of(run, 1), item_of(run, 2), item_of(from, axis));
    }
    return fits;
}

static kl_code refuse(const kl_spec *spec, const char *name, const json_t *ours, const json_t *theirs,
                      kl_error *err) {
    return kl_fail(err, KL_EINVAL, 0,
                   "cannot start from %s, which has another architecture: '%s' is %s there, but %s here",
                   kl_json_get_text(kl_spec_parent(spec), "path"), name, describe(theirs).text,
                   describe(ours).text);
}

static kl_code check_inherited(const kl_spec *spec, const char *name, const json_t *ours, kl_error *err) {
    const json_t *change = json_object_get(changes_of(spec), name),
                 *theirs = find_in_parent(spec, "tensors", name);
    if (!kl_spec_inherits(spec, name)) return KL_OK;
    if (!theirs) theirs = find_in_parent(spec, "tables", name);
    kl_path wanted = describe(ours);
    /* A model file holds a table of fixed size as an ordinary tensor. */
    if (kl_json_get_integer(ours, "rows") && !json_object_get(kl_spec_parent(spec), "checkpoint"))
        wanted = kl_path_of("F32 [%" PRId64 ", %" PRId64 "]", kl_json_get_integer(ours, "rows"),
                            kl_json_get_integer(ours, "width"));
    bool fits = change ? remapping_fits(change, ours, theirs) : !strcmp(wanted.text, describe(theirs).text);
    return fits ? KL_OK : refuse(spec, name, ours, theirs, err);
}

static bool is_declared(const kl_spec *spec, const char *name) {
    return json_object_get(json_object_get(spec->json, "tensors"), name) ||
           json_object_get(json_object_get(spec->json, "tables"), name) ||
           json_object_get(json_object_get(spec->json, "aliases"), name);
}

/* A model with a layer less has no tensor that the parent lacks, so the parent's are checked too. A child
 * that declares changes has shown that it means to differ. */
kl_code kl_spec_check_parent(const kl_spec *spec, kl_error *err) {
    static const char *const sections[] = {"tensors", "tables"};
    const char *name;
    json_t *declared;
    for (size_t i = 0; kl_spec_parent(spec) && i < KL_COUNT(sections); i++) {
        json_object_foreach(json_object_get(spec->json, sections[i]), name, declared) {
            if (check_inherited(spec, name, declared, err)) return err->code;
        }
        json_object_foreach(section_of_parent(spec, sections[i]), name, declared) {
            if (is_in_model(declared) && !is_declared(spec, name) && !json_object_size(changes_of(spec)))
                return refuse(spec, name, NULL, declared, err);
        }
    }
    return KL_OK;
}

json_t *kl_spec_lineage(const kl_spec *spec) {
    const json_t *parent = kl_spec_parent(spec), *ancestors = json_object_get(parent, "ancestors");
    if (!parent) return json_array();
    json_t *lineage = json_pack("[{sO sO sO* sO*}]", "path", json_object_get(parent, "path"), "model_sha256",
                                json_object_get(parent, "model_sha256"), "job",
                                json_object_get(parent, "job"), "step", json_object_get(parent, "step"));
    for (size_t i = 0; lineage && i < KL_MIN(json_array_size(ancestors), MOST_ANCESTORS - 1); i++) {
        if (!json_array_append(lineage, json_array_get(ancestors, i))) continue;
        json_decref(lineage);
        lineage = NULL;
    }
    return lineage;
}
