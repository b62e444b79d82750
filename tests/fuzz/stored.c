/* stored.c: the targets for what a job has written: checkpoints and the model. A fuzzer cannot guess
 * checksums, so they are put right. */
#include <fnmatch.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <zlib.h>

#include "base/hash.h"
#include "checkpoint/parent_source.h"
#include "checkpoint/server_file.h"
#include "compat/pserver/checkpoint_file.h"
#include "data/dataset/cache_file.h"
#include "data/dataset/part_summary.h"
#include "fuzz.h"
#include "job/control.h"
#include "job/job_dir.h"
#include "kilter/model.h"

enum { BUDGET_BYTES = 64 << 20 };

/* The input stands in for every object whose key matches this pattern. */
static const char *replaced;
static const kl_buf *input;

static kl_code get_or_replace(kl_storage *storage, const char *key, uint64_t offset, size_t most_bytes,
                              kl_buf *out, uint64_t *size_bytes, kl_error *err) {
    if (fnmatch(replaced, key, 0))
        return fuzz_storage().backend->get(storage, key, offset, most_bytes, out, size_bytes, err);
    *size_bytes = input->size;
    if (offset < input->size)
        kl_write_bytes(out, input->data + offset, KL_MIN(input->size - offset, most_bytes));
    return KL_OK;
}

static kl_storage storage_with(const char *pattern, const kl_buf *content) {
    static const kl_storage_backend backend = {.get = get_or_replace};
    kl_storage storage = fuzz_storage();
    storage.backend = &backend;
    replaced = pattern;
    input = content;
    return storage;
}

static void use_table(kl_table *table, uint32_t width) {
    size_t count = kl_table_rows(table);
    uint64_t *keys = malloc(count * sizeof *keys + 1);
    float *rows = malloc(count * width * sizeof *rows + 1);
    kl_buf block = {0};
    kl_table_list(table, keys, rows);
    kl_table_lookup(table, keys, count, rows);
    kl_table_snapshot_begin(table, true);
    do {
        block.size = 0;
        kl_table_snapshot_read(table, 256, &block);
    } while (block.size);
    kl_buf_free(&block);
    free(keys);
    free(rows);
}

static void restore(kl_storage *storage, const kl_manifest *manifest, uint32_t partition) {
    const kl_spec *spec = fuzz_catalog()->spec;
    kl_budget budget = {.limit_bytes = BUDGET_BYTES};
    kl_part part = {0};
    if (!kl_blocks_restore(storage, fuzz_catalog(), manifest, partition, &budget, &part, &(kl_error){0}) &&
        part.table)
        use_table(part.table, spec->tables.at[part.partition->owner].declared.width);
    kl_part_close(&part);
}

/* The input is a manifest after its checksum, and names the job's real files. */
static void fuzz_manifest(kl_text bytes, uint8_t choice) {
    kl_buf file = {0};
    kl_buf_printf(&file, "{\"crc32c\":\"%08x\",", kl_crc32c(0, bytes.at, bytes.size));
    kl_write_bytes(&file, bytes.at, bytes.size);
    kl_storage storage = storage_with("*/" KL_MANIFEST_FILE, &file);
    kl_manifest manifest;
    kl_error err;
    if (!kl_manifest_read(&storage, fuzz_catalog(), "any", &manifest, &err)) {
        kl_manifest_needs_compacting(&manifest);
        for (uint32_t f = 0; f < manifest.files.count; f++)
            kl_blocks_check(&storage, &manifest, f, true, &err);
        restore(&storage, &manifest, choice % fuzz_catalog()->spec->partitions.count);
    }
    kl_manifest_free(&manifest);
    kl_buf_free(&file);
}

/* The input is one partition's blocks. */
static void fuzz_blocks(kl_text bytes, uint8_t choice) {
    enum { HEAD_BYTES = 12 };
    kl_buf file = {0};
    kl_write_bytes(&file, "KLBLOCKS\1\0\0", HEAD_BYTES);
    kl_write_bytes(&file, bytes.at, bytes.size);
    kl_extent extent = {choice % fuzz_catalog()->spec->partitions.count, .whole = true, .offset = HEAD_BYTES,
                        .size_bytes = bytes.size};
    uint32_t head[2];
    for (size_t at = HEAD_BYTES; file.size - at >= sizeof head; at += sizeof head + head[0]) {
        memcpy(head, file.data + at, sizeof head);
        if (head[0] > file.size - at - sizeof head) break;
        head[1] = kl_crc32c(0, file.data + at + sizeof head, head[0]);
        memcpy(file.data + at, head, sizeof head);
        extent.checksum = kl_crc32c(extent.checksum, head, sizeof head);
    }
    kl_storage storage = storage_with("*/blocks", &file);
    kl_manifest manifest = {
        .step = 9, .files = {&(kl_manifest_file){{"blocks"}, file.size}, 1, 1}, .extents = {&extent, 1, 1}};
    restore(&storage, &manifest, extent.partition);
    kl_buf_free(&file);
}

/* One block of a table that may count keys before it admits them, and evict them. */
static void fuzz_rows(kl_text bytes, uint8_t choice) {
    kl_table_shape shape = {.width = 1,
                            .optimizer = {.kind = KL_SGD},
                            .admit_count = choice & 1 ? 3 : 0,
                            .evict_steps = choice & 2 ? 5 : 0};
    kl_budget budget = {.limit_bytes = BUDGET_BYTES};
    kl_table *table;
    kl_error err;
    if (kl_table_open(&shape, &budget, &table, &err)) abort();
    if (!kl_table_load(table, (const uint8_t *)bytes.at, bytes.size, &err) && kl_table_loaded(table, 9)) {
        use_table(table, shape.width);
        if (!kl_table_apply(table, 10, &(kl_rows){0}, &shape.optimizer, 1, 1, &err))
            use_table(table, shape.width);
    }
    kl_table_close(table);
}

static void fuzz_shard(kl_text bytes, uint8_t choice) {
    (void)choice;
    kl_parameter_set shard = {0};
    kl_parameters_read(fuzz_write_file(0, bytes).text,
                       (uint32_t)crc32_z(0, (const uint8_t *)bytes.at, bytes.size), &shard, &(kl_error){0});
    kl_parameters_free(&shard);
}

static void fuzz_model(kl_text bytes, uint8_t choice) {
    const kl_spec *spec = fuzz_catalog()->spec;
    kl_model *model;
    kl_model_tensor tensor;
    kl_error err;
    kl_path path = fuzz_write_file(0, bytes);
    kl_parent_source parent;
    kl_parent_source_open(&parent, NULL, path.text, &err);
    kl_parent_source_close(&parent);
    if (kl_model_open(path.text, &model, &err)) return;
    for (size_t t = 0; t < spec->tensors.count; t++)
        if (!kl_model_find(model, spec->tensors.at[t].declared.name, &tensor, &err))
            kl_hash(tensor.values, tensor.size_bytes, 0);
    for (size_t t = 0; t < spec->tables.count; t++) {
        const kl_table_config *table = &spec->tables.at[t].declared;
        float *row = malloc(table->width * sizeof *row);
        kl_model_lookup(model, table->name, table->width, &(uint64_t){choice}, 1, row, &err);
        free(row);
    }
    kl_model_close(model);
}

static void fuzz_control(kl_text bytes, uint8_t choice) {
    (void)choice;
    kl_buf file = {0};
    kl_write_bytes(&file, bytes.at, bytes.size);
    kl_storage storage = storage_with(KL_CONTROL_FILE, &file);
    kl_control control;
    if (!kl_control_read(&storage, &control, &(kl_error){0})) json_decref(kl_control_to_json(&control));
    kl_buf_free(&file);
}

/* The input is a cache's note of its sources, without the footer. */
static void fuzz_cache_note(kl_text bytes, uint8_t choice) {
    (void)choice;
    uint64_t footer[] = {bytes.size, kl_hash(bytes.at, bytes.size, 0), KL_CACHE_MAGIC};
    kl_buf file = {0};
    kl_write_bytes(&file, bytes.at, bytes.size);
    kl_write_bytes(&file, footer, sizeof footer);
    kl_cache cache = {.fd = -1};
    kl_input sources = {0};
    kl_cache_load_note(fuzz_write_file(0, fuzz_text_of(&file)).text, &cache, &sources, &(kl_error){0});
    kl_cache_close(&cache);
    kl_input_free(&sources);
    kl_buf_free(&file);
}

/* The input is a list of segments, and then the index of a cache in a bucket without its footer. */
static void fuzz_cache_index(kl_text bytes, uint8_t choice) {
    (void)choice;
    kl_reader reader = kl_text_reader(bytes);
    kl_segments segments = {0};
    kl_buf index = {0}, object = {0};
    kl_segments_decode(&reader, &segments);
    kl_write_bytes(&index, reader.at, reader.left);
    kl_cache cache = {.fd = -1, .content = kl_seal(&index)};
    kl_cache_encode_segmented(&segments, &index, &object);
    kl_cache_decode_segmented(&object, &cache);
    kl_cache_close(&cache);
    kl_buf_free(&index);
    kl_buf_free(&object);
    free(segments.at);
}

/* The input is the summary of a part of the data, without its stamp and its footer. */
static void fuzz_part_summary(kl_text bytes, uint8_t choice) {
    kl_buf object = {0};
    kl_write_u64(&object, 0);
    kl_write_bytes(&object, bytes.at, bytes.size);
    kl_seal(&object);
    kl_part_summary summary = {.files = choice % KL_PART_FILES + 1, .findings.skips.limit = 10};
    kl_segments segments = {0};
    if (kl_part_summary_decode(&object, 0, &summary, &segments)) {
        for (size_t at = 0; at < bytes.size; at++) {
            kl_text spelling = kl_part_summary_spelling(&summary, (kl_text){bytes.at + at, bytes.size - at});
            kl_hash(spelling.at, spelling.size, 0);
        }
    }
    kl_part_summary_free(&summary);
    kl_buf_free(&object);
    free(segments.at);
}

const fuzz_target fuzz_stored_targets[] = {{"manifest", fuzz_manifest},
                                           {"blocks", fuzz_blocks},
                                           {"rows", fuzz_rows},
                                           {"shard", fuzz_shard},
                                           {"model", fuzz_model},
                                           {"control", fuzz_control},
                                           {"cache_index", fuzz_cache_index},
                                           {"cache_note", fuzz_cache_note},
                                           {"part_summary", fuzz_part_summary},
                                           {0}};
