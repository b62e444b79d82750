#include "compat/capi/pserver_requests.h"

#include <stdlib.h>

#include "net/job_secret.h"
#include "proto/master_link.h"

enum { ASK_AGAIN_US = KL_TICK_US, REDIAL_US = 100000 };

static void retry_later(kl_pserver_calls *calls, kl_pserver_call *call, uint64_t delay_us) {
    call->sent = false;
    call->retry_us = calls->io->now_us + delay_us;
}

static void hang_up(kl_pserver_calls *calls, kl_pserver_call *call) {
    calls->io->close(calls->io, call->conn);
    call->conn = NULL;
    retry_later(calls, call, REDIAL_US);
}

static void settle(kl_pserver_calls *calls, kl_pserver_call *call) {
    call->open = call->sent = false;
    calls->open_count--;
}

static void on_closed(kl_machine *machine, kl_conn *conn, int cause) {
    kl_pserver_call *call = conn->tag;
    call->conn = NULL;
    if (!call->open) return;
    if (kl_access_is_refusal(cause, &call->outcome)) {
        settle((kl_pserver_calls *)machine, call);
        return;
    }
    kl_error_set(&call->outcome, KL_EUNAVAILABLE, cause, "the connection failed");
    retry_later((kl_pserver_calls *)machine, call, REDIAL_US);
}

/* Returns false if the frame was malformed, and the connection has been closed. */
static bool accept_frame(kl_pserver_calls *calls, kl_pserver_call *call, const kl_frame *frame,
                         kl_paddle_answer *answer) {
    if (call->sent && kl_paddle_answer_read(frame, answer)) {
        bool has_values = calls->verb == KL_PADDLE_GET && !answer->code;
        if (frame->body_bytes == (has_values ? kl_pieces_size(&call->body) : 0)) return true;
    }
    if (call->open) kl_error_set(&call->outcome, KL_EUNAVAILABLE, 0, "it does not answer as a pserver does");
    hang_up(calls, call);
    return false;
}

static void on_place(kl_machine *machine, kl_conn *conn, const kl_frame *frame, kl_pieces *into) {
    kl_pserver_call *call = conn->tag;
    kl_paddle_answer answer;
    if (!accept_frame((kl_pserver_calls *)machine, call, frame, &answer)) return;
    for (size_t i = 0; i < call->body.count; i++) {
        if (kl_list_push(into, call->body.at[i])) continue;
        (void)kl_fail_memory(&call->outcome);
        hang_up((kl_pserver_calls *)machine, call);
        return;
    }
}

static void on_receive(kl_machine *machine, kl_conn *conn, const kl_frame *frame) {
    kl_pserver_calls *calls = (kl_pserver_calls *)machine;
    kl_pserver_call *call = conn->tag;
    kl_paddle_answer answer;
    if (!accept_frame(calls, call, frame, &answer)) return;
    call->outcome.code = KL_OK;
    if (answer.code) kl_error_set(&call->outcome, (kl_code)answer.code, 0, "%s", answer.text);
    if (answer.code == KL_EAGAIN) {
        retry_later(calls, call, ASK_AGAIN_US);
    } else if (answer.code == KL_EUNAVAILABLE || (answer.code == KL_ECONFLICT && calls->addresses_change)) {
        hang_up(calls, call);
    } else {
        if (!kl_buf_assign(&call->elements, answer.elements)) (void)kl_fail_memory(&call->outcome);
        if (answer.lineage || (calls->verb == KL_PADDLE_STATUS && !answer.code))
            call->lineage = answer.lineage;
        settle(calls, call);
    }
}

static void on_tick(kl_machine *machine) {
    kl_pserver_calls *calls = (kl_pserver_calls *)machine;
    for (kl_pserver_call *call = calls->at; call < calls->at + calls->count; call++) {
        if (!call->sent) continue;
        uint64_t silent_us = calls->io->now_us - KL_MAX(call->sent_us, call->conn->moved_us);
        if (silent_us < (uint64_t)KL_DEFAULT_TIMEOUT_MS * 1000) continue;
        kl_error_set(&call->outcome, KL_EUNAVAILABLE, 0, "it is silent");
        hang_up(calls, call);
    }
}

bool kl_pserver_calls_init(kl_pserver_calls *calls, kl_io *io, uint64_t client, uint32_t count) {
    *calls = (kl_pserver_calls){{on_place, on_receive, on_closed, on_tick}, .io = io, .client = client};
    calls->at = calloc(count, sizeof *calls->at);
    if (calls->at) calls->count = count;
    return calls->at;
}

void kl_pserver_calls_free(kl_pserver_calls *calls) {
    for (uint32_t i = 0; i < calls->count; i++) {
        kl_buf_free(&calls->at[i].entries);
        kl_buf_free(&calls->at[i].elements);
        free(calls->at[i].body.at);
    }
    free(calls->at);
}

void kl_pserver_calls_begin(kl_pserver_calls *calls, kl_paddle_verb verb) {
    calls->verb = verb;
    calls->sequence++;
    for (kl_pserver_call *call = calls->at; call < calls->at + calls->count; call++) {
        call->entries.size = call->body.count = call->retry_us = 0;
        call->outcome.code = KL_OK;
    }
}

void kl_pserver_calls_open(kl_pserver_calls *calls, kl_pserver_call *call) {
    calls->open_count += !call->open;
    call->open = true;
}

static bool is_due(const kl_pserver_calls *calls, const kl_pserver_call *call) {
    return call->open && !call->sent && calls->io->now_us >= call->retry_us;
}

bool kl_pserver_calls_wants_address(const kl_pserver_calls *calls, const kl_pserver_call *call) {
    return is_due(calls, call) && !call->conn;
}

void kl_pserver_calls_advance(kl_pserver_calls *calls, kl_pserver_call *call) {
    if (!is_due(calls, call)) return;
    if (!call->conn && *call->address) call->conn = calls->io->connect(calls->io, call->address);
    if (!call->conn) {
        retry_later(calls, call, REDIAL_US);
        return;
    }
    call->conn->tag = call;
    call->sent = true;
    call->sent_us = calls->io->now_us;
    kl_paddle_request request = {calls->verb,   (uint32_t)(call - calls->at), calls->client, calls->sequence,
                                 call->lineage, kl_span_of(&call->entries)};
    kl_paddle_request_send(calls->io, call->conn, request, calls->verb == KL_PADDLE_GET ? NULL : &call->body);
}
