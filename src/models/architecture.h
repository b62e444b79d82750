/* architecture.h: which network a model is, and the sizes of its parts.
 *
 * Every built-in model adds up some of three terms, and a bias, for each of its outputs:
 *
 *     linear   a weight for each feature                        linear, logistic, fm, deepfm
 *     pairs    the products of the factors of any two features  fm, deepfm
 *     deep     ReLU layers over the numbers and the embeddings  mlp, deepfm
 *
 * Numeric features have dense tensors. Sparse ones share one table, so that a slot needs one lookup: a row is
 * the feature's linear weights, then its embedding, which is also its factors. */
#ifndef KL_MODELS_ARCHITECTURE_H
#define KL_MODELS_ARCHITECTURE_H

#include <stdbool.h>
#include <stdint.h>

#include "base/error.h"

#define KL_MODEL_NAMES "linear|logistic|mlp|fm|deepfm" /* They are in the order of kl_model_kind. */
#define KL_FEATURE_TABLE "features"

typedef enum { KL_MODEL_LINEAR, KL_MODEL_LOGISTIC, KL_MODEL_MLP, KL_MODEL_FM, KL_MODEL_DEEPFM } kl_model_kind;

enum { KL_MAX_LAYERS = 32, KL_MAX_LAYER_WIDTH = 65536, KL_MAX_DIM = 1024 };

typedef struct {
    uint32_t count;
    uint32_t widths[KL_MAX_LAYERS];
} kl_layers;

typedef struct {
    kl_model_kind kind;
    uint32_t numbers; /* The numeric features of a record. */
    uint32_t fields;  /* The sparse columns, each with any number of keys in a record. */
    uint32_t outputs; /* 1, or the number of classes if there are more than two */
    uint32_t dim;     /* The size of an embedding, or 0 if there are none. */
    kl_layers hidden;
} kl_architecture;

static inline bool kl_has_linear(kl_model_kind kind) { return kind != KL_MODEL_MLP; }
static inline bool kl_has_pairs(kl_model_kind kind) { return kind == KL_MODEL_FM || kind == KL_MODEL_DEEPFM; }
static inline bool kl_has_deep(kl_model_kind kind) { return kind == KL_MODEL_MLP || kind == KL_MODEL_DEEPFM; }

static inline bool kl_has_embeddings(const kl_architecture *arch) {
    return kl_has_pairs(arch->kind) || (kl_has_deep(arch->kind) && arch->fields);
}

static inline uint32_t kl_row_width(const kl_architecture *arch) {
    return (kl_has_linear(arch->kind) ? arch->outputs : 0) + arch->dim;
}

const char *kl_model_name(kl_model_kind kind);
bool kl_model_from_name(const char *name, kl_model_kind *out);

/* The widths of the layers as --hidden spells them, such as "256,128". */
typedef struct {
    char text[KL_MAX_LAYERS * sizeof "65536"];
} kl_layers_spelling;

kl_code kl_layers_parse(const char *text, kl_layers *out, kl_error *err);
kl_layers_spelling kl_layers_text(const kl_layers *layers);

#endif
