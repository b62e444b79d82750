#include "store/etcd_gateway.h"

#include <arpa/inet.h>
#include <ctype.h>
#include <inttypes.h>
#include <openssl/evp.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "base/argv.h"
#include "base/clock.h"
#include "base/util.h"
#include "store/etcd_credentials.h"

enum { MEMBER_TIMEOUT_MS = 2000, CALL_TIMEOUT_MS = 4000, DEFAULT_PORT = 2379, MAX_HOST_BYTES = 253 };
enum { GRPC_INVALID = 3, GRPC_NOT_FOUND = 5, GRPC_DENIED = 7, GRPC_UNAUTHENTICATED = 16 };

/* What etcd's last reply said about authentication. */
typedef enum { AUTH_FINE, AUTH_OFF, AUTH_TOKEN_EXPIRED, AUTH_REFUSED } auth_state;

struct kl_gateway {
    kl_strings members; /* Each is "HOST:PORT". */
    size_t current;
    auth_state auth;
    bool secure, logs_in, repeated;
    bool answered;        /* Some member has answered at least once. */
    bool logged_in;       /* The login succeeded, or etcd has said that it needs none. */
    kl_buf authorization; /* This is the header with the token, or empty if there is none. */
    kl_http *calls, *stream;
    json_t *stream_request; /* This is NULL while no stream is open. */
};

static bool is_host(const char *host) {
    size_t length = strlen(host);
    if (host[0] == '[') {
        char inner[INET6_ADDRSTRLEN + 1];
        snprintf(inner, sizeof inner, "%.*s", (int)strcspn(host + 1, "]"), host + 1);
        return strlen(inner) + 2 == length && inet_pton(AF_INET6, inner, &(struct in6_addr){0}) == 1;
    }
    for (const char *c = host; *c; c++)
        if (!isalnum((unsigned char)*c) && !strchr("-._", *c)) return false;
    return length <= MAX_HOST_BYTES;
}

/* Overwrites the colon before the port in `text`. */
static kl_code add_member(kl_gateway *gateway, char *text, kl_error *err) {
    char *colon = strrchr(text, ':'), *end;
    if (colon && strchr(colon, ']')) colon = NULL;
    if (colon && text[0] != '[' && colon != strchr(text, ':'))
        return kl_fail(err, KL_EINVAL, 0, "an IPv6 address goes in brackets, as in [::1]:2379");
    unsigned long port = DEFAULT_PORT;
    if (colon) {
        *colon = '\0';
        port = strtoul(colon + 1, &end, 10);
        if (!isdigit((unsigned char)colon[1]) || *end || !port || port > UINT16_MAX)
            return kl_fail(err, KL_EINVAL, 0, "'%s' is not a port from 1 to 65535", colon + 1);
    }
    if (!*text) return kl_fail(err, KL_EINVAL, 0, "a host is empty: write etcd://HOST:PORT");
    if (!is_host(text)) return kl_fail(err, KL_EINVAL, 0, "'%s' is not a host name or an address", text);
    return kl_argv_add(&gateway->members, "%s:%lu", text, port) ? KL_OK : kl_fail_memory(err);
}

static kl_code open_clients(kl_gateway *gateway, int cancel_fd, kl_error *err) {
    kl_http_tls tls;
    json_t *login;
    if (kl_etcd_read_tls(gateway->secure, &tls, err) || kl_etcd_read_login(&login, err)) return err->code;
    gateway->logs_in = login;
    json_decref(login);
    if (kl_http_open(cancel_fd, &gateway->calls, err) || kl_http_open(cancel_fd, &gateway->stream, err))
        return err->code;
    if (!gateway->secure) return KL_OK;
    return kl_http_set_tls(gateway->calls, &tls, err) ? err->code
                                                      : kl_http_set_tls(gateway->stream, &tls, err);
}

kl_code kl_gateway_open(const char *endpoints, size_t length, bool secure, int cancel_fd, kl_gateway **out,
                        kl_error *err) {
    *out = NULL;
    kl_gateway *gateway = calloc(1, sizeof *gateway);
    char *list = strndup(endpoints, length);
    kl_code rc = gateway && list ? KL_OK : kl_fail_memory(err);
    for (char *rest = list; !rc && rest;) rc = add_member(gateway, strsep(&rest, ","), err);
    if (!rc) gateway->secure = secure;
    if (!rc) rc = open_clients(gateway, cancel_fd, err);
    free(list);
    if (rc)
        kl_gateway_close(gateway);
    else
        *out = gateway;
    return rc;
}

void kl_gateway_close(kl_gateway *gateway) {
    if (!gateway) return;
    json_decref(gateway->stream_request);
    kl_http_close(gateway->stream);
    kl_http_close(gateway->calls);
    kl_strings_free(&gateway->members);
    kl_buf_free(&gateway->authorization);
    free(gateway);
}

static kl_code post(const kl_gateway *gateway, kl_http *http, const char *path, const json_t *request,
                    kl_error *err) {
    /* Without the Hasleader header, a member that has lost its quorum keeps calls waiting and streams
     * silent. */
    const char *const headers[] = {"Content-Type: application/json", "Grpc-Metadata-Hasleader: true",
                                   (char *)gateway->authorization.data, NULL};
    char url[MAX_HOST_BYTES + 64];
    snprintf(url, sizeof url, "%s://%s/v3/%s", gateway->secure ? "https" : "http",
             gateway->members.at[gateway->current], path);
    char *body = json_dumps(request, JSON_COMPACT);
    kl_code rc = body ? kl_http_begin(http, "POST", url, headers, body, err) : kl_fail_memory(err);
    free(body);
    return rc;
}

/* etcd gives these errors no codes of their own. Its messages are fixed, and its own client matches them too.
 */
static auth_state classify(const char *message) {
    static const struct {
        const char *words;
        auth_state state;
    } known[] = {{"authentication is not enabled", AUTH_OFF},
                 {"auth token", AUTH_TOKEN_EXPIRED},
                 {"revision of auth store", AUTH_TOKEN_EXPIRED},
                 {"revision in header", AUTH_TOKEN_EXPIRED},
                 {"auth:", AUTH_REFUSED}};
    for (size_t i = 0; i < KL_COUNT(known); i++)
        if (strstr(message, known[i].words)) return known[i].state;
    return AUTH_FINE;
}

/* An error is the whole reply or, in a stream, lies under "error". The field with its code has had two
 * names. */
static kl_code explain(kl_gateway *gateway, const json_t *json, int http_status, kl_error *err) {
    if (json_is_object(json_object_get(json, "error"))) json = json_object_get(json, "error");
    const char *message = json_string_value(json_object_get(json, "message"));
    if (!message)
        return kl_fail(err, KL_EUNAVAILABLE, 0, "the answer (HTTP %d) is not that of etcd 3.4 or later",
                       http_status);
    gateway->auth = classify(message);
    const json_t *code = json_object_get(json, "grpc_code");
    switch (json_integer_value(code ? code : json_object_get(json, "code"))) {
    case GRPC_NOT_FOUND: return kl_fail(err, KL_ENOTFOUND, 0, "%s", message);
    case GRPC_INVALID:
        if (!strstr(message, "user")) return kl_fail(err, KL_EINVAL, 0, "%s", message);
        /* fall through */
    case GRPC_DENIED:
    case GRPC_UNAUTHENTICATED:
        return kl_fail(err, KL_EINVAL, 0,
                       "%s: check KILTER_ETCD_USER, its role, and KILTER_ETCD_PASSWORD_FILE", message);
    default: return kl_fail(err, KL_EUNAVAILABLE, 0, "%s", message);
    }
}

/* A good reply has a "header". It is the whole body or, in a stream, lies under "result". */
static kl_code decode(kl_gateway *gateway, kl_reader text, int http_status, json_t **reply, kl_error *err) {
    json_t *json = json_loadb((const char *)text.at, text.left, JSON_DISABLE_EOF_CHECK, NULL);
    json_t *result = json_object_get(json, "result");
    if (!result) result = json;
    kl_code rc = KL_OK;
    if (http_status == 200 && json_object_get(result, "header"))
        *reply = json_incref(result);
    else if (!json && text.left && memmem(text.at, text.left, "CommonName", strlen("CommonName")))
        rc = kl_fail(err, KL_EINVAL, 0,
                     "with passwords on, its gateway wants a KILTER_ETCD_CERT with no Common Name");
    else
        rc = explain(gateway, json, http_status, err);
    json_decref(json);
    return rc;
}

static kl_code exchange(kl_gateway *gateway, const char *path, const json_t *request, json_t **reply,
                        kl_error *err) {
    kl_reader body;
    gateway->auth = AUTH_FINE;
    kl_code rc = post(gateway, gateway->calls, path, request, err);
    /* A renewal gets half the time, so that one that is lost leaves time for another before the lease
     * ends. */
    unsigned timeout_ms = strcmp(path, "lease/keepalive") != 0 ? MEMBER_TIMEOUT_MS : MEMBER_TIMEOUT_MS / 2;
    if (!rc) rc = kl_http_read_all(gateway->calls, kl_now_ms() + timeout_ms, &body, err);
    if (!rc) rc = decode(gateway, body, kl_http_status(gateway->calls), reply, err);
    if (rc == KL_EAGAIN) rc = kl_fail(err, KL_EUNAVAILABLE, 0, "no answer in %u s", timeout_ms / 1000);
    if (rc == KL_EUNAVAILABLE && kl_etcd_blame_certificates(gateway->calls, err)) rc = KL_EINVAL;
    kl_http_abandon(gateway->calls);
    return rc;
}

static kl_code log_in(kl_gateway *gateway, kl_error *err) {
    json_t *request, *reply = NULL;
    kl_buf_free(&gateway->authorization);
    kl_code rc = kl_etcd_read_login(&request, err);
    if (!rc && request) rc = exchange(gateway, "auth/authenticate", request, &reply, err);
    if (rc && gateway->auth == AUTH_OFF) rc = KL_OK;
    const char *token = json_string_value(json_object_get(reply, "token"));
    if (token)
        kl_buf_printf(&gateway->authorization, "Authorization: %.*s", (int)strcspn(token, "\r\n"), token);
    json_decref(request);
    json_decref(reply);
    if (gateway->authorization.failed) rc = kl_fail_memory(err);
    gateway->logged_in = !rc;
    return rc;
}

/* A token expires with time, with a restart, and with any change of users or roles. etcd has then not carried
 * out the call, so it is safe to log in and repeat it. */
static kl_code call_member(kl_gateway *gateway, const char *path, const json_t *request, json_t **reply,
                           kl_error *err) {
    bool must_log_in = gateway->logs_in && !gateway->logged_in;
    kl_code rc = must_log_in ? KL_OK : exchange(gateway, path, request, reply, err);
    if (gateway->logs_in && (must_log_in || rc == KL_EINVAL || gateway->auth >= AUTH_TOKEN_EXPIRED)) {
        rc = log_in(gateway, err);
        if (!rc) rc = exchange(gateway, path, request, reply, err);
        if (rc == KL_EINVAL && gateway->auth == AUTH_TOKEN_EXPIRED)
            rc = err->code = KL_EUNAVAILABLE; /* Even the new token has expired: try again later. */
    }
    return rc ? kl_wrap(err, "etcd at %s", gateway->members.at[gateway->current]) : KL_OK;
}

kl_code kl_gateway_call(kl_gateway *gateway, const char *path, json_t *request, json_t **reply,
                        kl_error *err) {
    uint64_t deadline_ms = kl_now_ms() + CALL_TIMEOUT_MS;
    kl_error earlier = {0};
    bool hung_up = false;
    /* `refused` means that some member rejected our certificate, and `all_distrusted` that we rejected the
     * certificate of every member. Either is a mistake in the setup, which no retry will cure. */
    bool refused = false, all_distrusted = true;
    kl_code rc;
    *reply = NULL;
    gateway->repeated = false;
    for (size_t tried = 1; (rc = call_member(gateway, path, request, reply, err)); tried++) {
        /* A certificate error may concern one member alone, so the others are tried too. */
        if (rc != KL_EUNAVAILABLE && (rc != KL_EINVAL || kl_http_status(gateway->calls))) break;
        bool distrusted = rc == KL_EINVAL && kl_http_is_misconfigured(gateway->calls);
        refused |= rc == KL_EINVAL && !distrusted;
        all_distrusted &= distrusted;
        hung_up |= kl_http_peer_hung_up(gateway->calls);
        rc = refused || all_distrusted ? KL_EINVAL : KL_EUNAVAILABLE;
        if (earlier.code) kl_error_set(err, rc, 0, "%s; %s", earlier.text, err->text);
        earlier = *err;
        gateway->repeated |= kl_http_was_sent(gateway->calls);
        kl_gateway_hang_up(gateway);
        gateway->current = (gateway->current + 1) % gateway->members.count;
        if (tried == gateway->members.count || kl_now_ms() >= deadline_ms) break;
    }
    json_decref(request);
    gateway->answered |= kl_http_status(gateway->calls) != 0;
    if (rc == KL_EUNAVAILABLE && !gateway->answered && hung_up)
        kl_error_set(err, rc, 0, "%s (etcd hangs up %s)", err->text,
                     gateway->secure ? "on a certificate that it does not trust: check KILTER_ETCD_CERT"
                                     : "if it wants TLS: then write etcds:// or https://");
    return rc;
}

kl_code kl_gateway_send(kl_gateway *gateway, const char *path, json_t *request, kl_error *err) {
    json_t *reply;
    kl_code rc = kl_gateway_call(gateway, path, request, &reply, err);
    json_decref(reply);
    return rc;
}

bool kl_gateway_repeated(const kl_gateway *gateway) { return gateway->repeated; }
bool kl_gateway_has_token(const kl_gateway *gateway) { return gateway->authorization.size; }

kl_code kl_gateway_listen(kl_gateway *gateway, const char *path, json_t *request, uint64_t deadline_ms,
                          json_t **message, kl_error *err) {
    kl_reader line;
    kl_code rc = KL_OK;
    *message = NULL;
    if (!json_equal(request, gateway->stream_request))
        rc = post(gateway, gateway->stream, path, request, err);
    json_decref(gateway->stream_request);
    gateway->stream_request = request;
    if (!rc) rc = kl_http_read_line(gateway->stream, deadline_ms, &line, err);
    if (!rc) rc = decode(gateway, line, kl_http_status(gateway->stream), message, err);
    if (!rc || rc == KL_EAGAIN) return rc;
    kl_gateway_hang_up(gateway);
    return kl_wrap(err, "etcd at %s", gateway->members.at[gateway->current]);
}

void kl_gateway_hang_up(kl_gateway *gateway) {
    kl_http_abandon(gateway->stream);
    json_decref(gateway->stream_request);
    gateway->stream_request = NULL;
}

json_t *kl_gateway_bytes(const void *bytes, size_t n) {
    unsigned char *text = malloc((n + 2) / 3 * 4 + 1);
    if (!text) return NULL;
    json_t *json = json_stringn((const char *)text, (size_t)EVP_EncodeBlock(text, bytes, (int)n));
    free(text);
    return json;
}

json_t *kl_gateway_number(uint64_t number) { return json_sprintf("%" PRId64, (int64_t)number); }

bool kl_gateway_read_bytes(const json_t *object, const char *field, kl_buf *out) {
    const char *text = json_string_value(json_object_get(object, field));
    size_t length = text ? strlen(text) : 0;
    if (!length) return true;
    uint8_t *bytes = length % 4 ? NULL : kl_buf_extend(out, length / 4 * 3);
    if (!bytes || EVP_DecodeBlock(bytes, (const unsigned char *)text, (int)length) < 0) return false;
    out->size -= (size_t)(text[length - 1] == '=') + (text[length - 2] == '=');
    return true;
}

uint64_t kl_gateway_read_number(const json_t *object, const char *field) {
    const char *text = json_string_value(json_object_get(object, field));
    return text ? strtoull(text, NULL, 10) : 0;
}
