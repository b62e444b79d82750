/* recordio_index.h: RecordIO files as a list of chunks, each of which can be read alone. No file stays open,
 * so a list also works in a forked child. */
#ifndef KL_DATA_FORMATS_RECORDIO_INDEX_H
#define KL_DATA_FORMATS_RECORDIO_INDEX_H

#include "base/bytes.h"
#include "base/util.h"

typedef struct {
    uint64_t offset;
    size_t file;
} kl_recordio_chunk;

/* Zeroed is empty. */
typedef struct {
    kl_strings files;
    KL_LIST(kl_recordio_chunk) list;
} kl_recordio_index;

/* Adds the chunks of the files that the patterns name, in order, from their headers alone. A pattern that
 * matches nothing is logged; it is an error if all do. */
kl_code kl_recordio_index_index(const char *const *patterns, size_t count, const kl_log *log,
                                kl_recordio_index *chunks, kl_error *err);
void kl_recordio_index_free(kl_recordio_index *chunks);

/* Replaces `records` with a chunk's verified records, each a u32 length and that many bytes. */
kl_code kl_recordio_index_read(const kl_recordio_index *chunks, size_t index, kl_buf *records, kl_error *err);

/* The first serialises part of the list. The second adds such a part to `chunks`, and returns false if it is
 * malformed or memory runs out. */
void kl_recordio_index_encode(const kl_recordio_index *chunks, size_t first, size_t count, kl_buf *out);
bool kl_recordio_index_decode(kl_reader *in, kl_recordio_index *chunks);

#endif
