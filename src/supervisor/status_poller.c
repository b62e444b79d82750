#include "supervisor/status_poller.h"

#include "base/clock.h"
#include "base/json.h"
#include "job/control.h"
#include "proto/message.h"

static uint64_t author_of(const json_t *status) {
    return kl_json_get_id(json_object_get(status, "master"), "id");
}

static void on_closed(kl_machine *machine, kl_conn *conn, int cause) {
    (void)conn, (void)cause;
    kl_status_poller *poller = (kl_status_poller *)machine;
    poller->conn = NULL;
    poller->asked_ms = 0;
}

static void hang_up(kl_status_poller *poller) {
    kl_io *io = kl_loop_io(poller->loop);
    if (poller->conn) io->close(io, poller->conn);
    on_closed(&poller->machine, NULL, 0);
}

static void on_receive(kl_machine *machine, kl_conn *conn, const kl_frame *frame) {
    (void)conn;
    kl_status_poller *poller = (kl_status_poller *)machine;
    kl_message answer;
    bool is_report = kl_message_read(frame->head, &answer) && answer.type == KL_REPORT;
    json_t *status = is_report ? json_loads(answer.report, 0, NULL) : NULL;
    if (author_of(status) == poller->master_id) {
        KL_SWAP(poller->status, status);
        poller->heard_ms = kl_now_ms();
        poller->asked_ms = 0;
    } else {
        hang_up(poller); /* Another process has taken the address of a master that died. */
    }
    json_decref(status);
}

kl_code kl_status_poller_open(kl_status_poller *poller, kl_storage *storage, uint64_t job_id, kl_error *err) {
    *poller =
        (kl_status_poller){.machine = {.receive = on_receive, .closed = on_closed},
                           .storage = storage,
                           .job_id = job_id,
                           .status = json_pack("{ss ss}", "state", "running", "waiting_for", "a master")};
    return kl_loop_open(NULL, &poller->loop, err);
}

void kl_status_poller_close(kl_status_poller *poller) {
    kl_loop_close(poller->loop);
    json_decref(poller->status);
}

/* A failure is left to the next question. If it lasts, the supervisor says that no master reports. */
static void find_master(kl_status_poller *poller) {
    kl_control control;
    kl_access access;
    kl_error ignored;
    if (kl_control_read(poller->storage, &control, &ignored)) return;
    if (control.state != KL_RUN_RUNNING || control.master.id != poller->master_id) hang_up(poller);
    if (control.state != KL_RUN_RUNNING) {
        json_decref(poller->status);
        poller->status = NULL;
        return;
    }
    if (poller->conn || !control.master.id ||
        kl_access_of_job(poller->storage->url.text, poller->job_id, false, &access, &ignored))
        return;
    kl_io *io = kl_loop_io(poller->loop);
    kl_loop_set_access(poller->loop, &access);
    poller->master_id = control.master.id;
    poller->conn = io->connect(io, control.master.address);
}

/* A master that answers is still the leader or is about to hang up, so the record is read only if it does
 * not. */
void kl_status_poller_ask(kl_status_poller *poller) {
    if (!poller->conn || poller->asked_ms) find_master(poller);
    if (!poller->conn || poller->asked_ms) return;
    poller->asked_ms = kl_now_ms();
    kl_send(kl_loop_io(poller->loop), poller->conn, &(kl_message){.type = KL_QUERY}, NULL);
}

bool kl_status_poller_collect(kl_status_poller *poller) {
    if (!poller->asked_ms) return false;
    kl_loop_wake(poller->loop); /* This keeps the turn from waiting. */
    kl_loop_turn(poller->loop, &poller->machine);
    return poller->conn && !poller->asked_ms;
}

/* The loop has no descriptor for the supervisor to wait on. The pauses double, so a prompt answer is taken
 * within a millisecond or two, and a frozen master causes only a few wake-ups. */
uint64_t kl_status_poller_due_ms(const kl_status_poller *poller, uint64_t now_ms) {
    return poller->asked_ms ? now_ms + KL_MAX(now_ms - poller->asked_ms, 1) : UINT64_MAX;
}

bool kl_status_poller_has_new_master(const kl_status_poller *poller) {
    return poller->conn && author_of(poller->status) != poller->master_id;
}
