/* queue_messages.h: the messages between a trainer and the task queue.
 *
 * A trainer has at most one open request and one task. It repeats the request on every new connection, which
 * is idempotent. Texts and spans that were read are borrowed from the frame. */
#ifndef KL_COMPAT_PROTOCOL_QUEUE_MESSAGES_H
#define KL_COMPAT_PROTOCOL_QUEUE_MESSAGES_H

#include "net/io.h"

#define KL_QUEUE_ADDRESS_KEY "master/addr"

enum { KL_QUEUE_HEARTBEAT_US = 100000 };

typedef enum {
    KL_QUEUE_HEARTBEAT,
    /* This is answered once there is a data set; `yes` says that it came from these patterns. */
    KL_QUEUE_DATASET,
    /* This asks for the current pass; `yes` says that an earlier run, now ended, made the passes before
     * it. */
    KL_QUEUE_PASS,
    KL_QUEUE_TASK, /* This is answered with a task of that pass (`yes`), or once the pass is over. */
    KL_QUEUE_SAVE, /* The answer is `yes` if this trainer is to save the model. */
} kl_queue_question;

typedef enum { KL_TASK_KEPT, KL_TASK_CONSUMED, KL_TASK_RETURNED, KL_TASK_UNREADABLE } kl_task_outcome;

typedef struct {
    uint64_t id, age_ms;
    uint64_t run; /* This is a hash of $KILTER_RUN_ID, or 0. */
} kl_queue_process;

typedef struct {
    uint32_t question;
    uint64_t trainer, group;
    uint64_t number; /* This rises with each request, and is 0 in a heartbeat. */
    kl_queue_process process;

    uint64_t ticket;  /* This is the number of the request that brought the trainer's last task. */
    uint32_t outcome; /* This kl_task_outcome says how that task ended. */
    const char *cause;

    /* These name the data set's files, and each ends with a NUL. They come with a DATASET request, and with
     * the first request on a connection, in case the master has lost its state. */
    kl_span patterns;
    /* A TASK request asks for this pass. In others it is the last that the trainer heard of. */
    uint32_t pass;
    uint64_t saver; /* This is a hash of the trainer's name in a SAVE request. */
    uint32_t block_ms;
} kl_queue_request;

typedef struct {
    uint64_t number;
    uint32_t code; /* This is a kl_code, which `cause` explains. */
    const char *cause;
    uint32_t pass;
    bool yes;
    uint64_t discarded; /* This many tasks were discarded in the pass that is over. */
    kl_span chunks;     /* These are the chunks of the task that is given. */
} kl_queue_reply;

void kl_queue_request_write(kl_buf *out, const kl_queue_request *request);
void kl_queue_reply_write(kl_buf *out, const kl_queue_reply *reply);
/* These return false unless `head` is exactly one such message. */
bool kl_queue_request_read(kl_span head, kl_queue_request *request);
bool kl_queue_reply_read(kl_span head, kl_queue_reply *reply);

#endif
