/* predictor_rows.c: the calls of kilter/predictor.h that take rows. Values in memory become the cells that a
 * file's reader would give, and go through the encoder of the training data from there. */
#include <stdlib.h>

#include "data/dataset/batch.h"
#include "data/formats/sparse_text.h"
#include "data/schema/cell_value.h"
#include "data/schema/encode_row.h"
#include "models/predictor.h"

enum { MOST_BATCH_KEYS = 1 << 16 }; /* A batch of long texts ends early, to bound the network's memory. */

/* The memory of a column's cell in the current row. */
typedef struct {
    char word[8]; /* The encoder reads a short string as a whole word, so it is copied here. */
    kl_buf pixels;
} cell_room;

typedef struct {
    kl_predictor *predictor;
    const kl_values *columns;
    size_t rows, next_row;
    kl_source source; /* It has a name and a binding for each of `columns`. */
    cell_room *rooms;
    kl_row row;
    kl_encoder encoder;
    kl_buf record;
    kl_batcher batcher;
} table_reader;

static const kl_format in_memory = {.name = "memory"};

static bool rises(const uint64_t *ends, size_t count) {
    for (size_t i = 1; i < count; i++)
        if (ends[i] < ends[i - 1]) return false;
    return true;
}

static kl_code check_values(const kl_values *v, size_t rows, kl_error *err) {
    if (!v->name) return kl_fail(err, KL_EINVAL, 0, "a column has no name");
    size_t count = v->row_ends && rows ? v->row_ends[rows - 1] : rows;
    const char *problem = !!v->reals + !!v->integers + !!v->text > 1 ? "has values of several types"
                          : v->indices && !v->reals                  ? "has indices, but no reals"
                          : v->row_ends && !rises(v->row_ends, rows) ? "has row_ends that fall"
                          : v->text && count && (!v->text_ends || !rises(v->text_ends, count))
                              ? "needs text_ends that never fall"
                              : NULL;
    if (!problem) return KL_OK;
    return kl_fail(err, KL_EINVAL, 0, "column '%s' %s", kl_excerpt_of(kl_text_of(v->name)).text, problem);
}

/* The caller closes the reader, also after a failure, and binds its source. */
static kl_code open_reader(table_reader *t, kl_predictor *predictor, const kl_values *columns, size_t count,
                           size_t rows, kl_error *err) {
    *t = (table_reader){.predictor = predictor,
                        .columns = columns,
                        .rows = rows,
                        .source = {.path = "the input", .format = &in_memory, .mark = KL_MARK_POINT}};
    if (!count || count > KL_MAX_COLUMNS)
        return kl_fail(err, KL_EDATA, 0, "the input has %zu columns, and must have from 1 to %d", count,
                       KL_MAX_COLUMNS);
    t->rooms = calloc(count, sizeof *t->rooms);
    if (!t->rooms || !kl_list_reserve(&t->source.names, count)) return kl_fail_memory(err);
    for (size_t i = 0; i < count; i++) {
        if (check_values(&columns[i], rows, err)) return kl_error_code(err);
        t->source.names.at[t->source.names.count++] = (char *)columns[i].name;
    }
    return KL_OK;
}

static void close_reader(table_reader *t) {
    for (size_t i = 0; i < t->source.names.count; i++) kl_buf_free(&t->rooms[i].pixels);
    free(t->rooms);
    free(t->source.names.at);
    free(t->source.binding);
    kl_row_free(&t->row);
    kl_encoder_free(&t->encoder);
    kl_buf_free(&t->record);
    kl_batcher_free(&t->batcher);
}

static kl_text trim(kl_text text) {
    while (text.size && (*text.at == ' ' || *text.at == '\t')) text.at++, text.size--;
    while (text.size && (text.at[text.size - 1] == ' ' || text.at[text.size - 1] == '\t')) text.size--;
    return text;
}

/* A CSV file's " a" and 12.0 are the categories a and 12, but a Parquet file's strings stay as they are. The
 * model does not say which format it learnt from, so a string stays as it is if the model knows it so. */
static bool is_known_string(table_reader *t, const kl_column *column, kl_text text) {
    bool may_differ = trim(text).size != text.size || memchr(text.at, '.', text.size) ||
                      memchr(text.at, ',', text.size) || memchr(text.at, '+', text.size);
    if (!may_differ) return false;
    kl_cell string = {.text = text, .kind = KL_CELL_STRING};
    kl_text category = kl_category_of(column, &string, KL_MARK_POINT, &t->encoder.scratch);
    return kl_predictor_has_key(t->predictor, kl_key_of(category, column->seed));
}

static kl_cell text_cell(table_reader *t, size_t index, const kl_column *column, kl_text text, bool alone) {
    bool list = column->kind == KL_COLUMN_LIST;
    bool string = (list || column->kind == KL_COLUMN_CATEGORICAL) && is_known_string(t, column, text);
    /* The item of a list is not cut up again, which a table's cell would be. */
    if (!string && list && alone && t->columns[index].row_ends && !column->separator)
        string = memchr(text.at, '|', text.size) || memchr(text.at, ';', text.size) ||
                 memchr(text.at, ',', text.size);
    if (!string) return (kl_cell){.text = trim(text), .kind = KL_CELL_TEXT};
    if (alone && text.size < sizeof t->rooms->word)
        text.at = memcpy(t->rooms[index].word, text.at, text.size);
    return (kl_cell){.text = text, .kind = KL_CELL_STRING};
}

static bool is_missing(const kl_values *v, size_t i) {
    return (v->missing && v->missing[i]) || (!v->reals && !v->integers && !v->text);
}

static kl_text text_at(const kl_values *v, size_t i) {
    size_t start = i ? v->text_ends[i - 1] : 0;
    return (kl_text){v->text + start, v->text_ends[i] - start};
}

static void add_value(table_reader *t, uint32_t index, const kl_column *column, size_t i, bool alone) {
    const kl_values *v = &t->columns[index];
    kl_cell cell = {.text = kl_text_of(""), .kind = KL_CELL_TEXT};
    if (is_missing(v, i)) {
        if (alone || column->kind == KL_COLUMN_SPARSE) return; /* Otherwise it keeps its place in a vector. */
    } else if (v->text && column->kind == KL_COLUMN_SPARSE) {
        if (*column->name == '|')
            kl_vowpal_wabbit_add_features(kl_text_of(column->name), 1, text_at(v, i), index, &t->row);
        else
            kl_libsvm_add_features(text_at(v, i), index, &t->row);
        return;
    } else if (v->text) {
        cell = text_cell(t, index, column, text_at(v, i), alone);
    } else if (v->indices) {
        cell = (kl_cell){.pair = {v->indices[i], v->reals[i]}, .kind = KL_CELL_PAIR};
    } else if (v->integers) {
        cell = (kl_cell){.integer = v->integers[i], .kind = KL_CELL_INTEGER};
    } else if (alone && isnan(v->reals[i])) {
        return;
    } else if (v->was_float32 && isfinite(v->reals[i]) && fabs(v->reals[i]) >= 0x1p24 &&
               (column->kind == KL_COLUMN_CATEGORICAL || column->kind == KL_COLUMN_LIST)) {
        kl_reject_rounded_id(&t->row, column);
        return;
    } else {
        cell = (kl_cell){.real = v->reals[i], .kind = KL_CELL_REAL};
    }
    cell.column = index;
    kl_row_add(&t->row, cell);
}

static void add_image(table_reader *t, uint32_t index, const kl_column *column, size_t first, size_t end) {
    const kl_values *v = &t->columns[index];
    kl_buf *pixels = &t->rooms[index].pixels;
    pixels->size = 0;
    for (size_t i = first; i < end && !t->row.lost; i++) {
        double value = is_missing(v, i) || v->text ? NAN : v->reals ? v->reals[i] : (double)v->integers[i];
        if (value >= 0 && value <= UINT8_MAX && value == floor(value))
            kl_write_u8(pixels, (uint8_t)value);
        else
            kl_row_reject(&t->row, "the pixels of column '%s' must be whole numbers from 0 to 255",
                          kl_excerpt_of(kl_text_of(column->name)).text);
    }
    if (pixels->failed) kl_row_fail_memory(&t->row);
    kl_row_add(&t->row, (kl_cell){.text = {(const char *)pixels->data, pixels->size},
                                  .column = index,
                                  .kind = KL_CELL_PIXELS});
}

static kl_code add_row(table_reader *t, size_t r, kl_error *err) {
    const kl_encoding *encoding = &t->predictor->encoding;
    t->row.cells.count = t->record.size = 0;
    for (uint32_t index = 0; index < t->source.names.count; index++) {
        int32_t place = t->source.binding[index];
        const kl_column *column = place < 0 ? NULL : &encoding->columns->list.at[place];
        if (!column || !kl_column_is_input(column)) continue;
        const uint64_t *ends = t->columns[index].row_ends;
        size_t first = !ends ? r : r ? ends[r - 1] : 0, end = ends ? ends[r] : r + 1;
        if (column->kind == KL_COLUMN_PIXELS)
            add_image(t, index, column, first, end);
        else
            for (size_t i = first; i < end && !t->row.lost; i++)
                add_value(t, index, column, i, end - first == 1);
    }
    if (t->row.lost || !kl_encode(encoding, &t->encoder, &t->source, &t->row, &t->record))
        return t->row.failed ? kl_fail_memory(err)
                             : kl_fail(err, KL_EDATA, 0, "row %zu: %s", r, t->row.problem);
    kl_batcher_add(&t->batcher, encoding, (kl_text){(const char *)t->record.data, t->record.size});
    return KL_OK;
}

static uint32_t batch_size(const table_reader *t) {
    return kl_prediction_batch_size(&t->predictor->network.arch, &t->predictor->columns);
}

static kl_code next_batch(table_reader *t, kl_batch *out, kl_error *err) {
    kl_batcher_clear(&t->batcher);
    for (size_t end = KL_MIN(t->rows, t->next_row + batch_size(t));
         t->next_row < end && t->batcher.keys.size < MOST_BATCH_KEYS * sizeof(uint64_t); t->next_row++)
        if (add_row(t, t->next_row, err)) return kl_error_code(err);
    return kl_batcher_finish(&t->batcher, &t->predictor->encoding, out, err);
}

static kl_code bind(table_reader *t, kl_error *err) {
    const kl_encoding *encoding = &t->predictor->encoding;
    if (kl_encoding_bind(encoding, &t->source, err)) return err->code;
    for (size_t i = 0; i < t->source.names.count; i++) {
        kl_text name = kl_text_of(t->columns[i].name);
        if (t->source.binding[i] < 0 && kl_names_find_exact(&encoding->names, name) >= 0 &&
            kl_predictor_reads(t->predictor, name.at))
            return kl_fail(err, KL_EDATA, 0, "the input has two columns '%s'", kl_excerpt_of(name).text);
    }
    return KL_OK;
}

kl_code kl_predictor_predict(kl_predictor *predictor, const kl_values *columns, size_t column_count,
                             size_t rows, double *out, kl_error *err) {
    table_reader t;
    size_t width = predictor->network.arch.outputs;
    kl_code rc = open_reader(&t, predictor, columns, column_count, rows, err);
    if (!rc) rc = bind(&t, err);
    float *outputs = rc ? NULL : calloc(KL_MIN(rows, batch_size(&t)) * width + 1, sizeof *outputs);
    if (!rc && !outputs) rc = kl_fail_memory(err);
    for (kl_batch batch; !rc && t.next_row < rows;) {
        rc = next_batch(&t, &batch, err);
        if (!rc) rc = kl_predictor_run(predictor, &batch, NULL, outputs, err);
        for (size_t r = 0; !rc && r < batch.count; r++, out += width)
            kl_loss_predictions(&predictor->objective, outputs + r * width, out);
    }
    free(outputs);
    close_reader(&t);
    return rc;
}

static kl_code bind_embedded(table_reader *t, kl_error *err) {
    const kl_predictor *predictor = t->predictor;
    const kl_architecture *arch = &predictor->network.arch;
    kl_text name = kl_text_of(t->columns->name);
    if (!arch->dim)
        return kl_fail(err, KL_EINVAL, 0, "this %s model has no embeddings", kl_model_name(arch->kind));
    if (!kl_predictor_reads(predictor, name.at))
        return kl_fail(err, KL_EINVAL, 0, "the model has no input '%s'", kl_excerpt_of(name).text);
    if (!(t->source.binding = malloc(sizeof *t->source.binding))) return kl_fail_memory(err);
    *t->source.binding = kl_names_find(&predictor->encoding.names, name);
    if (predictor->features.transforms.at[*t->source.binding].has_field) return KL_OK;
    return kl_fail(err, KL_EINVAL, 0, "column '%s' has no embeddings", kl_excerpt_of(name).text);
}

kl_code kl_predictor_embed(kl_predictor *predictor, const kl_values *column, size_t rows, float *out,
                           kl_error *err) {
    table_reader t;
    kl_code rc = open_reader(&t, predictor, column, 1, rows, err);
    if (!rc) rc = bind_embedded(&t, err);
    for (kl_batch batch; !rc && t.next_row < rows;) {
        float *part = out + t.next_row * predictor->network.arch.dim;
        rc = next_batch(&t, &batch, err);
        if (!rc) rc = kl_predictor_embed_batch(predictor, &batch, (size_t)*t.source.binding, part, err);
    }
    close_reader(&t);
    return rc;
}
