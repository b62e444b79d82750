/* out_of_memory.c: what the command does when memory runs out. The library never exits, and returns
 * KL_ENOMEM.
 *
 * A process that cannot get a small block can do nothing more, so it exits, as if it had been killed: every
 * file and job survives that. To go on would be worse, since many parsers give one `false` for both bad input
 * and a failed allocation, and a sound file would pass for damaged. The failure of a large block is returned,
 * so that the caller can say what did not fit.
 *
 * The linker's --wrap sends the allocations of Kilter's own code here, and not those of the libraries. */

#include <errno.h>
#include <jansson.h>
#include <stdio.h>
#include <stdlib.h>

#include "base/rlimits.h"
#include "cli/common.h"

enum { LARGE_BYTES = 1 << 20 };

/* The log would need memory itself. Other threads may be using what exit() would tear down. */
void kl_cli_exit_for_memory(void) {
    fprintf(stderr, "kilter: out of memory%s\n", kl_rlimit_remedy(ENOMEM).text);
    _Exit(KL_EXIT_FAILED);
}

static void *checked(void *block, size_t count, size_t item_bytes) {
    if (!block && count && item_bytes && count < LARGE_BYTES / item_bytes) kl_cli_exit_for_memory();
    return block;
}

void *real_malloc(size_t size) __asm__("__real_malloc");
void *real_calloc(size_t count, size_t size) __asm__("__real_calloc");
void *real_reallocarray(void *block, size_t count, size_t size) __asm__("__real_reallocarray");
char *real_strdup(const char *text) __asm__("__real_strdup");

void *kl_cli_malloc(size_t size) __asm__("__wrap_malloc");
void *kl_cli_calloc(size_t count, size_t size) __asm__("__wrap_calloc");
void *kl_cli_reallocarray(void *block, size_t count, size_t size) __asm__("__wrap_reallocarray");
char *kl_cli_strdup(const char *text) __asm__("__wrap_strdup");

void *kl_cli_malloc(size_t size) { return checked(real_malloc(size), size, 1); }
void *kl_cli_calloc(size_t count, size_t size) { return checked(real_calloc(count, size), count, size); }
char *kl_cli_strdup(const char *text) { return checked(real_strdup(text), 1, 1); }

void *kl_cli_reallocarray(void *block, size_t count, size_t size) {
    return checked(real_reallocarray(block, count, size), count, size);
}

/* Jansson reports a failed allocation of any size as a syntax error, or leaves out a field. */
static void *allocate_json(size_t size) { return checked(real_malloc(size), 1, 1); }

__attribute__((constructor)) static void check_json(void) { json_set_alloc_funcs(allocate_json, free); }
