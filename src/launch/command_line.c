#include "launch/command_line.h"

#include <stdarg.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#include "base/fs.h"
#include "base/hash.h"
#include "launch/env_settings.h"

static bool add_formatted(kl_strings *to, const char *fmt, va_list args) {
    char *text;
    if (vasprintf(&text, fmt, args) < 0) return false;
    bool added = kl_strings_add(to, text);
    free(text);
    return added;
}

void kl_command_line_add(kl_command_line *program, const char *fmt, ...) {
    va_list args;
    va_start(args, fmt);
    program->failed |= !add_formatted(&program->argv, fmt, args);
    va_end(args);
}

void kl_command_line_change(kl_command_line *program, const char *fmt, ...) {
    va_list args;
    va_start(args, fmt);
    program->failed |= !add_formatted(&program->changes, fmt, args);
    va_end(args);
}

void kl_command_line_default(kl_command_line *program, const char *name, const char *value) {
    kl_command_line_change(program, "%s=%s", name, kl_variable_or(name, value));
}

static bool is_changed(const kl_command_line *program, const char *variable) {
    size_t length = strcspn(variable, "=");
    for (char **change = program->changes.at; change && *change; change++)
        if (strcspn(*change, "=") == length && !strncmp(*change, variable, length)) return true;
    return false;
}

bool kl_command_line_environment(const kl_command_line *program, kl_strings *out) {
    bool fits = true;
    for (char **variable = environ; *variable; variable++)
        if (!is_changed(program, *variable)) fits &= kl_strings_add(out, *variable);
    for (char **change = program->changes.at; change && *change; change++)
        if (strchr(*change, '=')) fits &= kl_strings_add(out, *change);
    return fits;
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

bool kl_is_runnable(const char *name) {
    if (strchr(name, '/')) return !access(name, X_OK);
    for (const char *folder = kl_variable_or("PATH", "/bin:/usr/bin");; folder++) {
        int length = (int)strcspn(folder, ":");
        if (!access(kl_path_of("%.*s%s%s", length, folder, length ? "/" : "", name).text, X_OK)) return true;
        folder += length;
        if (!*folder) return false;
    }
}
