/* main.c: the one binary: picks the subcommand. */
#include <stdio.h>
#include <string.h>

#include "base/system_info.h"
#include "cli/log.h"
#include "cli/output_queue.h"
#include "cli/paddle_flags.h"
#include "kernels/kernels.h"

typedef struct {
    const char *name;
    int (*run)(int argc, char **argv);
    const char *about;
    /* Other processes depend on it, so it must not wait for whoever reads its output. */
    bool runs_a_job;
} command;

static const command commands[] = {
    {"train", kl_command_train, "train a built-in model, here or on several hosts", true},
    {"run", kl_command_run, "train with your own program as the worker", true},
    {"status", kl_command_status, "show how a job is doing", false},
    {"logs", kl_command_logs, "print what a job's processes have printed", false},
    {"page", kl_command_page, "give a link to a job's live page, also on Kubernetes", false},
    {"scale", kl_command_scale, "resize a running job", false},
    {"plan", kl_command_plan, "show where a job's model lives, and why", false},
    {"checkpoint", kl_command_checkpoint, "list a job's checkpoints, or verify them", false},
    {"report", kl_command_report, "write a job's curves and events as one HTML file", false},
    {"predict", kl_command_predict, "print a finished model's predictions", false},
    {"eval", kl_command_eval, "measure a finished model on labelled data", false},
    {"explain", kl_command_explain, "show the columns and values that a model relies on", false},
    {"serve", kl_command_serve, "answer requests for a model's predictions over HTTP", true},
    {"data", kl_command_data, "show how files are read, or convert them", false},
    {"master", kl_command_master, "run a job's master, for several machines", true},
    {"pserver", kl_command_pserver, "run one parameter server", true},
    {"worker", kl_command_worker, "run one worker of a built-in model", true},
    {"launch", kl_command_launch, "start one member of a job of any framework, as a pod's entry point", true},
    {"k8s", kl_command_k8s, "find a job's pods, or wait for them", false},
    {"submit", kl_command_submit, "run a job on Kubernetes", false},
    {"operator", kl_command_operator, "run a Kubernetes cluster's TrainingJobs", true},
};

static int paddle_master(int argc, char **argv) { return kl_command_paddle_master(argc, argv, true); }
static int paddle_pserver(int argc, char **argv) { return kl_command_paddle_pserver(argc, argv, true); }

/* Under these names the binary is one of Paddle's programs. */
static const command aliases[] = {
    {.name = "master", .run = paddle_master, .runs_a_job = true},
    {.name = "pserver", .run = paddle_pserver, .runs_a_job = true},
    {.name = "paddle_k8s", .run = kl_command_launch, .runs_a_job = true},
    {.name = "tf_k8s", .run = kl_command_launch, .runs_a_job = true},
    {.name = "k8s_tools", .run = kl_command_k8s},
};

static void print_usage(FILE *to) {
    fputs("Usage: kilter COMMAND [arguments]\n\n"
          "Fault-tolerant distributed training: kill any process, and get the same model.\n\nCommands:\n",
          to);
    for (size_t i = 0; i < KL_COUNT(commands); i++)
        fprintf(to, "  %-11s %s\n", commands[i].name, commands[i].about);
    fputs("\nExamples:\n"
          "  kilter train houses.csv --model linear --out job\n"
          "  kilter predict job new-houses.csv\n"
          "  kilter train --help\n",
          to);
}

/* A role that a supervisor started needs no queue, since the supervisor always reads its output. */
static int run_command(const command *c, int argc, char **argv) {
    kl_error err;
    if (kl_kernels_check(&err)) return kl_cli_fail(&err);
    if (c->runs_a_job && !kl_this_launch() && kl_output_start_queues(&kl_cli_log, &err))
        return kl_cli_fail(&err);
    return c->run(argc, argv);
}

static int dispatch(const char *name, int argc, char **argv) {
    const char *closest = NULL;
    kl_log_name_source(name);
    for (size_t i = 0; i < KL_COUNT(commands); i++) {
        if (!strcmp(name, commands[i].name)) return run_command(&commands[i], argc, argv);
        if (kl_edit_distance(name, commands[i].name) <= 2) closest = commands[i].name;
    }
    if (closest)
        kl_logf(&kl_cli_log, "unknown command '%s'; did you mean '%s'?", name, closest);
    else
        kl_logf(&kl_cli_log, "unknown command '%s'; kilter --help lists the commands", name);
    return KL_EXIT_USAGE;
}

static int run_program(int argc, char **argv) {
    for (size_t i = 0; argc && i < KL_COUNT(aliases); i++)
        if (!strcmp(basename(argv[0]), aliases[i].name)) return run_command(&aliases[i], argc - 1, argv + 1);
    if (argc < 2) {
        print_usage(stderr);
        return KL_EXIT_USAGE;
    }
    int status = KL_EXIT_DONE;
    bool help = !strcmp(argv[1], "--help") || !strcmp(argv[1], "-h") || !strcmp(argv[1], "help");
    if (help && argc > 2)
        status = dispatch(argv[2], 1, (char *[]){"--help"});
    else if (help)
        print_usage(stdout);
    else if (!strcmp(argv[1], "agent"))
        status = kl_command_agent(argc - 2, argv + 2);
    else if (!strcmp(argv[1], "--version"))
        printf("kilter %s\n", kl_version());
    else
        status = dispatch(argv[1], argc - 2, argv + 2);
    return status;
}

int main(int argc, char **argv) {
    int status = run_program(argc, argv);
    if (!kl_output_finish() && !status) {
        kl_logf(&kl_cli_log, "could not write to standard output");
        return KL_EXIT_FAILED;
    }
    return status;
}
