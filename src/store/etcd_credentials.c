#include "store/etcd_credentials.h"

#include <errno.h>
#include <string.h>
#include <unistd.h>

#include "base/fs.h"
#include "base/system_info.h"

enum { MOST_PASSWORD_BYTES = 4096 };

static kl_code name_file(const char *variable, bool secure, kl_http_pem *pem, kl_error *err) {
    pem->file = kl_environment(variable);
    if (!pem->file) return KL_OK;
    if (!secure)
        return kl_fail(err, KL_EINVAL, 0,
                       "%s is set, but the URL has no TLS: write etcds:// (https:// in Paddle's mode)",
                       variable);
    return access(pem->file, R_OK) ? kl_fail(err, KL_EINVAL, errno, "%s: read %s", variable, pem->file)
                                   : KL_OK;
}

kl_code kl_etcd_read_tls(bool secure, kl_http_tls *out, kl_error *err) {
    *out = (kl_http_tls){0};
    if (name_file("KILTER_ETCD_CACERT", secure, &out->authority, err) ||
        name_file("KILTER_ETCD_CERT", secure, &out->certificate, err) ||
        name_file("KILTER_ETCD_KEY", secure, &out->key, err))
        return err->code;
    if (!out->certificate.file == !out->key.file) return KL_OK;
    return kl_fail(err, KL_EINVAL, 0, "set both KILTER_ETCD_CERT and KILTER_ETCD_KEY, or neither");
}

kl_code kl_etcd_read_login(json_t **out, kl_error *err) {
    const char *user = kl_environment("KILTER_ETCD_USER"),
               *path = kl_environment("KILTER_ETCD_PASSWORD_FILE");
    *out = NULL;
    if (!user && !path) return KL_OK;
    if (!user || !path)
        return kl_fail(err, KL_EINVAL, 0,
                       "set both KILTER_ETCD_USER and KILTER_ETCD_PASSWORD_FILE, or neither");
    kl_buf text = {0};
    kl_code rc = kl_fs_read(path, MOST_PASSWORD_BYTES, &text, err);
    while (text.size && strchr("\r\n", text.data[text.size - 1])) text.size--;
    if (rc)
        rc = kl_fail(err, KL_EINVAL, 0, "KILTER_ETCD_PASSWORD_FILE: %s", err->text);
    else if (!text.size || !(*out = json_pack("{ss ss%}", "name", user, "password", text.data, text.size)))
        rc = kl_fail(err, KL_EINVAL, 0, "KILTER_ETCD_USER and the password in %s must be UTF-8 text", path);
    kl_buf_free(&text);
    return rc;
}

bool kl_etcd_blame_certificates(const kl_http *http, kl_error *err) {
    bool refused = kl_http_certificate_was_refused(http);
    if (!refused && !kl_http_is_misconfigured(http)) return false;
    kl_error_set(err, KL_EINVAL, 0, "%s: check %sKILTER_ETCD_CERT and KILTER_ETCD_KEY", err->text,
                 refused ? "" : "KILTER_ETCD_CACERT, ");
    return true;
}
