#include "monitor/page.h"

#include <openssl/evp.h>
#include <openssl/sha.h>
#include <stdlib.h>
#include <string.h>

#include "base/clock.h"
#include "base/json.h"
#include "base/printable.h"
#include "job/job_dir.h"

/* The assembler puts the file into the binary, as a text. */
#define ASSET(symbol, file)                                                                                  \
    __asm__(".pushsection .rodata\n" #symbol ": .incbin \"" KILTER_PAGE_FOLDER "/" file                      \
            "\"\n.byte 0\n.popsection");                                                                     \
    extern const char symbol[] __attribute__((visibility("hidden"))) /* NOLINT(bugprone-macro-parentheses)   \
                                                                      */

ASSET(kl_page_body, "body.html");
ASSET(kl_page_style, "style.css");
ASSET(kl_page_charts, "charts.js");
ASSET(kl_page_script, "page.js");

enum { MOST_SETTINGS = 40, LONGEST_SETTING = 300 };

/* The built-in models keep their data's columns in the model's metadata. */
static void add_columns(const kl_spec *spec, json_t *settings) {
    const char *text = kl_json_get_text(json_object_get(spec->json, "metadata"), "kilter.columns");
    json_t *understood = json_loads(text, 0, NULL), *names = json_array(), *column;
    size_t i;
    json_array_foreach(json_object_get(understood, "columns"), i, column) {
        json_t *name = json_object_get(column, "name");
        const char *kind = kl_json_get_text(column, "kind");
        if (!strcmp(kind, "label"))
            json_object_set(settings, "label", name);
        else if (strcmp(kind, "ignored") != 0 && json_array_size(names) <= MOST_SETTINGS)
            json_array_append_new(names, json_array_size(names) < MOST_SETTINGS ? json_incref(name)
                                                                                : json_string("..."));
    }
    json_object_set_new(settings, "columns", names);
    json_decref(understood);
}

static json_t *describe_settings(const kl_spec *spec) {
    json_int_t dense_bytes = 0;
    for (size_t t = 0; t < spec->tensors.count; t++)
        dense_bytes += (json_int_t)spec->tensors.at[t].size_bytes;
    json_t *texts = json_object(), *value;
    const char *name;
    json_object_foreach(json_object_get(spec->json, "settings"), name, value) {
        if (json_object_size(texts) < MOST_SETTINGS && json_string_length(value) <= LONGEST_SETTING)
            json_object_set(texts, name, value);
    }
    const kl_job *job = &spec->job;
    json_t *settings =
        json_pack("{sI sI sI sb sI sI so}", "records", (json_int_t)job->records, "batch_size",
                  (json_int_t)job->batch_size, "slots", (json_int_t)job->slots, "async", job->async,
                  "dense_bytes", dense_bytes, "tables", (json_int_t)spec->tables.count, "texts", texts);
    add_columns(spec, settings);
    return settings;
}

json_t *kl_page_describe_job(kl_storage *storage) {
    const char *folder = storage->url.text;
    kl_path path;
    kl_spec *spec;
    kl_error ignored; /* The master reports a spec that cannot be read. */
    kl_job_dir_read_spec(storage, &spec, &ignored);
    json_t *curves;
    kl_storage_get_json(storage, KL_CURVES_FILE, &curves, &ignored);
    json_t *job = json_pack("{so so* so*}", "name",
                            kl_json_text(basename(realpath(folder, path.text) ? path.text : folder)),
                            "settings", spec ? describe_settings(spec) : NULL, "curves", curves);
    kl_spec_free(spec);
    return job;
}

json_t *kl_page_data(json_t *job, json_t *status, json_t *history) {
    return json_pack("{sf sO sO sO*}", "time", (double)kl_wall_us() / 1e6, "job", job, "status", status,
                     "history", history);
}

/* Inside a script element, only '<' can begin markup; in JSON it can stand only in a string. */
static void write_data(const json_t *data, kl_buf *out) {
    kl_buf text = {0};
    kl_write_printable_json(&text, data, JSON_COMPACT | JSON_REAL_PRECISION(13));
    out->failed |= text.failed;
    kl_buf_printf(out, "<script type=\"application/json\" id=\"data\">");
    for (size_t i = 0; i < text.size; i++) {
        if (text.data[i] == '<')
            kl_buf_printf(out, "\\u003c");
        else
            kl_write_u8(out, text.data[i]);
    }
    kl_buf_printf(out, "</script>\n");
    kl_buf_free(&text);
}

/* The policy lets the browser run the page's own script and nothing else, and ask no other server. */
void kl_page_write(const json_t *data, kl_buf *out) {
    kl_buf script = {0};
    kl_buf_printf(&script, "%s%s", kl_page_charts, kl_page_script);
    unsigned char digest[SHA256_DIGEST_LENGTH], hash[2 * SHA256_DIGEST_LENGTH];
    EVP_EncodeBlock(hash, SHA256(script.data, script.size, digest), sizeof digest);
    kl_buf_printf(
        out,
        "<!doctype html>\n<html lang=\"en\">\n<meta charset=\"utf-8\">\n"
        "<meta http-equiv=\"Content-Security-Policy\" content=\"default-src 'none'; img-src data:; "
        "style-src 'unsafe-inline'; script-src 'sha256-%s'; connect-src 'self'; form-action 'none'\">\n"
        "<style>\n%s</style>\n%s",
        hash, kl_page_style, kl_page_body);
    if (data) write_data(data, out);
    kl_buf_printf(out, "<script>%s</script>\n</html>\n", kl_buf_text(&script));
    out->failed |= script.failed;
    kl_buf_free(&script);
}
