/* util.h: small macros, and growing arrays. */
#ifndef KL_BASE_UTIL_H
#define KL_BASE_UTIL_H

#include <stdbool.h>
#include <stddef.h>

#define KL_COUNT(array) (sizeof(array) / sizeof((array)[0]))
#define KL_MIN(a, b) ((a) < (b) ? (a) : (b))
#define KL_MAX(a, b) ((a) > (b) ? (a) : (b))
#define KL_SWAP(a, b)                                                                                        \
    do {                                                                                                     \
        __typeof__(a) kl_swapped = (a);                                                                      \
        (a) = (b);                                                                                           \
        (b) = kl_swapped;                                                                                    \
    } while (0)
#define KL_COMPARE(a, b) (((a) > (b)) - ((a) < (b)))

/* A zeroed list is empty, and free(list.at) releases one. Growing moves the items. */
#define KL_LIST(type)                                                                                        \
    struct {                                                                                                 \
        type *at; /* NOLINT(bugprone-macro-parentheses) */                                                   \
        size_t count, capacity;                                                                              \
    }

bool kl_enlarge(void *array, size_t *capacity, size_t wanted, size_t item_bytes); /* kl_grow's slow path */

/* Makes room for `wanted` items in the array whose pointer is at `array`. False if out of memory. */
static inline bool kl_grow(void *array, size_t *capacity, size_t wanted, size_t item_bytes) {
    return wanted <= *capacity || kl_enlarge(array, capacity, wanted, item_bytes);
}

/* NOLINTBEGIN(bugprone-sizeof-expression) */
#define kl_list_reserve(list, wanted) kl_grow(&(list)->at, &(list)->capacity, wanted, sizeof *(list)->at)

/* Appends a value. False, with the list unchanged, if out of memory. */
#define kl_list_push(list, ...)                                                                              \
    (kl_list_reserve(list, (list)->count + 1) && ((list)->at[(list)->count++] = (__VA_ARGS__), true))
/* Removes an item and keeps the order of the others. */
#define kl_list_remove(list, index) kl_close_gap((list)->at, (list)->count--, index, sizeof *(list)->at)
/* NOLINTEND(bugprone-sizeof-expression) */
void kl_close_gap(void *items, size_t count, size_t index, size_t item_bytes);

/* How often this process has failed to grow a list or a buffer, or to make a blob. By it a caller tells a
 * lack of memory from invalid input, where one `false` stands for both. Other allocations may add themselves.
 */
size_t kl_failed_allocations(void);
void kl_count_failed_allocation(void);

/* Owned strings, followed by a NULL once there is one. Zeroed is empty. */
typedef KL_LIST(char *) kl_strings;
bool kl_strings_add(kl_strings *strings, const char *text); /* Copies it. False if memory runs out. */
void kl_strings_sort(kl_strings *strings);                  /* It compares bytes. */
void kl_strings_free(kl_strings *strings);

#endif
