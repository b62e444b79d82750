/* output_queue.h: standard output and error for commands that a slow reader must not hold up.
 *
 * A write to a full pipe or a stopped terminal blocks, and making the descriptor non-blocking would change it
 * for every process that shares it. So such commands queue their output, and a thread writes it. */
#ifndef KL_CLI_OUTPUT_QUEUE_H
#define KL_CLI_OUTPUT_QUEUE_H

#include <stdio.h>

#include "base/bytes.h"

/* From now on kl_output_write never waits for a reader. A queue that is full spills to a temporary file.
 * If that fails, it drops its oldest lines, `log` says so, and kl_output_finish fails; the newest, such as a
 * result or a final error, are always kept. */
kl_code kl_output_start_queues(const kl_log *log, kl_error *err);
/* Writes the text as it is, in one piece, to stdout or stderr, and frees it. A text that has `failed` counts
 * as a failed write. Any thread may call. */
void kl_output_write(FILE *stream, kl_buf *text);
/* Waits until all has been written, and ends the threads. False if standard output could not be written, or
 * lines were dropped. No other thread may be writing. */
bool kl_output_finish(void);

#endif
