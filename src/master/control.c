#include "master/control.h"

#include <stdio.h>
#include <string.h>

enum {
    CHECK_US = 1000000,
    BUCKET_CHECK_US = 10000000,
    REFRESH_US = 10000000, /* An unchanged record is stored this often, to show that its master is alive. */
    TAKEOVER_US = 60000000 + REFRESH_US, /* After a longer gap, the job counts as having been stopped. */
};

void kl_controller_open(kl_controller *controller, kl_io *io, kl_storage *storage,
                        const kl_master_config *config) {
    kl_control *record = &controller->record, last;
    const kl_policy *policy = &config->policy;
    kl_control_read(storage, &last, &(kl_error){0});
    controller->io = io;
    controller->took_over = last.master.id && last.state == KL_RUN_RUNNING &&
                            io->wall_us < last.master.alive_wall_us + TAKEOVER_US;
    if (controller->took_over) *record = last;
    record->state = KL_RUN_RUNNING;
    record->generation = last.generation;
    record->batches_until = last.batches_until;
    memcpy(record->batch_schedule, last.batch_schedule, sizeof last.batch_schedule);

    /* A scaled size outlasts a master, unless its successor is started with another number. */
    if (!controller->took_over || last.master.given_workers != policy->workers)
        record->workers = policy->workers;
    if (!controller->took_over || last.master.given_servers != policy->servers)
        record->servers = policy->servers;
    record->master.given_workers = policy->workers;
    record->master.given_servers = policy->servers;
    record->master.id = config->self.id;
    record->master.term = config->self.term;
    record->master.supervised = config->supervised;
    record->master.folder = kl_path_of("%s", config->folder);
    snprintf(record->master.address, sizeof record->master.address, "%s", config->self.address);
}

/* This compares with what is really stored, and so also repairs a record that was deleted, or that a deposed
 * master overwrote. A failure is left to the next check; the next checkpoint reports a failing disk. */
static void run_store(kl_io_task *task, kl_storage *storage) {
    const kl_control *wanted = task->context;
    kl_control stored;
    kl_control_read(storage, &stored, &task->err);
    bool is_fresh = wanted->master.alive_wall_us - stored.master.alive_wall_us < REFRESH_US;
    stored.master.alive_wall_us = wanted->master.alive_wall_us;
    json_t *old = kl_control_to_json(&stored), *new = kl_control_to_json(wanted);
    if (!is_fresh || !json_equal(old, new)) kl_control_write(storage, wanted, KL_PUT_DURABLE, &task->err);
    json_decref(old);
    json_decref(new);
}

static void end_store(kl_io_task *task) { (void)task; }

/* Decisions are stored at once. Times and measurements change too often for that, and wait for a check. */
static bool has_new_decision(const kl_control *now, const kl_control *before) {
    uint32_t last = now->faulty_count ? now->faulty_count - 1 : 0;
    return now->workers != before->workers || now->scale_requests != before->scale_requests ||
           now->generation != before->generation || now->faulty[last].id != before->faulty[last].id ||
           strcmp(now->strategy, before->strategy) != 0 ||
           strcmp(now->batch_schedule, before->batch_schedule) != 0;
}

void kl_controller_store(kl_controller *controller) {
    kl_io *io = controller->io;
    if (controller->task.busy) return;
    if (io->now_us < controller->due_us && !has_new_decision(&controller->record, &controller->storing))
        return;
    controller->due_us =
        io->now_us + (kl_is_bucket_url(controller->record.master.folder.text) ? BUCKET_CHECK_US : CHECK_US);
    controller->record.master.alive_wall_us = io->wall_us;
    controller->storing = controller->record;
    controller->task = (kl_io_task){.run = run_store, .done = end_store, .context = &controller->storing};
    io->start(io, &controller->task);
}

bool kl_controller_is_faulty(const kl_controller *controller, uint64_t worker_id) {
    for (uint32_t i = 0; i < controller->record.faulty_count; i++)
        if (controller->record.faulty[i].id == worker_id) return true;
    return false;
}

void kl_controller_add_faulty(kl_controller *controller, kl_faulty_worker worker) {
    kl_control *record = &controller->record;
    if (record->faulty_count == KL_MOST_FAULTY_WORKERS)
        kl_close_gap(record->faulty, record->faulty_count--, 0, sizeof worker);
    record->faulty[record->faulty_count++] = worker;
}
