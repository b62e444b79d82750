#include "data/formats/unused_columns.h"

/* Only the exact name counts. A number or a loose spelling could be the name of another column, and this one
 * would then lose its values. */
static bool is_listed(const char *list, kl_text name) {
    if (kl_text_is(name, list)) return true;
    for (kl_text rest = kl_text_of(list), item; rest.size;) {
        kl_text_split(rest, ',', &item, &rest);
        while (item.size && item.at[0] == ' ') item.at++, item.size--;
        if (item.size == name.size && !memcmp(item.at, name.at, name.size)) return true;
    }
    return false;
}

static bool is_kept(const kl_known_columns *known, kl_text name) {
    return known->kept && kl_names_find(known->kept, name) >= 0;
}

bool kl_is_ignored_column(const kl_known_columns *known, const char *ignore, kl_text name) {
    if (is_kept(known, name)) return false;
    int32_t place = known->names && known->is_ignored ? kl_names_find(known->names, name) : -1;
    return (place >= 0 && known->is_ignored(known->columns, (size_t)place)) ||
           (ignore && is_listed(ignore, name));
}

bool kl_is_unused_column(const kl_known_columns *known, const char *ignore, kl_text name) {
    return kl_is_ignored_column(known, ignore, name) ||
           (known->settled && known->names && kl_names_find(known->names, name) < 0 && !is_kept(known, name));
}
