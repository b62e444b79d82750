/* json.h: Jansson values that cannot fail for their content, and fields read with a default. */
#ifndef KL_BASE_JSON_H
#define KL_BASE_JSON_H

#include <jansson.h>
#include <stdint.h>

#include "base/bytes.h"

json_t *kl_json_text(const char *text); /* Bytes that are not UTF-8 become '?'. */
json_t *kl_json_real(double value);     /* A value that is not finite becomes null. */
json_t *kl_json_id(uint64_t id);        /* It is 16 hexadecimal digits, as JSON's numbers are too short. */

/* A field that is absent or of another type gives "" or 0. The object may be NULL. */
const char *kl_json_get_text(const json_t *object, const char *key);
int64_t kl_json_get_integer(const json_t *object, const char *key);
double kl_json_get_real(const json_t *object, const char *key);
uint64_t kl_json_get_id(const json_t *object, const char *key);

/* The caller owns *out. KL_ECORRUPT, naming the file `name`, unless the text is a JSON object. */
kl_code kl_json_parse_object(const kl_buf *text, const char *name, json_t **out, kl_error *err);
/* Appends the value as a line of text. */
void kl_json_write_line(kl_buf *out, const json_t *json);

#endif
