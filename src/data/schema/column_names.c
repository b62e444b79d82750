#include "data/schema/column_names.h"

#include "base/util.h"
#include "data/schema/parse_value.h"

static bool is_lower(char c) { return c >= 'a' && c <= 'z'; }
static bool is_upper(char c) { return c >= 'A' && c <= 'Z'; }

/* Takes the next run of letters from *name. It is empty at the end. */
static kl_text next_word(const char **name) {
    const char *at = *name;
    while (*at && !is_lower(*at) && !is_upper(*at)) at++;
    const char *start = at;
    while (is_upper(*at)) at++;
    while (is_lower(*at)) at++;
    *name = at;
    return (kl_text){start, (size_t)(at - start)};
}

static bool has_word(const char *name, const char *const *words) {
    for (kl_text word; (word = next_word(&name)).size;)
        if (kl_text_is_one_of(word, words)) return true;
    return false;
}

static bool ends_in(const char *name, const char *const *words) {
    kl_text last = {"", 0};
    for (kl_text word; (word = next_word(&name)).size;) last = word;
    return kl_text_is_one_of(last, words);
}

bool kl_name_suggests_id(const char *name) {
    static const char *const words[] = {"id",      "uid",      "uuid",   "guid",   "key",  "code",
                                        "sku",     "isbn",     "ean",    "upc",    "fips", "zip",
                                        "zipcode", "postcode", "userid", "itemid", NULL};
    return ends_in(name, words);
}

bool kl_name_suggests_date(const char *name) {
    static const char *const words[] = {"date", "datetime", "timestamp", "created", "updated", NULL};
    static const char *const endings[] = {"at", "on", NULL}, *const names[] = {"day", NULL};
    return (has_word(name, words) || ends_in(name, endings) || kl_text_is_one_of(kl_text_of(name), names)) &&
           !kl_name_suggests_id(name);
}

bool kl_name_suggests_time(const char *name) {
    static const char *const words[] = {"time", "ts", "unix", "epoch", NULL};
    return kl_name_suggests_date(name) || (has_word(name, words) && !kl_name_suggests_id(name));
}

bool kl_name_suggests_label(const char *name) {
    static const char *const words[] = {"label",    "target", "class",   "outcome", "click",
                                        "clicked",  "churn",  "churned", "fraud",   "converted",
                                        "survived", "y",      NULL};
    static const char *const prefixes[] = {"is", "has", NULL};
    kl_text word = next_word(&name);
    if (kl_text_is_one_of(word, prefixes)) word = next_word(&name);
    return kl_text_is_one_of(word, words) && !*name;
}

static const char *const weight_words[] = {"weight", "weights", "wt", "w", NULL};

bool kl_name_may_be_weight(const char *name) { return ends_in(name, weight_words); }

bool kl_name_suggests_weight(const char *name) {
    static const char *const words[] = {"sample", "sampling", "instance",   "example", "row",
                                        "record", "class",    "importance", NULL};
    return kl_text_is_one_of(next_word(&name), words) && kl_text_is_one_of(next_word(&name), weight_words) &&
           !*name;
}
