#include "data/formats/added_columns.h"

#include <ctype.h>
#include <stdlib.h>

#include "base/json.h"

static size_t shared_bytes(const kl_strings *files) {
    const char *first = files->at[0];
    size_t size = strlen(first);
    for (size_t i = 1; i < files->count; i++) {
        size_t same = 0;
        while (same < size && files->at[i][same] == first[same]) same++;
        size = same;
    }
    while (size && first[size - 1] != '/') size--;
    return size;
}

/* Moves *rest past the path's next `key=value` folder. Returns false if there is none. */
static bool next_folder(kl_text *rest, kl_text *key, kl_text *value) {
    for (kl_text folder; kl_text_split(*rest, '/', &folder, rest);)
        if (kl_text_split(folder, '=', key, value) && key->size) return true;
    return false;
}

static bool is_listed(const json_t *columns, kl_text name) {
    for (size_t i = 0; i < json_array_size(columns); i++) {
        kl_text listed = kl_text_of(kl_json_get_text(json_array_get(columns, i), "name"));
        if (kl_text_loose_hash(listed) == kl_text_loose_hash(name)) return true;
    }
    return false;
}

kl_shared_folders kl_shared_folders_of(const kl_strings *files, const char *parent_columns) {
    kl_shared_folders shared = {.bytes = shared_bytes(files)};
    kl_text rest = {files->at[0], shared.bytes}, key, value;
    if (!parent_columns || !memchr(rest.at, '=', rest.size)) return shared;
    json_t *parent = json_loads(parent_columns, 0, NULL);
    for (uint64_t bit = 1; next_folder(&rest, &key, &value); bit <<= 1)
        if (is_listed(json_object_get(parent, "columns"), key)) shared.inherited |= bit;
    json_decref(parent);
    return shared;
}

uint64_t kl_folder_columns_hash(const kl_strings *files, uint64_t seed) {
    for (size_t i = 0; i < files->count; i++)
        for (kl_text rest = kl_text_of(files->at[i]), key, value; next_folder(&rest, &key, &value);)
            seed = kl_hash(key.at, key.size + 1 + value.size, kl_derive(seed, i));
    return seed;
}

/* Hive and Spark write a character that a path cannot hold as %2F. Returns the end of what it wrote. */
static char *unescape(kl_text text, char *to) {
    for (const char *c = text.at, *end = c + text.size; c < end; c++) {
        bool escape = end - c > 2 && *c == '%' && isxdigit((uint8_t)c[1]) && isxdigit((uint8_t)c[2]);
        *to++ = (char)(escape ? strtol((char[]){c[1], c[2], 0}, NULL, 16) : *c);
        c += escape ? 2 : 0;
    }
    return to;
}

/* The caller owns the name, which is NULL if out of memory. */
static kl_added_column make_column(kl_text name, kl_text value) {
    char *text = calloc(name.size + 1 + value.size + KL_BLOCK_PADDING, 1);
    if (!text) return (kl_added_column){0};
    memcpy(text, name.at, name.size);
    char *start = text + name.size + 1;
    return (kl_added_column){text, {start, (size_t)(unescape(value, start) - start)}};
}

/* It takes over the column, also if it fails. */
static bool add(kl_source *source, kl_added_column column) {
    if (source->label < 0)
        source->label = (int32_t)source->names.count - 1; /* It stays the file's own last. */
    if (column.name && kl_list_push(&source->added, column))
        return !source->names.count || kl_strings_add(&source->names, column.name);
    free(column.name);
    return false;
}

static bool has_column(const kl_source *source, kl_text name) {
    uint64_t hash = kl_text_loose_hash(name);
    for (size_t i = 0; i < source->names.count; i++)
        if (kl_text_loose_hash(kl_text_of(source->names.at[i])) == hash) return true;
    for (size_t i = 0; i < source->added.count; i++)
        if (kl_text_loose_hash(kl_text_of(source->added.at[i].name)) == hash) return true;
    return false;
}

bool kl_add_folder_columns(kl_source *source, kl_shared_folders shared) {
    const kl_known_columns *known = &source->settings->known;
    bool ok = true;
    if (source->empty || source->settings->format_1 || source->format->separate_labels) return true;
    for (kl_text rest = kl_text_of(source->path), key, value; ok && next_folder(&rest, &key, &value);) {
        bool wanted = known->settled ? known->names && kl_names_find(known->names, key) >= 0
                                     : key.at >= source->path + shared.bytes || (shared.inherited & 1);
        shared.inherited >>= 1;
        if (kl_text_is(value, "__HIVE_DEFAULT_PARTITION__")) value.size = 0;
        if (wanted && !has_column(source, key)) ok = add(source, make_column(key, value));
    }
    return ok;
}

kl_code kl_add_missing_columns(kl_source *source, const kl_strings *all_names, kl_error *err) {
    if (!all_names->count || !source->names.count || source->positional) return KL_OK;
    kl_names own = {0};
    bool ok = true;
    size_t before = source->added.count, lacking = 0;
    for (size_t i = 0; ok && i < source->names.count; i++)
        ok = kl_names_add(&own, kl_text_of(source->names.at[i]), i);
    for (size_t i = 0; ok && i < all_names->count; i++) {
        kl_text name = kl_text_of(all_names->at[i]);
        if (kl_names_find(&own, name) >= 0) continue;
        ok = add(source, make_column(name, kl_text_of("")));
        lacking++;
    }
    kl_names_free(&own);
    if (!ok) return kl_fail_memory(err);
    if (!lacking) return KL_OK;
    kl_excerpt first = kl_excerpt_of(kl_text_of(source->added.at[before].name));
    if (lacking == 1)
        kl_source_remark(source, "it lacks the column '%s' of other files, which is missing in its records",
                         first.text);
    else
        kl_source_remark(
            source, "it lacks the column '%s' and %zu more of other files, which are missing in its records",
            first.text, lacking - 1);
    return source->remark.failed ? kl_fail_memory(err) : KL_OK;
}

static void put_first(kl_row *row, const kl_added_column *column) {
    kl_text name = kl_text_of(column->name);
    for (size_t i = 0; i < row->names.count; i++)
        if (kl_text_is(row->names.at[i], column->name)) return;
    if (!kl_row_add_name(row, name)) return;
    memmove(row->names.at + 1, row->names.at, (row->names.count - 1) * sizeof(kl_text));
    row->names.at[0] = name;
    for (size_t i = 0; i < row->cells.count; i++) row->cells.at[i].column++;
    if (column->value.size) kl_row_add(row, (kl_cell){.text = column->value, .kind = KL_CELL_TEXT});
}

void kl_added_columns_fill(const kl_source *source, kl_row *row) {
    for (size_t i = 0; i < source->added.count; i++) {
        const kl_added_column *column = &source->added.at[i];
        if (!source->names.count)
            put_first(row, column);
        else if (column->value.size || source->format->tabular)
            kl_row_add(row, (kl_cell){.text = column->value,
                                      .column = (uint32_t)(source->names.count - source->added.count + i),
                                      .kind = KL_CELL_TEXT});
    }
}

void kl_added_columns_free(kl_source *source) {
    for (size_t i = 0; i < source->added.count; i++) free(source->added.at[i].name);
    free(source->added.at);
}
