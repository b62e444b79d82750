/* usage: read_batches DATA CACHE SKIP_BAD SLOTS [EPOCHS]
 * Opens a data set, and reads the first SLOTS of the 4 slots of every step. It prints what it got as JSON. */
#include <stdio.h>
#include <stdlib.h>

#include "base/hash.h"
#include "data/dataset/dataset.h"
#include "job/sampler.h"

static void print_line(void *context, const char *line) {
    (void)context;
    fprintf(stderr, "%s\n", line);
}

static kl_code hash_batches(kl_data *data, uint32_t slots, uint32_t epochs, uint64_t *hash, kl_error *err) {
    kl_job job = {.records = kl_data_records(data), .batch_size = 512, .epochs = epochs, .slots = 4};
    if (kl_sampler_settle(&job, err)) return err->code;
    for (uint64_t step = 1; step <= kl_sampler_steps(&job); step++) {
        for (uint32_t slot = 0; slot < slots; slot++) {
            kl_batch batch;
            if (kl_data_batch(data, &job, &(kl_task){.step = step, .stride = 1, .slot = slot}, &batch, err))
                return err->code;
            *hash = kl_hash(batch.keys, batch.starts[batch.count] * sizeof *batch.keys, *hash);
            *hash = kl_hash(batch.dense, sizeof *batch.dense * batch.count * batch.dense_width, *hash);
            *hash = kl_hash(batch.classes, batch.count * sizeof *batch.classes, *hash);
        }
    }
    return KL_OK;
}

int main(int argc, char **argv) {
    if (argc < 5) return 2;
    kl_data_options options = {.paths = (const char *const *)argv + 1,
                               .path_count = 1,
                               .skip_bad = strtoull(argv[3], NULL, 10),
                               .log.write = print_line,
                               .find_kinds = true};
    uint32_t slots = (uint32_t)strtoul(argv[4], NULL, 10),
             epochs = argc > 5 ? (uint32_t)strtoul(argv[5], NULL, 10) : 1;
    kl_data *data;
    kl_error err;
    uint64_t hash = 0;
    kl_code rc = kl_data_open(&options, argv[2], &data, &err);
    if (!rc) kl_data_report(data, &options.log);
    if (!rc) rc = hash_batches(data, slots, epochs, &hash, &err);
    if (rc)
        fprintf(stderr, "%s\n", err.text);
    else
        printf("{\"fingerprint\": %llu, \"batches\": %llu, \"skipped\": %llu, \"columns\": %s}\n",
               (unsigned long long)kl_data_fingerprint(data), (unsigned long long)hash,
               (unsigned long long)kl_data_skipped(data), kl_data_columns(data));
    kl_data_close(data);
    return rc != KL_OK;
}
