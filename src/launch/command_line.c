#include "launch/command_line.h"

#include <string.h>

#include "base/argv.h"
#include "base/hash.h"
#include "launch/env_settings.h"

void kl_command_line_add(kl_command_line *program, const char *fmt, ...) {
    va_list args;
    va_start(args, fmt);
    program->failed |= !kl_argv_vadd(&program->argv, fmt, args);
    va_end(args);
}

void kl_command_line_change(kl_command_line *program, const char *fmt, ...) {
    va_list args;
    va_start(args, fmt);
    program->failed |= !kl_argv_vadd(&program->changes, fmt, args);
    va_end(args);
}

void kl_command_line_default(kl_command_line *program, const char *name, const char *value) {
    kl_command_line_change(program, "%s=%s", name, kl_variable_or(name, value));
}

static uint64_t digest_of(const kl_strings *strings, uint64_t seed) {
    for (size_t i = 0; i < strings->count; i++) seed = kl_hash(strings->at[i], strlen(strings->at[i]), seed);
    return seed;
}

uint64_t kl_command_line_digest(const kl_command_line *program, uint64_t seed) {
    return digest_of(&program->argv, digest_of(&program->changes, seed));
}

void kl_command_line_free(kl_command_line *program) {
    kl_strings_free(&program->argv);
    kl_strings_free(&program->changes);
    *program = (kl_command_line){0};
}
