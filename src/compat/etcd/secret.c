#include "compat/etcd/secret.h"

#include <stdlib.h>
#include <string.h>

#include "base/thread.h"

#define SECRET_KEY "secret"

enum { WATCH_MS = 2000, RETRY_MS = 200 };

struct kl_shared_secret {
    kl_loop *loop;
    kl_store *store;
    kl_buf text; /* This is the last secret that etcd had, or else the one to offer it. */
    kl_revision revision;
    kl_thread thread;
};

static kl_code read_access(kl_span text, kl_access *out, kl_error *err) {
    uint8_t id[KL_KEY_BYTES];
    if (kl_access_from_environment(out, err)) return err->code;
    if (!out->has_secret && kl_access_set_secret(out, text, err))
        return kl_wrap(err, "/" SECRET_KEY " in etcd");
    if (!kl_key_derive(text, "kilter job", (kl_span){0}, id)) return kl_fail_memory(err);
    memcpy(&out->job_id, id, sizeof out->job_id);
    return KL_OK;
}

kl_code kl_shared_secret_look_up(kl_store *store, kl_access *out, kl_error *err) {
    kl_buf text = {0};
    kl_revision revision;
    kl_code rc = kl_store_get(store, SECRET_KEY, &text, &revision, err);
    if (!rc)
        rc = revision ? read_access(kl_span_of(&text), out, err)
                      : kl_fail(err, KL_EAGAIN, 0, "no server has written /" SECRET_KEY " to etcd");
    kl_buf_free(&text);
    return rc;
}

static kl_code prepare(kl_shared_secret *self, const char *endpoints, kl_error *err) {
    kl_access access;
    char drawn[KL_SECRET_TEXT_BYTES];
    if (kl_access_from_environment(&access, err) || kl_store_open_endpoints(endpoints, &self->store, err) ||
        kl_secret_draw(drawn, err))
        return err->code;
    kl_buf_printf(&self->text, "%s", drawn);
    return self->text.failed ? kl_fail_memory(err) : KL_OK;
}

kl_code kl_shared_secret_open(const char *endpoints, kl_loop *loop, kl_shared_secret **out, kl_error *err) {
    kl_shared_secret *self = *out = calloc(1, sizeof *self);
    if (!self) return kl_fail_memory(err);
    self->loop = loop;
    if (!prepare(self, endpoints, err)) return KL_OK;
    kl_shared_secret_close(self);
    *out = NULL;
    return kl_error_code(err);
}

void kl_shared_secret_close(kl_shared_secret *self) {
    if (!self) return;
    kl_thread_tell_to_stop(&self->thread);
    if (self->store) kl_store_interrupt(self->store);
    kl_thread_join(&self->thread);
    kl_store_close(self->store);
    kl_buf_free(&self->text);
    free(self);
}

static kl_code agree(kl_shared_secret *self, kl_error *err) {
    kl_buf stored = {0};
    kl_code rc;
    do {
        rc = kl_store_get(self->store, SECRET_KEY, &stored, &self->revision, err);
        if (rc) break;
        if (self->revision)
            KL_SWAP(self->text, stored);
        else
            rc = kl_store_swap(self->store, NULL, SECRET_KEY, (char *)self->text.data, 0, &self->revision,
                               err);
    } while (rc == KL_ECONFLICT);
    kl_buf_free(&stored);
    kl_access access;
    if (!rc) rc = read_access(kl_span_of(&self->text), &access, err);
    if (!rc) kl_loop_set_access(self->loop, &access);
    return rc;
}

/* A wiped etcd may give another secret the same revision, so the watch is short. */
static void *keep(void *context) {
    kl_shared_secret *self = context;
    kl_error ignored; /* The server's lock already logs an outage of etcd. */
    while (kl_thread_rest(&self->thread, RETRY_MS))
        if (!agree(self, &ignored))
            kl_store_watch(self->store, SECRET_KEY, self->revision, WATCH_MS, &ignored);
    return NULL;
}

kl_code kl_shared_secret_settle(kl_shared_secret *self, kl_error *err) {
    if (self->thread.started) return KL_OK;
    return agree(self, err) ? err->code : kl_thread_start(&self->thread, keep, self, err);
}
