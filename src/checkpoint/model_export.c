#include "checkpoint/model_export.h"

#include <openssl/evp.h>
#include <pthread.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "base/json.h"
#include "checkpoint/server_file.h"
#include "job/dtype.h"
#include "job/job_dir.h"
#include "params/key_sort.h"

enum { BUFFER_BYTES = 1 << 20, LOOK_AHEAD = 16 };

typedef struct {
    KL_LIST(uint64_t) keys;
    KL_LIST(float) weights;
    kl_sorter order;
} sorted_table;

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
    sorted_table *tables;
    KL_LIST(entry) entries;
    kl_upload *upload;
    kl_buf buffer;
    EVP_MD_CTX *digest;
} exporter;

static kl_code take_rows(const kl_table *shard, uint32_t width, sorted_table *table, kl_error *err) {
    size_t had = table->keys.count, count = kl_table_rows(shard);
    if (!count) return KL_OK;
    if (!kl_list_reserve(&table->keys, had + count) ||
        !kl_list_reserve(&table->weights, (had + count) * width))
        return kl_fail_memory(err);
    kl_table_list(shard, table->keys.at + had, table->weights.at + had * width);
    table->keys.count += count;
    return KL_OK;
}

typedef struct {
    exporter *exporter;
    uint32_t table;
    pthread_mutex_t mutex; /* It guards the table's lists. */
} loading;

static kl_code load_shard(void *context, uint32_t shard, uint32_t thread_index, kl_error *err) {
    (void)thread_index;
    loading *job = context;
    exporter *x = job->exporter;
    const kl_spec_table *declared = &x->catalog->spec->tables.at[job->table];
    kl_part part;
    kl_code rc = kl_blocks_restore(x->storage, x->catalog, x->manifest, declared->first_partition + shard,
                                   &x->budget, &part, err);
    pthread_mutex_lock(&job->mutex);
    if (!rc) rc = take_rows(part.table, declared->declared.width, &x->tables[job->table], err);
    pthread_mutex_unlock(&job->mutex);
    kl_part_close(&part);
    return rc;
}

static kl_code load_table(exporter *x, uint32_t t, kl_error *err) {
    loading job = {x, t, PTHREAD_MUTEX_INITIALIZER};
    uint64_t size_bytes = 0;
    for (size_t f = 0; f < x->manifest->files.count; f++) size_bytes += x->manifest->files.at[f].size_bytes;
    kl_code rc = kl_thread_pool_try(x->thread_pool, KL_SHARDS, size_bytes, load_shard, &job, err);
    pthread_mutex_destroy(&job.mutex);
    if (rc) return rc;
    return kl_sort(&x->tables[t].order, x->tables[t].keys.at, x->tables[t].keys.count, err);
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
        if (load_table(x, t, err)) return err->code;
        uint64_t count = x->tables[t].keys.count;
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

static inline kl_code put(exporter *x, const void *bytes, size_t n, kl_error *err) {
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

static kl_code put_dense(exporter *x, const kl_spec_tensor *tensor, kl_error *err) {
    kl_code rc = KL_OK;
    for (uint32_t p = 0; !rc && p < tensor->partition_count; p++) {
        kl_part part;
        rc = kl_blocks_restore(x->storage, x->catalog, x->manifest, tensor->first_partition + p, &x->budget,
                               &part, err);
        if (!rc) rc = put(x, part.values->data, part.partition->size_bytes, err);
        kl_part_close(&part);
    }
    return rc;
}

static kl_code put_entry(exporter *x, const entry *item, kl_error *err) {
    if (item->source == DENSE) return put_dense(x, &x->catalog->spec->tensors.at[item->owner], err);
    const sorted_table *table = &x->tables[item->owner];
    const uint8_t *from =
        item->source == KEYS ? (const void *)table->keys.at : (const void *)table->weights.at;
    size_t size = item->source == KEYS ? sizeof(uint64_t) : item->shape[1] * sizeof(float);
    const uint64_t *places = table->order.places.at;
    for (size_t i = 0; i < table->keys.count; i++) {
        if (i + LOOK_AHEAD < table->keys.count) __builtin_prefetch(from + places[i + LOOK_AHEAD] * size);
        if (put(x, from + places[i] * size, size, err)) return err->code;
    }
    return KL_OK;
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

kl_code kl_export_model(kl_storage *storage, const kl_catalog *catalog, const kl_manifest *manifest,
                        kl_thread_pool *thread_pool, char sha256[KL_SHA256_HEX_BYTES], kl_error *err) {
    size_t table_count = catalog->spec->tables.count;
    exporter x = {.storage = storage, .catalog = catalog, .manifest = manifest, .thread_pool = thread_pool};
    x.tables = calloc(table_count + 1, sizeof *x.tables);
    x.digest = EVP_MD_CTX_new();
    kl_code rc = write_file(&x, sha256, err);
    for (size_t t = 0; x.tables && t < table_count; t++) {
        free(x.tables[t].keys.at);
        free(x.tables[t].weights.at);
        kl_sorter_free(&x.tables[t].order);
    }
    free(x.tables);
    free(x.entries.at);
    kl_upload_end(x.upload);
    kl_buf_free(&x.buffer);
    EVP_MD_CTX_free(x.digest);
    return rc;
}
