/* evidence.h: what the first rows show of one column, and the kind of column that follows from it. */
#ifndef KL_DATA_SCHEMA_EVIDENCE_H
#define KL_DATA_SCHEMA_EVIDENCE_H

#include "data/schema/columns.h"
#include "data/schema/split_cell.h"

/* A majority vote for a value that most others are near, so that no outlier becomes a column's origin. */
typedef struct {
    double value, reach; /* The reach is the largest distance of a value that voted for it. */
    uint64_t votes;
} kl_typical_value;

typedef struct {
    uint64_t cells;             /* Those that have the separator. */
    uint64_t items, most_items; /* These leave out each cell's first item. */
} kl_separator_counts;

/* Zeroed is empty. */
typedef struct {
    /* A plain column's kind follows from these alone. */
    uint64_t numbers, texts;
    uint32_t width; /* The number of values in the first row that had any. */
    bool ragged, reals, pairs, pixels;
    bool named_categorical;
    kl_strings categories; /* The first few values that are words. */

    uint64_t present, nulls;
    /* These count the present values that are bare numbers, numbers that the format declares to be text,
     * numbers with a unit, spellings of true or false, and dates or times that are not numbers. */
    uint64_t figures, quoted, amounts, truths, times;
    /* These count numbers: with a fraction, with leading zeros or too many digits for a double, like
     * 20260131, like a Unix time, like a spreadsheet's date, and 0 or -1. */
    uint64_t fractions, codes, digit_dates, unix_times, serials, zeros;
    uint64_t ambiguous_dates, orders[KL_MONTH_FIRST + 1];
    unsigned letters;      /* It has a bit for each of t, f, y and n that was a whole value. */
    uint64_t measures;     /* These are numbers with a unit that is no currency, and durations. */
    kl_unit unit, measure; /* These are the first amount's unit and the first measure's. */
    bool other_unit, other_measure;
    uint8_t digits;        /* The length of the first value that is only digits. */
    uint64_t same_digits;  /* These are only digits, and of that length. */
    bool padded, long_ids; /* One of those starts with 0; and a whole number does not fit a double. */
    /* Times are voted on under each reading, so that their spelling has no say in their origin. */
    kl_typical_value typical_number, typical_day_first, typical_month_first, typical_serial;

    uint64_t bracketed, phrases;
    uint64_t words; /* It leaves out each cell's first word. */
    kl_separator_counts separators[sizeof KL_LIST_SEPARATORS - 1];
    uint64_t compared; /* The first cells that have several parts are compared, and `distinct` has them. */
    kl_id_map distinct;
} kl_evidence;

/* Adds a row's cells of the column. With `early`, categories are noted. `scratch` reports a lack of memory.
 */
void kl_evidence_add(kl_evidence *evidence, const kl_cell *cells, size_t count, kl_mark mark, bool early,
                     kl_buf *scratch);
void kl_evidence_free(kl_evidence *evidence);

/* Says whether more rows must be seen: there has been no value, or no date that shows its order. */
bool kl_evidence_is_lacking(const kl_evidence *evidence, bool plain);
/* Tells numbers from categories, which is all that a label or a plain column needs. */
kl_column_kind kl_evidence_basic_kind(const kl_evidence *evidence, bool plain);
/* Also finds ids, times, lists and text. The column has its name and its basic kind. */
kl_column_kind kl_evidence_kind(const kl_evidence *evidence, const kl_column *column);
/* Settles how a column of its final kind is read, and may move the categories into it. */
void kl_evidence_apply(kl_evidence *evidence, kl_column *column);
/* Appends a line for each doubt about the column, until *listed, which counts them, says that there are
 * enough. Call it before kl_evidence_apply. */
void kl_evidence_remark(const kl_evidence *evidence, const kl_column *column, bool categories,
                        kl_buf *remarks, size_t *listed);

#endif
