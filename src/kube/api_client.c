#include "kube/api_client.h"

#include <ctype.h>
#include <poll.h>
#include <stdlib.h>
#include <string.h>

#include "base/clock.h"
#include "base/fs.h"
#include "base/hash.h"
#include "base/json.h"
#include "kube/credentials.h"
#include "kube/object_fields.h"

enum { PATIENCE_MS = 10000, FIRST_PAUSE_MS = 50, LONGEST_PAUSE_MS = 2000, PAGE_ITEMS = 500, LIST_TRIES = 3 };

struct kl_kube {
    kl_kube_credentials *credentials;
    kl_kube_link link;
    int cancel_fd, status;
    kl_kube_cause cause;
    uint32_t patience_ms;
};

static const struct {
    const char *name, *method, *content_type;
} verbs[] = {
    [KL_KUBE_GET] = {"get", "GET", NULL},
    [KL_KUBE_CREATE] = {"create", "POST", "Content-Type: application/json"},
    [KL_KUBE_UPDATE] = {"update", "PUT", "Content-Type: application/json"},
    [KL_KUBE_MERGE_PATCH] = {"patch", "PATCH", "Content-Type: application/merge-patch+json"},
    [KL_KUBE_JSON_PATCH] = {"patch", "PATCH", "Content-Type: application/json-patch+json"},
    [KL_KUBE_STRATEGIC_PATCH] = {"patch", "PATCH", "Content-Type: application/strategic-merge-patch+json"},
    [KL_KUBE_APPLY] = {"patch", "PATCH", "Content-Type: application/apply-patch+yaml"},
    [KL_KUBE_DELETE] = {"delete", "DELETE", "Content-Type: application/json"},
};

typedef struct {
    kl_kube_verb verb;
    const kl_kube_target *target;
    const char *body;
    bool watch;
    kl_buf query; /* Each parameter has a '&' before it. */

    kl_buf url;
    uint64_t deadline_ms;
    bool reauthenticated, seen_ready;
    kl_reader reply; /* This is borrowed until the client's next request. */
} request;

static kl_code create(kl_kube_credentials *credentials, int cancel_fd, uint32_t patience_ms, kl_kube **out,
                      kl_error *err) {
    *out = malloc(sizeof **out);
    if (!*out) {
        kl_kube_credentials_close(credentials);
        return kl_fail_memory(err);
    }
    **out = (kl_kube){.credentials = credentials, .cancel_fd = cancel_fd, .patience_ms = patience_ms};
    return KL_OK;
}

kl_code kl_kube_open(const kl_kube_options *options, int cancel_fd, kl_kube **out, kl_error *err) {
    *out = NULL;
    kl_kube_credentials *credentials;
    if (kl_kube_credentials_open(options, &credentials, err)) return err->code;
    return create(credentials, cancel_fd, options->patience_ms ? options->patience_ms : PATIENCE_MS, out,
                  err);
}

kl_code kl_kube_clone(kl_kube *kube, int cancel_fd, kl_kube **out, kl_error *err) {
    return create(kl_kube_credentials_share(kube->credentials), cancel_fd, kube->patience_ms, out, err);
}

void kl_kube_close(kl_kube *kube) {
    if (!kube) return;
    kl_http_close(kube->link.http);
    kl_kube_credentials_close(kube->credentials);
    free(kube);
}

const char *kl_kube_namespace(const kl_kube *kube) {
    return kl_kube_credentials_namespace(kube->credentials);
}
int kl_kube_status(const kl_kube *kube) { return kube->status; }
kl_kube_cause kl_kube_last_cause(const kl_kube *kube) { return kube->cause; }

/* Sleeps, and returns false if it is cancelled. */
static bool rest(const kl_kube *kube, uint64_t duration_ms) {
    uint64_t now_ms = kl_now_ms(), until_ms = now_ms + duration_ms;
    do {
        if (poll(&(struct pollfd){kube->cancel_fd, POLLIN, 0}, 1, (int)(until_ms - now_ms)) > 0) return false;
    } while ((now_ms = kl_now_ms()) < until_ms);
    return true;
}

static uint64_t next_pause_ms(uint32_t *pause_ms) {
    uint32_t half_ms = KL_MAX(*pause_ms, FIRST_PAUSE_MS) / 2;
    *pause_ms = KL_MIN(4 * half_ms, LONGEST_PAUSE_MS);
    return half_ms + kl_random_id() % half_ms; /* The jitter keeps a job's pods from all retrying at once. */
}

bool kl_kube_back_off(const kl_kube *kube, uint32_t *pause_ms) { return rest(kube, next_pause_ms(pause_ms)); }

/* Appends nothing if `text` is NULL. */
static void add_escaped(kl_buf *url, const char *before, const char *text) {
    if (!text) return;
    kl_buf_printf(url, "%s", before);
    for (const unsigned char *c = (const unsigned char *)text; *c; c++)
        kl_buf_printf(url, (*c < 0x80 && isalnum(*c)) || strchr("-._~", *c) ? "%c" : "%%%02X", *c);
}

/* Such a name would turn a call on one object into a call on its collection. */
static bool is_no_name(const char *name) { return name && strlen(name) <= 2 && !name[strspn(name, ".")]; }

static kl_code build_url(const kl_kube *kube, request *r, kl_error *err) {
    const kl_kube_target *target = r->target;
    if (is_no_name(target->name) || is_no_name(target->namespace))
        return kl_fail(err, KL_EINVAL, 0, "a name or a namespace must not be empty, '.' or '..'");
    kl_buf_printf(&r->url, "%s/%s/%s", kl_kube_credentials_server(kube->credentials),
                  strchr(target->api, '/') ? "apis" : "api", target->api);
    add_escaped(&r->url, "/namespaces/", target->namespace);
    add_escaped(&r->url, "/", target->resource);
    add_escaped(&r->url, "/", target->name);
    add_escaped(&r->url, "/", target->subresource);
    add_escaped(&r->query, "&labelSelector=", target->labels);
    add_escaped(&r->query, "&fieldSelector=", target->fields);
    if (r->query.failed) return kl_fail_memory(err);
    /* The caller's parameters come first, since the server takes the first of two. */
    if (target->query) kl_buf_printf(&r->url, "?%s", target->query);
    if (r->query.size)
        kl_buf_printf(&r->url, "%c%s", target->query ? '&' : '?', (const char *)r->query.data + 1);
    return r->url.failed ? kl_fail_memory(err) : KL_OK;
}

/* Returns the request's verb as RBAC names it. */
static const char *verb_of(const request *r) {
    if (r->watch) return "watch";
    if (r->target->name) return verbs[r->verb].name;
    return r->verb == KL_KUBE_GET ? "list" : r->verb == KL_KUBE_DELETE ? "deletecollection" : "create";
}

static kl_code begin(kl_kube *kube, request *r, const char *url, kl_error *err) {
    kl_strings headers = {0};
    kube->status = 0;
    uint64_t before_ms = kl_now_ms();
    kl_code rc = kl_kube_credentials_present(kube->credentials, kube->cancel_fd, &kube->link, &headers, err);
    /* Time spent in a credential plugin does not count against the server. */
    r->deadline_ms += kl_now_ms() - before_ms;
    if (!rc && !(kl_strings_add(&headers, "User-Agent: kilter/" KILTER_VERSION) &&
                 kl_strings_add(&headers, "Accept: application/json, */*") &&
                 (!r->body || kl_strings_add(&headers, verbs[r->verb].content_type))))
        rc = kl_fail_memory(err);
    if (!rc)
        rc = kl_http_begin(kube->link.http, verbs[r->verb].method, url, (const char *const *)headers.at,
                           r->body, err);
    kl_strings_free(&headers);
    return rc;
}

/* Reads the reply. Only a failure of the transport is an error here, whatever the HTTP status. */
static kl_code receive(kl_kube *kube, request *r, kl_error *err) {
    kl_http *http = kube->link.http;
    kl_code rc = kl_http_read_status(http, r->deadline_ms, err);
    if (!rc && !(r->watch && kl_http_status(http) == 200))
        rc = kl_http_read_all(http, r->deadline_ms, &r->reply, err);
    if (!rc) kube->status = kl_http_status(http);
    if (!rc || rc == KL_ENOMEM) return rc;
    kl_http_abandon(http);
    err->code = kl_http_is_misconfigured(http) ? KL_EINVAL : KL_EUNAVAILABLE;
    return kl_wrap(err, "the API server at %s", kl_kube_credentials_server(kube->credentials));
}

/* Quotas and admission policies give 403 too, with the same reason, so only its message marks a denial by
 * RBAC. */
static kl_kube_cause cause_of(int status, const json_t *reply) {
    if (status == 404 && kl_is_at(reply, "details.kind", "namespaces")) return KL_KUBE_NO_NAMESPACE;
    bool denied = status == 403 && strstr(kl_json_get_text(reply, "message"), "\" cannot ");
    return denied ? KL_KUBE_DENIED : KL_KUBE_OTHER;
}

static kl_code explain(kl_kube *kube, const request *r, kl_error *err) {
    int status = kube->status;
    kl_code code = status == 404                    ? KL_ENOTFOUND
                   : status == 409                  ? KL_ECONFLICT
                   : status == 429 || status >= 500 ? KL_EUNAVAILABLE
                                                    : KL_EINVAL;
    json_t *reply = json_loadb((const char *)r->reply.at, r->reply.left, 0, NULL);
    const char *message = kl_json_get_text(reply, "message");
    kube->cause = cause_of(status, reply);
    if (status == 401) message = "the credentials were refused: log in again, or check the kubeconfig's user";
    if (!*message && status == 429) message = "the API server has too many requests";
    kl_error_set(err, code, 0, "%.700s%s(HTTP %d)", message, *message ? " " : "", status);
    json_decref(reply);
    const kl_kube_target *target = r->target;
    if (kube->cause != KL_KUBE_DENIED) return code;
    return kl_fail(err, code, 0, "%s; it needs a %s with the verb '%s' on '%s%s%s'", err->text,
                   target->namespace ? "Role" : "ClusterRole", verb_of(r), target->resource,
                   target->subresource ? "/" : "", target->subresource ? target->subresource : "");
}

/* A server that has just started denies everything until it has read the roles. */
static bool is_starting(kl_kube *kube, uint64_t deadline_ms) {
    request probe = {.deadline_ms = deadline_ms};
    kl_error ignored;
    int status = kube->status;
    kl_path url = kl_path_of("%s/readyz", kl_kube_credentials_server(kube->credentials));
    bool starting = begin(kube, &probe, url.text, &ignored) || receive(kube, &probe, &ignored) ||
                    kube->status == 403 || kube->status >= 500;
    kube->status = status;
    return starting;
}

typedef enum { FINISHED, REPEAT_NOW, REPEAT_LATER } next_step;

static next_step attempt(kl_kube *kube, request *r, kl_error *err) {
    if (begin(kube, r, (const char *)r->url.data, err)) return FINISHED;
    bool reads = r->verb == KL_KUBE_GET;
    if (receive(kube, r, err)) {
        bool may_pass = err->code == KL_EUNAVAILABLE && !kl_http_overflowed(kube->link.http);
        return may_pass && (reads || !kl_http_was_sent(kube->link.http)) ? REPEAT_LATER : FINISHED;
    }
    err->code = KL_OK;
    if (kube->status / 100 == 2) return FINISHED;
    explain(kube, r, err);
    if (kube->status == 401 && !r->reauthenticated) {
        kl_kube_credentials_refused(kube->credentials, &kube->link);
        r->reauthenticated = true;
        return REPEAT_NOW;
    }
    if (kube->cause == KL_KUBE_DENIED && !r->seen_ready) {
        r->seen_ready = !is_starting(kube, r->deadline_ms);
        /* The server may have become ready only after it denied the request. */
        if (r->seen_ready) return REPEAT_NOW;
        kl_error_set(err, KL_EUNAVAILABLE, 0, "the API server is not ready, and says: %s", err->text);
        return REPEAT_LATER;
    }
    return kube->status == 429 || (kube->status >= 500 && reads) ? REPEAT_LATER : FINISHED;
}

static kl_code send_with_retries(kl_kube *kube, request *r, kl_error *err) {
    r->deadline_ms = kl_now_ms() + kube->patience_ms;
    uint32_t pause_ms = 0;
    kl_error outcome;
    for (next_step next; (next = attempt(kube, r, &outcome)) != FINISHED;) {
        if (next == REPEAT_NOW) continue;
        uint64_t wait_ms = next_pause_ms(&pause_ms);
        if (kube->status && kube->link.http) wait_ms += kl_http_retry_after_ms(kube->link.http);
        if (kl_now_ms() + wait_ms + FIRST_PAUSE_MS >= r->deadline_ms || !rest(kube, wait_ms)) break;
    }
    if (outcome.code) *err = outcome;
    return outcome.code;
}

static kl_code name_request(const request *r, kl_error *err) {
    const kl_kube_target *t = r->target;
    return kl_wrap(err, "%s %s%s%s%s%s%s%s", verb_of(r), t->resource, t->name ? "/" : "",
                   t->name ? t->name : "", t->subresource ? "/" : "", t->subresource ? t->subresource : "",
                   t->namespace ? " in the namespace " : "", t->namespace ? t->namespace : "");
}

/* Releases the request's buffers. `reply` may be NULL. */
static kl_code perform(kl_kube *kube, request *r, json_t **reply, kl_error *err) {
    kube->status = 0;
    kl_code rc = build_url(kube, r, err);
    if (!rc) rc = send_with_retries(kube, r, err);
    if (!rc && reply) {
        *reply = json_loadb((const char *)r->reply.at, r->reply.left, JSON_ALLOW_NUL, NULL);
        if (!*reply)
            rc = kl_fail(err, KL_EUNAVAILABLE, 0, "the reply of %s is not JSON: is that an API server?",
                         kl_kube_credentials_server(kube->credentials));
    }
    kl_buf_free(&r->query);
    kl_buf_free(&r->url);
    return rc ? name_request(r, err) : KL_OK;
}

kl_code kl_kube_call(kl_kube *kube, kl_kube_verb verb, const kl_kube_target *target, const json_t *body,
                     json_t **reply, kl_error *err) {
    if (reply) *reply = NULL;
    char *text = body ? json_dumps(body, JSON_COMPACT) : NULL;
    if (body && !text) return kl_fail_memory(err);
    kl_code rc = perform(kube, &(request){.verb = verb, .target = target, .body = text}, reply, err);
    free(text);
    return rc;
}

kl_code kl_kube_get_text(kl_kube *kube, const kl_kube_target *target, kl_buf *out, kl_error *err) {
    request r = {.verb = KL_KUBE_GET, .target = target};
    if (perform(kube, &r, NULL, err)) return err->code;
    if (r.reply.left) kl_write_bytes(out, r.reply.at, r.reply.left);
    return out->failed ? kl_fail_memory(err) : KL_OK;
}

/* Asks for fewer items for as long as they make too large a reply. */
static kl_code read_page(kl_kube *kube, const kl_kube_target *target, const char *continuation,
                         uint32_t *limit, json_t **page, kl_error *err) {
    for (;; *limit /= 4) {
        request r = {.target = target};
        kl_buf_printf(&r.query, "&limit=%u", *limit);
        add_escaped(&r.query, "&continue=", *continuation ? continuation : NULL);
        kl_code rc = perform(kube, &r, page, err);
        if (rc != KL_EUNAVAILABLE || *limit < 4 || !kube->link.http || !kl_http_overflowed(kube->link.http))
            return rc;
    }
}

static kl_code read_pages(kl_kube *kube, const kl_kube_target *target, json_t **list, kl_error *err) {
    json_t *items = json_array(), *last = NULL;
    uint32_t limit = PAGE_ITEMS;
    kl_code rc;
    do {
        json_t *page = NULL;
        rc = read_page(kube, target, kl_text_at(last, "metadata.continue"), &limit, &page, err);
        json_t *more = json_object_get(page, "items");
        if (!rc && !json_is_null(more) && json_array_extend(items, more))
            rc = kl_fail(err, KL_EUNAVAILABLE, 0, "list %s: the reply is not a list", target->resource);
        json_decref(last);
        last = page;
    } while (!rc && *kl_text_at(last, "metadata.continue"));
    if (!rc && json_object_set(last, "items", items)) rc = kl_fail_memory(err);
    if (!rc) *list = json_incref(last);
    json_decref(last);
    json_decref(items);
    return rc;
}

kl_code kl_kube_list(kl_kube *kube, const kl_kube_target *target, json_t **list, kl_error *err) {
    *list = NULL;
    for (int tries = 1;; tries++) {
        kl_code rc = read_pages(kube, target, list, err);
        if (!rc || kube->status != 410) return rc; /* 410 means that the first page's snapshot has expired. */
        if (tries == LIST_TRIES) return err->code = KL_EUNAVAILABLE;
    }
}

kl_code kl_kube_watch(kl_kube *kube, const kl_kube_target *target, const char *version, uint32_t duration_s,
                      kl_error *err) {
    request r = {.target = target, .watch = true};
    kl_buf_printf(&r.query, "&watch=true&allowWatchBookmarks=true&timeoutSeconds=%u", duration_s);
    add_escaped(&r.query, "&resourceVersion=", version);
    return perform(kube, &r, NULL, err);
}

kl_code kl_kube_next_event(kl_kube *kube, uint64_t deadline_ms, json_t **event, kl_error *err) {
    *event = NULL;
    kl_reader line;
    kl_code rc = kl_http_read_line(kube->link.http, deadline_ms, &line, err);
    if (rc) return kl_http_is_complete(kube->link.http) ? KL_OK : rc;
    *event = json_loadb((const char *)line.at, line.left, JSON_ALLOW_NUL, NULL);
    return *event ? KL_OK : kl_fail(err, KL_EUNAVAILABLE, 0, "an event is not JSON");
}
