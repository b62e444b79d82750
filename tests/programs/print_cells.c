/* usage: print_cells FILE [IGNORED,COLUMNS]
 * Prints each row as a JSON object of lists of cells, just as the file's format gives them. */
#include <math.h>
#include <stdio.h>

#include "data/formats/input.h"

static kl_code opened(void *context, kl_source *source, kl_error *err) {
    (void)context, (void)source, (void)err;
    return KL_OK;
}

static void print_cell(const kl_cell *cell) {
    if (cell->kind == KL_CELL_INTEGER) printf("integer %lld", (long long)cell->integer);
    if (cell->kind == KL_CELL_REAL) printf("real %.17g", isnan(cell->real) ? NAN : cell->real);
    if (cell->kind == KL_CELL_TEXT) printf("text %.*s", (int)cell->text.size, cell->text.at);
    if (cell->kind != KL_CELL_STRING) return;
    printf("string ");
    for (size_t i = 0; i < cell->text.size; i++) printf("%02x", (uint8_t)cell->text.at[i]);
}

static void print_row(const kl_source *source, const kl_row *row) {
    const kl_cell *cell = row->cells.at;
    printf("{");
    for (size_t column = 0, i = 0; column < source->names.count + row->names.count; column++) {
        kl_text name = row->names.count ? row->names.at[column] : kl_text_of(source->names.at[column]);
        printf("%s\"%.*s\": [", column ? ", " : "", (int)name.size, name.at);
        for (size_t first = i; i < row->cells.count && cell[i].column == column; i++) {
            printf("%s\"", i > first ? ", " : "");
            print_cell(&cell[i]);
            printf("\"");
        }
        printf("]");
    }
    printf("}\n");
}

int main(int argc, char **argv) {
    kl_data_options options = {
        .paths = (const char *const *)argv + 1, .path_count = argc > 1, .ignore = argc > 2 ? argv[2] : NULL};
    kl_input input;
    kl_error err;
    kl_code rc = kl_input_resolve(&options, NULL, &input, &err);
    kl_row_pass rows = {.pass = {.input = &input, .settings = input.settings, .opened = opened}};
    for (bool got; !rc && !(rc = kl_row_pass_next(&rows, &got, &err)) && got;) {
        if (rows.row.lost)
            rc = kl_fail(&err, KL_EDATA, 0, "%s", rows.row.problem);
        else
            print_row(rows.block.source, &rows.row);
    }
    if (rc) fprintf(stderr, "%s\n", err.text);
    kl_row_pass_close(&rows);
    kl_input_free(&input);
    return rc != KL_OK;
}
