/* inference.h: what a model answers in the Open Inference Protocol, apart from HTTP. Any thread may call. */
#ifndef KL_SERVE_INFERENCE_H
#define KL_SERVE_INFERENCE_H

#include "models/predictor.h"
#include "serve/inference_request.h"

/* Appends the model's metadata, as JSON. */
void kl_inference_metadata(const kl_predictor *model, const char *name, kl_buf *out);
/* Fills the empty `out` with the response. *json_bytes gets the length of its JSON if binary tensors follow,
 * and otherwise 0. KL_EDATA if the request does not fit the model. */
kl_code kl_inference_respond(kl_predictor *model, const char *name, const kl_inference_request *request,
                             kl_buf *out, size_t *json_bytes, kl_error *err);

#endif
