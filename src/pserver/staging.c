#include "pserver/staging.h"

#include <stdlib.h>

#include "job/sampler.h"
#include "job/slot_tree.h"
#include "kernels/bfloat16.h"
#include "kernels/vector_ops.h"
#include "params/buffer_averaging.h"

kl_blob *kl_staging_allocate(kl_staging *stage, uint64_t size_bytes) {
    for (size_t i = stage->spares.count; i--;) {
        kl_blob *spare = stage->spares.at[i];
        if (spare->size < size_bytes || spare->size / 2 > size_bytes) continue;
        kl_list_remove(&stage->spares, i);
        return spare;
    }
    /* The slack lets a slightly larger body reuse it. */
    return kl_blob_new(size_bytes + size_bytes / 8);
}

static void drop(kl_staging *stage, size_t index, bool keep_memory) {
    kl_staged *staged = stage->staged.at[index];
    stage->choice.count = 0;
    stage->staged.at[index] = stage->staged.at[--stage->staged.count];
    stage->bytes -= staged->body_bytes;
    /* A body in a worker's shared memory must go back to the worker. */
    bool ours = staged->owner && !staged->owner->dispose;
    if (!ours || !keep_memory || !kl_list_push(&stage->spares, staged->owner)) kl_blob_release(staged->owner);
    free(staged->parts.at);
    free(staged);
}

static int by_number(const void *number, const void *listed) {
    uint64_t other = kl_read_u64(&(kl_reader){.at = listed, .left = sizeof other});
    return KL_COMPARE(*(const uint64_t *)number, other);
}

static bool is_listed(const kl_lease *lease, uint64_t number) {
    size_t count = lease->live.size / sizeof number;
    return count && bsearch(&number, lease->live.data, count, sizeof number, by_number);
}

void kl_staging_prune(kl_staging *stage, kl_generation generation, const kl_lease *lease) {
    for (size_t i = stage->staged.count; lease->floor && i--;) {
        const kl_staged *staged = stage->staged.at[i];
        if (staged->generation == generation && staged->attempt.number < lease->floor &&
            !is_listed(lease, staged->attempt.number))
            drop(stage, i, false);
    }
}

bool kl_staging_overlaps(const kl_staging *stage, kl_generation generation, const kl_lease *lease) {
    const kl_attempt *a = &lease->attempt;
    for (size_t i = 0; i < stage->staged.count; i++) {
        const kl_staged *staged = stage->staged.at[i];
        const kl_attempt *b = &staged->attempt;
        if (staged->generation == generation && a->number != b->number && a->first < b->first + b->count &&
            b->first < a->first + a->count)
            return true;
    }
    return false;
}

static kl_staged *find(const kl_staging *stage, kl_generation generation, uint64_t number) {
    for (size_t i = 0; i < stage->staged.count; i++)
        if (stage->staged.at[i]->attempt.number == number && stage->staged.at[i]->generation == generation)
            return stage->staged.at[i];
    return NULL;
}

void *kl_body_take(kl_body_reader *in, size_t size) {
    if (size && !in->piece.left && !in->piece.failed && in->next < in->body->count) {
        const kl_piece *next = &in->body->at[in->next++];
        in->piece = (kl_reader){.at = next->data, .left = next->size};
    }
    return size ? (void *)kl_read_bytes(&in->piece, size) : NULL;
}

/* Points `change` into the body, whose parts are aligned to 8 bytes. */
static bool view_section(const kl_spec *spec, kl_section section, kl_body_reader *body,
                         kl_partition_update *change) {
    const kl_partition *partition = &spec->partitions.at[section.partition];
    size_t size = partition->size_bytes, count = section.rows;
    if (partition->is_table) {
        size_t row_bytes = sizeof(float) * spec->tables.at[partition->owner].declared.width;
        change->rows.count = count;
        change->rows.keys = kl_body_take(body, count * sizeof(uint64_t));
        change->rows.seen = kl_body_take(body, count * sizeof(uint32_t));
        change->rows.gradients = kl_body_take(body, count * row_bytes);
        size = count * (sizeof(uint32_t) + row_bytes);
    } else {
        const kl_tensor *tensor = &spec->tensors.at[partition->owner].declared;
        if (tensor->role == KL_SAVED_STATE) size = count;
        change->size_bytes = (uint32_t)size;
        change->dense = kl_body_take(body, size);
        change->is_difference = count && tensor->role == KL_BUFFER && tensor->dtype == KL_F32;
    }
    kl_body_take(body, kl_padding(size));
    return !body->piece.failed &&
           (!partition->is_table || kl_rows_valid(change->rows.keys, count, partition->shard));
}

static bool view_body(kl_staged *staged, const kl_spec *spec, const kl_part *parts, kl_span sections,
                      kl_body_reader body) {
    kl_reader in = kl_reader_of(sections);
    kl_section section;
    for (uint32_t least = 0; kl_section_read(&in, &section); least = section.partition + 1) {
        kl_staged_part part = {.partition = section.partition};
        if (section.partition < least || section.partition >= spec->partitions.count ||
            !parts[section.partition].spec || !view_section(spec, section, &body, &part.change) ||
            !kl_list_push(&staged->parts, part))
            return false;
    }
    return !in.failed && !body.piece.left && body.next == body.body->count;
}

bool kl_staging_add(kl_staging *stage, const kl_spec *spec, const kl_part *parts, const kl_message *push,
                    const kl_pieces *body) {
    const kl_lease *lease = &push->request.lease;
    if (find(stage, push->generation, lease->attempt.number)) return true;
    kl_staged *staged = malloc(sizeof *staged);
    if (!staged) {
        kl_count_failed_allocation();
        return false;
    }
    *staged = (kl_staged){.generation = push->generation,
                          .step = lease->step,
                          .stride = lease->stride,
                          .slot_count = kl_work_slots(&spec->job, (kl_work)lease->work),
                          .held = parts,
                          .attempt = lease->attempt,
                          .body_bytes = kl_pieces_size(body)};
    if (!view_body(staged, spec, parts, push->request.sections, (kl_body_reader){.body = body}) ||
        !kl_list_push(&stage->staged, staged)) {
        free(staged->parts.at);
        free(staged);
        return false;
    }
    staged->owner = body->count ? kl_blob_keep(body->at[0].owner) : NULL;
    stage->bytes += staged->body_bytes;
    return true;
}

bool kl_staging_choose(kl_staging *stage, const kl_spec *spec, kl_generation generation, int64_t step,
                       const kl_attempts *attempts) {
    stage->choice.count = 0;
    if (spec->job.async) {
        kl_staged *staged = attempts->count == 1 ? find(stage, generation, attempts->at[0].number) : NULL;
        return staged && kl_list_push(&stage->choice, staged);
    }
    uint32_t slots = 1, covered = 0;
    for (size_t i = 0; i < attempts->count; i++) {
        kl_staged *staged = find(stage, generation, attempts->at[i].number);
        /* An amendment's attempts are of the step before. */
        if (!staged || (staged->step != step && !(spec->job.worker_updates && staged->step == step - 1)))
            break;
        if (!i) slots = staged->slot_count;
        uint32_t first = staged->attempt.first, count = staged->attempt.count;
        if (first != covered || !count || first + count > slots ||
            kl_tree_node(slots, first, first + count) != count || !kl_list_push(&stage->choice, staged))
            break;
        covered += count;
    }
    return covered == slots;
}

typedef struct {
    const kl_staging *stage;
    const kl_spec *spec;
    uint32_t partition;
    kl_sum_room *room;
    size_t next; /* The index of the next chosen attempt. */
    bool failed;
} tree_walk;

static kl_partition_update add_dense(tree_walk *sum, size_t level, kl_partition_update left,
                                     kl_partition_update right) {
    const kl_partition *partition = &sum->spec->partitions.at[sum->partition];
    size_t n = partition->size_bytes / sizeof(float);
    if (sum->spec->tensors.at[partition->owner].declared.dtype != KL_F32) return left;
    if (!kl_list_reserve(&sum->room->dense[level], n)) {
        sum->failed = true;
        return left;
    }
    kl_vector_sum(sum->room->dense[level].at, left.dense, right.dense, n);
    if (kl_spec_rounds_sums(sum->spec) && kl_spec_packs(sum->spec, partition))
        kl_bfloat_round(sum->room->dense[level].at, n);
    return (kl_partition_update){.dense = sum->room->dense[level].at};
}

/* Returns the slots' share of the step's records. It rounds slot by slot, as the workers do, so that the
 * result is the same whether a worker or a server adds a node. */
static double weight_of(const tree_walk *sum, uint32_t first, uint32_t count) {
    const kl_staged *staged = sum->stage->choice.at[0];
    double weight = 0;
    for (uint32_t slot = first; slot < first + count; slot++) {
        kl_place place = kl_sampler_place(&sum->spec->job, (uint64_t)staged->step, staged->stride, slot);
        weight += (float)((double)place.count / place.step_records);
    }
    return weight;
}

/* Averages a buffer over the two children of the node that has `count` slots from `first` on. One of them may
 * be absent. */
static kl_partition_update average_buffers(tree_walk *sum, size_t level, uint32_t first, uint32_t count,
                                           kl_partition_update left, kl_partition_update right) {
    const kl_part *part = &sum->stage->choice.at[0]->held[sum->partition];
    size_t n = part->partition->size_bytes / sizeof(float);
    if (!kl_list_reserve(&sum->room->dense[level], n)) {
        sum->failed = true;
        return left;
    }
    uint32_t split = kl_tree_left(count);
    kl_buffer_mean(sum->room->dense[level].at, (const float *)part->values->data,
                   (kl_buffer_node){left.dense, weight_of(sum, first, split)},
                   (kl_buffer_node){right.dense, weight_of(sum, first + split, count - split)}, n);
    return (kl_partition_update){.dense = sum->room->dense[level].at};
}

static bool is_float_buffer(const tree_walk *sum) {
    const kl_partition *partition = &sum->spec->partitions.at[sum->partition];
    if (partition->is_table) return false;
    const kl_tensor *tensor = &sum->spec->tensors.at[partition->owner].declared;
    return tensor->role == KL_BUFFER && tensor->dtype == KL_F32;
}

static kl_partition_update add_rows(tree_walk *sum, size_t level, kl_partition_update left,
                                    kl_partition_update right) {
    uint32_t width = sum->spec->tables.at[sum->spec->partitions.at[sum->partition].owner].declared.width;
    kl_rows *spare = &sum->room->rows[KL_SUM_LEVELS];
    kl_error err;
    if (kl_rows_add(spare, &left.rows, &right.rows, width, &err)) sum->failed = true;
    if (!sum->failed && kl_spec_rounds_sums(sum->spec))
        kl_bfloat_round(spare->gradients, spare->count * width);
    KL_SWAP(*spare, sum->room->rows[level]);
    return (kl_partition_update){.rows = sum->room->rows[level]};
}

static bool is_absent(const kl_partition_update *change) { return !change->dense && !change->rows.count; }

static int by_partition(const void *partition, const void *part) {
    return KL_COMPARE(*(const uint32_t *)partition, ((const kl_staged_part *)part)->partition);
}

/* Returns the sum of the node of `count` slots that starts at the next chosen attempt. The result points into
 * an attempt, or into the room at `level`, and lower levels are left alone. If one child has nothing for the
 * partition, the sum is the other child, except that a float32 buffer is still averaged. */
static kl_partition_update sum_node(tree_walk *sum, uint32_t count, size_t level) {
    const kl_staged *staged = sum->stage->choice.at[sum->next];
    if (staged->attempt.count < count) {
        kl_partition_update left = sum_node(sum, kl_tree_left(count), level);
        kl_partition_update right = sum_node(sum, count - kl_tree_left(count), level + !is_absent(&left));
        if ((left.dense || right.dense) && is_float_buffer(sum))
            return average_buffers(sum, level, staged->attempt.first, count, left, right);
        if (is_absent(&left) || is_absent(&right)) return is_absent(&left) ? right : left;
        return (left.dense ? add_dense : add_rows)(sum, level, left, right);
    }
    sum->next++;
    const kl_staged_part *part =
        staged->parts.count
            ? bsearch(&sum->partition, staged->parts.at, staged->parts.count, sizeof *part, by_partition)
            : NULL;
    return part ? part->change : (kl_partition_update){0};
}

bool kl_staging_sum(const kl_staging *stage, const kl_spec *spec, uint32_t partition, kl_sum_room *room,
                    kl_partition_update *sum) {
    const kl_attempt *last = &stage->choice.at[stage->choice.count - 1]->attempt;
    tree_walk state = {.stage = stage, .spec = spec, .partition = partition, .room = room};
    *sum = sum_node(&state, last->first + last->count - stage->choice.at[0]->attempt.first, 0);
    if (state.failed) kl_count_failed_allocation();
    return !state.failed;
}

void kl_sum_room_free(kl_sum_room *room) {
    for (size_t level = 0; level < KL_COUNT(room->dense); level++) free(room->dense[level].at);
    for (size_t level = 0; level < KL_COUNT(room->rows); level++) kl_rows_free(&room->rows[level]);
}

static void release_spares(kl_staging *stage) {
    while (stage->spares.count) kl_blob_release(stage->spares.at[--stage->spares.count]);
}

void kl_staging_committed(kl_staging *stage, const kl_spec *spec, int64_t step) {
    const kl_staged *first = stage->choice.at[0];
    release_spares(stage);
    for (size_t i = stage->staged.count; i--;)
        if (!spec->job.async || stage->staged.at[i] == first) drop(stage, i, step > 0);
}

void kl_staging_clear(kl_staging *stage) {
    release_spares(stage);
    while (stage->staged.count) drop(stage, 0, false);
}

void kl_staging_free(kl_staging *stage) {
    kl_staging_clear(stage);
    free(stage->staged.at);
    free(stage->choice.at);
    free(stage->spares.at);
}
