/* send_queue.c: what a connection writes. A plain body goes to the kernel from where it lies. With TLS it is
 * encrypted a batch at a time, as the socket takes it, so a frame of any size needs one batch of memory. */
#include <stdlib.h>
#include <string.h>

#include "net/loop_state.h"

enum {
    BATCH_BYTES = 256 << 10,
    BATCHES_AT_ONCE = 16, /* before other connections get their turn */
    MOST_COPIED_BYTES = 4 * KL_MAX_HEAD_BYTES,
};

struct kl_writing {
    uv_write_t request; /* first, so that a request is its writing */
    STAILQ_ENTRY(kl_writing) entry;
    size_t own_bytes, count, next;
    kl_blob **owners;
    uv_buf_t bufs[]; /* then the owners, then the bytes of the first */
};

/* The first buffer has room for `copied_bytes`; the others are the body's. NULL if the connection has ended.
 */
static kl_writing *new_writing(kl_connection *c, size_t copied_bytes, const kl_pieces *body) {
    size_t count = 1 + (body ? body->count : 0);
    size_t own_bytes = sizeof(kl_writing) + count * (sizeof(uv_buf_t) + sizeof(kl_blob *)) + copied_bytes;
    if (c->copied_bytes > MOST_COPIED_BYTES) kl_connection_end(c, ENOBUFS);
    kl_writing *w = c->stage == KL_ENDED ? NULL : malloc(own_bytes);
    if (!w) {
        kl_connection_end(c, ENOMEM);
        return NULL;
    }
    *w = (kl_writing){.own_bytes = own_bytes, .count = count, .owners = (kl_blob **)&w->bufs[count]};
    w->bufs[0] = (uv_buf_t){.base = (char *)&w->owners[count], .len = copied_bytes};
    for (size_t i = 1; i < count; i++) {
        w->owners[i] = kl_blob_keep(body->at[i - 1].owner);
        w->bufs[i] = (uv_buf_t){.base = body->at[i - 1].data, .len = body->at[i - 1].size};
    }
    c->copied_bytes += own_bytes;
    return w;
}

static void free_writing(kl_connection *c, kl_writing *w) {
    for (size_t i = 1; i < w->count; i++) kl_blob_release(w->owners[i]);
    c->copied_bytes -= w->own_bytes;
    free(w);
}

/* A peer that hung up may have said why first: leave it to the reader to find the end. */
static void take_status(kl_connection *c, int status) {
    if (status && status != UV_EPIPE && status != UV_ECONNRESET) kl_connection_end(c, -status);
}

static void on_written(uv_write_t *request, int status) {
    kl_connection *c = request->handle->data;
    free_writing(c, (kl_writing *)request);
    take_status(c, status);
    kl_connection_pace(c);
}

static void on_flushed(uv_write_t *request, int status) {
    kl_connection *c = request->handle->data;
    c->flushing = false;
    if (!status) c->conn.moved_us = c->loop->io.now_us;
    on_written(request, status);
    kl_connection_send_waiting(c);
    kl_connection_pace(c);
}

static void hand_to_libuv(kl_connection *c, kl_writing *w, uv_write_cb written) {
    int status = uv_write(&w->request, (uv_stream_t *)&c->tcp, w->bufs + w->next,
                          (unsigned)(w->count - w->next), written);
    if (status) {
        free_writing(c, w);
        kl_connection_end(c, -status);
    }
    c->queued_bytes = uv_stream_get_write_queue_size((uv_stream_t *)&c->tcp);
}

/* What the socket does not take `at_once` is copied, and the connection is flushing until that has left. */
static void flush(kl_connection *c, bool at_once) {
    kl_buf *output = &c->loop->output;
    uv_buf_t buf = {.base = (char *)output->data, .len = output->size};
    output->size = 0;
    if (output->failed) {
        kl_buf_free(output);
        kl_connection_end(c, ENOMEM);
    }
    if (!buf.len || c->stage == KL_ENDED) return;
    int sent = at_once ? uv_try_write((uv_stream_t *)&c->tcp, &buf, 1) : 0;
    if (sent == UV_EAGAIN) sent = 0;
    if (sent < 0) take_status(c, sent);
    kl_writing *w = sent < 0 || (size_t)sent == buf.len ? NULL : new_writing(c, buf.len - (size_t)sent, NULL);
    if (!w) return;
    memcpy(w->bufs[0].base, buf.base + sent, w->bufs[0].len);
    c->flushing = true;
    hand_to_libuv(c, w, on_flushed);
}

void kl_connection_flush(kl_connection *c) { flush(c, true); }

static kl_writing *take_first(kl_connection *c) {
    kl_writing *w = STAILQ_FIRST(&c->waiting);
    STAILQ_REMOVE_HEAD(&c->waiting, entry);
    for (size_t i = w->next; i < w->count; i++) c->waiting_bytes -= w->bufs[i].len;
    return w;
}

static void encrypt_batch(kl_connection *c) {
    kl_buf *output = &c->loop->output;
    for (kl_writing *w; output->size < BATCH_BYTES && (w = STAILQ_FIRST(&c->waiting));) {
        uv_buf_t *buf = &w->bufs[w->next];
        size_t n = KL_MIN(buf->len, BATCH_BYTES / 4);
        if (n && !kl_tls_write(c->tls, (kl_span){(uint8_t *)buf->base, n}, output)) {
            kl_connection_end(c, EBADMSG);
            return;
        }
        *buf = (uv_buf_t){.base = buf->base + n, .len = buf->len - n};
        c->waiting_bytes -= n;
        if (!buf->len && ++w->next == w->count) free_writing(c, take_first(c));
    }
}

/* What the socket takes at once needs no callback, and so no other turn of the loop. */
static void write_plain(kl_connection *c, kl_writing *w) {
    int sent = uv_try_write((uv_stream_t *)&c->tcp, w->bufs, (unsigned)w->count);
    for (size_t left = (size_t)KL_MAX(sent, 0); left;) {
        uv_buf_t *buf = &w->bufs[w->next];
        size_t n = KL_MIN(left, buf->len);
        *buf = (uv_buf_t){.base = buf->base + n, .len = buf->len - n};
        left -= n;
        w->next += !buf->len;
    }
    if (w->next == w->count)
        free_writing(c, w);
    else
        hand_to_libuv(c, w, on_written);
}

void kl_connection_send_waiting(kl_connection *c) {
    for (int batches = 0; c->stage == KL_PROVED && !STAILQ_EMPTY(&c->waiting); batches++) {
        if (!c->tls) {
            write_plain(c, take_first(c));
            continue;
        }
        if (c->flushing) return;
        encrypt_batch(c);
        flush(c, batches < BATCHES_AT_ONCE);
    }
}

void kl_connection_drop_waiting(kl_connection *c) {
    while (!STAILQ_EMPTY(&c->waiting)) free_writing(c, take_first(c));
}

void kl_connection_send(kl_io *io, kl_conn *conn, kl_span head, const kl_pieces *body) {
    (void)io;
    kl_connection *c = (kl_connection *)conn;
    kl_buf *note = &c->loop->note;
    kl_loop_note_activity(c->loop);
    if (note->failed) kl_buf_free(note);
    note->size = 0;
    bool lent = c->stage == KL_PROVED && kl_shm_transport_lend(c->lender, body, note);
    size_t note_bytes = lent ? note->size : 0;
    if (lent) body = NULL;
    kl_writing *w = new_writing(c, KL_FRAME_PREFIX_BYTES + head.size + note_bytes, body);
    if (!w) return;
    uint64_t body_bytes = kl_pieces_size(body);
    uint8_t *front = (uint8_t *)w->bufs[0].base;
    kl_frame_prefix(front, head.size, lent ? note_bytes : body_bytes, lent);
    memcpy(front + KL_FRAME_PREFIX_BYTES, head.data, head.size);
    if (lent) memcpy(front + KL_FRAME_PREFIX_BYTES + head.size, note->data, note_bytes);
    STAILQ_INSERT_TAIL(&c->waiting, w, entry);
    c->waiting_bytes += w->bufs[0].len + body_bytes;
    kl_connection_send_waiting(c);
}
