/* format.h: the one reader interface. A format cuts a file into blocks of whole records, in order, and parses
 * any block, on any thread, into rows of cells. What the cells mean is decided elsewhere. */
#ifndef KL_DATA_FORMATS_FORMAT_H
#define KL_DATA_FORMATS_FORMAT_H

#include "data/formats/decompress.h"
#include "data/formats/parse_number.h"
#include "data/schema/columns.h"

enum {
    KL_MAX_LINE_BYTES = 16 << 20,
    KL_MAX_RECORD_BYTES = 32 << 20,               /* of a binary format */
    KL_MAX_CELLS = KL_MAX_DENSE + KL_MAX_COLUMNS, /* in a row */
    KL_BLOCK_PADDING = 16,                        /* readable bytes after a block; the first is a newline */
};

typedef enum {
    KL_CELL_TEXT,   /* a number if it reads as one */
    KL_CELL_STRING, /* text, whatever it looks like */
    KL_CELL_INTEGER,
    KL_CELL_REAL,
    KL_CELL_PAIR,   /* a sparse entry */
    KL_CELL_PIXELS, /* `text` is an array of bytes */
} kl_cell_kind;

typedef struct {
    union {
        kl_text text;
        int64_t integer;
        double real;
        struct {
            uint64_t key;
            double value;
        } pair;
    };
    uint32_t column; /* among the row's names, or else the source's. The cells of one column are adjacent */
    kl_cell_kind kind;
} kl_cell;

/* One record. It borrows from its block, and is overwritten by the next parse. Zeroed is empty. */
typedef struct {
    KL_LIST(kl_cell) cells;
    KL_LIST(kl_text) names; /* where each record names its own columns */
    kl_text label_name;     /* where it says which of them is the label */
    kl_text bytes;          /* of a binary record */
    uint64_t line;          /* or record, from 0 at the start of the block */
    uint64_t offset;        /* in a binary file */
    uint32_t lost;          /* 0 if it is good; else how many records are bad, and `problem` says why */
    char problem[400];
    bool failed;                  /* out of memory */
    kl_buf scratch, nodes, stack; /* the parser's */
} kl_row;

typedef struct kl_source kl_source;

typedef struct {
    kl_source *source;
    kl_buf bytes;
    size_t at;      /* the next byte to parse */
    uint64_t lines; /* or records, parsed so far */
    bool last;      /* of its source */
} kl_input_block;

typedef struct {
    const char *name;
    bool binary;
    /* Reads what stands before the first record, and fills in the source. */
    kl_code (*open)(kl_source *, kl_error *);
    /* Appends whole records, of about settings->block_bytes, to an empty block, and sets `last`. */
    kl_code (*cut)(kl_source *, kl_input_block *, kl_error *);
    /* Parses the block's next record into an emptied row. False if there is none. It only reads the source.
     */
    bool (*parse)(const kl_source *, kl_input_block *, kl_row *);
} kl_format;

extern const kl_format kl_format_table, kl_format_libsvm, kl_format_idx, kl_format_tfrecord,
    kl_format_recordio;

typedef enum { KL_FIND_OUT, KL_YES, KL_NO } kl_answer;

/* What the user said, and what is known from other files. */
typedef struct {
    const kl_format *format; /* NULL: by content */
    char separator;          /* 0: by content; a space: any run of blanks */
    char decimal;            /* 0: by content */
    kl_answer header;
    bool criteo;
    bool not_blanks; /* the separator is found by content, but is one character */
    const char *label;
    size_t block_bytes;
    size_t block_records;        /* the most binary records in a block */
    const kl_columns *known;     /* may be NULL */
    const kl_names *known_names; /* of those, if they have names */
    bool known_kinds;            /* are settled, and so can tell a header from data */
} kl_read_settings;

/* How a table is written. */
typedef struct {
    char separator; /* a space: any run of blanks */
    uint32_t width;
} kl_dialect;

typedef enum { KL_PAYLOAD_OPAQUE, KL_PAYLOAD_EXAMPLE, KL_PAYLOAD_PICKLE } kl_payload;

struct kl_source {
    const char *path, *label_path; /* the second may be NULL */
    size_t file;                   /* its place among the files */
    const kl_read_settings *settings;
    const kl_format *format;
    kl_stream *stream, *label_stream; /* NULL after the last cut */

    bool empty;                /* of records, and so of columns */
    kl_strings names;          /* of the columns; none if each record names its own. One may be "" */
    bool positional;           /* the names are made up, so columns are matched by their places */
    int32_t label;             /* the column that is the label unless the user names one; -1: the last */
    bool unlabelled;           /* no column is */
    bool label_classes;        /* the label's numbers are names */
    uint32_t categorical_from; /* if not 0, so are those of this column and the ones after it */
    kl_mark mark;
    kl_buf how;    /* it is written, for a person */
    kl_buf remark; /* what a person should know beyond that */

    uint64_t lines_before; /* the first block */
    int32_t *binding;      /* for each name, its place among the data set's columns, or -1 */

    kl_dialect dialect;
    struct {
        uint8_t type, label_type;
        uint32_t width;
        uint64_t left;
    } idx;
    kl_payload payload;
    struct {
        kl_buf bytes;
        size_t at;
        uint64_t offset;
        uint64_t total_bytes; /* of this and those before it */
    } chunk;                  /* RecordIO's, unpacked */
};

/* Finds the format and opens it. Both paths and the settings must outlive the source. The caller owns *out,
 * which is NULL on failure. */
kl_code kl_source_open(const char *path, const char *label_path, const kl_read_settings *settings,
                       kl_source **out, kl_error *err);
void kl_source_close(kl_source *source); /* accepts NULL */
/* Overwrites a block with the source's next. It may hold no record. */
kl_code kl_source_cut(kl_source *source, kl_input_block *block, kl_error *err);
bool kl_block_parse(kl_input_block *block, kl_row *row);

/* Whether a file that starts so is of that format. 12 bytes are enough for the binary ones. */
bool kl_libsvm_matches(kl_text head);
bool kl_idx_matches(kl_text head);
bool kl_tfrecord_matches(kl_text head);
bool kl_recordio_matches(kl_text head);
/* Refuses, by name and with a remedy, a file that starts as one that is not read. */
kl_code kl_refuse_foreign(const char *path, kl_text head, kl_error *err);

/* Marks the row as bad, unless it is already. Gives false. */
bool kl_row_reject(kl_row *row, const char *fmt, ...) KL_PRINTF(2, 3);
bool kl_row_grow(kl_row *row);
void kl_row_free(kl_row *row);

/* False, with the row rejected, if there is no room. */
static inline bool kl_row_add(kl_row *row, kl_cell cell) {
    if ((row->cells.count == row->cells.capacity || row->cells.count == KL_MAX_CELLS) && !kl_row_grow(row))
        return false;
    row->cells.at[row->cells.count++] = cell;
    return true;
}

/* Starts the next column of a record that names its own. */
bool kl_row_add_name(kl_row *row, kl_text name);

/* How many cells from `first` on are of its column. */
static inline size_t kl_row_run(const kl_row *row, size_t first) {
    size_t end = first + 1;
    while (end < row->cells.count && row->cells.at[end].column == row->cells.at[first].column) end++;
    return end - first;
}

#endif
