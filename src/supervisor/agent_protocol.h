/* agent_protocol.h: what a supervisor and its agent on another host tell each other, through ssh's standard
 * input and output. Both are the same version of Kilter, so only KL_AGENT_MESSAGE_HELLO has to stay as it is.
 */
#ifndef KL_SUPERVISOR_AGENT_PROTOCOL_H
#define KL_SUPERVISOR_AGENT_PROTOCOL_H

#include "base/codec.h"

typedef enum {
    KL_AGENT_MESSAGE_BEAT = '.', /* both ways */

    /* To the agent. First its brief: */
    KL_AGENT_MESSAGE_PATIENCE =
        't', /* number: after this many milliseconds of silence, kill everything and end */
    KL_AGENT_MESSAGE_ENTER = 'd',  /* text: the working directory */
    KL_AGENT_MESSAGE_CHANGE = 'e', /* text: as in kl_child_start */
    KL_AGENT_MESSAGE_WORD =
        'w', /* number: a role; text: the next word of its command, or "" for Kilter itself */
    KL_AGENT_MESSAGE_GPU = 'g',   /* number: one that workers may use */
    KL_AGENT_MESSAGE_NEED = 'n',  /* text: a file that must be readable */
    KL_AGENT_MESSAGE_REACH = 'r', /* text: an address that must answer */
    KL_AGENT_MESSAGE_JOIN = 'j',  /* launch: the mark to leave; text: the job's folder. Ends the brief */
    /* Then, about the process with that launch: */
    KL_AGENT_MESSAGE_START = 's',        /* number: its role */
    KL_AGENT_MESSAGE_SIGNAL = 'k',       /* number: the signal */
    KL_AGENT_MESSAGE_SIGNAL_GROUP = 'p', /* likewise */
    KL_AGENT_MESSAGE_SIGNAL_UNFINISHED =
        'u', /* likewise, or 0; a worker that has finished is reported instead */

    /* From the agent. */
    KL_AGENT_MESSAGE_HELLO = 'H',   /* text: "VERSION ADDRESS NAME"; the address is "-" without ssh */
    KL_AGENT_MESSAGE_READY = 'R',   /* the brief can be met */
    KL_AGENT_MESSAGE_REFUSAL = 'N', /* text: why it cannot; or with a launch, why that process cannot start */
    KL_AGENT_MESSAGE_STARTED = 'S', /* number: its pid */
    KL_AGENT_MESSAGE_FROZEN = 'F',  /* number: the signal that has stopped it, or 0 once it goes on */
    KL_AGENT_MESSAGE_FINISHED = 'D', /* it has left its finish mark */
    KL_AGENT_MESSAGE_OUTPUT = 'O',   /* number: the stream; text: a line */
    KL_AGENT_MESSAGE_EXITED = 'X',   /* number: as waitpid gives it */
} kl_agent_message_kind;

enum { KL_AGENT_MESSAGE_BEAT_MS = 200, KL_AGENT_MESSAGE_MOST_OUTPUT = 1 << 15 };

typedef struct {
    kl_agent_message_kind kind;
    uint64_t launch;
    uint32_t number;
    kl_span text;
} kl_agent_message;

kl_span kl_agent_message_text(const char *text);

/* Notes to the agent end in a NUL, so that words may hold anything else. Notes from it are lines, among which
 * a login script may print its own. */
enum { KL_AGENT_MESSAGE_DOWN = '\0', KL_AGENT_MESSAGE_UP = '\n' };
void kl_agent_message_put(kl_buf *outbox, const kl_agent_message *message, char end);
/* `bytes` lacks the end. False if they are no note. Its text is borrowed. */
bool kl_agent_message_parse(kl_span bytes, kl_agent_message *out);
/* Writes as much as `fd`, which must not block, takes. False once nobody reads it, or a message was lost. */
bool kl_agent_messages_flush(kl_buf *outbox, int fd);

/* The file by which an agent shows that it shares the job's folder. */
#define KL_MARK_PATH "%s/logs/mark-%016llx"

#endif
