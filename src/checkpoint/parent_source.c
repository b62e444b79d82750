#include "checkpoint/parent_source.h"

#include <string.h>

#include "base/json.h"
#include "checkpoint/catalog.h"
#include "checkpoint/model_integrity.h"
#include "checkpoint/server_file.h"
#include "job/dtype.h"
#include "job/job_dir.h"
#include "job/job_lock.h"
#include "job/parent.h"
#include "job/sampler.h"

static kl_code refuse_unfinished(kl_storage *storage, kl_error *err) {
    if (kl_job_is_locked(storage->url.text))
        return kl_fail(err, KL_EINVAL, 0, "its job is still running: wait until it is done");
    return kl_fail(err, KL_EINVAL, 0,
                   "its job is still running elsewhere, or has not finished: let it finish, or run its "
                   "command again");
}

static kl_code find_checkpoint(kl_parent_source *source, int64_t step, kl_error *err) {
    kl_code rc = kl_catalog_model(source->storage, &source->catalog, step, &source->manifest, err);
    for (uint32_t f = 0; !rc && f < source->manifest.files.count; f++)
        rc = kl_blocks_check(source->storage, &source->manifest, f, false, err);
    return rc;
}

static kl_code explain_damage(const kl_storage *storage, kl_error *err) {
    if (err->code != KL_ECORRUPT && err->code != KL_ENOTFOUND) return err->code;
    return kl_fail(err, KL_ECORRUPT, 0,
                   "it is damaged (%s): put a copy back, or start from %s, which has no optimizer state",
                   err->text, kl_storage_name(storage, KL_MODEL_FILE).text);
}

/* Each table also gets what a child needs to go on with it: its seed, and the count of its updates. */
static json_t *declarations_of(const kl_spec *spec, const kl_commit *commit) {
    json_t *json = json_deep_copy(spec->json);
    json_object_del(json, "parent");
    for (size_t t = 0; json && t < spec->tables.count; t++) {
        const kl_table_config *table = &spec->tables.at[t].declared;
        uint64_t updates = kl_spec_earlier_updates(spec, table) + kl_commit_updates(commit) -
                           commit->train_stats.skipped_steps;
        json_t *state = json_pack("{so sI}", "seed", kl_json_id(kl_table_seed(spec, table)), "updates",
                                  (json_int_t)updates);
        if (!json_object_update_new(json_object_get(json_object_get(json, "tables"), table->name), state))
            continue;
        json_decref(json);
        json = NULL;
    }
    return json;
}

/* An epoch that the parent only began counts as a whole one, so that its order of records is not used again.
 */
static kl_code describe_job(kl_parent_source *source, const json_t *result, kl_error *err) {
    const kl_job *job = &source->spec->job;
    uint64_t step = (uint64_t)source->manifest.step, steps = job->earlier_steps + step;
    uint32_t epochs = job->earlier_epochs + kl_sampler_epoch_of(job, source->manifest.step);
    kl_commit commit = {0};
    if (kl_commit_read(kl_span_of(&source->manifest.commit), &commit))
        source->description =
            json_pack("{so ss so ss sI sI sI so so s{}}", "path", kl_json_text(source->storage->url.text),
                      "model_sha256", kl_json_get_text(result, "model_sha256"), "job",
                      kl_json_id(source->catalog.job_id), "checkpoint", source->manifest.name.text, "step",
                      (json_int_t)step, "total_steps", (json_int_t)steps, "total_epochs", (json_int_t)epochs,
                      "ancestors", kl_spec_lineage(source->spec), "spec",
                      declarations_of(source->spec, &commit), "changes");
    kl_commit_free(&commit);
    return source->description ? KL_OK : kl_fail_memory(err);
}

static kl_code open_job(kl_parent_source *source, kl_error *err) {
    kl_storage *storage = source->storage;
    json_t *result;
    kl_code rc = kl_storage_get_json(storage, KL_RESULT_FILE, &result, err);
    if (rc == KL_ENOTFOUND) return refuse_unfinished(storage, err);
    if (!rc) rc = kl_job_dir_read_spec(storage, &source->spec, err);
    source->catalog.spec = source->spec;
    if (!rc) rc = find_checkpoint(source, kl_json_get_integer(result, "steps"), err);
    if (!rc) rc = describe_job(source, result, err);
    json_decref(result);
    return rc ? explain_damage(storage, err) : KL_OK;
}

static uint64_t data_offset(const json_t *tensor, size_t which) {
    return (uint64_t)json_integer_value(json_array_get(json_object_get(tensor, "data_offsets"), which));
}

static kl_code read_header(kl_parent_source *source, kl_error *err) {
    kl_buf bytes = {0};
    const char *key = source->key.text;
    kl_code rc =
        kl_storage_get_range(source->storage, key, 0, sizeof(uint64_t), &bytes, &source->size_bytes, err);
    kl_reader in = kl_reader_of(kl_span_of(&bytes));
    uint64_t length = kl_read_u64(&in);
    bytes.size = 0;
    if (!rc && !in.failed && length <= KL_LARGEST_MODEL_HEADER)
        rc = kl_storage_get_range(source->storage, key, sizeof length, length, &bytes, &source->size_bytes,
                                  err);
    if (!rc && length && bytes.size == length)
        source->header = json_loadb((char *)bytes.data, length, 0, NULL);
    source->data_offset = sizeof length + length;
    kl_buf_free(&bytes);
    if (rc || json_is_object(source->header)) return rc;
    return kl_fail(err, KL_ECORRUPT, 0, "it is neither a job's folder nor a sound safetensors file");
}

static kl_code list_tensors(const kl_parent_source *source, json_t *tensors, kl_error *err) {
    const char *name;
    json_t *tensor;
    json_object_foreach(source->header, name, tensor) {
        if (!strcmp(name, "__metadata__")) continue;
        kl_dtype dtype;
        uint32_t rank;
        uint64_t shape[KL_MAX_RANK], size, begin = data_offset(tensor, 0), end = data_offset(tensor, 1);
        if (!kl_shape_from_json(tensor, &dtype, &rank, shape) || !kl_shape_bytes(dtype, rank, shape, &size) ||
            begin > end || end - begin != size || end > source->size_bytes - source->data_offset)
            return kl_fail(err, KL_ECORRUPT, 0, "it is damaged or cut short at tensor '%s'", name);
        if (json_object_set_new(tensors, name, kl_shape_to_json(dtype, rank, shape)))
            return kl_fail_memory(err);
    }
    return KL_OK;
}

/* The file holds a table as the tensors NAME.keys and NAME.rows, which this takes out of `tensors`. */
static kl_code complete_table(const char *name, json_t *table, json_t *tensors, kl_error *err) {
    kl_path keys = kl_path_of("%s.keys", name), rows = kl_path_of("%s.rows", name);
    json_int_t key_count, row_count, width;
    const char *key_type, *row_type;
    if (json_unpack(tensors, "{s{ss s[I!]} s{ss s[II!]}}", keys.text, "dtype", &key_type, "shape", &key_count,
                    rows.text, "dtype", &row_type, "shape", &row_count, &width) ||
        strcmp(key_type, "U64") != 0 || strcmp(row_type, "F32") != 0 || key_count != row_count ||
        !json_is_object(table))
        return kl_fail(err, KL_ECORRUPT, 0, "it is damaged at table '%s'", name);
    json_object_del(tensors, keys.text);
    json_object_del(tensors, rows.text);
    return json_object_set_new(table, "width", json_integer(width)) ? kl_fail_memory(err) : KL_OK;
}

static kl_code describe_file(kl_parent_source *source, const char *sha256, kl_error *err) {
    json_t *metadata = json_object_get(source->header, "__metadata__"), *table;
    json_t *own = json_loads(kl_json_get_text(metadata, "kilter"), 0, NULL), *tensors = json_object();
    json_t *tables = json_object_get(own, "tables");
    const char *name;
    kl_code rc = kl_json_get_integer(own, "format") > KL_MODEL_FORMAT
                     ? kl_fail(err, KL_EINVAL, 0, "it was written by a newer Kilter: upgrade this one")
                     : list_tensors(source, tensors, err);
    json_object_foreach(tables, name, table) {
        if (!rc) rc = complete_table(name, table, tensors, err);
    }
    if (!rc)
        source->description =
            json_pack("{so ss s{sO sO* sO*} s{}}", "path",
                      kl_json_text(kl_storage_name(source->storage, source->key.text).text), "model_sha256",
                      sha256, "spec", "tensors", tensors, "tables", tables, "metadata", metadata, "changes");
    json_decref(tensors);
    json_decref(own);
    return rc || source->description ? rc : kl_fail_memory(err);
}

/* A model that lies in its job's folder must be the one that the result names. */
static kl_code compare_with_result(kl_parent_source *source, const char *sha256, kl_error *err) {
    json_t *result = NULL;
    if (!strcmp(source->key.text, KL_MODEL_FILE))
        kl_storage_get_json(source->storage, KL_RESULT_FILE, &result, &(kl_error){0});
    const char *expected = kl_json_get_text(result, "model_sha256");
    bool differs = *expected && strcmp(expected, sha256) != 0;
    json_decref(result);
    if (!differs) return KL_OK;
    return kl_fail(err, KL_ECORRUPT, 0,
                   "it is damaged, as its SHA-256 is not the one in " KL_RESULT_FILE
                   ": start from the job's folder instead");
}

static kl_code open_file(kl_parent_source *source, const char *url, kl_error *err) {
    char sha256[KL_SHA256_HEX_BYTES];
    const char *slash = strrchr(url, '/');
    source->key = kl_path_of(KL_MODEL_FILE);
    if (kl_storage_stat(source->storage, KL_MODEL_FILE, &source->size_bytes, err)) {
        source->key = kl_path_of("%s", slash ? slash + 1 : url);
        kl_path folder = slash ? kl_path_of("%.*s", (int)KL_MAX(slash - url, 1), url) : kl_path_of(".");
        if (kl_storage_open(&source->opened, folder.text, err)) return err->code;
    }
    kl_code rc = read_header(source, err);
    if (rc == KL_ENOTFOUND || (rc && err->os_errno == EISDIR))
        return kl_fail(
            err, KL_ENOTFOUND, 0,
            "there is no job or model there: name the folder that was given as --out, or a model file");
    if (rc || kl_model_sha256(source->storage, source->key.text, sha256, err) ||
        compare_with_result(source, sha256, err))
        return err->code;
    return describe_file(source, sha256, err);
}

kl_code kl_parent_source_open(kl_parent_source *source, kl_storage *storage, const char *url, kl_error *err) {
    *source = (kl_parent_source){.storage = storage ? storage : &source->opened};
    if (!storage && kl_storage_open(&source->opened, url, err))
        return kl_wrap(err, "cannot start from %s", url);
    kl_code rc = kl_job_dir_id(source->storage, &source->catalog.job_id, err);
    if (!rc)
        rc = open_job(source, err);
    else if (rc == KL_ENOTFOUND || err->os_errno == ENOTDIR)
        rc = open_file(source, url, err);
    else if (rc == KL_ECORRUPT)
        rc = kl_fail(err, rc, 0, "its job.json is damaged, or is not Kilter's");
    return rc ? kl_wrap(err, "cannot start from %s", url) : KL_OK;
}

void kl_parent_source_close(kl_parent_source *source) {
    json_decref(source->description);
    json_decref(source->header);
    kl_manifest_free(&source->manifest);
    kl_spec_free(source->spec);
}

static kl_code verify_extent(void *context, uint32_t extent, uint32_t thread_index, kl_error *err) {
    (void)thread_index;
    kl_parent_source *source = context;
    return kl_blocks_check_extent(source->storage, &source->manifest, extent, err);
}

kl_code kl_parent_source_verify(kl_parent_source *source, kl_thread_pool *pool, kl_error *err) {
    if (!kl_thread_pool_try(pool, (uint32_t)source->manifest.extents.count,
                            kl_manifest_bytes(&source->manifest, false), verify_extent, source, err))
        return KL_OK;
    explain_damage(source->storage, err);
    return kl_wrap(err, "cannot start from %s", source->storage->url.text);
}

kl_code kl_parent_source_read(kl_parent_source *source, const char *tensor, uint64_t offset,
                              size_t size_bytes, kl_buf *out, kl_error *err) {
    uint64_t file_bytes,
        start = source->data_offset + data_offset(json_object_get(source->header, tensor), 0);
    out->size = 0;
    if (kl_storage_get_range(source->storage, source->key.text, start + offset, size_bytes, out, &file_bytes,
                             err))
        return err->code;
    if (file_bytes == source->size_bytes && out->size == size_bytes) return KL_OK;
    return kl_fail(err, KL_ECORRUPT, 0, "it changed while it was being read");
}
