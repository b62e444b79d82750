#include "data/formats/parquet_column.h"

#include <stdlib.h>

#include "data/formats/binary_records.h"
#include "data/formats/parquet_cells.h"

enum { BATCH_ROWS = 256, SHORT_CELL_BYTES = 16, LONGEST_BATCHED_CELL = 256, COUNTED_BYTES = 1 << 16 };
enum { LONGEST_BATCHED_PAGE = 2 << 20, CACHED_BYTES = 16 << 10 };

static kl_code fail_values(kl_error *err) {
    return kl_parquet_fail_damaged(err, "a page's values are damaged");
}

void kl_parquet_reader_start(kl_parquet_reader *r, kl_parquet_file *file, const kl_parquet_chunk *chunk,
                             uint64_t rows) {
    kl_parquet_pages_start(&r->pages, file, chunk);
    r->chunk_rows = rows;
    r->chunk_values = chunk->values;
    r->page_values = r->entries.count = 0;
}

static void pack_null(kl_buf *out) {
    uint8_t *at = kl_buf_extend(out, KL_PACKED_BYTES);
    if (at) kl_pack_word(KL_PACKED_NULL, 0, at);
}

static inline bool pack_next(kl_parquet_reader *r, kl_buf *out) {
    kl_text value;
    return kl_parquet_values_next(&r->values, &value) && kl_parquet_pack(&r->column->type, value, out);
}

static kl_code read_dictionary(kl_parquet_reader *r, const kl_parquet_page *page, kl_text bytes,
                               kl_error *err) {
    bool plain = page->encoding == KL_PARQUET_PLAIN || page->encoding == KL_PARQUET_PLAIN_DICTIONARY;
    if (!plain || r->entries.count || page->values > bytes.size + 1) return fail_values(err);
    kl_parquet_values_start(&r->values, r->column->type, KL_PARQUET_PLAIN, bytes);
    r->dictionary.size = r->longest_entry = 0;
    /* An entry of one byte can be spelt with eighty, so what outgrows the page counts as unpacked too. */
    for (uint64_t i = 0, counted = bytes.size; i <= page->values; i++) {
        if (r->dictionary.size + i * sizeof(uint32_t) > counted + COUNTED_BYTES) {
            counted += COUNTED_BYTES;
            if (kl_parquet_count_unpacked(r->pages.file, COUNTED_BYTES, err)) return kl_error_code(err);
        }
        size_t start = r->dictionary.size;
        if (!kl_list_push(&r->entries, (uint32_t)start)) return kl_fail_memory(err);
        if (i < page->values && (!pack_next(r, &r->dictionary) || r->dictionary.size > INT32_MAX))
            return fail_values(err);
        r->longest_entry = KL_MAX(r->longest_entry, r->dictionary.size - start);
    }
    pack_null(&r->dictionary);
    bool ok = kl_list_push(&r->entries, (uint32_t)r->dictionary.size) &&
              kl_buf_extend(&r->dictionary, SHORT_CELL_BYTES);
    return ok ? KL_OK : kl_fail_memory(err);
}

static kl_code start_data_page(kl_parquet_reader *r, const kl_parquet_page *page, kl_text bytes,
                               kl_error *err) {
    const kl_parquet_column *column = r->column;
    kl_reader reader = kl_text_reader(bytes);
    if (page->type == KL_PARQUET_DATA_PAGE) {
        r->repetitions =
            kl_parquet_take_levels(&reader, page->repetition_encoding, column->is_list, page->values);
        r->definitions =
            kl_parquet_take_levels(&reader, page->definition_encoding, column->value_level, page->values);
    } else {
        r->repetitions = kl_parquet_runs_of(kl_read_text(&reader, page->repetition_bytes), column->is_list);
        r->definitions = kl_parquet_runs_of(kl_read_text(&reader, page->definition_bytes),
                                            kl_parquet_level_width(column->value_level));
    }
    if (reader.failed || page->values > r->chunk_values) return fail_values(err);
    r->page_values = page->values;
    if (kl_parquet_values_start(&r->values, column->type, page->encoding, kl_read_text(&reader, reader.left)))
        return KL_OK;
    return kl_fail(err, KL_EDATA, 0,
                   "a page is damaged, or its encoding (number %llu) is newer than Kilter; --ignore passes "
                   "over the column",
                   (unsigned long long)page->encoding);
}

/* Moves to a page that has values left. */
static kl_code next_page(kl_parquet_reader *r, kl_error *err) {
    if (!r->chunk_values) return kl_parquet_fail_damaged(err, "it has fewer rows than its row group");
    while (!r->page_values) {
        kl_parquet_page page;
        kl_text bytes;
        if (kl_parquet_pages_next(&r->pages, &page, &bytes, err)) return kl_error_code(err);
        bool data = page.type == KL_PARQUET_DATA_PAGE || page.type == KL_PARQUET_DATA_PAGE_V2;
        if (page.type == KL_PARQUET_DICTIONARY_PAGE && read_dictionary(r, &page, bytes, err))
            return kl_error_code(err);
        if (data && page.values && start_data_page(r, &page, bytes, err)) return kl_error_code(err);
    }
    return KL_OK;
}

static bool copy_entry(kl_parquet_reader *r) {
    size_t index = kl_parquet_runs_next(&r->values.runs);
    if (index + 2 >= r->entries.count || r->values.runs.reader.failed) return false;
    const uint32_t *entry = &r->entries.at[index];
    kl_write_bytes(&r->cells, r->dictionary.data + entry[0], entry[1] - entry[0]);
    return true;
}

/* Returns how many of a batch's values are not null, or SIZE_MAX on failure. If all are, `levels` may be left
 * unset. */
static size_t take_levels(kl_parquet_reader *r, uint32_t *levels, size_t rows) {
    kl_parquet_runs *runs = &r->definitions;
    uint32_t value_level = r->column->value_level, bad = 0;
    size_t present = 0;
    r->page_values -= rows;
    r->chunk_values -= rows;
    if (!runs->packed && runs->value == value_level && runs->left >= rows) {
        runs->left -= rows;
        return rows;
    }
    kl_parquet_runs_read(runs, levels, rows);
    for (size_t i = 0; i < rows; i++) present += levels[i] == value_level, bad |= levels[i] > value_level;
    return bad || runs->reader.failed ? SIZE_MAX : present;
}

/* The fast path for plain numbers. */
static bool copy_numbers(kl_parquet_reader *r, size_t rows) {
    uint32_t levels[BATCH_ROWS], value_level = r->column->value_level;
    kl_parquet_type type = r->column->type;
    size_t present = take_levels(r, levels, rows);
    const uint8_t *in = present > rows ? NULL : kl_read_bytes(&r->values.reader, present * type.width);
    uint8_t *out = in ? kl_buf_extend(&r->cells, rows * KL_PACKED_BYTES) : NULL;
    for (size_t i = 0; out && i < rows; i++) {
        if (present < rows && levels[i] != value_level) {
            out = kl_pack_word(KL_PACKED_NULL, 0, out);
            continue;
        }
        out = kl_parquet_pack_number(type.physical, in, out);
        in += type.width;
    }
    return out;
}

/* The fast path for plain strings. It measures them first, so that room is made once. */
static bool copy_strings(kl_parquet_reader *r, size_t rows) {
    uint32_t levels[BATCH_ROWS], value_level = r->column->value_level;
    kl_text texts[BATCH_ROWS];
    size_t present = take_levels(r, levels, rows), total = (rows - present) * KL_PACKED_BYTES;
    if (present > rows) return false;
    const uint8_t *in = r->values.reader.at, *end = in + r->values.reader.left;
    for (size_t i = 0; i < present; i++) {
        uint32_t size;
        memcpy(&size, in, 4); /* A page is padded. */
        if (4 + (size_t)size > (size_t)(end - in)) return false;
        texts[i] = (kl_text){(const char *)in + 4, size};
        total += kl_packed_text_bytes(size);
        in += 4 + (size_t)size;
    }
    kl_read_bytes(&r->values.reader, (size_t)(in - r->values.reader.at));
    uint8_t *out = kl_buf_extend(&r->cells, total);
    for (size_t i = 0, next = 0; out && i < rows; i++)
        out = next < present && (present == rows || levels[i] == value_level)
                  ? kl_pack_text(KL_CELL_STRING, texts[next++], out)
                  : kl_pack_word(KL_PACKED_NULL, 0, out);
    return out;
}

/* Reads the dictionary's index for each row of a batch. That of a null is the last entry's. */
static bool take_indices(kl_parquet_reader *r, uint32_t *indices, size_t rows) {
    uint32_t levels[BATCH_ROWS], null = (uint32_t)r->entries.count - 2, most = 0;
    size_t present = take_levels(r, levels, rows);
    if (present > rows) return false;
    kl_parquet_runs_read(&r->values.runs, indices, present);
    for (size_t i = 0; i < present; i++) most = KL_MAX(most, indices[i]);
    if ((present && most >= null) || r->values.runs.reader.failed) return false;
    for (size_t i = rows; present < i; i--)
        indices[i - 1] = present && levels[i - 1] == r->column->value_level ? indices[--present] : null;
    return true;
}

/* The fast path for a dictionary whose entries all have the least size, and so need no table of places. */
static bool copy_words(kl_parquet_reader *r, size_t rows) {
    uint32_t indices[BATCH_ROWS];
    const uint8_t *dictionary = r->dictionary.data;
    uint8_t *out = take_indices(r, indices, rows)
                       ? kl_buf_extend(&r->cells, rows * KL_PACKED_BYTES + SHORT_CELL_BYTES)
                       : NULL;
    if (!out) return false;
    r->cells.size -= SHORT_CELL_BYTES;
    for (size_t i = 0; r->dictionary.size > CACHED_BYTES && i < rows; i++)
        __builtin_prefetch(dictionary + (size_t)indices[i] * KL_PACKED_BYTES);
    for (size_t i = 0; i < rows; i++)
        memcpy(out + i * KL_PACKED_BYTES, dictionary + (size_t)indices[i] * KL_PACKED_BYTES,
               SHORT_CELL_BYTES);
    return true;
}

/* The fast path for other dictionaries. Each step is a loop of its own, so that the cache misses in a large
 * one overlap. */
static bool copy_entries(kl_parquet_reader *r, size_t rows) {
    uint32_t indices[BATCH_ROWS], starts[BATCH_ROWS], sizes[BATCH_ROWS];
    const uint32_t *entries = r->entries.at;
    const uint8_t *dictionary = r->dictionary.data;
    size_t total = 0;
    if (!take_indices(r, indices, rows)) return false;
    for (size_t i = 0; i < rows; i++) __builtin_prefetch(&entries[indices[i]]);
    for (size_t i = 0; i < rows; i++) {
        const uint32_t *entry = &entries[indices[i]];
        __builtin_prefetch(dictionary + (starts[i] = entry[0]));
        total += sizes[i] = entry[1] - entry[0];
    }
    uint8_t *out = kl_buf_extend(&r->cells, total + SHORT_CELL_BYTES);
    if (!out) return false;
    r->cells.size -= SHORT_CELL_BYTES;
    /* A copy of fixed length is much the faster, and both buffers have room for its excess. */
    for (size_t i = 0; i < rows; out += sizes[i++])
        for (size_t at = 0; at < sizes[i]; at += SHORT_CELL_BYTES)
            memcpy(out + at, dictionary + starts[i] + at, SHORT_CELL_BYTES);
    return true;
}

/* A null in a list is an empty cell, so that the items after it keep their places. */
static inline bool read_value(kl_parquet_reader *r) {
    const kl_parquet_column *column = r->column;
    uint32_t level = kl_parquet_runs_next(&r->definitions);
    r->page_values--;
    r->chunk_values--;
    if (level == column->value_level)
        return kl_parquet_uses_dictionary(&r->values) ? copy_entry(r) : pack_next(r, &r->cells);
    if (column->is_list && level >= column->item_level)
        kl_parquet_pack_text(KL_CELL_TEXT, kl_text_of(""), &r->cells);
    else
        pack_null(&r->cells);
    return level < column->value_level && !r->definitions.reader.failed;
}

/* A list goes on until a value has the repetition level 0, which may be on the next page. */
static kl_code read_list(kl_parquet_reader *r, kl_error *err) {
    if (!r->repetition_taken && kl_parquet_runs_next(&r->repetitions)) return fail_values(err);
    r->repetition_taken = false;
    for (size_t start = r->cells.size;;) {
        size_t tag = r->cells.size;
        if (!read_value(r)) return fail_values(err);
        if (r->cells.failed) return kl_fail_memory(err);
        if (r->cells.size - start > KL_MAX_RECORD_BYTES)
            return kl_fail(err, KL_EDATA, 0, "a list is over the limit of %d MiB", KL_MAX_RECORD_BYTES >> 20);
        if (!r->chunk_values) return KL_OK;
        if (!r->page_values && next_page(r, err)) return kl_error_code(err);
        r->repetition_taken = !kl_parquet_runs_next(&r->repetitions);
        if (r->repetitions.reader.failed) return fail_values(err);
        if (r->repetition_taken) return KL_OK;
        r->cells.data[tag] |= KL_PACKED_MORE;
    }
}

typedef bool batch_reader(kl_parquet_reader *, size_t rows);

/* Returns what can read up to BATCH_ROWS rows of the current page at once, or NULL. */
static batch_reader *fast_path(const kl_parquet_reader *r) {
    if (r->column->is_list) return NULL;
    if (r->values.encoding == KL_PARQUET_PLAIN) {
        const kl_parquet_type *type = &r->column->type;
        /* Long strings go one at a time, so that a batch cannot far outgrow its block. */
        bool short_strings = type->physical == KL_PARQUET_BYTES && type->logical == KL_PARQUET_AS_STORED &&
                             r->values.reader.left <= r->page_values * LONGEST_BATCHED_CELL &&
                             r->values.reader.left <= LONGEST_BATCHED_PAGE;
        return kl_parquet_is_number(type) ? copy_numbers : short_strings ? copy_strings : NULL;
    }
    if (!kl_parquet_uses_dictionary(&r->values) || !r->entries.count) return NULL;
    return r->longest_entry <= KL_PACKED_BYTES        ? copy_words
           : r->longest_entry <= LONGEST_BATCHED_CELL ? copy_entries
                                                      : NULL;
}

kl_code kl_parquet_reader_fill(kl_parquet_reader *r, size_t rows, size_t bytes, kl_error *err) {
    while (r->chunk_rows && r->rows < rows && r->cells.size <= bytes) {
        if (!r->page_values && next_page(r, err)) return kl_error_code(err);
        batch_reader *batch = fast_path(r);
        size_t count =
            batch ? KL_MIN(KL_MIN(rows - r->rows, BATCH_ROWS), KL_MIN(r->chunk_rows, r->page_values)) : 1;
        if (r->column->is_list) {
            if (read_list(r, err)) return kl_error_code(err);
        } else if (!(batch ? batch(r, count) : read_value(r))) {
            return r->cells.failed || r->values.value.failed ? kl_fail_memory(err) : fail_values(err);
        }
        r->chunk_rows -= count;
        r->rows += count;
    }
    if (r->cells.failed) return kl_fail_memory(err);
    return r->chunk_rows || !r->chunk_values
               ? KL_OK
               : kl_parquet_fail_damaged(err, "it has more rows than its row group");
}

void kl_parquet_reader_take(kl_parquet_reader *r, size_t rows, kl_buf *out) {
    const uint8_t *end = rows == r->rows ? r->cells.data + r->cells.size : r->cells.data;
    for (size_t row = 0; rows < r->rows && row < rows; end = kl_unpack_cell(end, &(kl_cell){0}))
        row += !(*end & KL_PACKED_MORE);
    size_t size = (size_t)(end - r->cells.data);
    kl_write_bytes(out, r->cells.data, size);
    memmove(r->cells.data, end, r->cells.size -= size);
    r->rows -= rows;
}

void kl_parquet_reader_free(kl_parquet_reader *r) {
    kl_parquet_pages_free(&r->pages);
    kl_buf_free(&r->cells);
    kl_buf_free(&r->values.value);
    kl_buf_free(&r->dictionary);
    free(r->entries.at);
}
