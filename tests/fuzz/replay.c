/* replay.c: runs a fuzz target on files, with no libFuzzer, so that every build can do it.
 *
 *   fuzz_replay                             prints the names of the targets
 *   FUZZ_TARGET=NAME fuzz_replay FILE...    runs that target on each file, and prints the file's name first
 */
#include <stdio.h>
#include <stdlib.h>
#include <sys/stat.h>

#include "fuzz.h"

/* The input gets an allocation of exactly its size, so that AddressSanitizer sees a read past its end. */
static bool row_reader(const char *path) {
    FILE *file = fopen(path, "rb");
    if (!file) return false;
    struct stat status;
    size_t size = fstat(fileno(file), &status) ? 0 : (size_t)status.st_size;
    uint8_t *bytes = size ? malloc(size) : NULL;
    bool was_read = bytes && fread(bytes, 1, size, file) == size;
    fclose(file);
    if (was_read) LLVMFuzzerTestOneInput(bytes, size);
    free(bytes);
    return was_read;
}

int main(int argc, char **argv) {
    setvbuf(stdout, NULL, _IOLBF, 0);
    for (size_t i = 0; argc == 1 && fuzz_target_at(i); i++) puts(fuzz_target_at(i)->name);
    for (int i = 1; i < argc; i++) {
        puts(argv[i]);
        if (!row_reader(argv[i])) {
            fprintf(stderr, "%s is empty or cannot be read\n", argv[i]);
            return 1;
        }
    }
    return 0;
}
