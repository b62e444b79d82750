#include "data/schema/unseen.h"

enum { MOST_JUDGED = 5000, FEWEST_JUDGED = 5, COLUMNS_LISTED = 10 };

bool kl_unseen_open(kl_unseen *unseen, const kl_encoding *encoding) {
    const kl_columns *columns = encoding->columns;
    for (const kl_column *c = columns->list.at; c < columns->list.at + columns->list.count; c++) {
        kl_unseen_count count = {.column = c, .offset = 8 + 8 * (size_t)c->first};
        /* Times are expected to be later than in training, and a column of mostly gaps to have more. */
        if (c->kind == KL_COLUMN_NUMERIC && kl_column_is_scalar(c) && !encoding->bytes &&
            10 * c->missing < columns->records) {
            count.moments = &columns->dense[c->first];
            count.offset = 8 + 8 * (size_t)encoding->keys + 4 * (size_t)c->first;
        } else if (c->kind != KL_COLUMN_CATEGORICAL || !c->smallest_keys.count || c->unique) {
            continue;
        }
        if (!c->absent && !kl_list_push(unseen, count)) return false;
    }
    return true;
}

static void add_category(kl_unseen_count *u, const char *at) {
    const uint32_t *known = u->column->smallest_keys.at;
    size_t count = u->column->smallest_keys.count, i = 0;
    uint64_t key;
    memcpy(&key, at, 8);
    key >>= 32;
    /* Above the largest key that it remembers, the model cannot tell. */
    if (count == KL_SMALLEST_KEYS && key > known[count - 1]) return;
    while (i < count && known[i] != key) i++;
    u->judged++;
    u->unseen += i == count;
}

/* A row number or a year goes on from where the training data ended, so a whole range beyond it is allowed.
 */
static void add_number(kl_unseen_count *u, const char *at) {
    float stored;
    memcpy(&stored, at, 4);
    double value = stored + u->column->origin, range = u->moments->max - u->moments->min;
    u->judged++;
    u->missing += isnan(value) != 0;
    u->unseen += range > 0 && (value < u->moments->min - range || value > u->moments->max + range);
}

void kl_unseen_add(kl_unseen *unseen, kl_text record) {
    for (size_t n = 0; n < unseen->count; n++) {
        kl_unseen_count *u = &unseen->at[n];
        if (u->judged < MOST_JUDGED) (u->moments ? add_number : add_category)(u, record.at + u->offset);
    }
}

void kl_unseen_describe(const kl_unseen *unseen, kl_buf *out) {
    size_t listed = 0;
    for (size_t n = 0; n < unseen->count; n++) {
        const kl_unseen_count *u = &unseen->at[n];
        bool empty = u->missing == u->judged;
        if (u->judged < FEWEST_JUDGED || (!empty && 2 * u->unseen <= u->judged) || listed++ >= COLUMNS_LISTED)
            continue;
        kl_buf_printf(out, "column '%s' %s\n", kl_excerpt_of(kl_text_of(u->column->name)).text,
                      empty        ? "is empty, though the training data had numbers in it"
                      : u->moments ? "mostly has numbers far outside those of the training data; check that "
                                     "both use the same unit"
                                   : "mostly has values that the training data did not, so the model gets "
                                     "little from it; check that both spell them alike");
    }
}
