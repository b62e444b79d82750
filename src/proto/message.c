#include "proto/message.h"

#include "job/sampler.h"

const char *kl_role_name(kl_role role) {
    return role == KL_WORKER ? "worker" : role == KL_PSERVER ? "pserver" : "master";
}

static void hello_codec(kl_codec *c, kl_hello *hello) {
    kl_codec_up_to(c, &hello->role, KL_PSERVER);
    kl_codec_u64(c, &hello->id);
    kl_codec_u64(c, &hello->launch);
    kl_codec_u32(c, &hello->pid);
    kl_codec_text(c, &hello->host);
    kl_codec_text(c, &hello->address);
    kl_codec_u64(c, &hello->host_worker);
    kl_codec_text(c, &hello->build);
    kl_codec_text(c, &hello->spec);
    kl_codec_u64(c, &hello->job_id);
    kl_codec_up_to(c, &hello->term, INT32_MAX);
    kl_codec_u64(c, &hello->master_id);
    kl_codec_bool(c, &hello->leaving);
}

static void outcome_codec(kl_codec *c, kl_outcome *outcome) {
    kl_codec_up_to(c, &outcome->code, KL_EDRAINED);
    kl_codec_text(c, &outcome->text);
}

static void lease_codec(kl_codec *c, kl_lease *lease) {
    kl_codec_up_to(c, &lease->work, KL_WORK_KINDS - 1);
    kl_codec_i64(c, &lease->step);
    kl_codec_i64(c, &lease->version);
    kl_codec_u32(c, &lease->revision);
    kl_attempt_codec(c, &lease->attempt);
    kl_codec_u64(c, &lease->floor);
    kl_codec_span(c, &lease->live);
    kl_codec_bool(c, &lease->checkpointed);
    kl_codec_up_to(c, &lease->proof, KL_ONLY_DIGEST);
    kl_codec_u32(c, &lease->stride);
    kl_codec_bool(c, &lease->sampled);
    if (c->in && (lease->step < 0 || lease->step >= UINT32_MAX)) c->in->failed = true;
}

static void position_codec(kl_codec *c, kl_position *position) {
    kl_codec_up_to(c, &position->wait, KL_WAITS_BETWEEN_STEPS);
    kl_codec_u64(c, &position->commit_hash);
    kl_codec_u64(c, &position->taken_bytes);
    kl_codec_i64(c, &position->step);
    kl_codec_bool(c, &position->stops);
    kl_codec_bool(c, &position->has_strayed);
    kl_codec_u64(c, &position->blamed);
    kl_codec_span(c, &position->values);
    kl_codec_span(c, &position->digests);
}

static void fields_codec(kl_codec *c, kl_message *m) {
    kl_codec_u64(c, &m->generation);
    switch (m->type) {
    case KL_FENCE:
    case KL_LEAVE:
    case KL_HOST:
    case KL_QUERY: break;
    case KL_STANDBY:
    case KL_HELLO: hello_codec(c, &m->hello); break;
    case KL_SCALE:
        kl_codec_u32(c, &m->size.workers);
        kl_codec_u32(c, &m->size.servers);
        break;
    case KL_WELCOME:
        kl_codec_u64(c, &m->welcome.master_id);
        kl_codec_u32(c, &m->welcome.timeout_ms);
        break;
    case KL_HEARTBEAT:
        kl_codec_f64(c, &m->usage.cores);
        kl_codec_u64(c, &m->usage.memory_bytes);
        kl_codec_u64(c, &m->id);
        break;
    case KL_PREEMPTED:
    case KL_CRASHED: kl_codec_u64(c, &m->id); break;
    case KL_END:
    case KL_ABORT:
    case KL_COPIED:
    case KL_INSTALLED: outcome_codec(c, &m->outcome); break;
    case KL_STATE:
        kl_codec_u64(c, &m->state.installed);
        kl_codec_span(c, &m->state.map);
        kl_codec_span(c, &m->state.chain);
        kl_codec_span(c, &m->state.held);
        break;
    case KL_COPY:
        kl_codec_text(c, &m->copy.spec);
        kl_codec_span(c, &m->copy.from);
        kl_codec_span(c, &m->copy.to);
        kl_codec_span(c, &m->copy.chain);
        break;
    case KL_INSTALL:
        kl_codec_up_to(c, &m->install.mode, KL_EMPTY);
        kl_codec_text(c, &m->install.spec);
        kl_codec_text(c, &m->install.checkpoint);
        kl_codec_span(c, &m->install.map);
        kl_codec_span(c, &m->install.chain);
        break;
    case KL_MEASURE:
    case KL_NORMS:
    case KL_COMMIT:
    case KL_MAP: kl_codec_span(c, &m->bytes); break;
    case KL_SAVE:
        kl_codec_text(c, &m->save.name);
        kl_codec_i64(c, &m->save.since);
        break;
    case KL_SAVED:
        outcome_codec(c, &m->outcome);
        kl_codec_text(c, &m->saved.name);
        kl_codec_u64(c, &m->saved.file_bytes);
        kl_codec_span(c, &m->saved.extents);
        break;
    case KL_LEASE: lease_codec(c, &m->lease); break;
    case KL_DONE:
        kl_codec_u64(c, &m->done.attempt);
        kl_codec_bool(c, &m->done.is_finite);
        kl_codec_f64(c, &m->done.squares);
        kl_codec_span(c, &m->done.slots);
        kl_codec_span(c, &m->done.optimizers);
        kl_codec_u64(c, &m->done.digest);
        kl_codec_up_to(c, &m->done.trained, KL_MAX_SLOTS);
        kl_codec_u64(c, &m->done.times.pull);
        kl_codec_u64(c, &m->done.times.compute);
        kl_codec_u64(c, &m->done.times.push);
        kl_codec_span(c, &m->done.keys);
        kl_codec_span(c, &m->done.digests);
        break;
    case KL_PROGRESS:
        kl_codec_span(c, &m->progress.commit);
        kl_codec_span(c, &m->progress.values);
        kl_codec_bool(c, &m->progress.runs_call);
        kl_codec_bool(c, &m->progress.wants_digests);
        kl_codec_bool(c, &m->progress.checkpointed);
        break;
    case KL_POSITION: position_codec(c, &m->position); break;
    case KL_FAILED:
        kl_codec_u64(c, &m->failed.attempt);
        kl_codec_u64(c, &m->failed.blamed);
        break;
    case KL_ATTACH:
        kl_codec_u64(c, &m->attach.job_id);
        kl_codec_u64(c, &m->attach.server_id);
        break;
    case KL_PULL:
    case KL_LOOKUP:
    case KL_FETCH:
        kl_codec_i64(c, &m->request.version);
        kl_codec_u32(c, &m->request.revision);
        kl_codec_i64(c, &m->request.held);
        kl_codec_u64(c, &m->request.near);
        kl_codec_span(c, &m->request.sections);
        break;
    case KL_PUSH:
        lease_codec(c, &m->request.lease);
        kl_codec_span(c, &m->request.sections);
        break;
    case KL_REPLY:
        kl_codec_up_to(c, &m->reply.verdict, KL_FULL);
        kl_codec_span(c, &m->reply.sections);
        break;
    case KL_REPORT: kl_codec_text(c, &m->report); break;
    }
}

void kl_message_write(kl_buf *out, const kl_message *message) {
    kl_write_u8(out, (uint8_t)message->type);
    fields_codec(&(kl_codec){.out = out}, (kl_message *)message);
}

bool kl_message_read(kl_span head, kl_message *message) {
    kl_reader in = kl_reader_of(head);
    uint8_t type = kl_read_u8(&in);
    if (type > KL_REPORT) return false;
    *message = (kl_message){.type = (kl_message_type)type};
    fields_codec(&(kl_codec){.in = &in}, message);
    return !in.failed && !in.left;
}

void kl_send(kl_io *io, kl_conn *conn, const kl_message *message, const kl_pieces *body) {
    kl_buf head = {0};
    kl_message_write(&head, message);
    io->send(io, conn, head.failed ? (kl_span){(const uint8_t *)"", 1} : kl_span_of(&head), body);
    kl_buf_free(&head);
}

void kl_section_write(kl_buf *out, kl_section section) {
    kl_write_u32(out, section.partition);
    kl_write_u32(out, section.rows);
}

bool kl_section_read(kl_reader *in, kl_section *section) {
    if (!in->left) return false;
    section->partition = kl_read_u32(in);
    section->rows = kl_read_u32(in);
    return !in->failed;
}
