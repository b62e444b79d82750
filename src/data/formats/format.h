/* format.h: what a file format implements. A format cuts a file into blocks of whole records, in order, and
 * parses any block, on any thread, into rows. format_list.h lists the formats, and file_reader.h drives them.
 */
#ifndef KL_DATA_FORMATS_FORMAT_H
#define KL_DATA_FORMATS_FORMAT_H

#include "data/formats/decompress.h"
#include "data/formats/parse_number.h"
#include "data/formats/row.h"

enum {
    KL_MAX_LINE_BYTES = 16 << 20,
    KL_MAX_RECORD_BYTES = 32 << 20, /* The limit for a record of a binary format. */
    KL_BLOCK_PADDING = 16, /* This many newlines follow a block, so a parser may read past its end. */
};

typedef struct kl_source kl_source;

typedef struct {
    kl_source *source;
    kl_buf bytes;
    size_t at;            /* The next byte to parse. */
    uint64_t lines;       /* The lines or records parsed so far. */
    uint64_t non_records; /* The comments, rules, repeated headers and rows of bare separators among them. */
    bool last;            /* The source has no more blocks. */
    bool not_utf8;        /* It is text, and some of it is not UTF-8. */
} kl_input_block;

typedef struct {
    const char *name;
    bool binary;
    bool tabular;         /* Each row has exactly one KL_CELL_TEXT for each column. */
    bool columnar;        /* Its blocks are laid out as column_block.h says. */
    bool separate_labels; /* The labels are in a second file, which --label names. */
    size_t state_bytes;   /* The size of the format's private source->state, which starts zeroed. */
    /* Says whether a file that starts with `head` has this format. A binary format must need no more than
     * KL_MAGIC_BYTES. It is NULL only for tables, which are what any other text is taken for. */
    bool (*matches)(kl_text head);
    /* Reads what precedes the first record, and describes the columns in the source. */
    kl_code (*open)(kl_source *, kl_error *);
    /* Appends whole records, about settings->block_bytes of them, to an empty block, and sets `last`. */
    kl_code (*cut)(kl_source *, kl_input_block *, kl_error *);
    /* Parses the block's next record into an emptied row, and returns false if there is none. It runs while
     * another thread cuts, so it may read only what `open` and the first `cut` have set. */
    bool (*parse)(const kl_source *, kl_input_block *, kl_row *);
    /* Releases what the state owns. It is called once, after the last `cut` or when reading is abandoned, and
     * blocks may still be parsed afterwards. It may be NULL. */
    void (*release)(kl_source *);
} kl_format;

enum { KL_MAGIC_BYTES = 12 };

typedef enum { KL_HEADER_DETECT, KL_HEADER_YES, KL_HEADER_NO } kl_header_option;

/* The columns that earlier files or a trained model have, which help to tell a table's header from its first
 * record. It is zeroed if none are known. */
typedef struct {
    size_t count;
    const kl_names *names; /* It is NULL if the columns only have numbers. */
    bool settled;          /* The columns' kinds are final. The fields below count only then. */
    bool has_numbers;
    bool (*is_category)(const void *columns, size_t column, kl_text cell);
    bool (*is_ignored)(const void *columns, size_t column);
    const void *columns;
    const kl_names *kept; /* These are read whether or not the model uses them. It may be NULL. */
} kl_known_columns;

typedef struct {
    const kl_format *format; /* NULL means that it is detected. */
    char separator;          /* 0 means that it is detected, and a space means any run of blanks. */
    char decimal;            /* 0 means that it is detected. */
    kl_header_option header;
    bool criteo;
    bool not_blanks;      /* The separator is detected, but cannot be a run of blanks. */
    const char *encoding; /* iconv's name for that of text files. NULL means UTF-8. */
    const char *label;
    const char *ignore; /* As --ignore has it. A format need not read those columns. */
    bool format_1;      /* It stands for first_file_columns in kl_data_options. */
    bool every_row;     /* A table's row of the right width is a record even if all its cells are empty. */
    bool prompt;        /* When a pipe of text pauses, the lines so far make a block. */
    uint32_t threads;   /* The most that a `cut` may use. 0 means 1. */
    size_t block_bytes;
    size_t block_records; /* The most binary records in a block. */
    kl_known_columns known;
} kl_read_settings;

#define KL_WEIGHT_COLUMN "weight"

typedef struct {
    char *name;    /* It is owned, and the same allocation holds the value. */
    kl_text value; /* It is padded as a block is. */
} kl_added_column;

/* One file that is being read. */
struct kl_source {
    const char *path;
    const char *label_path; /* It is NULL unless the labels are in a file of their own. */
    size_t file;            /* Its index among the input's files. */
    const kl_read_settings *settings;
    const kl_format *format;
    kl_stream *stream; /* It is NULL after the last cut. */
    void *state;       /* Only the format knows what this holds. */

    /* The format describes the file in these fields. */
    bool empty;                /* The file has no records, and so no columns. */
    kl_strings names;          /* There are none if each record names its own columns. A name may be "". */
    bool positional;           /* The names are made up, so columns are matched by position. */
    bool unordered;            /* The order of a record's columns means nothing. */
    int32_t label;             /* The label's column unless the user names one; -1 means the last. */
    bool unlabelled;           /* No column is the label by default. */
    bool label_classes;        /* The label's numbers are classes, not amounts. */
    uint32_t categorical_from; /* If it is not 0, the columns from this one on hold categories. */
    uint32_t sparse_from;      /* If it is not 0, the columns from this one on hold sparse pairs. */
    bool weighted; /* The column KL_WEIGHT_COLUMN, where a record has it, is the record's weight. */
    kl_mark mark;
    uint64_t lines_before; /* The lines that precede the first block. */
    kl_buf how;            /* The format in words, such as "gzip CSV, with a header". */
    kl_buf remark;         /* Anything else that the user should know about the file. */

    /* Columns that are not in the file, and have one value in all its records (added_columns.h). Their names
     * are the last of `names`, if there are any. */
    KL_LIST(kl_added_column) added;

    /* kl_encoding_bind sets, for each name, its index among the data set's columns, or -1. */
    int32_t *binding;
    int32_t *kept; /* Likewise its index among the kept columns (schema/kept_cells.h), if there are any. */
};

/* Adds a clause to the source's remark. */
#define kl_source_remark(source, ...)                                                                        \
    (kl_buf_printf(&(source)->remark, "%s", (source)->remark.size ? "; " : ""),                              \
     kl_buf_printf(&(source)->remark, __VA_ARGS__))

#endif
