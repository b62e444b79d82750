#include "checkpoint/model_integrity.h"

#include <openssl/evp.h>
#include <string.h>

#include "base/json.h"
#include "checkpoint/catalog.h"
#include "job/job_dir.h"

enum { BLOCK_BYTES = 1 << 20 };

kl_code kl_model_sha256(kl_storage *storage, const char *key, char sha256[KL_SHA256_HEX_BYTES],
                        kl_error *err) {
    kl_buf block = {0};
    EVP_MD_CTX *digest = EVP_MD_CTX_new();
    kl_code rc = digest && EVP_DigestInit_ex(digest, EVP_sha256(), NULL) ? KL_OK : kl_fail_memory(err);
    for (uint64_t at = 0, size = 1; !rc && at < size; at += BLOCK_BYTES) {
        block.size = 0;
        rc = kl_storage_get_range(storage, key, at, BLOCK_BYTES, &block, &size, err);
        if (!rc && !EVP_DigestUpdate(digest, block.data, block.size)) rc = kl_fail_memory(err);
    }
    if (!rc) rc = kl_sha256_finish(digest, sha256, err);
    EVP_MD_CTX_free(digest);
    kl_buf_free(&block);
    return rc;
}

static kl_code read_result(kl_storage *storage, json_t **result, kl_error *err) {
    kl_code rc = kl_storage_get_json(storage, KL_RESULT_FILE, result, err);
    if (rc == KL_ECORRUPT)
        return kl_fail(err, rc, 0, "%s: delete it, and run the job's command again", err->text);
    return rc;
}

static kl_code compare(kl_storage *storage, const json_t *result, kl_error *err) {
    kl_path path = kl_storage_name(storage, KL_MODEL_FILE);
    char sha256[KL_SHA256_HEX_BYTES];
    if (kl_model_sha256(storage, KL_MODEL_FILE, sha256, err)) return err->code;
    if (!strcmp(sha256, kl_json_get_text(result, "model_sha256"))) return KL_OK;
    return kl_fail(err, KL_ECORRUPT, 0, "%s is damaged: its SHA-256 is not the one in " KL_RESULT_FILE,
                   path.text);
}

kl_code kl_model_verify(kl_storage *storage, kl_error *err) {
    uint64_t job_id;
    json_t *result;
    kl_code rc = kl_job_dir_id(storage, &job_id, err);
    bool is_job = !rc;
    if (rc && rc != KL_ENOTFOUND && rc != KL_ECORRUPT) return rc;
    /* Outside a job's folder, a result that names no checksum may be another program's. */
    if ((rc = read_result(storage, &result, err))) return is_job && rc != KL_ENOTFOUND ? rc : KL_OK;
    if (is_job || *kl_json_get_text(result, "model_sha256")) rc = compare(storage, result, err);
    json_decref(result);
    if (rc != KL_ECORRUPT || !is_job) return rc;
    return kl_fail(err, rc, 0, "%s. Run the job's command again, which writes it from the checkpoint",
                   err->text);
}

static kl_code write_again(kl_storage *storage, const kl_catalog *catalog, const json_t *result,
                           kl_error *err) {
    kl_manifest best;
    char sha256[KL_SHA256_HEX_BYTES];
    kl_code rc = kl_catalog_model(storage, catalog, kl_json_get_integer(result, "steps"), &best, err);
    if (!rc) rc = kl_export_model(storage, catalog, &best, false, sha256, err);
    if (!rc && strcmp(sha256, kl_json_get_text(result, "model_sha256")) != 0)
        rc = kl_fail(err, KL_ECORRUPT, 0,
                     "the last checkpoint gives another model than " KL_RESULT_FILE " names");
    kl_manifest_free(&best);
    if (rc != KL_ECORRUPT && rc != KL_ENOTFOUND) return rc;
    return kl_fail(err, KL_ECORRUPT, 0,
                   "%s/" KL_MODEL_FILE
                   " is damaged, and cannot be written again (%s): put a copy back, or delete " KL_RESULT_FILE
                   " to train again from what is left",
                   storage->url.text, err->text);
}

kl_code kl_model_repair(kl_storage *storage, const kl_log *log, kl_error *err) {
    if (!kl_job_dir_is_done(storage)) return KL_OK;
    kl_catalog catalog = {0};
    kl_spec *spec = NULL;
    json_t *result = NULL;
    kl_code rc = kl_job_dir_id(storage, &catalog.job_id, err);
    if (!rc) rc = kl_job_dir_read_spec(storage, &spec, err);
    if (!rc) rc = read_result(storage, &result, err);
    if (!rc && (rc = compare(storage, result, err)) == KL_ECORRUPT) {
        kl_logf(log, "warning: %s; writing it again from the checkpoint", err->text);
        catalog.spec = spec;
        rc = write_again(storage, &catalog, result, err);
    }
    json_decref(result);
    kl_spec_free(spec);
    return rc;
}
