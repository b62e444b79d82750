/* data.c: the targets for users' files. Each reads its input the whole way: kinds, every record, the metrics,
 * a batch, and the rewrite as RecordIO. */
#include <assert.h>
#include <stdlib.h>
#include <zlib.h>

#include "data/dataset/index_build.h"
#include "data/dataset/row_reader.h"
#include "data/formats/binary_records.h"
#include "data/formats/pickle.h"
#include "data/formats/recordio.h"
#include "data/formats/tf_example.h"
#include "data/schema/features.h"
#include "data/schema/parse_value.h"
#include "data/schema/split_cell.h"
#include "fuzz.h"

static kl_code restart(void *hash, kl_error *err) {
    (void)err;
    *(uint64_t *)hash = 0;
    return KL_OK;
}

static kl_code hash_record(void *hash, kl_text record, kl_error *err) {
    (void)err;
    *(uint64_t *)hash = kl_hash(record.at, record.size, *(uint64_t *)hash);
    return KL_OK;
}

static void check_inputs(kl_features *features, kl_batch batch) {
    float *numbers = calloc(batch.count * features->numbers.count + 1, sizeof *numbers);
    for (uint32_t i = 0; i < batch.starts[batch.count]; i++)
        assert(batch.fields[i] < features->columns->fields);
    kl_code rc = kl_features_entries(features, &batch, &(kl_error){0});
    assert(numbers && !rc);
    kl_features_numbers(features, &batch, numbers);
    for (uint32_t i = 0; i < batch.starts[batch.count]; i++) assert(batch.fields[i] < features->fields.count);
    free(numbers);
}

static void scan(const kl_data_options *options, kl_features *features) {
    const kl_columns *columns = features->columns;
    json_t *json = kl_columns_to_json(columns, true);
    char *text = json_dumps(json, 0);
    assert(text);
    kl_scan *scan;
    kl_batch batch;
    kl_error err;
    kl_code rc = kl_scan_open(options, text, &scan, &err);
    assert(!rc);
    while (!kl_scan_next(scan, 7, &batch, &err) && batch.count) check_inputs(features, batch);
    kl_scan_close(scan);
    free(text);
    json_decref(json);
}

/* The features that are planned must also read back. */
static void plan_and_scan(const kl_data_options *options, const kl_columns *columns) {
    kl_features planned = {0}, stored;
    kl_error err;
    kl_code rc = kl_features_extend(&planned, columns, &(kl_feature_options){.classify = true}, &err);
    json_t *json = kl_features_to_json(&planned);
    assert(!rc && json);
    rc = kl_features_from_json(json, columns, &stored, &err);
    assert(!rc);
    scan(options, &stored);
    json_decref(json);
    kl_features_free(&planned);
    kl_features_free(&stored);
}

static void rewrite(const kl_input *input, const kl_columns *columns) {
    kl_row_reader row_reader;
    kl_error err;
    kl_buf pickle = {0};
    kl_row row = {0};
    bool got;
    kl_code rc = kl_row_reader_open(input, columns, UINT64_MAX, &row_reader, &err);
    for (int i = 0; !rc && i < 8 && !(rc = kl_row_reader_next(&row_reader, &got, &err)) && got; i++) {
        json_t *json = kl_row_reader_json(&row_reader);
        assert(json);
        json_decref(json);
        pickle.size = row.cells.count = row.names.count = 0;
        kl_row_reader_pickle(&row_reader, &pickle);
        bool readable = kl_pickle_parse(fuzz_text_of(&pickle), &row);
        assert(readable || strstr(row.problem, "limit"));
    }
    kl_row_reader_close(&row_reader);
    kl_buf_free(&pickle);
    kl_row_free(&row);
}

/* With `block_bytes`, the file is also cut into blocks that small, and must give the same records. */
static void read_file(kl_text bytes, kl_data_options options, size_t block_bytes) {
    kl_path path = fuzz_write_file(0, bytes);
    options.paths = (const char *[]){path.text};
    options.path_count = options.threads = 1;
    options.skip_bad = UINT64_MAX;
    options.find_kinds = bytes.size % 4; /* The rest are read as kl_data_open reads them by default. */
    kl_input input;
    kl_index_build index_build = {0}, again = {0};
    kl_error err;
    kl_buf text = {0};
    uint64_t hash = 0, hash_again = 0;
    if (!kl_input_resolve(&options, NULL, &input, &err) &&
        !kl_index_build_run(&input, &options, KL_PURPOSE_INSPECT,
                            &(kl_record_sink){restart, hash_record, &hash, NULL}, &index_build, &err)) {
        kl_columns_describe(&index_build.columns, &text);
        plan_and_scan(&options, &index_build.columns);
        rewrite(&input, &index_build.columns);
        input.settings.block_bytes = block_bytes;
        if (block_bytes) {
            kl_code rc =
                kl_index_build_run(&input, &options, KL_PURPOSE_INSPECT,
                                   &(kl_record_sink){restart, hash_record, &hash_again, NULL}, &again, &err);
            assert(!rc && hash == hash_again && index_build.skipped == again.skipped);
        }
    }
    kl_buf_free(&text);
    kl_index_build_free(&index_build);
    kl_index_build_free(&again);
    kl_input_free(&input);
}

static void fuzz_table(kl_text bytes, uint8_t choice) {
    static const char *const formats[] = {NULL, "csv", "tsv", "whitespace"}, *const answers[] = {NULL, NULL,
                                                                                                 "yes", "no"};
    kl_data_options options = {
        .format = formats[choice % 4], .header = answers[choice / 4 % 4], .label = choice & 16 ? "b" : NULL};
    read_file(bytes, options, options.format ? 1 + choice / 32 * 5 : 0);
}

static void fuzz_libsvm(kl_text bytes, uint8_t choice) {
    read_file(bytes, (kl_data_options){.format = "libsvm"}, 1 + choice);
}

static void fuzz_libffm(kl_text bytes, uint8_t choice) {
    read_file(bytes, (kl_data_options){.format = choice & 1 ? "libffm" : NULL}, 1 + choice);
}

static void fuzz_vw(kl_text bytes, uint8_t choice) {
    read_file(bytes, (kl_data_options){.format = choice & 1 ? "vw" : NULL}, 1 + choice);
}

static void fuzz_jsonl(kl_text bytes, uint8_t choice) {
    read_file(bytes, (kl_data_options){.format = choice & 1 ? "jsonl" : NULL}, 1 + choice);
}

/* A small file may hold millions of equal values, which would only slow a fuzzer down. So its first blocks
 * are read alone, and the rest of the way is taken only if they were all. */
static void fuzz_parquet(kl_text bytes, uint8_t choice) {
    kl_path path = fuzz_write_file(0, bytes);
    kl_read_settings settings = {.block_bytes = 4096, .block_records = 1 + choice};
    kl_source *source = NULL;
    kl_input_block block = {0};
    kl_row row = {0};
    kl_error err;
    if (kl_source_open(path.text, NULL, &settings, &source, &err)) return;
    for (int i = 0; i < 64 && !block.last && !kl_source_cut(source, &block, &err); i++)
        while (kl_block_parse(&block, &row)) continue;
    if (block.last) read_file(bytes, (kl_data_options){.format = "parquet"}, 1 + choice);
    kl_row_free(&row);
    kl_buf_free(&block.bytes);
    kl_source_close(source);
}

/* The last `choice` bytes are the label file. */
static void fuzz_idx(kl_text bytes, uint8_t choice) {
    size_t split = bytes.size - KL_MIN(choice, bytes.size);
    kl_path labels = fuzz_write_file(1, (kl_text){bytes.at + split, bytes.size - split});
    read_file((kl_text){bytes.at, split},
              (kl_data_options){.format = "idx", .label = choice ? labels.text : NULL}, 30);
}

/* A fuzzer cannot guess checksums, so most inputs get theirs put right. */
static void fuzz_tfrecord(kl_text bytes, uint8_t choice) {
    kl_buf file = {0};
    kl_write_bytes(&file, bytes.at, bytes.size);
    for (uint64_t at = 0, length; choice % 4 && file.size - at >= 12; at += 16 + length) {
        memcpy(&length, file.data + at, 8);
        memcpy(file.data + at + 8, &(uint32_t){kl_masked_crc32c(&length, 8)}, 4);
        if (length > file.size || file.size - at < 16 + length) break;
        memcpy(file.data + at + 12 + length, &(uint32_t){kl_masked_crc32c(file.data + at + 12, length)}, 4);
    }
    read_file(fuzz_text_of(&file), (kl_data_options){.format = "tfrecord"}, 0);
    kl_buf_free(&file);
}

static void fuzz_recordio(kl_text bytes, uint8_t choice) {
    kl_buf file = {0};
    kl_write_bytes(&file, bytes.at, bytes.size);
    size_t crc_at = choice & 1 ? 8 : 4, size_at = crc_at + 8; /* Fluid's dialect, or Go's */
    uint32_t size;
    for (size_t at = 0; choice & 6 && file.size - at >= 20; at += 20 + size) {
        memcpy(&size, file.data + at + size_at, 4);
        if (choice & 8) size = (uint32_t)KL_MIN(size, file.size - at - 20);
        if (size > file.size - at - 20) break;
        memcpy(file.data + at + size_at, &size, 4);
        memcpy(file.data + at + crc_at, &(uint32_t){(uint32_t)crc32(0, file.data + at + 20, size)}, 4);
    }
    read_file(fuzz_text_of(&file), (kl_data_options){.format = "recordio"}, 0);
    kl_buf_free(&file);
}

/* The input is one record, or two if `choice` splits it. */
static void fuzz_payload(kl_text bytes, uint8_t choice, bool (*parse)(kl_text, kl_row *)) {
    size_t split = choice ? KL_MIN(choice, bytes.size) : bytes.size;
    kl_text records[] = {{bytes.at, split}, {bytes.at + split, bytes.size - split}};
    kl_row row = {0};
    kl_buf payload = {0}, file = {0};
    if (parse(records[0], &row)) {
        for (size_t i = 0; i < KL_COUNT(records); i++) {
            kl_write_u32(&payload, (uint32_t)records[i].size);
            kl_write_bytes(&payload, records[i].at, records[i].size);
        }
        kl_recordio_write_chunk(&file, fuzz_text_of(&payload), KL_COUNT(records), KL_RECORDIO_NONE);
        read_file(fuzz_text_of(&file), (kl_data_options){0}, 0);
    }
    kl_row_free(&row);
    kl_buf_free(&payload);
    kl_buf_free(&file);
}

static void fuzz_example(kl_text bytes, uint8_t choice) { fuzz_payload(bytes, choice, kl_example_parse); }
static void fuzz_pickle(kl_text bytes, uint8_t choice) { fuzz_payload(bytes, choice, kl_pickle_parse); }

/* gzip, zlib, zstd, encodings, and finding the format by content. */
static void fuzz_stream(kl_text bytes, uint8_t choice) {
    static const char *const encodings[] = {NULL, "UTF-16", "CP1251", "SHIFT_JIS"};
    kl_path path = fuzz_write_file(0, bytes);
    kl_read_settings settings = {.encoding = encodings[choice % 4], .block_bytes = 4096, .block_records = 64};
    kl_source *source;
    kl_input_block block = {0};
    kl_error err;
    if (kl_source_open(path.text, NULL, &settings, &source, &err)) return;
    for (int i = 0; i < 64 && !block.last && !kl_source_cut(source, &block, &err);) i++;
    kl_buf_free(&block.bytes);
    kl_source_close(source);
}

static void fuzz_cell(kl_text bytes, uint8_t choice) {
    kl_time time;
    if (kl_time_read(bytes, choice % 3, &time) == KL_NUMBER) assert(*kl_time_spell(time.seconds).text);
    kl_amount_read(bytes, choice % 4, &(double){0}, &(const char *){NULL});
    kl_measure_read(bytes, choice % 4, &(double){0}, &(kl_unit){0});
    kl_item_reader items = kl_items_of(bytes, "|;, "[choice % 4]);
    for (kl_text item; kl_next_item(&items, &item);) assert(item.at + item.size <= bytes.at + bytes.size);
    for (kl_text rest = bytes; kl_next_word(&rest, &(uint64_t){0});) assert(rest.size < bytes.size);
}

/* The columns and features that a model file remembers. */
static void fuzz_columns(kl_text bytes, uint8_t choice) {
    (void)choice;
    json_t *json = json_loadb(bytes.at, bytes.size, 0, NULL);
    kl_columns columns;
    kl_error err;
    kl_features features = {0};
    if (!kl_columns_from_json(json, &columns, &err) &&
        !kl_features_from_json(json_object_get(json, "features"), &columns, &features, &err)) {
        kl_path path = fuzz_write_file(0, kl_text_of("a,b,c\n1,x,2\n"));
        scan(&(kl_data_options){.paths = (const char *[]){path.text}, .path_count = 1, .threads = 1},
             &features);
    }
    kl_features_free(&features);
    kl_columns_free(&columns);
    json_decref(json);
}

const fuzz_target fuzz_data_targets[] = {
    {"table", fuzz_table},
    {"libsvm", fuzz_libsvm},
    {"idx", fuzz_idx},
    {"tfrecord", fuzz_tfrecord},
    {"recordio", fuzz_recordio},
    {"example", fuzz_example},
    {"pickle", fuzz_pickle},
    {"stream", fuzz_stream},
    {"libffm", fuzz_libffm},
    {"vw", fuzz_vw},
    {"jsonl", fuzz_jsonl},
    {"parquet", fuzz_parquet},
    {"cell", fuzz_cell},
    {"columns", fuzz_columns},
    {0},
};
