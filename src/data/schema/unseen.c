#include "data/schema/unseen.h"

enum { MOST_JUDGED = 5000, FEWEST_JUDGED = 5, COLUMNS_LISTED = 10 };

bool kl_unseen_open(kl_unseen *unseen, const kl_columns *columns) {
    for (const kl_column *c = columns->list.at; c < columns->list.at + columns->list.count; c++)
        if (c->kind == KL_COLUMN_CATEGORICAL && c->smallest_keys.count && !c->unique && !c->absent &&
            !kl_list_push(unseen, (kl_unseen_count){.column = c}))
            return false;
    return true;
}

void kl_unseen_add(kl_unseen *unseen, kl_text record) {
    for (size_t n = 0; n < unseen->count; n++) {
        kl_unseen_count *u = &unseen->at[n];
        const uint32_t *known = u->column->smallest_keys.at;
        size_t count = u->column->smallest_keys.count, i = 0;
        uint64_t key;
        memcpy(&key, record.at + 8 + 8 * (size_t)u->column->first, 8);
        key >>= 32;
        /* Above the largest key that it remembers, the model cannot tell. */
        if (u->judged == MOST_JUDGED || (count == KL_SMALLEST_KEYS && key > known[count - 1])) continue;
        while (i < count && known[i] != key) i++;
        u->judged++;
        u->unseen += i == count;
    }
}

void kl_unseen_describe(const kl_unseen *unseen, kl_buf *out) {
    size_t listed = 0;
    for (size_t n = 0; n < unseen->count; n++) {
        const kl_unseen_count *u = &unseen->at[n];
        if (u->judged >= FEWEST_JUDGED && 2 * u->unseen > u->judged && listed++ < COLUMNS_LISTED)
            kl_buf_printf(out,
                          "column '%s' mostly has values that the training data did not, so the model gets "
                          "little from it; check that both spell them alike\n",
                          kl_excerpt_of(kl_text_of(u->column->name)).text);
    }
}
