#include "params/partition.h"

#include <string.h>

#include "base/shm.h"
#include "job/optimizer_settings.h"
#include "job/parent.h"
#include "job/sampler.h"
#include "kernels/vector_ops.h"
#include "params/optimizer_step.h"

static const kl_tensor *tensor_of(const kl_part *part) {
    return &part->spec->tensors.at[part->partition->owner].declared;
}

static const kl_table_config *table_of(const kl_part *part) {
    return &part->spec->tables.at[part->partition->owner].declared;
}

uint64_t kl_table_seed(const kl_spec *spec, const kl_table_config *table) {
    uint64_t seed;
    return kl_spec_inherited_seed(spec, table, &seed) ? seed : kl_rows_seed(spec->job.seed, table->name);
}

/* A table counts its steps from the start of the job's lineage, so that its keys keep their ages. */
static uint64_t table_step(const kl_part *part, int64_t step) {
    return part->spec->job.earlier_steps + (uint64_t)KL_MAX(step, 0);
}

static kl_code open_table(kl_part *part, kl_error *err) {
    const kl_table_config *table = table_of(part);
    const kl_job *job = &part->spec->job;
    uint64_t new_commits = /* Admission counts only these, in which the records come for the first time. */
        kl_spec_repeats_parent(part->spec) ? 0 : kl_sampler_epoch_steps(job) * kl_sampler_step_commits(job);
    kl_table_shape shape = {.width = table->width,
                            .optimizer = part->spec->groups.at[table->group],
                            .seed = kl_table_seed(part->spec, table),
                            .init_scale = table->init_scale,
                            .admit_count = table->admit_count,
                            .evict_steps = table->evict_steps,
                            .repeats_after = table_step(part, (int64_t)new_commits)};
    if (kl_table_open(&shape, part->budget, &part->table, err))
        return kl_wrap(err, "table '%s'", table->name);
    part->updates = kl_spec_earlier_updates(part->spec, table);
    kl_table_loaded(part->table, table_step(part, 0));
    return KL_OK;
}

/* The values are then arbitrary, and nothing else refers to them. */
static kl_code resize(kl_part *part, size_t size_bytes, kl_error *err) {
    kl_blob *old = part->values;
    if (old && old->size == size_bytes && old->references == 1) return KL_OK;
    if (old) kl_budget_give(part->budget, old->size);
    kl_blob_release(old);
    part->values = NULL;
    if (kl_budget_take(part->budget, size_bytes, err))
        return kl_wrap(err, "tensor '%s'", tensor_of(part)->name);
    part->values = size_bytes ? kl_shm_blob(size_bytes) : kl_blob_new(0);
    if (!part->values) kl_budget_give(part->budget, size_bytes);
    return part->values ? KL_OK : kl_fail_memory(err);
}

kl_code kl_part_open(kl_part *part, const kl_spec *spec, uint32_t partition, kl_budget *budget,
                     kl_error *err) {
    *part = (kl_part){.spec = spec, .partition = &spec->partitions.at[partition], .budget = budget};
    if (part->partition->is_table) return open_table(part, err);
    const kl_tensor *tensor = tensor_of(part);
    if (!kl_tensor_is_in_model(tensor)) return resize(part, 0, err);
    size_t size = part->partition->size_bytes;
    if (tensor->role == KL_PARAMETER) size *= 1 + kl_optimizer_state_count(&spec->groups.at[tensor->group]);
    if (budget->limit_bytes && budget->used_bytes + size > budget->limit_bytes)
        return kl_fail(err, KL_ENOMEM, 0, "tensor '%s' does not fit in the memory budget of %llu bytes",
                       tensor->name, (unsigned long long)budget->limit_bytes);
    part->values = kl_shm_blob(size);
    if (!part->values) return kl_fail_memory(err);
    memset(part->values->data, 0, size);
    budget->used_bytes += size;
    return KL_OK;
}

void kl_part_close(kl_part *part) {
    if (part->values) part->budget->used_bytes -= part->values->size;
    kl_blob_release(part->values);
    kl_blob_release(part->pinned);
    kl_table_close(part->table);
    *part = (kl_part){0};
}

static kl_code apply_rows(kl_part *part, const kl_commit *commit, const kl_rows *rows, kl_error *err) {
    const kl_table_config *table = table_of(part);
    uint64_t count = KL_MAX(part->updates + kl_commit_updates(commit) - commit->train_stats.skipped_steps, 1);
    kl_code rc = commit->step ? kl_table_apply(part->table, table_step(part, commit->step), rows,
                                               &commit->optimizers.at[table->group], count,
                                               kl_commit_scale(commit, table->group), err)
                              : kl_table_assign(part->table, rows, err);
    return rc ? kl_wrap(err, "table '%s'", table->name) : KL_OK;
}

/* Copies the values before they change if anything else refers to them: a snapshot, or a reply that is still
 * on its way to a slow worker. */
static kl_code unpin(kl_part *part, kl_error *err) {
    if (part->values->references == 1) return KL_OK;
    kl_blob *copy = kl_shm_blob(part->values->size);
    if (!copy) return kl_fail_memory(err);
    memcpy(copy->data, part->values->data, copy->size);
    kl_blob_release(part->values);
    part->values = copy;
    return KL_OK;
}

/* `updates` notes the commit, since it is copied along with the values when the partition moves. No worker
 * needs the gradient after a snapshot, so it is dropped there, and is in no checkpoint. */
static kl_code reduce(kl_part *part, const kl_commit *commit, const float *gradient, kl_error *err) {
    if (!gradient && !(kl_commit_is_snapshot(commit) && part->values->size)) return KL_OK;
    if (resize(part, gradient ? part->partition->size_bytes : 0, err)) return err->code;
    if (gradient)
        kl_vector_scale((float *)part->values->data, gradient, (float)commit->scale,
                        part->values->size / sizeof(float));
    part->updates = (uint64_t)kl_commit_order(commit->step, commit->revision);
    part->changed = commit->step;
    return KL_OK;
}

bool kl_part_has_gradient(const kl_part *part, const kl_commit *commit) {
    return part->values->size == part->partition->size_bytes &&
           part->updates == (uint64_t)kl_commit_order(commit->step, commit->revision);
}

kl_code kl_part_apply(kl_part *part, const kl_commit *commit, const kl_partition_update *change,
                      kl_error *err) {
    /* What came from the job's parent takes the place of the initial values. */
    if (!commit->step &&
        kl_spec_inherits(part->spec, part->table ? table_of(part)->name : tensor_of(part)->name))
        return KL_OK;
    if (part->table) return commit->revision ? KL_OK : apply_rows(part, commit, &change->rows, err);
    const kl_tensor *tensor = tensor_of(part);
    if (kl_tensor_is_reduced(tensor)) return reduce(part, commit, change->dense, err);
    if (!change->dense) return KL_OK;
    size_t size = tensor->role == KL_SAVED_STATE ? change->size_bytes : part->partition->size_bytes;
    if (tensor->role == KL_SAVED_STATE ? resize(part, size, err) : unpin(part, err)) return err->code;
    float *values = (float *)part->values->data;
    size_t n = part->partition->size_bytes / sizeof(float);
    if (!commit->step || (tensor->role != KL_PARAMETER && !change->is_difference)) {
        memcpy(values, change->dense, size);
        if (tensor->role == KL_PARAMETER) kl_update_reset(&part->spec->groups.at[tensor->group], values, n);
    } else if (tensor->role == KL_PARAMETER) {
        kl_update_apply(&commit->optimizers.at[tensor->group], ++part->updates,
                        kl_commit_scale(commit, tensor->group), values, change->dense, n);
    } else {
        kl_vector_add(values, change->dense, n);
    }
    part->changed = commit->step;
    return KL_OK;
}

bool kl_part_snapshot_begin(kl_part *part, int64_t since) {
    if (part->table)
        return kl_table_snapshot_begin(part->table, since < 0 ? since : (int64_t)table_step(part, since));
    kl_part_snapshot_abandon(part);
    if (part->changed > since) part->pinned = kl_blob_keep(part->values);
    part->pinned_updates = part->updates;
    return part->pinned != NULL;
}

void kl_part_snapshot_read(kl_part *part, size_t limit_bytes, kl_buf *block) {
    if (part->table) kl_table_snapshot_read(part->table, limit_bytes, block);
    if (!part->pinned) return;
    kl_write_u64(block, part->pinned_updates);
    kl_write_bytes(block, part->pinned->data, part->pinned->size);
    kl_part_snapshot_abandon(part);
}

void kl_part_snapshot_abandon(kl_part *part) {
    if (part->table) kl_table_snapshot_abandon(part->table);
    kl_blob_release(part->pinned);
    part->pinned = NULL;
}

kl_code kl_part_load(kl_part *part, kl_span block, kl_error *err) {
    if (part->table) return kl_table_load(part->table, block.data, block.size, err);
    kl_reader in = kl_reader_of(block);
    part->updates = kl_read_u64(&in);
    if (!kl_tensor_is_in_model(tensor_of(part)) && resize(part, in.left, err)) return err->code;
    if (in.left != part->values->size || in.failed)
        return kl_fail(err, KL_ECORRUPT, 0, "a block of '%s' has the wrong size", tensor_of(part)->name);
    memcpy(part->values->data, in.at, in.left);
    return KL_OK;
}

bool kl_part_loaded(kl_part *part, int64_t step) {
    part->changed = step;
    return !part->table || kl_table_loaded(part->table, table_step(part, step));
}
