#include "checkpoint/final_state.h"

#include <string.h>

#include "base/json.h"
#include "checkpoint/catalog.h"
#include "checkpoint/server_file.h"
#include "job/job_dir.h"

static kl_code read_pieces(kl_storage *storage, const kl_catalog *catalog, const kl_manifest *manifest,
                           kl_blob **state, kl_error *err) {
    const kl_spec_tensor *tensor = kl_spec_state(catalog->spec);
    kl_budget unlimited = {0};
    kl_code rc = KL_OK;
    for (uint32_t p = 0; !rc && p < tensor->partition_count; p++) {
        kl_part part;
        rc = kl_blocks_restore(storage, catalog, manifest, tensor->first_partition + p, &unlimited, &part,
                               err);
        size_t size = rc ? 0 : part.values->size;
        if (!rc && !p && !(*state = kl_blob_new(size * tensor->partition_count))) rc = kl_fail_memory(err);
        if (!rc && (*state)->size != size * tensor->partition_count)
            rc = kl_fail(err, KL_ECORRUPT, 0, "the state in checkpoint %s has pieces of several sizes",
                         manifest->name.text);
        if (!rc) memcpy((*state)->data + p * size, part.values->data, size);
        kl_part_close(&part);
    }
    return rc;
}

kl_code kl_final_state_read(kl_storage *storage, const kl_spec *spec, kl_blob **out, kl_error *err) {
    kl_catalog catalog = {.spec = spec};
    kl_manifest best = {0};
    json_t *result = NULL;
    *out = NULL;
    kl_code rc = kl_job_dir_id(storage, &catalog.job_id, err);
    if (!rc) rc = kl_storage_get_json(storage, KL_RESULT_FILE, &result, err);
    if (!rc) rc = kl_catalog_model(storage, &catalog, kl_json_get_integer(result, "steps"), &best, err);
    if (!rc) rc = read_pieces(storage, &catalog, &best, out, err);
    if (rc) {
        kl_blob_release(*out);
        *out = NULL;
    }
    json_decref(result);
    kl_manifest_free(&best);
    return rc;
}
