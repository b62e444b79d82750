#include "monitor/routes.h"

#include <pthread.h>
#include <stdlib.h>
#include <string.h>
#include <sys/stat.h>

#include "base/clock.h"
#include "base/json.h"
#include "base/printable.h"
#include "job/job_dir.h"
#include "job/local_folder.h"
#include "monitor/folder_permissions.h"
#include "monitor/history.h"
#include "monitor/page.h"
#include "monitor/prometheus.h"
#include "net/http_server.h"
#include "net/job_secret.h"

enum { FRESH_MS = 200, LINGER_MS = 3000, REPLY_MS = 100 };
enum { BUCKET_FRESH_MS = 3000 };
enum { OK = 200, UNAUTHORIZED = 401, FORBIDDEN = 403, UNAVAILABLE = 503 };

struct kl_routes {
    kl_routes_config config;
    kl_http_server *server;
    char url[320];

    /* The mutex guards the fields below. However many readers there are, the master is asked at most once in
     * FRESH_MS. */
    pthread_mutex_t mutex;
    bool guarded; /* A token is needed. While ours is still empty, none is accepted. */
    kl_buf token;
    json_t *job, *status, *history;
    uint64_t asked_ms;
    _Atomic uint64_t polled_ms;
    char version[64]; /* It identifies the present content of the history's file. */
    kl_error history_err;
};

static void refresh_history(kl_routes *routes) {
    struct stat info = {0};
    char version[sizeof routes->version];
    kl_storage storage = kl_storage_impatient(routes->config.storage, NULL);
    uint64_t tag = 0;
    if (!kl_storage_is_remote(&storage))
        stat(kl_storage_name(&storage, KL_HISTORY_FILE).text, &info);
    else if (kl_storage_get_versioned(&storage, KL_HISTORY_FILE, 0, 0, &(kl_buf){0}, &(uint64_t){0}, &tag,
                                      &routes->history_err) == KL_EUNAVAILABLE)
        return;
    snprintf(version, sizeof version, "%llx-%llx-%lx", (long long)info.st_size,
             (long long)(tag ^ (uint64_t)info.st_mtim.tv_sec), info.st_mtim.tv_nsec);
    if (!strcmp(version, routes->version)) return;
    memcpy(routes->version, version, sizeof version);
    json_decref(routes->history);
    kl_history_read(routes->config.storage->url.text, &routes->history, &routes->history_err);
}

static kl_code refresh(kl_routes *routes, kl_error *err) {
    uint64_t fresh_ms = kl_storage_is_remote(routes->config.storage) ? BUCKET_FRESH_MS : FRESH_MS;
    if (routes->status && kl_now_ms() - routes->asked_ms < fresh_ms) return KL_OK;
    json_decref(routes->status);
    if (routes->config.status(routes->config.storage, &routes->status, err)) return err->code;
    routes->asked_ms = kl_now_ms();
    if (!json_object_get(routes->job, "settings")) {
        json_decref(routes->job);
        routes->job = kl_page_describe_job(routes->config.storage);
    }
    refresh_history(routes);
    return KL_OK;
}

static void serve_data(kl_routes *routes, const kl_http_request *request, kl_http_reply *reply) {
    routes->polled_ms = kl_now_ms();
    bool known = !strcmp(kl_http_request_parameter(request, "have"), routes->version);
    json_t *data = kl_page_data(routes->job, routes->status, known ? NULL : routes->history);
    json_object_set_new(data, "version", json_string(routes->version));
    if (!routes->history) json_object_set_new(data, "history_error", kl_json_text(routes->history_err.text));
    reply->type = "application/json";
    kl_write_printable_json(&reply->body, data, JSON_COMPACT | JSON_REAL_PRECISION(13));
    kl_write_u8(&reply->body, '\n');
    json_decref(data);
}

/* Prometheus runs as a user of its own, and needs no token for metrics that it could read from the folder. */
static bool is_from_allowed_user(const kl_routes *routes, const kl_http_request *request, bool for_metrics) {
    return kl_http_request_is_from_owner(request) ||
           (for_metrics && kl_everyone_may_read_job(routes->config.storage->url.text));
}

/* The page itself holds nothing of the job, and asks for the token, so it is the body of a refusal too. */
static void answer(kl_routes *routes, const kl_http_request *request, kl_http_reply *reply) {
    bool page = !strcmp(request->path, "/"), metrics = !strcmp(request->path, "/metrics");
    kl_error err;
    if (!page && !metrics && strcmp(request->path, "/page.json") != 0) return;
    reply->status = OK;
    if (routes->guarded && !kl_http_request_has_token(request, kl_span_of(&routes->token))) {
        reply->status = UNAUTHORIZED;
        reply->header = KL_ASK_FOR_TOKEN;
        if (!page) return;
    } else if (!routes->guarded && !kl_http_request_names_server(request)) {
        reply->status = FORBIDDEN;
        kl_buf_printf(&reply->body, "Open this page at %s, or set KILTER_TOKEN to serve it by other names\n",
                      routes->url);
        return;
    } else if (!routes->guarded && !is_from_allowed_user(routes, request, metrics)) {
        reply->status = FORBIDDEN;
        kl_buf_printf(&reply->body, "This job is shown only to the user who runs it. To let others in, or if "
                                    "you are that user and still see this, start it with KILTER_TOKEN set\n");
        return;
    }
    if (page) {
        reply->type = "text/html; charset=utf-8";
        kl_page_write(NULL, &reply->body);
    } else if (refresh(routes, &err)) {
        reply->status = UNAVAILABLE;
        kl_make_printable(err.text);
        kl_buf_printf(&reply->body, "%s\n", err.text);
    } else if (metrics) {
        reply->type = KL_METRICS_TYPE;
        kl_metrics_write(kl_json_get_text(routes->job, "name"), routes->status, routes->history,
                         &reply->body);
    } else {
        serve_data(routes, request, reply);
    }
}

static void handle(void *context, const kl_http_request *request, kl_http_reply *reply) {
    kl_routes *routes = context;
    pthread_mutex_lock(&routes->mutex);
    answer(routes, request, reply);
    pthread_mutex_unlock(&routes->mutex);
}

static kl_code find_token(kl_routes *routes, kl_error *err) {
    const char *folder = routes->config.storage->url.text;
    kl_path path = kl_path_of("%s/" KL_TOKEN_FILE, kl_job_local_folder(folder).text);
    kl_buf *token = &routes->token;
    if (routes->config.token)
        kl_write_bytes(token, routes->config.token, strlen(routes->config.token));
    else if (kl_job_local_folder_make(folder, err) || kl_secret_make(path.text, err) ||
             kl_fs_read(path.text, KL_LONGEST_TOKEN, token, err))
        return err->code;
    if (token->failed) return kl_fail_memory(err);
    kl_span checked = kl_span_of(token);
    kl_code rc = kl_http_token_check(&checked, routes->config.token ? "KILTER_TOKEN" : path.text, err);
    token->size = checked.size;
    return rc;
}

static kl_code start(kl_routes *routes, kl_error *err) {
    kl_http_server_config http = {
        .listen = routes->config.listen, .ready = routes->config.ready, .handle = handle, .context = routes};
    if (kl_http_server_open(&http, &routes->server, err)) return kl_wrap(err, "--http");
    snprintf(routes->url, sizeof routes->url, "http://%s/",
             kl_address_format(kl_http_server_address(routes->server)).text);
    routes->guarded = routes->config.token || !kl_http_server_is_on_loopback(routes->server);
    return routes->guarded ? find_token(routes, err) : KL_OK;
}

kl_code kl_routes_open(const kl_routes_config *config, kl_routes **out, kl_error *err) {
    *out = NULL;
    kl_routes *routes = calloc(1, sizeof *routes);
    if (!routes) return kl_fail_memory(err);
    routes->config = *config;
    pthread_mutex_init(&routes->mutex, NULL);
    /* The lock keeps any request from being answered before the token is known. */
    pthread_mutex_lock(&routes->mutex);
    kl_code rc = start(routes, err);
    if (rc) routes->token.size = 0;
    pthread_mutex_unlock(&routes->mutex);
    if (rc)
        kl_routes_close(routes);
    else
        *out = routes;
    return rc;
}

/* An open page asks every second, so the server stays up long enough for it to learn how the job ended. */
static void linger(kl_routes *routes) {
    pthread_mutex_lock(&routes->mutex);
    uint64_t polled_ms = routes->polled_ms;
    routes->asked_ms = 0;
    pthread_mutex_unlock(&routes->mutex);
    for (bool told = !polled_ms; !told && kl_now_ms() - polled_ms < LINGER_MS; kl_sleep_ms(REPLY_MS))
        told = routes->polled_ms != polled_ms;
}

void kl_routes_close(kl_routes *routes) {
    if (!routes) return;
    linger(routes);
    kl_http_server_close(routes->server);
    pthread_mutex_destroy(&routes->mutex);
    kl_buf_free(&routes->token);
    json_decref(routes->job);
    json_decref(routes->status);
    json_decref(routes->history);
    free(routes);
}

const char *kl_routes_url(const kl_routes *routes) { return routes->url; }
bool kl_routes_asks_for_token(const kl_routes *routes) { return routes->guarded; }
