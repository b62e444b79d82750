/* lenient_json.h: parses JSON as programs really write it. */
#ifndef KL_DATA_FORMATS_LENIENT_JSON_H
#define KL_DATA_FORMATS_LENIENT_JSON_H

#include <jansson.h>

#include "data/formats/text.h"

/* Jansson refuses two things that real data holds. Python writes NaN and Infinity, which become null here.
 * Ids may need all of 64 bits or more, and become strings, which keeps them exact. The caller owns the
 * result, which is NULL on failure. */
json_t *kl_json_load_leniently(kl_text text, kl_buf *scratch, json_error_t *error);

#endif
