#include "support/master_fixture.h"

#include <stdlib.h>

#include "support/check.h"

static void on_send(kl_io *io, kl_conn *conn, kl_span head, const kl_pieces *body) {
    (void)body;
    master_fixture *f = (master_fixture *)io;
    assert_true(f->sent_count < FIXTURE_MESSAGES);
    f->sent[f->sent_count].to = conn->tag;
    assert_true(kl_message_read(head, &f->sent[f->sent_count++].message));
}

static void on_start(kl_io *io, kl_io_task *task) {
    task->busy = true;
    ((master_fixture *)io)->task = task;
}

static kl_spec *declare(kl_job job) {
    kl_error err;
    kl_spec *spec;
    job.records = job.records ? job.records : 800;
    job.batch_size = job.batch_size ? job.batch_size : 8;
    job.epochs = job.epochs ? job.epochs : 1;
    assert_ok(kl_spec_new(&job, &spec, &err));
    assert_ok(kl_spec_add_tensor(spec, &(kl_tensor){.name = "w", .role = KL_BUFFER, .rank = 1, .shape = {8}},
                                 &err));
    assert_ok(kl_spec_seal(spec, &err));
    return spec;
}

master_fixture *fixture_open(kl_job job) {
    master_fixture *f = sim_allocate(sizeof *f);
    kl_context *ctx = &f->ctx;
    f->io = (kl_io){.now_us = 1, .wall_us = 1, .send = on_send, .start = on_start};
    f->generation = kl_generation_first(1) + 1;
    sim_storage_init(&f->store, "job");
    *ctx = (kl_context){.io = &f->io,
                        .config = {{.id = 9, .job_id = 7, .term = 1, .address = "here"},
                                   "job",
                                   "",
                                   .policy = {.replicas = 1, .timeout_ms = FIXTURE_TIMEOUT_MS}},
                        .spec = declare(job),
                        .members = {.io = &f->io, .config = &ctx->config},
                        .generation = &f->generation,
                        .map = &f->map,
                        .step = &f->scheduler.step,
                        .commit = &f->commit,
                        .commit_bytes = &f->commit_bytes,
                        .call_values = &f->call_values,
                        .checkpoint = &f->checkpoint};
    ctx->catalog = (kl_catalog){.job_id = 7, .spec = ctx->spec};
    assert_true(kl_run_log_open(&ctx->log, &f->io, &ctx->config, NULL, false));
    f->poison.ctx = f->stragglers.ctx = ctx;
    f->scheduler = (kl_scheduler){.ctx = ctx, .poison = &f->poison, .stragglers = &f->stragglers};
    for (uint32_t lane = 0; job.async && lane < job.slots; lane++) sim_push(&f->commit.cursors, 0);
    return f;
}

void fixture_close(master_fixture *f) {
    kl_scheduler_free(&f->scheduler);
    kl_poison_free(&f->poison);
    kl_commit_free(&f->commit);
    kl_buf_free(&f->commit_bytes);
    kl_map_free(&f->map);
    kl_run_log_free(&f->ctx.log);
    kl_members_free(&f->ctx.members);
    kl_spec_free(f->ctx.spec);
    sim_storage_free(&f->store);
    free(f);
}

kl_member *fixture_join(master_fixture *f, kl_role role) {
    assert_true(f->joined < FIXTURE_MEMBERS);
    uint32_t id = (uint32_t)++f->joined;
    kl_hello hello = {
        .role = role, .id = id, .launch = id, .pid = id, .host = "", .address = "", .build = ""};
    kl_member *member = kl_members_add(&f->ctx.members, &f->conns[id - 1], &hello);
    assert_non_null(member);
    if (role == KL_WORKER) member->tally = kl_run_log_add_worker(&f->ctx.log, &hello);
    return member;
}

void fixture_kill(master_fixture *f, kl_member *worker) {
    worker->hung_up = true;
    kl_members_remove(&f->ctx.members, worker);
    kl_scheduler_on_lost_worker(&f->scheduler, worker);
    kl_member_free(worker);
}

void fixture_begin_step(master_fixture *f) {
    kl_scheduler_cancel(&f->scheduler);
    kl_scheduler_begin(&f->scheduler, (kl_step_plan){KL_TRAIN, f->ctx.commit->step + 1, .stride = 1});
    kl_scheduler_lease(&f->scheduler);
}

bool fixture_finish(master_fixture *f, const fixture_message *lease) {
    kl_member *worker = kl_members_find(&f->ctx.members, lease->to->id);
    kl_attempt attempt = lease->message.lease.attempt;
    kl_buf slots = {0};
    for (uint32_t s = 0; s < attempt.count; s++) {
        uint64_t step = (uint64_t)KL_MAX(lease->message.lease.step, 1);
        uint32_t records = kl_sampler_place(&f->ctx.spec->job, step, 1, attempt.first + s).count;
        kl_write_f64(&slots, 1);
        kl_write_f64(&slots, 0);
        kl_write_f64(&slots, records);
        kl_write_u32(&slots, records);
        kl_metrics_codec(&(kl_codec){.out = &slots}, &(kl_metrics){0});
    }
    assert_true(kl_scheduler_on_answer(worker));
    kl_granted *granted = kl_scheduler_find(&f->scheduler, worker, lease->message.generation, attempt.number);
    kl_message done = {KL_DONE, .done = {.is_finite = true, .slots = kl_span_of(&slots)}};
    if (granted) assert_true(kl_scheduler_accept(&f->scheduler, granted, &done));
    kl_buf_free(&slots);
    return granted != NULL;
}

void fixture_run_task(master_fixture *f) {
    assert_true(f->task && f->task->busy);
    f->task->run(f->task, &f->store.storage);
    f->task->busy = false;
}
