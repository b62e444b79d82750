/* convert.h: rewrites a data set as RecordIO shards, which read as the same records in the same order. */
#ifndef KL_DATA_DATASET_CONVERT_H
#define KL_DATA_DATASET_CONVERT_H

#include "base/fs.h"
#include "data/dataset/index_build.h"
#include "data/formats/recordio.h"

enum { KL_MOST_SHARDS = 99999 };

typedef struct {
    /* The shards are OUT-00000 and on or, if it is a folder, OUT/part-00000 and on. */
    const char *out;
    uint32_t shards;        /* 0 means one for each million records. */
    uint32_t chunk_records; /* It must be at least 1. A chunk also ends at 4 MiB. */
    kl_recordio_compressor compressor;
} kl_convert_options;

typedef struct {
    kl_index_build index_build;
    kl_path prefix;
    uint32_t shards;
} kl_converted;

/* Checks every record first, overwrites nothing, and writes all the shards or none (shard_writer.h). They are
 * no more widely readable than the input. Records that come from RecordIO are copied as they are, unless the
 * options name columns. The caller frees out->index_build, also after a failure. */
kl_code kl_convert(const kl_input *input, const kl_data_options *options, const kl_convert_options *to,
                   kl_converted *out, kl_error *err);

#endif
