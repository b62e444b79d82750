/* cli.h: what the subcommands share. Only this folder prints or decides an exit status. */
#ifndef KL_CLI_CLI_H
#define KL_CLI_CLI_H

#include <jansson.h>
#include <signal.h>

#include "base/flags.h"

enum { KL_EXIT_DONE = 0, KL_EXIT_FAILED = 1, KL_EXIT_USAGE = 2 };

/* Each takes the arguments after its name and returns the exit status. */
int kl_command_train(int argc, char **argv);
int kl_command_run(int argc, char **argv);
int kl_command_status(int argc, char **argv);
int kl_command_checkpoint(int argc, char **argv);
int kl_command_report(int argc, char **argv);
int kl_command_scale(int argc, char **argv);
int kl_command_plan(int argc, char **argv);
int kl_command_predict(int argc, char **argv);
int kl_command_data(int argc, char **argv);
int kl_command_master(int argc, char **argv);
int kl_command_pserver(int argc, char **argv);
int kl_command_worker(int argc, char **argv);
int kl_command_agent(int argc, char **argv);
int kl_command_launch(int argc, char **argv);
int kl_command_k8s(int argc, char **argv);
int kl_command_submit(int argc, char **argv);
int kl_command_operator(int argc, char **argv);

typedef struct {
    const char *usage;    /* "kilter predict DIR DATA... [flags]" */
    const char *about;    /* lines, each with its newline */
    const char *examples; /* likewise, indented by two */
} kl_help;

/* Parses a command line. False if the command is over, with *status set: the help or an error was printed.
 * The caller frees out->operands either way. */
bool kl_cli_parse(const kl_help *help, const kl_flag_group *groups, size_t group_count, int argc, char **argv,
                  kl_arguments *out, int *status);
/* The same for a command that takes nothing but one group of flags. */
bool kl_cli_parse_flags(const kl_help *help, const kl_flag_group *group, int argc, char **argv, int *status);
/* Prints one line for people on standard output, and adds its newline. The line is made printable, so use
 * this in place of printf for whatever holds a name, a path, or text from a file or a peer. */
void kl_cli_print(const char *fmt, ...) KL_PRINTF(1, 2);
/* Prints it on one line of standard output, and releases it. */
void kl_cli_print_json(json_t *json);
/* A wrong call for KL_EINVAL and KL_ECONFLICT. */
int kl_cli_exit_status(const kl_error *err);
/* Prints the error in one line, and returns its exit status. */
int kl_cli_fail(const kl_error *err);
/* From now on SIGINT and SIGTERM only set this, to their number; but a second Ctrl-C does not wait. */
const volatile sig_atomic_t *kl_cli_catch_stop(void);
/* Lines on standard error. */
extern const kl_log kl_cli_log;

#endif
