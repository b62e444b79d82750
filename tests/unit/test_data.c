/* Data sets: blocks and threads, the order of samples, the cache, and scans. */
#include <fcntl.h>
#include <math.h>
#include <signal.h>
#include <stdlib.h>
#include <sys/stat.h>
#include <sys/wait.h>
#include <unistd.h>

#include "data/dataset/chunk_cache.h"
#include "data/dataset/convert.h"
#include "data/dataset/dataset.h"
#include "data/dataset/sequential_scan.h"
#include "job/sampler.h"
#include "support/check.h"

static kl_error err;

typedef struct {
    kl_path path, cache;
    const char *paths[1];
    kl_data_options options;
} fixture;

static void write_file(fixture *f, void **state, const char *name, kl_text text) {
    *f = (fixture){.path = kl_path_of("%s/%s", (char *)*state, name),
                   .cache = kl_path_of("%s/cache", (char *)*state)};
    f->paths[0] = f->path.text;
    f->options = (kl_data_options){.paths = f->paths, .path_count = 1};
    assert_ok(kl_fs_write(f->path.text, text.at, text.size, false, &err));
}

static void write_buffer(fixture *f, void **state, kl_buf *text) {
    write_file(f, state, "data", (kl_text){(char *)text->data, text->size});
    kl_buf_free(text);
}

/* Record i has the number i, one category and the label i % 3. */
static void write_counting(fixture *f, void **state, int records) {
    kl_buf text = {0};
    kl_buf_printf(&text, "n,c,y\n");
    for (int i = 0; i < records; i++) kl_buf_printf(&text, "%d,c%d,%d\n", i, i % 7, i % 3);
    write_buffer(f, state, &text);
}

static kl_code restart(void *hash, kl_error *unused) {
    (void)unused;
    *(uint64_t *)hash = 0;
    return KL_OK;
}

static kl_code hash_record(void *hash, kl_text record, kl_error *unused) {
    (void)unused;
    *(uint64_t *)hash = kl_hash(record.at, record.size, *(uint64_t *)hash);
    return KL_OK;
}

/* A hash of the records and the metrics; with `remarks`, also of the lines of the bad ones. */
static uint64_t digest(const fixture *f, size_t block_bytes, uint32_t threads, bool remarks) {
    kl_input input;
    kl_index_build index_build;
    uint64_t hash;
    assert_ok(kl_input_resolve(&f->options, NULL, &input, &err));
    input.settings.block_bytes = block_bytes;
    input.threads = threads;
    assert_ok(kl_index_build_run(&input, &f->options, KL_PURPOSE_TRAIN,
                                 &(kl_record_sink){restart, hash_record, &hash, NULL}, &index_build, &err));
    assert_int_equal(index_build.columns.records, 297);
    json_t *json = kl_columns_to_json(&index_build.columns, true);
    char *text = json_dumps(json, 0);
    hash = kl_hash(text, strlen(text), hash);
    if (remarks) hash = kl_hash(index_build.remarks.data, index_build.remarks.size, hash);
    free(text);
    json_decref(json);
    kl_index_build_free(&index_build);
    kl_input_free(&input);
    return hash;
}

static void write_random(fixture *f, void **state, kl_rng *rng, bool libsvm) {
    static const char *const cells[] = {"a",        "",    "\"x,\"\"y\"\"\"", "\"two\r\nlines\"", " \"b\" ",
                                        "5\" nail", "007", "\xc3\xa9"};
    static const char *const ends[] = {"\n", "\r\n", "\r", "\n\n"};
    kl_buf text = {0};
    kl_buf_printf(&text, libsvm ? "# \"pairs\n" : "x,c,y\n");
    for (int i = 0; i < 300; i++) {
        int whole = (int)kl_rng_below(rng, 2000000) - 1000, label = (int)kl_rng_below(rng, 3);
        if (i % 100 == 50)
            kl_buf_printf(&text, "bad line");
        else if (libsvm)
            kl_buf_printf(&text, "%+d %d:%.3f %d:1 # \"", label, i, kl_rng_unit(rng), abs(whole));
        else
            kl_buf_printf(&text, "%d%s,%s,%d", whole, i % 2 ? ".25" : "",
                          cells[kl_rng_below(rng, KL_COUNT(cells))], label);
        kl_buf_printf(&text, "%s", ends[kl_rng_below(rng, KL_COUNT(ends))]);
    }
    write_buffer(f, state, &text);
    f->options.skip_bad = 3;
}

static void convert(fixture *f, void **state, uint64_t seed, kl_rng *rng) {
    kl_input input;
    kl_converted done;
    kl_path folder = kl_path_of("%s/shards-%d/", (char *)*state, (int)seed);
    kl_convert_options to = {folder.text, 1 + (uint32_t)kl_rng_below(rng, 3),
                             1 + (uint32_t)kl_rng_below(rng, 99), seed % 3};
    assert_ok(kl_input_resolve(&f->options, NULL, &input, &err));
    assert_ok(kl_convert(&input, &f->options, &to, &done, &err));
    kl_index_build_free(&done.index_build);
    kl_input_free(&input);
    f->path = folder;
}

static void test_blocks_threads_and_shards_change_nothing(void **state) {
    for (uint64_t seed = 0; seed < 24; seed++) {
        kl_rng rng = {seed};
        fixture f;
        write_random(&f, state, &rng, seed % 2);
        uint64_t sequential = digest(&f, 1 << 20, 1, true), records = digest(&f, 1 << 20, 1, false);
        for (uint32_t threads = 1; threads <= 4; threads++)
            if (digest(&f, 1 + kl_rng_below(&rng, 200), threads, true) != sequential)
                fail_msg("seed %d", (int)seed);
        convert(&f, state, seed, &rng);
        if (digest(&f, 1 + kl_rng_below(&rng, 500), 3, false) != records)
            fail_msg("shards, seed %d", (int)seed);
    }
}

/* Fills `order` with an epoch's records, lane after lane, asking for its steps backwards. */
static void deal_epoch(kl_shuffle *order, const kl_job *job, uint32_t epoch, uint64_t *records) {
    uint64_t steps = kl_sampler_epoch_steps(job);
    for (uint64_t step = (epoch + 1) * steps; step > epoch * steps; step--) {
        for (uint32_t slot = 0; slot < job->slots; slot++) {
            kl_place place = kl_sampler_place(job, step, 1, slot);
            kl_shuffle_records(order, job, step, 1, slot, records + place.lane_start + place.offset);
        }
    }
}

static void test_each_epoch_has_each_record_once(void **state) {
    (void)state;
    for (uint64_t seed = 0; seed < 200; seed++) {
        kl_rng rng = {seed};
        kl_cache_chunk chunks[40];
        kl_job job = {.batch_size = 8 + (uint32_t)kl_rng_below(&rng, 90),
                      .epochs = 2,
                      .slots = 1 + seed % 8,
                      .seed = seed};
        for (size_t i = 0; i < KL_COUNT(chunks); i++) {
            chunks[i].records = 1 + (uint32_t)kl_rng_below(&rng, 50);
            chunks[i].size = 100 * chunks[i].records;
            job.records += chunks[i].records;
        }
        kl_shuffle order;
        uint64_t dealt[2][2000];
        assert_true(kl_shuffle_make(chunks, KL_COUNT(chunks), 1 + kl_rng_below(&rng, 150000), true, &order));
        for (uint32_t epoch = 0; epoch < 2; epoch++) {
            bool seen[2000] = {0};
            deal_epoch(&order, &job, epoch, dealt[epoch]);
            for (uint64_t i = 0; i < job.records; i++) {
                if (dealt[epoch][i] >= job.records || seen[dealt[epoch][i]]) fail_msg("seed %d", (int)seed);
                seen[dealt[epoch][i]] = true;
            }
        }
        assert_memory_not_equal(dealt[0], dealt[1], job.records * sizeof(uint64_t));
        kl_shuffle_free(&order);
    }
}

static void test_each_record_is_dealt_or_held_out_once(void **state) {
    (void)state;
    for (uint64_t seed = 0; seed < 200; seed++) {
        kl_rng rng = {seed};
        kl_cache_chunk chunks[40];
        uint64_t records = 0, dealt[2000];
        for (size_t i = 0; i < KL_COUNT(chunks); i++) {
            uint32_t count = 1 + (uint32_t)kl_rng_below(&rng, 50);
            chunks[i] = (kl_cache_chunk){
                .size = 100 * count, .records = count, .label = kl_rng_below(&rng, 1 + seed % 12)};
            records += count;
        }
        kl_holdout holdout = {.held = 1 + kl_rng_below(&rng, records - 1), .seed = seed};
        holdout.kept = records - holdout.held;
        holdout.blocks = 1 + kl_rng_below(&rng, holdout.held);
        kl_job job = {.records = holdout.kept, .batch_size = 32, .epochs = 1, .slots = 1 + seed % 8};
        kl_shuffle order;
        assert_true(kl_shuffle_make(chunks, KL_COUNT(chunks), 1 + kl_rng_below(&rng, 150000), true, &order));
        kl_shuffle_hold_out(&order, holdout);
        deal_epoch(&order, &job, 0, dealt);
        for (uint64_t n = 0; n < holdout.held; n++) dealt[holdout.kept + n] = kl_holdout_held(&holdout, n);
        bool seen[2000] = {0};
        for (uint64_t i = 0; i < records; i++) {
            if (dealt[i] >= records || seen[dealt[i]]) fail_msg("seed %d", (int)seed);
            seen[dealt[i]] = true;
        }
        kl_shuffle_free(&order);
    }
}

static void test_folds_hold_out_different_records(void **state) {
    (void)state;
    bool seen[103] = {0};
    for (uint32_t fold = 0; fold < 5; fold++) {
        kl_holdout holdout = {.kept = 83, .held = 20, .blocks = 20, .seed = 7, .fold = fold};
        for (uint64_t n = 0; n < holdout.held; n++) {
            assert_false(seen[kl_holdout_held(&holdout, n)]);
            seen[kl_holdout_held(&holdout, n)] = true;
        }
    }
}

static void test_a_rare_class_in_sorted_files_comes_evenly(void **state) {
    (void)state;
    enum { CHUNKS = 400, RARE = 4, EACH = 64, WINDOW = 1024 };
    static kl_cache_chunk chunks[CHUNKS];
    static uint64_t dealt[CHUNKS * EACH];
    for (size_t i = 0; i < CHUNKS; i++)
        chunks[i] = (kl_cache_chunk){.size = EACH * 10, .records = EACH, .label = i < RARE};
    kl_job job = {.records = KL_COUNT(dealt), .batch_size = 128, .epochs = 1, .slots = 1};
    kl_shuffle order;
    assert_true(kl_shuffle_make(chunks, CHUNKS, (uint64_t)WINDOW * 10, true, &order));
    deal_epoch(&order, &job, 0, dealt);
    for (size_t start = 0; start < KL_COUNT(dealt); start += WINDOW) {
        size_t rare = 0;
        for (size_t i = start; i < start + WINDOW; i++) rare += dealt[i] / EACH < RARE;
        assert_in_range(rare, WINDOW * RARE / CHUNKS, WINDOW * RARE / CHUNKS + 1);
    }
    kl_shuffle_free(&order);
}

static void test_a_job_of_format_1_has_an_order_that_ignores_labels(void **state) {
    (void)state;
    enum { CHUNKS = 100, EACH = 64 };
    static kl_cache_chunk chunks[CHUNKS];
    static uint64_t dealt[2][CHUNKS * EACH];
    kl_job job = {.records = KL_COUNT(dealt[0]), .batch_size = 128, .epochs = 1, .slots = 2};
    for (size_t sorted = 0; sorted < 2; sorted++) {
        for (size_t i = 0; i < CHUNKS; i++)
            chunks[i] = (kl_cache_chunk){.size = EACH * 10, .records = EACH, .label = sorted && i < 4};
        kl_shuffle order;
        assert_true(kl_shuffle_make(chunks, CHUNKS, 10240, !sorted, &order));
        deal_epoch(&order, &job, 0, dealt[sorted]);
        kl_shuffle_free(&order);
    }
    assert_memory_equal(dealt[0], dealt[1], sizeof dealt[0]);
}

static void test_a_lane_is_shuffled_within_few_chunks(void **state) {
    (void)state;
    enum { CHUNKS = 400, EACH = 64, WINDOW = 1024 };
    static kl_cache_chunk chunks[CHUNKS];
    static uint64_t dealt[CHUNKS * EACH];
    for (size_t i = 0; i < CHUNKS; i++) chunks[i] = (kl_cache_chunk){.size = EACH * 10, .records = EACH};
    kl_job job = {.records = KL_COUNT(dealt), .batch_size = 128, .epochs = 1, .slots = 2};
    kl_shuffle order;
    assert_true(kl_shuffle_make(chunks, CHUNKS, (uint64_t)2 * WINDOW * 10, true, &order));
    deal_epoch(&order, &job, 0, dealt);
    size_t distinct = 0, neighbours = 0, late = 0;
    bool seen[CHUNKS] = {0};
    for (size_t i = 0; i < WINDOW; i++) {
        distinct += !seen[dealt[i] / EACH];
        seen[dealt[i] / EACH] = true;
        neighbours += dealt[i] / EACH == dealt[i + 1] / EACH;
        late += dealt[i] >= job.records / 2;
    }
    assert_int_equal(distinct, WINDOW / EACH);
    assert_in_range(neighbours, 20, WINDOW / 8);
    assert_in_range(late, WINDOW / 8, WINDOW * 7 / 8);
    kl_shuffle_free(&order);
}

/* Checks every batch of an epoch of write_counting's records, and gives a hash of their order. */
static uint64_t read_epoch(kl_data *data, uint64_t seed) {
    kl_job job = {.records = kl_data_records(data), .batch_size = 500, .epochs = 1, .slots = 3, .seed = seed};
    uint64_t hash = 0, sum = 0;
    for (uint64_t step = 1; step <= kl_sampler_steps(&job); step++) {
        for (uint32_t slot = 0; slot < job.slots; slot++) {
            kl_batch b;
            assert_ok(kl_data_batch(data, &job, &(kl_task){.step = step, .slot = slot}, &b, &err));
            assert_int_equal(b.count, kl_sampler_place(&job, step, 1, slot).count);
            for (uint32_t r = 0; r < b.count; r++) {
                int n = (int)b.dense[r];
                char category[] = {'c', (char)('0' + n % 7)};
                assert_true(b.labels[r] == n % 3 && b.classes[r] == n % 3 && b.starts[r + 1] == r + 1);
                assert_true(b.keys[r] == kl_key_of((kl_text){category, 2}, 0) && b.values[r] == 1 &&
                            !b.fields[r]);
                sum += (uint64_t)n;
                hash = kl_derive(hash, (uint64_t)n);
            }
        }
    }
    assert_int_equal(sum, job.records * (job.records - 1) / 2);
    return hash;
}

static kl_data *open_data(const fixture *f) {
    kl_data *data;
    assert_ok(kl_data_open(&f->options, f->cache.text, &data, &err));
    return data;
}

static void test_batches_and_figures(void **state) {
    fixture f;
    write_counting(&f, state, 30001);
    kl_data *data = open_data(&f), *temporary;
    assert_ok(kl_data_open(&f.options, NULL, &temporary, &err));
    assert_int_equal(read_epoch(data, 1), read_epoch(temporary, 1));
    assert_int_not_equal(read_epoch(data, 1), read_epoch(data, 2));
    const kl_columns *columns = kl_data_understood(data);
    assert_true(columns->dense->mean == 15000 &&
                fabs(columns->dense->deviation - sqrt(30000.0 * 30002 / 12)) < 1e-6);
    assert_int_equal(columns->list.at[1].distinct, 7);

    kl_job job = {.records = 30001, .batch_size = 2, .epochs = 1};
    kl_batch batch;
    kl_buf text = {0}, want = {0};
    assert_ok(kl_data_batch(data, &job, &(kl_task){.step = 9, .slot = 0}, &batch, &err));
    kl_buf_printf(&want, "%s, records %.0f, %.0f", f.path.text, fminf(batch.dense[0], batch.dense[1]) + 1,
                  fmaxf(batch.dense[0], batch.dense[1]) + 1);
    kl_data_describe_slot(data, &job, 9, 1, 0, &text);
    assert_string_equal(text.data, want.data);
    assert_int_equal(kl_data_batch(data, &job, &(kl_task){.step = 1, .slot = 1}, &batch, &err), KL_EINVAL);
    kl_buf_free(&text);
    kl_buf_free(&want);
    kl_data_close(data);
    kl_data_close(temporary);
}

static void test_the_sample_is_spread_and_has_no_repeats(void **state) {
    fixture f;
    write_counting(&f, state, 150001);
    kl_data *data = open_data(&f);
    uint64_t count = 0;
    float last = -1;
    kl_batch b;
    do {
        assert_ok(kl_data_sample(data, count, 999, &b, &err));
        for (uint32_t r = 0; r < b.count; r++) {
            assert_in_range(b.dense[r] - last, 1, 600);
            last = b.dense[r];
        }
        count += b.count;
    } while (b.count);
    assert_int_equal(count, KL_SAMPLE_RECORDS);
    assert_in_range(last, 149500, 150000);
    kl_data_close(data);
}

static void test_loaded_chunks_keep_to_their_budget(void **state) {
    fixture f;
    write_counting(&f, state, 100000);
    kl_input input;
    kl_cache cache;
    kl_chunk_cache chunk_cache;
    assert_ok(kl_input_resolve(&f.options, NULL, &input, &err));
    assert_ok(kl_folder_cache.open(&(kl_cache_request){.options = &f.options}, &input, &cache, &err));
    assert_ok(kl_chunk_cache_make(&cache, 20, &chunk_cache, &err));
    assert_true(cache.chunks.count > 6);
    chunk_cache.budget_bytes = (uint64_t)cache.chunks.at[0].size * 2;
    for (size_t chunk = 1; chunk < cache.chunks.count; chunk++) {
        kl_text record;
        assert_ok(kl_chunk_cache_get(&chunk_cache, (kl_record_position){0, 0}, &record, &err));
        assert_ok(kl_chunk_cache_get(&chunk_cache, (kl_record_position){chunk, 0}, &record, &err));
        assert_true(chunk_cache.loaded.count == 2 && chunk_cache.entries[0].bytes);
    }
    kl_chunk_cache_free(&chunk_cache);
    kl_cache_close(&cache);
    kl_input_free(&input);
}

/* The one file of records in the cache's folder. */
static kl_path cache_file(const fixture *f, struct stat *status) {
    kl_strings names = {0};
    assert_ok(kl_fs_list(f->cache.text, &names, &err));
    assert_int_equal(names.count, 3); /* between the lock and the source note */
    kl_path path = kl_path_of("%s/%s", f->cache.text, names.at[1]);
    assert_int_equal(stat(path.text, status), 0);
    kl_strings_free(&names);
    return path;
}

static void test_the_cache_is_reused_until_the_file_changes(void **state) {
    fixture f;
    struct stat first, second, source;
    write_file(&f, state, "data", kl_text_of("x,y\n1,2\n"));
    kl_data *before = open_data(&f);
    cache_file(&f, &first);
    kl_data_close(open_data(&f));
    cache_file(&f, &second);
    assert_int_equal(first.st_ino, second.st_ino);

    int fd = open(f.path.text, O_WRONLY); /* in place, with the same size and the old time */
    assert_true(!fstat(fd, &source) && pwrite(fd, "7", 1, 4) == 1);
    assert_true(!futimens(fd, (struct timespec[]){source.st_atim, source.st_mtim}) && !close(fd));
    kl_data *after = open_data(&f);
    assert_true(kl_data_understood(after)->dense->mean == 7);
    assert_int_not_equal(kl_data_fingerprint(before), kl_data_fingerprint(after));
    kl_data_close(before);
    kl_data_close(after);
}

static void test_a_damaged_cache_is_built_again(void **state) {
    fixture f;
    write_counting(&f, state, 30000);
    kl_data *data = open_data(&f);
    uint64_t want = read_epoch(data, 0);
    kl_data_close(data);
    for (int damage = 0; damage < 3; damage++) { /* a chunk, the index, and cut short while open */
        struct stat status;
        int fd = open(cache_file(&f, &status).text, O_WRONLY);
        if (damage < 2) assert_int_equal(pwrite(fd, "damage", 6, damage ? status.st_size - 60 : 300000), 6);
        data = open_data(&f);
        if (damage == 2) assert_int_equal(ftruncate(fd, 1000), 0);
        assert_int_equal(read_epoch(data, 0), want);
        kl_data_close(data);
        close(fd);
    }
}

/* The checksum is made right again after each mutation, so that the reader behind it is reached. */
static void test_mutated_source_notes_are_read_safely(void **state) {
    fixture f;
    write_counting(&f, state, 10);
    kl_input input;
    kl_cache cache;
    kl_buf note = {0};
    kl_path path = kl_path_of("%s.note", f.path.text);
    assert_ok(kl_input_resolve(&f.options, NULL, &input, &err));
    assert_ok(kl_folder_cache.open(&(kl_cache_request){.options = &f.options}, &input, &cache, &err));
    kl_rng rng = {1};
    int refused = 0;
    for (int round = 0; round < 400; round++) {
        note.size = 0;
        assert_ok(kl_cache_write_note(path.text, &cache, &input, &err));
        assert_ok(kl_fs_read(path.text, 1 << 20, &note, &err));
        size_t body = note.size - 24;
        for (int i = 0; i < round % 4; i++) note.data[kl_rng_below(&rng, body)] = (uint8_t)kl_rng_next(&rng);
        memcpy(note.data + body + 8, &(uint64_t){kl_hash(note.data, body, 0)}, 8);
        assert_ok(kl_fs_write(path.text, note.data, note.size, false, &err));
        kl_input files = {0};
        kl_cache loaded = {.fd = -1};
        kl_code rc = kl_cache_load_note(path.text, &loaded, &files, &err);
        if (round % 4 == 0) assert_true(!rc && loaded.content == cache.content);
        if (!rc) assert_int_equal(loaded.index_build.file_records.count, files.files.count);
        refused += rc == KL_ENOTFOUND;
        kl_cache_close(&loaded);
        kl_input_free(&files);
    }
    assert_in_range(refused, 20, 300);
    kl_buf_free(&note);
    kl_cache_close(&cache);
    kl_input_free(&input);
}

static pid_t start_opener(const fixture *f) {
    pid_t pid = fork();
    if (pid) return pid;
    kl_data *data;
    _exit(kl_data_open(&f->options, f->cache.text, &data, &err) || kl_data_records(data) != 300000);
}

static bool has_draft(const fixture *f) {
    kl_strings names = {0};
    kl_fs_list(f->cache.text, &names, &err);
    bool found = names.count && strstr(names.at[names.count - 1], ".tmp");
    kl_strings_free(&names);
    return found;
}

static void test_builders_may_race_and_be_killed(void **state) {
    fixture f;
    write_counting(&f, state, 300000);
    int status;
    while (!has_draft(&f)) { /* until one is killed in the middle */
        assert_ok(kl_fs_remove_tree(f.cache.text, &err));
        pid_t victim = start_opener(&f), ended = 0;
        while (!has_draft(&f) && !ended) ended = waitpid(victim, &status, WNOHANG);
        if (ended) assert_int_equal(status, 0);
        if (!ended) assert_true(!kill(victim, SIGKILL) && waitpid(victim, &status, 0) == victim);
    }
    pid_t racers[] = {start_opener(&f), start_opener(&f), start_opener(&f)};
    for (size_t i = 0; i < KL_COUNT(racers); i++)
        assert_true(waitpid(racers[i], &status, 0) == racers[i] && !status);
    cache_file(&f, &(struct stat){0});
    assert_false(has_draft(&f));
}

static void test_scans_read_by_the_training_columns(void **state) {
    static const struct {
        const char *name, *text;
        kl_label_use labels;
        int32_t class;
        const char *problem;
    } cases[] = {
        {"the same form", "id,Net Size,kind,y\n9,2.5,b,yes\n", KL_LABELS_CLASSES, 1, NULL},
        {"another order, case and mark", "Y;KIND;extra;net_size\nYes.;b;x;2,5\n", KL_LABELS_CLASSES, 1, NULL},
        {"a category in capitals", "kind,Net Size\nB.,2.5\n", KL_LABELS_UNUSED, -1, NULL},
        {"no header", "9,2.5,b,yes\n", KL_LABELS_CLASSES, 1, NULL},
        {"no header or label", "9 2.5 b\n", KL_LABELS_OPTIONAL, -1, NULL},
        {"no label", "kind,Net Size\nb,2.5\n", KL_LABELS_UNUSED, -1, NULL},
        {"an unused label", "kind,Net Size,y\nb,2.5,maybe\n", KL_LABELS_UNUSED, -1, NULL},
        {"a new class", "kind,Net Size,y\nb,2.5,maybe\n", KL_LABELS_CLASSES, 0,
         "line 2: 'maybe' in column 'y' is none"},
        {"a needed label", "kind,Net Size\nb,2.5\n", KL_LABELS_CLASSES, 0, "lacks the column 'y'"},
        {"a lacking column", "kind,y\nb,yes\n", KL_LABELS_UNUSED, 0, "lacks the column 'Net Size'"},
        {"too few columns", "2.5,b\n", KL_LABELS_UNUSED, 0, "has 2 columns and no header"},
        {"text for a number", "kind,Net Size\nb,big\n", KL_LABELS_UNUSED, 0, "line 2: 'big' is not a number"},
        {"not even a header", "\n", KL_LABELS_UNUSED, 0, "is empty"},
    };
    fixture f;
    write_file(&f, state, "train", kl_text_of("id,Net Size,kind,y\n1,1.5,a,no\n2,3,b,yes\n"));
    f.options.ignore = "id";
    kl_data *data = open_data(&f);
    for (size_t i = 0; i < KL_COUNT(cases); i++) {
        kl_scan *scan;
        kl_batch b;
        write_file(&f, state, "test", kl_text_of(cases[i].text));
        assert_ok(kl_scan_start(&f.options, kl_data_understood(data),
                                (kl_scan_options){.labels = cases[i].labels}, &scan, &err));
        kl_code rc = kl_scan_next(scan, 10, &b, &err);
        if (cases[i].problem
                ? !rc || !strstr(err.text, cases[i].problem)
                : rc || b.count != 1 || b.dense[0] != 2.5F || b.keys[0] != kl_key_of(kl_text_of("b"), 0) ||
                      b.classes[0] != cases[i].class)
            fail_msg("%s: %s", cases[i].name, rc ? err.text : "a wrong record");
        kl_scan_close(scan);
    }
    kl_data_close(data);
}

static void test_a_scan_tells_where_it_skipped(void **state) {
    fixture f;
    write_file(&f, state, "train", kl_text_of("x,y\n1,2\n"));
    kl_data *data = open_data(&f);
    write_file(&f, state, "test", kl_text_of("x\n1\nbad\n3\nbad\n"));
    f.options.skip_bad = 2;
    kl_scan *scan;
    kl_batch b;
    assert_ok(kl_scan_open(&f.options, kl_data_columns(data), &scan, &err));
    assert_ok(kl_scan_next(scan, 10, &b, &err));
    assert_true(b.count == 2 && b.dense[1] == 3 && isnan(b.labels[0]));
    for (uint32_t r = 0; r <= 2; r++) assert_int_equal(kl_scan_skipped(scan, r), r);
    kl_scan_close(scan);
    kl_data_close(data);
}

/* Cells of up to eight bytes take a path of their own. Each here is as the general reader has it, or is bad.
 */
static void test_short_numbers_read_as_any_other(void **state) {
    enum { ROWS = 20000 };
    static float wanted[ROWS];
    for (kl_mark mark = KL_MARK_POINT; mark <= KL_MARK_COMMA; mark++) {
        kl_buf text = {0};
        kl_rng rng = {mark};
        uint32_t good = 0;
        kl_buf_printf(&text, "n;y\n");
        for (int row = 0; row < ROWS; row++) {
            char cell[10] = {0};
            size_t size = kl_rng_below(&rng, sizeof cell);
            for (size_t i = 0; i < size; i++) cell[i] = "00123456789"[kl_rng_below(&rng, 11)];
            for (uint64_t odd = kl_rng_below(&rng, 3); size && odd; odd--)
                cell[kl_rng_below(&rng, 3) ? kl_rng_below(&rng, size) : 0] =
                    "...--,/:"[kl_rng_below(&rng, 8)];
            double value = NAN;
            if (kl_number_read(kl_text_of(cell), mark, &value) <= KL_NUMBER_MISSING)
                wanted[good++] = (float)value + 0.0F;
            kl_buf_printf(&text, "%s;1\n", cell);
        }
        fixture f;
        kl_data *data;
        kl_scan *scan;
        kl_batch b;
        write_file(&f, state, "first", kl_text_of("n,y\n1,1\n2,0\n"));
        assert_ok(kl_data_open(&f.options, NULL, &data, &err));
        write_buffer(&f, state, &text);
        f.options.decimal = mark == KL_MARK_POINT ? "." : ",";
        f.options.separator = ";";
        f.options.skip_bad = ROWS;
        assert_ok(kl_scan_open(&f.options, kl_data_columns(data), &scan, &err));
        assert_ok(kl_scan_next(scan, ROWS, &b, &err));
        assert_int_equal(b.count, good);
        assert_memory_equal(b.dense, wanted, good * sizeof(float));
        kl_scan_close(scan);
        kl_data_close(data);
    }
}

int main(void) {
    const struct CMUnitTest tests[] = {
        scratch_test(test_blocks_threads_and_shards_change_nothing),
        cmocka_unit_test(test_each_epoch_has_each_record_once),
        cmocka_unit_test(test_each_record_is_dealt_or_held_out_once),
        cmocka_unit_test(test_folds_hold_out_different_records),
        cmocka_unit_test(test_a_rare_class_in_sorted_files_comes_evenly),
        cmocka_unit_test(test_a_job_of_format_1_has_an_order_that_ignores_labels),
        cmocka_unit_test(test_a_lane_is_shuffled_within_few_chunks),
        scratch_test(test_batches_and_figures),
        scratch_test(test_the_sample_is_spread_and_has_no_repeats),
        scratch_test(test_loaded_chunks_keep_to_their_budget),
        scratch_test(test_the_cache_is_reused_until_the_file_changes),
        scratch_test(test_a_damaged_cache_is_built_again),
        scratch_test(test_mutated_source_notes_are_read_safely),
        scratch_test(test_builders_may_race_and_be_killed),
        scratch_test(test_short_numbers_read_as_any_other),
        scratch_test(test_scans_read_by_the_training_columns),
        scratch_test(test_a_scan_tells_where_it_skipped),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
