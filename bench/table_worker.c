/* usage: kilter run --out DIR -- table_worker ROWS LAST_STEP [KEY_FILE RESULT_FILE]
 *
 * Trains one embedding table of 16 floats a row with Adagrad. Each step names a hundredth of the rows,
 * scattered over the keys, so the table is full after 100 steps. It holds the job after LAST_STEP, to be
 * measured. With a LAST_STEP of 0 it fills the table, and the job ends.
 *
 * With a file of 64-bit row numbers, the rows are filled with zeros. Each later step pulls the file's next
 * 26 x 1,024 and pushes ones for them, and their pace is written as JSON. */
#include <kilter/client.h>
#include <stdio.h>
#include <stdlib.h>
#include <time.h>
#include <unistd.h>

enum { WIDTH = 16, FILL_STEPS = 100, PIECE = 1000, STEP_KEYS = 26 * 1024, WARM_STEPS = 10 };

typedef struct {
    uint64_t last_step;
    FILE *keys, *result; /* may be NULL */
    double started_seconds;
    float pulled[STEP_KEYS * WIDTH], ones[STEP_KEYS * WIDTH];
} work;

static uint64_t key_of(uint64_t row) { return row * 0x9e3779b97f4a7c15U; }

static double now_seconds(void) {
    struct timespec now;
    clock_gettime(CLOCK_MONOTONIC, &now);
    return (double)now.tv_sec + (double)now.tv_nsec * 1e-9;
}

static kl_code scatter(kl_client *client, const kl_task *task, float scale, kl_error *err) {
    static uint64_t keys[PIECE];
    static float gradients[PIECE * WIDTH];
    for (uint64_t done = 0; done < task->count; done += PIECE) {
        size_t count = task->count - done < PIECE ? task->count - done : PIECE;
        for (size_t i = 0; i < count; i++) {
            keys[i] = key_of((done + i) * FILL_STEPS + task->step % FILL_STEPS);
            for (size_t j = 0; j < WIDTH; j++)
                gradients[i * WIDTH + j] = scale * (0.1F + (float)(keys[i] >> j & 0xffff) / 65536);
        }
        if (kl_client_add_rows(client, 0, keys, count, gradients, err)) return err->code;
    }
    return KL_OK;
}

static kl_code pull_and_push(kl_client *client, const kl_task *task, work *w, kl_error *err) {
    static uint64_t keys[STEP_KEYS];
    if (task->step == FILL_STEPS + WARM_STEPS + 1) w->started_seconds = now_seconds();
    off_t offset = (off_t)((task->step - FILL_STEPS - 1) * sizeof keys);
    if (pread(fileno(w->keys), keys, sizeof keys, offset) != sizeof keys) {
        snprintf(err->text, sizeof err->text, "the file of keys is too short");
        return err->code = KL_EDATA;
    }
    for (size_t i = 0; i < STEP_KEYS; i++) keys[i] = key_of(keys[i]);
    if (kl_client_lookup(client, 0, keys, STEP_KEYS, w->pulled, err)) return err->code;
    return kl_client_add_rows(client, 0, keys, STEP_KEYS, w->ones, err);
}

static void report(const work *w) {
    double seconds = now_seconds() - w->started_seconds, sum = 0;
    for (int i = 0; i < STEP_KEYS * WIDTH; i++) sum += w->pulled[i];
    fprintf(w->result, "{\"rows_per_second\": %f, \"mean\": %.9f}\n",
            (double)(w->last_step - FILL_STEPS - WARM_STEPS) * STEP_KEYS / seconds, sum / STEP_KEYS / WIDTH);
    fflush(w->result);
}

static kl_code train(kl_client *client, work *w, kl_error *err) {
    kl_optimizer adagrad = kl_optimizer_defaults(KL_ADAGRAD);
    adagrad.lr = 0x1p-7;
    adagrad.initial_accumulator = 0.1;
    kl_table_config table = {.name = "items", .width = WIDTH, .init_scale = w->keys ? 0 : 0.01F};
    if (kl_client_add_group(client, &adagrad, err) || kl_client_add_table(client, &table, err))
        return err->code;
    kl_task task;
    while (!kl_client_next(client, &task, err)) {
        if (task.kind == KL_TASK_END) return KL_OK;
        if (w->last_step && task.step > w->last_step) {
            if (w->result) report(w);
            pause();
            return KL_OK;
        }
        kl_code rc = w->keys && task.step > FILL_STEPS ? pull_and_push(client, &task, w, err)
                                                       : scatter(client, &task, w->keys ? 0 : 1, err);
        if (rc || kl_client_submit(client, NULL, 0, err)) break;
    }
    return err->code;
}

int main(int argc, char **argv) {
    static work w;
    if (argc != 3 && !(argc == 5 && (w.keys = fopen(argv[3], "rb")) && (w.result = fopen(argv[4], "w")))) {
        fputs("usage: kilter run --out DIR -- table_worker ROWS LAST_STEP [KEY_FILE RESULT_FILE]\n", stderr);
        return 2;
    }
    uint64_t rows = strtoull(argv[1], NULL, 10);
    w.last_step = strtoull(argv[2], NULL, 10);
    for (int i = 0; i < STEP_KEYS * WIDTH; i++) w.ones[i] = 1;
    kl_job job = {.records = rows,
                  .batch_size = (uint32_t)(rows / FILL_STEPS),
                  .epochs = (uint32_t)(w.last_step / FILL_STEPS + 1),
                  .slots = 1};
    kl_client *client = NULL;
    kl_error err;
    kl_code rc = kl_client_open(&job, NULL, &client, &err);
    if (!rc) rc = train(client, &w, &err);
    if (rc) fprintf(stderr, "table_worker: %s\n", err.text);
    kl_client_close(client);
    return rc ? 1 : 0;
}
