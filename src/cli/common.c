#include "cli/common.h"

#include <assert.h>
#include <stdarg.h>
#include <stdlib.h>

#include "base/printable.h"
#include "cli/log.h"
#include "cli/output_queue.h"

enum { MOST_FLAG_GROUPS = 16 };

static void write_line(void *context, const char *line) { kl_log_say(context, line); }

const kl_log kl_cli_log = {.write = write_line};
static const kl_log error_log = {write_line, "error"};

static volatile sig_atomic_t stop_signal;

static void on_stop(int number) {
    stop_signal = number;
    if (number == SIGINT) signal(SIGINT, SIG_DFL);
}

const volatile sig_atomic_t *kl_cli_catch_stop(void) {
    signal(SIGINT, on_stop);
    signal(SIGTERM, on_stop);
    return &stop_signal;
}

int kl_cli_exit_status(const kl_error *err) {
    return err->code == KL_EINVAL || err->code == KL_ECONFLICT ? KL_EXIT_USAGE : KL_EXIT_FAILED;
}

int kl_cli_fail(const kl_error *err) {
    kl_logf(&error_log, "%s", err->text);
    return kl_cli_exit_status(err);
}

void kl_cli_print(const char *fmt, ...) {
    char *text;
    va_list args;
    va_start(args, fmt);
    bool made = vasprintf(&text, fmt, args) >= 0;
    va_end(args);
    kl_buf line = {.failed = !made};
    if (made) {
        kl_make_printable(text);
        kl_buf_printf(&line, "%s\n", text);
        free(text);
    }
    kl_output_write(stdout, &line);
}

void kl_cli_print_json(json_t *json) {
    kl_buf line = {0};
    kl_write_printable_json(&line, json, JSON_REAL_PRECISION(10));
    kl_write_u8(&line, '\n');
    kl_output_write(stdout, &line);
    json_decref(json);
}

static const kl_flag common_flags[] = {
    {"log-format", KL_FLAG_VARIABLE, SIZE_MAX, "text|json",
     "of standard error (default: $KILTER_LOG_FORMAT, or text)", 0, 0},
    {0},
};

void kl_cli_print_help(FILE *to, const kl_help *help, const kl_flag_group *groups, size_t group_count) {
    kl_buf flags = {0};
    kl_flags_describe(groups, group_count, &flags);
    fprintf(to, "Usage: %s\n\n%s%s\nExamples:\n%s", help->usage, help->about, kl_buf_text(&flags),
            help->examples);
    kl_buf_free(&flags);
}

bool kl_cli_parse(const kl_help *help, const kl_flag_group *own, size_t group_count, int argc, char **argv,
                  kl_arguments *out, int *status) {
    kl_error err;
    kl_flag_group groups[MOST_FLAG_GROUPS];
    assert(group_count < MOST_FLAG_GROUPS);
    for (size_t g = 0; g < group_count; g++) groups[g] = own[g];
    groups[group_count++] = (kl_flag_group){"Logs", common_flags, NULL, NULL};
    *status = KL_EXIT_DONE;
    if (kl_flags_parse(groups, group_count, argc, argv, out, &err) || kl_log_check_format(&err)) {
        *status = kl_cli_fail(&err);
        return false;
    }
    if (out->help) kl_cli_print_help(stdout, help, groups, group_count);
    return !out->help;
}

bool kl_cli_parse_flags(const kl_help *help, const kl_flag_group *group, int argc, char **argv, int *status) {
    kl_arguments arguments;
    bool parsed = kl_cli_parse(help, group, 1, argc, argv, &arguments, status);
    if (parsed && arguments.operands.count) {
        kl_logf(&error_log, "'%s' is not expected: the usage is %s", arguments.operands.at[0], help->usage);
        *status = KL_EXIT_USAGE;
        parsed = false;
    }
    kl_strings_free(&arguments.operands);
    return parsed;
}
