/* continue_command.h: the command that someone meant who ran a finished job's folder with other settings. */
#ifndef KL_CLI_CONTINUE_COMMAND_H
#define KL_CLI_CONTINUE_COMMAND_H

#include "base/bytes.h"

typedef struct {
    const char *subcommand;
    int argc;
    char **argv;     /* The subcommand's arguments, as typed. */
    const char *out; /* The finished job's folder. */
    /* Unless they are 0, these replace the values of --epochs and --max-steps. */
    uint64_t epochs, max_steps;
} kl_continuation;

/* Appends, quoted for a shell, the same command with `out` as its parent and an unused folder as --out. */
void kl_continue_command(const kl_continuation *typed, kl_buf *text);

#endif
