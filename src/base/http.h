/* http.h: an HTTP client that has one request under way, and keeps its connections between requests.
 *
 * It uses no proxy unless it is told to, follows no redirect and raises no signal. One thread at a
 * time per client. Deadlines are on the clock of kl_now_ms. A failure of the network is KL_EUNAVAILABLE, with
 * a text that leaves it to the caller to name the server. */
#ifndef KL_BASE_HTTP_H
#define KL_BASE_HTTP_H

#include "base/codec.h"

/* By default this limits a whole reply, or the unread lines of a stream. */
enum { KL_HTTP_MAX_REPLY_BYTES = 16 << 20 };

typedef struct kl_http kl_http;

/* Every wait fails at once while cancel_fd is readable (-1: never). The caller owns *out, which is NULL on
 * failure. */
kl_code kl_http_open(int cancel_fd, kl_http **out, kl_error *err);
void kl_http_close(kl_http *http); /* accepts NULL */

/* PEM text, given as bytes or else as a file, which is read for each new connection. A zeroed one is absent.
 */
typedef struct {
    kl_span bytes;
    const char *file;
} kl_http_pem;

/* Settings for https:// URLs. If they are zeroed, the server is checked against the system's authorities. */
typedef struct {
    kl_http_pem authority; /* This is trusted in place of the system's authorities. */
    kl_http_pem certificate, key;
    const char *server_name; /* This name is asked for and checked in place of the URL's host. */
    bool insecure;           /* The server is not checked at all. */
} kl_http_tls;

/* Applies to later requests, and abandons the one under way. It copies its arguments. */
kl_code kl_http_set_tls(kl_http *http, const kl_http_tls *tls, kl_error *err);

/* This applies as kl_http_set_tls does. An empty URL means no proxy, and NULL the one that the
 * environment names, as in $https_proxy and $no_proxy. */
kl_code kl_http_set_proxy(kl_http *http, const char *url, kl_error *err);
/* By default, libcurl silently sends a request again if a reused connection closes before any reply. This
 * turns that off. */
void kl_http_never_resend(kl_http *http);

/* Begins a request, and abandons the one before it. `headers` ends with NULL, and `body` may be NULL. Copies
 * its arguments. */
kl_code kl_http_begin(kl_http *http, const char *method, const char *url, const char *const *headers,
                      const char *body, kl_error *err);
/* The same for a body of any bytes, which is borrowed until the request ends or is abandoned. There is no
 * body if its data is NULL. The reply may have up to limit_bytes. */
kl_code kl_http_begin_bytes(kl_http *http, const char *method, const char *url, const char *const *headers,
                            kl_span body, size_t limit_bytes, kl_error *err);
/* Ends the request under way, if there is one. */
void kl_http_abandon(kl_http *http);
/* Abandons the request, and gives its reply's bytes to the caller, whose buffer must be empty. */
void kl_http_take_reply(kl_http *http, kl_buf *body);

/* These wait for the status, for the whole body, or for the next line of an endless body. The bytes are valid
 * until the next call. At the deadline they return KL_EAGAIN, and the request goes on. */
kl_code kl_http_read_status(kl_http *http, uint64_t deadline_ms, kl_error *err);
kl_code kl_http_read_all(kl_http *http, uint64_t deadline_ms, kl_reader *body, kl_error *err);
kl_code kl_http_read_line(kl_http *http, uint64_t deadline_ms, kl_reader *line, kl_error *err);

/* Copies the value of a header of the reply, cut to fit. It is "" if there is no such header. */
void kl_http_header(const kl_http *http, const char *name, char *value, size_t capacity);
/* The bytes of both bodies that have crossed the network so far. */
uint64_t kl_http_moved_bytes(const kl_http *http);
int kl_http_status(const kl_http *http);              /* This is 0 until there is a reply. */
bool kl_http_was_sent(const kl_http *http);           /* Whether the server may have seen the request. */
uint64_t kl_http_retry_after_ms(const kl_http *http); /* This is 0 if the reply has no Retry-After. */
/* Whether the request failed for a reason that waiting does not cure: a certificate, a key or the URL. */
bool kl_http_is_misconfigured(const kl_http *http);
/* Whether the request failed because the server refused this client's certificate, or wanted one. */
bool kl_http_certificate_was_refused(const kl_http *http);
/* Whether the request failed because the server closed or reset the connection without a reply. */
bool kl_http_peer_hung_up(const kl_http *http);
bool kl_http_is_complete(const kl_http *http); /* Whether the reply has ended without an error. */
bool kl_http_overflowed(const kl_http *http);  /* Whether it failed because the reply was too large. */

#endif
