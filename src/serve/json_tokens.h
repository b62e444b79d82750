/* json_tokens.h: parses JSON into one flat array. A request for one row has hundreds of small values, and a
 * tree that allocates each of them takes several times as long as the prediction.
 *
 * Python writes NaN and Infinity, which are read as null. */
#ifndef KL_SERVE_JSON_TOKENS_H
#define KL_SERVE_JSON_TOKENS_H

#include "base/util.h"
#include "data/formats/text.h"

enum { KL_MAX_JSON_DEPTH = 16, KL_MAX_JSON_TOKENS = 3 << 20 };

typedef enum {
    KL_TOKEN_NULL,
    KL_TOKEN_FALSE,
    KL_TOKEN_TRUE,
    KL_TOKEN_NUMBER,
    KL_TOKEN_STRING,
    KL_TOKEN_ARRAY,  /* Its items follow it. */
    KL_TOKEN_OBJECT, /* Its keys and values follow it in turn. */
} kl_token_kind;

typedef struct {
    kl_text text; /* A number's is as written. A string's has no escapes, and a NUL follows it. */
    kl_token_kind kind;
    uint32_t extent; /* The number of tokens that it takes, with all that it holds. */
} kl_token;

typedef struct {
    KL_LIST(kl_token) list; /* The first is the whole value. */
    char *strings;
} kl_json_tokens;

/* Borrows the text. KL_EDATA unless it is JSON within the limits. The caller frees *out, also after a
 * failure. */
kl_code kl_json_tokens_parse(kl_text json, kl_json_tokens *out, kl_error *err);
void kl_json_tokens_free(kl_json_tokens *tokens);

/* These accept NULL, and a token of any kind. */

static inline bool kl_token_is(const kl_token *token, kl_token_kind kind) {
    return token && token->kind == kind;
}
/* Returns the value of an object's key, or NULL. */
const kl_token *kl_token_get(const kl_token *object, const char *key);
/* Returns an array's item after `item`, or with NULL its first. It is NULL after the last. */
const kl_token *kl_token_next(const kl_token *array, const kl_token *item);
/* Returns "" for anything but a string with no NUL inside. */
const char *kl_token_string(const kl_token *token);

#endif
