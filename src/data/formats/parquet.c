/* parquet.c: Parquet files. A cut decodes the next rows of the columns in use, on several threads, so memory
 * holds one page of each column however large a row group is. */
#include <stdlib.h>
#include <sys/stat.h>

#include "base/thread_pool.h"
#include "data/formats/binary_records.h"
#include "data/formats/parquet_cells.h"
#include "data/formats/parquet_column.h"
#include "data/formats/unused_columns.h"

enum { MAGIC_BYTES = 4, TAIL_BYTES = 8, LONGEST_FOOTER = 256 << 20 };

/* A few bytes can claim any number of equal values. Beyond the first limit of each pair, a file may hold only
 * so many for each of its own bytes. A constant column reaches about a thousand values. */
enum {
    FREE_VALUES = 16 << 20,
    VALUES_PER_BYTE = 4000,
    FREE_CELL_BYTES = 256 << 20,
    CELL_BYTES_PER_BYTE = 40000
};

typedef struct {
    kl_parquet_file file;
    kl_parquet_footer footer;
    KL_LIST(kl_parquet_reader) readers; /* One for each column in use. */
    kl_thread_pool *pool;
    size_t next_group, block_rows;
    uint64_t group_rows_left, cell_bytes;
    _Atomic size_t held_bytes; /* The readers hold so much for the block that is being cut. */
} parquet;

/* A table's first column may be called PAR1. A Parquet file goes on with Thrift, which is not text. */
static bool is_parquet(kl_text head) {
    bool binary = false;
    for (size_t i = MAGIC_BYTES; i < KL_MIN(head.size, KL_MAGIC_BYTES); i++)
        binary |= (uint8_t)head.at[i] < ' ' && !(head.at[i] && strchr("\1\t\n\r", head.at[i]));
    return binary && (kl_text_starts(head, "PAR1") || kl_text_starts(head, "PARE"));
}

static kl_code read_footer(parquet *p, kl_error *err) {
    kl_buf bytes = {0};
    uint64_t size = p->file.size_bytes;
    kl_code rc = size < MAGIC_BYTES + TAIL_BYTES
                     ? KL_OK
                     : kl_parquet_fetch(&p->file, size - TAIL_BYTES, TAIL_BYTES, &bytes, err);
    kl_reader tail = {.at = bytes.data, .left = bytes.size};
    uint64_t footer_size = kl_read_u32(&tail);
    kl_text magic = kl_read_text(&tail, MAGIC_BYTES);
    if (!rc && kl_text_is(magic, "PARE"))
        rc = kl_fail(err, KL_EDATA, 0, "it is encrypted Parquet; write it without encryption");
    if (!rc && !kl_text_is(magic, "PAR1"))
        rc = kl_parquet_fail_damaged(
            err, "it does not end as Parquet does, so it is cut short or still being written");
    if (!rc &&
        (!footer_size || footer_size > size - MAGIC_BYTES - TAIL_BYTES || footer_size > LONGEST_FOOTER))
        rc = kl_fail(err, KL_EDATA, 0, "its Parquet footer is damaged, or over the limit of %d MiB",
                     LONGEST_FOOTER >> 20);
    bytes.size = 0;
    if (!rc) rc = kl_parquet_fetch(&p->file, size - TAIL_BYTES - footer_size, footer_size, &bytes, err);
    if (!rc) rc = kl_parquet_footer_parse((kl_text){(const char *)bytes.data, bytes.size}, &p->footer, err);
    kl_buf_free(&bytes);
    return rc;
}

/* A repeated name gets its index appended, as in a table. */
static bool name_columns(kl_source *source, const kl_parquet_footer *footer) {
    kl_names seen = {0};
    kl_buf name = {0};
    bool ok = true;
    for (size_t i = 0; ok && i < footer->columns.count; i++) {
        kl_text text = kl_text_of(footer->columns.at[i].name);
        name.size = 0;
        kl_buf_printf(&name, "%s", text.at);
        if (kl_names_find_exact(&seen, text) >= 0) kl_buf_printf(&name, "#%zu", i);
        ok = !name.failed && kl_names_add(&seen, text, i) &&
             kl_strings_add(&source->names, (const char *)name.data);
    }
    kl_names_free(&seen);
    kl_buf_free(&name);
    return ok;
}

static const kl_parquet_chunk *chunk_of(const parquet *p, size_t group, const kl_parquet_column *column) {
    return &p->footer.chunks.at[group * p->footer.leaves + column->leaf];
}

static kl_code check_readable(const parquet *p, const kl_parquet_column *column, kl_error *err) {
    kl_excerpt name = kl_excerpt_of(kl_text_of(column->name));
    if (column->unreadable)
        return kl_fail(err, KL_EDATA, 0, KL_UNREADABLE_COLUMN, name.text, column->unreadable, name.text);
    for (size_t group = 0; group < p->footer.group_rows.count; group++) {
        const kl_parquet_chunk *chunk = chunk_of(p, group, column);
        const char *codec = kl_parquet_unknown_codec(chunk->codec);
        if (chunk->elsewhere)
            return kl_fail(err, KL_EDATA, 0, KL_UNREADABLE_COLUMN, name.text, "encrypted or in another file",
                           name.text);
        if (codec)
            return kl_fail(err, KL_EDATA, 0,
                           "column '%s' is compressed with %s; write it with Snappy, zstd, gzip or LZ4",
                           name.text, codec);
    }
    return KL_OK;
}

/* Checks what the footer claims against the file's size, before any of it is believed. */
static kl_code check_sizes(const parquet *p, kl_error *err) {
    uint64_t size = p->file.size_bytes, bytes_left = size,
             values_left = KL_MAX(FREE_VALUES, size * VALUES_PER_BYTE);
    for (size_t group = 0; group < p->footer.group_rows.count; group++) {
        bool too_many = __builtin_sub_overflow(values_left, p->footer.group_rows.at[group], &values_left);
        for (size_t i = 0; p->footer.group_rows.at[group] && i < p->readers.count; i++) {
            const kl_parquet_chunk *chunk = chunk_of(p, group, p->readers.at[i].column);
            if (chunk->offset + chunk->size_bytes > size ||
                __builtin_sub_overflow(bytes_left, chunk->size_bytes, &bytes_left))
                return kl_parquet_fail_damaged(err, "its Parquet footer claims more bytes than the file has");
            too_many |= __builtin_sub_overflow(values_left, chunk->values, &values_left);
        }
        if (too_many)
            return kl_fail(err, KL_EDATA, 0,
                           "it claims more than the limit of %d values for each of its bytes; if it is real "
                           "data, write it in smaller row groups",
                           VALUES_PER_BYTE);
    }
    return KL_OK;
}

static kl_code choose_columns(kl_source *source, parquet *p, kl_error *err) {
    const kl_read_settings *settings = source->settings;
    if (!name_columns(source, &p->footer)) return kl_fail_memory(err);
    for (size_t i = 0; i < p->footer.columns.count; i++) {
        const kl_parquet_column *column = &p->footer.columns.at[i];
        if (kl_is_unused_column(&settings->known, settings->ignore, kl_text_of(source->names.at[i])))
            continue;
        if (check_readable(p, column, err)) return err->code;
        if (!kl_list_push(&p->readers, (kl_parquet_reader){.column = column})) return kl_fail_memory(err);
    }
    return check_sizes(p, err);
}

/* Tells a bucket's reader which ranges hold the columns in use. */
static kl_code plan_ranges(const parquet *p, kl_error *err) {
    kl_planned_range *ranges = calloc(p->footer.group_rows.count * p->readers.count + 1, sizeof *ranges),
                     *end = ranges;
    if (!ranges) return kl_fail_memory(err);
    for (size_t group = 0; group < p->footer.group_rows.count; group++) {
        for (size_t i = 0; p->footer.group_rows.at[group] && i < p->readers.count; i++) {
            const kl_parquet_chunk *chunk = chunk_of(p, group, p->readers.at[i].column);
            *end++ = (kl_planned_range){chunk->offset, chunk->size_bytes, group};
        }
    }
    kl_code rc = kl_bucket_reader_plan(p->file.bucket, ranges, (size_t)(end - ranges), err);
    free(ranges);
    return rc;
}

static kl_code open_parquet(kl_source *source, kl_error *err) {
    parquet *p = source->state;
    struct stat status;
    if (kl_stream_compression(source->stream))
        return kl_fail(err, KL_EDATA, 0,
                       "%s is Parquet inside %s; unpack it, as Parquet is compressed already", source->path,
                       kl_stream_compression(source->stream));
    if (!strcmp(source->path, "-") || (!stat(source->path, &status) && !S_ISREG(status.st_mode)))
        return kl_fail(err, KL_EDATA, 0, "%s is a pipe, and Parquet is read from its end: name the file",
                       source->path);
    if (kl_parquet_file_open(source->path, kl_stream_bucket_reader(source->stream), &p->file, err))
        return err->code;
    if (read_footer(p, err) || choose_columns(source, p, err)) return kl_wrap(err, "%s", source->path);
    if (p->file.bucket && plan_ranges(p, err)) return err->code;
    source->empty = !source->names.count;
    p->block_rows = SIZE_MAX;
    kl_buf_printf(&source->how, "Parquet");
    return (p->pool = kl_thread_pool_new(KL_MAX(source->settings->threads, 1))) ? KL_OK : kl_fail_memory(err);
}

static void start_row_group(parquet *p) {
    while (!p->group_rows_left && p->next_group < p->footer.group_rows.count) {
        size_t group = p->next_group++;
        p->group_rows_left = p->footer.group_rows.at[group];
        for (size_t i = 0; i < p->readers.count; i++) {
            kl_parquet_reader *reader = &p->readers.at[i];
            kl_parquet_reader_start(reader, &p->file, chunk_of(p, group, reader->column), p->group_rows_left);
        }
    }
}

static kl_code fill_column(void *context, uint32_t item, uint32_t thread, kl_error *err) {
    (void)thread;
    const kl_source *source = context;
    parquet *p = source->state;
    kl_parquet_reader *reader = &p->readers.at[item];
    size_t bytes = KL_MIN(source->settings->block_bytes, KL_MAX_RECORD_BYTES / p->readers.count);
    if (kl_parquet_reader_fill(reader, p->block_rows, bytes, err))
        return kl_wrap(err, "%s, row group %zu, column '%s'", source->path, p->next_group,
                       kl_excerpt_of(kl_text_of(reader->column->name)).text);
    size_t held_bytes = atomic_fetch_add(&p->held_bytes, reader->cells.size) + reader->cells.size;
    if (held_bytes <= 2 * (size_t)KL_MAX_RECORD_BYTES) return KL_OK;
    return kl_fail(err, KL_EDATA, 0, "%s, row group %zu: a record is over the limit of %d MiB", source->path,
                   p->next_group, KL_MAX_RECORD_BYTES >> 20);
}

static bool write_block(parquet *p, size_t rows, kl_buf *out) {
    kl_column_block *head =
        (kl_column_block *)kl_buf_extend(out, sizeof *head + p->readers.count * sizeof *head->cursors);
    if (!head) return false;
    *head = (kl_column_block){.rows = (uint32_t)rows, .count = (uint32_t)p->readers.count};
    for (size_t i = 0; i < p->readers.count; i++) {
        head = (kl_column_block *)out->data;
        head->cursors[i].column = (uint32_t)(p->readers.at[i].column - p->footer.columns.at);
        head->cursors[i].offset = (uint32_t)out->size;
        kl_parquet_reader_take(&p->readers.at[i], rows, out);
    }
    return !out->failed;
}

static kl_code cut_parquet(kl_source *source, kl_input_block *block, kl_error *err) {
    parquet *p = source->state;
    const kl_read_settings *settings = source->settings;
    start_row_group(p);
    if ((block->last = !p->group_rows_left)) return KL_OK;
    size_t usual_rows = settings->block_bytes / (KL_PACKED_BYTES * p->readers.count + 1) + 1;
    p->block_rows = KL_MIN(p->block_rows, KL_MIN(usual_rows, settings->block_records));
    p->held_bytes = 0;
    size_t rows = KL_MIN(p->block_rows, p->group_rows_left);
    /* Decoding a cell takes about as long as reading 64 bytes. */
    if (kl_thread_pool_try(p->pool, (uint32_t)p->readers.count, 64 * rows * p->readers.count, fill_column,
                           source, err))
        return err->code;
    /* A column of long values stops early. The others keep their further rows for the next block. */
    for (size_t i = 0; i < p->readers.count; i++) rows = KL_MIN(rows, p->readers.at[i].rows);
    if (!write_block(p, rows, &block->bytes)) return kl_fail_memory(err);
    p->group_rows_left -= rows;
    p->block_rows = 2 * rows;
    p->cell_bytes += block->bytes.size;
    if (p->cell_bytes <= KL_MAX(FREE_CELL_BYTES, p->file.size_bytes * CELL_BYTES_PER_BYTE)) return KL_OK;
    return kl_fail(err, KL_EDATA, 0,
                   "%s holds over %d times its size, as a compression bomb does; if it is real data, write "
                   "it without a dictionary",
                   source->path, CELL_BYTES_PER_BYTE);
}

static bool parse_parquet(const kl_source *source, kl_input_block *block, kl_row *row) {
    (void)source;
    const uint8_t *bytes = block->bytes.data;
    kl_column_block *head = (kl_column_block *)block->bytes.data;
    for (uint32_t i = 0, count = head->count; i < count; i++) {
        const uint8_t *at = bytes + head->cursors[i].offset;
        for (uint8_t tag = KL_PACKED_MORE; tag & KL_PACKED_MORE;) {
            kl_cell spare, *cell = kl_row_has_room(row) ? &row->cells.at[row->cells.count] : &spare;
            tag = *at;
            at = kl_unpack_cell(at, cell);
            cell->column = head->cursors[i].column;
            row->cells.count += cell != &spare && (tag & ~KL_PACKED_MORE) != KL_PACKED_NULL;
        }
        __builtin_prefetch(at + 128); /* There are more columns than a CPU follows by itself. */
        head->cursors[i].offset = (uint32_t)(at - bytes);
    }
    row->line = block->lines++;
    row->offset = KL_NO_OFFSET;
    if (block->lines == head->rows) block->at = block->bytes.size;
    return true;
}

static void release_parquet(kl_source *source) {
    parquet *p = source->state;
    kl_thread_pool_free(p->pool);
    for (size_t i = 0; i < p->readers.count; i++) kl_parquet_reader_free(&p->readers.at[i]);
    free(p->readers.at);
    kl_parquet_footer_free(&p->footer);
    kl_parquet_file_close(&p->file);
}

const kl_format kl_format_parquet = {.name = "parquet",
                                     .binary = true,
                                     .columnar = true,
                                     .state_bytes = sizeof(parquet),
                                     .matches = is_parquet,
                                     .open = open_parquet,
                                     .cut = cut_parquet,
                                     .parse = parse_parquet,
                                     .release = release_parquet};
