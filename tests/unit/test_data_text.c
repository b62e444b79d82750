/* Numbers, cells and blocks of text. */
#include <locale.h>
#include <math.h>
#include <stdio.h>
#include <stdlib.h>

#include "data/formats/csv_tokenizer.h"
#include "data/schema/cell_value.h"
#include "data/schema/record_encoding.h"
#include "support/check.h"

static void test_numbers(void **state) {
    (void)state;
    static const struct {
        const char *text;
        kl_mark mark;
        kl_reading want;
        double value;
    } cases[] = {
        {"007", KL_MARK_POINT, KL_NUMBER, 7},
        {"-.5e1", KL_MARK_POINT, KL_NUMBER, -5},
        {"+5.", KL_MARK_POINT, KL_NUMBER, 5},
        {"\xe2\x88\x92"
         "2",
         KL_MARK_POINT, KL_NUMBER, -2},
        {"1,234,567.5", KL_MARK_POINT, KL_NUMBER, 1234567.5},
        {"1.234,5", KL_MARK_COMMA, KL_NUMBER, 1234.5},
        {"1\xc2\xa0"
         "234,5",
         KL_MARK_EITHER, KL_NUMBER, 1234.5},
        {"0,125", KL_MARK_EITHER, KL_NUMBER, 0.125},
        {"1.234", KL_MARK_LIKELY, KL_NUMBER, 1.234},
        {"1,234", KL_MARK_LIKELY, KL_NUMBER_AMBIGUOUS, 0},
        {"1.234", KL_MARK_EITHER, KL_NUMBER_AMBIGUOUS, 0},
        {"1,5", KL_MARK_POINT, KL_NUMBER_TEXT, 0},
        {"1.5", KL_MARK_COMMA, KL_NUMBER_TEXT, 0},
        {"12e45678", KL_MARK_POINT, KL_NUMBER_TEXT, 0},
        {"0x10", KL_MARK_POINT, KL_NUMBER_TEXT, 0},
        {"1e", KL_MARK_POINT, KL_NUMBER_TEXT, 0},
        {"inf", KL_MARK_POINT, KL_NUMBER_TEXT, 0},
        {"", KL_MARK_POINT, KL_NUMBER_MISSING, 0},
        {"N/A", KL_MARK_POINT, KL_NUMBER_MISSING, 0},
        {"?", KL_MARK_COMMA, KL_NUMBER_MISSING, 0},
    };
    for (size_t i = 0; i < KL_COUNT(cases); i++) {
        double value = 0;
        kl_reading got = kl_number_read(kl_text_of(cases[i].text), cases[i].mark, &value);
        if (got != cases[i].want || (got == KL_NUMBER && value != cases[i].value))
            fail_msg("'%s': got %d, %g", cases[i].text, got, value);
    }
}

static void test_numbers_round_as_strtod_does(void **state) {
    (void)state;
    kl_rng rng = {1};
    for (int i = 0; i < 100000; i++) {
        char text[128];
        double drawn = (kl_rng_unit(&rng) - 0.5) * pow(10, (double)kl_rng_below(&rng, 60) - 30), got = 0;
        snprintf(text, sizeof text, i % 2 ? "%.*e" : "%.*f", (int)kl_rng_below(&rng, 24), drawn);
        if (kl_number_read(kl_text_of(text), KL_MARK_POINT, &got) != KL_NUMBER || got != strtod(text, NULL))
            fail_msg("'%s' gave %.17g", text, got);
        assert_true(strtod(kl_number_spell(drawn).text, NULL) == drawn);
    }
}

static void test_numbers_ignore_the_locale(void **state) {
    (void)state;
    if (!setlocale(LC_ALL, "de_DE.UTF-8")) skip();
    double value = 0;
    kl_number_read(kl_text_of("0.12345678901234567890123"), KL_MARK_POINT, &value);
    kl_digits spelt = kl_number_spell(2.5);
    setlocale(LC_ALL, "C");
    assert_true(value == 0.12345678901234567890123);
    assert_string_equal(spelt.text, "2.5");
}

static void test_one_spelling_for_a_category(void **state) {
    (void)state;
    static const struct {
        const char *text;
        kl_mark mark;
        const char *want;
    } cases[] = {
        {"12.0", KL_MARK_POINT, "12"},
        {"1.2e+01", KL_MARK_POINT, "12"},
        {"1234567890123456789.00", KL_MARK_POINT, "1234567890123456789"},
        {"9007199254740993.0", KL_MARK_POINT, "9007199254740993"},
        {"1234567890123456789,0", KL_MARK_COMMA, "1234567890123456789"},
        {"1.2345678901234568e+20", KL_MARK_POINT, "1.2345678901234568e+20"},
        {"007", KL_MARK_POINT, "007"},
        {"1.10", KL_MARK_POINT, "1.10"},
        {"+49", KL_MARK_POINT, "+49"},
        {"250,83", KL_MARK_COMMA, "250.83"},
        {"a,b", KL_MARK_COMMA, "a,b"},
        {"cafe\xcc\x81", KL_MARK_POINT, "caf\xc3\xa9"},
        {"caf\xe9", KL_MARK_POINT, "caf\xc3\xa9"},
        {"\x80", KL_MARK_POINT, "\xe2\x82\xac"},
    };
    kl_buf scratch = {0};
    for (size_t i = 0; i < KL_COUNT(cases); i++) {
        kl_text got = kl_category_of(&(kl_column){0}, &(kl_cell){.text = kl_text_of(cases[i].text)},
                                     cases[i].mark, &scratch);
        if (!kl_text_is(got, cases[i].want))
            fail_msg("'%s' gave '%.*s'", cases[i].text, (int)got.size, got.at);
    }
    kl_cell id = {.text = kl_text_of("1234567890123456789.0")};
    assert_true(
        kl_text_is(kl_category_of(&(kl_column){.plain = true}, &id, KL_MARK_POINT, &scratch), id.text.at));
    kl_buf_free(&scratch);
}

static void test_similar_ids_in_other_columns_have_other_keys(void **state) {
    (void)state;
    kl_id_map keys = {0};
    for (uint32_t field = 0; field < 8; field++) {
        for (int digits = 3; digits < 23; digits++) {
            for (int id = 0; id < 1000; id++) {
                char text[32];
                snprintf(text, sizeof text, "%0*d", digits, id);
                assert_true(kl_id_map_add(&keys, kl_key_of(kl_text_of(text), field), 0));
            }
        }
    }
    assert_int_equal(keys.count, 8 * 20 * 1000);
    free(keys.slots);
}

/* Appends the rows of a block as text: line, state, and cells. */
static uint64_t spell_rows(kl_text text, kl_dialect dialect, uint64_t first_line, kl_buf *out) {
    kl_input_block block = {0};
    kl_row row = {0};
    kl_write_bytes(&block.bytes, text.at, text.size);
    for (int i = 0; i < KL_BLOCK_PADDING; i++) kl_write_u8(&block.bytes, '\n');
    block.bytes.size = text.size;
    while (block.at < text.size) {
        kl_lines_split(&block, dialect, &row);
        kl_buf_printf(out, "%d%s", (int)(first_line + row.line), row.lost ? "!" : "");
        for (size_t i = 0; !row.lost && i < row.cells.count; i++)
            kl_buf_printf(out, "[%.*s]", (int)row.cells.at[i].text.size, row.cells.at[i].text.at);
    }
    kl_buf_free(&block.bytes);
    kl_row_free(&row);
    return first_line + block.lines;
}

static void test_cells(void **state) {
    (void)state;
    static const struct {
        const char *name, *text;
        char separator;
        const char *want;
    } cases[] = {
        {"every line end", "a\r\nb\rc\nd", ',', "0[a]1[b]2[c]3[d]"},
        {"empty cells", ",a,,\n", ',', "0[][a][][]"},
        {"a line of over 16 bytes", "1234567,9abcdef,h!,,k\n", ',', "0[1234567][9abcdef][h!][][k]"},
        {"blanks are trimmed", " a , \"b\" ,\tc\n", ',', "0[a][b][c]"},
        {"quotes hold anything", "\"a,\"\"b\"\"\r\nc\",d\ne\n", ',', "0[a,\"b\"\nc][d]2[e]"},
        {"a quote inside a cell is text", "5\" nail,b\nc\n", ',', "0[5\" nail][b]1[c]"},
        {"so is one that ends early", "\"Heroes\" live\tb\n", '\t', "0[\"Heroes\" live][b]"},
        {"a stray quote is bad", "\"a,b\nc,\"d\"\ne\n", ',', "0!2[e]"},
        {"stray quotes in a TSV file are text", "\"a\t1\nb\t2\nc\"\t3\n", '\t', "0[\"a][1]1[b][2]2[c\"][3]"},
        {"so is one on its last line", "\"a\"\t\"b\n", '\t', "0[a][\"b]"},
        {"but it may quote line ends and tabs", "1\t\"a\nb\"\n\"c\td\"\t2\n", '\t', "0[1][a\nb]2[c\td][2]"},
        {"between commas they merge no rows", "\"a,1\nb,2\nc\",3\nd,4\n", ',', "0!3[d][4]"},
        {"Spark's escapes", "\"5\\\", b\\\\\",1\n\"\\\"a\\\"\",2\n", ',', "0[5\", b\\][1]1[\"a\"][2]"},
        {"a backslash may end a cell", "\"c:\\\",\"d:\\\"\n", ',', "0[c:\\][d:\\]"},
        {"runs of blanks", "  a \t b  \"c d\" \n", ' ', "0[a][b][c d]"},
    };
    for (size_t i = 0; i < KL_COUNT(cases); i++) {
        kl_buf got = {0};
        spell_rows(kl_text_of(cases[i].text), (kl_dialect){.separator = cases[i].separator, .width = 2}, 0,
                   &got);
        if (strcmp((char *)got.data, cases[i].want) != 0) fail_msg("%s: got %s", cases[i].name, got.data);
        kl_buf_free(&got);
    }
}

static void test_a_job_of_format_1_keeps_its_merged_rows(void **state) {
    (void)state;
    kl_buf got = {0};
    spell_rows(kl_text_of("\"a\t1\nb\t2\nc\"\t3\n"),
               (kl_dialect){.separator = '\t', .width = 2, .format_1 = true}, 0, &got);
    assert_string_equal(got.data, "0[a\t1\nb\t2\nc][3]");
    kl_buf_free(&got);
}

static void test_any_cut_of_any_text_gives_the_same_rows(void **state) {
    (void)state;
    static const char letters[] = "\"\"\",,\t \t\n\n\r\\b1";
    size_t cuts = 0;
    for (uint64_t seed = 0; seed < 20000; seed++) {
        kl_rng rng = {seed};
        char text[80];
        kl_dialect dialect = {.separator = ",\t "[seed % 3], .width = seed % 4};
        size_t size = 1 + kl_rng_below(&rng, sizeof text);
        for (size_t i = 0; i < size; i++) text[i] = letters[kl_rng_below(&rng, sizeof letters - 1)];
        kl_buf whole = {0}, pieces = {0};
        spell_rows((kl_text){text, size}, dialect, 0, &whole);
        for (size_t at = 0, line = 0; at < size;) {
            size_t seen = 1 + kl_rng_below(&rng, size - at);
            size_t taken = at + seen == size ? seen : kl_lines_whole((kl_text){text + at, seen}, dialect);
            line = spell_rows((kl_text){text + at, taken}, dialect, line, &pieces);
            at += taken;
            cuts += taken && at < size;
        }
        if (strcmp((char *)whole.data, (char *)pieces.data) != 0) fail_msg("seed %d", (int)seed);
        kl_buf_free(&whole);
        kl_buf_free(&pieces);
    }
    assert_true(cuts > 20000);
}

int main(void) {
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(test_numbers),
        cmocka_unit_test(test_numbers_round_as_strtod_does),
        cmocka_unit_test(test_numbers_ignore_the_locale),
        cmocka_unit_test(test_one_spelling_for_a_category),
        cmocka_unit_test(test_similar_ids_in_other_columns_have_other_keys),
        cmocka_unit_test(test_cells),
        cmocka_unit_test(test_a_job_of_format_1_keeps_its_merged_rows),
        cmocka_unit_test(test_any_cut_of_any_text_gives_the_same_rows),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
