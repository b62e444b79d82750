#include "checkpoint/parent_load.h"

#include <stdlib.h>
#include <string.h>

#include "base/json.h"
#include "checkpoint/server_file.h"
#include "job/dtype.h"
#include "job/optimizer_settings.h"
#include "job/parent.h"
#include "params/optimizer_step.h"

enum { CHUNK_BYTES = 4 << 20 };

typedef struct {
    const kl_spec *spec;
    const atomic_bool *cancelled;
    kl_parent_source source;
    kl_budget unlimited;
    kl_part block; /* The parent's dense partition that was read last. */
    kl_buf keys, bytes;
} loader;

/* One dense tensor, and where its values come from. */
typedef struct {
    const kl_tensor *declared;
    const char *name; /* The parent's name for it. */
    const kl_spec_tensor *in_checkpoint;
    size_t element_bytes;
    uint32_t arrays; /* The weights, and those of the optimizer's arrays that are inherited. */
    int axis;
    kl_index_runs runs;
    uint64_t parent_columns;
} tensor_source;

/* Makes `block` the parent's partition that holds that byte of the tensor. All but the last are of one size.
 */
static kl_code fetch_block(loader *l, const kl_spec_tensor *tensor, uint64_t offset, kl_error *err) {
    const kl_partition *first = &l->source.spec->partitions.at[tensor->first_partition];
    uint32_t index = (uint32_t)(offset / first->size_bytes);
    if (l->block.partition == first + index) return KL_OK;
    kl_part_close(&l->block);
    return kl_blocks_restore(l->source.storage, &l->source.catalog, &l->source.manifest,
                             tensor->first_partition + index, &l->unlimited, &l->block, err);
}

/* Copies those elements of a run of the whole tensor that lie in the partition. */
static kl_code copy_run(loader *l, const tensor_source *tensor, kl_index_run run, kl_part *part,
                        kl_error *err) {
    const kl_partition *partition = part->partition;
    uint64_t start = run.to * tensor->element_bytes, at = KL_MAX(start, partition->offset_bytes);
    uint64_t end =
        KL_MIN(start + run.count * tensor->element_bytes, partition->offset_bytes + partition->size_bytes);
    for (size_t size; at < end; at += size) {
        uint64_t from = run.from * tensor->element_bytes + at - start;
        uint8_t *to = part->values->data + (at - partition->offset_bytes);
        size = end - at;
        if (!tensor->in_checkpoint) {
            if (kl_parent_source_read(&l->source, tensor->name, from, size, &l->bytes, err)) return err->code;
            memcpy(to, l->bytes.data, size);
            continue;
        }
        if (fetch_block(l, tensor->in_checkpoint, from, err)) return err->code;
        size_t within = from - l->block.partition->offset_bytes, block_bytes = l->block.partition->size_bytes;
        size = KL_MIN(size, block_bytes - within);
        for (size_t a = 0; a < tensor->arrays; a++)
            memcpy(to + a * partition->size_bytes, l->block.values->data + a * block_bytes + within, size);
    }
    return KL_OK;
}

static kl_code copy_weights(loader *l, const tensor_source *tensor, kl_part *part, kl_error *err) {
    uint64_t first = part->partition->offset_bytes / tensor->element_bytes,
             count = part->partition->size_bytes / tensor->element_bytes,
             columns = tensor->declared->shape[1];
    if (tensor->axis < 0) return copy_run(l, tensor, (kl_index_run){first, first, count}, part, err);
    const kl_index_run *runs = tensor->runs.at, *end = runs + tensor->runs.count;
    kl_code rc = KL_OK;
    for (const kl_index_run *run = runs; !rc && tensor->axis == 0 && run < end; run++)
        rc = copy_run(l, tensor, (kl_index_run){run->to * columns, run->from * columns, run->count * columns},
                      part, err);
    for (uint64_t row = first / columns; tensor->axis == 1 && row * columns < first + count; row++)
        for (const kl_index_run *run = runs; !rc && run < end; run++)
            rc = copy_run(
                l, tensor,
                (kl_index_run){row * columns + run->to, row * tensor->parent_columns + run->from, run->count},
                part, err);
    return rc;
}

static kl_code load_block(loader *l, const tensor_source *tensor, kl_part *part, kl_error *err) {
    if (tensor->declared->role != KL_PARAMETER) return copy_weights(l, tensor, part, err);
    const kl_optimizer *optimizer = &l->spec->groups.at[tensor->declared->group];
    float *values = (float *)part->values->data;
    size_t n = part->partition->size_bytes / sizeof(float);
    kl_update_reset(optimizer, values, n);
    if (copy_weights(l, tensor, part, err)) return err->code;
    if (!kl_spec_inherits_state(l->spec, tensor->declared->name, tensor->declared->group)) {
        kl_update_adopt(optimizer, values, n);
        return KL_OK;
    }
    /* A tensor's partitions have all had the same updates, and this one may hold only new weights. */
    if (!l->block.spec && tensor->in_checkpoint->size_bytes && fetch_block(l, tensor->in_checkpoint, 0, err))
        return err->code;
    part->updates = l->block.updates;
    return KL_OK;
}

static const kl_spec_tensor *find_tensor(const kl_spec *spec, const char *name) {
    for (size_t t = 0; spec && t < spec->tensors.count; t++)
        if (!strcmp(spec->tensors.at[t].declared.name, name)) return &spec->tensors.at[t];
    return NULL;
}

static uint64_t parent_extent(const loader *l, const char *tensor, size_t axis) {
    const json_t *tensors =
        l->source.spec ? json_object_get(l->source.spec->json, "tensors") : l->source.header;
    const json_t *shape = json_object_get(json_object_get(tensors, tensor), "shape");
    return (uint64_t)json_integer_value(json_array_get(shape, axis));
}

static kl_code load_tensor(loader *l, const kl_spec_tensor *ours, kl_part *parts, kl_error *err) {
    const kl_tensor *declared = &ours->declared;
    const char *name = kl_spec_name_in_parent(l->spec, declared->name);
    tensor_source tensor = {.declared = declared,
                            .name = name,
                            .in_checkpoint = find_tensor(l->source.spec, name),
                            .element_bytes = kl_dtype_bytes(declared->dtype),
                            .arrays = 1,
                            .parent_columns = parent_extent(l, name, 1)};
    if (declared->role == KL_PARAMETER && kl_spec_inherits_state(l->spec, declared->name, declared->group))
        tensor.arrays += kl_optimizer_state_count(&l->spec->groups.at[declared->group]);
    kl_code rc = kl_spec_remapping(l->spec, declared->name, &tensor.axis, &tensor.runs, err);
    for (uint32_t p = 0; !rc && !*l->cancelled && p < ours->partition_count; p++)
        if (parts[p].spec) rc = load_block(l, &tensor, &parts[p], err);
    kl_part_close(&l->block);
    free(tensor.runs.at);
    return rc;
}

/* Both jobs cut a table into the same shards, so a server reads only its own. */
static kl_code load_shards(loader *l, const kl_table_config *table, kl_part *parts, kl_error *err) {
    const kl_spec_table *theirs = l->source.spec->tables.at;
    while (strcmp(theirs->declared.name, kl_spec_name_in_parent(l->spec, table->name)) != 0) theirs++;
    bool with_state = kl_spec_inherits_state(l->spec, table->name, table->group);
    kl_code rc = KL_OK;
    for (uint32_t shard = 0; !rc && !*l->cancelled && shard < KL_SHARDS; shard++) {
        if (!parts[shard].spec) continue;
        kl_part restored;
        rc = kl_blocks_restore(l->source.storage, &l->source.catalog, &l->source.manifest,
                               theirs->first_partition + shard, parts[shard].budget, &restored, err);
        if (!rc) rc = kl_table_inherit(parts[shard].table, restored.table, with_state, err);
        kl_part_close(&restored);
    }
    return rc;
}

/* A model file has the rows in the order of their keys, so a server reads them all and keeps its own. */
static kl_code load_rows(loader *l, const kl_table_config *table, kl_part *parts, kl_error *err) {
    kl_path keys = kl_path_of("%s.keys", table->name),
            rows = kl_path_of("%s%s", table->name, table->rows ? "" : ".rows");
    size_t row_bytes = table->width * sizeof(float), most = CHUNK_BYTES / (row_bytes + sizeof(uint64_t));
    uint64_t total = parent_extent(l, rows.text, 0);
    for (uint64_t first = 0; !*l->cancelled && first < total; first += most) {
        size_t count = KL_MIN(most, total - first);
        if (kl_parent_source_read(&l->source, rows.text, first * row_bytes, count * row_bytes, &l->bytes,
                                  err) ||
            (!table->rows && kl_parent_source_read(&l->source, keys.text, first * sizeof(uint64_t),
                                                   count * sizeof(uint64_t), &l->keys, err)))
            return err->code;
        kl_reader in = kl_reader_of(kl_span_of(&l->keys));
        for (size_t i = 0; i < count; i++) {
            uint64_t key = table->rows ? first + i : kl_read_u64(&in);
            kl_table *shard = parts[kl_shard_of(key)].table;
            if (shard && kl_table_adopt_row(shard, key, l->bytes.data + i * row_bytes, err)) return err->code;
        }
    }
    return KL_OK;
}

/* The child's declarations were checked against the description, so the parent must still fit that. */
static kl_code check_unchanged(const loader *l, kl_error *err) {
    const json_t *then = kl_spec_parent(l->spec), *now = l->source.description;
    if (json_equal(json_object_get(then, "model_sha256"), json_object_get(now, "model_sha256")) &&
        json_equal(json_object_get(then, "spec"), json_object_get(now, "spec")))
        return KL_OK;
    return kl_fail(err, KL_ECONFLICT, 0, "it is no longer the model that this job began with");
}

static kl_code load_all(loader *l, kl_part *parts, kl_error *err) {
    const kl_spec *spec = l->spec;
    kl_code rc = check_unchanged(l, err);
    for (const kl_spec_tensor *t = spec->tensors.at; !rc && t < spec->tensors.at + spec->tensors.count; t++)
        if (kl_spec_inherits(spec, t->declared.name)) rc = load_tensor(l, t, parts + t->first_partition, err);
    for (const kl_spec_table *t = spec->tables.at; !rc && t < spec->tables.at + spec->tables.count; t++)
        if (kl_spec_inherits(spec, t->declared.name))
            rc = (l->source.spec ? load_shards : load_rows)(l, &t->declared, parts + t->first_partition, err);
    return rc;
}

kl_code kl_parent_load(const kl_spec *spec, kl_storage *storage, kl_part *parts, const atomic_bool *cancelled,
                       kl_error *err) {
    const char *path = kl_json_get_text(kl_spec_parent(spec), "path");
    loader l = {.spec = spec, .cancelled = cancelled};
    kl_code rc = kl_parent_source_open(&l.source, storage, path, err);
    if (!rc && load_all(&l, parts, err)) rc = kl_wrap(err, "cannot start from %s", path);
    kl_parent_source_close(&l.source);
    kl_buf_free(&l.keys);
    kl_buf_free(&l.bytes);
    if (!rc || rc == KL_ENOMEM) return rc;
    return kl_fail(err, rc, 0, "%s. A job needs its parent until it has a checkpoint of its own", err->text);
}
