/* queue_messages.h: what a trainer and the task queue say to each other.
 *
 * A trainer has one request open and one task at most. It repeats the request on every new connection, which
 * changes nothing. Texts and spans that were read are borrowed from the frame. */
#ifndef KL_COMPAT_PROTOCOL_QUEUE_MESSAGES_H
#define KL_COMPAT_PROTOCOL_QUEUE_MESSAGES_H

#include "net/io.h"

#define KL_QUEUE_ADDRESS_KEY "master/addr"

enum { KL_QUEUE_HEARTBEAT_US = 100000 };

typedef enum {
    KL_QUEUE_HEARTBEAT,
    KL_QUEUE_DATASET, /* answered once there is one; `yes` if it came from these patterns */
    KL_QUEUE_PASS,    /* asks for the pass; `yes` if an earlier run made the passes before it, and ended */
    KL_QUEUE_TASK,    /* answered with a task of that pass (`yes`), or once the pass is over */
    KL_QUEUE_SAVE,    /* `yes` if the trainer is to save the model */
} kl_queue_question;

typedef enum { KL_TASK_KEPT, KL_TASK_CONSUMED, KL_TASK_RETURNED, KL_TASK_UNREADABLE } kl_task_outcome;

typedef struct {
    uint64_t id, age_ms;
    uint64_t run; /* a hash of $KILTER_RUN_ID, or 0 */
} kl_queue_process;

typedef struct {
    uint32_t question;
    uint64_t trainer, group;
    uint64_t number; /* rises with each request; 0 in a heartbeat */
    kl_queue_process process;

    uint64_t ticket;  /* the number of the request that brought the trainer's last task */
    uint32_t outcome; /* of that task */
    const char *cause;

    kl_span
        patterns;   /* each with its NUL: in a DATASET, and first on a connection for a master that forgot */
    uint32_t pass;  /* of a TASK; else the last that the trainer heard of */
    uint64_t saver; /* a hash of the name given to SAVE */
    uint32_t block_ms;
} kl_queue_request;

typedef struct {
    uint64_t number;
    uint32_t code; /* a kl_code, with `cause` */
    const char *cause;
    uint32_t pass;
    bool yes;
    uint64_t discarded; /* tasks of the pass that is over */
    kl_span chunks;     /* of a task */
} kl_queue_reply;

void kl_queue_request_write(kl_buf *out, const kl_queue_request *request);
void kl_queue_reply_write(kl_buf *out, const kl_queue_reply *reply);
/* False unless it is exactly one such message. */
bool kl_queue_request_read(kl_span head, kl_queue_request *request);
bool kl_queue_reply_read(kl_span head, kl_queue_reply *reply);

#endif
