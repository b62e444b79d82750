#include "proto/master_query.h"

#include <errno.h>

#include "base/clock.h"
#include "base/json.h"
#include "net/loop.h"

typedef struct {
    kl_machine machine;
    json_t *status;
    int cause;
} query_state;

static void on_receive(kl_machine *machine, kl_conn *conn, const kl_frame *frame) {
    (void)conn;
    query_state *query = (query_state *)machine;
    kl_message answer;
    if (query->status) return;
    if (kl_message_read(frame->head, &answer) && answer.type == KL_REPORT)
        query->status = json_loads(answer.report, 0, NULL);
    if (!query->status) query->cause = EPROTO;
}

static void on_closed(kl_machine *machine, kl_conn *conn, int cause) {
    (void)conn;
    ((query_state *)machine)->cause = cause;
}

kl_code kl_ask(const kl_access *access, const char *address, uint64_t master_id, const kl_message *question,
               uint32_t timeout_ms, json_t **status, kl_error *err) {
    query_state query = {.machine = {.receive = on_receive, .closed = on_closed}};
    kl_loop *loop;
    *status = NULL;
    if (kl_loop_open(NULL, &loop, err)) return err->code;
    kl_loop_set_access(loop, access);
    kl_io *io = kl_loop_io(loop);
    kl_conn *conn = io->connect(io, address);
    if (conn) kl_send(io, conn, question, NULL);
    for (uint64_t end_ms = kl_now_ms() + timeout_ms; !query.status && !query.cause && kl_now_ms() < end_ms;)
        kl_loop_turn(loop, &query.machine);
    kl_loop_close(loop);

    if (query.status && kl_json_get_id(json_object_get(query.status, "master"), "id") == master_id) {
        *status = query.status;
        return KL_OK;
    }
    if (kl_access_is_refusal(query.cause, err)) return kl_wrap(err, "the master at %s", address);
    bool gone = query.status || query.cause == ECONNREFUSED || query.cause == ECONNRESET ||
                query.cause == EPROTO || query.cause == ESTALE;
    json_decref(query.status);
    return kl_fail(err, gone ? KL_ENOTFOUND : KL_EUNAVAILABLE, 0, "the master at %s %s", address,
                   gone ? "is gone" : "does not answer");
}
