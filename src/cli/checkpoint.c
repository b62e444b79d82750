/* checkpoint.c: `kilter checkpoint`: lists a job's checkpoints, or reads them through. */
#include <stdio.h>
#include <string.h>

#include "base/json.h"
#include "checkpoint/verify.h"
#include "cli/k8s_job.h"

typedef struct {
    const char *name;
    bool thorough;
    kl_help help;
} action;

static const action actions[] = {
    {"list",
     false,
     {"kilter checkpoint list DIR [--json]",
      "Shows a job's checkpoints, oldest first. It notices missing and cut files, but reads none through.\n",
      "  kilter checkpoint list job\n"}},
    {"verify",
     true,
     {"kilter checkpoint verify DIR [--json]",
      "Checks every byte that a restore would read. Exits with 1 if any is damaged, or there is no "
      "checkpoint.\n",
      "  kilter checkpoint verify job --json | jq .resume_step\n"}},
};

static const kl_flag flags[] = {{"json", KL_FLAG_SWITCH, 0, NULL, "print it as one line of JSON", 0, 0}, {0}};

static void print_table(const json_t *report) {
    const json_t *checkpoints = json_object_get(report, "checkpoints"), *entry;
    size_t index;
    if (json_array_size(checkpoints))
        printf("%-37s %10s %14s %14s  %s\n", "name", "step", "bytes", "own bytes", "state");
    json_array_foreach(checkpoints, index, entry) {
        kl_cli_print("%-37s %10lld %14lld %14lld  %s", kl_json_get_text(entry, "name"),
                     (long long)kl_json_get_integer(entry, "step"),
                     (long long)kl_json_get_integer(entry, "bytes"),
                     (long long)kl_json_get_integer(entry, "own_bytes"), kl_json_get_text(entry, "state"));
    }
    if (json_is_integer(json_object_get(report, "resume_step")))
        printf("the newest to restore is that of step %lld\n",
               (long long)kl_json_get_integer(report, "resume_step"));
    fflush(stdout);
}

/* Names each damaged file, and says whether all is well. */
static bool tell_problems(const json_t *report, const char *folder) {
    const json_t *entry, *problem;
    size_t e, p, count = 0;
    json_array_foreach(json_object_get(report, "checkpoints"), e, entry) {
        json_array_foreach(json_object_get(entry, "problems"), p, problem) {
            kl_logf(&kl_cli_log, "the checkpoint of step %lld is damaged: %s",
                    (long long)kl_json_get_integer(entry, "step"), json_string_value(problem));
            count++;
        }
    }
    bool restorable = json_is_integer(json_object_get(report, "resume_step"));
    if (!restorable) kl_logf(&kl_cli_log, "%s has no checkpoint that can be restored", folder);
    return restorable && !count;
}

static int show(const action *a, const kl_strings *operands, bool json) {
    json_t *report = NULL;
    kl_error err;
    kl_code rc = operands->count == 1 ? kl_cli_need_folder(operands->at[0], &err)
                                      : kl_fail(&err, KL_EINVAL, 0, "name one job folder: %s", a->help.usage);
    kl_storage storage;
    if (rc || kl_storage_open(&storage, operands->at[0], &err) ||
        kl_checkpoints_verify(&storage, a->thorough, &report, &err))
        return kl_cli_fail(&err);
    if (json)
        kl_cli_print_json(json_incref(report));
    else
        print_table(report);
    bool well = tell_problems(report, operands->at[0]);
    json_decref(report);
    return well || !a->thorough ? KL_EXIT_DONE : KL_EXIT_FAILED;
}

static int run_action(const action *a, int argc, char **argv) {
    bool json = false;
    kl_arguments arguments;
    int status;
    if (kl_cli_parse(&a->help, &(kl_flag_group){"Flags", flags, &json, NULL}, 1, argc, argv, &arguments,
                     &status))
        status = show(a, &arguments.operands, json);
    kl_strings_free(&arguments.operands);
    return status;
}

int kl_command_checkpoint(int argc, char **argv) {
    for (size_t i = 0; argc && i < KL_COUNT(actions); i++)
        if (!strcmp(argv[0], actions[i].name)) return run_action(&actions[i], argc - 1, argv + 1);
    if (!argc || (strcmp(argv[0], "--help") != 0 && strcmp(argv[0], "-h") != 0)) {
        kl_logf(&kl_cli_log,
                "kilter checkpoint needs list or verify first, as in: kilter checkpoint list DIR");
        return KL_EXIT_USAGE;
    }
    printf("Usage: kilter checkpoint list|verify DIR [--json]\n\n");
    for (size_t i = 0; i < KL_COUNT(actions); i++)
        printf("  %-9s %s", actions[i].name, actions[i].help.about);
    printf("\nNeither changes anything, and the job may be running.\n\nExamples:\n");
    for (size_t i = 0; i < KL_COUNT(actions); i++) fputs(actions[i].help.examples, stdout);
    return KL_EXIT_DONE;
}
