/* command_line.h: a command line and its changes to the environment. Failure is sticky: add all, then test
 * it. */
#ifndef KL_LAUNCH_COMMAND_LINE_H
#define KL_LAUNCH_COMMAND_LINE_H

#include <stdint.h>

#include "base/process.h"

/* A zeroed one is empty. */
typedef struct {
    kl_strings argv;
    kl_strings changes; /* Each is NAME=VALUE to set, or NAME to unset. */
    bool is_kilter;     /* This binary is run, whatever argv[0] says. */
    const char *folder; /* The borrowed working folder, or NULL for ours. */
    bool failed;        /* Memory has run out. */
} kl_command_line;

/* Adds one argument. */
void kl_command_line_add(kl_command_line *program, const char *fmt, ...) KL_PRINTF(2, 3);
/* Adds one change to the environment. */
void kl_command_line_change(kl_command_line *program, const char *fmt, ...) KL_PRINTF(2, 3);
/* Sets a variable, unless our own environment has a value for it. */
void kl_command_line_default(kl_command_line *program, const char *name, const char *value);
uint64_t kl_command_line_digest(const kl_command_line *program, uint64_t seed);
void kl_command_line_free(kl_command_line *program);

#endif
