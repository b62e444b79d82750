#include "data/dataset/segments.h"

#include <inttypes.h>
#include <stdlib.h>

#include "data/formats/binary_records.h"

enum { SEGMENT_BYTES = 4 << 20 };

static kl_path key_of(const kl_segment *segment) {
    return kl_path_of(".kilter-segments/%016" PRIx64, segment->hash);
}

uint64_t kl_segments_bytes(const kl_segments *segments) {
    const kl_segment *last = segments->count ? &segments->at[segments->count - 1] : NULL;
    return last ? last->offset + last->size_bytes : 0;
}

static bool append(kl_segments *segments, uint64_t size_bytes, uint64_t hash) {
    kl_segment segment = {kl_segments_bytes(segments), size_bytes, hash};
    return kl_list_push(segments, segment);
}

void kl_segments_encode(const kl_segments *segments, size_t first, kl_buf *out) {
    kl_write_u64(out, segments->count - first);
    for (size_t i = first; i < segments->count; i++) {
        kl_write_u32(out, (uint32_t)segments->at[i].size_bytes);
        kl_write_u64(out, segments->at[i].hash);
    }
}

bool kl_segments_decode(kl_reader *reader, kl_segments *segments) {
    for (uint64_t count = kl_read_u64(reader); count; count--) {
        uint32_t size_bytes = kl_read_u32(reader);
        if (!size_bytes || !append(segments, size_bytes, kl_read_u64(reader))) return false;
    }
    return !reader->failed;
}

static kl_code fail_damaged(const kl_storage *storage, const kl_segment *segment, kl_error *err) {
    return kl_fail(err, KL_ECORRUPT, 0, "%s is damaged or gone",
                   kl_storage_name(storage, key_of(segment).text).text);
}

static kl_code fetch(kl_storage *storage, const kl_segment *segment, uint64_t within, size_t size,
                     kl_buf *out, kl_error *err) {
    size_t before = out->size;
    kl_code rc = kl_storage_get_range(storage, key_of(segment).text, within, size, out, &(uint64_t){0}, err);
    return rc == KL_ENOTFOUND || (!rc && out->size - before != size) ? fail_damaged(storage, segment, err)
                                                                     : rc;
}

static int compare_place(const void *offset, const void *item) {
    const kl_segment *segment = item;
    uint64_t at = *(const uint64_t *)offset;
    return at < segment->offset ? -1 : at >= segment->offset + segment->size_bytes;
}

kl_code kl_segments_fetch(kl_storage *storage, const kl_segments *segments, uint64_t offset, size_t size,
                          kl_buf *out, kl_error *err) {
    for (uint64_t end = offset + size; offset < end;) {
        const kl_segment *segment =
            bsearch(&offset, segments->at, segments->count, sizeof *segment, compare_place);
        if (!segment) return kl_fail(err, KL_ECORRUPT, 0, "the index in %s is damaged", storage->url.text);
        size_t n = KL_MIN(end, segment->offset + segment->size_bytes) - offset;
        if (fetch(storage, segment, offset - segment->offset, n, out, err)) return err->code;
        offset += n;
    }
    return KL_OK;
}

/* ---- Streams ---- */

static kl_code upload(void *context, kl_error *err) {
    const kl_segment_transfer *t = context;
    return kl_storage_put(t->storage, key_of(&t->segment).text, t->bytes.data, t->bytes.size, KL_PUT_DURABLE,
                          err);
}

static kl_code download(void *context, kl_error *err) {
    kl_segment_transfer *t = context;
    t->bytes.size = 0;
    if (fetch(t->storage, &t->segment, 0, t->segment.size_bytes, &t->bytes, err)) return err->code;
    return kl_hash(t->bytes.data, t->bytes.size, 0) == t->segment.hash
               ? KL_OK
               : fail_damaged(t->storage, &t->segment, err);
}

static void start(kl_segment_stream *s, size_t index, kl_future_call *call) {
    kl_segment_transfer *t = &s->transfers[index % KL_SEGMENT_TRANSFERS];
    t->storage = s->storage;
    t->segment = s->segments->at[index];
    kl_future_start(&t->future, call, t);
}

static kl_code end_segment(kl_segment_stream *s, kl_error *err) {
    size_t index = s->segments->count;
    kl_segment_transfer *t = &s->transfers[index % KL_SEGMENT_TRANSFERS];
    if (kl_future_wait(&t->future, err)) return err->code;
    if (!append(s->segments, s->current.size, kl_hash(s->current.data, s->current.size, 0)))
        return kl_fail_memory(err);
    KL_SWAP(t->bytes, s->current);
    s->current.size = 0;
    start(s, index, upload);
    return KL_OK;
}

kl_code kl_segment_stream_write(kl_segment_stream *s, kl_text record, kl_error *err) {
    kl_write_u32(&s->current, (uint32_t)record.size);
    kl_write_bytes(&s->current, record.at, record.size);
    if (s->current.failed) return kl_fail_memory(err);
    return s->current.size < SEGMENT_BYTES ? KL_OK : end_segment(s, err);
}

kl_code kl_segment_stream_flush(kl_segment_stream *s, kl_error *err) {
    if (s->current.size && end_segment(s, err)) return err->code;
    for (size_t i = 0; i < KL_SEGMENT_TRANSFERS; i++)
        if (kl_future_wait(&s->transfers[i].future, err)) return err->code;
    return KL_OK;
}

kl_code kl_segment_stream_read(kl_segment_stream *s, kl_text *record, kl_error *err) {
    if (!s->rest.left && s->next < s->segments->count) {
        s->requested = KL_MAX(s->requested, s->next);
        while (s->requested < KL_MIN(s->next + KL_SEGMENT_TRANSFERS, s->segments->count))
            start(s, s->requested++, download);
        kl_segment_transfer *t = &s->transfers[s->next++ % KL_SEGMENT_TRANSFERS];
        if (kl_future_wait(&t->future, err)) return err->code;
        KL_SWAP(t->bytes, s->current);
        s->rest = (kl_reader){.at = s->current.data, .left = s->current.size};
    }
    *record = kl_read_text(&s->rest, kl_read_u32(&s->rest));
    return s->rest.failed
               ? kl_fail(err, KL_ECORRUPT, 0, "the records in %s are cut short", s->storage->url.text)
               : KL_OK;
}

void kl_segment_stream_close(kl_segment_stream *s) {
    for (size_t i = 0; i < KL_SEGMENT_TRANSFERS; i++) {
        kl_future_wait(&s->transfers[i].future, NULL);
        kl_buf_free(&s->transfers[i].bytes);
    }
    kl_buf_free(&s->current);
    *s = (kl_segment_stream){0};
}
