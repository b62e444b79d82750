/* data.c: kilter data: shows how files are read, or rewrites them. */
#include <stdio.h>

#include "cli/common.h"
#include "cli/data_flags.h"
#include "cli/data_print.h"
#include "data/dataset/convert.h"
#include "data/formats/file_list.h"

typedef struct {
    kl_data_options data;
    bool json;
    uint32_t rows;
    kl_convert_options to;
    int compressor;
} data_request;

#define AT(field) offsetof(data_request, field)

static const kl_flag stats_flags[] = {
    {"json", KL_FLAG_SWITCH, AT(json), NULL, "print it as one line of JSON", 0, 0},
    {0},
};

static const kl_flag head_flags[] = {
    {"rows", KL_FLAG_U32, AT(rows), "N", "how many records (default 10)", 1, 0},
    {"json", KL_FLAG_SWITCH, AT(json), NULL, "print a line of JSON for each, with nothing shortened", 0, 0},
    {0},
};

static const kl_flag convert_flags[] = {
    {"out", KL_FLAG_TEXT, AT(to.out), "PREFIX", "writes PREFIX-00000 and on; in a folder, part-00000 and on",
     0, 0},
    {"shards", KL_FLAG_U32, AT(to.shards), "N", "how many files (default: one for each million records)", 1,
     KL_MOST_SHARDS},
    {"chunk-records", KL_FLAG_U32, AT(to.chunk_records), "N", "the most records in a chunk (default 1000)", 1,
     0},
    {"compressor", KL_FLAG_CHOICE, AT(compressor), "none|snappy|gzip", "of the chunks (default snappy)", 0,
     0},
    {"json", KL_FLAG_SWITCH, AT(json), NULL, "print the numbers of records and shards as JSON", 0, 0},
    {0},
};

static kl_code run_stats(data_request *r, const kl_input *input, kl_error *err) {
    return kl_show_stats(input, &r->data, r->json, err);
}
static kl_code run_head(data_request *r, const kl_input *input, kl_error *err) {
    return kl_show_head(input, &r->data, r->rows, r->json, err);
}

static kl_code run_convert(data_request *r, const kl_input *input, kl_error *err) {
    if (!r->to.out) return kl_fail(err, KL_EINVAL, 0, "say where the shards go, with --out PREFIX");
    r->to.compressor = (kl_recordio_compressor)r->compressor;
    kl_converted done;
    kl_code rc = kl_convert(input, &r->data, &r->to, &done, err);
    unsigned long long records = done.index_build.columns.records, skipped = done.index_build.skipped;
    if (!rc) kl_log_lines(&kl_cli_log, &done.index_build.remarks);
    if (!rc && r->json)
        printf("{\"records\": %llu, \"skipped\": %llu, \"shards\": %u}\n", records, skipped, done.shards);
    else if (!rc)
        kl_cli_print("wrote %llu records to %s-%s (%u shard%s)", records, done.prefix.text,
                     done.shards == 1 ? "00000" : "*", done.shards, done.shards == 1 ? "" : "s");
    kl_index_build_free(&done.index_build);
    return rc;
}

typedef struct {
    const char *name;
    const kl_flag *flags;
    kl_code (*run)(data_request *, const kl_input *, kl_error *);
    kl_help help;
} data_action;

static const data_action actions[] = {
    {"stats",
     stats_flags,
     run_stats,
     {"kilter data stats FILE... [flags]",
      "Checks every record, and shows the kind and the figures of each column.\n",
      "  kilter data stats clicks.csv.gz --label clicked --categorical user_id\n  kilter data stats "
      "'shards/train-*' --json\n"}},
    {"head",
     head_flags,
     run_head,
     {"kilter data head FILE... [flags]", "Shows the first records as they are understood.\n",
      "  kilter data head export.csv\n  kilter data head train.tfrecord --rows 3 --json\n"}},
    {"convert",
     convert_flags,
     run_convert,
     {"kilter data convert FILE... --out PREFIX [flags]",
      "Rewrites data as shards of Paddle's RecordIO, which train to the same model.\n",
      "  kilter data convert houses.csv --out shards/houses --shards 12\n"}},
};

static kl_code perform(const data_action *a, data_request *r, const kl_strings *paths, kl_error *err) {
    if (!paths->count) return kl_fail(err, KL_EINVAL, 0, "no files were given; usage: %s", a->help.usage);
    r->data.paths = (const char *const *)paths->at;
    r->data.path_count = paths->count;
    kl_input input;
    kl_code rc = kl_input_resolve(&r->data, NULL, &input, err);
    if (!rc) rc = kl_files_check_regular(&input.files, err);
    if (!rc) rc = a->run(r, &input, err);
    kl_input_free(&input);
    return rc;
}

static int run_action(const data_action *a, int argc, char **argv) {
    data_request r = {.data = {.log = kl_cli_log, .find_kinds = true},
                      .rows = 10,
                      .to.chunk_records = 1000,
                      .compressor = KL_RECORDIO_SNAPPY};
    const kl_flag_group groups[] = {{"Flags", a->flags, &r, NULL},
                                    {"Columns", kl_column_flags, &r.data, NULL},
                                    {"Files", kl_file_flags, &r.data, NULL}};
    kl_arguments arguments;
    kl_error err;
    int status;
    if (kl_cli_parse(&a->help, groups, KL_COUNT(groups), argc, argv, &arguments, &status) &&
        perform(a, &r, &arguments.operands, &err))
        status = kl_cli_fail(&err);
    kl_strings_free(&arguments.operands);
    return status;
}

int kl_command_data(int argc, char **argv) {
    for (size_t i = 0; argc && i < KL_COUNT(actions); i++)
        if (!strcmp(argv[0], actions[i].name)) return run_action(&actions[i], argc - 1, argv + 1);
    if (!argc || (strcmp(argv[0], "--help") != 0 && strcmp(argv[0], "-h") != 0)) {
        kl_logf(&kl_cli_log, "kilter data needs stats, head or convert first, as in: kilter data stats FILE");
        return KL_EXIT_USAGE;
    }
    printf("Usage: kilter data stats|head|convert FILE... [flags]\n\n");
    for (size_t i = 0; i < KL_COUNT(actions); i++)
        printf("  %-9s %s", actions[i].name, actions[i].help.about);
    printf(
        "\nFiles are CSV, TSV or whitespace tables, libsvm, IDX, TFRecord or RecordIO; plain, gzip or zstd.\n"
        "Each command's --help lists its flags.\n\nExamples:\n");
    for (size_t i = 0; i < KL_COUNT(actions); i++) fputs(actions[i].help.examples, stdout);
    return KL_EXIT_DONE;
}
