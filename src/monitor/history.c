/* history.c: a line of the file is the history's plain fields, and the rows of each series from some index
 * on. So the first line, which has them all, and the later ones, which have the changes, are read alike. */
#include "monitor/history.h"

#include <math.h>
#include <stdlib.h>
#include <string.h>

#include "base/json.h"
#include "job/job_dir.h"

enum { FORMAT = 1, START_BYTES = 48, MOST_APPEND_BYTES = 128 << 10, MOST_FILE_BYTES = 16 << 20 };
enum { LOSS, SPEED, EPOCHS, EVENTS };
enum { MOST_BUCKETS = 800, MOST_SPEEDS = 400, MOST_EPOCHS = 200, MOST_CHECKPOINTS = 150, MOST_EVENTS = 650 };
/* These are the fields of a row of the loss. */
enum { LAST_STEP, COUNT, MEAN, LOWEST, HIGHEST, BUCKET_FIELDS };
enum { TIME, SECONDS, SAMPLES }; /* These are the first fields of a row of the speed. */

static const char *const series_names[KL_HISTORY_SERIES] = {"loss", "speed", "epochs", "events"};
static const double finest_speed_s = 0.25, finest_last_s = 0.001;

static kl_path path_in(const char *folder) { return kl_path_of("%s/" KL_HISTORY_FILE, folder); }
static json_t *rows_of(const kl_history *h, int series) {
    return json_object_get(h->json, series_names[series]);
}
static json_t *last_of(const json_t *rows) { return json_array_get(rows, json_array_size(rows) - 1); }
static double field(const json_t *row, size_t index) { return json_number_value(json_array_get(row, index)); }
static void set_integer(json_t *object, const char *key, int64_t value) {
    json_object_set_new(object, key, json_integer(value));
}

static json_t *new_history(void) {
    return json_pack("{si si si si si s{} s[] s[] s[] s[]}", "format", FORMAT, "term", 0, "step", 0, "epoch",
                     0, "bucket_steps", 1, "totals", "loss", "speed", "epochs", "events");
}

static bool is_sound(const json_t *history, const json_t *line) {
    int64_t step = kl_json_get_integer(line, "step"), width = kl_json_get_integer(line, "bucket_steps"),
            epoch = kl_json_get_integer(line, "epoch");
    bool sound = kl_json_get_integer(line, "format") == FORMAT && step >= 0 && step <= UINT32_MAX &&
                 width >= 1 && width <= UINT32_MAX && epoch >= 0 && epoch <= UINT32_MAX &&
                 json_is_object(json_object_get(line, "totals"));
    for (size_t s = 0; s < KL_HISTORY_SERIES; s++) {
        const json_t *rows = json_object_get(line, series_names[s]), *row;
        size_t i, from = (size_t)kl_json_get_integer(json_object_get(line, "from"), series_names[s]);
        sound &= json_is_array(rows) && from <= json_array_size(json_object_get(history, series_names[s]));
        json_array_foreach(rows, i, row) sound &=
            s == LOSS || s == SPEED ? json_is_array(row) : json_is_object(row);
    }
    return sound;
}

static void apply(json_t *history, json_t *line) {
    for (size_t s = 0; s < KL_HISTORY_SERIES; s++) {
        json_t *rows = json_object_get(history, series_names[s]);
        size_t from = (size_t)kl_json_get_integer(json_object_get(line, "from"), series_names[s]);
        while (json_array_size(rows) > from) json_array_remove(rows, json_array_size(rows) - 1);
        json_array_extend(rows, json_object_get(line, series_names[s]));
        json_object_del(line, series_names[s]);
    }
    json_object_update_existing(history, line);
}

/* A line that a dying master left unfinished ends the file. */
static kl_code parse(kl_span text, const char *path, json_t *history, kl_error *err) {
    for (size_t at = 0;;) {
        const uint8_t *end = at < text.size ? memchr(text.data + at, '\n', text.size - at) : NULL;
        json_t *line =
            end ? json_loadb((const char *)text.data + at, (size_t)(end - text.data) - at, 0, NULL) : NULL;
        bool newer = kl_json_get_integer(line, "format") > FORMAT, sound = end && is_sound(history, line);
        if (sound) apply(history, line);
        json_decref(line);
        if (newer)
            return kl_fail(err, KL_ECONFLICT, 0, "%s was made by a newer Kilter: upgrade this one", path);
        if (!sound) return at ? KL_OK : kl_fail(err, KL_ECORRUPT, 0, "%s is damaged", path);
        at = (size_t)(end - text.data) + 1;
    }
}

kl_code kl_history_read(const char *folder, json_t **out, kl_error *err) {
    kl_path path = path_in(folder);
    kl_buf text = {0};
    *out = new_history();
    kl_storage storage;
    kl_code rc = *out ? kl_storage_open(&storage, folder, err) : kl_fail_memory(err);
    if (!rc) rc = kl_storage_get(&storage, KL_HISTORY_FILE, MOST_FILE_BYTES, &text, err);
    if (!rc) rc = parse(kl_span_of(&text), path.text, *out, err);
    kl_buf_free(&text);
    if (!rc || rc == KL_ENOTFOUND) return KL_OK;
    json_decref(*out);
    *out = NULL;
    return rc;
}

kl_code kl_history_open(kl_history *h, const char *folder, uint32_t term, kl_error *err) {
    *h = (kl_history){.folder = folder, .changed = true};
    kl_code rc = kl_history_read(folder, &h->json, err);
    if (rc == KL_ECORRUPT && !(h->json = new_history())) return kl_fail_memory(err);
    set_integer(h->json, "term", term);
    return rc;
}

void kl_history_close(kl_history *h) {
    json_decref(h->json);
    *h = (kl_history){0};
}

/* The file begins with its format and its writer's term, so that this need not parse it. */
bool kl_history_is_superseded(kl_history *h) {
    static const char key[] = "\"term\":";
    kl_buf start = {0};
    kl_storage storage;
    uint64_t size = 0;
    kl_error ignored; /* The next save meets the same error, and reports it. */
    if (!kl_storage_open(&storage, h->folder, &ignored))
        kl_storage_get_range(&storage, KL_HISTORY_FILE, 0, START_BYTES, &start, &size, &ignored);
    kl_buf_printf(&start, "%s", "");
    const char *found = strstr(kl_buf_text(&start), key);
    int64_t term = found ? strtoll(found + strlen(key), NULL, 10) : 0,
            own = kl_json_get_integer(h->json, "term");
    kl_buf_free(&start);
    if (size != h->file_bytes || term != own) h->file_bytes = 0;
    return h->taken && term > own;
}

static void touch(kl_history *h, int series, size_t from) {
    h->saved[series] = KL_MIN(h->saved[series], from);
    h->changed = true;
}

static void append(kl_history *h, int series, json_t *row) {
    json_array_append_new(rows_of(h, series), row);
    h->changed = true;
}

/* Adds losses to the last bucket, if they belong to it. */
static void add_to_buckets(json_t *rows, int64_t width, const double more[BUCKET_FIELDS]) {
    const json_t *last = last_of(rows);
    double count = more[COUNT], mean = more[MEAN], lowest = more[LOWEST], highest = more[HIGHEST];
    if (ceil(field(last, LAST_STEP) / (double)width) == ceil(more[LAST_STEP] / (double)width) && count > 0) {
        count += field(last, COUNT);
        mean += (field(last, MEAN) - mean) * field(last, COUNT) / count;
        lowest = fmin(lowest, field(last, LOWEST));
        highest = fmax(highest, field(last, HIGHEST));
        json_array_remove(rows, json_array_size(rows) - 1);
    }
    json_array_append_new(rows, json_pack("[IIfff]", (json_int_t)llround(more[LAST_STEP]),
                                          (json_int_t)llround(count), mean, lowest, highest));
}

static void widen_buckets(kl_history *h, int64_t width) {
    json_t *wider = json_array(), *row;
    size_t i;
    json_array_foreach(rows_of(h, LOSS), i, row) {
        double bucket[BUCKET_FIELDS];
        for (size_t f = 0; f < BUCKET_FIELDS; f++) bucket[f] = field(row, f);
        add_to_buckets(wider, width, bucket);
    }
    json_object_set_new(h->json, series_names[LOSS], wider);
    set_integer(h->json, "bucket_steps", width);
    touch(h, LOSS, 0);
}

void kl_history_add_losses(kl_history *h, int64_t step, kl_span losses) {
    int64_t known = kl_json_get_integer(h->json, "step"),
            first = step - (int64_t)(losses.size / sizeof(float)) + 1;
    if (step <= known) return;
    int64_t narrow = kl_json_get_integer(h->json, "bucket_steps"), width = narrow;
    while (step > width * MOST_BUCKETS) width *= 2;
    if (width > narrow) widen_buckets(h, width);
    touch(h, LOSS, KL_MAX(json_array_size(rows_of(h, LOSS)), 1) - 1);
    double bucket[BUCKET_FIELDS] = {0};
    for (int64_t at = KL_MAX(first, known + 1); at <= step; at++) {
        float loss;
        memcpy(&loss, losses.data + (size_t)(at - first) * sizeof loss, sizeof loss);
        if (isfinite(loss)) {
            bucket[LOWEST] = bucket[COUNT] > 0 ? fmin(bucket[LOWEST], loss) : loss;
            bucket[HIGHEST] = bucket[COUNT] > 0 ? fmax(bucket[HIGHEST], loss) : loss;
            bucket[MEAN] += (loss - bucket[MEAN]) / ++bucket[COUNT];
            bucket[LAST_STEP] = (double)at;
        }
        if ((at % width && at < step) || bucket[COUNT] == 0) continue;
        add_to_buckets(rows_of(h, LOSS), width, bucket);
        memset(bucket, 0, sizeof bucket);
    }
    set_integer(h->json, "step", step);
}

static bool is_checkpoint(const json_t *event) {
    return !strcmp(kl_json_get_text(event, "kind"), "checkpoint");
}

/* Drops every other checkpoint, and keeps the last. */
static void thin_checkpoints(kl_history *h) {
    json_t *rows = rows_of(h, EVENTS);
    size_t seen = 0;
    for (size_t i = json_array_size(rows); i--;)
        if (is_checkpoint(json_array_get(rows, i)) && seen++ % 2) json_array_remove(rows, i);
    touch(h, EVENTS, 0);
}

/* Leaves at most two thirds of the rows, evenly spaced. */
static void thin_speeds(kl_history *h, double last_s) {
    json_t *rows = rows_of(h, SPEED);
    double kept_s = last_s;
    for (size_t i = json_array_size(rows) - 1; i--;) {
        double at_s = field(json_array_get(rows, i), SECONDS);
        if (kept_s - at_s < 1.5 * last_s / MOST_SPEEDS)
            json_array_remove(rows, i);
        else
            kept_s = at_s;
    }
    touch(h, SPEED, 0);
}

/* The rows are running totals, so that dropping some leaves the means right. */
static void add_speed(kl_history *h, const json_t *status) {
    const json_t *last = last_of(rows_of(h, SPEED)), *process;
    double seconds = kl_json_get_real(status, "train_seconds"), samples = kl_json_get_real(status, "samples");
    double committed_s = kl_json_get_real(json_object_get(status, "master"), "committed_us") / 1e6;
    bool running = json_array_size(json_object_get(status, "processes"));
    double gap_s = running ? fmax(finest_speed_s, seconds / MOST_SPEEDS) : finest_last_s;
    if (samples <= field(last, SAMPLES) || seconds < field(last, SECONDS) + gap_s) return;
    size_t i;
    json_int_t workers = 0;
    json_array_foreach(json_object_get(status, "processes"), i, process) workers +=
        !strcmp(kl_json_get_text(process, "role"), "worker");
    append(h, SPEED,
           json_pack("[ffIo]", committed_s, seconds, (json_int_t)llround(samples),
                     running ? json_integer(workers) : json_null()));
    if (json_array_size(rows_of(h, SPEED)) > MOST_SPEEDS) thin_speeds(h, seconds);
}

/* Event ids keep rising from one master to the next, so they show which events are new. */
static void add_events(kl_history *h, const json_t *events) {
    json_t *rows = rows_of(h, EVENTS), *totals = json_object_get(h->json, "totals");
    size_t first = json_array_size(events), checkpoints = 0;
    int64_t known = kl_json_get_integer(last_of(rows), "id");
    while (first && kl_json_get_integer(json_array_get(events, first - 1), "id") > known) first--;
    if (first == json_array_size(events)) return;
    for (size_t i = first; i < json_array_size(events); i++) {
        const char *kind = kl_json_get_text(json_array_get(events, i), "kind");
        json_object_set_new(totals, kind, json_integer(llround(kl_json_get_real(totals, kind) + 1)));
        append(h, EVENTS, json_deep_copy(json_array_get(events, i)));
    }
    for (size_t i = 0; i < json_array_size(rows); i++) checkpoints += is_checkpoint(json_array_get(rows, i));
    if (checkpoints > MOST_CHECKPOINTS) thin_checkpoints(h);
    if (json_array_size(rows) <= MOST_EVENTS) return;
    while (json_array_size(rows) > MOST_EVENTS * 9 / 10) json_array_remove(rows, 0);
    touch(h, EVENTS, 0);
}

void kl_history_add_status(kl_history *h, const json_t *status) {
    add_speed(h, status);
    add_events(h, json_object_get(status, "events"));
}

int64_t kl_history_period(const json_t *json) {
    return kl_json_get_integer(json, json_object_get(json, "period") ? "period" : "epoch");
}

/* The epochs that are kept are evenly spaced, except for the latest, which the next one replaces. */
void kl_history_add_epoch(kl_history *h, json_t *record) {
    json_t *rows = rows_of(h, EPOCHS);
    int64_t epoch = kl_history_period(record), stride = 1;
    if (epoch <= kl_json_get_integer(h->json, "epoch") || epoch > UINT32_MAX) return;
    while (epoch > stride * MOST_EPOCHS) stride *= 2;
    for (size_t i = json_array_size(rows); i--;) {
        if ((kl_history_period(json_array_get(rows, i)) - 1) % stride == 0) continue;
        json_array_remove(rows, i);
        touch(h, EPOCHS, i);
    }
    append(h, EPOCHS, json_incref(record));
    set_integer(h->json, "epoch", epoch);
}

static void write_line(const kl_history *h, bool whole, kl_buf *out) {
    json_t *line = json_copy(h->json), *from = json_object();
    bool fits = !json_object_set_new(line, "from", from);
    for (int s = 0; fits && !whole && s < KL_HISTORY_SERIES; s++) {
        json_t *rows = json_array();
        for (size_t i = h->saved[s]; i < json_array_size(rows_of(h, s)); i++)
            fits &= !json_array_append(rows, json_array_get(rows_of(h, s), i));
        fits &= !json_object_set_new(line, series_names[s], rows);
        fits &= !json_object_set_new(from, series_names[s], json_integer((json_int_t)h->saved[s]));
    }
    char *text = fits ? json_dumps(line, JSON_COMPACT | JSON_REAL_PRECISION(13)) : NULL;
    if (text) kl_buf_printf(out, "%s\n", text);
    out->failed |= !text;
    free(text);
    json_decref(line);
}

static kl_code append_line(const kl_history *h, const kl_buf *line, kl_error *err) {
    kl_file *file;
    kl_code rc = kl_file_open(path_in(h->folder).text, KL_FILE_APPEND, &file, NULL, err);
    if (!rc) rc = kl_file_append(file, line->data, line->size, err);
    if (!rc) return kl_file_finish(file, err);
    kl_file_close(file);
    return rc;
}

/* The file is synced only when it replaces an older one, which a loss of power must not take with it. */
static kl_code replace_file(const kl_history *h, const kl_buf *line, kl_error *err) {
    kl_storage storage;
    kl_put_mode mode = kl_json_get_integer(h->json, "step") > 0 ? KL_PUT_DURABLE : KL_PUT_REPORT;
    if (kl_storage_open(&storage, h->folder, err)) return err->code;
    return kl_storage_put(&storage, KL_HISTORY_FILE, line->data, line->size, mode, err);
}

kl_code kl_history_save(kl_history *h, kl_error *err) {
    if (!h->changed && h->file_bytes) return KL_OK;
    bool whole = !h->file_bytes || kl_is_bucket_url(h->folder) || h->append_bytes > MOST_APPEND_BYTES;
    kl_buf line = {0};
    write_line(h, whole, &line);
    kl_code rc = line.failed ? kl_fail_memory(err)
                 : whole     ? replace_file(h, &line, err)
                             : append_line(h, &line, err);
    h->file_bytes = rc ? 0 : (whole ? 0 : h->file_bytes) + line.size;
    h->append_bytes = whole ? 0 : h->append_bytes + line.size;
    h->changed = false;
    h->taken |= !rc;
    for (int s = 0; s < KL_HISTORY_SERIES; s++) h->saved[s] = json_array_size(rows_of(h, s));
    kl_buf_free(&line);
    return rc;
}
