/* segments.h: parsed records in a bucket. They are a stream in which each record follows its size as a u32,
 * so a chunk (cache_file.h) takes as many bytes there as in a file. The stream is cut between records into
 * objects of a few megabytes. Each is named by its hash, so any number of processes may write the same one.
 */
#ifndef KL_DATA_DATASET_SEGMENTS_H
#define KL_DATA_DATASET_SEGMENTS_H

#include "base/future.h"
#include "data/formats/text.h"
#include "storage/storage.h"

typedef struct {
    uint64_t offset, size_bytes, hash;
} kl_segment;

/* They are in the order of the stream. */
typedef KL_LIST(kl_segment) kl_segments;

uint64_t kl_segments_bytes(const kl_segments *segments);
void kl_segments_encode(const kl_segments *segments, size_t first, kl_buf *out);
/* Appends to the stream. False if the bytes are damaged, or if out of memory. */
bool kl_segments_decode(kl_reader *reader, kl_segments *segments);
/* Appends a range of the stream, unchecked. KL_ECORRUPT if it is not all there. Any thread may call it. */
kl_code kl_segments_fetch(kl_storage *storage, const kl_segments *segments, uint64_t offset, size_t size,
                          kl_buf *out, kl_error *err);

enum { KL_SEGMENT_TRANSFERS = 4 };

typedef struct {
    kl_storage *storage;
    kl_segment segment;
    kl_buf bytes;
    kl_future future;
} kl_segment_transfer;

/* Writes or reads segments in order, with several on their way at once. Set the first two fields, and zero
 * the rest. It must not move. */
typedef struct {
    kl_storage *storage;
    kl_segments *segments;
    size_t next;      /* A reader comes to this segment next. */
    size_t requested; /* It has asked for those before this one. */
    kl_buf current;
    kl_reader rest;
    kl_segment_transfer transfers[KL_SEGMENT_TRANSFERS];
} kl_segment_stream;

/* Appends a record to the stream. */
kl_code kl_segment_stream_write(kl_segment_stream *stream, kl_text record, kl_error *err);
/* Ends the segment, and waits until all are stored. */
kl_code kl_segment_stream_flush(kl_segment_stream *stream, kl_error *err);
/* Borrows the next record until the next call. KL_ECORRUPT if there is none, or if its segment is damaged. */
kl_code kl_segment_stream_read(kl_segment_stream *stream, kl_text *record, kl_error *err);
void kl_segment_stream_close(kl_segment_stream *stream);

#endif
