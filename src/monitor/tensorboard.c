/* tensorboard.c: TFRecord frames, each with one Event of TensorFlow's event.proto. */
#include "monitor/tensorboard.h"

#include <math.h>
#include <stdlib.h>
#include <string.h>

#include "base/json.h"
#include "base/protobuf.h"
#include "data/formats/binary_records.h"
#include "job/job_dir.h"

#define FILE_PREFIX "events.out.tfevents."
#define FILE_SUFFIX ".kilter"
#define LOSS_TAG "loss"

enum { MOST_LOSSES = 1000000, MOST_FILE_BYTES = 1 << 30, FULL_OBJECT_BYTES = 1 << 20, RECALLED_OBJECTS = 2 };
enum { EVENT_TIME = 1, EVENT_STEP = 2, EVENT_FILE_VERSION = 3, EVENT_SUMMARY = 5 };
enum { SUMMARY_VALUE = 1, VALUE_TAG = 1, VALUE_NUMBER = 2 };

static kl_span find_field(kl_span message, uint64_t number) {
    kl_reader in = kl_reader_of(message);
    for (kl_pb_field field; kl_pb_next_field(&in, &field);)
        if (field.number == number) return field.bytes;
    return (kl_span){0};
}

static void recall_event(kl_tensorboard *board, kl_span event) {
    kl_reader number = kl_reader_of(find_field(event, EVENT_STEP));
    int64_t step = (int64_t)kl_pb_read_varint(&number);
    kl_span tag = find_field(find_field(find_field(event, EVENT_SUMMARY), SUMMARY_VALUE), VALUE_TAG);
    bool is_loss = tag.size == strlen(LOSS_TAG) && !memcmp(tag.data, LOSS_TAG, tag.size);
    int64_t *last = is_loss ? &board->loss_step : &board->epoch_step;
    if (step > *last && step <= UINT32_MAX) *last = step;
}

/* Reads an earlier file, as far as TensorBoard would read it. */
static kl_code recall_file(kl_tensorboard *board, const char *name, kl_error *err) {
    kl_buf bytes = {0};
    kl_code rc = kl_storage_get(&board->storage, kl_path_of(KL_TENSORBOARD_FOLDER "/%s", name).text,
                                MOST_FILE_BYTES, &bytes, err);
    for (kl_reader in = kl_reader_of(kl_span_of(&bytes)); !rc && in.left;) {
        uint64_t size = kl_read_u64(&in);
        kl_read_u32(&in);
        const uint8_t *event = kl_read_bytes(&in, size);
        uint32_t crc = kl_read_u32(&in);
        if (in.failed || crc != kl_masked_crc32c(event, size)) break;
        recall_event(board, (kl_span){event, size});
    }
    kl_buf_free(&bytes);
    return rc;
}

kl_code kl_tensorboard_open(kl_tensorboard *board, const char *job_folder, kl_error *err) {
    *board = (kl_tensorboard){0};
    kl_strings names = {0};
    kl_code rc = kl_storage_open(&board->storage, job_folder, err);
    if (!rc) rc = kl_storage_list(&board->storage, KL_TENSORBOARD_FOLDER, &names, err);
    /* A bucket has many files, and only the last ones can be ahead of the history. */
    size_t unread = kl_storage_is_remote(&board->storage) ? RECALLED_OBJECTS : SIZE_MAX;
    for (size_t i = names.count; unread && i--;) {
        if (strncmp(names.at[i], FILE_PREFIX, strlen(FILE_PREFIX)) != 0) continue;
        char *end;
        uint32_t number = (uint32_t)strtoul(names.at[i] + strlen(FILE_PREFIX), &end, 10);
        if (strcmp(end, FILE_SUFFIX) != 0) continue;
        board->files = KL_MAX(board->files, number);
        unread--;
        if (recall_file(board, names.at[i], err)) rc = err->code;
    }
    kl_strings_free(&names);
    return rc;
}

void kl_tensorboard_close(kl_tensorboard *board) {
    kl_file_close(board->file);
    kl_buf_free(&board->pending);
    kl_buf_free(&board->object);
    *board = (kl_tensorboard){0};
}

static void write_varint(kl_buf *out, uint64_t value) {
    for (; value >= 0x80; value >>= 7) kl_write_u8(out, (uint8_t)(value | 0x80));
    kl_write_u8(out, (uint8_t)value);
}

static void write_key(kl_buf *out, uint64_t number, uint64_t type) { write_varint(out, number << 3 | type); }

static void write_delimited(kl_buf *out, uint64_t number, const void *bytes, size_t size) {
    write_key(out, number, KL_PB_DELIMITED);
    write_varint(out, size);
    kl_write_bytes(out, bytes, size);
}

static void write_scalar(kl_buf *summary, const char *tag, float number) {
    kl_buf value = {0};
    write_delimited(&value, VALUE_TAG, tag, strlen(tag));
    write_key(&value, VALUE_NUMBER, KL_PB_FIXED_32);
    kl_write_bytes(&value, &number, sizeof number);
    write_delimited(summary, SUMMARY_VALUE, value.data, value.size);
    summary->failed |= value.failed;
    kl_buf_free(&value);
}

static void write_event(kl_buf *out, double time_s, int64_t step, uint64_t what, const kl_buf *content) {
    kl_buf event = {0};
    write_key(&event, EVENT_TIME, KL_PB_FIXED_64);
    kl_write_f64(&event, time_s);
    write_key(&event, EVENT_STEP, KL_PB_VARINT);
    write_varint(&event, (uint64_t)step);
    write_delimited(&event, what, content->data, content->size);
    uint64_t size = event.size;
    kl_write_u64(out, size);
    kl_write_u32(out, kl_masked_crc32c(&size, sizeof size));
    kl_write_bytes(out, event.data, event.size);
    kl_write_u32(out, kl_masked_crc32c(event.data, event.size));
    out->failed |= content->failed || event.failed;
    kl_buf_free(&event);
}

void kl_tensorboard_add_losses(kl_tensorboard *board, double time_s, int64_t step, kl_span losses,
                               int64_t total_steps) {
    int64_t first = step - (int64_t)(losses.size / sizeof(float)) + 1;
    int64_t stride = KL_MAX((total_steps + MOST_LOSSES - 1) / MOST_LOSSES, 1);
    kl_buf summary = {0};
    for (int64_t at = KL_MAX(first, board->loss_step + 1); at <= step; at++) {
        float loss;
        memcpy(&loss, losses.data + (size_t)(at - first) * sizeof loss, sizeof loss);
        if (at % stride || isnan(loss)) continue;
        summary.size = 0;
        write_scalar(&summary, LOSS_TAG, loss);
        write_event(&board->pending, time_s, at, EVENT_SUMMARY, &summary);
    }
    board->loss_step = KL_MAX(board->loss_step, step);
    kl_buf_free(&summary);
}

void kl_tensorboard_add_epoch(kl_tensorboard *board, double time_s, json_t *record) {
    static const char *const sets[] = {"train", "valid", "test"};
    int64_t step = kl_json_get_integer(record, "step");
    if (step <= board->epoch_step) return;
    board->epoch_step = step;
    kl_buf summary = {0};
    if (json_is_number(json_object_get(record, "loss")))
        write_scalar(&summary, "epoch/loss", (float)kl_json_get_real(record, "loss"));
    for (size_t i = 0; i < KL_COUNT(sets); i++) {
        const char *name;
        json_t *value;
        json_object_foreach(json_object_get(record, sets[i]), name, value) {
            if (json_is_number(value))
                write_scalar(&summary, kl_path_of("%s/%s", sets[i], name).text,
                             (float)json_number_value(value));
        }
    }
    write_event(&board->pending, time_s, step, EVENT_SUMMARY, &summary);
    kl_buf_free(&summary);
}

/* Files are numbered and not dated, since TensorBoard reads them in the order of their names, and clocks
 * differ. */
static kl_path key_of(uint32_t number) {
    return kl_path_of(KL_TENSORBOARD_FOLDER "/" FILE_PREFIX "%010u" FILE_SUFFIX, number);
}

static void write_first_event(kl_buf *out, double time_s) {
    kl_buf version = {0};
    kl_buf_printf(&version, "brain.Event:2");
    write_event(out, time_s, 0, EVENT_FILE_VERSION, &version);
    kl_buf_free(&version);
}

static kl_code save_to_bucket(kl_tensorboard *board, double time_s, kl_error *err) {
    kl_buf *object = &board->object;
    if (!object->size) {
        board->files++;
        write_first_event(object, time_s);
    }
    kl_write_bytes(object, board->pending.data, board->pending.size);
    kl_buf_free(&board->pending);
    kl_code rc = object->failed ? kl_fail_memory(err)
                                : kl_storage_put(&board->storage, key_of(board->files).text, object->data,
                                                 object->size, KL_PUT_REPORT, err);
    if (object->failed || object->size >= FULL_OBJECT_BYTES) kl_buf_free(object);
    return rc;
}

static kl_code begin_file(kl_tensorboard *board, double time_s, kl_error *err) {
    kl_path path = kl_storage_name(&board->storage, key_of(++board->files).text);
    if (kl_fs_make_folder(kl_storage_name(&board->storage, KL_TENSORBOARD_FOLDER).text, err) ||
        kl_file_open(path.text, KL_FILE_CREATE, &board->file, NULL, err))
        return err->code;
    kl_buf event = {0};
    write_first_event(&event, time_s);
    kl_code rc =
        event.failed ? kl_fail_memory(err) : kl_file_append(board->file, event.data, event.size, err);
    kl_error ignored;
    if (rc) kl_fs_remove(path.text, &ignored);
    kl_buf_free(&event);
    return rc;
}

kl_code kl_tensorboard_save(kl_tensorboard *board, double time_s, kl_error *err) {
    kl_code rc = board->pending.failed ? kl_fail_memory(err) : KL_OK;
    if (!rc && !board->pending.size) return KL_OK;
    if (!rc && kl_storage_is_remote(&board->storage)) return save_to_bucket(board, time_s, err);
    if (!rc && !board->file) rc = begin_file(board, time_s, err);
    if (!rc) rc = kl_file_append(board->file, board->pending.data, board->pending.size, err);
    if (rc) { /* The file may now end in half a record, past which nothing is read, so it is given up. */
        kl_file_close(board->file);
        board->file = NULL;
    }
    kl_buf_free(&board->pending);
    return rc;
}
