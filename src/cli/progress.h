/* progress.h: a running job on standard error: a bar on a terminal, plain lines elsewhere, and its processes'
 * output. */
#ifndef KL_CLI_PROGRESS_H
#define KL_CLI_PROGRESS_H

#include <jansson.h>

#include "base/codec.h"
#include "storage/storage.h"

typedef struct {
    kl_storage *storage;
    bool quiet, terminal;
    bool bar_shown;
    uint64_t line_ms;
    uint32_t epochs_shown;
    uint64_t epochs_read_ms;
    bool had_status;
    /* A hash of the last line, which is not repeated: all of a job's processes give the same reason when it
     * fails. */
    uint64_t last_said;
} kl_progress;

void kl_progress_begin(kl_progress *progress, kl_storage *storage, bool quiet);
/* Each takes the kl_progress as its context. */
void kl_progress_update(void *context, const json_t *status);
void kl_progress_output(void *context, const char *label, int stream, kl_span line);
void kl_progress_say(void *context, const char *line);
void kl_progress_fail(void *context, const char *line);
void kl_progress_end(kl_progress *progress);

/* Appends a text such as "step 812/2345 (34%), epoch 2/5, loss 0.41, 52.1k samples/s, 4s left". */
void kl_describe_progress(const json_t *status, kl_buf *out);
/* Appends ", name value" for each number in the object. */
void kl_describe_metrics(const json_t *metrics, const char *prefix, kl_buf *out);

#endif
