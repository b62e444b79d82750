/* yaml.h: YAML, and so JSON too, as Jansson values. Plain scalars are read as in YAML 1.1, like kubectl's:
 * `yes` and `off` are booleans and 0644 is octal. Keys are always text. Aliases and `<<` are expanded. */
#ifndef KL_BASE_YAML_H
#define KL_BASE_YAML_H

#include <jansson.h>

#include "base/codec.h"

enum {
    KL_YAML_MAX_BYTES = 8 << 20, /* It limits the text, and also its scalars once aliases are expanded. */
    KL_YAML_MAX_DEPTH = 64,
    KL_YAML_MAX_VALUES = 500000, /* Values are counted once aliases are expanded. */
};

/* The caller owns *documents, an array of those that are not empty, which is NULL on failure. Bad text is
 * KL_EINVAL, as "NAME:LINE: what is wrong", and repeats no value, which may be a secret. */
kl_code kl_yaml_parse(kl_span text, const char *name, json_t **documents, kl_error *err);
/* The same for a file or a pipe; "-" is standard input. KL_ENOTFOUND if there is no such file. */
kl_code kl_yaml_read(const char *path, json_t **documents, kl_error *err);

/* Appends one document, with its "---", and keeps a NUL after it. */
kl_code kl_yaml_write(const json_t *document, kl_buf *out, kl_error *err);

#endif
