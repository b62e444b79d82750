/* main.c: `simulate`: runs many fault schedules, and prints the seed of each that fails. */
#include <inttypes.h>
#include <stdio.h>

#include "base/flags.h"
#include "sim/schedule.h"

typedef struct {
    uint64_t first, count;
    int rule;
    bool trace, harmless;
} options;

static const kl_flag flags[] = {
    {"seed", KL_FLAG_U64, offsetof(options, first), "N", "the first seed (default 1)", 0, 0},
    {"count", KL_FLAG_U64, offsetof(options, count), "N", "how many schedules (default 1)", 1, 0},
    {"without", KL_FLAG_CHOICE, offsetof(options, rule), SIM_RULE_NAMES, "switch a rule of the protocol off",
     0, 0},
    {"harmless", KL_FLAG_SWITCH, offsetof(options, harmless), NULL, "only faults that must replay no step", 0,
     0},
    {"trace", KL_FLAG_SWITCH, offsetof(options, trace), NULL, "print what happens", 0, 0},
    {0},
};

static int simulate(const options *o) {
    uint64_t failed = 0, grew = 0, stopped = 0, struck[SIM_FAULT_KINDS] = {0};
    for (uint64_t seed = o->first; seed < o->first + o->count; seed++) {
        FILE *trace = o->trace ? stdout : NULL;
        sim_verdict verdict =
            (o->harmless ? sim_run_without_replay : sim_run)(seed, o->rule < 0 ? 0 : 1U << o->rule, trace);
        for (int kind = 0; kind < SIM_FAULT_KINDS; kind++) struck[kind] += verdict.struck[kind];
        if (verdict.failure) printf("seed %" PRIu64 ": %s\n", seed, verdict.problem);
        grew += verdict.grew;
        stopped += verdict.stopped_early;
        failed += verdict.failure != SIM_NO_FAILURE;
    }
    for (int kind = 0; kind < SIM_FAULT_KINDS; kind++)
        printf("%s%s %" PRIu64, kind ? ", " : "faults: ", sim_fault_name(kind), struck[kind]);
    printf("\nthe batch grew in %" PRIu64 ", and %" PRIu64 " stopped early", grew, stopped);
    printf("\n%" PRIu64 " passed, %" PRIu64 " failed\n", o->count - failed, failed);
    return failed != 0;
}

int main(int argc, char **argv) {
    options o = {.first = 1, .count = 1, .rule = -1};
    kl_flag_group group = {"Usage: simulate [flags]", flags, &o, NULL};
    kl_arguments arguments;
    kl_error err;
    kl_buf help = {0};
    int status = 2;
    setvbuf(stdout, NULL, _IOLBF, 0);
    kl_flags_describe(&group, 1, &help);
    if (kl_flags_parse(&group, 1, argc - 1, argv + 1, &arguments, &err))
        fprintf(stderr, "%s\n", err.text);
    else if (arguments.help || arguments.operands.count)
        fputs((char *)help.data, stderr);
    else
        status = simulate(&o);
    kl_buf_free(&help);
    kl_strings_free(&arguments.operands);
    return status;
}
