/* inference.c: the target for what a client of `kilter serve` sends. */
#include "serve/inference.h"

#include <stdlib.h>

#include "fuzz.h"

/* With an odd choice, binary tensors follow the first newline. The model is that of $FUZZ_JOB. */
static void inference(kl_text bytes, uint8_t choice) {
    static kl_predictor *model;
    kl_error err;
    if (!model && kl_predictor_open(fuzz_storage().url.text, &model, &err)) abort();
    const char *newline = choice & 1 ? memchr(bytes.at, '\n', bytes.size) : NULL;
    kl_inference_request request;
    kl_buf reply = {0};
    if ((kl_inference_request_parse(bytes, newline ? (size_t)(newline + 1 - bytes.at) : bytes.size, &request,
                                    &err) ||
         kl_inference_respond(model, "model", &request, &reply, &(size_t){0}, &err)) &&
        err.code != KL_EDATA)
        abort();
    kl_inference_request_free(&request);
    kl_buf_free(&reply);
}

const fuzz_target fuzz_inference_targets[] = {{"inference", inference}, {0}};
