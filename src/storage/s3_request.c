#include "storage/s3_request.h"

#include <ctype.h>
#include <pthread.h>
#include <stdlib.h>

#include "base/clock.h"
#include "base/hash.h"
#include "storage/aws_config.h"
#include "storage/aws_credentials.h"
#include "storage/outage.h"

enum { FIRST_PAUSE_MS = 25, LONGEST_PAUSE_MS = 3000, SLICE_MS = 100, OUTAGE_MS = 2000 };
enum {
    STALL_MS = 30000,
    IMPATIENT_STALL_MS = 4000
}; /* A try in which no byte moves for so long is given up. */
enum { MOST_IDLE_CLIENTS = 64, MOST_BUCKETS = 16, MOST_CORRECTIONS = 3 };

typedef struct {
    char text[256];
} name;

typedef struct {
    pthread_mutex_t mutex;
    kl_http *idle[MOST_IDLE_CLIENTS];
    size_t idle_count, next_bucket;
    /* These buckets have turned out to be in another region than the settings name. */
    name buckets[MOST_BUCKETS], regions[MOST_BUCKETS];
} shared_state;

static shared_state shared = {.mutex = PTHREAD_MUTEX_INITIALIZER};

/* A forked child must neither use its parent's connections nor shut them down. */
static void forget(void) { shared = (shared_state){.mutex = PTHREAD_MUTEX_INITIALIZER}; }
static void forget_at_fork(void) { pthread_atfork(NULL, NULL, forget); }

static void lock(void) {
    static pthread_once_t once = PTHREAD_ONCE_INIT;
    pthread_once(&once, forget_at_fork);
    pthread_mutex_lock(&shared.mutex);
}

static kl_code take_client(kl_http **out, kl_error *err) {
    lock();
    *out = shared.idle_count ? shared.idle[--shared.idle_count] : NULL;
    pthread_mutex_unlock(&shared.mutex);
    return *out ? KL_OK : kl_aws_http_open(out, err);
}

static void return_client(kl_http *http) {
    lock();
    bool is_kept = shared.idle_count < MOST_IDLE_CLIENTS;
    if (is_kept) shared.idle[shared.idle_count++] = http;
    pthread_mutex_unlock(&shared.mutex);
    if (!is_kept) kl_http_close(http);
}

static name name_of(const char *text, size_t length) {
    name made;
    snprintf(made.text, sizeof made.text, "%.*s", (int)length, text);
    return made;
}

static name region_of(const name *bucket) {
    name region = name_of(kl_aws_region().text, sizeof region.text);
    lock();
    for (size_t i = 0; i < MOST_BUCKETS; i++)
        if (!strcmp(shared.buckets[i].text, bucket->text)) region = shared.regions[i];
    pthread_mutex_unlock(&shared.mutex);
    return region;
}

static void set_region(const name *bucket, const name *region) {
    lock();
    size_t i = 0;
    while (i < MOST_BUCKETS && strcmp(shared.buckets[i].text, bucket->text) != 0) i++;
    if (i == MOST_BUCKETS) i = shared.next_bucket++ % MOST_BUCKETS;
    shared.buckets[i] = *bucket;
    shared.regions[i] = *region;
    pthread_mutex_unlock(&shared.mutex);
}

kl_path kl_s3_object_name(const kl_storage *storage, const char *key) {
    const char *slash = strchr(storage->url.text + strlen(KL_S3_SCHEME), '/');
    return slash ? kl_path_of("%s/%s", slash + 1, key) : kl_path_of("%s", key);
}

typedef struct {
    const kl_storage *storage;
    const kl_s3_request *request;
    kl_s3_reply *reply;
    kl_http *http;
    name bucket, region;
    kl_path endpoint;
    kl_aws_credentials credentials;
    uint32_t
        corrections; /* So many tries were refused for a region or for credentials that have since changed. */
    bool has_answer; /* The last try got a reply that shows the service to be working. */
} s3_call;

/* AWS prefers the bucket in the host's name, but its certificates do not cover a bucket that has a dot. */
static kl_code write_url(s3_call *c, kl_buf *url, kl_error *err) {
    bool is_custom;
    if (kl_aws_endpoint("s3", c->region.text, &c->endpoint, &is_custom, err)) return err->code;
    const char *endpoint = c->endpoint.text, *host = strchr(endpoint, '/') + 2, *bucket = c->bucket.text;
    kl_path style = kl_aws_profile_setting(kl_aws_profile(), "s3.addressing_style");
    bool fits_host = !bucket[strspn(bucket, "abcdefghijklmnopqrstuvwxyz0123456789-")];
    if (!strcmp(style.text, "virtual") || (strcmp(style.text, "path") != 0 && !is_custom && fits_host))
        kl_buf_printf(url, "%.*s%s.%s/", (int)(host - endpoint), endpoint, bucket, host);
    else
        kl_buf_printf(url, "%s/%s%s", endpoint, bucket, c->request->is_for_bucket ? "" : "/");
    if (!c->request->is_for_bucket)
        kl_aws_escape(url, kl_s3_object_name(c->storage, c->request->key).text, true);
    if (c->request->query) {
        kl_buf_printf(url, "?");
        kl_aws_write_query(url, c->request->query);
    }
    return url->failed ? kl_fail_memory(err) : KL_OK;
}

static kl_code begin(s3_call *c, kl_error *err) {
    const kl_s3_request *request = c->request;
    bool has_body = !strcmp(request->method, "PUT") || !strcmp(request->method, "POST");
    kl_span body = has_body && !request->body.data ? kl_span_of_text("") : request->body;
    kl_buf url = {0};
    kl_strings headers = {0};
    c->region = region_of(&c->bucket);
    kl_code rc = write_url(c, &url, err);
    if (!rc && !c->storage->is_anonymous) rc = kl_aws_credentials_get(&c->credentials, err);
    kl_aws_request to_sign = {request->method, "s3", c->region.text, kl_buf_text(&url), body, kl_wall_us()};
    if (!rc && ((has_body && !kl_strings_add(&headers, "content-type:application/octet-stream")) ||
                (request->header && !kl_strings_add(&headers, request->header)) ||
                (*c->credentials.key_id && !kl_aws_sign(&to_sign, &c->credentials, &headers))))
        rc = kl_fail_memory(err);
    const char *none[] = {NULL};
    size_t limit_bytes = KL_MIN(request->reply_bytes, SIZE_MAX / 2) + KL_HTTP_MAX_REPLY_BYTES;
    if (!rc)
        rc = kl_http_begin_bytes(c->http, request->method, kl_buf_text(&url),
                                 headers.count ? (const char *const *)headers.at : none, body, limit_bytes,
                                 err);
    kl_strings_free(&headers);
    kl_buf_free(&url);
    return rc;
}

static kl_code await_reply(s3_call *c, kl_error *err) {
    uint64_t moved_bytes = 0, moved_ms = kl_now_ms();
    for (;;) {
        kl_code rc = kl_http_read_all(c->http, kl_now_ms() + SLICE_MS, &(kl_reader){0}, err);
        if (rc != KL_EAGAIN) return rc;
        if (kl_http_moved_bytes(c->http) != moved_bytes) moved_ms = kl_now_ms();
        moved_bytes = kl_http_moved_bytes(c->http);
        if (c->storage->cancel && *c->storage->cancel) return kl_fail(err, KL_EUNAVAILABLE, 0, "interrupted");
        bool is_patient = kl_outage_patience_ms(c->storage) > STALL_MS;
        uint64_t stall_ms = is_patient ? STALL_MS : IMPATIENT_STALL_MS;
        if (kl_now_ms() - moved_ms >= stall_ms)
            return kl_fail(err, KL_EUNAVAILABLE, 0, "no byte came for %d s", (int)(stall_ms / 1000));
    }
}

static bool is_one_of(const char *code, const char *const *codes) {
    while (*codes && strcmp(code, *codes) != 0) codes++;
    return *codes;
}

/* Returns whether the refusal names another region than the one that was tried, which is then used instead.
 */
static bool corrects_region(s3_call *c) {
    name region;
    kl_http_header(c->http, "x-amz-bucket-region", region.text, sizeof region.text);
    if (!*region.text) kl_xml_text(kl_span_of(&c->reply->body), "Region", region.text, sizeof region.text);
    if (!*region.text || !strcmp(region.text, c->region.text)) return false;
    set_region(&c->bucket, &region);
    return true;
}

/* A refusal may quote the request, token and all, so only its code and its message are shown. */
static kl_code explain_refusal(s3_call *c, const char *code, const char *message, kl_error *err) {
    static const char *const bad_keys[] = {"InvalidAccessKeyId",
                                           "SignatureDoesNotMatch",
                                           "ExpiredToken",
                                           "InvalidToken",
                                           "InvalidTokenId",
                                           "TokenRefreshRequired",
                                           NULL};
    int status = c->reply->status;
    const kl_aws_credentials *keys = &c->credentials;
    bool may_correct = c->corrections < MOST_CORRECTIONS, has_bad_keys = is_one_of(code, bad_keys);
    if (!strcmp(code, "NoSuchBucket"))
        return kl_fail(err, KL_EINVAL, 0,
                       "%s has no bucket '%s': create it, or check its name and AWS_ENDPOINT_URL",
                       c->endpoint.text, c->bucket.text);
    if (status == 404) return kl_fail(err, KL_ENOTFOUND, 0, "there is no such object");
    if (status == 412) return kl_fail(err, KL_ECONFLICT, 0, "it exists already");
    if (may_correct && (corrects_region(c) || (has_bad_keys && kl_aws_credentials_replace(keys)))) {
        c->corrections++;
        return KL_EAGAIN;
    }
    if (has_bad_keys && kl_aws_credentials_replace(keys)) c->has_answer = false;
    if (has_bad_keys)
        return kl_fail(err, c->has_answer ? KL_EIO : KL_EUNAVAILABLE, 0,
                       "%s does not accept the key %s (%s): check %s", c->endpoint.text, keys->key_id, code,
                       keys->source);
    if (status == 403 && !*keys->key_id)
        return kl_fail(err, KL_EIO, 0,
                       "access is denied, and no credentials were found: set AWS_ACCESS_KEY_ID and "
                       "AWS_SECRET_ACCESS_KEY, or AWS_PROFILE");
    if (!strcmp(code, "AccessDenied"))
        return kl_fail(err, KL_EIO, 0, "access is denied to the key %s, from %s: let it %s there (%s)",
                       keys->key_id, keys->source, c->request->action, message);
    return kl_fail(err, KL_EIO, 0, "%s answered with HTTP %d%s%s%s%s", c->endpoint.text, status,
                   *code ? ", " : "", code, *message ? ": " : "", message);
}

/* HTTP does not show a cut if a proxy ends the reply by closing the connection, or gives it a new length.
 * Half a listing would then pass for the whole, and the blanks that precede an upload's outcome for its
 * success. */
static bool is_cut(const s3_call *c) {
    const kl_s3_reply *reply = c->reply;
    const char *root = c->request->root, *first = strchr(reply->content_range, ' '),
               *last = strchr(reply->content_range, '-');
    if (reply->status == 206 && first && last)
        return reply->body.size <= strtoull(last + 1, NULL, 10) - strtoull(first, NULL, 10);
    if (!root) return false;
    const char *text = (const char *)reply->body.data;
    size_t size = reply->body.size;
    while (size && isspace((unsigned char)*text)) text++, size--;
    kl_path start = kl_path_of("<%s", root), end = kl_path_of("</%s>", root);
    /* What starts otherwise is from a server that is not S3, as the caller will say. */
    return !size || (!memmem(text, size, end.text, strlen(end.text)) &&
                     (!strncmp(text, "<?xml", KL_MIN(size, 5)) ||
                      !strncmp(text, start.text, KL_MIN(size, strlen(start.text)))));
}

/* A completion of an upload can fail after its status of 200 has been sent. A 409 means that two conditional
 * writes met, and that neither may have happened. */
static kl_code judge_reply(s3_call *c, kl_error *err) {
    static const char *const passing[] = {"RequestTimeout", "IncompleteBody", "InternalError", "SlowDown",
                                          NULL};
    int status = c->reply->status;
    kl_span body = kl_span_of(&c->reply->body);
    char code[64] = "", message[400] = "";
    if (status / 100 != 2 || !strcmp(c->request->method, "POST")) {
        kl_xml_text(body, "Code", code, sizeof code);
        kl_xml_text(body, "Message", message, sizeof message);
    }
    c->has_answer = (status < 500 || status == 501) && status != 408 && status != 409 && status != 429 &&
                    !is_one_of(code, passing);
    if (!c->has_answer)
        return kl_fail(err, KL_EUNAVAILABLE, 0, "%s answers with HTTP %d %s", c->endpoint.text, status, code);
    if (status / 100 != 2 || *code) return explain_refusal(c, code, message, err);
    if ((c->has_answer = !is_cut(c))) return KL_OK;
    return kl_fail(err, KL_EUNAVAILABLE, 0, "the reply from %s is cut short", c->endpoint.text);
}

/* KL_EAGAIN means that something has been corrected, and the next try need not wait. */
static kl_code try_once(s3_call *c, kl_error *err) {
    kl_s3_reply *reply = c->reply;
    kl_buf_free(&reply->body);
    *reply = (kl_s3_reply){.tries = reply->tries + 1};
    c->has_answer = false;
    if (begin(c, err)) return err->code;
    kl_code rc = await_reply(c, err);
    bool is_misconfigured = kl_http_is_misconfigured(c->http), overflowed = kl_http_overflowed(c->http);
    kl_http_take_reply(c->http, &reply->body);
    if (rc == KL_ENOMEM) return rc;
    if (overflowed) return kl_fail(err, KL_EIO, 0, "%s sends more than it is asked for", c->endpoint.text);
    if (rc)
        return kl_fail(err, is_misconfigured ? KL_EINVAL : rc, 0, "%s cannot be reached (%s)%s",
                       c->endpoint.text, err->text,
                       is_misconfigured ? ": check AWS_ENDPOINT_URL and AWS_CA_BUNDLE" : "");
    reply->status = kl_http_status(c->http);
    kl_http_header(c->http, "etag", reply->etag, sizeof reply->etag);
    kl_http_header(c->http, "content-range", reply->content_range, sizeof reply->content_range);
    kl_http_header(c->http, KL_S3_WRITER_HEADER, reply->writer, sizeof reply->writer);
    return judge_reply(c, err);
}

/* The pause is random, so that the processes of a job do not all come back at once. Returns false if there is
 * no time for another try. */
static bool pause_before_retry(const s3_call *c, uint64_t began_ms) {
    uint64_t most_ms = KL_MIN((uint64_t)FIRST_PAUSE_MS << KL_MIN(c->reply->tries - 1, 10), LONGEST_PAUSE_MS);
    uint64_t until_ms = kl_now_ms() + most_ms / 2 + kl_random_id() % (most_ms / 2);
    for (uint64_t now_ms; until_ms - began_ms < kl_outage_patience_ms(c->storage);) {
        if ((now_ms = kl_now_ms()) >= until_ms) return true;
        kl_sleep_ms(KL_MIN(until_ms - now_ms, SLICE_MS));
    }
    return false;
}

kl_code kl_s3_send(const kl_storage *storage, const kl_s3_request *request, kl_s3_reply *reply,
                   kl_error *err) {
    const char *bucket = storage->url.text + strlen(KL_S3_SCHEME);
    s3_call c = {.storage = storage,
                 .request = request,
                 .reply = reply,
                 .bucket = name_of(bucket, strcspn(bucket, "/"))};
    *reply = (kl_s3_reply){0};
    if (take_client(&c.http, err)) return err->code;
    kl_code rc;
    bool is_stuck = false;
    uint64_t began_ms = kl_now_ms();
    do {
        rc = try_once(&c, err);
        if (c.has_answer) kl_outage_note_answer();
        if (is_stuck || rc != KL_EUNAVAILABLE || storage->is_impatient || kl_now_ms() - began_ms < OUTAGE_MS)
            continue;
        is_stuck = true;
        kl_error cause = *err;
        kl_error_prefix(&cause, "%s %s/%s", request->action, storage->url.text, request->key);
        kl_outage_enter(&cause);
    } while (rc == KL_EAGAIN || (rc == KL_EUNAVAILABLE && pause_before_retry(&c, began_ms)));
    if (is_stuck) kl_outage_leave(c.has_answer);
    return_client(c.http);
    return rc ? kl_wrap(err, "%s %s/%s", request->action, storage->url.text, request->key) : KL_OK;
}
