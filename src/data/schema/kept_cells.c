#include "data/schema/kept_cells.h"

#include <stdlib.h>

kl_code kl_kept_columns_make(const char *const *list, size_t count, kl_kept_columns *out, kl_error *err) {
    *out = (kl_kept_columns){.list = list, .count = count};
    for (size_t i = 0; i < count; i++) {
        kl_text name = kl_text_of(list[i]);
        if (kl_names_find_exact(&out->names, name) >= 0)
            return kl_fail(err, KL_EINVAL, 0, "the column '%s' is named twice", kl_excerpt_of(name).text);
        if (!kl_names_add(&out->names, name, i)) return kl_fail_memory(err);
    }
    return KL_OK;
}

typedef enum { EXACTLY, LOOSELY, AS_IN_TRAINING, MATCHINGS } matching;

/* A file with no header has its columns' names only from the training data. */
static int32_t find(const kl_kept_columns *kept, const kl_columns *columns, const kl_source *source, size_t i,
                    matching how) {
    if (how == EXACTLY) return kl_names_find_exact(&kept->names, kl_text_of(source->names.at[i]));
    if (how == LOOSELY) return kl_names_find(&kept->names, kl_text_of(source->names.at[i]));
    if (source->binding[i] < 0) return -1;
    return kl_names_find(&kept->names, kl_text_of(columns->list.at[source->binding[i]].name));
}

kl_code kl_kept_columns_bind(const kl_kept_columns *kept, const kl_columns *columns, kl_source *source,
                             kl_error *err) {
    if (!kept->count || !source->names.count) return KL_OK;
    source->kept = calloc(source->names.count, sizeof *source->kept);
    bool *found = calloc(kept->count, sizeof *found);
    kl_code rc = source->kept && found ? KL_OK : kl_fail_memory(err);
    for (matching how = EXACTLY; !rc && how < MATCHINGS; how++) {
        for (size_t i = 0; i < source->names.count; i++) {
            if (how != EXACTLY && source->kept[i] >= 0) continue;
            int32_t place = find(kept, columns, source, i, how);
            source->kept[i] = place >= 0 && !found[place] ? place : -1;
            if (place >= 0) found[place] = true;
        }
    }
    for (size_t k = 0; !rc && k < kept->count; k++)
        if (!found[k])
            rc = kl_fail(err, KL_EDATA, 0, "%s has no column '%s'; `kilter data stats` lists its columns",
                         source->path, kl_excerpt_of(kl_text_of(kept->list[k])).text);
    free(found);
    return rc;
}

static void write_cell(const kl_cell *cell, bool first, kl_buf *out) {
    if (!first) kl_write_u8(out, cell->kind == KL_CELL_PAIR ? ' ' : '|');
    switch (cell->kind) {
    case KL_CELL_TEXT:
    case KL_CELL_STRING: kl_write_bytes(out, cell->text.at, cell->text.size); break;
    case KL_CELL_INTEGER: kl_buf_printf(out, "%lld", (long long)cell->integer); break;
    case KL_CELL_REAL:
        kl_buf_printf(out, "%s", isnan(cell->real) ? "" : kl_number_spell(cell->real).text);
        break;
    case KL_CELL_PAIR:
        kl_buf_printf(out, "%llu:%s", (unsigned long long)cell->pair.key,
                      kl_number_spell(cell->pair.value).text);
        break;
    case KL_CELL_PIXELS:
        for (size_t i = 0; i < cell->text.size; i++)
            kl_buf_printf(out, i ? "|%u" : "%u", (uint8_t)cell->text.at[i]);
    }
}

void kl_keep_cells(const kl_kept_columns *kept, const kl_source *source, const kl_row *row,
                   kl_cell_keeper *keeper) {
    kl_buf *out = &keeper->text;
    out->size = 0;
    out->failed |= !kl_list_reserve(&keeper->firsts, kept->count);
    if (out->failed) return;
    uint32_t *firsts = memset(keeper->firsts.at, 0, kept->count * sizeof *firsts);
    for (size_t i = 0; i < row->cells.count; i += kl_row_run(row, i)) {
        uint32_t column = row->cells.at[i].column;
        int32_t place =
            source->kept ? source->kept[column] : kl_names_find(&kept->names, row->names.at[column]);
        if (place < 0) continue;
        if (source->kept || !firsts[place] || kl_text_is(row->names.at[column], kept->list[place]))
            firsts[place] = (uint32_t)i + 1;
    }
    for (size_t k = 0; k < kept->count; k++) {
        size_t start = out->size, count = firsts[k] ? kl_row_run(row, firsts[k] - 1) : 0;
        kl_write_u32(out, 0);
        for (size_t i = 0; i < count; i++) write_cell(&row->cells.at[firsts[k] - 1 + i], !i, out);
        if (!out->failed) memcpy(out->data + start, &(uint32_t){(uint32_t)(out->size - start - 4)}, 4);
    }
}

void kl_cell_keeper_free(kl_cell_keeper *keeper) {
    free(keeper->firsts.at);
    kl_buf_free(&keeper->text);
}

kl_text kl_next_kept_cell(kl_text *cells) {
    uint32_t size;
    memcpy(&size, cells->at, sizeof size);
    kl_text cell = {cells->at + sizeof size, size};
    *cells = (kl_text){cell.at + size, cells->size - sizeof size - size};
    return cell;
}
