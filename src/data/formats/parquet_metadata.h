/* parquet_metadata.h: a Parquet file's footer, as a flat list of columns, and the headers of its pages. The
 * numbers of the enums, and those of the fields in the code, are parquet.thrift's. */
#ifndef KL_DATA_FORMATS_PARQUET_METADATA_H
#define KL_DATA_FORMATS_PARQUET_METADATA_H

#include "base/util.h"
#include "data/formats/text.h"

typedef enum {
    KL_PARQUET_BOOLEAN,
    KL_PARQUET_INT32,
    KL_PARQUET_INT64,
    KL_PARQUET_INT96,
    KL_PARQUET_FLOAT,
    KL_PARQUET_DOUBLE,
    KL_PARQUET_BYTES,
    KL_PARQUET_FIXED_BYTES,
} kl_parquet_physical;

/* What a column's values stand for. */
typedef enum {
    KL_PARQUET_AS_STORED,
    KL_PARQUET_UNSIGNED,
    KL_PARQUET_DECIMAL,
    KL_PARQUET_DATE,
    KL_PARQUET_TIME,
    KL_PARQUET_TIMESTAMP,
    KL_PARQUET_UUID,
    KL_PARQUET_FLOAT16,
} kl_parquet_logical;

typedef struct {
    kl_parquet_physical physical;
    kl_parquet_logical logical;
    uint32_t width; /* The bytes of a value. It is 0 for booleans, and where each has its own length. */
    uint32_t scale; /* The decimal places of a decimal, or of a time's seconds. */
} kl_parquet_type;

typedef struct {
    char *name;             /* The fields of a struct have dotted names. */
    const char *unreadable; /* It is NULL, or says what the column is, such as "a map". */
    size_t leaf;            /* Its index among each row group's chunks. */
    kl_parquet_type type;
    /* These are definition levels: that of a value that is not null and, in a list, that of an item. */
    uint8_t value_level, item_level;
    bool is_list;
} kl_parquet_column;

/* One column's pages in one row group. */
typedef struct {
    uint64_t offset, size_bytes;
    uint64_t values; /* Nulls and empty lists count. */
    uint64_t codec;
    bool elsewhere; /* It is encrypted, or in another file. */
} kl_parquet_chunk;

/* Zeroed is empty. */
typedef struct {
    KL_LIST(kl_parquet_column) columns;
    size_t leaves;
    KL_LIST(uint64_t) group_rows;
    KL_LIST(kl_parquet_chunk) chunks; /* [row groups, leaves] */
} kl_parquet_footer;

/* The caller frees *out, also after a failure. The error does not name the file. */
kl_code kl_parquet_footer_parse(kl_text bytes, kl_parquet_footer *out, kl_error *err);
void kl_parquet_footer_free(kl_parquet_footer *footer);

enum { KL_PARQUET_DATA_PAGE, KL_PARQUET_INDEX_PAGE, KL_PARQUET_DICTIONARY_PAGE, KL_PARQUET_DATA_PAGE_V2 };

typedef struct {
    uint64_t type, unpacked_bytes, packed_bytes, values, encoding;
    uint64_t definition_encoding, repetition_encoding; /* Only version 1 has a choice. */
    uint64_t definition_bytes, repetition_bytes;       /* In version 2 these precede what is compressed. */
    bool compressed, has_crc;
    uint32_t crc;
} kl_parquet_page;

/* The reader fails if the header is damaged or incomplete. */
kl_parquet_page kl_parquet_page_parse(kl_reader *reader);

#endif
