/* row.h: one parsed record as a row of cells, which is what every format produces. What the cells mean is
 * decided in data/schema. */
#ifndef KL_DATA_FORMATS_ROW_H
#define KL_DATA_FORMATS_ROW_H

#include "base/util.h"
#include "data/formats/text.h"

enum {
    KL_MAX_COLUMNS = 1 << 17,
    KL_MAX_DENSE = 1 << 20, /* The most dense numbers in a record. */
    KL_MAX_CELLS = KL_MAX_DENSE + KL_MAX_COLUMNS,
};

#define KL_NO_OFFSET UINT64_MAX

typedef enum {
    KL_CELL_TEXT,   /* It is a number if it reads as one. */
    KL_CELL_STRING, /* It is text, even if it looks like a number. */
    KL_CELL_INTEGER,
    KL_CELL_REAL,
    KL_CELL_PAIR,   /* It is a sparse feature's index and value. */
    KL_CELL_PIXELS, /* Its `text` is an array of bytes. */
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
    /* An index into the row's names or, if the row has none, the source's. A column's cells are adjacent. */
    uint32_t column;
    kl_cell_kind kind;
} kl_cell;

/* A row borrows text from its block, and is overwritten by the next parse. Zeroed is empty. */
typedef struct {
    KL_LIST(kl_cell) cells;
    KL_LIST(kl_text) names; /* Only formats whose records name their own columns fill this. */
    kl_text label_name;     /* It is set if the record says which column is its label. */
    kl_text bytes;          /* A binary record as it was stored. */
    uint64_t line;          /* The number of the line or record, from 0 at the start of the block. */
    uint64_t offset;        /* Where a binary record is in its file, or KL_NO_OFFSET. */
    uint32_t lost;          /* A good row has 0. A bad one counts the records lost, and `problem` says why. */
    char problem[400];
    bool failed;                  /* Memory ran out. */
    kl_buf scratch, nodes, stack; /* A parser reuses this memory from row to row. */
} kl_row;

/* Both mark the row as bad and return false. A row that is already bad keeps its first problem. */
bool kl_row_reject(kl_row *row, const char *fmt, ...) KL_PRINTF(2, 3);
bool kl_row_fail_memory(kl_row *row);
bool kl_row_grow(kl_row *row); /* The slow path of kl_row_add. */
void kl_row_free(kl_row *row);

/* Both return false, with the row rejected, if there is no room for another cell. */
static inline bool kl_row_has_room(kl_row *row) {
    return (row->cells.count < row->cells.capacity && row->cells.count < KL_MAX_CELLS) || kl_row_grow(row);
}

static inline bool kl_row_add(kl_row *row, kl_cell cell) {
    if (!kl_row_has_room(row)) return false;
    row->cells.at[row->cells.count++] = cell;
    return true;
}

/* Starts the next column of a record that names its own. */
bool kl_row_add_name(kl_row *row, kl_text name);

/* Makes each column's cells adjacent. A column that has several must hold pairs. */
void kl_row_group_cells(kl_row *row);

/* Counts the cells from `first` on that belong to the same column. */
static inline size_t kl_row_run(const kl_row *row, size_t first) {
    size_t end = first + 1;
    while (end < row->cells.count && row->cells.at[end].column == row->cells.at[first].column) end++;
    return end - first;
}

#endif
