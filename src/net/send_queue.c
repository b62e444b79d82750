#include "net/send_queue.h"

#include <stdlib.h>
#include <string.h>

enum {
    BATCH_BYTES = 256 << 10,
    BATCHES_AT_ONCE = 16, /* After these, other connections get their turn. */
    MOST_COPIED_BYTES = 4 * KL_MAX_HEAD_BYTES,
};

/* One allocation holds this, then the owners of the buffers, then the bytes of the first buffer. */
typedef struct kl_write {
    uv_write_t request; /* It comes first, so that a request can be cast to its write. */
    STAILQ_ENTRY(kl_write) entry;
    size_t own_bytes, count, next;
    kl_blob **owners;
    uv_buf_t bufs[];
} kl_write;

/* The first buffer has room for `copied_bytes`, and the others point into the body. */
static int new_write(kl_send_queue *queue, size_t copied_bytes, const kl_pieces *body, kl_write **out) {
    size_t count = 1 + (body ? body->count : 0);
    size_t own_bytes = sizeof(kl_write) + count * (sizeof(uv_buf_t) + sizeof(kl_blob *)) + copied_bytes;
    if (queue->copied_bytes > MOST_COPIED_BYTES) return ENOBUFS;
    kl_write *w = *out = malloc(own_bytes);
    if (!w) return ENOMEM;
    *w = (kl_write){.own_bytes = own_bytes, .count = count, .owners = (kl_blob **)&w->bufs[count]};
    w->bufs[0] = (uv_buf_t){.base = (char *)&w->owners[count], .len = copied_bytes};
    for (size_t i = 1; i < count; i++) {
        w->owners[i] = kl_blob_keep(body->at[i - 1].owner);
        w->bufs[i] = (uv_buf_t){.base = body->at[i - 1].data, .len = body->at[i - 1].size};
    }
    queue->copied_bytes += own_bytes;
    return 0;
}

static void free_write(kl_send_queue *queue, kl_write *w) {
    for (size_t i = 1; i < w->count; i++) kl_blob_release(w->owners[i]);
    queue->copied_bytes -= w->own_bytes;
    free(w);
}

static void on_written(uv_write_t *request, int status) {
    kl_send_queue *queue = request->data;
    free_write(queue, (kl_write *)request);
    queue->on_written(queue->stream->data, status);
}

static void on_flushed(uv_write_t *request, int status) {
    ((kl_send_queue *)request->data)->flushing = false;
    on_written(request, status);
}

static int hand_to_libuv(kl_send_queue *queue, kl_write *w, uv_write_cb done) {
    w->request.data = queue;
    int status =
        uv_write(&w->request, queue->stream, w->bufs + w->next, (unsigned)(w->count - w->next), done);
    if (status) free_write(queue, w);
    queue->queued_bytes = uv_stream_get_write_queue_size(queue->stream);
    return -status;
}

/* Whatever the socket does not take `at_once` is copied, since `output` is needed for other connections. */
static int flush(kl_send_queue *queue, bool at_once) {
    uv_buf_t buf = {.base = (char *)queue->output->data, .len = queue->output->size};
    queue->output->size = 0;
    if (queue->output->failed) {
        kl_buf_free(queue->output);
        return ENOMEM;
    }
    if (!buf.len || uv_is_closing((uv_handle_t *)queue->stream)) return 0;
    int sent = at_once ? uv_try_write(queue->stream, &buf, 1) : 0;
    if (sent == UV_EAGAIN) sent = 0;
    if (sent < 0) return kl_write_failure(sent);
    if ((size_t)sent == buf.len) return 0;
    kl_write *w;
    int cause = new_write(queue, buf.len - (size_t)sent, NULL, &w);
    if (cause) return cause;
    memcpy(w->bufs[0].base, buf.base + sent, w->bufs[0].len);
    queue->flushing = true;
    return hand_to_libuv(queue, w, on_flushed);
}

int kl_send_queue_flush(kl_send_queue *queue) { return flush(queue, true); }

static kl_write *take_first(kl_send_queue *queue) {
    kl_write *w = STAILQ_FIRST(&queue->waiting);
    STAILQ_REMOVE_HEAD(&queue->waiting, entry);
    for (size_t i = w->next; i < w->count; i++) queue->waiting_bytes -= w->bufs[i].len;
    return w;
}

static int write_encrypted(kl_send_queue *queue, kl_tls *tls, bool at_once) {
    for (kl_write *w; queue->output->size < BATCH_BYTES && (w = STAILQ_FIRST(&queue->waiting));) {
        uv_buf_t *buf = &w->bufs[w->next];
        size_t n = KL_MIN(buf->len, BATCH_BYTES / 4);
        if (n && !kl_tls_write(tls, (kl_span){(uint8_t *)buf->base, n}, queue->output)) {
            kl_buf_free(queue->output);
            return EBADMSG;
        }
        *buf = (uv_buf_t){.base = buf->base + n, .len = buf->len - n};
        queue->waiting_bytes -= n;
        if (!buf->len && ++w->next == w->count) free_write(queue, take_first(queue));
    }
    return flush(queue, at_once);
}

/* A frame that the socket takes at once needs no callback, which saves a turn of the loop. */
static int write_plain(kl_send_queue *queue, kl_write *w) {
    int sent = uv_try_write(queue->stream, w->bufs, (unsigned)w->count);
    for (size_t left = (size_t)KL_MAX(sent, 0); left;) {
        uv_buf_t *buf = &w->bufs[w->next];
        size_t n = KL_MIN(left, buf->len);
        *buf = (uv_buf_t){.base = buf->base + n, .len = buf->len - n};
        left -= n;
        w->next += !buf->len;
    }
    if (w->next < w->count) return hand_to_libuv(queue, w, on_written);
    free_write(queue, w);
    return 0;
}

int kl_send_queue_write(kl_send_queue *queue, kl_tls *tls) {
    int cause = 0;
    for (int batches = 0; !cause && !STAILQ_EMPTY(&queue->waiting) && !(tls && queue->flushing); batches++)
        cause = tls ? write_encrypted(queue, tls, batches < BATCHES_AT_ONCE)
                    : write_plain(queue, take_first(queue));
    return cause;
}

int kl_send_queue_add(kl_send_queue *queue, size_t front_bytes, const kl_pieces *body, uint8_t **front) {
    kl_write *w;
    int cause = new_write(queue, front_bytes, body, &w);
    if (cause) return cause;
    STAILQ_INSERT_TAIL(&queue->waiting, w, entry);
    queue->waiting_bytes += front_bytes + kl_pieces_size(body);
    *front = (uint8_t *)w->bufs[0].base;
    return 0;
}

void kl_send_queue_clear(kl_send_queue *queue) {
    while (!STAILQ_EMPTY(&queue->waiting)) free_write(queue, take_first(queue));
}
