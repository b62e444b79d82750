#include "checkpoint/model_integrity.h"

#include <openssl/evp.h>
#include <stdlib.h>
#include <string.h>

#include "base/json.h"
#include "checkpoint/catalog.h"
#include "checkpoint/model_export.h"
#include "job/job_dir.h"

enum { BLOCK_BYTES = 1 << 20 };

static kl_code hash_file(const char *path, char sha256[KL_SHA256_HEX_BYTES], kl_error *err) {
    kl_disk *disk = kl_disk_real();
    kl_file *file;
    uint64_t size;
    if (disk->open(disk, path, KL_FILE_READ, &file, &size, err)) return err->code;
    uint8_t *block = malloc(BLOCK_BYTES);
    EVP_MD_CTX *digest = EVP_MD_CTX_new();
    kl_code rc =
        block && digest && EVP_DigestInit_ex(digest, EVP_sha256(), NULL) ? KL_OK : kl_fail_memory(err);
    for (uint64_t at = 0; !rc && at < size; at += BLOCK_BYTES) {
        size_t count = KL_MIN(size - at, BLOCK_BYTES);
        rc = disk->read(disk, file, at, block, count, err);
        if (!rc && !EVP_DigestUpdate(digest, block, count)) rc = kl_fail_memory(err);
    }
    if (!rc) rc = kl_sha256_finish(digest, sha256, err);
    EVP_MD_CTX_free(digest);
    free(block);
    disk->close(disk, file);
    return rc;
}

static kl_code read_result(const char *folder, json_t **result, kl_error *err) {
    kl_code rc = kl_fs_read_json(kl_disk_real(), kl_path_of("%s/" KL_RESULT_FILE, folder).text, result, err);
    if (rc == KL_ENOTFOUND)
        return kl_fail(err, rc, 0,
                       "%s has no " KL_RESULT_FILE ", so its job has not finished: run its command again",
                       folder);
    if (rc == KL_ECORRUPT)
        return kl_fail(err, rc, 0, "%s: delete it, and run the job's command again", err->text);
    return rc;
}

static kl_code compare(const char *folder, const json_t *result, kl_error *err) {
    kl_path path = kl_path_of("%s/" KL_MODEL_FILE, folder);
    char sha256[KL_SHA256_HEX_BYTES];
    if (hash_file(path.text, sha256, err)) return err->code;
    if (!strcmp(sha256, kl_json_get_text(result, "model_sha256"))) return KL_OK;
    return kl_fail(err, KL_ECORRUPT, 0, "%s is damaged: its SHA-256 is not the one in " KL_RESULT_FILE,
                   path.text);
}

kl_code kl_model_verify(const char *folder, kl_error *err) {
    uint64_t job_id;
    json_t *result;
    kl_code rc = kl_job_dir_id(kl_disk_real(), folder, &job_id, err);
    if (rc == KL_ENOTFOUND || rc == KL_ECORRUPT) return KL_OK;
    if (rc || read_result(folder, &result, err)) return err->code;
    rc = compare(folder, result, err);
    json_decref(result);
    if (rc != KL_ECORRUPT) return rc;
    return kl_fail(err, rc, 0, "%s. Run the job's command again, which writes it from the checkpoint",
                   err->text);
}

static kl_code write_again(const kl_catalog *catalog, const json_t *result, kl_error *err) {
    kl_manifest manifest;
    kl_strings damaged = {0};
    char sha256[KL_SHA256_HEX_BYTES];
    kl_code rc = kl_catalog_newest(kl_disk_real(), catalog, "", &manifest, &damaged, err);
    if (!rc && (!*manifest.name.text || manifest.step != kl_json_get_integer(result, "steps")))
        rc =
            kl_fail(err, KL_ECORRUPT, 0, "%s", damaged.count ? damaged.at[0] : "the last checkpoint is gone");
    if (!rc) rc = kl_export_model(kl_disk_real(), catalog, &manifest, NULL, sha256, err);
    if (!rc && strcmp(sha256, kl_json_get_text(result, "model_sha256")) != 0)
        rc = kl_fail(err, KL_ECORRUPT, 0,
                     "the last checkpoint gives another model than " KL_RESULT_FILE " names");
    kl_manifest_free(&manifest);
    kl_strings_free(&damaged);
    if (rc != KL_ECORRUPT && rc != KL_ENOTFOUND) return rc;
    return kl_fail(err, rc, 0,
                   "%s/" KL_MODEL_FILE
                   " is damaged, and cannot be written again (%s): put a copy back, or delete " KL_RESULT_FILE
                   " to train again from what is left",
                   catalog->folder, err->text);
}

kl_code kl_model_repair(const char *folder, const kl_log *log, kl_error *err) {
    if (!kl_job_dir_is_done(kl_disk_real(), folder)) return KL_OK;
    kl_catalog catalog = {.folder = folder};
    kl_spec *spec = NULL;
    json_t *result = NULL;
    kl_code rc = kl_job_dir_id(kl_disk_real(), folder, &catalog.job_id, err);
    if (!rc) rc = kl_job_dir_read_spec(kl_disk_real(), folder, &spec, err);
    if (!rc) rc = read_result(folder, &result, err);
    if (!rc && (rc = compare(folder, result, err)) == KL_ECORRUPT) {
        kl_logf(log, "warning: %s; writing it again from the checkpoint", err->text);
        catalog.spec = spec;
        rc = write_again(&catalog, result, err);
    }
    json_decref(result);
    kl_spec_free(spec);
    return rc;
}
