#include "checkpoint/model_export.h"

#include <openssl/evp.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "base/json.h"
#include "base/thread_pool.h"
#include "checkpoint/server_file.h"
#include "checkpoint/sorted_runs.h"
#include "job/dtype.h"
#include "job/job_dir.h"

enum { BUFFER_BYTES = 1 << 20, LOADED_BYTES = 32 << 20, MOST_TRIES = 3 };

typedef struct {
    const char *name, *suffix;
    enum { DENSE, KEYS, ROWS } source;
    uint32_t owner;
    kl_dtype dtype;
    uint32_t rank;
    uint64_t shape[KL_MAX_RANK];
} entry;

typedef struct {
    kl_storage *storage;
    const kl_catalog *catalog;
    const kl_manifest *manifest;
    kl_thread_pool *thread_pool;
    kl_budget budget;
    kl_run_store runs;
    kl_sorted_table *tables;
    KL_LIST(entry) entries;
    kl_upload *upload;
    kl_buf buffer;
    EVP_MD_CTX *digest;
} exporter;

typedef struct {
    exporter *exporter;
    kl_sorted_table *table;
} sorting;

static kl_code sort_shard(void *context, uint32_t shard, uint32_t thread_index, kl_error *err) {
    (void)thread_index;
    exporter *x = ((sorting *)context)->exporter;
    kl_sorted_table *table = ((sorting *)context)->table;
    uint32_t partition = x->catalog->spec->tables.at[table->table].first_partition + shard;
    kl_part part;
    kl_code rc = kl_blocks_restore(x->storage, x->catalog, x->manifest, partition, &x->budget, &part, err);
    size_t count = rc ? 0 : kl_table_rows(part.table);
    uint64_t *keys = malloc((count + 1) * sizeof *keys);
    float *rows = malloc((count * table->width + 1) * sizeof *rows);
    if (!rc && (!keys || !rows)) rc = kl_fail_memory(err);
    if (!rc) kl_table_list(part.table, keys, rows);
    kl_part_close(&part);
    if (!rc) rc = kl_sorted_table_add(table, shard, keys, rows, count, err);
    free(keys);
    free(rows);
    return rc;
}

static kl_code sort_table(exporter *x, uint32_t t, kl_error *err) {
    x->tables[t] = (kl_sorted_table){
        .store = &x->runs, .table = t, .width = x->catalog->spec->tables.at[t].declared.width};
    /* Even a small table is worth every thread, since reading it may mostly be waiting. */
    return kl_thread_pool_try(x->thread_pool, KL_SHARDS, UINT32_MAX, sort_shard, &(sorting){x, &x->tables[t]},
                              err);
}

static bool list_aliases(exporter *x) {
    size_t originals = x->entries.count;
    const char *alias;
    json_t *name;
    json_object_foreach(json_object_get(x->catalog->spec->json, "aliases"), alias, name) {
        for (size_t e = 0; e < originals; e++) {
            entry copy = x->entries.at[e];
            if (strcmp(copy.name, json_string_value(name)) != 0) continue;
            copy.name = alias;
            if (!kl_list_push(&x->entries, copy)) return false;
        }
    }
    return true;
}

/* Wider types first, so that every tensor is aligned. */
static int in_file_order(const void *left, const void *right) {
    const entry *a = left, *b = right;
    int order = KL_COMPARE(kl_dtype_bytes(b->dtype), kl_dtype_bytes(a->dtype));
    return order ? order : strcmp(a->name, b->name);
}

static kl_code list_entries(exporter *x, kl_error *err) {
    const kl_spec *spec = x->catalog->spec;
    bool fits = true;
    for (uint32_t t = 0; t < spec->tensors.count; t++) {
        const kl_tensor *tensor = &spec->tensors.at[t].declared;
        if (!kl_tensor_is_in_model(tensor)) continue;
        entry dense = {tensor->name, "", DENSE, t, tensor->dtype, tensor->rank, {0}};
        memcpy(dense.shape, tensor->shape, sizeof dense.shape);
        fits &= kl_list_push(&x->entries, dense);
    }
    for (uint32_t t = 0; t < spec->tables.count; t++) {
        const kl_table_config *table = &spec->tables.at[t].declared;
        if (sort_table(x, t, err)) return err->code;
        uint64_t count = kl_sorted_table_count(&x->tables[t]);
        if (!table->rows)
            fits &= kl_list_push(&x->entries, (entry){table->name, ".keys", KEYS, t, KL_U64, 1, {count}});
        fits &= kl_list_push(
            &x->entries,
            (entry){table->name, table->rows ? "" : ".rows", ROWS, t, KL_F32, 2, {count, table->width}});
    }
    if (!fits || !list_aliases(x)) return kl_fail_memory(err);
    if (x->entries.count) qsort(x->entries.at, x->entries.count, sizeof(entry), in_file_order);
    return KL_OK;
}

/* The worker's metadata, and under "kilter" what it takes to give an unseen key its row. */
static json_t *metadata_of(const kl_spec *spec) {
    json_t *tables = json_object(), *metadata = json_copy(json_object_get(spec->json, "metadata"));
    int failed = 0;
    for (size_t t = 0; t < spec->tables.count; t++) {
        const kl_table_config *table = &spec->tables.at[t].declared;
        if (table->rows) continue;
        failed |= json_object_set_new(tables, table->name,
                                      json_pack("{so sf}", "seed", kl_json_id(kl_table_seed(spec, table)),
                                                "init_scale", (double)table->init_scale));
    }
    json_t *own = json_pack("{si so}", "format", KL_MODEL_FORMAT, "tables", tables);
    char *text = json_dumps(own, JSON_COMPACT | JSON_REAL_PRECISION(17));
    failed |= json_object_set_new(metadata, "kilter", json_string(text));
    free(text);
    json_decref(own);
    if (!failed) return metadata;
    json_decref(metadata);
    return NULL;
}

static kl_code flush(exporter *x, kl_error *err) {
    if (x->buffer.failed || !EVP_DigestUpdate(x->digest, x->buffer.data, x->buffer.size))
        return kl_fail_memory(err);
    kl_code rc = kl_upload_write(x->upload, x->buffer.data, x->buffer.size, err);
    x->buffer.size = 0;
    return rc;
}

static kl_code put(void *context, const void *bytes, size_t n, kl_error *err) {
    exporter *x = context;
    kl_write_bytes(&x->buffer, bytes, n);
    return x->buffer.size < BUFFER_BYTES ? KL_OK : flush(x, err);
}

static kl_code put_header(exporter *x, kl_error *err) {
    json_t *header = json_object();
    int failed = json_object_set_new(header, "__metadata__", metadata_of(x->catalog->spec));
    uint64_t offset = 0, size;
    for (size_t e = 0; e < x->entries.count; e++, offset += size) {
        const entry *item = &x->entries.at[e];
        kl_shape_bytes(item->dtype, item->rank, item->shape, &size);
        json_t *json = kl_shape_to_json(item->dtype, item->rank, item->shape);
        failed |=
            json_object_set_new(json, "data_offsets",
                                json_pack("[II]", (json_int_t)offset, (json_int_t)offset + (json_int_t)size));
        failed |= json_object_set_new(header, kl_path_of("%s%s", item->name, item->suffix).text, json);
    }
    char *text = failed ? NULL : json_dumps(header, JSON_COMPACT);
    json_decref(header);
    if (!text) return kl_fail_memory(err);
    size_t length = strlen(text), padding = -length & 7;
    kl_write_u64(&x->buffer, length + padding);
    kl_write_bytes(&x->buffer, text, length);
    free(text);
    return put(x, "       ", padding, err);
}

/* A dense tensor's partitions are read a few at a time, since each takes several requests. */
typedef struct {
    exporter *exporter;
    uint32_t first;
    kl_part parts[KL_MAX_THREADS];
} dense_batch;

static kl_code load_dense(void *context, uint32_t item, uint32_t thread_index, kl_error *err) {
    (void)thread_index;
    dense_batch *batch = context;
    exporter *x = batch->exporter;
    return kl_blocks_restore(x->storage, x->catalog, x->manifest, batch->first + item, &x->budget,
                             &batch->parts[item], err);
}

static kl_code put_dense(exporter *x, const kl_spec_tensor *tensor, kl_error *err) {
    kl_code rc = KL_OK;
    for (uint32_t p = 0; !rc && p < tensor->partition_count; p += KL_MAX_THREADS) {
        dense_batch batch = {.exporter = x, .first = tensor->first_partition + p};
        uint32_t count = KL_MIN(tensor->partition_count - p, KL_MAX_THREADS);
        rc = kl_thread_pool_try(x->thread_pool, count, UINT32_MAX, load_dense, &batch, err);
        for (kl_part *part = batch.parts; part < batch.parts + count; part++) {
            if (!rc) rc = put(x, part->values->data, part->partition->size_bytes, err);
            kl_part_close(part);
        }
    }
    return rc;
}

static kl_code put_entry(exporter *x, const entry *item, kl_error *err) {
    if (item->source == DENSE) return put_dense(x, &x->catalog->spec->tensors.at[item->owner], err);
    return kl_sorted_table_merge(&x->tables[item->owner], item->source == ROWS, put, x, err);
}

kl_code kl_sha256_finish(EVP_MD_CTX *digest, char sha256[KL_SHA256_HEX_BYTES], kl_error *err) {
    unsigned char sum[32];
    if (!EVP_DigestFinal_ex(digest, sum, NULL)) return kl_fail_memory(err);
    for (size_t i = 0; i < sizeof sum; i++) snprintf(sha256 + 2 * i, 3, "%02x", sum[i]);
    return KL_OK;
}

static kl_code write_file(exporter *x, char sha256[KL_SHA256_HEX_BYTES], kl_error *err) {
    if (!x->tables || !x->digest || !EVP_DigestInit_ex(x->digest, EVP_sha256(), NULL))
        return kl_fail_memory(err);
    if (list_entries(x, err) || kl_storage_begin_put(x->storage, KL_MODEL_FILE, &x->upload, err) ||
        put_header(x, err))
        return err->code;
    for (size_t e = 0; e < x->entries.count; e++)
        if (put_entry(x, &x->entries.at[e], err)) return err->code;
    if (flush(x, err) || kl_sha256_finish(x->digest, sha256, err)) return err->code;
    return kl_upload_commit(x->upload, KL_PUT_DURABLE, err);
}

/* As many shards are sorted at once as fit in LOADED_BYTES, going by the size of the checkpoint. */
static uint32_t threads_for(const kl_manifest *manifest) {
    uint64_t size_bytes = 0;
    for (size_t e = 0; e < manifest->extents.count; e++) size_bytes += manifest->extents.at[e].size_bytes;
    return (uint32_t)KL_MAX(KL_MIN(LOADED_BYTES / (size_bytes / KL_SHARDS + 1), KL_MAX_THREADS), 1);
}

static void release(exporter *x) {
    for (size_t t = 0; x->tables && t < x->catalog->spec->tables.count; t++)
        kl_sorted_table_free(&x->tables[t]);
    free(x->tables);
    free(x->entries.at);
    kl_upload_end(x->upload);
    kl_run_store_clear(&x->runs);
    kl_buf_free(&x->buffer);
    kl_thread_pool_free(x->thread_pool);
    EVP_MD_CTX_free(x->digest);
}

kl_code kl_export_model(kl_storage *storage, const kl_catalog *catalog, const kl_manifest *manifest,
                        bool parallel, char sha256[KL_SHA256_HEX_BYTES], kl_error *err) {
    /* A master that has been replaced may finish the same export first, and remove the runs. */
    for (int tries = 1;; tries++) {
        exporter x = {.storage = storage,
                      .catalog = catalog,
                      .manifest = manifest,
                      .thread_pool = parallel ? kl_thread_pool_new(threads_for(manifest)) : NULL,
                      .runs = {.storage = storage, .name = manifest->name.text},
                      .tables = calloc(catalog->spec->tables.count + 1, sizeof *x.tables),
                      .digest = EVP_MD_CTX_new()};
        kl_code rc = write_file(&x, sha256, err);
        release(&x);
        if (!x.runs.lost || tries == MOST_TRIES) return rc;
    }
}
