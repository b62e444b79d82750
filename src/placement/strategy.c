#include "placement/strategy.h"

#include <errno.h>
#include <stdio.h>
#include <string.h>

#include "base/fs.h"
#include "base/json.h"
#include "job/table_shards.h"

static const struct {
    const char *name;
    kl_location tensors, tables;
} kinds[KL_STRATEGY_KINDS] = {
    {"auto", {false, KL_CUT_PACKED, 0}, {false, KL_CUT_PACKED, 0}},
    {"ps", {false, KL_CUT_NEVER, 1}, {false, KL_CUT_NEVER, 1}},
    {"ps-balanced", {false, KL_CUT_NEVER, 0}, {false, KL_CUT_NEVER, 0}},
    {"partitioned-ps", {false, KL_CUT_EVENLY, 0}, {false, KL_CUT_EVENLY, 0}},
    {"uneven-partitioned-ps", {false, KL_CUT_PACKED, 0}, {false, KL_CUT_PACKED, 0}},
    {"allreduce", {true, KL_CUT_PACKED, 0}, {true, KL_CUT_PACKED, 0}},
    {"partitioned-allreduce", {true, KL_CUT_EVENLY, 0}, {true, KL_CUT_EVENLY, 0}},
    {"parallax", {true, KL_CUT_PACKED, 0}, {false, KL_CUT_PACKED, 0}},
};

const char *kl_strategy_name(kl_strategy_kind kind) { return kinds[kind].name; }

bool kl_strategy_named(const char *name, kl_strategy_kind *kind) {
    for (size_t k = 0; k < KL_COUNT(kinds); k++) {
        if (strcmp(name, kinds[k].name) != 0) continue;
        *kind = (kl_strategy_kind)k;
        return true;
    }
    return false;
}

static kl_code read_rule(const json_t *entry, kl_location *location, kl_error *err) {
    const char *on = kl_json_get_text(entry, "on");
    const json_t *numbers = json_object_get(entry, "numbers"), *number;
    *location = (kl_location){!strcmp(on, "workers"), KL_CUT_EVENLY, 0};
    if (!location->with_workers && strcmp(on, "servers") != 0)
        return kl_fail(err, KL_EINVAL, 0, "\"on\" must be \"servers\" or \"workers\"");
    bool valid = !numbers || json_is_array(numbers);
    size_t i;
    json_array_foreach(numbers, i, number) {
        json_int_t value = json_integer_value(number);
        valid &= value >= 1 && value <= KL_MAX_SERVERS;
        if (valid) location->numbers |= kl_server_bit((uint32_t)value - 1);
    }
    if (valid) return KL_OK;
    return kl_fail(err, KL_EINVAL, 0,
                   "\"numbers\" must be a list of numbers from 1 to %d, or be left out for all",
                   KL_MAX_SERVERS);
}

/* `known` has a blank on both sides of each key. */
static kl_code check_keys(json_t *object, const char *known, const char *read, kl_error *err) {
    const char *key;
    const json_t *value;
    json_object_foreach(object, key, value) {
        if (strchr(key, ' ') || !strstr(known, kl_path_of(" %.100s ", key).text))
            return kl_fail(err, KL_EINVAL, 0, "\"%s\" is unknown: %s", key, read);
    }
    return KL_OK;
}

static kl_code read_rules(json_t *file, kl_strategy *out, kl_error *err) {
    static const char in_plan[] =
        " strategy placement copy_of reason assumed workers servers links pulled_bytes"
        " pushed_bytes predicted_step_seconds network_seconds ",
                      in_entry[] = " name on numbers kind bytes partitions hosts also_on_servers ";
    const json_t *placement = json_object_get(file, "placement");
    if (check_keys(file, in_plan, "a plan has strategy and placement", err)) return err->code;
    if (json_object_get(file, "strategy") &&
        !kl_strategy_named(kl_json_get_text(file, "strategy"), &out->kind))
        return kl_fail(err, KL_EINVAL, 0, "\"strategy\" must be the name of a strategy");
    if (out->kind == KL_AUTO) out->kind = KL_UNEVEN_PS;
    if (!json_is_array(placement))
        return kl_fail(err, KL_EINVAL, 0,
                       "it has no list \"placement\": start from what `kilter plan --json` prints");
    if (!(out->rules = json_object())) return kl_fail_memory(err);
    size_t index;
    json_t *entry;
    json_array_foreach(placement, index, entry) {
        const char *name = kl_json_get_text(entry, "name");
        kl_location location;
        if (!*name || json_object_get(out->rules, name))
            return kl_fail(err, KL_EINVAL, 0, "entry %zu of \"placement\" needs a \"name\" of its own",
                           index + 1);
        if (check_keys(entry, in_entry, "a rule has name, on and numbers", err) ||
            read_rule(entry, &location, err))
            return kl_fail(err, KL_EINVAL, 0, "in the entry for '%s', %s", name, err->text);
        if (json_object_set(out->rules, name, entry)) return kl_fail_memory(err);
    }
    return KL_OK;
}

/* People edit it, so it may have a byte order mark or a key twice, or come through a pipe. */
static kl_code parse(const char *path, json_t **out, kl_error *err) {
    *out = NULL;
    FILE *in = fopen(path, "re");
    if (!in) return kl_fail(err, errno == ENOENT ? KL_ENOTFOUND : KL_EIO, errno, "open it");
    json_error_t problem;
    (void)!fscanf(in, "\xef\xbb\xbf"); /* This skips a byte order mark. */
    *out = json_loadf(in, JSON_REJECT_DUPLICATES, &problem);
    kl_code rc =
        ferror(in) ? kl_fail(err, KL_EIO, errno, "read it")
        : *out     ? KL_OK
                   : kl_fail(err, KL_EINVAL, 0, "line %d is not valid JSON: %s", problem.line, problem.text);
    fclose(in);
    return rc;
}

kl_code kl_strategy_read(const char *text, kl_strategy *out, kl_error *err) {
    *out = (kl_strategy){0};
    if (!text || kl_strategy_named(text, &out->kind)) return KL_OK;
    json_t *file;
    kl_code rc = parse(text, &file, err);
    if (rc == KL_ENOTFOUND)
        return kl_fail(err, KL_EINVAL, 0,
                       "--strategy %s is no file, nor one of auto, ps, ps-balanced, partitioned-ps, "
                       "uneven-partitioned-ps, allreduce, partitioned-allreduce and parallax",
                       text);
    if (!rc) rc = read_rules(file, out, err);
    const char *original = kl_json_get_text(file, "copy_of");
    if (!rc && !(out->file = kl_json_text(*original ? original : text))) rc = kl_fail_memory(err);
    json_decref(file);
    if (!rc) return KL_OK;
    kl_strategy_free(out);
    return kl_fail(err, KL_EINVAL, 0, "--strategy %s: %s", text, err->text);
}

kl_code kl_strategy_copy(const kl_strategy *strategy, const char *path, kl_error *err) {
    json_t *placement = json_array(), *entry;
    const char *name;
    bool fits = true;
    json_object_foreach(strategy->rules, name, entry) fits &= !json_array_append(placement, entry);
    json_t *file = json_pack("{sO ss so}", "copy_of", strategy->file, "strategy",
                             kl_strategy_name(strategy->kind), "placement", placement);
    kl_code rc = fits && file ? kl_fs_write_json(path, file, false, err) : kl_fail_memory(err);
    json_decref(file);
    return rc;
}

void kl_strategy_free(kl_strategy *strategy) {
    json_decref(strategy->rules);
    json_decref(strategy->file);
    strategy->rules = strategy->file = NULL;
}

kl_placed kl_placed_at(const kl_spec *spec, size_t index) {
    if (index >= spec->tensors.count) {
        const kl_spec_table *table = &spec->tables.at[index - spec->tensors.count];
        return (kl_placed){table->declared.name, true, table->first_partition, KL_SHARDS};
    }
    const kl_spec_tensor *tensor = &spec->tensors.at[index];
    return (kl_placed){tensor->declared.name, false, tensor->first_partition, tensor->partition_count};
}

kl_code kl_strategy_check(const kl_strategy *strategy, const kl_spec *spec, kl_error *err) {
    if (!strategy->rules) return KL_OK;
    json_t *unused = json_copy(strategy->rules);
    if (!unused) return kl_fail_memory(err);
    for (size_t i = 0; i < kl_placed_count(spec); i++) json_object_del(unused, kl_placed_at(spec, i).name);
    const char *name = json_object_iter_key(json_object_iter(unused));
    kl_code rc = name ? kl_fail(err, KL_EINVAL, 0,
                                "--strategy %s places '%s', which the model does not have: remove that entry",
                                json_string_value(strategy->file), name)
                      : KL_OK;
    json_decref(unused);
    return rc;
}

kl_location kl_strategy_location(const kl_strategy *strategy, kl_placed placed) {
    kl_location location = placed.is_table ? kinds[strategy->kind].tables : kinds[strategy->kind].tensors;
    const json_t *rule = json_object_get(strategy->rules, placed.name);
    kl_error unreached; /* The rule was checked when it was read. */
    if (rule) (void)read_rule(rule, &location, &unreached);
    return location;
}

bool kl_strategy_uses(const kl_strategy *strategy, const kl_spec *spec, bool with_workers) {
    if (!spec)
        return strategy->rules || kinds[strategy->kind].tensors.with_workers == with_workers ||
               kinds[strategy->kind].tables.with_workers == with_workers;
    for (size_t i = 0; i < kl_placed_count(spec); i++) {
        kl_placed placed = kl_placed_at(spec, i);
        if (placed.count && kl_strategy_location(strategy, placed).with_workers == with_workers) return true;
    }
    return false;
}
