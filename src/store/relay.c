/* relay.c: a read-only store that polls another machine's store through relay_server.c. `GET /?key=KEY`
 * returns the revision as a u64, followed by the value. */
#include <stdlib.h>

#include "base/clock.h"
#include "base/fs.h"
#include "base/http.h"
#include "net/address.h"
#include "store/backend.h"

enum { CALL_MS = 3000, POLL_MS = 250 };

typedef struct {
    kl_http *http;
    kl_address_text address;
} relay;

static kl_code get(kl_store *store, const char *key, kl_buf *value, kl_revision *revision, kl_error *err) {
    relay *self = store->state;
    kl_reader body;
    if (kl_http_begin(self->http, "GET", kl_path_of("http://%s/?key=%s", self->address.text, key).text,
                      (const char *[]){NULL}, NULL, err) ||
        kl_http_read_all(self->http, kl_now_ms() + CALL_MS, &body, err))
        return kl_fail(err, KL_EUNAVAILABLE, 0, "the relay of the job's store, at %s: %s", self->address.text,
                       err->text);
    kl_revision found = kl_read_u64(&body);
    if (kl_http_status(self->http) != 200 || body.failed)
        return kl_fail(err, KL_EUNAVAILABLE, 0, "%s does not relay a store (HTTP %d)", self->address.text,
                       kl_http_status(self->http));
    *revision = found;
    if (body.left) kl_write_bytes(value, body.at, body.left);
    return KL_OK;
}

static kl_code watch(kl_store *store, const char *key, kl_revision revision, uint64_t deadline_ms,
                     kl_error *err) {
    for (;;) {
        kl_buf value = {0};
        kl_revision found = 0;
        kl_code rc = get(store, key, &value, &found, err);
        kl_buf_free(&value);
        uint64_t now_ms = kl_now_ms();
        if (rc || found != revision) return rc;
        if (now_ms >= deadline_ms) return kl_fail(err, KL_EAGAIN, 0, "'%s' has not changed", key);
        if (kl_store_wait(store, -1, KL_MIN(POLL_MS, deadline_ms - now_ms), err)) return err->code;
    }
}

static void close_relay(kl_store *store) {
    kl_http_close(((relay *)store->state)->http);
    free(store->state);
}

kl_code kl_relay_attach(kl_store *store, const char *location, const char *name, kl_error *err) {
    static const kl_backend backend = {.get = get, .watch = watch, .close = close_relay};
    (void)name;
    kl_address address;
    if (kl_address_parse(location, &address, err)) return err->code;
    relay *self = calloc(1, sizeof *self);
    if (!self) return kl_fail_memory(err);
    store->backend = &backend;
    store->state = self;
    self->address = kl_address_format(&address);
    return kl_http_open(store->interrupt_fd, &self->http, err);
}
