#include "compat/pserver/checkpoint_file.h"

#include <string.h>
#include <zlib.h>

enum { FORMAT = 1, HEAD_BYTES = 20, CHECKED_BYTES = 1 << 20 };

/* The format's number and the directory's size follow this. */
static const char magic[8] = {'K', 'L', 'P', 'S', 'H', 'A', 'R', 'D'};

static uint32_t add_to_checksum(uint32_t checksum, kl_span bytes) {
    return bytes.size ? (uint32_t)crc32_z(checksum, bytes.data, bytes.size) : checksum;
}

static void write_directory(kl_buf *out, const kl_parameter_set *set) {
    kl_codec_span(&(kl_codec){.out = out}, &(kl_span){set->entries->data, set->entries->size});
    kl_write_u64(out, set->lineage);
    kl_write_u64(out, set->version);
    for (size_t i = 0; i < set->parameters.count; i++) kl_write_u64(out, set->parameters.at[i].updates);
    for (size_t i = 0; i < set->senders.count; i++) {
        kl_write_u64(out, set->senders.at[i].id);
        kl_write_u64(out, set->senders.at[i].sequence);
        kl_write_u64(out, set->senders.at[i].version);
    }
}

static kl_code read_directory(kl_reader in, uint64_t left_bytes, kl_parameter_set *set, kl_error *err) {
    kl_span entries;
    kl_codec_span(&(kl_codec){.in = &in}, &entries);
    kl_reader list = kl_reader_of(entries);
    for (kl_array_header entry; kl_array_header_read(&list, &entry); left_bytes -= entry.size_bytes)
        if (entry.size_bytes > left_bytes) return kl_fail(err, KL_ECORRUPT, 0, "it lists more than it holds");
    if (kl_parameters_define(set, entries, err)) return err->code;
    set->lineage = kl_read_u64(&in);
    set->version = kl_read_u64(&in);
    for (size_t i = 0; i < set->parameters.count; i++) set->parameters.at[i].updates = kl_read_u64(&in);
    while (in.left && !in.failed) {
        kl_sender sender;
        sender.id = kl_read_u64(&in);
        sender.sequence = kl_read_u64(&in);
        sender.version = kl_read_u64(&in);
        if (!kl_list_push(&set->senders, sender)) return kl_fail_memory(err);
    }
    return in.failed ? kl_fail(err, KL_ECORRUPT, 0, "its directory is cut short") : KL_OK;
}

static kl_code append(kl_atomic_file *temporary, kl_span bytes, uint32_t *checksum, kl_error *err) {
    *checksum = add_to_checksum(*checksum, bytes);
    return kl_file_append(temporary->file, bytes.data, bytes.size, err);
}

kl_code kl_parameters_write(const char *path, const kl_parameter_set *set, uint32_t *checksum,
                            kl_error *err) {
    kl_buf head = {0}, directory = {0};
    write_directory(&directory, set);
    kl_write_bytes(&head, magic, sizeof magic);
    kl_write_u32(&head, FORMAT);
    kl_write_u64(&head, directory.size);
    kl_atomic_file temporary = {0};
    *checksum = 0;
    kl_code rc =
        head.failed || directory.failed ? kl_fail_memory(err) : kl_atomic_file_open(&temporary, path, err);
    if (!rc) rc = append(&temporary, kl_span_of(&head), checksum, err);
    if (!rc) rc = append(&temporary, kl_span_of(&directory), checksum, err);
    for (size_t i = 0; !rc && i < set->parameters.count; i++) {
        const kl_blob *values = set->parameters.at[i].values;
        rc = append(&temporary, (kl_span){values->data, values->size}, checksum, err);
    }
    if (!rc) rc = kl_atomic_file_publish(&temporary, true, err);
    kl_atomic_file_close(&temporary);
    kl_buf_free(&head);
    kl_buf_free(&directory);
    return rc;
}

typedef struct {
    kl_file *file;
    uint64_t at, size_bytes;
    kl_buf bytes;
} file_reader;

/* Replaces from->bytes with the next n of the file. */
static kl_code take(file_reader *from, uint64_t n, kl_error *err) {
    if (n > from->size_bytes - from->at) return kl_fail(err, KL_ECORRUPT, 0, "it is cut short");
    from->bytes.size = 0;
    kl_buf_extend(&from->bytes, n);
    if (from->bytes.failed) return kl_fail_memory(err);
    from->at += n;
    return kl_file_read(from->file, from->at - n, from->bytes.data, n, err);
}

/* The checksum is verified in a pass of its own, so that a damaged size is never used to allocate memory. */
static kl_code verify(file_reader *from, uint32_t wanted, kl_error *err) {
    uint32_t checksum = 0;
    while (from->at < from->size_bytes) {
        if (take(from, KL_MIN(from->size_bytes - from->at, CHECKED_BYTES), err)) return err->code;
        checksum = add_to_checksum(checksum, kl_span_of(&from->bytes));
    }
    from->at = 0;
    return checksum == wanted ? KL_OK
                              : kl_fail(err, KL_ECORRUPT, 0, "checkpoint file checksum validation failed");
}

static kl_code load(file_reader *from, kl_parameter_set *set, kl_error *err) {
    if (take(from, HEAD_BYTES, err)) return err->code;
    kl_reader head = kl_reader_of(kl_span_of(&from->bytes));
    if (memcmp(kl_read_bytes(&head, sizeof magic), magic, sizeof magic) != 0)
        return kl_fail(err, KL_ECORRUPT, 0, "Kilter did not write it, and cannot read Paddle's checkpoints");
    if (kl_read_u32(&head) != FORMAT) return kl_fail(err, KL_ECORRUPT, 0, "a later Kilter wrote it");
    if (take(from, kl_read_u64(&head), err) ||
        read_directory(kl_reader_of(kl_span_of(&from->bytes)), from->size_bytes - from->at, set, err))
        return err->code;
    for (size_t i = 0; i < set->parameters.count; i++) {
        kl_blob *values = set->parameters.at[i].values;
        if (kl_file_read(from->file, from->at, values->data, values->size, err)) return err->code;
        from->at += values->size;
    }
    return KL_OK;
}

kl_code kl_parameters_read(const char *path, uint32_t checksum, kl_parameter_set *out, kl_error *err) {
    file_reader from = {};
    kl_code rc = kl_file_open(path, KL_FILE_READ, &from.file, &from.size_bytes, err);
    if (!rc && (verify(&from, checksum, err) || load(&from, out, err))) rc = kl_wrap(err, "%s", path);
    if (rc) kl_parameters_free(out);
    kl_file_close(from.file);
    kl_buf_free(&from.bytes);
    return rc;
}
