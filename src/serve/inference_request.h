/* inference_request.h: parses the body of an inference request of the Open Inference Protocol, with Triton's
 * extension for binary tensors, into the predictor's columns. */
#ifndef KL_SERVE_INFERENCE_REQUEST_H
#define KL_SERVE_INFERENCE_REQUEST_H

#include "kilter/predictor.h"
#include "serve/json_tokens.h"

enum { KL_MAX_REQUEST_BYTES = 8 << 20, KL_MAX_REQUEST_ROWS = 1 << 16, KL_MAX_REQUEST_VALUES = 1 << 21 };

typedef struct {
    kl_json_tokens json;
    size_t rows;
    KL_LIST(kl_values) columns;
    KL_LIST(void *) memory; /* The columns point into these. */
} kl_inference_request;

/* The first `json_bytes` of the body are JSON, and binary tensors follow. KL_EDATA if it is not a sound
 * request. The caller frees *out, also after a failure. */
kl_code kl_inference_request_parse(kl_text body, size_t json_bytes, kl_inference_request *out, kl_error *err);
void kl_inference_request_free(kl_inference_request *request);

#endif
