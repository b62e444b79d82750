#include "checkpoint/model_download.h"

#include <errno.h>
#include <fcntl.h>
#include <openssl/evp.h>
#include <stdlib.h>
#include <unistd.h>

#include "base/json.h"
#include "base/system_info.h"
#include "checkpoint/model_integrity.h"
#include "job/job_dir.h"

enum { BLOCK_BYTES = 16 << 20 };

/* A bucket does not say whether a name is that of an object or of a folder, so both are tried. */
static kl_code find_model(const char *url, kl_storage *folder, kl_path *key, kl_error *err) {
    *key = kl_path_of(KL_MODEL_FILE);
    if (kl_storage_open(folder, url, err)) return err->code;
    kl_path whole = folder->url;
    kl_code rc = kl_storage_stat(folder, key->text, &(uint64_t){0}, err);
    if (rc == KL_ENOTFOUND && !kl_storage_open_object(folder, url, key, err))
        rc = kl_storage_stat(folder, key->text, &(uint64_t){0}, err);
    if (rc != KL_ENOTFOUND) return rc;
    return kl_fail(err, rc, 0,
                   "%s is no model, and has no " KL_MODEL_FILE ": check the name, or let its job finish",
                   whole.text);
}

static kl_code write_all(int fd, kl_span bytes, const char *folder, kl_error *err) {
    for (ssize_t n; bytes.size; bytes = (kl_span){bytes.data + n, bytes.size - (size_t)n})
        if ((n = write(fd, bytes.data, bytes.size)) < 0)
            return kl_fail(err, KL_EIO, errno, "keep the model in %s, which TMPDIR can change", folder);
    return KL_OK;
}

static kl_code copy(kl_storage *folder, const char *key, int fd, const char *to, EVP_MD_CTX *digest,
                    kl_error *err) {
    kl_buf block = {0};
    kl_code rc = KL_OK;
    for (uint64_t at = 0, size = 1, first = 0, version; !rc && at < size; at += BLOCK_BYTES) {
        block.size = 0;
        rc = kl_storage_get_versioned(folder, key, at, BLOCK_BYTES, &block, &size, &version, err);
        if (!at) first = version;
        if (!rc && version != first)
            rc = kl_fail(err, KL_EIO, 0, "%s was replaced while it was read: try again",
                         kl_storage_name(folder, key).text);
        if (!rc && !EVP_DigestUpdate(digest, block.data, block.size)) rc = kl_fail_memory(err);
        if (!rc) rc = write_all(fd, kl_span_of(&block), to, err);
    }
    kl_buf_free(&block);
    return rc;
}

static kl_code check_hash(kl_storage *folder, EVP_MD_CTX *digest, kl_error *err) {
    char sha256[KL_SHA256_HEX_BYTES];
    json_t *result;
    if (kl_sha256_finish(digest, sha256, err)) return err->code;
    kl_code rc = kl_storage_get_json(folder, KL_RESULT_FILE, &result, err);
    const char *expected = kl_json_get_text(result, "model_sha256");
    if (*expected && strcmp(expected, sha256) != 0)
        rc = kl_fail(err, KL_ECORRUPT, 0,
                     "%s is damaged: its SHA-256 is not the one in " KL_RESULT_FILE
                     ". Run the job's command again, which writes it from the checkpoint",
                     kl_storage_name(folder, KL_MODEL_FILE).text);
    json_decref(result);
    return rc == KL_ENOTFOUND ? KL_OK : rc;
}

kl_code kl_model_download(const char *url, kl_path *name, int *fd, kl_error *err) {
    kl_storage folder;
    kl_path key;
    if (find_model(url, &folder, &key, err)) return err->code;
    *name = kl_storage_name(&folder, key.text);
    const char *to = kl_environment("TMPDIR") ? kl_environment("TMPDIR") : "/tmp";
    kl_path temporary = kl_path_of("%s/kilter-model-XXXXXX", to);
    *fd = mkostemp(temporary.text, O_CLOEXEC);
    if (*fd < 0) return kl_fail(err, KL_EIO, errno, "keep the model in %s, which TMPDIR can change", to);
    unlink(temporary.text);
    EVP_MD_CTX *digest = EVP_MD_CTX_new();
    kl_code rc = digest && EVP_DigestInit_ex(digest, EVP_sha256(), NULL) ? KL_OK : kl_fail_memory(err);
    if (!rc) rc = copy(&folder, key.text, *fd, to, digest, err);
    if (!rc && !strcmp(key.text, KL_MODEL_FILE)) rc = check_hash(&folder, digest, err);
    EVP_MD_CTX_free(digest);
    if (rc) close(*fd);
    return rc;
}
