/* Kinds of column: how cells are read, which kind a column gets, and the features that follow. */
#include <math.h>
#include <stdlib.h>
#include <time.h>

#include "data/dataset/dataset.h"
#include "data/dataset/sequential_scan.h"
#include "data/schema/features.h"
#include "data/schema/parse_value.h"
#include "data/schema/quantiles.h"
#include "kilter/path.h"
#include "support/check.h"

static kl_error err;

/* ---- Cells ---- */

static void test_spellings_of_a_time(void **state) {
    (void)state;
    static const struct {
        const char *text;
        kl_date_order order;
        const char *want; /* It is "" for a text that is no time, and "?" for an ambiguous one. */
    } cases[] = {
        {"2026-01-31", 0, "2026-01-31"},
        {"2026/1/5 7:05", 0, "2026-01-05 07:05:00"},
        {"2026-01-31T23:30:15.250Z", 0, "2026-01-31 23:30:15"},
        {"2026-01-31 23:30:15-05:00", 0, "2026-02-01 04:30:15"},
        {"2026-01-31 23:30:15+0530", 0, "2026-01-31 18:00:15"},
        {"2026-01-31 00:00:14 UTC", 0, "2026-01-31 00:00:14"},
        {"20260131T120000Z", 0, "2026-01-31 12:00:00"},
        {"Sat, 31 Jan 2026 12:00:00 GMT", 0, "2026-01-31 12:00:00"},
        {"Sat Jan 31 12:00:00 PST 2026", 0, "2026-01-31 20:00:00"},
        {"31/Jan/2026:13:55:36 -0700", 0, "2026-01-31 20:55:36"},
        {"January 3rd, 2026 at 12:05 AM", 0, "2026-01-03 00:05:00"},
        {"05-Sept-69", 0, "1969-09-05"},
        {"1/31/26 1:05 PM", 0, "2026-01-31 13:05:00"},
        {"31/01/2026", 0, "2026-01-31"},
        {"01.02.2026", 0, "2026-02-01"},
        {"01/02/2026", KL_DAY_FIRST, "2026-02-01"},
        {"01/02/2026", KL_MONTH_FIRST, "2026-01-02"},
        {"01/02/2026", 0, "?"},
        {"13:45", 0, "1970-01-01 13:45:00"},
        {"2024-02-29", 0, "2024-02-29"},
        {"2100-02-29", 0, ""},
        {"31/01/2026", KL_MONTH_FIRST, ""},
        {"2026-01-31 24:10", 0, ""},
        {"1.2.10", 0, ""},
        {"10.0.0.1", 0, ""},
        {"555-12-3456", 0, ""},
        {"1 2 2026", 0, ""},
        {"May 5", 0, ""},
        {"Monday", 0, ""},
        {"16:9", 0, ""},
    };
    for (size_t i = 0; i < KL_COUNT(cases); i++) {
        kl_time time;
        kl_reading reading = kl_time_read(kl_text_of(cases[i].text), cases[i].order, &time);
        kl_digits spelt = kl_time_spell(time.seconds);
        const char *got = reading == KL_NUMBER ? spelt.text : reading == KL_NUMBER_AMBIGUOUS ? "?" : "";
        if (strcmp(got, cases[i].want) != 0) fail_msg("%s: got '%s'", cases[i].text, got);
    }
}

static void test_times_agree_with_the_c_library(void **state) {
    (void)state;
    static const char *const formats[] = {"%FT%TZ", "%d/%m/%Y %T", "%a %b %e %T %Y", "%B %d, %Y %I:%M:%S %p"};
    kl_rng rng = {1};
    for (int i = 0; i < 4000; i++) {
        time_t want = (time_t)kl_rng_below(&rng, 6000000000) - 2000000000;
        struct tm parts;
        char text[64];
        kl_time got;
        strftime(text, sizeof text, formats[i % KL_COUNT(formats)], gmtime_r(&want, &parts));
        if (kl_time_read(kl_text_of(text), KL_DAY_FIRST, &got) != KL_NUMBER || got.seconds != (double)want)
            fail_msg("%s", text);
        strftime(text, sizeof text, "%Y%m%d%H%M%S", &parts);
        if (want < 4000000000 &&
            !(kl_time_from_digits(strtod(text, NULL), &got.seconds) && got.seconds == (double)want))
            fail_msg("%s", text);
    }
}

static void test_spellings_of_an_amount(void **state) {
    (void)state;
    static const struct {
        const char *text;
        kl_mark mark;
        double want; /* It is NaN for a missing number, and infinite for text. */
    } cases[] = {
        {"$1,200.50", 0, 1200.5}, {"$1,200", 0, 1200},     {"$3.459", 0, 3.459},
        {"-$5", 0, -5},           {"$-5", 0, -5},          {"($5.25)", 0, -5.25},
        {"$ (5.25)", 0, -5.25},   {"$ -", 0, 0},           {"1.200,50 €", 0, 1200.5},
        {"1.200 €", 0, 1200},     {"€1,200", 0, 1200},     {"1,459 €", KL_MARK_COMMA, 1.459},
        {"R$ 1.200", 0, 1200},    {"1,200 USD", 0, 1200},  {"12.5%", 0, 0.125},
        {"-Infinity", 0, NAN},    {"#DIV/0!", 0, NAN},     {"$", 0, INFINITY},
        {"$5k", 0, INFINITY},     {"$5-$10", 0, INFINITY}, {"12kg", 0, INFINITY},
    };
    for (size_t i = 0; i < KL_COUNT(cases); i++) {
        double got;
        kl_reading reading =
            kl_amount_read(kl_text_of(cases[i].text), cases[i].mark, &got, &(const char *){0});
        if (reading != KL_NUMBER) got = reading == KL_NUMBER_MISSING ? NAN : INFINITY;
        if (got != cases[i].want && !(isnan(got) && isnan(cases[i].want)))
            fail_msg("%s: got %g", cases[i].text, got);
    }
}

/* ---- Tables ---- */

static kl_path save(void **state, kl_buf *text) {
    static int files;
    kl_path path = kl_path_of("%s/%04d.csv", (char *)*state, files++);
    assert_ok(kl_fs_write(path.text, text->data, text->size, false, &err));
    kl_buf_free(text);
    return path;
}

static kl_path save_text(void **state, const char *text) {
    kl_buf buffer = {0};
    kl_buf_printf(&buffer, "%s", text);
    return save(state, &buffer);
}

/* Each cell is `format` in quotes, where # is a number that counts through `period` values. */
static kl_path save_column(void **state, const char *name, const char *format, int start, int period) {
    kl_buf text = {0};
    kl_buf_printf(&text, "%s,y\n", name);
    for (int i = 0; i < 300; i++) {
        kl_buf_printf(&text, "\"");
        for (const char *at = format; *at; at++) {
            if (*at == '@' && i % 3 == 0) break; /* A third of the cells end here. */
            if (*at == '#') kl_buf_printf(&text, "%d", start + i % period);
            if (*at != '#' && *at != '@') kl_buf_printf(&text, "%c", *at);
        }
        kl_buf_printf(&text, "\",%d\n", i % 2);
    }
    return save(state, &text);
}

static kl_code try_open(kl_path path, kl_data_options options, kl_data **out) {
    options.paths = (const char *[]){path.text};
    options.path_count = 1;
    options.find_kinds = true;
    return kl_data_open(&options, NULL, out, &err);
}

static kl_data *open_data(kl_path path, kl_data_options options) {
    kl_data *data;
    assert_ok(try_open(path, options, &data));
    return data;
}

static kl_batch read_all(kl_data *data) {
    kl_batch batch;
    assert_ok(kl_data_read(data, 0, 100000, &batch, &err));
    return batch;
}

static void test_kinds_are_found(void **state) {
    static const struct {
        const char *name, *format;
        int start, period;
        const char *want;
    } cases[] = {
        {"age", "#", 20, 50, "numeric"},
        {"paid", "#", 20, 50, "numeric"},
        {"user_id", "#", 20, 50, "categorical"},
        {"storeID", "#", 20, 50, "categorical"},
        {"id", "#", 0, 300, "id"},
        {"email", "u#.example", 0, 300, "id"},
        {"user", "84095502686634595#", 10, 50, "categorical"},
        {"area", "057#", 10, 50, "categorical"},
        {"day", "202601#", 10, 20, "time"},
        {"code", "202601#", 10, 20, "categorical"},
        {"serial", "202601#", 10, 50, "numeric"},
        {"created_at", "17672256#", 10, 50, "time"},
        {"bytes", "17672256#", 10, 50, "numeric"},
        {"order_date", "460#.5", 10, 50, "time"},
        {"time_ms", "460#.5", 10, 50, "numeric"},
        {"when", "#/01/2026", 1, 28, "time"},
        {"version", "1.#.10", 1, 9, "categorical"},
        {"price", "$#.50", 0, 50, "numeric"},
        {"new", "True", 0, 1, "boolean"},
        {"status", "F", 0, 1, "categorical"},
        {"tags", "a#@|b#", 0, 50, "list"},
        {"tags", "a#@, b#", 0, 50, "list"},
        {"tags", "['a#', 'b']", 0, 50, "list"},
        {"city", "Town#, OR", 0, 20, "categorical"},
        {"title", "Head of Unit #", 0, 40, "categorical"},
        {"review", "good, but # days late and not as it was shown", 0, 40, "text"},
        {"review", "很好但是晚了#天", 0, 40, "text"},
    };
    for (size_t i = 0; i < KL_COUNT(cases); i++) {
        kl_path path = save_column(state, cases[i].name, cases[i].format, cases[i].start, cases[i].period);
        kl_data *data = open_data(path, (kl_data_options){0});
        const char *got = kl_column_kind_shown(kl_data_understood(data)->list.at);
        if (strcmp(got, cases[i].want) != 0)
            fail_msg("%s as %s: got %s", cases[i].name, cases[i].format, got);
        kl_data_close(data);
    }
}

static void test_a_flag_overrules_the_kind(void **state) {
    kl_path path = save_column(state, "user_id", "#", 20, 50);
    const kl_data_options flags[] = {{.numeric = "user_id"},
                                     {.categorical = "user_id"},
                                     {.time = "user_id"},
                                     {.list = "0"},
                                     {.text = "User ID"}};
    const char *const kinds[] = {"numeric", "categorical", "time", "list", "text"};
    for (size_t i = 0; i < KL_COUNT(flags); i++) {
        kl_data *data = open_data(path, flags[i]);
        assert_string_equal(kl_column_kind_shown(kl_data_understood(data)->list.at), kinds[i]);
        kl_data_close(data);
    }
    kl_data *data;
    assert_int_equal(try_open(path, (kl_data_options){.numeric = "user_id", .text = "0"}, &data), KL_EINVAL);
    assert_contains(err.text, "--numeric and --text both name");
}

static uint64_t fingerprint_of(void **state, const char *text) {
    kl_data *data = open_data(save_text(state, text), (kl_data_options){.text = "note"});
    uint64_t fingerprint = kl_data_fingerprint(data);
    kl_data_close(data);
    return fingerprint;
}

static void test_spellings_give_the_same_records(void **state) {
    const char *clean = "day,price,new,tags,city,note,y\n"
                        "2026-01-31,1200.5,true,a|b,Oslo,good café,1\n"
                        "2026-02-01,,false,c,,,0\n"
                        "2026-02-02,-3,,b,,Bad,1\n";
    const char *others[] = {
        "Day,Price,New,Tags,City,Note,Y\n"
        "31/01/2026,\"$1,200.50\",YES,\"['b', 'a', 'a']\",Oslo,\"CAFE\xcc\x81: good!\",True\n"
        "01/02/2026,#DIV/0!,no,['c'],NULL,\\N,false\n"
        "02/02/2026,($3),NA,\"{b}\",\\N,bad bad,TRUE\n",
        "day,price,new,tags,city,note,y\n"
        "46053,1200.50,t,b | a,Oslo,good café,t\n"
        "46054,inf,f,c|,NaN,null,f\n"
        "46055,-3.0,?,b,None,bad.,t\n",
    };
    for (size_t i = 0; i < KL_COUNT(others); i++)
        if (fingerprint_of(state, others[i]) != fingerprint_of(state, clean)) fail_msg("spelling %zu", i);
}

static void test_the_order_of_dates_changes_no_record(void **state) {
    uint64_t iso = fingerprint_of(state, "day,note,y\n2026-01-06,a,1\n2026-01-24,b,0\n");
    assert_int_equal(fingerprint_of(state, "day,note,y\n1/6/2026,a,1\n1/24/2026,b,0\n"), iso);
    assert_int_equal(fingerprint_of(state, "day,note,y\n6/1/2026,a,1\n24/1/2026,b,0\n"), iso);
}

static void test_the_order_of_a_date_may_show_late(void **state) {
    kl_buf text = {0};
    kl_buf_printf(&text, "day,y\n");
    for (int i = 0; i < 12000; i++) kl_buf_printf(&text, "%s/02/2026,%d\n", i < 11999 ? "01" : "13", i % 2);
    kl_data *data = open_data(save(state, &text), (kl_data_options){0});
    assert_string_equal(kl_time_spell(kl_data_understood(data)->dense->min).text, "2026-02-01");
    kl_data_close(data);
}

static void test_large_numbers_keep_their_differences(void **state) {
    kl_path path =
        save_text(state, "n,x,y\n2147483647,1.000000001,0\n1767225600,1.000000002,1\n"
                         "1767225601,1.000000003,0\n1767225602,1.000000004,1\n1767225603,1.000000005,1\n");
    kl_data *data = open_data(path, (kl_data_options){0});
    kl_batch batch = read_all(data);
    assert_true(batch.dense[6] - batch.dense[4] == 1 && fabs(batch.dense[7] - batch.dense[5] - 1e-9) < 1e-14);
    assert_true(kl_data_understood(data)->dense->min == 1767225600);
    kl_data_close(data);
}

static void test_a_cell_of_a_million_items_is_refused(void **state) {
    const char *const units[] = {"words", "items"};
    for (int list = 0; list < 2; list++) {
        kl_buf text = {0};
        kl_buf_printf(&text, "cell,y\nshort,0\n");
        for (int i = 0; i < 1000000; i++) kl_write_bytes(&text, list ? "w|" : "w ", 2);
        kl_write_bytes(&text, "w,1\n", 4);
        kl_data *data;
        assert_int_equal(try_open(save(state, &text), (kl_data_options){0}, &data), KL_EDATA);
        assert_contains(
            err.text,
            kl_path_of("line 3: the cell of column 'cell' has more than the limit of 100000 %s", units[list])
                .text);
    }
}

static void test_weights_and_the_positive_class(void **state) {
    kl_path path = save_text(state, "x,y,w\n1,cat,2\n2,dog,0.5\n3,eel,1\n4,cat,4\n");
    kl_data *data = open_data(path, (kl_data_options){.weight = "w", .positive = "DOG"});
    const kl_columns *columns = kl_data_understood(data);
    const kl_class *classes = columns->label.classes.at;
    kl_batch batch = read_all(data);
    assert_true(batch.dense_width == 1 && columns->weight == 7.5 && columns->label.classes.count == 2);
    assert_true(!strcmp(classes[0].text, "not dog") && classes[0].weight == 7 && classes[1].weight == 0.5);
    assert_memory_equal(batch.weights, ((float[]){2, 0.5F, 1, 4}), 4 * sizeof(float));
    assert_memory_equal(batch.classes, ((int32_t[]){0, 1, 0, 0}), 4 * sizeof(int32_t));
    kl_data_close(data);
    assert_int_equal(try_open(path, (kl_data_options){.label = "y", .positive = "cow"}, &data), KL_EINVAL);
    assert_contains(err.text, "no class 'cow'; it has 'cat', 'dog', 'eel'");
    assert_int_equal(try_open(save_text(state, "x,w,y\n1,-1,0\n"), (kl_data_options){.weight = "w"}, &data),
                     KL_EDATA);
    assert_contains(err.text, "line 2: the weight '-1'");
}

/* ---- Features ---- */

static void write_mixed_row(kl_buf *text, int i) {
    kl_rng rng = {(uint64_t)i};
    kl_buf_printf(text, "%.3f,%d,c%d,2026-01-%02d %02d:00,t%d|t%d,%d\n", exp(8 * kl_rng_unit(&rng)), i % 40,
                  i % 7, 1 + i % 28, i % 24, i % 5, i % 11, i % 2);
}

#define MIXED_HEADER "amount,app,city,seen,tags,y\n"

static kl_path save_mixed(void **state, int first, int end) {
    kl_buf text = {0};
    kl_buf_printf(&text, MIXED_HEADER);
    for (int i = first; i < end; i++) write_mixed_row(&text, i);
    return save(state, &text);
}

static kl_features features_of(kl_data *data, kl_feature_options options) {
    kl_features features = {0};
    assert_ok(kl_features_extend(&features, kl_data_understood(data), &options, &err));
    return features;
}

/* Hashes the inputs that the first record gives to the network's first numbers and fields. */
static uint64_t hash_inputs(kl_features *features, kl_batch batch, size_t numbers, size_t fields) {
    float values[16];
    batch.count = 1;
    assert_ok(kl_features_entries(features, &batch, &err));
    kl_features_numbers(features, &batch, values);
    uint64_t hash = kl_hash(values, numbers * sizeof *values, 0);
    for (size_t e = 0; e < batch.starts[1]; e++)
        if (batch.fields[e] < fields) hash += kl_hash(&batch.values[e], 4, batch.keys[e] + batch.fields[e]);
    return hash;
}

static void test_threads_and_files_change_no_statistic(void **state) {
    enum { ROWS = 20000 }; /* It is more than the sample for the quantiles holds. */
    for (int first = 0; first < ROWS; first += 7001) save_mixed(state, first, KL_MIN(first + 7001, ROWS));
    kl_data *parts = open_data(kl_path_of("%s", (char *)*state), (kl_data_options){.threads = 3});
    kl_data *whole = open_data(save_mixed(state, 0, ROWS), (kl_data_options){.threads = 1});
    assert_int_equal(kl_data_fingerprint(parts), kl_data_fingerprint(whole));
    assert_string_equal(kl_data_columns(parts), kl_data_columns(whole));
    const float *quantiles = kl_data_understood(whole)->list.at->quantiles.at;
    for (size_t q = 0; q < KL_QUANTILES; q++)
        assert_true(fabs(log((double)quantiles[q]) / 8 - kl_quantile_share(q)) < 0.015);
    kl_data_close(parts);
    kl_data_close(whole);
}

static void test_keys_do_not_depend_on_positions(void **state) {
    kl_data *a = open_data(save_text(state, "user,item,y\nx,x,1\n"), (kl_data_options){0});
    kl_data *b = open_data(save_text(state, "Item,shop,User,y\nx,x,x,1\n"), (kl_data_options){0});
    const uint64_t *first = read_all(a).keys, *second = read_all(b).keys;
    assert_true(first[0] == second[2] && first[1] == second[0] && first[0] != first[1]);
    kl_data_close(a);
    kl_data_close(b);
}

static void test_no_value_makes_a_large_input(void **state) {
    kl_data *data = open_data(save_mixed(state, 0, 500), (kl_data_options){0});
    kl_path wild = save_text(state, MIXED_HEADER "3e38,-3e38,x,9999-12-31,,1\n-1e9,1e30,,0001-01-01,t1,0\n");
    kl_features features = features_of(data, (kl_feature_options){.classify = true});
    kl_scan *scan;
    kl_batch batch;
    float numbers[2 * 3];
    assert_ok(kl_scan_start(&(kl_data_options){.paths = (const char *[]){wild.text}, .path_count = 1},
                            features.columns, (kl_scan_options){.labels = KL_LABELS_UNUSED}, &scan, &err));
    assert_ok(kl_scan_next(scan, 2, &batch, &err));
    assert_ok(kl_features_entries(&features, &batch, &err));
    assert_true(batch.count == 2 && features.numbers.count == 3);
    kl_features_numbers(&features, &batch, numbers);
    for (size_t i = 0; i < KL_COUNT(numbers); i++)
        assert_true(fabsf(numbers[i]) > 1 && fabsf(numbers[i]) < 4);
    for (size_t e = 0; e < batch.starts[2]; e++) assert_true(batch.values[e] > 0 && batch.values[e] <= 1);
    kl_scan_close(scan);
    kl_features_free(&features);
    kl_data_close(data);
}

/* The child has the parent's first record, but in other columns, beside a new one and among other records. */
static void check_child(void **state, kl_data *parent) {
    kl_features before = features_of(parent, (kl_feature_options){.classify = true}), after;
    kl_data_options options = {.parent_columns = kl_data_columns(parent)};
    kl_data *child = open_data(save_text(state, "y,shop,size,Tags,seen,city,app,amount\n"
                                                "1,s1,,t0|t0,2026-01-01 00:00,c0,0,2.5\n"
                                                "1,s2,2,t9,2026-03-01 00:00,c9,77,900000\n"),
                               options);
    json_t *json = kl_features_to_json(&before);
    assert_ok(kl_features_from_json(json, before.columns, &after, &err));
    assert_ok(
        kl_features_extend(&after, kl_data_understood(child), &(kl_feature_options){.classify = true}, &err));
    size_t numbers = before.numbers.count, fields = before.fields.count;
    assert_true(after.numbers.count == numbers + 2 && after.fields.count == fields + 1);
    assert_int_equal(hash_inputs(&after, read_all(child), numbers, fields),
                     hash_inputs(&before, read_all(parent), numbers, fields));
    assert_true(read_all(child).classes[0] == 1 && after.columns->label.classes.count == 2);
    kl_data_close(child);

    child = open_data(save_text(state, "city,y\nc0,1\nc1,0\n"), options);
    assert_true(isnan(read_all(child).dense[0]) && kl_data_understood(child)->list.at[0].absent);
    kl_data_close(child);
    assert_int_equal(try_open(save_text(state, "city,y\nc0,1\nc1,2\n"), options, &child), KL_EDATA);
    assert_contains(err.text, "line 3: '2' in column 'y' is none of the classes of the parent");
    options.categorical = "app";
    assert_int_equal(try_open(save_text(state, "app,y\n1,1\n"), options, &child), KL_EINVAL);
    assert_contains(err.text, "column 'app' is numeric in the parent");
    json_decref(json);
    kl_features_free(&before);
    kl_features_free(&after);
}

static void test_a_child_continues_its_parents_columns(void **state) {
    kl_buf text = {0};
    kl_buf_printf(&text, MIXED_HEADER "2.5,0,c0,2026-01-01 00:00,t0|t0,0\n");
    for (int i = 1; i < 500; i++) write_mixed_row(&text, i);
    kl_path path = save(state, &text);
    for (int find_kinds = 0; find_kinds < 2; find_kinds++) {
        kl_data_options options = {
            .paths = (const char *[]){path.text}, .path_count = 1, .find_kinds = find_kinds};
        kl_data *parent;
        assert_ok(kl_data_open(&options, NULL, &parent, &err));
        check_child(state, parent);
        kl_data_close(parent);
    }
}

int main(void) {
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(test_spellings_of_a_time),
        cmocka_unit_test(test_times_agree_with_the_c_library),
        cmocka_unit_test(test_spellings_of_an_amount),
        scratch_test(test_kinds_are_found),
        scratch_test(test_a_flag_overrules_the_kind),
        scratch_test(test_spellings_give_the_same_records),
        scratch_test(test_the_order_of_dates_changes_no_record),
        scratch_test(test_the_order_of_a_date_may_show_late),
        scratch_test(test_large_numbers_keep_their_differences),
        scratch_test(test_a_cell_of_a_million_items_is_refused),
        scratch_test(test_weights_and_the_positive_class),
        scratch_test(test_threads_and_files_change_no_statistic),
        scratch_test(test_keys_do_not_depend_on_positions),
        scratch_test(test_no_value_makes_a_large_input),
        scratch_test(test_a_child_continues_its_parents_columns),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
