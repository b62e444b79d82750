#include "serve/server.h"

#include <microhttpd.h>
#include <stdio.h>
#include <stdlib.h>

#include "base/clock.h"
#include "base/json.h"
#include "base/printable.h"
#include "monitor/prometheus.h"
#include "net/http_server.h"
#include "serve/inference.h"
#include "serve/request_metrics.h"

#define JSON_LENGTH_HEADER "Inference-Header-Content-Length"
#define MODELS_PATH "/v2/models/"

enum { REFRESH_MS = 20, LONGEST_NAME = 128 };

struct kl_model_server {
    kl_model_server_config config;
    kl_span token;
    kl_path url;
    kl_served_model model;
    kl_request_metrics metrics;
    atomic_bool ready;
    kl_http_server *http;
};

/* Anyone may use the routes up to MODEL_READY. */
typedef enum { LIVE, READY, MODEL_READY, SERVER_METADATA, MODEL_METADATA, INFER, METRICS, UNKNOWN } route;

static route find_route(const kl_model_server *server, const char *path) {
    size_t prefix = strlen(MODELS_PATH), name = strlen(server->config.name);
    if (!strncmp(path, MODELS_PATH, prefix) && !strncmp(path + prefix, server->config.name, name)) {
        path += prefix + name;
        return !strcmp(path, "/infer")   ? INFER
               : !strcmp(path, "/ready") ? MODEL_READY
               : *path                   ? UNKNOWN
                                         : MODEL_METADATA;
    }
    if (!strcmp(path, "/v2/health/live") || !strcmp(path, "/healthz")) return LIVE;
    if (!strcmp(path, "/v2/health/ready") || !strcmp(path, "/readyz")) return READY;
    return !strcmp(path, "/v2") ? SERVER_METADATA : !strcmp(path, "/metrics") ? METRICS : UNKNOWN;
}

/* Takes `json`. */
static void answer(kl_http_reply *reply, unsigned status, json_t *json) {
    reply->status = status;
    reply->type = "application/json";
    kl_buf_free(&reply->body);
    kl_write_printable_json(&reply->body, json, JSON_COMPACT);
    json_decref(json);
}

static void refuse(kl_http_reply *reply, unsigned status, const char *why) {
    answer(reply, status, json_pack("{so}", "error", kl_json_text(why)));
}

static bool admit(void *context, const kl_http_request *request, kl_http_reply *reply) {
    kl_model_server *server = context;
    route to = find_route(server, request->path);
    const char *encoding = kl_http_request_header(request, "Content-Encoding");
    /* A body takes memory that all requests share, so the open routes are open only without one. */
    bool has_body = *kl_http_request_header(request, "Transfer-Encoding") ||
                    strtoull(kl_http_request_header(request, "Content-Length"), NULL, 10);
    bool guarded = to > MODEL_READY || request->is_post || has_body;
    if (guarded && server->token.size && !kl_http_request_has_token(request, server->token)) {
        reply->header = KL_ASK_FOR_TOKEN;
        refuse(reply, MHD_HTTP_UNAUTHORIZED,
               "send the server's KILTER_TOKEN in the header Authorization: Bearer TOKEN");
    } else if (guarded && !server->token.size && !server->config.no_token &&
               !kl_http_request_names_server(request)) {
        refuse(reply, MHD_HTTP_FORBIDDEN,
               "call this server by its address, or start it with KILTER_TOKEN or --no-token");
    } else if (reply->status == MHD_HTTP_CONTENT_TOO_LARGE) {
        refuse(reply, reply->status,
               kl_path_of("the body is over the limit of %d MiB; send fewer rows", KL_MAX_REQUEST_BYTES >> 20)
                   .text);
    } else if (reply->status) {
        refuse(reply, reply->status, "too many large requests are under way; try again");
    } else if (*encoding && strcasecmp(encoding, "identity") != 0) {
        refuse(reply, MHD_HTTP_UNSUPPORTED_MEDIA_TYPE, "a compressed body is not supported");
    } else {
        return true;
    }
    if (to == INFER) kl_request_metrics_count(&server->metrics, reply->status);
    return false;
}

static kl_code infer(kl_model_server *server, const kl_http_request *http, kl_http_reply *reply,
                     kl_error *err) {
    uint64_t start_us = kl_now_us(), json_bytes = http->body.size;
    const char *length = kl_http_request_header(http, JSON_LENGTH_HEADER);
    if (*length && !kl_number_read_u64(kl_text_of(length), &json_bytes)) json_bytes = UINT64_MAX;
    kl_inference_request request;
    size_t reply_json_bytes = 0;
    kl_code rc = kl_inference_request_parse((kl_text){(const char *)http->body.data, http->body.size},
                                            json_bytes, &request, err);
    if (!rc) {
        kl_model_version *version = kl_served_model_acquire(&server->model);
        rc = kl_inference_respond(version->predictor, server->config.name, &request, &reply->body,
                                  &reply_json_bytes, err);
        kl_served_model_release(version);
    }
    if (!rc) kl_request_metrics_time(&server->metrics, request.rows, kl_now_us() - start_us);
    kl_inference_request_free(&request);
    if (rc || !reply_json_bytes) return rc;
    reply->type = "application/octet-stream";
    reply->header.name = JSON_LENGTH_HEADER;
    snprintf(reply->header.value, sizeof reply->header.value, "%zu", reply_json_bytes);
    return KL_OK;
}

static void handle(void *context, const kl_http_request *request, kl_http_reply *reply) {
    kl_model_server *server = context;
    const char *name = server->config.name;
    route to = find_route(server, request->path);
    bool ready = server->ready;
    kl_error err;
    reply->status = MHD_HTTP_OK;
    reply->type = "application/json";
    if (to == UNKNOWN) {
        refuse(reply, MHD_HTTP_NOT_FOUND,
               kl_path_of("there is no such model or route; the model is at " MODELS_PATH "%s", name).text);
    } else if (request->is_post != (to == INFER)) {
        reply->header =
            to == INFER ? (kl_http_header){"Allow", "POST"} : (kl_http_header){"Allow", "GET, HEAD"};
        refuse(reply, MHD_HTTP_METHOD_NOT_ALLOWED,
               to == INFER ? "this route takes POST" : "this route takes GET");
    } else if (to == INFER) {
        if (infer(server, request, reply, &err))
            refuse(reply, err.code == KL_EDATA ? MHD_HTTP_BAD_REQUEST : MHD_HTTP_INTERNAL_SERVER_ERROR,
                   err.text);
        kl_request_metrics_count(&server->metrics, reply->status);
    } else if (to == LIVE) {
        answer(reply, MHD_HTTP_OK, json_pack("{sb}", "live", true));
    } else if (to == READY || to == MODEL_READY) {
        answer(reply, ready ? MHD_HTTP_OK : MHD_HTTP_SERVICE_UNAVAILABLE,
               json_pack("{ss* sb}", "name", to == READY ? NULL : name, "ready", ready));
    } else if (to == SERVER_METADATA) {
        answer(reply, MHD_HTTP_OK,
               json_pack("{ss ss s[s]}", "name", "kilter", "version", kl_version(), "extensions",
                         "binary_tensor_data"));
    } else if (to == MODEL_METADATA) {
        kl_model_version *version = kl_served_model_acquire(&server->model);
        kl_inference_metadata(version->predictor, name, &reply->body);
        kl_served_model_release(version);
    } else {
        reply->type = KL_METRICS_TYPE;
        kl_request_metrics_write(&server->metrics, &server->model, name, &reply->body);
    }
}

static kl_code check_name(const char *name, kl_error *err) {
    static const char allowed[] = "abcdefghijklmnopqrstuvwxyzABCDEFGHIJKLMNOPQRSTUVWXYZ0123456789_-.";
    if (*name != '.' && strlen(name) <= LONGEST_NAME && !name[strspn(name, allowed)]) return KL_OK;
    return kl_fail(err, KL_EINVAL, 0,
                   "--name must be up to %d letters, digits, '_', '-' and '.', and not start with '.'",
                   LONGEST_NAME);
}

static kl_code check_access(kl_model_server *server, kl_error *err) {
    const kl_model_server_config *config = &server->config;
    kl_address address;
    struct sockaddr_storage resolved;
    if (kl_address_parse(config->listen, &address, err) || kl_address_resolve(&address, &resolved, err))
        return kl_wrap(err, "--listen");
    if (config->token && config->no_token)
        return kl_fail(err, KL_EINVAL, 0, "KILTER_TOKEN is set, and --no-token is given; choose one");
    if (config->token) {
        server->token = kl_span_of_text(config->token);
        return kl_http_token_check(&server->token, "KILTER_TOKEN", err);
    }
    if (config->no_token || kl_is_loopback((struct sockaddr *)&resolved)) return KL_OK;
    return kl_fail(
        err, KL_EINVAL, 0,
        "--listen %s is open to other machines: set KILTER_TOKEN to a secret that clients must send, "
        "or pass --no-token to answer anyone",
        config->listen);
}

static kl_code start(kl_model_server *server, kl_error *err) {
    const kl_model_server_config *config = &server->config;
    if (check_name(config->name, err) || check_access(server, err) ||
        kl_served_model_open(&server->model, config->path, &config->log, err))
        return err->code;
    kl_http_server_config http = {.listen = config->listen,
                                  .ready = &server->ready,
                                  .handle = handle,
                                  .context = server,
                                  .max_body_bytes = KL_MAX_REQUEST_BYTES,
                                  .transfer_ms = (uint32_t)config->transfer_ms,
                                  .admit = admit};
    server->ready = true;
    if (kl_http_server_open(&http, &server->http, err)) return kl_wrap(err, "--listen");
    server->url = kl_path_of("http://%s" MODELS_PATH "%s",
                             kl_address_format(kl_http_server_address(server->http)).text, config->name);
    return KL_OK;
}

kl_code kl_model_server_open(const kl_model_server_config *config, kl_model_server **out, kl_error *err) {
    kl_model_server *server = *out = calloc(1, sizeof *server);
    if (!server) return kl_fail_memory(err);
    server->config = *config;
    if (!start(server, err)) return KL_OK;
    kl_model_server_close(server);
    *out = NULL;
    return kl_error_code(err);
}

const char *kl_model_server_url(const kl_model_server *server) { return server->url.text; }

kl_code kl_model_server_run(kl_model_server *server, const volatile sig_atomic_t *stop, kl_error *err) {
    kl_code rc = KL_OK;
    while (!*stop && !(rc = kl_served_model_refresh(&server->model, err))) kl_sleep_ms(REFRESH_MS);
    server->ready = false;
    kl_logf(&server->config.log, "finishing the requests that have begun");
    kl_http_server_drain(server->http);
    return rc;
}

void kl_model_server_close(kl_model_server *server) {
    if (!server) return;
    kl_http_server_close(server->http);
    kl_served_model_close(&server->model);
    free(server);
}
