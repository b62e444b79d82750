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

/* How the quotes of one row are read. */
typedef enum {
    QUOTES_DOUBLED,   /* As RFC 4180 has it. Only such a row can have several lines. */
    QUOTES_ESCAPED,   /* A backslash precedes a quote or a backslash in a quoted cell. */
    QUOTES_STRAY,     /* A quote that is not closed before the next separator is text. */
    QUOTES_UNDECIDED, /* It depends on text that has not been read yet. */
} quoting;

/* Returns the quote that closes the one at `open`, or NULL. */
static const char *closing_quote(const char *open, const char *end, quoting rule) {
    if (rule == QUOTES_ESCAPED) {
        for (const char *c = open + 1; c < end; c += 1 + (*c == '\\'))
            if (*c == '"') return c;
        return NULL;
    }
    for (const char *c = open + 1; (c = memchr(c, '"', (size_t)(end - c))); c += 2)
        if (c + 1 == end || c[1] != '"') return c;
    return NULL;
}

/* Hive, MySQL and most programs that write with these separators quote nothing. */
static bool is_seldom_quoted(char separator) { return separator == '\t' || separator == KL_HIVE_SEPARATOR; }

static size_t count_separators(const char *at, const char *end, char separator) {
    size_t count = 0;
    for (; at < end; at++) count += *at == separator;
    return count;
}

/* Returns the number of cells in a line, or 0 if a quote stays open. *clean says whether each quoted cell
 * ends with its closing quote. */
static size_t count_cells(const char *at, const char *end, char separator, quoting rule, bool *clean) {
    *clean = true;
    for (size_t count = 1;; count++, at++) {
        while (at < end && is_blank(*at, separator)) at++;
        bool quoted = at < end && *at == '"';
        if (quoted && !(at = closing_quote(at, end, rule))) return 0;
        for (at += quoted; at < end && *at != separator; at++) *clean &= !quoted || is_blank(*at, separator);
        if (at == end) return count;
    }
}

/* Decides how to read the row that starts at `start`. `more` says whether text follows `end`. */
static quoting choose_quoting(const char *start, const char *end, bool more, kl_dialect dialect) {
    if (dialect.format_1) return QUOTES_DOUBLED;
    const char *line_end = kl_line_end(start, end);
    if (line_end == end && more) return QUOTES_UNDECIDED;
    size_t size = (size_t)(line_end - start);
    bool escapes = memmem(start, size, "\\\"", 2), clean;
    char separator = dialect.separator;
    if (separator == ' ' || !(escapes || is_seldom_quoted(separator)) || !memchr(start, '"', size))
        return QUOTES_DOUBLED;
    size_t cells = count_cells(start, line_end, separator, QUOTES_DOUBLED, &clean);
    if (cells && clean && (cells == dialect.width || !dialect.width)) return QUOTES_DOUBLED;
    size_t escaped = escapes ? count_cells(start, line_end, separator, QUOTES_ESCAPED, &clean) : 0;
    if (escaped && clean && (escaped == dialect.width || !dialect.width)) return QUOTES_ESCAPED;

    /* An open quote is only text if this line and the next are whole rows without it. */
    if (cells || !is_seldom_quoted(separator) || dialect.width < 2 ||
        count_separators(start, line_end, separator) + 1 != dialect.width)
        return QUOTES_DOUBLED;
    while (line_end < end && kl_ends_line(*line_end)) line_end++;
    const char *next_end = kl_line_end(line_end, end);
    if (next_end == end && more) return QUOTES_UNDECIDED;
    return line_end == end || count_separators(line_end, next_end, separator) + 1 == dialect.width
               ? QUOTES_STRAY
               : QUOTES_DOUBLED;
}

size_t kl_lines_whole(kl_text text, kl_dialect dialect) {
    const char *at = text.at, *end = at + text.size, *whole = at, *decided = NULL;
    char separator = dialect.separator;
    bool may_differ = is_seldom_quoted(separator) || (separator && memchr(at, '\\', text.size));
    if (text.size && end[-1] == '\r') end--; /* Its LF may come with the next read. */
    while (at < end) {
        const char *quote = separator ? memchr(at, '"', (size_t)(end - at)) : NULL, *c = quote ? quote : end;
        while (c > at && !kl_ends_line(c[-1])) c--;
        if (c > at) whole = c;
        quoting rule = quote && may_differ && decided != whole ? choose_quoting(whole, end, true, dialect)
                                                               : QUOTES_DOUBLED;
        decided = whole;
        if (!quote || rule == QUOTES_UNDECIDED) break;
        if (rule != QUOTES_DOUBLED)
            quote = kl_line_end(quote, end) - 1;
        else if (opens_quote(text.at, quote, separator) && !(quote = closing_quote(quote, end, rule)))
            break;
        at = quote + 1;
    }
    return (size_t)(whole - text.at);
}

kl_code kl_lines_cut(kl_source *source, kl_dialect dialect, kl_input_block *block, kl_error *err) {
    for (size_t wanted = source->settings->block_bytes;;) {
        kl_text text;
        if (kl_stream_peek(source->stream, wanted, &text, err)) return err->code;
        bool paused = kl_stream_paused(source->stream);
        block->last = text.size < wanted && !paused;
        size_t size = block->last ? text.size : kl_lines_whole(text, dialect);
        if (size || block->last) {
            kl_write_bytes(&block->bytes, text.at, size);
            kl_stream_skip(source->stream, size);
            return KL_OK;
        }
        if (paused) {
            if (kl_stream_wait(source->stream, err)) return err->code;
            continue;
        }
        if (wanted >= KL_MAX_LINE_BYTES)
            return kl_fail(err, KL_EDATA, 0, "%s, offset %llu: %s longer than the limit of %d MiB",
                           source->path, (unsigned long long)kl_stream_offset(source->stream),
                           kl_lines_whole(text, (kl_dialect){0}) ? "a quote is never closed, or its cell is"
                                                                 : "a line is",
                           KL_MAX_LINE_BYTES >> 20);
        wanted = KL_MIN(wanted * 2, KL_MAX_LINE_BYTES);
    }
}

kl_code kl_lines_cut_plain(kl_source *source, kl_input_block *block, kl_error *err) {
    return kl_lines_cut(source, (kl_dialect){0}, block, err);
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

bool kl_lines_take(kl_input_block *block, kl_row *row, kl_text *line) {
    const char *start = (const char *)block->bytes.data;
    while (kl_lines_start(block)) {
        const char *at = start + block->at, *end = kl_line_end(at, start + block->bytes.size);
        row->line = block->lines;
        kl_lines_finish(block, end);
        *line = trim(at, end, ' ');
        /* Files that were joined may each start with the mark. */
        if (kl_text_starts(*line, KL_BYTE_ORDER_MARK)) *line = trim(line->at + 3, end, ' ');
        if (line->size) return true;
    }
    return false;
}

static uint32_t count_lines(const char *at, const char *end) {
    uint32_t lines = 0;
    for (; at < end; at++) lines += *at == '\n' || (*at == '\r' && at[1] != '\n');
    return lines;
}

/* Rewrites the inside of a quoted cell, with its escapes taken out and line ends made LF. Returns its new
 * end. */
static char *unescape(char *at, const char *end, quoting rule) {
    char *to = at;
    for (; at < end; at++) {
        at += rule == QUOTES_ESCAPED ? at[0] == '\\' && (at[1] == '"' || at[1] == '\\')
                                     : *at == '"' || (at[0] == '\r' && at[1] == '\n');
        *to++ = (char)(*at == '\r' ? '\n' : *at);
    }
    return to;
}

/* Says whether the lines from a quote to its closing one look like whole rows, which two stray quotes would
 * merge into one. `before` counts the cells that precede the quote. */
static bool spans_rows(const char *open, const char *close, const char *limit, size_t before,
                       kl_dialect dialect) {
    enum { TOO_MANY_FOR_CHANCE = 8 };
    size_t lines = 0, rows = 0;
    for (const char *at = open, *end; at <= close; at = end + 1, before = 0) {
        end = kl_line_end(at, limit);
        bool whole = before + count_separators(at, end, dialect.separator) + 1 == dialect.width;
        if (!lines && !whole) return false;
        lines += end > at;
        rows += whole;
    }
    size_t least = dialect.quoted ? TOO_MANY_FOR_CHANCE : dialect.width > 2 ? 2 : 3;
    return !dialect.format_1 && dialect.separator != ' ' && dialect.width > 1 && rows >= least &&
           2 * rows > lines;
}

/* Reads the cell whose quote is at `open`, and gives its end. */
static char *take_quoted(kl_input_block *block, char *open, kl_dialect dialect, quoting rule, kl_row *row,
                         kl_text *cell) {
    char separator = dialect.separator;
    char *limit =
        rule == QUOTES_STRAY ? find_end(open, separator) : (char *)block->bytes.data + block->bytes.size;
    char *close = (char *)closing_quote(open, limit, rule);
    uint32_t lines = count_lines(open, close ? close : limit - 1);
    char *end = close ? find_end(close + 1, separator) : limit;
    bool clean = close && !trim(close + 1, end, separator).size;
    block->lines += lines;
    /* A quote that closes before its cell ends is accepted within one line, as in "Heroes" live. Across lines
     * it is refused, because a stray quote would silently swallow whole records. */
    if (rule != QUOTES_STRAY &&
        (!close || (lines && (!clean || spans_rows(open, close, limit, row->cells.count, dialect))))) {
        kl_row_reject(row, "a quote %s; a cell with a quote in it is written \"like \"\"this\"\"\"",
                      clean ? "runs on over lines that look like records" : "is never closed");
        row->lost += lines;
    }
    *cell = clean ? trim(open + 1, unescape(open + 1, close, rule), ' ') : trim(open, end, separator);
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

static const char *split_any(kl_input_block *block, char *at, kl_dialect dialect, kl_row *row) {
    char separator = dialect.separator;
    const char *first = at;
    quoting rule = QUOTES_UNDECIDED;
    for (;; at += separator != ' ') {
        while (is_blank(*at, separator)) at++;
        if (separator == ' ' && kl_ends_line(*at)) return at;
        kl_cell cell = {.column = (uint32_t)row->cells.count, .kind = KL_CELL_TEXT};
        if (*at == '"') {
            if (rule == QUOTES_UNDECIDED)
                rule = choose_quoting(first, (const char *)block->bytes.data + block->bytes.size, false,
                                      dialect);
            at = take_quoted(block, at, dialect, rule, row, &cell.text);
        } else {
            const char *start = at;
            at = find_end(at, separator);
            cell.text = trim(start, at, separator);
        }
        kl_row_add(row, cell);
        if (kl_ends_line(*at)) return at;
    }
}

void kl_lines_split(kl_input_block *block, kl_dialect dialect, kl_row *row) {
    char *start = (char *)block->bytes.data + block->at;
    const char *end = NULL;
    row->line = block->lines;
    row->cells.count = 0;
    row->lost = 0;
#ifdef __SSE2__
    if (dialect.separator != ' ') end = split_plain(start, dialect.separator, row);
#endif
    kl_lines_finish(block, end ? end : split_any(block, start, dialect, row));
}
