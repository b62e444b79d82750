#include "data/formats/csv_tokenizer.h"

#ifdef __SSE2__
#include <emmintrin.h>
#endif

/* NUL pads fixed-width exports, and Ctrl-Z ends files from DOS. */
static bool is_blank(char c, char separator) {
    return c == ' ' || c == '\0' || c == 0x1a || (c == '\t' && separator != '\t');
}

static bool opens_quote(const char *start, const char *quote, char separator) {
    const char *c = quote;
    while (c > start && is_blank(c[-1], separator)) c--;
    return c == start || kl_ends_line(c[-1]) || (separator == ' ' ? c < quote : c[-1] == separator);
}

/* Returns the quote that closes the one at `open`, or NULL. */
static const char *closing_quote(const char *open, const char *end) {
    for (const char *c = open + 1; (c = memchr(c, '"', (size_t)(end - c))); c += 2)
        if (c + 1 == end || c[1] != '"') return c;
    return NULL;
}

size_t kl_lines_whole(kl_text text, char separator) {
    const char *at = text.at, *end = at + text.size, *whole = at;
    if (text.size && end[-1] == '\r') end--; /* Its LF may come with the next read. */
    while (at < end) {
        const char *quote = separator ? memchr(at, '"', (size_t)(end - at)) : NULL, *c = quote ? quote : end;
        while (c > at && !kl_ends_line(c[-1])) c--;
        if (c > at) whole = c;
        if (quote && opens_quote(text.at, quote, separator)) quote = closing_quote(quote, end);
        if (!quote) break;
        at = quote + 1;
    }
    return (size_t)(whole - text.at);
}

kl_code kl_lines_cut(kl_source *source, char separator, kl_input_block *block, kl_error *err) {
    for (size_t wanted = source->settings->block_bytes;; wanted = KL_MIN(wanted * 2, KL_MAX_LINE_BYTES)) {
        kl_text text;
        if (kl_stream_peek(source->stream, wanted, &text, err)) return err->code;
        block->last = text.size < wanted;
        size_t size = block->last ? text.size : kl_lines_whole(text, separator);
        if (size || block->last) {
            kl_write_bytes(&block->bytes, text.at, size);
            kl_stream_skip(source->stream, size);
            return KL_OK;
        }
        if (wanted >= KL_MAX_LINE_BYTES)
            return kl_fail(err, KL_EDATA, 0, "%s, offset %llu: %s longer than the limit of %d MiB",
                           source->path, (unsigned long long)kl_stream_offset(source->stream),
                           kl_lines_whole(text, 0) ? "a quote is never closed, or its cell is" : "a line is",
                           KL_MAX_LINE_BYTES >> 20);
    }
}

void kl_lines_finish(kl_input_block *block, const char *at) {
    at += at[0] == '\r' && at[1] == '\n';
    block->at = (size_t)(at + 1 - (const char *)block->bytes.data);
    block->lines++;
}

/* Returns the next separator or line end. The block's padding guarantees that there is one. */
static inline char *find_end(char *at, char separator) {
    if (separator == ' ') {
        while ((uint8_t)*at > ' ' || !(kl_ends_line(*at) || is_blank(*at, ' '))) at++;
        return at;
    }
    while (*at != separator && !kl_ends_line(*at)) at++;
    return at;
}

static kl_text trim(const char *start, const char *end, char separator) {
    while (start < end && is_blank(*start, separator)) start++;
    while (end > start && is_blank(end[-1], separator)) end--;
    return (kl_text){start, (size_t)(end - start)};
}

static uint32_t count_lines(const char *at, const char *end) {
    uint32_t lines = 0;
    for (; at < end; at++) lines += *at == '\n' || (*at == '\r' && at[1] != '\n');
    return lines;
}

/* Rewrites the inside of a quoted cell, with doubled quotes made single and line ends made LF. Returns its
 * new end. */
static char *unescape(char *at, const char *end) {
    char *to = at;
    for (; at < end; at++) {
        at += *at == '"' || (at[0] == '\r' && at[1] == '\n');
        *to++ = (char)(*at == '\r' ? '\n' : *at);
    }
    return to;
}

/* Reads the cell whose quote is at `open`, and gives its end. */
static char *take_quoted(kl_input_block *block, char *open, char separator, kl_row *row, kl_text *cell) {
    char *limit = (char *)block->bytes.data + block->bytes.size, *close = (char *)closing_quote(open, limit);
    uint32_t lines = count_lines(open, close ? close : limit - 1);
    char *end = close ? find_end(close + 1, separator) : limit;
    bool clean = close && !trim(close + 1, end, separator).size;
    block->lines += lines;
    *cell = clean ? trim(open + 1, unescape(open + 1, close), ' ') : trim(open, end, separator);
    /* A quote that closes before its cell ends is accepted within one line, as in "Heroes" live. Across lines
     * it is refused, because a stray quote would silently swallow whole records. */
    if (!close || (!clean && lines)) {
        kl_row_reject(row,
                      "a quote is never closed; a cell with a quote in it is written \"like \"\"this\"\"\"");
        row->lost += lines;
    }
    return end;
}

#ifdef __SSE2__
/* Splits a line that has no quotes or blanks, 16 bytes at a time. Gives its end, or NULL for any other line.
 */
static const char *split_plain(const char *start, char separator, kl_row *row) {
    const __m128i separators = _mm_set1_epi8(separator), quotes = _mm_set1_epi8('"');
    size_t count = 0;
    for (const char *at = start;; at += 16) {
        if (count + 16 > KL_MAX_CELLS ||
            (count + 16 > row->cells.capacity && !kl_list_reserve(&row->cells, count + 16)))
            return NULL;
        kl_cell *cells = row->cells.at;
        __m128i bytes = _mm_loadu_si128((const __m128i *)at);
        unsigned ends = (unsigned)_mm_movemask_epi8(_mm_cmpeq_epi8(bytes, separators));
        /* One comparison finds control characters, spaces and quotes. It also matches '!', which merely sends
         * that line down the slow path. */
        unsigned others =
            (unsigned)_mm_movemask_epi8(_mm_cmpeq_epi8(_mm_min_epu8(bytes, quotes), bytes)) & ~ends;
        const char *stop = others ? at + __builtin_ctz(others) : NULL;
        if (stop && !kl_ends_line(*stop)) return NULL;
        if (stop) ends = (ends | others) & (others ^ (others - 1));
        for (; ends; ends &= ends - 1, count++) {
            const char *end = at + __builtin_ctz(ends);
            cells[count] = (kl_cell){.text = {start, (size_t)(end - start)}, .column = (uint32_t)count};
            start = end + 1;
        }
        if (stop) {
            row->cells.count = count;
            return stop;
        }
    }
}
#endif

static const char *split_any(kl_input_block *block, char *at, char separator, kl_row *row) {
    for (;; at += separator != ' ') {
        while (is_blank(*at, separator)) at++;
        if (separator == ' ' && kl_ends_line(*at)) return at;
        kl_cell cell = {.column = (uint32_t)row->cells.count, .kind = KL_CELL_TEXT};
        if (*at == '"') {
            at = take_quoted(block, at, separator, row, &cell.text);
        } else {
            const char *start = at;
            at = find_end(at, separator);
            cell.text = trim(start, at, separator);
        }
        kl_row_add(row, cell);
        if (kl_ends_line(*at)) return at;
    }
}

void kl_lines_split(kl_input_block *block, char separator, kl_row *row) {
    char *start = (char *)block->bytes.data + block->at;
    const char *end = NULL;
    row->line = block->lines;
    row->cells.count = 0;
    row->lost = 0;
#ifdef __SSE2__
    if (separator != ' ') end = split_plain(start, separator, row);
#endif
    kl_lines_finish(block, end ? end : split_any(block, start, separator, row));
}
