#include "data/formats/input.h"

#include <stdio.h>
#include <strings.h>

#include "base/clock.h"
#include "base/system_info.h"
#include "data/formats/file_list.h"

enum { BLOCK_BYTES = 256 << 10, BLOCK_RECORDS = 4096, USUAL_THREADS = 8 };
enum { SKIPS_LISTED = 5, PROGRESS_MS = 5000 };

static kl_code read_settings(const kl_data_options *o, kl_read_settings *out, kl_error *err) {
    if (o->format && kl_format_by_name(o->format, out, err)) return kl_error_code(err);
    if (o->separator) {
        bool tab = !strcmp(o->separator, "tab") || !strcmp(o->separator, "\\t");
        bool hive = !strcmp(o->separator, "\\001") || !strcmp(o->separator, "\\x01");
        if (!tab && !hive &&
            (strlen(o->separator) != 1 || strchr("\"\r\n\x1a", o->separator[0]) || o->separator[0] & 0x80))
            return kl_fail(err, KL_EINVAL, 0, "--separator: '%s' is not one character such as ';', or tab",
                           o->separator);
        out->separator = (char)(tab ? '\t' : hive ? '\1' : o->separator[0]);
    }
    if (o->decimal && strcmp(o->decimal, ".") != 0 && strcmp(o->decimal, ",") != 0)
        return kl_fail(err, KL_EINVAL, 0, "--decimal: '%s' is neither '.' nor ','", o->decimal);
    if (o->header && strcasecmp(o->header, "yes") != 0 && strcasecmp(o->header, "no") != 0)
        return kl_fail(err, KL_EINVAL, 0, "--header: '%s' is neither yes nor no", o->header);
    if (o->decimal) out->decimal = o->decimal[0];
    if (o->header) out->header = strcasecmp(o->header, "yes") ? KL_HEADER_NO : KL_HEADER_YES;
    if (o->encoding && kl_check_text_encoding(o->encoding, err)) return kl_error_code(err);
    out->encoding = o->encoding;
    out->format_1 = o->first_file_columns;
    out->ignore = o->ignore;
    out->label = o->label;
    out->block_bytes = BLOCK_BYTES;
    out->block_records = BLOCK_RECORDS;
    return KL_OK;
}

static kl_code has_separate_labels(const kl_input *input, bool *out, kl_error *err) {
    *out = input->settings.format && input->settings.format->separate_labels;
    kl_error pipe; /* A pipe cannot be examined here and then read again. */
    if (input->settings.format || kl_files_check_regular(&(kl_strings){input->files.at, 1, 1}, &pipe))
        return KL_OK;
    kl_stream *stream;
    kl_text head;
    kl_code rc = kl_stream_open(input->files.at[0], &stream, err);
    if (!rc) rc = kl_stream_peek(stream, KL_MAGIC_BYTES, &head, err);
    const kl_format *format = rc ? NULL : kl_format_detect(head, true);
    *out = format && format->separate_labels;
    kl_stream_close(stream);
    return rc;
}

static kl_code find_label_files(kl_input *input, kl_error *err) {
    bool separate;
    if (has_separate_labels(input, &separate, err)) return kl_error_code(err);
    if (!separate) return KL_OK;
    if (kl_files_expand(input->settings.label, NULL, &input->label_files, err))
        return kl_wrap(err, "the label file of IDX images");
    input->settings.label = NULL;
    if (input->label_files.count == input->files.count) return KL_OK;
    return kl_fail(err, KL_EINVAL, 0,
                   "there are %zu IDX files of images and %zu of labels: each needs its own",
                   input->files.count, input->label_files.count);
}

kl_code kl_input_configure(const kl_data_options *options, kl_input *input, kl_error *err) {
    uint32_t threads = options->threads ? options->threads : kl_usable_cores();
    input->threads = KL_MIN(threads, options->threads ? KL_MAX_PARSE_THREADS : USUAL_THREADS);
    if (read_settings(options, &input->settings, err)) return kl_error_code(err);
    input->parent_columns = options->parent_columns;
    input->settings.threads = KL_MIN(input->threads, USUAL_THREADS);
    if (input->label_files.count) input->settings.label = NULL;
    return KL_OK;
}

kl_code kl_input_resolve(const kl_data_options *options, const char *avoid, kl_input *out, kl_error *err) {
    *out = (kl_input){0};
    if (!options->path_count) return kl_fail(err, KL_EINVAL, 0, "no data files were given");
    if (kl_input_configure(options, out, err)) return kl_error_code(err);
    for (size_t i = 0; i < options->path_count; i++)
        if (kl_files_expand(options->paths[i], avoid, &out->files, err)) return kl_error_code(err);
    if (options->label && find_label_files(out, err)) return kl_error_code(err);
    if (out->label_files.count) return KL_OK;
    return kl_files_exclude(&out->files, options->exclude, options->exclude_count, &out->excluded, err);
}

kl_code kl_input_stamp(const kl_input *input, uint64_t *stamp, uint64_t *changed_us, kl_error *err) {
    *stamp = kl_folder_columns_hash(&input->files, *stamp);
    if (kl_files_stamp(&input->files, stamp, changed_us, err)) return kl_error_code(err);
    return kl_files_stamp(&input->label_files, stamp, changed_us, err);
}

kl_code kl_input_check_unchanged(const kl_input *input, uint64_t seed, uint64_t stamp, kl_error *err) {
    if (kl_input_stamp(input, &seed, &(uint64_t){0}, err)) return kl_error_code(err);
    if (seed == stamp) return KL_OK;
    return kl_fail(err, KL_EDATA, 0, "%s%s changed while it was read; wait until it is written",
                   input->files.at[0], input->files.count > 1 ? " or another file" : "");
}

void kl_input_narrow(const kl_input *input, const char *destination, kl_permissions *permissions) {
    kl_permissions_narrow(permissions, &input->files, destination);
    kl_permissions_narrow(permissions, &input->label_files, destination);
}

void kl_input_free(kl_input *input) {
    kl_strings_free(&input->files);
    kl_strings_free(&input->label_files);
    kl_strings_free(&input->excluded);
}

kl_code kl_input_fail_empty(const kl_input *input, kl_error *err) {
    if (input->files.count == 1)
        return kl_fail(err, KL_EDATA, 0, "%s is empty: it has no records", input->files.at[0]);
    return kl_fail(err, KL_EDATA, 0, "%s and the other files are empty: they have no records",
                   input->files.at[0]);
}

/* The files must be opened in order. */
static kl_code open_file(const kl_input *input, size_t file, bool for_records,
                         const kl_read_settings *settings, kl_files_ahead *ahead, kl_source **out,
                         kl_error *err) {
    for (ahead->end = KL_MAX(ahead->end, file);
         ahead->end < KL_MIN(file + KL_FILES_AHEAD, kl_input_end(input)); ahead->end++)
        if (kl_is_bucket_url(input->files.at[ahead->end]))
            ahead->readers[ahead->end % KL_FILES_AHEAD] =
                kl_bucket_reader_open(input->files.at[ahead->end], for_records);
    kl_bucket_reader *reader = ahead->readers[file % KL_FILES_AHEAD];
    ahead->readers[file % KL_FILES_AHEAD] = NULL;
    const char *label_path = input->label_files.count ? input->label_files.at[file] : NULL;
    return kl_source_adopt(input->files.at[file], reader, label_path, settings, out, err);
}

static void close_ahead(kl_files_ahead *ahead) {
    for (size_t i = 0; i < KL_FILES_AHEAD; i++) kl_bucket_reader_close(ahead->readers[i]);
    *ahead = (kl_files_ahead){0};
}

/* A file that is damaged is left for the pass itself to report. A bucket that fails now may not fail then,
 * which would lose the columns of the later files. */
kl_code kl_input_list_names(const kl_input *input, kl_read_settings settings, kl_strings *all,
                            kl_error *err) {
    if (input->files.count < 2 || settings.format_1 || input->label_files.count ||
        kl_files_check_regular(&input->files, &(kl_error){0}))
        return KL_OK;
    kl_shared_folders shared = kl_shared_folders_of(&input->files, input->parent_columns);
    kl_files_ahead ahead = {0};
    kl_code rc = KL_OK;
    kl_names seen = {0};
    bool ok = true, named = true;
    for (size_t file = 0; ok && named && file < input->files.count && all->count <= KL_MAX_COLUMNS; file++) {
        kl_source *source;
        if (open_file(input, file, false, &settings, &ahead, &source, err)) {
            if (kl_is_bucket_url(input->files.at[file]) && err->code != KL_EDATA) rc = err->code;
            break;
        }
        /* The first file decides whether columns are matched by name. */
        named = all->count || source->empty || (source->names.count && !source->positional);
        ok = kl_add_folder_columns(source, shared);
        size_t before = all->count;
        for (size_t i = 0; ok && named && !source->positional && i < source->names.count; i++)
            if (kl_names_find(&seen, kl_text_of(source->names.at[i])) < 0)
                ok = kl_strings_add(all, source->names.at[i]);
        for (size_t i = before; ok && i < all->count; i++)
            ok = kl_names_add(&seen, kl_text_of(all->at[i]), i);
        if (all->count && !settings.known.settled)
            settings.known = (kl_known_columns){.count = all->count, .names = &seen};
        kl_source_close(source);
    }
    kl_names_free(&seen);
    close_ahead(&ahead);
    if (rc) return rc;
    if (!ok) return kl_fail_memory(err);
    if (all->count <= KL_MAX_COLUMNS) return KL_OK;
    return kl_fail(err, KL_EDATA, 0,
                   "%s and the other files have more than the limit of %d columns between them",
                   input->files.at[0], KL_MAX_COLUMNS);
}

static kl_code open_next(kl_pass *pass, kl_error *err) {
    const kl_input *input = pass->input;
    const kl_read_settings *settings = &pass->settings;
    size_t file = input->first_file + pass->files_opened;
    if (!pass->files_opened++) {
        pass->shared = kl_shared_folders_of(&input->files, input->parent_columns);
        if (!input->all_names && kl_input_list_names(input, *settings, &pass->all_names, err))
            return kl_error_code(err);
    }
    kl_source *source;
    if (open_file(input, file, true, settings, &pass->ahead, &source, err)) return kl_error_code(err);
    pass->source = source;
    source->file = file;
    if (source->empty) return KL_OK;
    if (!source->format->tabular && (settings->separator || settings->decimal || settings->header))
        return kl_fail(err, KL_EINVAL, 0, "--separator, --decimal and --header are for tables, and %s is %s",
                       source->path, source->format->name);
    if (!kl_add_folder_columns(source, pass->shared)) return kl_fail_memory(err);
    if (kl_add_missing_columns(source, input->all_names ? input->all_names : &pass->all_names, err))
        return kl_error_code(err);
    return pass->opened(pass->context, source, err);
}

kl_code kl_pass_cut(kl_pass *pass, kl_input_block *block, kl_error *err) {
    if ((!pass->source && open_next(pass, err)) || kl_source_cut(pass->source, block, err)) {
        *block = (kl_input_block){.bytes = block->bytes};
        return kl_error_code(err);
    }
    if (block->last) pass->source = NULL;
    return KL_OK;
}

void kl_pass_close(kl_pass *pass) {
    kl_source_close(pass->source);
    pass->source = NULL;
    close_ahead(&pass->ahead);
    kl_strings_free(&pass->all_names);
}

kl_code kl_row_pass_next(kl_row_pass *rows, bool *got, kl_error *err) {
    kl_input_block *block = &rows->block;
    while (!(*got = block->source && kl_block_parse(block, &rows->row))) {
        bool first = !block->source || block->last;
        rows->lines += block->lines;
        if (block->last) kl_source_close(block->source);
        *block = (kl_input_block){.bytes = block->bytes};
        if (kl_pass_over(&rows->pass)) return KL_OK;
        if (kl_pass_cut(&rows->pass, block, err)) return kl_error_code(err);
        if (first) rows->lines = block->source->lines_before;
    }
    rows->row.line += rows->lines;
    return rows->row.failed ? kl_fail_memory(err) : KL_OK;
}

void kl_row_pass_close(kl_row_pass *rows) {
    if (rows->block.last) kl_source_close(rows->block.source);
    kl_pass_close(&rows->pass);
    kl_buf_free(&rows->block.bytes);
    kl_row_free(&rows->row);
}

kl_code kl_skips_add(kl_skips *skips, const kl_source *source, uint64_t line, uint64_t offset, uint32_t lost,
                     const char *problem, kl_error *err) {
    skips->count += lost;
    if (skips->count <= skips->limit && skips->listed == SKIPS_LISTED) return KL_OK;
    char place[96];
    unsigned long long number = line + 1, limit = skips->limit, count = skips->count;
    if (source->format->binary && offset == KL_NO_OFFSET)
        snprintf(place, sizeof place, "record %llu", number);
    else if (source->format->binary)
        snprintf(place, sizeof place, "record %llu, offset %llu", number, (unsigned long long)offset);
    else
        snprintf(place, sizeof place, "line %llu", number);
    if (count > limit && limit)
        return kl_fail(err, KL_EDATA, 0, "%s, %s: %s; that makes %llu bad records, more than --skip-bad %llu",
                       source->path, place, problem, count, limit);
    if (count > limit)
        return kl_fail(err, KL_EDATA, 0, "%s, %s: %s; --skip-bad N skips up to N bad records", source->path,
                       place, problem);
    skips->listed++;
    kl_buf_printf(&skips->report, "  %s, %s: %s\n", source->path, place, problem);
    return skips->report.failed ? kl_fail_memory(err) : KL_OK;
}

void kl_skips_describe(const kl_skips *skips, kl_buf *out) {
    if (!skips->count) return;
    kl_buf_printf(out, "skipped %llu bad record%s%s:\n", (unsigned long long)skips->count,
                  skips->count == 1 ? "" : "s", skips->count > skips->listed ? ", among them" : "");
    kl_write_bytes(out, skips->report.data, skips->report.size);
}

void kl_progress_add(kl_read_progress *progress, const char *what) {
    if (progress->records++ % 4096) return;
    uint64_t now_ms = kl_now_ms();
    if (progress->told_ms && now_ms - progress->told_ms < PROGRESS_MS) return;
    if (progress->told_ms)
        kl_logf(progress->log, "%llu records %s", (unsigned long long)progress->records - 1, what);
    progress->told_ms = now_ms;
}

void kl_log_lines(const kl_log *log, const kl_buf *lines) {
    for (size_t at = 0, end = 0; end < lines->size; end++) {
        if (lines->data[end] != '\n') continue;
        kl_logf(log, "%.*s", (int)(end - at), (const char *)lines->data + at);
        at = end + 1;
    }
}
