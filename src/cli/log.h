/* log.h: how lines look on standard error: plain or JSON, and with colour or without. */
#ifndef KL_CLI_LOG_H
#define KL_CLI_LOG_H

#include <jansson.h>
#include <stdio.h>

#include "base/codec.h"

/* The format is $KILTER_LOG_FORMAT's, which --log-format sets. */
kl_code kl_log_check_format(kl_error *err);
bool kl_log_is_json(void);
/* `command` must stay valid for as long as the process logs. */
void kl_log_name_source(const char *command);

/* Logs a line of this process's own, in the chosen format. If `level` is NULL, it is "warning" or "info",
 * according to the text. */
void kl_log_say(const char *level, const char *text);
/* Logs a line of JSON. `source` may be NULL for this process. It releases `fields`, which may be NULL. */
void kl_log_json(const char *source, const char *level, const char *text, json_t *fields);
/* Returns whether another Kilter process wrote the line with kl_log_json. */
bool kl_log_line_is_json(kl_span line);

typedef enum { KL_PLAIN, KL_RED, KL_GREEN, KL_YELLOW, KL_BLUE } kl_colour;

/* Returns whether the file is a terminal that can move its cursor. */
bool kl_is_terminal(FILE *file);
/* Returns the code that colours the text after it. It is "" unless the file is a terminal and $NO_COLOR is
 * not set. */
const char *kl_colour_code(FILE *file, kl_colour colour);

#endif
