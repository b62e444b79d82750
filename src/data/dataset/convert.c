#include "data/dataset/convert.h"

#include <signal.h>
#include <sys/stat.h>

#include "data/dataset/row_reader.h"
#include "data/formats/shard_writer.h"

enum { SHARD_RECORDS = 1000000, CHUNK_BYTES = 4 << 20 };

typedef struct {
    const kl_convert_options *to;
    kl_row_reader reader;
    bool copy; /* Records that come from RecordIO are copied unchanged. */
    kl_buf payload, chunk;
    sigset_t held;
} converter;

static kl_path prefix_of(const char *out) {
    struct stat status;
    if (out[strlen(out) - 1] == '/') return kl_path_of("%spart", out);
    return !stat(out, &status) && S_ISDIR(status.st_mode) ? kl_path_of("%s/part", out)
                                                          : kl_path_of("%s", out);
}

/* Holds back the signals that would end the process, so that it first removes what it has half written. */
static void hold_signals(converter *c, sigset_t *before) {
    static const int numbers[] = {SIGHUP, SIGINT, SIGTERM};
    pthread_sigmask(SIG_BLOCK, NULL, before);
    sigemptyset(&c->held);
    for (size_t i = 0; i < KL_COUNT(numbers); i++) {
        struct sigaction action;
        if (!sigaction(numbers[i], NULL, &action) && action.sa_handler == SIG_DFL &&
            !sigismember(before, numbers[i]))
            sigaddset(&c->held, numbers[i]);
    }
    pthread_sigmask(SIG_BLOCK, &c->held, NULL);
}

static kl_code check_signals(const converter *c, kl_error *err) {
    sigset_t pending;
    sigpending(&pending);
    sigandset(&pending, &pending, &c->held);
    return sigisemptyset(&pending) ? KL_OK : kl_fail(err, KL_EFAILED, 0, "the conversion was interrupted");
}

static kl_code add_record(converter *c, kl_error *err) {
    bool got;
    if (kl_row_reader_next(&c->reader, &got, err)) return kl_error_code(err);
    if (!got) return kl_fail(err, KL_EDATA, 0, "the data changed while it was converted");
    const kl_source *source = c->reader.rows.block.source;
    size_t start = c->payload.size;
    kl_write_u32(&c->payload, 0);
    if (c->copy && source->format == &kl_format_recordio)
        kl_write_bytes(&c->payload, c->reader.rows.row.bytes.at, c->reader.rows.row.bytes.size);
    else
        kl_row_reader_pickle(&c->reader, &c->payload);
    if (c->payload.failed) return kl_fail_memory(err);
    size_t size = c->payload.size - start - 4;
    memcpy(c->payload.data + start, &(uint32_t){(uint32_t)size}, 4);
    if (size <= KL_MAX_RECORD_BYTES) return KL_OK;
    return kl_fail(err, KL_EDATA, 0, "a record of %s would be over the limit of %d MiB", source->path,
                   KL_MAX_RECORD_BYTES >> 20);
}

static kl_code write_chunks(converter *c, kl_atomic_file *output, uint64_t records, kl_error *err) {
    for (uint32_t count; records; records -= count) {
        if (check_signals(c, err)) return err->code;
        c->payload.size = c->chunk.size = 0;
        for (count = 0; count < KL_MIN(records, c->to->chunk_records) && c->payload.size < CHUNK_BYTES;
             count++)
            if (add_record(c, err)) return err->code;
        kl_recordio_write_chunk(&c->chunk, (kl_text){(const char *)c->payload.data, c->payload.size}, count,
                                c->to->compressor);
        if (c->chunk.failed) return kl_fail_memory(err);
        if (kl_file_append(output->file, c->chunk.data, c->chunk.size, err)) return err->code;
    }
    return KL_OK;
}

static kl_code write_shards(converter *c, const kl_shard_set *set, const kl_converted *out, kl_error *err) {
    uint64_t records = out->index_build.columns.records;
    kl_code rc = KL_OK;
    for (uint32_t shard = 0; !rc && shard < out->shards; shard++) {
        kl_atomic_file output = {0};
        rc = kl_atomic_file_open(&output, kl_shard_set_staged_path(set, shard).text, err);
        if (!rc) rc = write_chunks(c, &output, records / out->shards + (shard < records % out->shards), err);
        if (!rc) rc = kl_atomic_file_publish(&output, true, err);
        kl_atomic_file_close(&output);
    }
    return rc;
}

static kl_code write_set(converter *c, const kl_input *input, uint64_t stamp, const kl_converted *out,
                         kl_error *err) {
    kl_shard_set set;
    kl_permissions permissions = KL_UNRESTRICTED;
    sigset_t before;
    hold_signals(c, &before);
    kl_code rc = kl_shard_set_open(out->prefix.text, &set, err);
    kl_input_narrow(input, set.folder.text, &permissions);
    if (!rc) rc = write_shards(c, &set, out, err);
    if (!rc) rc = kl_input_check_unchanged(input, 0, stamp, err);
    if (!rc) rc = check_signals(c, err);
    if (!rc) rc = kl_shard_set_publish(&set, out->shards, permissions, err);
    kl_shard_set_close(&set);
    pthread_sigmask(SIG_SETMASK, &before, NULL);
    return rc;
}

kl_code kl_convert(const kl_input *input, const kl_data_options *options, const kl_convert_options *to,
                   kl_converted *out, kl_error *err) {
    *out = (kl_converted){.prefix = prefix_of(to->out)};
    if (kl_is_bucket_url(to->out))
        return kl_fail(err, KL_EINVAL, 0,
                       "--out: shards are written to a folder, not to a bucket; copy them there afterwards");
    uint64_t stamp = 0;
    if (kl_shard_set_check(out->prefix.text, err) || kl_input_stamp(input, &stamp, &(uint64_t){0}, err) ||
        kl_index_build_run(input, options, KL_PURPOSE_INSPECT, NULL, &out->index_build, err))
        return kl_error_code(err);
    uint64_t records = out->index_build.columns.records;
    out->shards = to->shards
                      ? to->shards
                      : (uint32_t)KL_MIN((records + SHARD_RECORDS - 1) / SHARD_RECORDS, KL_MOST_SHARDS);
    if (out->shards > records)
        return kl_fail(err, KL_EINVAL, 0, "--shards %u is more than the %llu records", out->shards,
                       (unsigned long long)records);
    converter c = {.to = to, .copy = !options->label && !options->ignore && !options->categorical};
    kl_code rc = kl_row_reader_open(input, &out->index_build.columns, options->skip_bad, &c.reader, err);
    if (!rc) rc = write_set(&c, input, stamp, out, err);
    kl_row_reader_close(&c.reader);
    kl_buf_free(&c.payload);
    kl_buf_free(&c.chunk);
    return rc;
}
