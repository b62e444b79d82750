#include "cli/progress.h"

#include <math.h>
#include <stdio.h>
#include <string.h>
#include <sys/ioctl.h>
#include <unistd.h>

#include "base/clock.h"
#include "base/hash.h"
#include "base/json.h"
#include "base/printable.h"
#include "cli/log.h"
#include "cli/output_queue.h"
#include "job/job_dir.h"
#include "monitor/stall_diagnosis.h"

enum { LINE_MS = 2000, BAR_WIDTH = 20 };

void kl_progress_begin(kl_progress *progress, kl_storage *storage, bool quiet) {
    *progress =
        (kl_progress){storage, quiet, kl_is_terminal(stderr) && !kl_log_is_json(), .line_ms = kl_now_ms()};
    kl_error ignored;
    kl_job_dir_last_epoch(storage, &progress->epochs_shown, &ignored);
}

void kl_progress_end(kl_progress *progress) {
    if (!progress->bar_shown) return;
    kl_buf erase = {0};
    kl_buf_printf(&erase, "\r\033[K");
    kl_output_write(stderr, &erase);
    progress->bar_shown = false;
}

static void wrap_in_json(const char *label, kl_span line) {
    kl_buf text = {0};
    kl_buf_printf(&text, "%.*s", (int)line.size, line.size ? (const char *)line.data : "");
    if (!text.failed) kl_log_json(*label ? label : "kilter", "info", (char *)text.data, NULL);
    kl_buf_free(&text);
}

void kl_progress_output(void *context, const char *label, int stream, kl_span line) {
    kl_progress *progress = context;
    if (!*label) {
        uint64_t hash = kl_hash(line.data, line.size, 0);
        if (hash == progress->last_said) return;
        progress->last_said = hash;
    }
    kl_progress_end(progress);
    if (stream == 2 && kl_log_is_json() && (*label || !kl_log_line_is_json(line))) {
        wrap_in_json(label, line);
        return;
    }
    kl_buf text = {0};
    if (*label) kl_buf_printf(&text, "[%s] ", label);
    kl_write_bytes(&text, line.data, line.size);
    kl_write_u8(&text, '\n');
    kl_output_write(stream == 1 ? stdout : stderr, &text);
}

static void say(kl_progress *progress, const char *level, const char *line) {
    kl_path text = kl_path_of("kilter: %s", line);
    if (kl_log_is_json())
        kl_log_say(level, line);
    else
        kl_progress_output(progress, "", 2, (kl_span){(const uint8_t *)text.text, strlen(text.text)});
}

void kl_progress_say(void *context, const char *line) { say(context, NULL, line); }
void kl_progress_fail(void *context, const char *line) { say(context, "error", line); }

static void describe_time_left(double seconds, bool may_stop_early, kl_buf *out) {
    long whole = (long)(seconds + 0.5);
    kl_buf_printf(out, ", %s", may_stop_early ? "at most " : "");
    if (whole >= 3600)
        kl_buf_printf(out, "%ldh%02ldm left", whole / 3600, whole / 60 % 60);
    else if (whole >= 60)
        kl_buf_printf(out, "%ldm%02lds left", whole / 60, whole % 60);
    else
        kl_buf_printf(out, "%lds left", whole);
}

void kl_describe_progress(const json_t *status, kl_buf *out) {
    long long step = kl_json_get_integer(status, "step"), total = kl_json_get_integer(status, "total_steps");
    double speed = kl_json_get_real(status, "samples_per_second"), left_s = kl_seconds_left(status);
    if (!step || !total) {
        kl_buf_printf(out, "no step yet");
        return;
    }
    kl_buf_printf(out, "step %lld/%lld (%lld%%), epoch %lld/%lld", step, total, 100 * step / total,
                  (long long)kl_json_get_integer(status, "epoch"),
                  (long long)kl_json_get_integer(status, "epochs"));
    if (json_is_number(json_object_get(status, "loss")))
        kl_buf_printf(out, ", loss %.4g", kl_json_get_real(status, "loss"));
    const char *monitor = kl_json_get_text(status, "monitor");
    if (json_object_get(status, "best_step"))
        kl_buf_printf(out, ", best %s %.4g at step %lld", monitor,
                      kl_json_get_real(json_object_get(status, "valid"), monitor),
                      (long long)kl_json_get_integer(status, "best_step"));
    if (left_s < 0) return;
    kl_buf_printf(out, speed >= 1e3 ? ", %.1fk samples/s" : ", %.1f samples/s",
                  speed >= 1e3 ? speed / 1e3 : speed);
    describe_time_left(left_s, json_object_get(status, "patience"), out);
}

void kl_describe_metrics(const json_t *metrics, const char *prefix, kl_buf *out) {
    const char *name;
    json_t *value;
    json_object_foreach((json_t *)metrics, name, value) {
        if (json_is_number(value)) kl_buf_printf(out, ", %s%s %.6g", prefix, name, json_number_value(value));
    }
}

/* A bucket is read only now and then, and when the run ends. */
static void show_new_epochs(kl_progress *progress, const json_t *status) {
    enum { BUCKET_READ_MS = 5000 };
    kl_storage storage = kl_storage_impatient(progress->storage, NULL);
    bool has_ended = progress->had_status && !status;
    progress->had_status = status;
    if (kl_storage_is_remote(&storage) && !has_ended &&
        kl_now_ms() - progress->epochs_read_ms < BUCKET_READ_MS)
        return;
    progress->epochs_read_ms = kl_now_ms();
    json_t *record;
    kl_error absent;
    while (!kl_job_dir_read_epoch(&storage, progress->epochs_shown + 1, &record, &absent)) {
        kl_buf line = {0};
        const json_t *loss = json_object_get(record, "loss");
        const char *unit = json_object_get(record, "period") ? "step" : "epoch";
        progress->epochs_shown++;
        kl_buf_printf(&line, "%s %lld: loss %.6g", unit, (long long)kl_json_get_integer(record, unit),
                      json_is_number(loss) ? json_number_value(loss) : NAN);
        kl_describe_metrics(json_object_get(record, "train"), "", &line);
        kl_describe_metrics(json_object_get(record, "valid"), "valid ", &line);
        kl_describe_metrics(json_object_get(record, "test"), "test ", &line);
        if (!line.failed) kl_logf(&(kl_log){kl_progress_say, progress}, "%s", (char *)line.data);
        kl_buf_free(&line);
        json_decref(record);
    }
}

static void draw_bar(kl_progress *progress, const json_t *status, const char *text) {
    struct winsize size;
    int room = ioctl(STDERR_FILENO, TIOCGWINSZ, &size) || !size.ws_col ? 79 : size.ws_col - 1;
    int64_t total = kl_json_get_integer(status, "total_steps");
    int width = KL_MIN(BAR_WIDTH, room - (int)strlen(text) - 3),
        filled = total ? (int)(width * kl_json_get_integer(status, "step") / total) : 0;
    kl_colour colour = json_object_get(status, "stalled_seconds") ? KL_YELLOW : KL_GREEN;
    kl_buf bar = {0};
    kl_buf_printf(&bar, "\r");
    if (width >= 4)
        kl_buf_printf(&bar, "[%s%.*s%*s%s] ", kl_colour_code(stderr, colour), filled, "####################",
                      width - filled, "", kl_colour_code(stderr, KL_PLAIN));
    kl_buf_printf(&bar, "%.*s\033[K", room, text);
    kl_output_write(stderr, &bar);
    progress->bar_shown = true;
}

static json_t *metrics_of(const json_t *status) {
    static const char *const names[] = {"step", "total_steps", "epoch", "loss", "samples_per_second"};
    json_t *metrics = json_object();
    for (size_t i = 0; i < KL_COUNT(names); i++)
        json_object_set(metrics, names[i], json_object_get(status, names[i]));
    return metrics;
}

void kl_progress_update(void *context, const json_t *status) {
    kl_progress *progress = context;
    if (progress->quiet) return;
    show_new_epochs(progress, status);
    if (!kl_status_is_live(status) || (!progress->terminal && kl_now_ms() - progress->line_ms < LINE_MS))
        return;
    progress->line_ms = kl_now_ms();
    kl_buf text = {0};
    if (kl_json_get_integer(status, "step"))
        kl_describe_progress(status, &text);
    else
        kl_buf_printf(&text, "waiting for %s", kl_json_get_text(status, "waiting_for"));
    if (!text.failed) {
        kl_make_printable((char *)text.data);
        if (progress->terminal)
            draw_bar(progress, status, (char *)text.data);
        else if (kl_log_is_json())
            kl_log_json(NULL, "info", (char *)text.data, metrics_of(status));
        else
            kl_progress_say(progress, (char *)text.data);
    }
    kl_buf_free(&text);
}
