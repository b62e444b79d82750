#include "monitor/prometheus.h"

#include <string.h>

#include "base/fs.h"
#include "base/json.h"
#include "base/printable.h"

static void begin(kl_buf *out, const char *name, const char *type, const char *help) {
    kl_buf_printf(out, "# HELP kilter_%s %s\n# TYPE kilter_%s %s\n", name, help, name, type);
}

/* The format has no escape for other control characters, so the value spells them out, as in \u001B. Names
 * that differ only in those then stay different series. */
static void write_label_value(kl_buf *out, const char *value) {
    kl_buf quoted = {0};
    for (const char *c = value; *c; c++)
        kl_buf_printf(&quoted, "%s%c", strchr("\\\"\n", *c) ? "\\" : "", *c == '\n' ? 'n' : *c);
    if (quoted.size) kl_write_escaped(out, (const char *)quoted.data, "\\\\u");
    out->failed |= quoted.failed;
    kl_buf_free(&quoted);
}

/* `labels` are names and values in turn, up to a NULL. */
static void sample(kl_buf *out, const char *name, const char *const *labels, double value) {
    kl_buf_printf(out, "kilter_%s", name);
    for (size_t i = 0; labels[i]; i += 2) {
        kl_buf_printf(out, "%c%s=\"", i ? ',' : '{', labels[i]);
        write_label_value(out, labels[i + 1]);
        kl_buf_printf(out, labels[i + 2] ? "\"" : "\"}");
    }
    kl_buf_printf(out, " %.15g\n", value);
}

#define LABELS(...) ((const char *const[]){__VA_ARGS__, NULL})

static void gauge(kl_buf *out, const char *name, const char *help, double value) {
    begin(out, name, "gauge", help);
    sample(out, name, LABELS(NULL), value);
}

static void known_gauge(kl_buf *out, const char *name, const char *help, const json_t *value) {
    if (json_is_number(value)) gauge(out, name, help, json_number_value(value));
}

/* Writes one sample for each number in the object, with its key as a label. */
static void by_key(kl_buf *out, const char *name, const char *label, const char *help, json_t *object) {
    const char *key;
    json_t *value;
    begin(out, name, "gauge", help);
    json_object_foreach(object, key, value) {
        if (json_is_number(value)) sample(out, name, LABELS(label, key), json_number_value(value));
    }
}

static void write_progress(const json_t *status, kl_buf *out) {
    static const char *const states[] = {"running", "paused", "stopped", "failed", "done"};
    static const char *const fields[][3] = {
        {"step", "step", "The last step committed. It falls on a rollback."},
        {"total_steps", "planned_steps", "The steps of the whole job."},
        {"epoch", "epoch", "The epoch in progress, from 1."},
        {"samples", "samples", "Records committed. It falls on a rollback."},
        {"samples_per_second", "samples_per_second", "The recent speed."},
        {"seconds_left", "time_left_seconds", "The time to the end at the recent speed."},
        {"loss", "loss", "The training loss, smoothed over about 50 steps."},
        {"skipped_steps", "skipped_steps", "Steps skipped because a gradient was not finite."},
        {"checkpoint_step", "checkpoint_step", "The step of the last checkpoint."},
        {"best_step", "best_step", "The step of the best model so far."},
        {"replicas", "replicas", "The fewest copies that any partition has."},
    };
    begin(out, "state", "gauge", "1 for the job's state, and 0 for the others.");
    for (size_t i = 0; i < KL_COUNT(states); i++)
        sample(out, "state", LABELS("state", states[i]),
               !strcmp(kl_json_get_text(status, "state"), states[i]));
    for (size_t i = 0; i < KL_COUNT(fields); i++)
        known_gauge(out, fields[i][1], fields[i][2], json_object_get(status, fields[i][0]));
    gauge(out, "stalled_seconds", "How long the job has stood still; 0 unless that is unusually long.",
          kl_json_get_real(status, "stalled_seconds"));
    gauge(out, "checkpoint_failing", "1 while checkpoints cannot be written.",
          json_object_get(status, "checkpoint_error") != NULL);
    by_key(out, "step_part_seconds", "part", "Where the time of a step goes.",
           json_object_get(status, "times"));
}

static void write_usage(const json_t *processes, const char *field, const char *name, const char *help,
                        kl_buf *out) {
    /* A process may hold several workers, but a series must appear only once. */
    json_t *seen = json_object();
    const json_t *process;
    size_t i;
    begin(out, name, "gauge", help);
    json_array_foreach(processes, i, process) {
        const char *role = kl_json_get_text(process, "role"), *host = kl_json_get_text(process, "host");
        kl_path pid = kl_path_of("%lld", (long long)kl_json_get_integer(process, "pid")),
                key = kl_path_of("%s %s %s", role, pid.text, host);
        if (!json_object_get(process, field) || json_object_get(seen, key.text)) continue;
        json_object_set_new(seen, key.text, json_true());
        sample(out, name, LABELS("role", role, "host", host, "pid", pid.text),
               kl_json_get_real(process, field));
    }
    json_decref(seen);
}

static void write_processes(const json_t *processes, kl_buf *out) {
    static const char *const roles[] = {"master", "standby", "pserver", "worker"};
    begin(out, "processes", "gauge", "Live processes.");
    for (size_t r = 0; r < KL_COUNT(roles); r++) {
        size_t i, count = 0;
        const json_t *process;
        json_array_foreach(processes, i, process) count +=
            !strcmp(kl_json_get_text(process, "role"), roles[r]);
        sample(out, "processes", LABELS("role", roles[r]), (double)count);
    }
    write_usage(processes, "cpu", "process_cpu_cores", "Cores that a process kept busy over the last second.",
                out);
    write_usage(processes, "memory_bytes", "process_memory_bytes", "A process's resident memory.", out);
}

static json_t *last_in(const json_t *object, const char *key) {
    const json_t *array = json_object_get(object, key);
    return json_array_get(array, json_array_size(array) - 1);
}

static void write_past(const json_t *status, const json_t *history, kl_buf *out) {
    static const char *const kinds[] = {"lost",    "evicted", "recovered", "joined",
                                        "drained", "resized", "checkpoint"};
    begin(out, "events_total", "counter", "What has happened since the job began, under all its masters.");
    for (size_t i = 0; history && i < KL_COUNT(kinds); i++)
        sample(out, "events_total", LABELS("kind", kinds[i]),
               kl_json_get_real(json_object_get(history, "totals"), kinds[i]));
    const json_t *recovery = last_in(status, "recoveries"), *epoch = last_in(history, "epochs");
    known_gauge(out, "last_recovery_seconds", "How long the last failure held the job up.",
                json_object_get(recovery, "stall_seconds"));
    known_gauge(out, "last_recovery_replayed_steps", "Steps that the last failure made it do again.",
                json_object_get(recovery, "steps_replayed"));
    by_key(out, "train_figure", "name", "Figures logged in the last whole epoch.",
           json_object_get(epoch, "train"));
    by_key(out, "valid_figure", "name", "Validation figures of the last evaluation.",
           json_object_get(epoch, "valid"));
    by_key(out, "test_figure", "name", "Figures of the last evaluation.", json_object_get(epoch, "test"));
}

void kl_metrics_write(const char *name, const json_t *status, const json_t *history, kl_buf *out) {
    begin(out, "info", "gauge", "The name of the job's folder, and Kilter's version.");
    sample(out, "info", LABELS("name", name, "version", kl_version()), 1);
    write_progress(status, out);
    write_processes(json_object_get(status, "processes"), out);
    write_past(status, history, out);
}
