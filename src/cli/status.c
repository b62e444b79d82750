/* status.c: `kilter status`. */
#include "supervisor/job_status.h"

#include <stdio.h>
#include <string.h>
#include <sys/ioctl.h>
#include <unistd.h>

#include "base/clock.h"
#include "base/json.h"
#include "cli/k8s_job.h"
#include "cli/log.h"
#include "cli/progress.h"

static const kl_help help = {
    "kilter status DIR [flags]",
    "Shows a job's step and speed, who is alive, and who is being waited for. It answers even if the master "
    "cannot.\n"
    "For a job on Kubernetes, DIR is k8s://[NAMESPACE/]NAME.\n",
    "  kilter status job\n"
    "  kilter status job --watch\n"
    "  kilter status job --json | jq .step\n",
};

enum { WATCH_MS = 1000, LINES_ABOVE_PROCESSES = 12 };

typedef struct {
    kl_kube_options kube;
    bool json, watch;
} status_settings;

static const kl_flag flags[] = {
    {"json", KL_FLAG_SWITCH, offsetof(status_settings, json), NULL, "print it as one line of JSON", 0, 0},
    {"watch", KL_FLAG_SWITCH, offsetof(status_settings, watch), NULL,
     "show it every second until the job ends, and exit with 1 if it failed", 0, 0},
    KL_KUBE_FLAGS(offsetof(status_settings, kube)),
    {0},
};

static void print_process(const json_t *process) {
    const json_t *slots = json_object_get(process, "slots"),
                 *partitions = json_object_get(process, "partitions");
    char work[48] = "", usage[48] = "";
    if (slots || partitions)
        snprintf(work, sizeof work, "  %lld %s", json_integer_value(slots ? slots : partitions),
                 slots ? "slots committed" : "partitions");
    if (json_object_get(process, "cpu"))
        snprintf(usage, sizeof usage, "%4.0f%% %6.0f MiB", 100 * kl_json_get_real(process, "cpu"),
                 kl_json_get_real(process, "memory_bytes") / (1 << 20));
    kl_cli_print("%-8s %8lld %16s  %s%s", kl_json_get_text(process, "role"),
                 (long long)kl_json_get_integer(process, "pid"), usage, kl_json_get_text(process, "host"),
                 work);
}

static void print_processes(const json_t *processes, size_t most) {
    size_t count = json_array_size(processes);
    if (count) kl_cli_print("%-8s %8s %5s %10s  %s", "role", "pid", "cpu", "memory", "host");
    for (size_t i = 0; i < KL_MIN(count, most); i++) print_process(json_array_get(processes, i));
    if (count > most) kl_cli_print("and %zu more", count - most);
}

static void print_headline(const json_t *status) {
    const char *state = kl_json_get_text(status, "state");
    if (json_object_get(status, "stalled_seconds") && !strcmp(state, "running")) state = "stalled";
    kl_buf progress = {0};
    kl_describe_progress(status, &progress);
    kl_colour colour = !strcmp(state, "running")  ? KL_GREEN
                       : !strcmp(state, "done")   ? KL_BLUE
                       : !strcmp(state, "failed") ? KL_RED
                                                  : KL_YELLOW;
    printf("%s%.*s%s", kl_colour_code(stdout, colour), (int)strspn(state, "abcdefghijklmnopqrstuvwxyz"),
           state, kl_colour_code(stdout, KL_PLAIN));
    kl_cli_print(": %s", kl_buf_text(&progress));
    kl_buf_free(&progress);
}

static void print_figures(const json_t *status) {
    static const char *const sets[] = {"train", "valid", "test"};
    for (size_t i = 0; i < KL_COUNT(sets); i++) {
        kl_buf metrics = {0};
        kl_describe_metrics(json_object_get(status, sets[i]), "", &metrics);
        if (metrics.size && !metrics.failed) kl_cli_print("%s:%s", sets[i], (char *)metrics.data + 1);
        kl_buf_free(&metrics);
    }
}

static void print_status(const json_t *status, size_t most_processes) {
    static const char *const notes[][2] = {{"advice", "what to do: "},
                                           {"error", "error: "},
                                           {"storage_error", "the bucket is failing: "},
                                           {"checkpoint_error", "checkpoints are failing: "},
                                           {"url", "live page: "}};
    const char *waiting = kl_json_get_text(status, "waiting_for");
    print_headline(status);
    print_figures(status);
    if (json_object_get(status, "stalled_seconds"))
        kl_cli_print("no step for %.0f s: waiting for %s", kl_json_get_real(status, "stalled_seconds"),
                     waiting);
    else if (*waiting)
        kl_cli_print("waiting for %s", waiting);
    kl_cli_cluster_explain(status);
    for (size_t i = 0; i < KL_COUNT(notes); i++)
        if (*kl_json_get_text(status, notes[i][0]))
            kl_cli_print("%s%s", notes[i][1], kl_json_get_text(status, notes[i][0]));
    if (json_object_get(status, "checkpoint_step"))
        kl_cli_print("last checkpoint: step %lld; recoveries: %zu",
                     (long long)kl_json_get_integer(status, "checkpoint_step"),
                     json_array_size(json_object_get(status, "recoveries")));
    if (json_array_size(json_object_get(status, "builds")) > 1)
        kl_cli_print(
            "warning: workers of different builds took part (see --json), so the last bits may vary");
    print_processes(json_object_get(status, "processes"), most_processes);
}

/* Returns how many processes fit on the screen. */
static size_t clear_screen(void) {
    struct winsize size;
    fputs("\033[H\033[J", stdout);
    if (ioctl(STDOUT_FILENO, TIOCGWINSZ, &size) || !size.ws_row) return SIZE_MAX;
    return (size_t)KL_MAX(size.ws_row - LINES_ABOVE_PROCESSES, 1);
}

static bool is_over(const json_t *status) {
    const char *state = kl_json_get_text(status, "state");
    return !strcmp(state, "done") || !strcmp(state, "failed") || !strcmp(state, "stopped");
}

static kl_code look(const char *job, const kl_job_client *remote, json_t **status, kl_error *err) {
    if (remote->kube) return kl_job_client_status(remote, status, err);
    kl_storage storage;
    kl_code rc = kl_storage_open(&storage, job, err);
    if (!rc) rc = kl_status_now(&storage, status, err);
    if (rc != KL_ENOTFOUND || strpbrk(job, "/.")) return rc;
    return kl_fail(err, rc, 0, "%s, or a job on Kubernetes as k8s://%s", err->text, job);
}

static kl_code follow(const char *job, const kl_job_client *remote, const status_settings *given,
                      int *exit_status, kl_error *err) {
    bool redraws = given->watch && kl_is_terminal(stdout);
    for (bool seen = false;; seen = true, kl_sleep_ms(WATCH_MS)) {
        json_t *status;
        kl_code rc = look(job, remote, &status, err);
        if (rc == KL_EUNAVAILABLE &&
            seen) { /* The job outlives an outage of its API server or bucket, and so does the watch. */
            kl_logf(&kl_cli_log, "%s; still trying", err->text);
            continue;
        }
        if (rc) return rc;
        if (json_object_get(status, "refused"))
            kl_logf(&kl_cli_log, "this is only the master's last report: %s",
                    kl_json_get_text(status, "refused"));
        bool goes_on = given->watch && !is_over(status);
        if (given->json)
            kl_cli_print_json(json_incref(status));
        else
            print_status(status, redraws ? clear_screen() : SIZE_MAX);
        if (goes_on && !given->json && !redraws) putchar('\n');
        if (given->watch && !strcmp(kl_json_get_text(status, "state"), "failed"))
            *exit_status = KL_EXIT_FAILED;
        json_decref(status);
        if (fflush(stdout) || ferror(stdout) || !goes_on) return KL_OK;
    }
}

static kl_code show(const kl_strings *operands, const status_settings *given, int *exit_status,
                    kl_error *err) {
    if (operands->count != 1) return kl_fail(err, KL_EINVAL, 0, "name one job folder: kilter status DIR");
    kl_path room;
    kl_job_client remote;
    kl_code rc = kl_cli_reach(operands->at[0], &given->kube, &room, &remote, err);
    if (!rc) rc = follow(operands->at[0], &remote, given, exit_status, err);
    kl_kube_close(remote.kube);
    return rc;
}

int kl_command_status(int argc, char **argv) {
    status_settings given = {0};
    kl_arguments arguments;
    kl_error err;
    int status;
    if (kl_cli_parse(&help, &(kl_flag_group){"Flags", flags, &given, NULL}, 1, argc, argv, &arguments,
                     &status) &&
        show(&arguments.operands, &given, &status, &err))
        status = kl_cli_fail(&err);
    kl_strings_free(&arguments.operands);
    return status;
}
