#include "data/formats/parquet_metadata.h"

#include <stdlib.h>

#include "data/formats/thrift.h"

enum { REQUIRED, OPTIONAL, REPEATED };
enum { DEEPEST = 64, LONGEST_NAME = 1024, MOST_DECIMAL_PLACES = 76 };

/* A node of the schema's tree. */
typedef struct {
    kl_text name;
    uint64_t repetition, children;
    kl_parquet_type type;
    const char *unreadable;
    bool is_leaf, is_list;
} element;

/* What a node passes on to those below it. */
typedef struct {
    size_t name_size;
    int depth, lists;
    int unnamed; /* So many of the next levels only spell out a list, and are left out of the name. */
    uint8_t value_level, item_level;
    bool hidden; /* A node above stands for all of them, as one column that cannot be read. */
} ancestry;

typedef struct {
    kl_reader reader;
    kl_parquet_footer *footer;
    size_t elements_left;
    kl_buf name;
    bool no_memory;
} parser;

static uint32_t read_u32(kl_reader *r, kl_thrift_field field) {
    uint64_t value = kl_thrift_count(r, field);
    return (uint32_t)KL_MIN(value, UINT32_MAX);
}

/* Older writers give only this annotation. */
static void apply_converted_type(uint64_t code, element *e) {
    enum {
        MAP = 1,
        KEY_VALUE,
        LIST,
        DECIMAL = 5,
        DATE,
        TIME_MS,
        TIME_US,
        TIMESTAMP_MS,
        TIMESTAMP_US,
        UINT8,
        UINT64 = 14,
        BSON = 20,
        INTERVAL
    };
    if (code == MAP || code == KEY_VALUE) e->unreadable = "a map";
    if (code == BSON) e->unreadable = "BSON";
    if (code == INTERVAL) e->unreadable = "an interval";
    if (code == LIST) e->is_list = true;
    if (code == DECIMAL) e->type.logical = KL_PARQUET_DECIMAL;
    if (code == DATE) e->type.logical = KL_PARQUET_DATE;
    if (code >= UINT8 && code <= UINT64) e->type.logical = KL_PARQUET_UNSIGNED;
    if (code < TIME_MS || code > TIMESTAMP_US) return;
    e->type.logical = code <= TIME_US ? KL_PARQUET_TIME : KL_PARQUET_TIMESTAMP;
    e->type.scale = code == TIME_MS || code == TIMESTAMP_MS ? 3 : 6;
}

static void read_logical_type(kl_reader *r, kl_thrift_field outer, element *e) {
    enum {
        MAP = 2,
        LIST,
        DECIMAL = 5,
        DATE,
        TIME,
        TIMESTAMP,
        INTEGER = 10,
        BSON = 13,
        UUID,
        FLOAT16,
        VARIANT,
        GEOMETRY,
        GEOGRAPHY
    };
    static const kl_parquet_logical meanings[GEOGRAPHY + 1] = {
        [DECIMAL] = KL_PARQUET_DECIMAL,     [DATE] = KL_PARQUET_DATE, [TIME] = KL_PARQUET_TIME,
        [TIMESTAMP] = KL_PARQUET_TIMESTAMP, [UUID] = KL_PARQUET_UUID, [FLOAT16] = KL_PARQUET_FLOAT16};
    static const char *const unreadable[GEOGRAPHY + 1] = {[MAP] = "a map",
                                                          [BSON] = "BSON",
                                                          [VARIANT] = "a variant",
                                                          [GEOMETRY] = "a geometry",
                                                          [GEOGRAPHY] = "a geography"};
    for (kl_thrift_field kind = kl_thrift_enter(r, outer); kl_thrift_next(r, &kind);) {
        bool known = kind.id >= 0 && kind.id <= GEOGRAPHY;
        e->type.logical = known ? meanings[kind.id] : KL_PARQUET_AS_STORED;
        e->unreadable = known ? unreadable[kind.id] : "of a type that is newer than Kilter";
        e->is_list = kind.id == LIST;
        for (kl_thrift_field f = kl_thrift_enter(r, kind); kl_thrift_next(r, &f);) {
            if (kind.id == DECIMAL && f.id == 1) {
                e->type.scale = read_u32(r, f);
            } else if (kind.id == INTEGER && f.id == 2) {
                if (!kl_thrift_bool(r, f)) e->type.logical = KL_PARQUET_UNSIGNED;
            } else if ((kind.id == TIME || kind.id == TIMESTAMP) && f.id == 2) {
                /* The units 1 to 3 are milliseconds, microseconds and nanoseconds. */
                for (kl_thrift_field unit = kl_thrift_enter(r, f); kl_thrift_next(r, &unit);
                     kl_thrift_skip(r, unit))
                    e->type.scale = 3 * (uint32_t)unit.id;
            } else {
                kl_thrift_skip(r, f);
            }
        }
    }
}

static element read_element(kl_reader *r) {
    element e = {.name = {"", 0}};
    uint64_t physical = 0, converted = 0;
    bool logical = false;
    for (kl_thrift_field f = {0}; kl_thrift_next(r, &f);) {
        switch (f.id) {
        case 1: physical = kl_thrift_count(r, f), e.is_leaf = true; break;
        case 2: e.type.width = (uint32_t)kl_read_zigzag(r); break;
        case 3: e.repetition = kl_thrift_count(r, f); break;
        case 4: e.name = kl_thrift_text(r, f); break;
        case 5: e.children = kl_thrift_count(r, f); break;
        case 6: converted = kl_thrift_count(r, f); break;
        case 7: e.type.scale = (uint32_t)kl_read_zigzag(r); break;
        case 10: read_logical_type(r, f, &e), logical = true; break;
        default: kl_thrift_skip(r, f);
        }
    }
    if (!logical) apply_converted_type(converted, &e);
    static const uint32_t widths[] = {0, 4, 8, 12, 4, 8, 0};
    if (physical < KL_COUNT(widths)) e.type.width = widths[physical];
    if (physical > KL_PARQUET_FIXED_BYTES || e.repetition > REPEATED) r->failed = true;
    e.type.physical = (kl_parquet_physical)physical;
    e.is_leaf &= !e.children;
    return e;
}

static bool is_valid(kl_parquet_type t) {
    bool integer = t.physical == KL_PARQUET_INT32 || t.physical == KL_PARQUET_INT64;
    bool fixed = t.physical == KL_PARQUET_FIXED_BYTES;
    if (fixed && (!t.width || t.width > KL_MAX_RECORD_BYTES)) return false;
    switch (t.logical) {
    case KL_PARQUET_UNSIGNED: return integer;
    case KL_PARQUET_DECIMAL:
        return (integer || t.physical >= KL_PARQUET_BYTES) && t.scale <= MOST_DECIMAL_PLACES;
    case KL_PARQUET_DATE: return t.physical == KL_PARQUET_INT32;
    case KL_PARQUET_TIME:
    case KL_PARQUET_TIMESTAMP: return integer && t.scale >= 3 && t.scale <= 9;
    case KL_PARQUET_UUID: return fixed && t.width == 16;
    case KL_PARQUET_FLOAT16: return fixed && t.width == 2;
    default: return true;
    }
}

static void add_column(parser *p, const element *e, ancestry a) {
    kl_buf scratch = {0};
    kl_parquet_column column = {
        .name = strdup(kl_text_normalise((kl_text){(const char *)p->name.data, a.name_size}, &scratch).at),
        .unreadable = e->unreadable        ? e->unreadable
                      : a.lists > 1        ? "a list of lists"
                      : !is_valid(e->type) ? "of an invalid type"
                                           : NULL,
        .leaf = p->footer->leaves,
        .type = e->type,
        .value_level = a.value_level,
        .item_level = a.item_level,
        .is_list = a.lists > 0};
    if (scratch.failed || !column.name || !kl_list_push(&p->footer->columns, column)) {
        free(column.name);
        p->no_memory = p->reader.failed = true;
    }
    kl_buf_free(&scratch);
}

/* A list is a group with one repeated child. That child in turn wraps the item, unless it is the item itself,
 * which older writers show by naming it "array" or "NAME_tuple". */
static bool wraps_item(const element *e) {
    return e->children == 1 && !kl_text_is(e->name, "array") &&
           !(e->name.size > 6 && !memcmp(e->name.at + e->name.size - 6, "_tuple", 6));
}

static void read_node(parser *p, ancestry a) {
    if (!p->elements_left-- || a.depth > DEEPEST) p->reader.failed = true;
    element e = read_element(&p->reader);
    if (p->reader.failed) return;
    p->name.size = a.name_size;
    if (a.depth && !a.unnamed) {
        kl_write_bytes(&p->name, ".", a.depth > 1);
        kl_write_bytes(&p->name, e.name.at,
                       KL_MIN(e.name.size, LONGEST_NAME - KL_MIN(a.name_size, LONGEST_NAME)));
    }
    a.name_size = p->name.size;
    a.unnamed = e.is_list ? 2 : a.unnamed == 2 && wraps_item(&e);
    if (a.depth) a.value_level += e.repetition != REQUIRED;
    if (a.depth && e.repetition == REPEATED) a.lists++, a.item_level = a.value_level;
    /* pandas stores row numbers under this name. */
    a.hidden |= a.depth == 1 && kl_text_starts(e.name, "__index_level_");
    if (a.depth && !a.hidden && (e.is_leaf || e.unreadable)) add_column(p, &e, a);
    p->footer->leaves += a.depth && e.is_leaf;
    a.hidden |= a.depth && e.unreadable;
    a.depth++;
    for (uint64_t i = 0; i < e.children && !p->reader.failed && p->footer->columns.count <= KL_MAX_COLUMNS;
         i++)
        read_node(p, a);
}

static kl_parquet_chunk read_chunk(kl_reader *r) {
    kl_parquet_chunk chunk = {0};
    uint64_t dictionary = 0;
    bool described = false;
    for (kl_thrift_field outer = {0}; kl_thrift_next(r, &outer);) {
        if (outer.id == 1) {
            chunk.elsewhere |= kl_thrift_text(r, outer).size > 0;
        } else if (outer.id != 3) {
            chunk.elsewhere |= outer.id == 8;
            kl_thrift_skip(r, outer);
        } else {
            for (kl_thrift_field f = kl_thrift_enter(r, outer); kl_thrift_next(r, &f);) {
                switch (f.id) {
                case 4: chunk.codec = kl_thrift_count(r, f); break;
                case 5: chunk.values = kl_thrift_count(r, f); break;
                case 7: chunk.size_bytes = kl_thrift_count(r, f); break;
                case 9: chunk.offset = kl_thrift_count(r, f), described = true; break;
                case 11: dictionary = kl_thrift_count(r, f); break;
                default: kl_thrift_skip(r, f);
                }
            }
        }
    }
    /* Some writers give an offset of 0 for a dictionary that is absent. */
    if (dictionary && dictionary < chunk.offset) chunk.offset = dictionary;
    if (!described && !chunk.elsewhere) r->failed = true;
    return chunk;
}

static void read_row_group(parser *p) {
    kl_reader *r = &p->reader;
    kl_parquet_footer *footer = p->footer;
    uint64_t rows = 0;
    for (kl_thrift_field f = {0}; kl_thrift_next(r, &f);) {
        if (f.id == 3)
            rows = kl_thrift_count(r, f);
        else if (f.id != 1)
            kl_thrift_skip(r, f);
        else
            for (size_t count = kl_thrift_structs(r, f); count-- && !r->failed;)
                if (!kl_list_push(&footer->chunks, read_chunk(r))) p->no_memory = r->failed = true;
    }
    if (!kl_list_push(&footer->group_rows, rows)) p->no_memory = true;
    if (!footer->leaves || footer->chunks.count != footer->group_rows.count * footer->leaves)
        r->failed = true;
}

kl_code kl_parquet_footer_parse(kl_text bytes, kl_parquet_footer *out, kl_error *err) {
    *out = (kl_parquet_footer){0};
    parser p = {.reader = kl_text_reader(bytes), .footer = out};
    kl_reader *r = &p.reader;
    uint64_t rows = 0, group_rows = 0;
    for (kl_thrift_field f = {0}; out->columns.count <= KL_MAX_COLUMNS && kl_thrift_next(r, &f);) {
        if (f.id == 2 && !out->leaves) {
            p.elements_left = kl_thrift_structs(r, f);
            read_node(&p, (ancestry){0});
            r->failed |= p.elements_left > 0;
        } else if (f.id == 3) {
            rows = kl_thrift_count(r, f);
        } else if (f.id == 4) {
            for (size_t count = kl_thrift_structs(r, f); count-- && !r->failed;) read_row_group(&p);
        } else {
            kl_thrift_skip(r, f);
        }
    }
    for (size_t i = 0; i < out->group_rows.count; i++)
        r->failed |= __builtin_add_overflow(group_rows, out->group_rows.at[i], &group_rows);
    p.no_memory |= p.name.failed;
    kl_buf_free(&p.name);
    if (p.no_memory) return kl_fail_memory(err);
    if (out->columns.count > KL_MAX_COLUMNS)
        return kl_fail(err, KL_EDATA, 0, "it has more than the limit of %d columns", KL_MAX_COLUMNS);
    /* Some old writers leave the total at 0. */
    if (r->failed || (rows && rows != group_rows) || (group_rows && !out->columns.count))
        return kl_fail(err, KL_EDATA, 0, "its Parquet footer is damaged; copy or write the file again");
    return KL_OK;
}

void kl_parquet_footer_free(kl_parquet_footer *footer) {
    for (size_t i = 0; i < footer->columns.count; i++) free(footer->columns.at[i].name);
    free(footer->columns.at);
    free(footer->group_rows.at);
    free(footer->chunks.at);
    *footer = (kl_parquet_footer){0};
}

/* Reads the part of a page's header that depends on its type, given as the target of each field. */
static void read_page_fields(kl_reader *r, kl_thrift_field outer, uint64_t *const targets[7],
                             kl_parquet_page *page) {
    for (kl_thrift_field f = kl_thrift_enter(r, outer); kl_thrift_next(r, &f);) {
        if (f.id > 0 && f.id < 7 && targets[f.id])
            *targets[f.id] = kl_thrift_count(r, f);
        else if (outer.id == 8 && f.id == 7)
            page->compressed = kl_thrift_bool(r, f);
        else
            kl_thrift_skip(r, f);
    }
}

kl_parquet_page kl_parquet_page_parse(kl_reader *r) {
    kl_parquet_page page = {.compressed = true};
    uint64_t *const data[7] = {
        [1] = &page.values, &page.encoding, &page.definition_encoding, &page.repetition_encoding};
    uint64_t *const dictionary[7] = {[1] = &page.values, &page.encoding};
    uint64_t *const data_v2[7] = {
        [1] = &page.values, [4] = &page.encoding, &page.definition_bytes, &page.repetition_bytes};
    for (kl_thrift_field f = {0}; kl_thrift_next(r, &f);) {
        switch (f.id) {
        case 1: page.type = kl_thrift_count(r, f); break;
        case 2: page.unpacked_bytes = read_u32(r, f); break;
        case 3: page.packed_bytes = read_u32(r, f); break;
        case 4: page.crc = (uint32_t)kl_read_zigzag(r), page.has_crc = true; break;
        case 5: read_page_fields(r, f, data, &page); break;
        case 7: read_page_fields(r, f, dictionary, &page); break;
        case 8: read_page_fields(r, f, data_v2, &page); break;
        default: kl_thrift_skip(r, f);
        }
    }
    return page;
}
