#include "compat/pserver/server.h"

#include <stdlib.h>

#include "compat/protocol/pserver_messages.h"

enum { FIRST_RETRY_US = 1000000 };

typedef enum {
    EMPTY,
    DORMANT,    /* It was restored, but serves only once a client of the same lineage asks. */
    FIRST_SAVE, /* It is initialised, but no client is told until the first save has ended. */
    READY,
} stage;

/* An inbox receives the bodies of one connection's requests. */
typedef struct {
    kl_blob *gradients;
    kl_parameter_set offered;
    kl_error refusal; /* Unless its code is KL_OK, the request was refused and its body skipped. */
} inbox;

struct kl_standalone {
    kl_machine machine; /* This comes first, so that its pointer can be cast to the server. */
    kl_io *io;
    kl_standalone_config config;
    stage stage;
    kl_parameter_set set;
    KL_LIST(inbox *) inboxes;

    kl_io_task saving;
    kl_parameter_set snapshot;
    bool unsaved, save_is_wanted;
    uint64_t save_at_us, retry_us;
};

static void run_save(kl_io_task *io_task, kl_storage *storage) {
    (void)storage;
    const kl_standalone *s = io_task->context;
    io_task->code = s->config.save(s->config.context, &s->snapshot, &io_task->err);
}

static void end_save(kl_io_task *io_task) {
    kl_standalone *s = io_task->context;
    if (io_task->code) kl_logf(&s->config.warning, "no checkpoint was saved: %s", io_task->err.text);
    s->unsaved = io_task->code || s->snapshot.version != s->set.version;
    s->retry_us =
        io_task->code ? KL_MIN(KL_MAX(2 * s->retry_us, FIRST_RETRY_US), s->config.save_interval_us) : 0;
    s->save_at_us = s->io->now_us + (io_task->code ? s->retry_us : s->config.save_interval_us);
    s->stage = READY;
    kl_parameters_free(&s->snapshot);
}

static void begin_save(kl_standalone *s) {
    s->saving = (kl_io_task){.run = run_save, .done = end_save, .context = s};
    s->saving.code = kl_parameters_snapshot(&s->set, &s->snapshot, &s->saving.err);
    if (s->saving.code)
        end_save(&s->saving);
    else
        s->io->start(s->io, &s->saving);
}

static void on_tick(kl_machine *machine) {
    kl_standalone *s = (kl_standalone *)machine;
    bool is_due = s->save_is_wanted || (s->unsaved && s->io->now_us >= s->save_at_us);
    if (!is_due || s->saving.busy || !s->config.holds_index(s->config.context)) return;
    s->save_is_wanted = false;
    begin_save(s);
}

static void free_inbox(inbox *box) {
    kl_blob_release(box->gradients);
    kl_parameters_free(&box->offered);
    free(box);
}

static void on_closed(kl_machine *machine, kl_conn *conn, int cause) {
    (void)cause;
    kl_standalone *s = (kl_standalone *)machine;
    for (size_t i = 0; conn->tag && i < s->inboxes.count; i++) {
        if (s->inboxes.at[i] != conn->tag) continue;
        free_inbox(s->inboxes.at[i]);
        kl_list_remove(&s->inboxes, i); /* NOLINT(bugprone-sizeof-expression) */
        conn->tag = NULL;
    }
}

/* Returns NULL if the frame was malformed, and the connection has been closed. */
static inbox *accept_frame(kl_standalone *s, kl_conn *conn, const kl_frame *frame,
                           kl_paddle_request *request) {
    if (!conn->tag && kl_list_reserve(&s->inboxes, s->inboxes.count + 1)) {
        conn->tag = calloc(1, sizeof(inbox));
        if (conn->tag) s->inboxes.at[s->inboxes.count++] = conn->tag;
    }
    if (conn->tag && kl_paddle_request_read(frame, request)) return conn->tag;
    on_closed(&s->machine, conn, 0);
    s->io->close(s->io, conn);
    return NULL;
}

/* Checks that this server may carry out the request now. */
static kl_code admit(kl_standalone *s, const kl_paddle_request *request, kl_error *err) {
    if (!s->config.holds_index(s->config.context))
        return kl_fail(err, KL_EUNAVAILABLE, 0, "it does not hold its index");
    if (request->index != s->config.index)
        return kl_fail(err, KL_ECONFLICT, 0, "it has index %u: list the servers in the order of their -index",
                       s->config.index);
    if (s->stage == DORMANT && request->lineage == s->set.lineage) s->stage = READY;
    if (s->stage == FIRST_SAVE) return kl_fail(err, KL_EAGAIN, 0, "it is saving its first checkpoint");
    if (s->stage == READY || request->verb == KL_PADDLE_STATUS || request->verb == KL_PADDLE_INIT)
        return KL_OK;
    if (request->lineage)
        return kl_fail(err, KL_EFAILED, 0,
                       "it restarted without a checkpoint of this run: check its -checkpoint-path, and "
                       "restart the trainers so that one initialises it");
    return kl_fail(err, request->verb == KL_PADDLE_GET ? KL_EAGAIN : KL_EINVAL, 0,
                   "pserver not fully initialized");
}

static kl_code place_values(inbox *box, kl_span entries, kl_pieces *into, kl_error *err) {
    if (kl_parameters_define(&box->offered, entries, err)) return err->code;
    for (size_t i = 0; i < box->offered.parameters.count; i++) {
        const kl_parameter *p = &box->offered.parameters.at[i];
        if (!kl_pieces_add(into, p->values->data, p->entry.size_bytes, p->values)) return kl_fail_memory(err);
    }
    return KL_OK;
}

static kl_code place_gradients(const kl_parameter_set *set, inbox *box, kl_span entries, kl_pieces *into,
                               kl_error *err) {
    size_t size = 0;
    kl_array_header entry;
    kl_parameter *known;
    for (kl_reader in = kl_reader_of(entries); kl_array_header_read(&in, &entry);
         size += kl_gradient_room(&entry))
        if (kl_parameters_find(set, &entry, &known, err)) return err->code;
    if (!box->gradients || box->gradients->size < size) {
        kl_blob_release(box->gradients);
        box->gradients = kl_blob_new(size);
    }
    if (!box->gradients) return kl_fail_memory(err);
    uint8_t *at = box->gradients->data;
    for (kl_reader in = kl_reader_of(entries); kl_array_header_read(&in, &entry);
         at += kl_gradient_room(&entry))
        if (!kl_pieces_add(into, at, entry.size_bytes, box->gradients)) return kl_fail_memory(err);
    return KL_OK;
}

static void place(kl_standalone *s, inbox *box, const kl_paddle_request *request, kl_pieces *into) {
    kl_code rc = admit(s, request, &box->refusal);
    if (!rc && request->verb == KL_PADDLE_INIT && s->stage != READY)
        rc = place_values(box, request->entries, into, &box->refusal);
    if (!rc && request->verb == KL_PADDLE_PUSH)
        rc = place_gradients(&s->set, box, request->entries, into, &box->refusal);
    box->refusal.code = rc;
    if (rc) into->count = 0;
}

static void on_place(kl_machine *machine, kl_conn *conn, const kl_frame *frame, kl_pieces *into) {
    kl_standalone *s = (kl_standalone *)machine;
    kl_paddle_request request;
    inbox *box = accept_frame(s, conn, frame, &request);
    if (box) place(s, box, &request, into);
}

static void initialise(kl_standalone *s, kl_parameter_set *offered) {
    kl_parameters_free(&s->set);
    s->set = *offered;
    *offered = (kl_parameter_set){0};
    s->set.lineage = s->config.lineage;
    s->stage = FIRST_SAVE;
    s->unsaved = true;
    begin_save(s);
}

static kl_code gather(const kl_parameter_set *set, kl_span entries, kl_buf *elements, kl_pieces *body,
                      kl_error *err) {
    kl_array_header entry;
    for (kl_reader in = kl_reader_of(entries); kl_array_header_read(&in, &entry);) {
        kl_parameter *p;
        if (kl_parameters_find(set, &entry, &p, err)) return err->code;
        kl_write_u8(elements, (uint8_t)p->entry.element);
        if (elements->failed || !kl_pieces_add(body, p->values->data, entry.size_bytes, p->values))
            return kl_fail_memory(err);
    }
    return KL_OK;
}

static kl_code perform(kl_standalone *s, inbox *box, const kl_paddle_request *request, kl_buf *elements,
                       kl_pieces *body, kl_error *err) {
    /* The state may have changed while the body was arriving. */
    if (admit(s, request, err)) return err->code;
    if (request->verb == KL_PADDLE_INIT && s->stage != READY) initialise(s, &box->offered);
    if (request->verb == KL_PADDLE_GET) return gather(&s->set, request->entries, elements, body, err);
    if (request->verb != KL_PADDLE_PUSH) return KL_OK;
    if (kl_parameters_push(&s->set, request->client, request->sequence, request->entries,
                           box->gradients->data, err))
        return err->code;
    s->unsaved = true;
    return KL_OK;
}

static void on_receive(kl_machine *machine, kl_conn *conn, const kl_frame *frame) {
    kl_standalone *s = (kl_standalone *)machine;
    kl_paddle_request request;
    inbox *box = accept_frame(s, conn, frame, &request);
    if (!box) return;
    kl_pieces body = {0};
    kl_buf elements = {0};
    if (!frame->body_bytes) place(s, box, &request, &body);
    kl_code rc = box->refusal.code;
    if (!rc) rc = perform(s, box, &request, &elements, &body, &box->refusal);
    kl_paddle_answer answer = {rc, rc ? box->refusal.text : "", s->stage == READY ? s->set.lineage : 0,
                               kl_span_of(&elements)};
    kl_paddle_answer_send(s->io, conn, answer, rc ? NULL : &body);
    kl_parameters_free(&box->offered);
    kl_buf_free(&elements);
    free(body.at);
}

kl_standalone *kl_standalone_new(kl_io *io, const kl_standalone_config *config, kl_parameter_set *restored) {
    kl_standalone *s = calloc(1, sizeof *s);
    if (!s) return NULL;
    s->machine = (kl_machine){on_place, on_receive, on_closed, on_tick};
    s->io = io;
    s->config = *config;
    s->set = *restored;
    *restored = (kl_parameter_set){0};
    if (s->set.lineage) s->stage = config->restored_for_old_clients ? DORMANT : READY;
    s->save_at_us = io->now_us + config->save_interval_us;
    return s;
}

void kl_standalone_free(kl_standalone *s) {
    if (!s) return;
    for (size_t i = 0; i < s->inboxes.count; i++) free_inbox(s->inboxes.at[i]);
    free(s->inboxes.at);
    kl_parameters_free(&s->set);
    kl_parameters_free(&s->snapshot);
    free(s);
}

kl_machine *kl_standalone_machine(kl_standalone *s) { return &s->machine; }

void kl_standalone_save_soon(kl_standalone *s) { s->save_is_wanted = s->stage != EMPTY; }

const kl_parameter_set *kl_standalone_unsaved(const kl_standalone *s) { return s->unsaved ? &s->set : NULL; }
