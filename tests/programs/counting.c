/* counting.c: a worker for the end-to-end tests, on the public API. It has one weight for each record, and
 * training on a record adds 1 to it, so lost and repeated work shows directly. Its flags make it misbehave.
 */
#include <math.h>
#include <signal.h>
#include <stdio.h>
#include <stdlib.h>
#include <sys/resource.h>
#include <unistd.h>

#include "base/clock.h"
#include "base/flags.h"
#include "base/fs.h"
#include "base/hash.h"
#include "job/spec.h"
#include "kilter/client.h"

/* Counts start here, where a float is too coarse to keep the rounding of a slot's weight, so that they come
 * out whole. */
#define START 1024.0F

enum { KNOT = 2048 };

typedef struct {
    kl_job job;
    bool table, knot, wrong_bits, falling, crash_by_kill, gate_evaluations, gate_idle;
    const char *gate, *bad_value, *sleep_while, *evaluation_script;
    uint64_t crash_record, bad_step, quit_step;
    uint32_t quit_status, gate_slot, sleep_ms, goal;
} options;

#define AT(field) offsetof(options, field)

static const kl_flag flags[] = {
    {"records", KL_FLAG_U64, AT(job.records), "N", "", 0, 0},
    {"batch-size", KL_FLAG_U32, AT(job.batch_size), "N", "", 0, 0},
    {"slots", KL_FLAG_U32, AT(job.slots), "N", "", 0, 0},
    {"epochs", KL_FLAG_U32, AT(job.epochs), "N", "", 0, 0},
    {"evaluate", KL_FLAG_SWITCH, AT(job.evaluate), NULL, "log the sum of the counts after each epoch", 0, 0},
    {"max-steps", KL_FLAG_U64, AT(job.max_steps), "N", "", 0, 0},
    {"eval-every", KL_FLAG_U64, AT(job.evaluate_every), "N", "", 0, 0},
    {"evaluation-slots", KL_FLAG_U32, AT(job.evaluation_slots), "N", "", 0, 0},
    {"monitor", KL_FLAG_TEXT, AT(job.monitor), "NAME", "", 0, 0},
    {"patience", KL_FLAG_U32, AT(job.patience), "N", "", 0, 0},
    {"goal", KL_FLAG_U32, AT(goal), "N", "also log how far the sum is from this, as its error", 0, 0},
    {"evaluation-script", KL_FLAG_TEXT, AT(evaluation_script), "TEXT", "for the shell, in each evaluation", 0,
     0},
    {"async", KL_FLAG_SWITCH, AT(job.async), NULL, "", 0, 0},
    {"staleness", KL_FLAG_U32, AT(job.staleness), "N", "", 0, 0},
    {"compress", KL_FLAG_CHOICE, AT(job.compression), KL_COMPRESSION_NAMES, "", 0, 0},
    {"max-batch-size", KL_FLAG_U32, AT(job.max_batch_size), "N", "the counts are then a buffer", 0, 0},
    {"batch-schedule", KL_FLAG_TEXT, AT(job.batch_schedule), "TEXT", "", 0, 0},
    {"gate-slot", KL_FLAG_U32, AT(gate_slot), "N", "hold only this slot", 0, 0},
    {"gate-evaluations", KL_FLAG_SWITCH, AT(gate_evaluations), NULL, "hold only evaluations", 0, 0},
    {"gate-idle", KL_FLAG_SWITCH, AT(gate_idle), NULL, "hold it also while it waits for a task", 0, 0},
    {"table", KL_FLAG_SWITCH, AT(table), NULL, "count in an embedding table too", 0, 0},
    {"knot", KL_FLAG_SWITCH, AT(knot), NULL, "also train a tensor that remembers every version pulled", 0, 0},
    {"wrong-bits", KL_FLAG_SWITCH, AT(wrong_bits), NULL, "flip one bit of each gradient of the knot", 0, 0},
    {"falling", KL_FLAG_SWITCH, AT(falling), NULL, "give 100 over the step as the loss, not 1", 0, 0},
    {"sleep-ms", KL_FLAG_U32, AT(sleep_ms), "N", "in every slot", 0, 0},
    {"sleep-while", KL_FLAG_TEXT, AT(sleep_while), "FILE", "but only while this exists", 0, 0},
    {"gate", KL_FLAG_TEXT, AT(gate), "FILE",
     "hold steps above the number in FILE, and make FILE.PID meanwhile", 0, 0},
    {"crash-record", KL_FLAG_U64, AT(crash_record), "N", "die of SIGBUS on this record", 0, 0},
    {"crash-by-kill", KL_FLAG_SWITCH, AT(crash_by_kill), NULL, "of SIGKILL, as when out of memory", 0, 0},
    {"bad-value", KL_FLAG_TEXT, AT(bad_value), "X", "put this in slot 0's gradient", 0, 0},
    {"bad-step", KL_FLAG_U64, AT(bad_step), "N", "but only in this step", 0, 0},
    {"quit-step", KL_FLAG_U64, AT(quit_step), "N", "exit at this step", 0, 0},
    {"quit-status", KL_FLAG_U32, AT(quit_status), "N", "with this status", 0, 0},
    {0},
};

static bool is_held(const char *gate, uint64_t step) {
    char text[32];
    FILE *file = gate ? fopen(gate, "r") : NULL;
    bool held = file && fgets(text, sizeof text, file) && step > strtoull(text, NULL, 10);
    if (file) fclose(file);
    return held;
}

static void wait_at_gate(const char *gate, uint64_t step) {
    if (!is_held(gate, step)) return;
    kl_path mark = kl_path_of("%s.%d", gate, getpid());
    FILE *file = fopen(mark.text, "w");
    if (file) fclose(file);
    for (int looks = 0; is_held(gate, step); looks++) kl_sleep_ms(looks < 10 ? 1 : 5);
    unlink(mark.text);
}

static void crash(const options *o) {
    if (o->crash_by_kill) raise(SIGKILL);
    setrlimit(RLIMIT_CORE, &(struct rlimit){0, 0});
    signal(SIGBUS, SIG_DFL);
    raise(SIGBUS);
}

typedef struct {
    float *counts, *gradient, *rows;
    uint64_t *records;
    float knot[KNOT], knot_gradient[KNOT];
} arrays;

/* Counts cannot show that a worker was given stale or foreign weights. This gradient depends on them. */
static void tie_knot(const options *o, const kl_task *task, arrays *a) {
    uint64_t record = a->records[0];
    float seen = a->counts[record] - START + (o->table ? a->rows[0] : 0);
    for (size_t i = 0; i < KNOT; i++)
        a->knot_gradient[i] =
            a->knot[(i + record) % KNOT] + seen * ((float)((i + task->step) % 7) - 3) - 0.3F;
    kl_rng rng = {task->seed};
    for (size_t i = 0; o->job.max_batch_size && i < KNOT; i++) /* noise, so that a larger batch pays */
        a->knot_gradient[i] += 1000 * ((float)kl_rng_unit(&rng) - 0.5F);
    if (o->wrong_bits) ((uint8_t *)&a->knot_gradient[KNOT / 2])[2] ^= 1;
}

static kl_code train(const options *o, kl_client *client, const kl_task *task, arrays *a, kl_error *err) {
    uint32_t step_records = 0;
    for (uint32_t slot = 0; slot < kl_client_job(client)->slots; slot++)
        step_records += kl_client_peek(client, task->step, task->stride, slot).count;
    kl_client_records(client, task, a->records);
    if (o->table && kl_client_lookup(client, 0, a->records, task->count, a->rows, err)) return err->code;
    if (o->knot) tie_knot(o, task, a);
    if (o->sleep_ms && (!o->sleep_while || !access(o->sleep_while, F_OK))) kl_sleep_ms(o->sleep_ms);
    for (uint64_t i = 0; i < o->job.records; i++) a->gradient[i] = 0;
    for (uint32_t i = 0; i < task->count; i++) {
        if (a->records[i] == o->crash_record) crash(o);
        a->gradient[a->records[i]] = a->rows[i] = -(float)step_records / (float)task->count;
        if (o->job.max_batch_size) a->counts[a->records[i]] -= a->rows[i]; /* which no gain scales */
    }
    if (o->bad_value && !task->slot && (!o->bad_step || task->step == o->bad_step))
        *(o->knot ? &a->knot_gradient[KNOT - 1] : &a->gradient[o->job.records - 1]) =
            strtof(o->bad_value, NULL);
    if (o->table && kl_client_add_rows(client, 0, a->records, task->count, a->rows, err)) return err->code;
    double loss = o->falling ? 100.0 / (double)task->step : 1;
    return kl_client_submit(
        client, (const float *[]){o->job.max_batch_size ? NULL : a->gradient, a->knot_gradient}, loss, err);
}

static double sum_of_counts(const options *o, const arrays *a) {
    double sum = 0;
    for (uint64_t i = 0; i < o->job.records; i++) sum += a->counts[i] - START;
    return sum;
}

/* Each slot has its own weight, and its own part of the knot. */
static kl_code evaluate(const options *o, kl_client *client, const kl_task *task, const arrays *a,
                        kl_error *err) {
    double sum = sum_of_counts(o, a);
    if (kl_client_log(client, "sum", sum, err) ||
        (o->goal && (kl_client_log(client, "error", fabs(sum - o->goal), err) ||
                     kl_client_log_weighted(client, "knot", a->knot[task->slot], task->slot + 1, err))))
        return err->code;
    return kl_client_submit(client, NULL, 0, err);
}

static kl_code next_task(const options *o, kl_client *client, kl_task *task, kl_error *err) {
    kl_code rc;
    while ((rc = kl_client_next(client, task, err)) == KL_EAGAIN) wait_at_gate(o->gate, UINT64_MAX);
    return rc;
}

static bool is_gated(const options *o, const kl_task *task) {
    if (o->gate_evaluations) return task->kind == KL_TASK_EVALUATE;
    return o->gate_slot == UINT32_MAX || o->gate_slot == task->slot;
}

static kl_code work(const options *o, kl_client *client, arrays *a, kl_error *err) {
    kl_optimizer sgd = kl_optimizer_defaults(KL_SGD);
    sgd.lr = 1;
    for (uint64_t i = 0; i < o->job.records; i++) a->counts[i] = START;
    if (kl_client_add_group(client, &sgd, err) ||
        kl_client_add_tensor(client,
                             &(kl_tensor){.name = "counts",
                                          .role = o->job.max_batch_size ? KL_BUFFER : KL_PARAMETER,
                                          .rank = 1,
                                          .shape = {o->job.records},
                                          .values = a->counts},
                             err) ||
        (o->table && kl_client_add_table(client, &(kl_table_config){.name = "table", .width = 1}, err)))
        return err->code;
    kl_optimizer adam = kl_optimizer_defaults(KL_ADAM);
    kl_tensor knot = {.name = "knot", .rank = 1, .shape = {KNOT}, .group = 1, .values = a->knot};
    if (o->knot && (kl_client_add_group(client, &adam, err) || kl_client_add_tensor(client, &knot, err)))
        return err->code;
    for (kl_task task; !next_task(o, client, &task, err);) {
        /* NOLINTNEXTLINE(cert-env33-c) */
        if (o->evaluation_script && task.kind == KL_TASK_EVALUATE && system(o->evaluation_script))
            return kl_fail(err, KL_EFAILED, 0, "the evaluation's script failed");
        if (task.kind == KL_TASK_END) return printf("sum %.0f\n", sum_of_counts(o, a)) < 0 ? KL_EIO : KL_OK;
        if (is_gated(o, &task)) wait_at_gate(o->gate, task.step);
        if (task.step == o->quit_step) _exit((int)o->quit_status);
        if (task.kind == KL_TASK_TRAIN ? train(o, client, &task, a, err) : evaluate(o, client, &task, a, err))
            break;
    }
    return err->code;
}

static kl_client *client_to_drain;

static void drain(int number) {
    (void)number;
    kl_client_drain(client_to_drain); /* NOLINT(bugprone-signal-handler): it only sets a flag */
}

int main(int argc, char **argv) {
    options o = {.job = {.records = 1003, .batch_size = 16, .epochs = 3, .slots = 8},
                 .crash_record = UINT64_MAX,
                 .gate_slot = UINT32_MAX};
    kl_arguments arguments;
    kl_client *client = NULL;
    kl_error err;
    kl_code rc =
        kl_flags_parse(&(kl_flag_group){NULL, flags, &o, NULL}, 1, argc - 1, argv + 1, &arguments, &err);
    arrays a = {.counts = calloc(o.job.records, sizeof(float)),
                .gradient = calloc(o.job.records, sizeof(float)),
                .rows = calloc(o.job.records, sizeof(float)),
                .records = calloc(o.job.records, sizeof(uint64_t))};
    if (!rc && !(a.counts && a.gradient && a.rows && a.records)) rc = kl_fail_memory(&err);
    kl_client_options impatient = {.patience_ms = 20};
    if (!rc) rc = kl_client_open(&o.job, o.gate_idle ? &impatient : NULL, &client, &err);
    client_to_drain = client;
    if (!rc) signal(SIGTERM, drain);
    if (!rc) rc = work(&o, client, &a, &err);
    signal(SIGTERM, SIG_DFL);
    if (rc && rc != KL_EDRAINED) fprintf(stderr, "%s\n", err.text);
    kl_client_close(client);
    kl_strings_free(&arguments.operands);
    free(a.counts);
    free(a.gradient);
    free(a.rows);
    free(a.records);
    return rc == KL_EDRAINED ? 128 + SIGTERM : rc != KL_OK;
}
