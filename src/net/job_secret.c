#include "net/job_secret.h"

#include <ctype.h>
#include <errno.h>
#include <fcntl.h>
#include <openssl/hmac.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/stat.h>
#include <unistd.h>

#include "base/fs.h"
#include "base/system_info.h"
#include "storage/storage.h"

enum { LEAST_SECRET_BYTES = 16, MOST_SECRET_BYTES = 4096 };

bool kl_key_derive(kl_span key, const char *purpose, kl_span bytes, uint8_t out[KL_KEY_BYTES]) {
    /* The user's program may exit while our threads still use OpenSSL. */
    OPENSSL_init_crypto(OPENSSL_INIT_NO_ATEXIT, NULL);
    kl_buf text = {0};
    kl_write_bytes(&text, purpose, strlen(purpose) + 1);
    kl_write_bytes(&text, bytes.data, bytes.size);
    bool derived =
        !text.failed && HMAC(EVP_sha256(), key.data, (int)key.size, text.data, text.size, out, NULL);
    kl_buf_free(&text);
    return derived;
}

kl_code kl_access_set_secret(kl_access *access, kl_span secret, kl_error *err) {
    while (secret.size && isspace(secret.data[secret.size - 1])) secret.size--;
    for (; secret.size && isspace(*secret.data); secret.size--) secret.data++;
    if (secret.size < LEAST_SECRET_BYTES || secret.size > MOST_SECRET_BYTES)
        return kl_fail(err, KL_EINVAL, 0, "a secret has %d to %d bytes: make one with `openssl rand -hex 32`",
                       LEAST_SECRET_BYTES, MOST_SECRET_BYTES);
    access->has_secret = true;
    return kl_key_derive(secret, "kilter secret", (kl_span){0}, access->key) ? KL_OK : kl_fail_memory(err);
}

kl_code kl_secret_draw(char text[KL_SECRET_TEXT_BYTES], kl_error *err) {
    uint8_t bytes[KL_KEY_BYTES];
    if (getentropy(bytes, sizeof bytes)) return kl_fail(err, KL_EIO, errno, "draw a secret");
    for (size_t i = 0; i < sizeof bytes; i++) snprintf(text + 2 * i, 3, "%02x", bytes[i]);
    return KL_OK;
}

/* The file is read again for each new master, so it must not be a pipe. */
static kl_code read_secret(const char *path, kl_access *access, kl_error *err) {
    uint8_t text[2 * MOST_SECRET_BYTES];
    int fd = open(path, O_RDONLY | O_CLOEXEC | O_NONBLOCK);
    ssize_t size = fd < 0 ? -1 : pread(fd, text, sizeof text, 0);
    int cause = errno;
    if (fd >= 0) close(fd);
    if (size < 0) return kl_fail(err, KL_EINVAL, cause, "read %s", path);
    return kl_access_set_secret(access, (kl_span){text, (size_t)size}, err) ? kl_wrap(err, "%s", path)
                                                                            : KL_OK;
}

kl_code kl_access_from_environment(kl_access *out, kl_error *err) {
    const char *tls = kl_environment("KILTER_TLS"), *path = kl_environment("KILTER_SECRET_FILE");
    *out = (kl_access){0};
    if (tls && !strcasecmp(tls, "on"))
        out->tls = KL_TLS_ON;
    else if (tls && !strcasecmp(tls, "off"))
        out->tls = KL_TLS_OFF;
    else if (tls && strcasecmp(tls, "auto") != 0)
        return kl_fail(err, KL_EINVAL, 0, "KILTER_TLS is '%.40s': write auto, on or off", tls);
    return path && read_secret(path, out, err) ? kl_wrap(err, "KILTER_SECRET_FILE") : KL_OK;
}

/* The file is put in place with link, so that if several processes start at once, the first decides. A file
 * system without links gets a rename. */
kl_code kl_secret_make(const char *path, kl_error *err) {
    if (!access(path, F_OK)) return KL_OK;
    char text[KL_SECRET_TEXT_BYTES];
    if (kl_secret_draw(text, err)) return err->code;
    text[sizeof text - 1] = '\n';
    kl_path temporary = kl_path_of("%s.XXXXXX", path);
    int fd = mkostemp(temporary.text, O_CLOEXEC); /* Only its owner can ever read it. */
    if (fd < 0) return kl_fail(err, KL_EIO, errno, "create %s", path);
    errno = ENOSPC; /* A short write sets no errno. */
    bool written = write(fd, text, sizeof text) == sizeof text && !fsync(fd);
    bool made = !close(fd) && written &&
                (!link(temporary.text, path) || errno == EEXIST || !rename(temporary.text, path));
    kl_code rc = made ? KL_OK : kl_fail(err, KL_EIO, errno, "write %s", path);
    unlink(temporary.text);
    return rc;
}

/* Whoever has the secret can join the job and read its model, so it is never put where anyone can read. */
static kl_code put_secret(kl_storage *bucket, kl_error *err) {
    kl_storage stranger = *bucket;
    stranger.is_anonymous = true;
    char text[KL_SECRET_TEXT_BYTES];
    kl_code rc = kl_storage_stat(&stranger, "job.json", &(uint64_t){0}, err);
    if (rc == KL_EUNAVAILABLE) return rc;
    if (!rc)
        return kl_fail(
            err, KL_EINVAL, 0,
            "anyone may read %s, so the job's secret cannot be kept there: name a file with one in "
            "KILTER_SECRET_FILE, or choose another --out",
            bucket->url.text);
    if (kl_secret_draw(text, err)) return err->code;
    text[sizeof text - 1] = '\n';
    rc = kl_storage_put(bucket, KL_SECRET_FILE, text, sizeof text, KL_PUT_IF_ABSENT, err);
    return rc == KL_ECONFLICT ? KL_OK : rc;
}

static kl_code read_from_bucket(const char *folder, bool make, kl_access *access, kl_error *err) {
    kl_storage bucket;
    kl_buf text = {0};
    if (kl_storage_open(&bucket, folder, err)) return err->code;
    bucket.is_impatient = !make; /* Those who only read it are polling. */
    kl_code rc = kl_storage_get(&bucket, KL_SECRET_FILE, MOST_SECRET_BYTES, &text, err);
    if (rc == KL_ENOTFOUND && make && !(rc = put_secret(&bucket, err)))
        rc = kl_storage_get(&bucket, KL_SECRET_FILE, MOST_SECRET_BYTES, &text, err);
    if (!rc) rc = kl_access_set_secret(access, kl_span_of(&text), err);
    kl_buf_free(&text);
    return rc;
}

kl_code kl_access_of_job(const char *folder, uint64_t job_id, bool make, kl_access *out, kl_error *err) {
    kl_code rc = kl_access_from_environment(out, err);
    out->job_id = job_id;
    if (rc || out->has_secret) return rc;
    kl_path path = kl_path_of("%s/" KL_SECRET_FILE, folder);
    if (kl_is_bucket_url(folder)) {
        rc = read_from_bucket(folder, make, out, err);
        if (!rc || make || rc == KL_EUNAVAILABLE) return rc;
    } else {
        if (make && kl_secret_make(path.text, err)) return err->code;
        if (!read_secret(path.text, out, err)) return KL_OK;
    }
    return kl_fail(
        err, KL_ECONFLICT, 0,
        "this process lacks the job's secret (%s): run it as the job's owner, or name a copy of the "
        "secret in KILTER_SECRET_FILE",
        err->text);
}

/* The folder's owner and mode are checked, since another user could have made it first, with a secret that
 * they know. */
static kl_code make_private_folder(const char *path, kl_error *err) {
    struct stat status;
    if ((mkdir(path, S_IRWXU) && errno != EEXIST) || lstat(path, &status))
        return kl_fail(err, KL_EIO, errno, "create folder %s", path);
    if (S_ISDIR(status.st_mode) && status.st_uid == geteuid() && !(status.st_mode & (S_IRWXG | S_IRWXO)))
        return KL_OK;
    return kl_fail(err, KL_EIO, 0, "%s is not a folder of this user's alone", path);
}

/* The place depends on no variable, so that a server and its clients agree however each was started. */
kl_code kl_access_of_user(kl_access *out, kl_error *err) {
    kl_code rc = kl_access_from_environment(out, err);
    if (rc || out->has_secret) return rc;
    kl_path folder = kl_path_of("/tmp/kilter-%u", (unsigned)geteuid()),
            path = kl_path_of("%s/secret", folder.text);
    if (make_private_folder(folder.text, err) || kl_secret_make(path.text, err) ||
        read_secret(path.text, out, err))
        return kl_fail(err, KL_EINVAL, 0,
                       "no secret can be kept for this user (%s): name one in KILTER_SECRET_FILE", err->text);
    return KL_OK;
}

bool kl_access_is_refusal(int cause, kl_error *err) {
    if (cause == EKEYREJECTED)
        kl_error_set(
            err, KL_ECONFLICT, 0,
            "it and this process do not have the same secret: give both the same KILTER_SECRET_FILE");
    else if (cause == EPROTONOSUPPORT)
        kl_error_set(err, KL_ECONFLICT, 0,
                     "one of it and this process has TLS on, and the other off: give both the same --tls or "
                     "KILTER_TLS");
    return cause == EKEYREJECTED || cause == EPROTONOSUPPORT;
}
