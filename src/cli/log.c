#include "cli/log.h"

#include <string.h>
#include <time.h>
#include <unistd.h>

#include "base/clock.h"
#include "base/json.h"
#include "base/printable.h"
#include "base/system_info.h"
#include "cli/output_queue.h"

#define VARIABLE "KILTER_LOG_FORMAT"
#define WARNING "warning: "

static const char *own_source = "kilter";

kl_code kl_log_check_format(kl_error *err) {
    const char *name = kl_environment(VARIABLE);
    if (!name || kl_log_is_json() || !strcmp(name, "text")) return KL_OK;
    return kl_fail(err, KL_EINVAL, 0, VARIABLE " is '%.40s': write text or json", name);
}

bool kl_log_is_json(void) {
    const char *name = kl_environment(VARIABLE);
    return name && !strcmp(name, "json");
}

void kl_log_name_source(const char *command) { own_source = command; }

void kl_log_json(const char *source, const char *level, const char *text, json_t *fields) {
    uint64_t now_us = kl_wall_us();
    struct tm utc;
    char date[32] = "";
    if (gmtime_r(&(time_t){(time_t)(now_us / 1000000)}, &utc)) strftime(date, sizeof date, "%FT%T", &utc);
    json_t *line = json_pack("{so ss so so* so}", "time",
                             json_sprintf("%s.%03uZ", date, (unsigned)(now_us / 1000 % 1000)), "level", level,
                             "source", kl_json_text(source ? source : own_source), "pid",
                             source ? NULL : json_integer(getpid()), "message", kl_json_text(text));
    if (fields) json_object_update_new(line, fields);
    kl_buf json = {0};
    kl_write_printable_json(&json, line, JSON_COMPACT | JSON_REAL_PRECISION(10));
    kl_write_u8(&json, '\n');
    kl_output_write(stderr, &json);
    json_decref(line);
}

bool kl_log_line_is_json(kl_span line) {
    static const char start[] = "{\"time\":\"";
    return line.size > strlen(start) && !memcmp(line.data, start, strlen(start));
}

void kl_log_say(const char *level, const char *text) {
    bool warns = !strncmp(text, WARNING, strlen(WARNING));
    if (kl_log_is_json()) {
        if (!level) level = warns ? "warning" : "info";
        kl_log_json(NULL, level, text + (warns ? strlen(WARNING) : 0), NULL);
        return;
    }
    kl_buf line = {0};
    kl_buf_printf(&line, "kilter: %s\n", text);
    kl_output_write(stderr, &line);
}

bool kl_is_terminal(FILE *file) {
    const char *term = kl_environment("TERM");
    return isatty(fileno(file)) && term && strcmp(term, "dumb") != 0;
}

const char *kl_colour_code(FILE *file, kl_colour colour) {
    static const char *const codes[] = {[KL_PLAIN] = "\033[0m",
                                        [KL_RED] = "\033[31m",
                                        [KL_GREEN] = "\033[32m",
                                        [KL_YELLOW] = "\033[33m",
                                        [KL_BLUE] = "\033[34m"};
    return kl_is_terminal(file) && !kl_environment("NO_COLOR") ? codes[colour] : "";
}
