#include "kube/credentials.h"

#include <ctype.h>
#include <errno.h>
#include <openssl/evp.h>
#include <poll.h>
#include <pthread.h>
#include <stdatomic.h>
#include <stdlib.h>
#include <string.h>
#include <time.h>

#include "base/argv.h"
#include "base/clock.h"
#include "base/fs.h"
#include "base/json.h"
#include "kube/exec_plugin.h"

enum { MAX_TOKEN_BYTES = 1 << 16 };

struct kl_kube_credentials {
    atomic_uint owners;
    json_t *config;
    const json_t *cluster, *user;
    kl_path server;
    kl_buf authority, certificate, key;
    atomic_uint_fast64_t refused_generation;

    pthread_mutex_t lock; /* This guards the fields below, and is held while the exec plugin runs. */
    json_t *issued;       /* This is the credential that the plugin last returned. */
    uint64_t generation;  /* This starts at 1, and grows whenever the plugin runs. */
};

static kl_code decode_pem(const json_t *entry, const char *field, kl_buf *out, kl_error *err) {
    const char *text = kl_json_get_text(entry, field);
    int length = (int)strlen(text), size = 0, rest = 0;
    if (!length) return KL_OK;
    EVP_ENCODE_CTX *decoder = EVP_ENCODE_CTX_new();
    uint8_t *bytes = kl_buf_extend(out, (size_t)length + 3);
    kl_code rc = decoder && bytes ? KL_OK : kl_fail_memory(err);
    if (!rc) EVP_DecodeInit(decoder);
    /* OpenSSL takes a '-' for the end of the data, and reports no error. */
    if (!rc && (EVP_DecodeUpdate(decoder, bytes, &size, (const uint8_t *)text, length) < 0 ||
                EVP_DecodeFinal(decoder, bytes + size, &rest) < 0 || !(size + rest) || strchr(text, '-')))
        rc = kl_fail(err, KL_EINVAL, 0, "the kubeconfig's '%s' is not base64", field);
    out->size = (size_t)size + (size_t)rest;
    EVP_ENCODE_CTX_free(decoder);
    return rc;
}

static kl_code unpack(kl_kube_credentials *self, kl_error *err) {
    self->cluster = json_object_get(self->config, "cluster");
    self->user = json_object_get(self->config, "user");
    const char *server = kl_json_get_text(self->cluster, "server");
    size_t length = strlen(server);
    while (length && server[length - 1] == '/') length--;
    self->server = kl_path_of("%s%.*s", strstr(server, "://") ? "" : "https://", (int)length, server);
    server = self->server.text;
    if (strncmp(server, "https://", 8) != 0 && strncmp(server, "http://", 7) != 0)
        return kl_fail(err, KL_EINVAL, 0, "the kubeconfig's server is '%s': write https://HOST:PORT", server);
    if (decode_pem(self->cluster, "certificate-authority-data", &self->authority, err) ||
        decode_pem(self->user, "client-certificate-data", &self->certificate, err))
        return err->code;
    return decode_pem(self->user, "client-key-data", &self->key, err);
}

kl_code kl_kube_credentials_open(const kl_kube_options *options, kl_kube_credentials **out, kl_error *err) {
    *out = NULL;
    kl_kube_credentials *self = calloc(1, sizeof *self);
    if (!self) return kl_fail_memory(err);
    self->owners = 1;
    self->generation = 1;
    pthread_mutex_init(&self->lock, NULL);
    if (kl_kube_config_load(options, &self->config, err) || unpack(self, err)) {
        kl_kube_credentials_close(self);
        return kl_error_code(err);
    }
    *out = self;
    return KL_OK;
}

kl_kube_credentials *kl_kube_credentials_share(kl_kube_credentials *self) {
    self->owners++;
    return self;
}

void kl_kube_credentials_close(kl_kube_credentials *self) {
    if (!self || --self->owners) return;
    pthread_mutex_destroy(&self->lock);
    json_decref(self->issued);
    json_decref(self->config);
    kl_buf_free(&self->authority);
    kl_buf_free(&self->certificate);
    kl_buf_free(&self->key);
    free(self);
}

const char *kl_kube_credentials_server(const kl_kube_credentials *self) { return self->server.text; }

const char *kl_kube_credentials_namespace(const kl_kube_credentials *self) {
    return kl_json_get_text(self->config, "namespace");
}

/* A time that cannot be parsed counts as in the future. The credential is then refreshed when the server
 * refuses it. */
static bool has_passed(const char *rfc3339) {
    uint64_t wall_us;
    return kl_wall_us_parse(rfc3339, &wall_us) && wall_us <= kl_wall_us();
}

static kl_code refresh(kl_kube_credentials *self, int cancel_fd, kl_error *err) {
    if (!json_object_get(self->user, "exec")) return KL_OK;
    if (self->issued && self->refused_generation != self->generation &&
        !has_passed(kl_json_get_text(self->issued, "expirationTimestamp")))
        return KL_OK;
    json_decref(self->issued);
    self->generation++;
    return kl_kube_plugin_run(self->config, cancel_fd, &self->issued, err);
}

static const char *optional(const json_t *entry, const char *field) {
    return json_string_value(json_object_get(entry, field));
}

static void close_link(kl_kube_link *link) {
    kl_http_close(link->http);
    *link = (kl_kube_link){0};
}

static kl_code make_link(const kl_kube_credentials *self, int cancel_fd, kl_kube_link *link, kl_error *err) {
    close_link(link);
    kl_http_tls tls = {
        .authority = {kl_span_of(&self->authority), optional(self->cluster, "certificate-authority")},
        .certificate = {kl_span_of(&self->certificate), optional(self->user, "client-certificate")},
        .key = {kl_span_of(&self->key), optional(self->user, "client-key")},
        .server_name = optional(self->cluster, "tls-server-name"),
        .insecure = json_is_true(json_object_get(self->cluster, "insecure-skip-tls-verify")),
    };
    if (*kl_json_get_text(self->issued, "clientCertificateData")) {
        tls.certificate.bytes = kl_span_of_text(kl_json_get_text(self->issued, "clientCertificateData"));
        tls.key.bytes = kl_span_of_text(kl_json_get_text(self->issued, "clientKeyData"));
    }
    if (kl_http_open(cancel_fd, &link->http, err) || kl_http_set_tls(link->http, &tls, err) ||
        kl_http_set_proxy(link->http, kl_json_get_text(self->cluster, "proxy-url"), err))
        return err->code;
    kl_http_never_resend(link->http);
    link->generation = self->generation;
    return KL_OK;
}

static kl_code add_header(kl_strings *headers, const char *start, const char *value, kl_error *err) {
    size_t length = strlen(value);
    while (length && isspace((unsigned char)value[length - 1])) length--;
    if (!length) return KL_OK;
    for (size_t i = 0; i < length; i++)
        if (iscntrl((unsigned char)value[i]))
            return kl_fail(err, KL_EINVAL, 0, "the credential for '%s...' holds a control character", start);
    return kl_argv_add(headers, "%s%.*s", start, (int)length, value) ? KL_OK : kl_fail_memory(err);
}

/* A token file is read for every request, which is simpler than noticing when the kubelet replaces it. */
static kl_code add_token(const kl_kube_credentials *self, kl_strings *headers, kl_error *err) {
    static const char start[] = "Authorization: Bearer ";
    const char *path = optional(self->user, "tokenFile");
    if (!path) {
        const json_t *source = optional(self->user, "token") ? self->user : self->issued;
        return add_header(headers, start, kl_json_get_text(source, "token"), err);
    }
    char token[MAX_TOKEN_BYTES + 1];
    FILE *file = fopen(path, "re");
    size_t length = file ? fread(token, 1, MAX_TOKEN_BYTES, file) : 0;
    token[length] = '\0';
    kl_code rc = !file || ferror(file) ? kl_fail(err, KL_EINVAL, errno, "read the token in %s", path) : KL_OK;
    if (file) fclose(file);
    if (!rc && (!length || length == MAX_TOKEN_BYTES))
        return kl_fail(err, KL_EINVAL, 0, "%s is %s for a token", path, length ? "too long" : "too short");
    return rc ? rc : add_header(headers, start, token, err);
}

static kl_code add_impersonation(const json_t *user, kl_strings *headers, kl_error *err) {
    const json_t *groups = json_object_get(user, "as-groups");
    for (size_t i = 0; i < json_array_size(groups); i++) {
        const char *group = json_string_value(json_array_get(groups, i));
        if (!group) return kl_fail(err, KL_EINVAL, 0, "each of the kubeconfig's 'as-groups' must be text");
        if (add_header(headers, "Impersonate-Group: ", group, err)) return err->code;
    }
    if (add_header(headers, "Impersonate-User: ", kl_json_get_text(user, "as"), err)) return err->code;
    return add_header(headers, "Impersonate-Uid: ", kl_json_get_text(user, "as-uid"), err);
}

kl_code kl_kube_credentials_present(kl_kube_credentials *self, int cancel_fd, kl_kube_link *link,
                                    kl_strings *headers, kl_error *err) {
    while (pthread_mutex_trylock(&self->lock))
        if (poll(&(struct pollfd){cancel_fd, POLLIN, 0}, 1, 2) > 0)
            return kl_fail(err, KL_EUNAVAILABLE, 0, "interrupted");
    /* Like kubectl, it sends no credential in the clear. */
    bool secure = !strncmp(kl_kube_credentials_server(self), "https:", 6);
    kl_code rc = secure ? refresh(self, cancel_fd, err) : KL_OK;
    if (!rc && link->generation != self->generation) rc = make_link(self, cancel_fd, link, err);
    if (!rc && secure) rc = add_token(self, headers, err);
    pthread_mutex_unlock(&self->lock);
    return rc ? rc : add_impersonation(self->user, headers, err);
}

void kl_kube_credentials_refused(kl_kube_credentials *self, kl_kube_link *link) {
    self->refused_generation = link->generation;
    close_link(link); /* A new connection reads the certificate's files again. */
}
