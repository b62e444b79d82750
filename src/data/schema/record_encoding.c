#include "data/schema/record_encoding.h"

#include <stdlib.h>

#include "data/schema/cell_value.h"

enum { BLOCK_RECORD_BYTES = 1 << 20, LACKING_LISTED = 8 };

static void write_blank(kl_encoding *encoding) {
    const kl_columns *columns = encoding->columns;
    encoding->bytes = true;
    kl_write_u64(&encoding->blank, KL_NO_LABEL);
    for (const kl_column *c = columns->list.at; c < columns->list.at + columns->list.count; c++) {
        encoding->bytes &= !kl_column_is_dense(c) || c->kind == KL_COLUMN_PIXELS;
        encoding->weighted |= c->kind == KL_COLUMN_WEIGHT;
        if (c->kind != KL_COLUMN_CATEGORICAL) continue;
        kl_write_u64(&encoding->blank, kl_key_of(kl_text_of(""), c->seed));
        encoding->keys++;
    }
    float missing = encoding->bytes ? 0 : NAN;
    for (uint32_t i = 0; i < columns->dense_width; i++)
        kl_write_bytes(&encoding->blank, &missing, encoding->bytes ? 1 : 4);
    if (encoding->weighted) kl_write_bytes(&encoding->blank, &(float){1}, 4);
}

static bool add_spellings(kl_encoding *encoding, const kl_column *column) {
    for (size_t i = 0; encoding->purpose == KL_PURPOSE_SCAN && i < column->categories.count; i++) {
        kl_text text = kl_text_of(column->categories.at[i]);
        if (!kl_id_map_add(&encoding->spellings, kl_key_of(text, column->seed), i) ||
            !kl_id_map_add(&encoding->spellings, kl_loose_key_of(text, column->seed), i))
            return false;
    }
    return true;
}

kl_code kl_encoding_make(const kl_columns *columns, kl_purpose purpose, kl_label_use labels, kl_encoding *out,
                         kl_error *err) {
    *out = (kl_encoding){.columns = columns,
                         .label = kl_columns_label(columns),
                         .purpose = purpose,
                         .labels = labels,
                         .positional = true};
    write_blank(out);
    bool ok = !out->blank.failed;
    for (size_t i = 0; ok && i < columns->list.count; i++) {
        kl_text name = kl_text_of(columns->list.at[i].name);
        uint64_t number;
        out->positional &= kl_number_read_u64(name, &number) && number == i;
        ok = kl_names_add(&out->names, name, i) && add_spellings(out, &columns->list.at[i]);
    }
    for (size_t i = 0; ok && i < columns->label.classes.count; i++) {
        const kl_class *class = &columns->label.classes.at[i];
        ok = kl_id_map_add(&out->classes, class->id, i) &&
             (!isnan(class->value) ||
              kl_id_map_add(&out->loose_classes, kl_text_loose_hash(kl_text_of(class->text)), i));
    }
    return ok ? KL_OK : kl_fail_memory(err);
}

void kl_encoding_free(kl_encoding *encoding) {
    kl_buf_free(&encoding->blank);
    kl_names_free(&encoding->names);
    kl_names_free(&encoding->kept.names);
    free(encoding->classes.slots);
    free(encoding->spellings.slots);
    free(encoding->loose_classes.slots);
    *encoding = (kl_encoding){0};
}

/* A date or an amount of money marks a row as a record just as a known category does. */
static bool is_category(const void *columns, size_t column, kl_text cell) {
    const kl_column *c = &((const kl_columns *)columns)->list.at[column];
    if (kl_column_is_scalar(c))
        return kl_cell_number(c, &(kl_cell){.text = cell}, KL_MARK_POINT, &(double){0}) == KL_NUMBER;
    const kl_strings *categories = &c->categories;
    for (size_t i = 0; i < categories->count; i++)
        if (kl_text_is(cell, categories->at[i])) return true;
    return false;
}

static bool is_ignored(const void *columns, size_t column) {
    return kl_column_is_unread(&((const kl_columns *)columns)->list.at[column]);
}

void kl_encoding_inform(const kl_encoding *encoding, kl_read_settings *settings) {
    settings->known = (kl_known_columns){.count = encoding->columns->list.count,
                                         .names = encoding->positional ? NULL : &encoding->names,
                                         .settled = encoding->purpose == KL_PURPOSE_SCAN,
                                         .has_numbers = encoding->columns->dense_width,
                                         .is_category = is_category,
                                         .is_ignored = is_ignored,
                                         .columns = encoding->columns,
                                         .kept = encoding->kept.count ? &encoding->kept.names : NULL};
    settings->block_records = KL_MIN(settings->block_records, BLOCK_RECORD_BYTES / encoding->blank.size + 1);
}

static bool needs_label(const kl_encoding *encoding) {
    return encoding->purpose != KL_PURPOSE_SCAN || encoding->labels >= KL_LABELS_NUMBERS;
}

static kl_code bind_by_place(const kl_encoding *encoding, kl_source *source, kl_error *err) {
    const kl_columns *columns = encoding->columns;
    const kl_column *label = kl_columns_label(columns);
    size_t width = source->names.count, all = columns->list.count;
    const char *origin =
        encoding->purpose == KL_PURPOSE_SCAN ? "the training data had" : "the first file has";
    bool unlabelled = label && width + 1 == all;
    if (width != all && (!unlabelled || needs_label(encoding)))
        return kl_fail(err, KL_EDATA, 0, "%s has %zu column%s%s, but %s %zu%s", source->path, width,
                       width == 1 ? "" : "s", source->positional ? " and no header" : "", origin, all,
                       label ? ", with the label" : "");
    /* Only a folder gives a named column after a numbered label. The file may lack either of the two. */
    const char *last = columns->list.at[all - 1].name;
    if (unlabelled && !source->added.count && last[strspn(last, "0123456789")] &&
        !label->name[strspn(label->name, "0123456789")])
        return kl_fail(err, KL_EDATA, 0, "%s lacks the column '%s'; put it in a folder named %s=VALUE",
                       source->path, kl_excerpt_of(kl_text_of(last)).text,
                       kl_excerpt_of(kl_text_of(last)).text);
    bool renamed = false;
    for (size_t i = 0; i < width; i++) {
        source->binding[i] = (int32_t)(i + (unlabelled && columns->list.at + i >= label));
        renamed |= strcmp(source->names.at[i], columns->list.at[source->binding[i]].name) != 0;
    }
    if (renamed && !source->positional)
        kl_buf_printf(&source->remark, "%sits columns are matched by position, not by name, as %s no header",
                      source->remark.size ? "; " : "", origin);
    return KL_OK;
}

static kl_code check_lacking(const kl_encoding *encoding, const kl_source *source, const bool *bound,
                             kl_error *err) {
    const kl_columns *columns = encoding->columns;
    kl_buf names = {0};
    size_t lacking = 0;
    bool strange = source->format->tabular;
    for (size_t i = 0; i < columns->list.count; i++) {
        const kl_column *column = &columns->list.at[i];
        strange &= !bound[i];
        if (bound[i] || kl_column_is_unread(column) ||
            (column->kind == KL_COLUMN_WEIGHT && (encoding->purpose == KL_PURPOSE_SCAN || !column->named)) ||
            (column->kind == KL_COLUMN_LABEL && !needs_label(encoding)))
            continue;
        if (lacking++ < LACKING_LISTED)
            kl_buf_printf(&names, "%s'%s'", names.size ? ", " : "",
                          kl_excerpt_of(kl_text_of(column->name)).text);
    }
    kl_code rc = names.failed ? kl_fail_memory(err) : KL_OK;
    if (!rc && lacking == 1 && source->format->separate_labels && !source->label_path)
        rc = kl_fail(err, KL_EINVAL, 0, "%s holds IDX images: name their label file with --test-label",
                     source->path);
    else if (!rc && lacking)
        rc = kl_fail(err, KL_EDATA, 0, "%s lacks the column%s %s%s of %s%s", source->path,
                     lacking == 1 ? "" : "s", (const char *)names.data,
                     lacking > LACKING_LISTED ? " and more" : "",
                     encoding->purpose == KL_PURPOSE_SCAN ? "the training data" : "the first file",
                     strange ? "; if its first row is a record, pass --header no" : "");
    kl_buf_free(&names);
    return rc;
}

static kl_code bind_by_name(const kl_encoding *encoding, kl_source *source, kl_error *err) {
    bool *bound = calloc(encoding->columns->list.count + 1, sizeof *bound);
    if (!bound) return kl_fail_memory(err);
    for (int loosely = 0; loosely < 2; loosely++) {
        for (size_t i = 0; i < source->names.count; i++) {
            if (loosely && source->binding[i] >= 0) continue;
            kl_text name = kl_text_of(source->names.at[i]);
            int32_t place =
                loosely ? kl_names_find(&encoding->names, name) : kl_names_find_exact(&encoding->names, name);
            source->binding[i] = place >= 0 && !bound[place] ? place : -1;
            if (place >= 0) bound[place] = true;
            if (loosely && place < 0 && encoding->purpose != KL_PURPOSE_SCAN && !source->remark.size)
                kl_buf_printf(&source->remark, "its column '%s' is left out, as the first file lacks it",
                              kl_excerpt_of(name).text);
        }
    }
    kl_code rc = check_lacking(encoding, source, bound, err);
    free(bound);
    return rc;
}

kl_code kl_encoding_bind(const kl_encoding *encoding, kl_source *source, kl_error *err) {
    if (!source->names.count) return KL_OK;
    source->binding = calloc(source->names.count, sizeof *source->binding);
    if (!source->binding) return kl_fail_memory(err);
    bool by_place = source->positional || (encoding->positional && source->format->tabular);
    if (by_place ? bind_by_place(encoding, source, err) : bind_by_name(encoding, source, err))
        return err->code;
    return kl_kept_columns_bind(&encoding->kept, encoding->columns, source, err);
}

enum { LANES = 16 }; /* The compiler vectorises an inner loop of fixed length. */

static void widen(const uint8_t *restrict bytes, float *restrict out, size_t count) {
    size_t i = 0;
    for (; i + LANES <= count; i += LANES)
        for (size_t lane = 0; lane < LANES; lane++) out[i + lane] = bytes[i + lane];
    for (; i < count; i++) out[i] = bytes[i];
}

void kl_record_dense(const kl_encoding *encoding, kl_text record, float *out) {
    const uint8_t *dense = (const uint8_t *)record.at + 8 + 8 * (size_t)encoding->keys;
    if (encoding->bytes)
        widen(dense, out, encoding->columns->dense_width);
    else
        memcpy(out, dense, encoding->columns->dense_width * sizeof *out);
}
