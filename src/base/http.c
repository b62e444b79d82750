#include "base/http.h"

#include <curl/curl.h>
#include <fcntl.h>
#include <pthread.h>
#include <stdlib.h>
#include <string.h>
#include <sys/eventfd.h>
#include <sys/socket.h>
#include <unistd.h>

#include "base/clock.h"
#include "base/util.h"

struct kl_http {
    CURLM *multi; /* It keeps connections open between requests. */
    CURL *easy;
    struct curl_slist *headers;
    char *server_name;        /* If this is NULL, the URL's host is used. */
    struct curl_slist *route; /* It maps `server_name` to the URL's host. */
    int cancel_fd;
    bool running; /* `easy` has been added to `multi`. */
    bool overflowed, never_resends;
    bool cut_off;    /* The request was cut off, and has not been sent again. */
    CURLcode result; /* This is set once the request has stopped running. */
    kl_buf received;
    kl_buf reply_headers; /* Each line starts with a newline. */
    size_t limit_bytes;
    size_t lent_bytes; /* The caller was last given this much of the front of `received`. */
    char problem[CURL_ERROR_SIZE];
};

static void start_curl(void) { curl_global_init(CURL_GLOBAL_DEFAULT); }

/* Returns one of libcurl's facts about the last request, which must have the type long. */
static long info_of(const kl_http *http, CURLINFO fact) {
    long value = 0;
    curl_easy_getinfo(http->easy, fact, &value);
    return value;
}

static curl_socket_t open_socket(void *context, curlsocktype purpose, struct curl_sockaddr *address) {
    (void)purpose;
    kl_http *http = context;
    http->cut_off = http->never_resends && kl_http_was_sent(http);
    if (http->cut_off) return CURL_SOCKET_BAD;
    return socket(address->family, address->socktype | SOCK_CLOEXEC, address->protocol);
}

static size_t receive(char *bytes, size_t item_bytes, size_t count, void *context) {
    kl_http *http = context;
    size_t n = item_bytes * count;
    http->overflowed = n > http->limit_bytes - http->received.size;
    if (!http->overflowed) kl_write_bytes(&http->received, bytes, n);
    return http->overflowed || http->received.failed ? 0 : n;
}

static size_t receive_header(char *line, size_t item_bytes, size_t count, void *context) {
    kl_http *http = context;
    size_t n = item_bytes * count;
    kl_buf_printf(&http->reply_headers, "\n%.*s", (int)n, line);
    return http->reply_headers.size > KL_HTTP_MAX_REPLY_BYTES ? 0 : n;
}

/* A multi handle makes two descriptors to wake itself. Older libcurls let children inherit them and do not
 * tell which they are, but new descriptors always take the lowest free numbers. */
static CURLM *open_multi(void) {
    int next[2];
    for (size_t i = 0; i < KL_COUNT(next); i++) next[i] = eventfd(0, EFD_CLOEXEC);
    for (size_t i = 0; i < KL_COUNT(next); i++)
        if (next[i] >= 0) close(next[i]);
    CURLM *multi = curl_multi_init();
    for (size_t i = 0; i < KL_COUNT(next); i++)
        if (next[i] >= 0) fcntl(next[i], F_SETFD, FD_CLOEXEC);
    return multi;
}

static bool configure(kl_http *http) {
    CURL *easy = http->easy;
#if CURL_AT_LEAST_VERSION(7, 87, 0)
    /* With this, abandoning a request never waits for a name server. */
    curl_easy_setopt(easy, CURLOPT_QUICK_EXIT, 1L);
#endif
    return !curl_easy_setopt(easy, CURLOPT_PROXY, "") && !curl_easy_setopt(easy, CURLOPT_NOSIGNAL, 1L) &&
           !curl_easy_setopt(easy, CURLOPT_TCP_KEEPALIVE, 1L) &&
           !curl_easy_setopt(easy, CURLOPT_TCP_KEEPIDLE, 15L) &&
           !curl_easy_setopt(easy, CURLOPT_TCP_KEEPINTVL, 3L) &&
           /* With HTTP/2, a connection that has gone silent would outlive its abandoned request. */
           !curl_easy_setopt(easy, CURLOPT_HTTP_VERSION, (long)CURL_HTTP_VERSION_1_1) &&
           /* A restarted pod has a new address. */
           !curl_easy_setopt(easy, CURLOPT_DNS_CACHE_TIMEOUT, 0L) &&
           !curl_easy_setopt(easy, CURLOPT_OPENSOCKETFUNCTION, open_socket) &&
           !curl_easy_setopt(easy, CURLOPT_OPENSOCKETDATA, http) &&
           !curl_easy_setopt(easy, CURLOPT_WRITEFUNCTION, receive) &&
           !curl_easy_setopt(easy, CURLOPT_WRITEDATA, http) &&
           !curl_easy_setopt(easy, CURLOPT_HEADERFUNCTION, receive_header) &&
           !curl_easy_setopt(easy, CURLOPT_HEADERDATA, http) &&
           !curl_easy_setopt(easy, CURLOPT_PATH_AS_IS, 1L) &&
           !curl_easy_setopt(easy, CURLOPT_ERRORBUFFER, http->problem);
}

kl_code kl_http_open(int cancel_fd, kl_http **out, kl_error *err) {
    static pthread_once_t once = PTHREAD_ONCE_INIT;
    pthread_once(&once, start_curl);
    *out = NULL;
    kl_http *http = calloc(1, sizeof *http);
    if (!http) return kl_fail_memory(err);
    http->cancel_fd = cancel_fd;
    http->multi = open_multi();
    http->easy = curl_easy_init();
    if (!http->multi || !http->easy || !configure(http)) {
        kl_http_close(http);
        return kl_fail(err, KL_ENOMEM, 0, "libcurl could not start");
    }
    *out = http;
    return KL_OK;
}

void kl_http_close(kl_http *http) {
    if (!http) return;
    kl_http_abandon(http);
    curl_easy_cleanup(http->easy);
    curl_multi_cleanup(http->multi);
    curl_slist_free_all(http->headers);
    curl_slist_free_all(http->route);
    free(http->server_name);
    kl_buf_free(&http->received);
    kl_buf_free(&http->reply_headers);
    free(http);
}

static void finish(kl_http *http, CURLcode result) {
    if (!http->running) return;
    curl_multi_remove_handle(http->multi, http->easy);
    http->running = false;
    http->result = result;
}

void kl_http_abandon(kl_http *http) { finish(http, CURLE_ABORTED_BY_CALLBACK); }

void kl_http_take_reply(kl_http *http, kl_buf *body) {
    kl_http_abandon(http);
    KL_SWAP(*body, http->received);
}

static bool set_headers(kl_http *http, const char *const *headers) {
    curl_slist_free_all(http->headers);
    /* An empty Expect header saves a round trip before a long body. */
    http->headers = curl_slist_append(NULL, "Expect:");
    for (; http->headers && *headers; headers++)
        if (!curl_slist_append(http->headers, *headers)) return false;
    return http->headers && !curl_easy_setopt(http->easy, CURLOPT_HTTPHEADER, http->headers);
}

static bool set_pem(CURL *easy, CURLoption bytes_option, CURLoption file_option, const kl_http_pem *pem) {
    struct curl_blob blob = {(void *)pem->bytes.data, pem->bytes.size, CURL_BLOB_COPY};
    return !curl_easy_setopt(easy, bytes_option, blob.len ? &blob : NULL) &&
           !curl_easy_setopt(easy, file_option, blob.len ? NULL : pem->file);
}

kl_code kl_http_set_tls(kl_http *http, const kl_http_tls *tls, kl_error *err) {
    CURL *easy = http->easy;
    kl_http_abandon(http);
    free(http->server_name);
    bool named = tls->server_name && *tls->server_name;
    http->server_name = named ? strdup(tls->server_name) : NULL;
    bool set = (!named || http->server_name) &&
               set_pem(easy, CURLOPT_SSLCERT_BLOB, CURLOPT_SSLCERT, &tls->certificate) &&
               set_pem(easy, CURLOPT_SSLKEY_BLOB, CURLOPT_SSLKEY, &tls->key) &&
               !curl_easy_setopt(easy, CURLOPT_KEYPASSWD, "") && /* Never ask at the terminal. */
               !curl_easy_setopt(easy, CURLOPT_SSL_VERIFYPEER, tls->insecure ? 0L : 1L) &&
               !curl_easy_setopt(easy, CURLOPT_SSL_VERIFYHOST, tls->insecure ? 0L : 2L);
    if (set && (tls->authority.bytes.size || tls->authority.file))
        set = set_pem(easy, CURLOPT_CAINFO_BLOB, CURLOPT_CAINFO, &tls->authority) &&
              !curl_easy_setopt(easy, CURLOPT_CAPATH, NULL);
    return set ? KL_OK : kl_fail(err, KL_EINVAL, 0, "this libcurl does not take the TLS settings");
}

void kl_http_never_resend(kl_http *http) { http->never_resends = true; }

kl_code kl_http_set_proxy(kl_http *http, const char *url, kl_error *err) {
    kl_http_abandon(http);
    bool set = !curl_easy_setopt(http->easy, CURLOPT_PROXY, url) &&
               !curl_easy_setopt(http->easy, CURLOPT_NOPROXY, url ? "" : NULL);
    return set ? KL_OK : kl_fail(err, KL_EINVAL, 0, "this libcurl does not take a proxy");
}

/* libcurl checks the name in the URL. So a server name goes there, and a route leads to the real host. */
static bool set_url(kl_http *http, const char *url) {
    curl_slist_free_all(http->route);
    http->route = NULL;
    CURLU *parts = http->server_name ? curl_url() : NULL;
    char *host = NULL, *renamed = NULL, route[300];
    if (parts && !curl_url_set(parts, CURLUPART_URL, url, 0) &&
        !curl_url_get(parts, CURLUPART_HOST, &host, 0) &&
        !curl_url_set(parts, CURLUPART_HOST, http->server_name, 0) &&
        !curl_url_get(parts, CURLUPART_URL, &renamed, 0)) {
        snprintf(route, sizeof route, "::%s:", host);
        http->route = curl_slist_append(NULL, route);
    }
    bool set = !curl_easy_setopt(http->easy, CURLOPT_CONNECT_TO, http->route) &&
               (!http->server_name || http->route) &&
               !curl_easy_setopt(http->easy, CURLOPT_URL, renamed ? renamed : url);
    curl_free(renamed);
    curl_free(host);
    curl_url_cleanup(parts);
    return set;
}

static bool set_method(CURL *easy, const char *method, kl_span body, CURLoption body_option) {
    bool set = body.data ? !curl_easy_setopt(easy, CURLOPT_POSTFIELDSIZE_LARGE, (curl_off_t)body.size) &&
                               !curl_easy_setopt(easy, body_option, body.data)
                         : !curl_easy_setopt(easy, CURLOPT_HTTPGET, 1L);
    return set && !curl_easy_setopt(easy, CURLOPT_CUSTOMREQUEST, method);
}

static kl_code begin(kl_http *http, const char *method, const char *url, const char *const *headers,
                     kl_span body, CURLoption body_option, kl_error *err) {
    kl_http_abandon(http);
    kl_buf_free(&http->received);
    kl_buf_free(&http->reply_headers);
    http->lent_bytes = 0;
    http->overflowed = http->cut_off = false;
    http->problem[0] = '\0';
    if (!set_url(http, url)) return kl_fail(err, KL_EINVAL, 0, "the URL or the server name is malformed");
    http->running = set_headers(http, headers) && set_method(http->easy, method, body, body_option) &&
                    !curl_multi_add_handle(http->multi, http->easy);
    return http->running ? KL_OK : kl_fail_memory(err);
}

kl_code kl_http_begin(kl_http *http, const char *method, const char *url, const char *const *headers,
                      const char *body, kl_error *err) {
    http->limit_bytes = KL_HTTP_MAX_REPLY_BYTES;
    return begin(http, method, url, headers, body ? kl_span_of_text(body) : (kl_span){0},
                 CURLOPT_COPYPOSTFIELDS, err);
}

kl_code kl_http_begin_bytes(kl_http *http, const char *method, const char *url, const char *const *headers,
                            kl_span body, size_t limit_bytes, kl_error *err) {
    http->limit_bytes = limit_bytes;
    return begin(http, method, url, headers, body, CURLOPT_POSTFIELDS, err);
}

/* Waits until libcurl has work to do, and lets it do that. */
static kl_code advance(kl_http *http, uint64_t deadline_ms, kl_error *err) {
    uint64_t now_ms = kl_now_ms();
    if (now_ms >= deadline_ms) return kl_fail(err, KL_EAGAIN, 0, "no answer in time");
    struct curl_waitfd cancel = {.fd = http->cancel_fd, .events = CURL_WAIT_POLLIN};
    int wait_ms = (int)KL_MIN(deadline_ms - now_ms, 60000);
    CURLMcode rc = curl_multi_poll(http->multi, &cancel, cancel.fd >= 0, wait_ms, NULL);
    if (cancel.revents) return kl_fail(err, KL_EUNAVAILABLE, 0, "interrupted");
    int count;
    if (!rc) rc = curl_multi_perform(http->multi, &count);
    if (rc) return kl_fail(err, KL_EUNAVAILABLE, 0, "%s", curl_multi_strerror(rc));
    CURLMsg *done = curl_multi_info_read(http->multi, &count);
    if (done) finish(http, done->data.result);
    return KL_OK;
}

/* Returns why the request ended, unless it reached the end of its reply. */
static kl_code outcome(const kl_http *http, kl_error *err) {
    if (http->result == CURLE_OK) return KL_OK;
    if (http->received.failed) return kl_fail_memory(err);
    if (http->overflowed)
        return kl_fail(err, KL_EUNAVAILABLE, 0, "the reply is over %zu MiB", http->limit_bytes >> 20);
    if (http->cut_off) return kl_fail(err, KL_EUNAVAILABLE, 0, "the connection closed with no reply");
    if (http->result == CURLE_COULDNT_CONNECT)
        return kl_fail(err, KL_EUNAVAILABLE, (int)info_of(http, CURLINFO_OS_ERRNO), "connect");
    return kl_fail(err, KL_EUNAVAILABLE, 0, "%s",
                   http->problem[0] ? http->problem : curl_easy_strerror(http->result));
}

kl_code kl_http_read_status(kl_http *http, uint64_t deadline_ms, kl_error *err) {
    while (http->running) { /* Until libcurl has begun, the status is that of the previous request. */
        if (advance(http, deadline_ms, err)) return err->code;
        if (kl_http_status(http) >= 200) return KL_OK;
    }
    return outcome(http, err);
}

kl_code kl_http_read_all(kl_http *http, uint64_t deadline_ms, kl_reader *body, kl_error *err) {
    while (http->running)
        if (advance(http, deadline_ms, err)) return err->code;
    *body = (kl_reader){.at = http->received.data, .left = http->received.size};
    return outcome(http, err);
}

kl_code kl_http_read_line(kl_http *http, uint64_t deadline_ms, kl_reader *line, kl_error *err) {
    kl_buf *received = &http->received;
    if (http->lent_bytes) {
        received->size -= http->lent_bytes;
        memmove(received->data, received->data + http->lent_bytes, received->size);
        http->lent_bytes = 0;
    }
    for (size_t searched = 0;;) {
        size_t fresh = received->size - searched;
        const uint8_t *end = fresh ? memchr(received->data + searched, '\n', fresh) : NULL;
        if (end) {
            *line = (kl_reader){.at = received->data, .left = (size_t)(end - received->data)};
            http->lent_bytes = line->left + 1;
            return KL_OK;
        }
        if (!http->running)
            return outcome(http, err) ? err->code : kl_fail(err, KL_EUNAVAILABLE, 0, "the reply ended");
        searched = received->size;
        if (advance(http, deadline_ms, err)) return err->code;
    }
}

void kl_http_header(const kl_http *http, const char *name, char *value, size_t capacity) {
    char start[64];
    int length = snprintf(start, sizeof start, "\n%s:", name);
    const char *line = strcasestr(kl_buf_text(&http->reply_headers), start),
               *text = line ? line + length : "";
    text += strspn(text, " \t");
    snprintf(value, capacity, "%.*s", (int)strcspn(text, "\r\n"), text);
}

uint64_t kl_http_moved_bytes(const kl_http *http) {
    curl_off_t sent = 0;
    curl_easy_getinfo(http->easy, CURLINFO_SIZE_UPLOAD_T, &sent);
    return (uint64_t)sent + http->received.size;
}

int kl_http_status(const kl_http *http) { return (int)info_of(http, CURLINFO_RESPONSE_CODE); }

bool kl_http_was_sent(const kl_http *http) { return info_of(http, CURLINFO_REQUEST_SIZE) > 0; }

uint64_t kl_http_retry_after_ms(const kl_http *http) {
    curl_off_t seconds = 0;
    curl_easy_getinfo(http->easy, CURLINFO_RETRY_AFTER, &seconds);
    return seconds > 0 ? (uint64_t)KL_MIN(seconds, INT32_MAX) * 1000 : 0;
}

bool kl_http_is_misconfigured(const kl_http *http) {
    switch (http->running ? CURLE_OK : http->result) {
    case CURLE_URL_MALFORMAT:
    case CURLE_UNSUPPORTED_PROTOCOL:
    case CURLE_PEER_FAILED_VERIFICATION:
    case CURLE_SSL_CERTPROBLEM:
    case CURLE_SSL_CACERT_BADFILE: return true;
    default: return false;
    }
}

/* libcurl has no code for a TLS alert from the peer, so OpenSSL's description of it is the only evidence. */
bool kl_http_certificate_was_refused(const kl_http *http) {
    const char *alert = http->running || !http->result ? NULL : strstr(http->problem, " alert ");
    return alert && (strstr(alert, "certificate") || strstr(alert, " ca"));
}

bool kl_http_peer_hung_up(const kl_http *http) {
    long os_errno = info_of(http, CURLINFO_OS_ERRNO);
    return http->result == CURLE_GOT_NOTHING ||
           (http->result && (os_errno == ECONNRESET || os_errno == EPIPE));
}

bool kl_http_is_complete(const kl_http *http) { return !http->running && http->result == CURLE_OK; }
bool kl_http_overflowed(const kl_http *http) { return http->overflowed; }
