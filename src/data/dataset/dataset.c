/* dataset.c: an open data set: its cache, the order of its records, and batches of them. */
#include "data/dataset/dataset.h"

#include <stdlib.h>
#include <sys/stat.h>

#include "base/system_info.h"
#include "data/dataset/batch.h"
#include "data/dataset/bucket_cache.h"
#include "data/dataset/pinned_data.h"
#include "data/dataset/read_ahead.h"
#include "job/sampler.h"

enum { SAMPLE_RUN = 500, RECORDS_LISTED = 12, LOOK_AHEAD = 8, MOST_REPAIRS = 2 };
enum { HOLDOUT_STREAM = 4, MOST_HELD_RUNS = 1024 };

struct kl_data {
    kl_data_options options; /* They are kept, with their strings in `texts`, to rebuild a damaged cache. */
    kl_cache_request request;
    const kl_cache_backend *backend;
    kl_strings texts;
    kl_path pin;      /* Empty unless the data is a job's. */
    bool pin_settled; /* The pin is known to lead to these records. */
    kl_input input;
    kl_cache cache;
    kl_encoding encoding;
    kl_shuffle order;
    kl_chunk_cache chunk_cache;
    kl_read_ahead ahead;
    kl_batcher batcher;
    KL_LIST(uint64_t) indices;
};

kl_code kl_data_check(const kl_data_options *options, kl_error *err) {
    kl_input input;
    kl_code rc = kl_input_resolve(options, NULL, &input, err);
    bool empty = true;
    for (size_t i = 0; !rc && empty && i < input.files.count; i++) {
        struct stat status;
        empty = !stat(input.files.at[i], &status) && S_ISREG(status.st_mode) && !status.st_size;
    }
    if (!rc && empty) rc = kl_input_fail_empty(&input, err);
    kl_input_free(&input);
    return rc;
}

static bool keep_options(kl_data *d, const kl_data_options *options) {
    kl_data_options *o = &d->options;
    *o = *options;
    d->request.options = o;
    const char **texts[] = {&d->request.folder, &o->label,     &o->ignore,   &o->categorical,
                            &o->format,         &o->separator, &o->decimal,  &o->header,
                            &o->encoding,       &o->numeric,   &o->time,     &o->list,
                            &o->text,           &o->weight,    &o->positive, &o->parent_columns};
    for (size_t i = 0; i < KL_COUNT(texts); i++) {
        if (!*texts[i]) continue;
        if (!kl_strings_add(&d->texts, *texts[i])) return false;
        *texts[i] = d->texts.at[d->texts.count - 1];
    }
    return true;
}

static const kl_cache_backend *backend_of(const char *path) {
    return kl_is_bucket_url(path) ? &kl_bucket_cache : &kl_folder_cache;
}

/* A pin is with the job, and the cache that it leads to may be elsewhere. */
static kl_code write_pin(const kl_data *d, kl_error *err) {
    return backend_of(d->pin.text)->write_pin(&d->cache, &d->input, d->pin.text, err);
}

kl_code kl_data_pin(kl_data *d, kl_error *err) {
    if (!*d->pin.text || d->pin_settled) return KL_OK;
    if (write_pin(d, err)) return err->code;
    d->pin_settled = true;
    return KL_OK;
}

/* KL_ENOTFOUND if the run has not pinned this data. */
static kl_code open_pinned(kl_data *d, kl_error *err) {
    if (backend_of(d->pin.text)->read_pin(d->pin.text, &d->cache, &d->input, err) ||
        kl_input_configure(&d->options, &d->input, err) ||
        d->backend->open_noted(&d->request, &d->input, &d->cache, err))
        return err->code;
    d->pin_settled = true;
    if (kl_this_launch()) return KL_OK;
    /* Whoever starts a process by hand may expect it to read the files, so say if they have changed. */
    kl_input now;
    kl_error ignored;
    if (kl_input_resolve(&d->options, d->request.folder, &now, &ignored) ||
        !kl_cache_is_current(&d->request, &now, &d->cache))
        kl_logf(&d->options.log, "%s has changed, or is a copy: the job keeps the records that it began with",
                d->options.paths[0]);
    kl_input_free(&now);
    return KL_OK;
}

static kl_code open_cache(kl_data *d, const char *job_folder, kl_error *err) {
    if (job_folder && kl_pins_are_binding(job_folder)) {
        kl_code rc = open_pinned(d, err);
        if (rc != KL_ENOTFOUND) return rc;
        kl_input_free(&d->input);
        kl_cache_close(&d->cache);
    }
    if (kl_input_resolve(&d->options, d->request.folder, &d->input, err) ||
        d->backend->open(&d->request, &d->input, &d->cache, err))
        return err->code;
    /* This pin is not settled: a worker with other data may replace it before the job accepts either. */
    return job_folder && kl_pins_are_free(job_folder) ? write_pin(d, err) : KL_OK;
}

static kl_code open_data(kl_cache_request request, const char *job_folder, kl_data **out, kl_error *err) {
    *out = NULL;
    if (kl_path_or_bucket_check(job_folder, err)) return kl_wrap(err, "the job's folder");
    if (kl_path_or_bucket_check(request.folder, err)) return kl_wrap(err, "the cache folder");
    kl_path own_folder = kl_job_data_folder(job_folder ? job_folder : "");
    if (job_folder && !request.folder) request.folder = own_folder.text;
    if (kl_pins_has_joined()) job_folder = NULL; /* The data shares the job's cache, but has no pin. */
    kl_data *d = calloc(1, sizeof *d);
    if (!d) return kl_fail_memory(err);
    d->cache.fd = -1;
    d->request = request;
    d->backend = backend_of(request.folder);
    d->ahead = (kl_read_ahead){.chunks = &d->chunk_cache, .order = &d->order};
    uint64_t key = kl_pin_next_key(kl_cache_key(&request));
    if (job_folder) d->pin = kl_pin_path(job_folder, key);
    kl_code rc = keep_options(d, request.options) ? open_cache(d, job_folder, err) : kl_fail_memory(err);
    if (!rc && job_folder) rc = kl_pin_use_key(key, err);
    if (!rc)
        rc = kl_encoding_make(&d->cache.index_build.columns,
                              request.training ? KL_PURPOSE_SCAN : KL_PURPOSE_TRAIN, request.labels,
                              &d->encoding, err);
    if (!rc && !kl_shuffle_make(d->cache.chunks.at, d->cache.chunks.count, KL_WINDOW_BYTES,
                                !d->options.first_file_columns, &d->order))
        rc = kl_fail_memory(err);
    if (!rc) rc = kl_chunk_cache_make(&d->cache, d->encoding.blank.size, &d->chunk_cache, err);
    d->options.paths = d->options.exclude = NULL;
    d->options.log = (kl_log){0};
    if (rc)
        kl_data_close(d);
    else
        *out = d;
    return rc;
}

kl_code kl_data_open(const kl_data_options *options, const char *cache_folder, kl_data **out, kl_error *err) {
    kl_cache_request request = {.options = options, .folder = cache_folder, .labels = KL_LABELS_OPTIONAL};
    return open_data(request, kl_environment("KILTER_OUT"), out, err);
}

kl_code kl_data_open_training(const kl_data_options *options, const char *job_folder, kl_data **out,
                              kl_error *err) {
    return open_data((kl_cache_request){.options = options, .labels = KL_LABELS_OPTIONAL}, job_folder, out,
                     err);
}

kl_code kl_data_open_test(const kl_data_options *options, const char *job_folder, const kl_data *training,
                          kl_label_use labels, kl_data **out, kl_error *err) {
    kl_cache_request request = {.options = options, .training = &training->cache, .labels = labels};
    return open_data(request, job_folder, out, err);
}

void kl_data_close(kl_data *d) {
    if (!d) return;
    kl_chunk_cache_free(&d->chunk_cache);
    kl_read_ahead_free(&d->ahead);
    kl_shuffle_free(&d->order);
    kl_encoding_free(&d->encoding);
    kl_cache_close(&d->cache);
    kl_input_free(&d->input);
    kl_strings_free(&d->texts);
    kl_batcher_free(&d->batcher);
    free(d->indices.at);
    free(d);
}

uint64_t kl_data_records(const kl_data *d) { return d->order.kept_starts[d->order.count]; }
uint64_t kl_data_fingerprint(const kl_data *d) { return d->cache.fingerprint; }
uint64_t kl_data_skipped(const kl_data *d) { return d->cache.index_build.skipped; }
const char *kl_data_columns(const kl_data *d) { return (const char *)d->cache.columns_json.data; }
const kl_columns *kl_data_understood(const kl_data *d) { return &d->cache.index_build.columns; }

void kl_data_report(const kl_data *d, const kl_log *log) {
    const kl_index_build *index_build = &d->cache.index_build;
    kl_buf lines = {0};
    if (!d->request.training) {
        kl_index_build_describe_files(index_build, &d->input, &lines);
        kl_columns_describe(&index_build->columns, &lines);
    }
    const kl_strings *excluded = &d->input.excluded;
    if (excluded->count == 1)
        kl_buf_printf(&lines, "%s is held out, so it is not trained on\n", excluded->at[0]);
    if (excluded->count > 1)
        kl_buf_printf(&lines, "%s and %zu more are held out, so they are not trained on\n", excluded->at[0],
                      excluded->count - 1);
    kl_write_bytes(&lines, index_build->remarks.data, index_build->remarks.size);
    kl_log_lines(log, &lines);
    kl_buf_free(&lines);
}

/* The list of segments may change, so no request may be under way. */
static kl_code repair(kl_data *d, kl_error *err) {
    kl_chunk_cache_pause(&d->chunk_cache);
    return d->backend->repair(&d->request, &d->input, &d->cache, err);
}

/* It may take two repairs: the first may only adopt another process's file, which can be damaged in another
 * place. */
static kl_code get_record(kl_data *d, kl_record_position position, kl_text *record, kl_error *err) {
    kl_code rc = kl_chunk_cache_get(&d->chunk_cache, position, record, err);
    for (int repairs = 0; rc == KL_ECORRUPT && repairs < MOST_REPAIRS; repairs++) {
        if (repair(d, err)) return err->code;
        rc = kl_chunk_cache_get(&d->chunk_cache, position, record, err);
    }
    return rc;
}

static kl_code gather(kl_data *d, kl_batch *out, kl_error *err) {
    kl_batcher_clear(&d->batcher);
    kl_record_position upcoming[LOOK_AHEAD] = {0};
    for (size_t i = 0; i < d->indices.count + LOOK_AHEAD; i++) {
        kl_record_position position = upcoming[i % LOOK_AHEAD];
        if (i < d->indices.count) {
            upcoming[i % LOOK_AHEAD] = kl_shuffle_find(&d->order, d->indices.at[i]);
            kl_chunk_cache_prefetch(&d->chunk_cache, upcoming[i % LOOK_AHEAD]);
        }
        if (i < LOOK_AHEAD) continue;
        kl_text record;
        if (get_record(d, position, &record, err)) return err->code;
        kl_batcher_add(&d->batcher, &d->encoding, record);
    }
    return kl_batcher_finish(&d->batcher, &d->encoding, out, err);
}

static kl_code select_slot(kl_data *d, const kl_job *given, uint64_t step, uint32_t stride, uint32_t slot,
                           kl_error *err) {
    kl_job job = *given;
    if (kl_sampler_settle(&job, err)) return err->code;
    if (job.records != kl_data_records(d))
        return kl_fail(err, KL_EINVAL, 0, "the job has %llu records, but the data has %llu",
                       (unsigned long long)job.records, (unsigned long long)kl_data_records(d));
    if (!step || step > kl_sampler_steps(&job) || slot >= job.slots)
        return kl_fail(err, KL_EINVAL, 0, "the job has no slot %u of step %llu", slot,
                       (unsigned long long)step);
    uint32_t count = kl_sampler_place(&job, step, stride, slot).count;
    if (!kl_list_reserve(&d->indices, count)) return kl_fail_memory(err);
    d->indices.count = count;
    kl_shuffle_records(&d->order, &job, step, stride, slot, d->indices.at);
    /* This allows for every lane, although a worker may read only one. */
    d->chunk_cache.budget_bytes = kl_shuffle_bytes_needed(&d->order, job.slots);
    return KL_OK;
}

kl_code kl_data_batch(kl_data *d, const kl_job *job, const kl_task *task, kl_batch *out, kl_error *err) {
    if (select_slot(d, job, task->step, task->stride, task->slot, err)) return err->code;
    /* A worker may read a slot before it joins, and the job may yet refuse its data. */
    if (kl_pins_has_joined() && kl_data_pin(d, err)) return err->code;
    kl_read_ahead_slot(&d->ahead, job, task->step, task->slot);
    return gather(d, out, err);
}

/* The sample consists of runs of consecutive records, one from each equal part of the data, so that few
 * chunks are read. */
static uint64_t sample_index(uint64_t records, uint64_t place) {
    uint64_t runs = KL_SAMPLE_RECORDS / SAMPLE_RUN, run = place / SAMPLE_RUN, start = records * run / runs;
    return start + kl_mix(run + KL_GOLDEN) % (records / runs - SAMPLE_RUN + 1) + place % SAMPLE_RUN;
}

static uint64_t kept_record(const kl_shuffle *order, uint64_t n) {
    return kl_holdout_kept(&order->holdout, n);
}
static uint64_t held_record(const kl_shuffle *order, uint64_t n) {
    return kl_holdout_held(&order->holdout, n);
}

static uint64_t sampled_record(const kl_shuffle *order, uint64_t n) {
    return kept_record(order, sample_index(order->kept_starts[order->count], n));
}

/* Reads from a sequence of `size` records. */
static kl_code read_range(kl_data *d, kl_sequence *sequence, uint64_t size, uint64_t offset, uint32_t limit,
                          kl_batch *out, kl_error *err) {
    size_t count = offset < size ? KL_MIN(size - offset, limit) : 0;
    if (!kl_list_reserve(&d->indices, count)) return kl_fail_memory(err);
    d->indices.count = count;
    for (size_t i = 0; i < count; i++) d->indices.at[i] = sequence(&d->order, offset + i);
    kl_read_ahead_sequence(&d->ahead, sequence, size, offset, count);
    return gather(d, out, err);
}

/* Data that does not stay in memory is held out in runs, so that an evaluation need not read every chunk. */
void kl_data_hold_out(kl_data *d, uint64_t count, uint64_t seed, uint32_t fold) {
    bool fits = d->order.bytes <= d->order.window_bytes;
    kl_shuffle_hold_out(&d->order, (kl_holdout){.kept = d->order.starts[d->order.count] - count,
                                                .held = count,
                                                .blocks = fits ? count : KL_MIN(count, MOST_HELD_RUNS),
                                                .seed = kl_derive(seed, HOLDOUT_STREAM),
                                                .fold = fold});
}

kl_code kl_data_read_held(kl_data *d, uint64_t offset, uint32_t limit, kl_batch *out, kl_error *err) {
    return read_range(d, held_record, d->order.holdout.held, offset, limit, out, err);
}

kl_code kl_data_read(kl_data *d, uint64_t offset, uint32_t limit, kl_batch *out, kl_error *err) {
    return read_range(d, kept_record, kl_data_records(d), offset, limit, out, err);
}

kl_code kl_data_sample(kl_data *d, uint64_t offset, uint32_t limit, kl_batch *out, kl_error *err) {
    if (kl_data_records(d) <= KL_SAMPLE_RECORDS) return kl_data_read(d, offset, limit, out, err);
    return read_range(d, sampled_record, KL_SAMPLE_RECORDS, offset, limit, out, err);
}

static int by_index(const void *a, const void *b) {
    return KL_COMPARE(*(const uint64_t *)a, *(const uint64_t *)b);
}

void kl_data_describe_slot(kl_data *d, const kl_job *job, uint64_t step, uint32_t stride, uint32_t slot,
                           kl_buf *out) {
    kl_error err;
    if (select_slot(d, job, step, stride, slot, &err) || !d->indices.count) {
        kl_buf_printf(out, "no records");
        return;
    }
    qsort(d->indices.at, d->indices.count, sizeof *d->indices.at, by_index);
    const uint64_t *counts = d->cache.index_build.file_records.at;
    uint64_t before = 0;
    for (size_t i = 0, file = 0; i < KL_MIN(d->indices.count, RECORDS_LISTED); i++) {
        bool same_file = i && d->indices.at[i] < before + counts[file];
        while (d->indices.at[i] >= before + counts[file]) before += counts[file++];
        if (!same_file) kl_buf_printf(out, "%s%s, records", i ? "; " : "", d->input.files.at[file]);
        kl_buf_printf(out, "%s %llu", same_file ? "," : "",
                      (unsigned long long)d->indices.at[i] - before + 1);
    }
    if (d->indices.count > RECORDS_LISTED)
        kl_buf_printf(out, " and %zu more", d->indices.count - RECORDS_LISTED);
}
