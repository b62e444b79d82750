/* command_line.h: a command line and its changes to the environment. Failure is sticky: add all, then test
 * it. */
#ifndef KL_LAUNCH_COMMAND_LINE_H
#define KL_LAUNCH_COMMAND_LINE_H

#include <stdint.h>

#include "base/process.h"

/* Zeroed is empty. */
typedef struct {
    kl_strings argv;
    kl_strings changes; /* NAME=VALUE to set, or NAME to unset */
    bool is_kilter;     /* run this binary, whatever argv[0] says */
    const char *folder; /* borrowed; where it runs, if not here */
    bool failed;        /* out of memory */
} kl_command_line;

void kl_command_line_add(kl_command_line *program, const char *fmt, ...) KL_PRINTF(2, 3); /* one argument */
void kl_command_line_change(kl_command_line *program, const char *fmt, ...) KL_PRINTF(2, 3); /* one change */
void kl_command_line_default(kl_command_line *program, const char *name,
                             const char *value); /* unless it is set */
uint64_t kl_command_line_digest(const kl_command_line *program, uint64_t seed);
void kl_command_line_free(kl_command_line *program);

#endif
