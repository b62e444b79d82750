#include "pserver/requests.h"

#include <stdlib.h>

#include "base/shm.h"
#include "job/saved_state.h"
#include "proto/rule_switches.h"
#include "pserver/decompress_gradients.h"
#include "pserver/transfer.h"

/* After step 0, this limits the rows in one request or reply. */
#define MAX_ROWS_BYTES ((uint64_t)4 << 30)

/* A session is the connection of a worker, or of another server. It has one request open at a time. */
typedef struct kl_session {
    kl_conn *conn;
    kl_buf head;    /* The head of a request that waits for its version, or else empty. */
    kl_pieces body; /* The session holds a reference to the pieces' single owner. */
    uint64_t body_bytes;
    kl_reply_status status; /* Why the request was refused, if its body is being skipped. */
} kl_session;

typedef struct kl_shard_lookup {
    const kl_table *table;
    const uint64_t *keys;
    size_t count;
    float *rows;
} kl_shard_lookup;

static void end_request(kl_session *session) {
    if (session->body.count) kl_blob_release(session->body.at[0].owner);
    session->body.count = session->body_bytes = session->head.size = 0;
    session->status = KL_SERVED;
}

void kl_requests_end_session(kl_pserver *s, kl_session *session) {
    for (size_t i = 0; i < s->sessions.count; i++) {
        if (s->sessions.at[i] != session) continue;
        s->sessions.at[i] = s->sessions.at[--s->sessions.count];
        break;
    }
    end_request(session);
    kl_buf_free(&session->head);
    free(session->body.at);
    free(session);
}

static void hang_up(kl_pserver *s, kl_conn *conn) {
    kl_pserver_check_memory(s);
    if (conn->tag) kl_requests_end_session(s, conn->tag);
    s->io->close(s->io, conn);
}

static bool attach(kl_pserver *s, kl_conn *conn, const kl_message *message) {
    if (message->type != KL_ATTACH || message->attach.job_id != s->link.hello.job_id ||
        message->attach.server_id != s->config.hello.id)
        return false;
    kl_session *session = calloc(1, sizeof *session);
    if (!session || !kl_list_push(&s->sessions, session)) {
        kl_count_failed_allocation();
        free(session);
        return false;
    }
    session->conn = conn;
    conn->tag = session;
    return true;
}

static int64_t version_of(const kl_message *request) {
    return request->type == KL_PUSH ? request->request.lease.version : request->request.version;
}

/* Compares the version that a request is for with the server's. Amendments count only if the workers run the
 * update, since otherwise they change no partition. */
static int compare_versions(const kl_pserver *s, const kl_message *request) {
    bool amends = s->spec->job.worker_updates && kl_obeys(s->io, KL_RULE_REVISION);
    uint32_t revision =
        request->type == KL_PUSH ? request->request.lease.revision : request->request.revision;
    int order = KL_COMPARE(version_of(request), s->commit.step);
    return order || !amends ? order : KL_COMPARE(revision, s->commit.revision);
}

/* A FETCH accepts any later version. So does every request in async mode, except the push of step 0. */
static bool is_stale(const kl_pserver *s, const kl_message *request) {
    if (!kl_pserver_is_serving(s) || request->generation != s->installed) return true;
    return compare_versions(s, request) < 0 && request->type != KL_FETCH &&
           (!s->spec->job.async || version_of(request) == KL_NO_VERSION);
}

static uint64_t largest_body(const kl_spec *spec) {
    uint64_t size = MAX_ROWS_BYTES + 8 * spec->partitions.count;
    if (spec->job.worker_updates) size += kl_state_limit(spec);
    for (size_t t = 0; t < spec->tensors.count; t++) size += spec->tensors.at[t].size_bytes;
    for (size_t t = 0; t < spec->tables.count; t++)
        size += spec->tables.at[t].declared.rows * (12 + 4 * (uint64_t)spec->tables.at[t].declared.width);
    return size;
}

/* Decides whether to serve a request. The server limits the memory of gradients that wait for a commit, but
 * at the limit it refuses only a second gradient for a slot, so a step can always finish. */
static kl_reply_status admit(kl_pserver *s, const kl_message *request, uint64_t body_bytes) {
    if (is_stale(s, request)) return KL_STALE;
    /* An early push must not prune: its lease may omit attempts whose commits have yet to arrive here. */
    if (request->type != KL_PUSH || compare_versions(s, request) > 0) return KL_SERVED;
    if (kl_obeys(s->io, KL_RULE_LIVE_LIST))
        kl_staging_prune(&s->stage, request->generation, &request->request.lease);
    bool over = s->stage.bytes + body_bytes > s->config.staging_bytes;
    return over && kl_staging_overlaps(&s->stage, request->generation, &request->request.lease) ? KL_FULL
                                                                                                : KL_SERVED;
}

/* A push from this host stays in the worker's shared memory, and is summed there with no copy. */
static bool borrow_body(kl_session *session, const kl_pieces *lent) {
    if (!kl_list_reserve(&session->body, lent->count)) return false;
    for (size_t i = 0; i < lent->count; i++) session->body.at[session->body.count++] = lent->at[i];
    kl_blob_keep(lent->at[0].owner);
    return true;
}

static bool make_room(kl_pserver *s, kl_session *session, kl_message_type type, kl_pieces *into) {
    uint64_t size = session->body_bytes;
    kl_blob *body = type == KL_PUSH ? kl_staging_allocate(&s->stage, size) : kl_blob_new(size);
    if (body && kl_pieces_add(&session->body, body->data, size, body))
        return kl_pieces_add(into, body->data, size, NULL);
    kl_blob_release(body);
    return false;
}

void kl_requests_place(kl_pserver *s, kl_conn *conn, const kl_frame *frame, kl_pieces *into) {
    kl_session *session = conn->tag;
    kl_message request;
    if (!session || session->head.size || !kl_message_read(frame->head, &request) ||
        (request.type != KL_PUSH && request.type != KL_LOOKUP)) {
        hang_up(s, conn);
        return;
    }
    session->status = admit(s, &request, frame->body_bytes);
    if (session->status != KL_SERVED) return;
    session->body_bytes = frame->body_bytes;
    bool lent = frame->lent && request.type == KL_PUSH;
    if ((frame->body_bytes > MAX_ROWS_BYTES && frame->body_bytes > largest_body(s->spec)) ||
        !(lent ? borrow_body(session, frame->lent) : make_room(s, session, request.type, into)))
        hang_up(s, conn);
}

/* Workers that run the update have their own weights, and ask for a snapshot's by name. */
static bool is_news(const kl_pserver *s, const kl_part *part, int64_t held) {
    const kl_tensor *tensor = &s->spec->tensors.at[part->partition->owner].declared;
    if (part->changed <= held || !s->spec->job.worker_updates) return part->changed > held;
    return kl_tensor_is_reduced(tensor) ? kl_part_has_gradient(part, &s->commit) : tensor->role == KL_BUFFER;
}

/* Builds the reply to a pull: the dense partitions that it lists or that have changed, if the worker reads
 * them from this server and not from a replica. */
static bool gather_values(kl_pserver *s, const kl_message *pull) {
    kl_reader in = kl_reader_of(pull->request.sections);
    kl_section listed;
    bool has_listed = kl_section_read(&in, &listed);
    for (uint32_t p = 0; p < s->spec->dense_partitions; p++) {
        const kl_part *part = &s->parts[p];
        bool is_listed = has_listed && listed.partition == p;
        if (is_listed) has_listed = kl_section_read(&in, &listed);
        if (!part->spec || !(is_listed || is_news(s, part, pull->request.held)) ||
            kl_map_reader(&s->map, p, pull->request.near) != s->position)
            continue;
        bool is_in_model = kl_tensor_is_in_model(&s->spec->tensors.at[part->partition->owner].declared);
        uint32_t size = is_in_model ? part->partition->size_bytes : (uint32_t)part->values->size;
        kl_section_write(&s->sections, (kl_section){p, size});
        if (!kl_pieces_add(&s->pieces, part->values->data, size, part->values)) return false;
    }
    return !s->sections.failed;
}

static uint32_t width_of(const kl_pserver *s, uint32_t partition) {
    return s->spec->tables.at[s->spec->partitions.at[partition].owner].declared.width;
}

/* Returns the size of the reply to a lookup, or 0 if the lookup is invalid. */
static uint64_t measure_lookup(const kl_pserver *s, const kl_session *session, kl_span sections) {
    kl_reader in = kl_reader_of(sections);
    uint64_t keys = 0, size = 0;
    for (kl_section section; kl_section_read(&in, &section) && size <= MAX_ROWS_BYTES; keys += section.rows) {
        if (section.partition >= s->spec->partitions.count || !s->parts[section.partition].table) return 0;
        size += (uint64_t)section.rows * width_of(s, section.partition) * sizeof(float);
    }
    return !in.failed && size <= MAX_ROWS_BYTES && keys * sizeof(uint64_t) == session->body_bytes ? size : 0;
}

static void look_up_shard(void *context, uint32_t item, uint32_t thread_index) {
    (void)thread_index;
    const kl_shard_lookup *lookup = (const kl_shard_lookup *)context + item;
    kl_table_lookup(lookup->table, lookup->keys, lookup->count, lookup->rows);
}

static kl_blob *look_up(kl_pserver *s, const kl_session *session, kl_span sections) {
    uint64_t size = measure_lookup(s, session, sections);
    kl_blob *reply = size ? kl_shm_blob(size) : NULL;
    if (!reply) return NULL;
    kl_reader in = kl_reader_of(sections);
    const uint64_t *keys = session->body.at[0].data;
    float *rows = (float *)reply->data;
    s->lookups.count = 0;
    for (kl_section section; kl_section_read(&in, &section); keys += section.rows) {
        if (!kl_list_push(&s->lookups,
                          (kl_shard_lookup){s->parts[section.partition].table, keys, section.rows, rows})) {
            kl_blob_release(reply);
            return NULL;
        }
        rows += (size_t)section.rows * width_of(s, section.partition);
    }
    uint64_t bytes = size + session->body_bytes / sizeof *keys * KL_TABLE_FIND_BYTES;
    kl_thread_pool_for(s->io->thread_pool, (uint32_t)s->lookups.count, bytes, look_up_shard, s->lookups.at);
    return reply;
}

/* Answers the request, or returns false if it must wait for its version. An invalid request frees the
 * session. */
static bool answer(kl_pserver *s, kl_session *session, const kl_message *request) {
    kl_reply_status status = session->status ? session->status : admit(s, request, session->body_bytes);
    bool waits = request->type >= KL_PUSH || kl_obeys(s->io, KL_RULE_WAIT);
    if (status == KL_SERVED && waits && compare_versions(s, request) > 0) return false;

    kl_blob *rows = NULL;
    bool valid = true;
    s->sections.size = s->pieces.count = 0;
    if (status == KL_SERVED && request->type == KL_PULL) {
        valid = gather_values(s, request);
    } else if (status == KL_SERVED && request->type == KL_FETCH) {
        valid = kl_transfer_send(s, request->request.sections, &s->sections);
    } else if (status == KL_SERVED && request->type == KL_LOOKUP) {
        rows = look_up(s, session, request->request.sections);
        valid = rows && kl_pieces_add(&s->pieces, rows->data, rows->size, rows);
    } else if (status == KL_SERVED) {
        valid = kl_decompress_push(&s->stage, s->spec, request, &session->body) &&
                kl_staging_add(&s->stage, s->spec, s->parts, request, &session->body);
    }
    end_request(session);
    kl_message reply = {KL_REPLY, request->generation, .reply = {status, kl_span_of(&s->sections)}};
    if (valid)
        kl_send(s->io, session->conn, &reply, &s->pieces);
    else
        hang_up(s, session->conn);
    kl_blob_release(rows);
    return true;
}

void kl_requests_receive(kl_pserver *s, kl_conn *conn, const kl_frame *frame) {
    kl_session *session = conn->tag;
    kl_message request;
    bool valid = kl_message_read(frame->head, &request);
    if (valid && !session)
        valid = attach(s, conn, &request);
    else if (valid)
        valid = !session->head.size && request.type >= KL_PULL && request.type <= KL_FETCH &&
                (answer(s, session, &request) || kl_buf_assign(&session->head, frame->head));
    if (!valid) hang_up(s, conn);
}

void kl_requests_serve_waiting(kl_pserver *s) {
    s->failed_allocations = kl_failed_allocations();
    for (size_t i = s->sessions.count; i--;) {
        kl_session *session = s->sessions.at[i];
        kl_message request;
        if (session->head.size && kl_message_read(kl_span_of(&session->head), &request))
            answer(s, session, &request);
    }
}
