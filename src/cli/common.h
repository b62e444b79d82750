/* common.h: what the subcommands share. Only this folder prints or decides an exit status. */
#ifndef KL_CLI_COMMON_H
#define KL_CLI_COMMON_H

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
int kl_command_logs(int argc, char **argv);
int kl_command_page(int argc, char **argv);
int kl_command_scale(int argc, char **argv);
int kl_command_plan(int argc, char **argv);
int kl_command_predict(int argc, char **argv);
int kl_command_eval(int argc, char **argv);
int kl_command_explain(int argc, char **argv);
int kl_command_serve(int argc, char **argv);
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
    const char *usage;    /* Such as "kilter predict DIR DATA... [flags]". */
    const char *about;    /* Each line ends in a newline. */
    const char *examples; /* Each line is indented by two blanks, and ends in a newline. */
} kl_help;

/* Parses a command line. Returns false, with *status set, if the command is over because the help or an error
 * was printed. The caller frees out->operands either way. */
bool kl_cli_parse(const kl_help *help, const kl_flag_group *groups, size_t group_count, int argc, char **argv,
                  kl_arguments *out, int *status);
/* Does the same for a command that takes nothing but one group of flags. */
bool kl_cli_parse_flags(const kl_help *help, const kl_flag_group *group, int argc, char **argv, int *status);
void kl_cli_print_help(FILE *to, const kl_help *help, const kl_flag_group *groups, size_t group_count);

/* Prints one line for people on standard output, and adds its newline. The line is made printable, so use
 * this in place of printf for whatever holds a name, a path, or text from a file or a peer. */
void kl_cli_print(const char *fmt, ...) KL_PRINTF(1, 2);
/* Prints the value on one line of standard output, and releases it. */
void kl_cli_print_json(json_t *json);
/* KL_EINVAL and KL_ECONFLICT give the status of a wrong call, and other codes that of a failure. */
int kl_cli_exit_status(const kl_error *err);
/* Prints the error in one line, and returns its exit status. */
int kl_cli_fail(const kl_error *err);
/* From now on SIGINT and SIGTERM only store their number in the variable that is returned. A second Ctrl-C
 * still ends the process at once. */
const volatile sig_atomic_t *kl_cli_catch_stop(void);
/* This log writes lines to standard error. */
extern const kl_log kl_cli_log;

/* Reports that memory ran out, names the limit, and exits (out_of_memory.c). Any thread may call it, even
 * before the constructors have run. */
_Noreturn void kl_cli_exit_for_memory(void);

#endif
