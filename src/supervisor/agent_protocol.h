/* agent_protocol.h: what a supervisor and its agent on another host tell each other, through ssh's standard
 * input and output. Both are the same version of Kilter, so only KL_AGENT_MESSAGE_HELLO has to stay as it is.
 */
#ifndef KL_SUPERVISOR_AGENT_PROTOCOL_H
#define KL_SUPERVISOR_AGENT_PROTOCOL_H

#include "base/codec.h"

typedef enum {
    KL_AGENT_MESSAGE_BEAT = '.', /* Either side sends this heartbeat. */

    /* ---- The setup, which the supervisor sends first ---- */
    /* After `number` milliseconds of silence, the agent kills its processes and exits. */
    KL_AGENT_MESSAGE_PATIENCE = 't',
    KL_AGENT_MESSAGE_ENTER = 'd',  /* `text` is the working directory. */
    KL_AGENT_MESSAGE_CHANGE = 'e', /* `text` is a change to the environment, as in kl_process_options. */
    /* `text` is the next word of the command for the role `number`. An empty first word stands for Kilter
     * itself. */
    KL_AGENT_MESSAGE_WORD = 'w',
    KL_AGENT_MESSAGE_GPU = 'g',   /* `number` is a GPU that workers may use. */
    KL_AGENT_MESSAGE_NEED = 'n',  /* `text` is a file that must be readable. */
    KL_AGENT_MESSAGE_REACH = 'r', /* `text` is an address that must answer. */
    /* This ends the setup. `text` is the job's folder, in which the agent must make the mark file named by
     * `launch`. */
    KL_AGENT_MESSAGE_JOIN = 'j',

    /* ---- Orders about the process that `launch` names ---- */
    KL_AGENT_MESSAGE_START = 's',        /* `number` is its role. */
    KL_AGENT_MESSAGE_SIGNAL = 'k',       /* `number` is the signal. */
    KL_AGENT_MESSAGE_SIGNAL_GROUP = 'p', /* The same, for its whole process group. */
    /* The same, but a worker that has finished is reported and not signalled. The signal may be 0. */
    KL_AGENT_MESSAGE_SIGNAL_UNFINISHED = 'u',

    /* ---- From the agent ---- */
    KL_AGENT_MESSAGE_HELLO = 'H', /* `text` is "VERSION ADDRESS NAME". Without ssh the address is "-". */
    KL_AGENT_MESSAGE_READY = 'R', /* The host can meet the setup. */
    /* `text` says why the setup cannot be met or, if `launch` is set, why that process cannot start. */
    KL_AGENT_MESSAGE_REFUSAL = 'N',
    KL_AGENT_MESSAGE_STARTED = 'S', /* `number` is the process's pid. */
    /* `number` is the signal that has stopped it, or 0 once it continues. */
    KL_AGENT_MESSAGE_FROZEN = 'F',
    KL_AGENT_MESSAGE_FINISHED = 'D', /* The worker has left its finish mark. */
    KL_AGENT_MESSAGE_OUTPUT = 'O',   /* `text` is a line of the stream `number`. */
    KL_AGENT_MESSAGE_EXITED = 'X',   /* `number` is its status, as waitpid gives it. */
} kl_agent_message_kind;

enum { KL_AGENT_MESSAGE_BEAT_MS = 200, KL_AGENT_MESSAGE_MOST_OUTPUT = 1 << 15 };

typedef struct {
    kl_agent_message_kind kind;
    uint64_t launch;
    uint32_t number;
    kl_span text;
} kl_agent_message;

/* Messages to the agent end in a NUL, so that words may hold anything else. Messages from it are lines, among
 * which a login script may print its own. */
enum { KL_AGENT_MESSAGE_DOWN = '\0', KL_AGENT_MESSAGE_UP = '\n' };
void kl_agent_message_put(kl_buf *outbox, const kl_agent_message *message, char end);
/* `bytes` excludes the terminator, and the message borrows its text from them. Returns false if they are no
 * message. */
bool kl_agent_message_parse(kl_span bytes, kl_agent_message *out);
/* Writes as much as `fd` takes; it must be non-blocking. Returns false if nobody reads it any more, or if a
 * message was lost for lack of memory. */
bool kl_agent_messages_flush(kl_buf *outbox, int fd);

/* The file by which an agent shows that it shares the job's folder. */
#define KL_MARK_PATH "%s/logs/mark-%016llx"

#endif
