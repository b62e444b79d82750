#include "data/formats/bucket_reader.h"

#include <stdlib.h>

#include "base/future.h"
#include "data/formats/bucket_files.h"

enum { END_BYTES = 64 << 10, PIECE_BYTES = 1 << 20, FIRST_AHEAD = 4, MOST_AHEAD = 24 };

typedef struct {
    kl_bucket_reader *reader;
    uint64_t offset;
    size_t size;
    kl_buf bytes;
    kl_future future;
} piece_fetch;

/* One request's worth of the plan. */
typedef struct {
    uint64_t offset;
    size_t size, unread;
    double due;         /* Its turn, plus how far into its range it lies. */
    piece_fetch *fetch; /* It is NULL before the request, and again once the piece has been read. */
    bool touched;
} piece;

struct kl_bucket_reader {
    const char *url, *key;
    bool for_records;
    kl_storage bucket;
    atomic_bool closing;
    kl_future opening;
    uint64_t size_bytes, version, position;
    kl_buf head, tail;

    pthread_mutex_t lock;  /* It guards the rest. */
    KL_LIST(piece) pieces; /* They are in the order of the file. */
    piece **by_due;
    size_t next_due, touched;
    size_t ahead; /* So many pieces have been requested, and not yet touched. */
};

static kl_code fetch(kl_bucket_reader *r, uint64_t offset, size_t size, kl_buf *out, kl_error *err) {
    size_t before = out->size;
    uint64_t size_bytes, version;
    if (kl_storage_get_versioned(&r->bucket, r->key, offset, size, out, &size_bytes, &version, err))
        return err->code;
    if (out->size - before == size && size_bytes == r->size_bytes && version == r->version) return KL_OK;
    return kl_fail(err, KL_EDATA, 0, "%s changed while it was read; wait until it is written", r->url);
}

static kl_code fetch_ends(void *context, kl_error *err) {
    kl_bucket_reader *r = context;
    if (kl_bucket_open(r->url, &r->bucket, &r->key, err)) return err->code;
    r->bucket.cancel = &r->closing;
    if (kl_storage_get_versioned(&r->bucket, r->key, 0, END_BYTES, &r->head, &r->size_bytes, &r->version,
                                 err))
        return err->code;
    uint64_t rest = r->size_bytes - r->head.size;
    if (!rest) return KL_OK;
    if (r->for_records && r->size_bytes <= PIECE_BYTES) return fetch(r, r->head.size, rest, &r->head, err);
    /* Of the formats, only Parquet is read from its end. */
    if (!kl_text_starts((kl_text){(const char *)r->head.data, r->head.size}, "PAR1")) return KL_OK;
    return fetch(r, r->size_bytes - END_BYTES, END_BYTES, &r->tail, err);
}

kl_bucket_reader *kl_bucket_reader_open(const char *url, bool for_records) {
    kl_bucket_reader *r = calloc(1, sizeof *r);
    if (!r) return NULL;
    r->url = url;
    r->for_records = for_records;
    pthread_mutex_init(&r->lock, NULL);
    kl_future_start(&r->opening, fetch_ends, r);
    return r;
}

kl_code kl_bucket_reader_size(kl_bucket_reader *r, uint64_t *size_bytes, kl_error *err) {
    kl_code rc = kl_future_wait(&r->opening, err);
    *size_bytes = r->size_bytes;
    return rc;
}

static void release(piece *p) {
    if (!p->fetch) return;
    kl_future_wait(&p->fetch->future, NULL);
    kl_buf_free(&p->fetch->bytes);
    free(p->fetch);
    p->fetch = NULL;
}

void kl_bucket_reader_close(kl_bucket_reader *r) {
    if (!r) return;
    r->closing = true;
    kl_future_wait(&r->opening, NULL);
    for (size_t i = 0; i < r->pieces.count; i++) release(&r->pieces.at[i]);
    free(r->pieces.at);
    free(r->by_due);
    kl_buf_free(&r->head);
    kl_buf_free(&r->tail);
    pthread_mutex_destroy(&r->lock);
    free(r);
}

/* ---- The plan ---- */

static int by_offset(const void *a, const void *b) {
    return KL_COMPARE(((const kl_planned_range *)a)->offset, ((const kl_planned_range *)b)->offset);
}

static int by_due(const void *left, const void *right) {
    const piece *a = *(piece *const *)left, *b = *(piece *const *)right;
    return a->due != b->due ? KL_COMPARE(a->due, b->due) : KL_COMPARE(a->offset, b->offset);
}

/* A short range shares a request with the one before it, if they touch. The head has been fetched already. */
static bool add_range(kl_bucket_reader *r, kl_planned_range range) {
    piece *last = r->pieces.count ? &r->pieces.at[r->pieces.count - 1] : NULL;
    uint64_t covered = last ? last->offset + last->size : r->head.size, end = range.offset + range.size_bytes;
    if (last && range.offset == covered && last->size + range.size_bytes <= PIECE_BYTES) {
        last->unread = last->size += range.size_bytes;
        last->due = KL_MIN(last->due, (double)range.turn);
        return true;
    }
    for (uint64_t at = KL_MAX(range.offset, covered); at < end; at += PIECE_BYTES) {
        size_t size = KL_MIN(end - at, PIECE_BYTES);
        double due = (double)range.turn + (double)(at - range.offset) / (double)range.size_bytes;
        if (!kl_list_push(&r->pieces, (piece){.offset = at, .size = size, .unread = size, .due = due}))
            return false;
    }
    return true;
}

kl_code kl_bucket_reader_plan(kl_bucket_reader *r, kl_planned_range *ranges, size_t count, kl_error *err) {
    if (count) qsort(ranges, count, sizeof *ranges, by_offset);
    for (size_t i = 0; i < count; i++)
        if (!add_range(r, ranges[i])) return kl_fail_memory(err);
    if (!(r->by_due = calloc(r->pieces.count + 1, sizeof(piece *)))) return kl_fail_memory(err);
    for (size_t i = 0; i < r->pieces.count; i++) r->by_due[i] = &r->pieces.at[i];
    qsort(r->by_due, r->pieces.count, sizeof(piece *), by_due);
    return KL_OK;
}

static kl_code fetch_piece(void *context, kl_error *err) {
    piece_fetch *f = context;
    return fetch(f->reader, f->offset, f->size, &f->bytes, err);
}

static void request(kl_bucket_reader *r, piece *p) {
    if (p->fetch || p->touched || !(p->fetch = calloc(1, sizeof *p->fetch))) return;
    *p->fetch = (piece_fetch){.reader = r, .offset = p->offset, .size = p->size};
    kl_future_start(&p->fetch->future, fetch_piece, p->fetch);
    r->ahead++;
}

/* The window grows with use, since many readers want only the first records. */
static void touch(kl_bucket_reader *r, piece *p) {
    if (p->touched) return;
    request(r, p);
    r->ahead -= p->fetch != NULL;
    p->touched = true;
    r->touched++;
    while (r->next_due < r->pieces.count && r->ahead < KL_MIN(FIRST_AHEAD * r->touched, MOST_AHEAD))
        request(r, r->by_due[r->next_due++]);
}

static int compare_place(const void *offset, const void *item) {
    const piece *p = item;
    uint64_t at = *(const uint64_t *)offset;
    return at < p->offset ? -1 : at >= p->offset + p->size;
}

/* Appends the first bytes of a range, at least one. */
static kl_code read_some(kl_bucket_reader *r, uint64_t offset, size_t size, kl_buf *out, kl_error *err) {
    uint64_t tail_at = r->size_bytes - r->tail.size;
    piece *p = r->by_due && r->pieces.count
                   ? bsearch(&offset, r->pieces.at, r->pieces.count, sizeof *p, compare_place)
                   : NULL;
    if (p) touch(r, p);
    if (p && p->fetch) {
        if (kl_future_wait(&p->fetch->future, err)) return err->code;
        size = KL_MIN(size, p->offset + p->size - offset);
        kl_write_bytes(out, p->fetch->bytes.data + (offset - p->offset), size);
        if (!(p->unread -= KL_MIN(size, p->unread))) release(p);
    } else if (offset < r->head.size) {
        kl_write_bytes(out, r->head.data + offset, KL_MIN(size, r->head.size - offset));
    } else if (offset >= tail_at && offset + size <= r->size_bytes) {
        kl_write_bytes(out, r->tail.data + (offset - tail_at), size);
    } else {
        return fetch(r, offset, size, out, err);
    }
    return out->failed ? kl_fail_memory(err) : KL_OK;
}

kl_code kl_bucket_reader_read(kl_bucket_reader *r, uint64_t offset, size_t size, kl_buf *out, kl_error *err) {
    kl_code rc = KL_OK;
    pthread_mutex_lock(&r->lock);
    for (size_t start = out->size, done = 0; !rc && done < size; done = out->size - start)
        rc = read_some(r, offset + done, size - done, out, err);
    pthread_mutex_unlock(&r->lock);
    return rc;
}

/* A caller that stays within the head, as one does to find the format, causes no further request. */
kl_code kl_bucket_reader_next(kl_bucket_reader *r, size_t most_bytes, kl_buf *out, kl_error *err) {
    bool in_head = r->position < r->head.size;
    if (!in_head && r->position < r->size_bytes && !r->by_due &&
        kl_bucket_reader_plan(r, &(kl_planned_range){.size_bytes = r->size_bytes}, 1, err))
        return err->code;
    size_t size = KL_MIN(most_bytes, (in_head ? r->head.size : r->size_bytes) - r->position);
    r->position += size;
    return kl_bucket_reader_read(r, r->position - size, size, out, err);
}
