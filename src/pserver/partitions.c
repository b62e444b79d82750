#include "pserver/partitions.h"

#include <stdio.h>
#include <stdlib.h>

#include "checkpoint/parent_load.h"
#include "job/parent.h"
#include "kernels/vector_ops.h"
#include "proto/rule_switches.h"
#include "pserver/checkpoint_writer.h"
#include "pserver/transfer.h"

static void close_parts(kl_pserver *s) {
    for (size_t p = 0; s->parts && p < s->spec->partitions.count; p++) kl_part_close(&s->parts[p]);
}

void kl_partitions_wipe(kl_pserver *s) {
    kl_transfer_end(s, false);
    kl_pserver_abandon_snapshots(s);
    kl_staging_clear(&s->stage);
    /* If a restore is still filling the partitions, end_restore closes them. */
    if (!s->restore.io_task.busy) close_parts(s);
    kl_commit_read((kl_span){0}, &s->commit);
    s->installed = s->chain.size = 0;
}

static bool fits_the_job(const kl_pserver *s, const kl_commit *commit) {
    if (commit->optimizers.count != s->spec->groups.count) return false;
    for (size_t g = 0; g < commit->optimizers.count; g++)
        if (!kl_spec_suits_group(s->spec, (uint32_t)g, &commit->optimizers.at[g])) return false;
    return true;
}

static kl_code apply_partition(void *context, uint32_t p, uint32_t thread_index, kl_error *err) {
    kl_pserver *s = context;
    kl_partition_update sum = {0};
    if (!s->parts[p].spec) return KL_OK;
    if (!s->commit.skipped && !kl_staging_sum(&s->stage, s->spec, p, &s->rooms[thread_index], &sum))
        return kl_fail_memory(err);
    return kl_part_apply(&s->parts[p], &s->commit, &sum, err);
}

/* Partitions do not depend on each other, so the number of threads cannot change the result. */
static kl_code apply(kl_pserver *s, kl_error *err) {
    uint64_t bytes = 0;
    for (size_t i = 0; i < s->stage.choice.count; i++) {
        const kl_staged *staged = s->stage.choice.at[i];
        bytes += staged->body_bytes;
        for (size_t p = 0; p < staged->parts.count; p++)
            bytes += staged->parts.at[p].change.rows.count * KL_TABLE_FIND_BYTES;
    }
    return kl_thread_pool_try(s->io->thread_pool, (uint32_t)s->spec->partitions.count, bytes, apply_partition,
                              s, err);
}

static uint64_t last_hash(const kl_pserver *s) {
    return kl_commit_hash(kl_chain_last(kl_span_of(&s->chain)));
}

bool kl_partitions_commit(kl_pserver *s, kl_span bytes) {
    kl_commit *commit = &s->commit;
    int64_t next = commit->step + 1;

    /* The parent's hash shows that the commit continues this server's own history, which an equal version
     * does not. */
    bool valid = kl_commit_read(bytes, commit) && fits_the_job(s, commit) &&
                 commit->parent_hash == last_hash(s) &&
                 commit->step == (commit->revision ? next - 1 : next + kl_commit_stride(commit) - 1);
    bool applies = !commit->revision || commit->attempts.count;
    valid = valid &&
            (!applies || kl_staging_choose(&s->stage, s->spec, commit->generation, next, &commit->attempts));
    /* A holder that lags as far as it may can also lack the amendments to its own version. */
    kl_chain_extend(&s->chain, bytes, (size_t)s->spec->job.staleness + 2);
    valid &= !s->chain.failed;
    if (!valid) kl_pserver_check_memory(s);
    if (valid && !applies) return true;
    kl_error err;
    if (valid && apply(s, &err)) {
        kl_pserver_fail_for_memory(s, &err);
        valid = false;
    }
    if (valid)
        kl_staging_committed(&s->stage, s->spec, next);
    else
        kl_partitions_wipe(s);
    return valid;
}

static double sum_of_squares(const kl_spec *spec, const kl_partition *partition,
                             const kl_partition_update *change) {
    if (partition->is_table)
        return kl_vector_sum_squares(change->rows.gradients,
                                     change->rows.count * spec->tables.at[partition->owner].declared.width);
    if (!change->dense || spec->tensors.at[partition->owner].declared.role != KL_PARAMETER) return 0;
    return kl_vector_sum_squares(change->dense, partition->size_bytes / sizeof(float));
}

void kl_partitions_measure(kl_pserver *s, const kl_message *measure) {
    kl_attempts attempts = {0};
    kl_buf norms = {0};
    kl_reader in = kl_reader_of(measure->bytes);
    kl_attempts_codec(&(kl_codec){.in = &in}, &attempts);
    bool valid = !in.failed &&
                 kl_staging_choose(&s->stage, s->spec, measure->generation, s->commit.step + 1, &attempts);
    for (uint32_t p = 0; valid && p < s->spec->partitions.count; p++) {
        if (kl_map_primary(&s->map, p) != s->position) continue;
        kl_partition_update sum;
        valid = kl_staging_sum(&s->stage, s->spec, p, s->rooms, &sum);
        if (valid) kl_write_f64(&norms, sum_of_squares(s->spec, s->parts[p].partition, &sum));
        valid &= !norms.failed;
    }
    if (valid) {
        kl_link_send(&s->link, &(kl_message){KL_NORMS, measure->generation, .bytes = kl_span_of(&norms)});
    } else {
        kl_pserver_check_memory(s);
        kl_link_drop(&s->link);
    }
    free(attempts.at);
    kl_buf_free(&norms);
}

static void report(kl_pserver *s, kl_code code, kl_error *err) {
    if (code)
        kl_partitions_wipe(s);
    else
        s->installed = s->fenced;
    kl_staging_clear(&s->stage);
    if (code == KL_ENOMEM)
        kl_pserver_fail_for_memory(s, err);
    else
        kl_link_send(&s->link,
                     &(kl_message){KL_INSTALLED, s->fenced, .outcome = {code, code ? err->text : ""}});
}

static kl_code take_map(kl_pserver *s, kl_span map, kl_error *err) {
    int position = kl_map_read(map, s->spec, &s->map) ? kl_map_find(&s->map, s->config.hello.id) : -1;
    if (position < 0) return kl_fail(err, KL_EINVAL, 0, "the master's order makes no sense");
    s->position = (uint32_t)position;
    uint32_t sharers = kl_servers_count(kl_map_on_host(&s->map, s->map.servers[position].host));
    s->budget.limit_bytes = s->config.memory_bytes / (s->config.shares_memory ? sharers : 1);
    return KL_OK;
}

/* Keeps the partitions that the new map leaves here. The server first applies any commits that it missed,
 * whose attempts it still has staged. */
static kl_code keep(kl_pserver *s, const kl_message *install, kl_error *err) {
    kl_reader missed;
    bool valid = s->installed && kl_chain_after(install->install.chain, last_hash(s), &missed);
    for (kl_span commit; valid && kl_obeys(s->io, KL_RULE_ROLL_FORWARD) && kl_chain_next(&missed, &commit);)
        valid = kl_partitions_commit(s, commit);
    if (valid && take_map(s, install->install.map, err)) return err->code;
    for (uint32_t p = 0; valid && p < s->spec->partitions.count; p++) {
        if (kl_map_holds(&s->map, s->position, p))
            valid = s->parts[p].spec;
        else
            kl_part_close(&s->parts[p]);
    }
    return valid ? KL_OK : kl_fail(err, KL_ECONFLICT, 0, "a server could not catch up");
}

/* With no checkpoint, the partitions start from the job's parent, or else empty, and step 0 fills them. */
static void run_restore(kl_io_task *io_task, kl_storage *storage) {
    kl_pserver *s = io_task->context;
    kl_catalog catalog = {s->link.hello.job_id, s->spec};
    kl_manifest manifest = {0};
    const char *name = s->restore.checkpoint.text;
    io_task->code = *name ? kl_manifest_read(storage, &catalog, name, &manifest, &io_task->err) : KL_OK;
    for (uint32_t p = 0; !io_task->code && !s->restore.cancelled && p < s->spec->partitions.count; p++) {
        if (!kl_map_holds(&s->map, s->position, p)) continue;
        io_task->code = *name ? kl_blocks_restore(storage, &catalog, &manifest, p, &s->budget, &s->parts[p],
                                                  &io_task->err)
                              : kl_part_open(&s->parts[p], s->spec, p, &s->budget, &io_task->err);
    }
    kl_manifest_free(&manifest);
    if (!io_task->code && s->restore.from_parent)
        io_task->code =
            kl_parent_load(s->spec, s->config.parent_storage, s->parts, &s->restore.cancelled, &io_task->err);
}

static void install_queued(kl_pserver *s) {
    kl_buf head = s->restore.queued;
    s->restore.queued = (kl_buf){0};
    kl_frame frame = {.head = kl_span_of(&head)};
    kl_message install;
    if (head.size && kl_message_read(frame.head, &install)) kl_partitions_install(s, &frame, &install);
    kl_buf_free(&head);
}

static void end_restore(kl_io_task *io_task) {
    kl_pserver *s = io_task->context;
    if (s->restore.cancelled) {
        close_parts(s);
        install_queued(s);
        return;
    }
    kl_code rc = io_task->code;
    if (!rc && !(kl_buf_assign(&s->chain, kl_span_of(&s->restore.chain)) &&
                 kl_commit_read(kl_chain_last(kl_span_of(&s->chain)), &s->commit)))
        rc = kl_fail_memory(&io_task->err);
    report(s, rc, &io_task->err);
}

static kl_code begin_restore(kl_pserver *s, const kl_message *install, kl_error *err) {
    kl_partitions_wipe(s);
    if (kl_pserver_set_spec(s, install->install.spec, err) || take_map(s, install->install.map, err))
        return err->code;
    const char *name = install->install.mode == KL_RESTORE ? install->install.checkpoint : "";
    if (*name && !kl_checkpoint_term(name))
        return kl_fail(err, KL_EINVAL, 0, "the master's order makes no sense");
    if (!kl_buf_assign(&s->restore.chain, install->install.chain)) return kl_fail_memory(err);
    snprintf(s->restore.checkpoint.text, sizeof s->restore.checkpoint.text, "%s", name);
    bool is_first_try = s->fenced == kl_generation_first(1) + 1;
    s->restore.from_parent =
        !*name && kl_spec_parent(s->spec) && (is_first_try || kl_obeys(s->io, KL_RULE_PARENT));
    s->restore.cancelled = false;
    s->restore.io_task = (kl_io_task){.run = run_restore, .done = end_restore, .context = s};
    s->io->start(s->io, &s->restore.io_task);
    return KL_OK;
}

void kl_partitions_install(kl_pserver *s, const kl_frame *frame, const kl_message *install) {
    kl_error err;
    if (!install->install.map.size) { /* An INSTALL with no map makes this server a spare. */
        kl_partitions_wipe(s);
    } else if (install->install.mode == KL_KEEP) {
        report(s, keep(s, install, &err), &err);
    } else if (s->restore.io_task.busy) {
        /* An earlier restore still has the partitions, so this order waits for it to stop. */
        s->restore.cancelled = true;
        if (!kl_buf_assign(&s->restore.queued, frame->head)) report(s, kl_fail_memory(&err), &err);
    } else if (begin_restore(s, install, &err)) {
        report(s, err.code, &err);
    }
}
