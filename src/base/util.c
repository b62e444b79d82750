#include "base/util.h"

#include <stdatomic.h>
#include <stdlib.h>
#include <string.h>

static atomic_size_t failed_allocations;

void kl_count_failed_allocation(void) { failed_allocations++; }
size_t kl_failed_allocations(void) { return failed_allocations; }

bool kl_enlarge(void *array, size_t *capacity, size_t wanted, size_t item_bytes) {
    size_t next = KL_MAX(wanted, KL_MAX(*capacity * 2, 8));
    void *items;
    memcpy(&items, array, sizeof items);
    items = reallocarray(items, next, item_bytes);
    if (!items) {
        kl_count_failed_allocation();
        return false;
    }
    memcpy(array, &items, sizeof items);
    *capacity = next;
    return true;
}

void kl_close_gap(void *items, size_t count, size_t index, size_t item_bytes) {
    char *gap = (char *)items + index * item_bytes;
    memmove(gap, gap + item_bytes, (count - index - 1) * item_bytes);
}

bool kl_strings_add(kl_strings *strings, const char *text) {
    if (!kl_list_reserve(strings, strings->count + 2)) return false;
    strings->at[strings->count] = strdup(text);
    if (!strings->at[strings->count]) return false;
    strings->at[++strings->count] = NULL;
    return true;
}

static int by_bytes(const void *a, const void *b) { return strcmp(*(char *const *)a, *(char *const *)b); }

void kl_strings_sort(kl_strings *strings) {
    if (strings->count) qsort(strings->at, strings->count, sizeof(char *), by_bytes);
}

void kl_strings_free(kl_strings *strings) {
    for (size_t i = 0; i < strings->count; i++) free(strings->at[i]);
    free(strings->at);
    *strings = (kl_strings){0};
}
