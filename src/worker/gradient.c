#include "worker/gradient.h"

#include <assert.h>
#include <stdlib.h>
#include <string.h>

#include "base/hash.h"
#include "base/shm.h"
#include "kernels/bfloat16.h"
#include "kernels/vector_ops.h"
#include "params/buffer_averaging.h"

kl_code kl_gradient_init(kl_gradient *gradient, const kl_spec *spec, kl_thread_pool *thread_pool,
                         kl_error *err) {
    *gradient = (kl_gradient){.spec = spec,
                              .thread_pool = thread_pool,
                              .pending = calloc(spec->tables.count + 1, sizeof *gradient->pending)};
    bool fits = gradient->pending;
    for (size_t level = 0; level < KL_COUNT(gradient->stack); level++) {
        kl_sum *sum = &gradient->stack[level];
        sum->tensors = calloc(spec->tensors.count + 1, sizeof *sum->tensors);
        sum->tables = calloc(spec->tables.count + 1, sizeof *sum->tables);
        fits &= sum->tensors && sum->tables;
    }
    return fits ? KL_OK : kl_fail_memory(err);
}

void kl_gradient_release_tensors(kl_gradient *gradient) {
    for (size_t level = 0; level < KL_COUNT(gradient->stack); level++) {
        kl_sum *sum = &gradient->stack[level];
        for (size_t t = 0; sum->tensors && t < gradient->spec->tensors.count; t++) {
            kl_blob_release(sum->tensors[t].values);
            sum->tensors[t].values = NULL;
            sum->tensors[t].present = false;
        }
    }
}

void kl_gradient_free(kl_gradient *gradient) {
    const kl_spec *spec = gradient->spec;
    kl_gradient_release_tensors(gradient);
    for (size_t level = 0; level < KL_COUNT(gradient->stack); level++) {
        kl_sum *sum = &gradient->stack[level];
        for (size_t t = 0; sum->tables && t < spec->tables.count; t++) kl_rows_free(&sum->tables[t]);
        free(sum->tensors);
        free(sum->tables);
    }
    for (size_t t = 0; gradient->pending && t < spec->tables.count; t++) {
        kl_rows_free(&gradient->pending[t].summed);
        free(gradient->pending[t].keys.at);
        free(gradient->pending[t].gradients.at);
    }
    free(gradient->pending);
    free(gradient->bulk.ranges.at);
    kl_distinct_free(&gradient->distinct);
    kl_rows_free(&gradient->merged_rows);
}

void kl_gradient_reset(kl_gradient *gradient) {
    gradient->depth = 0;
    gradient->is_finite = true;
    for (size_t t = 0; t < gradient->spec->tables.count; t++)
        gradient->pending[t].keys.count = gradient->pending[t].summed.count = 0;
    gradient->slot_squares = 0;
}

static uint32_t width_of(const kl_gradient *gradient, size_t table) {
    return gradient->spec->tables.at[table].declared.width;
}

static kl_code list_rows(kl_pending_rows *pending, const uint64_t *keys, size_t count, const float *rows,
                         size_t width, kl_error *err) {
    size_t had = pending->keys.count;
    if (!kl_list_reserve(&pending->keys, had + count) ||
        !kl_list_reserve(&pending->gradients, (had + count) * width))
        return kl_fail_memory(err);
    memcpy(pending->keys.at + had, keys, count * sizeof *keys);
    memcpy(pending->gradients.at + had * width, rows, count * width * sizeof *rows);
    pending->keys.count += count;
    return KL_OK;
}

kl_code kl_gradient_add_rows(kl_gradient *gradient, uint32_t table, const uint64_t *keys, size_t count,
                             const float *rows, const kl_distinct *known, kl_error *err) {
    kl_pending_rows *pending = &gradient->pending[table];
    kl_rows *summed = &pending->summed;
    uint32_t width = width_of(gradient, table);
    if (!count) return KL_OK;
    if (!pending->keys.count && !summed->count && kl_distinct_is_of(known, keys, count))
        return kl_rows_gather(summed, known, rows, width, err);
    /* The sums so far go first in the list, so that a key's gradients are still added in the order given. */
    if (!pending->keys.count && summed->count &&
        list_rows(pending, summed->keys, summed->count, summed->gradients, width, err))
        return err->code;
    return list_rows(pending, keys, count, rows, width, err);
}

/* Leaves the result in `left`. `right` still owns memory afterwards, but its contents are arbitrary. */
static kl_code merge_rows(kl_gradient *gradient, size_t table, kl_rows *left, kl_rows *right, kl_error *err) {
    if (!right->count) return KL_OK;
    if (left->count && kl_rows_add(&gradient->merged_rows, left, right, width_of(gradient, table), err))
        return err->code;
    kl_rows *sum = left->count ? &gradient->merged_rows : right;
    KL_SWAP(*left, *sum);
    return KL_OK;
}

static float *floats_of(const kl_sum *sum, size_t t) { return (float *)sum->tensors[t].values->data; }

static void round_sum(const kl_gradient *gradient, kl_sum *sum) {
    const kl_spec *spec = gradient->spec;
    if (!kl_spec_rounds_sums(spec)) return;
    for (size_t t = 0; t < spec->tensors.count; t++)
        if (sum->tensors[t].present && spec->tensors.at[t].declared.role == KL_PARAMETER)
            kl_bfloat_round(floats_of(sum, t), spec->tensors.at[t].size_bytes / sizeof(float));
    for (size_t t = 0; t < spec->tables.count; t++)
        kl_bfloat_round(sum->tables[t].gradients, sum->tables[t].count * width_of(gradient, t));
}

static kl_buffer_node buffer_node(const kl_sum *sum, size_t t) {
    return (kl_buffer_node){sum->tensors[t].present ? floats_of(sum, t) : NULL, sum->weight};
}

/* Leaves the result in `left`. A buffer that is not float32 keeps the value of the first slot that changed
 * it. */
static void merge_tensor(const kl_gradient *gradient, size_t t, kl_sum *left, kl_sum *right) {
    const kl_spec_tensor *tensor = &gradient->spec->tensors.at[t];
    size_t n = tensor->size_bytes / sizeof(float);
    bool has_left = left->tensors[t].present, has_right = right->tensors[t].present;
    if (!has_left && !has_right) return;
    if (tensor->declared.role == KL_BUFFER && tensor->declared.dtype == KL_F32)
        kl_buffer_mean(floats_of(has_left ? left : right, t), gradient->bases[t], buffer_node(left, t),
                       buffer_node(right, t), n);
    else if (tensor->declared.role == KL_PARAMETER && has_left && has_right)
        kl_vector_add(floats_of(left, t), floats_of(right, t), n);
    if (!has_left) KL_SWAP(left->tensors[t], right->tensors[t]);
}

static kl_code merge_top(kl_gradient *gradient, kl_error *err) {
    kl_sum *right = &gradient->stack[--gradient->depth], *left = right - 1;
    for (size_t t = 0; t < gradient->spec->tensors.count; t++) merge_tensor(gradient, t, left, right);
    left->slots += right->slots;
    left->weight += right->weight;
    for (size_t t = 0; t < gradient->spec->tables.count; t++)
        if (merge_rows(gradient, t, &left->tables[t], &right->tables[t], err)) return err->code;
    round_sum(gradient, left);
    return KL_OK;
}

static kl_sum *push_empty(kl_gradient *gradient) {
    assert(gradient->depth < KL_COUNT(gradient->stack));
    kl_sum *sum = &gradient->stack[gradient->depth++];
    sum->slots = 0;
    sum->weight = 0;
    for (size_t t = 0; t < gradient->spec->tensors.count; t++) sum->tensors[t].present = false;
    for (size_t t = 0; t < gradient->spec->tables.count; t++) sum->tables[t].count = 0;
    return sum;
}

/* A server on this host may still be reading the last push, in which case the tensor needs new memory. */
static kl_code make_writable(const kl_gradient *gradient, kl_sum *sum, size_t t, kl_error *err) {
    kl_blob **blob = &sum->tensors[t].values;
    if (*blob && (*blob)->references == 1) return KL_OK;
    kl_blob_release(*blob);
    *blob = kl_shm_blob(gradient->spec->tensors.at[t].size_bytes);
    return *blob ? KL_OK : kl_fail_memory(err);
}

/* The work is only queued, so `values` must stay valid until kl_parallel_op_finish. */
static kl_code add_parameter(kl_gradient *gradient, kl_sum *sum, size_t t, const float *values, float weight,
                             kl_error *err) {
    if (make_writable(gradient, sum, t, err)) return err->code;
    kl_parallel_op_kind kind = sum->tensors[t].present ? KL_PARALLEL_OP_SCALE_ADD : KL_PARALLEL_OP_SCALE;
    size_t size_bytes = gradient->spec->tensors.at[t].size_bytes;
    kl_parallel_op_add(&gradient->bulk,
                       (kl_parallel_range){kind, weight, floats_of(sum, t), values, size_bytes});
    sum->tensors[t].present = true;
    return KL_OK;
}

/* Merges the slot's value of a buffer into a node that has at most one slot, and resets the caller's buffer.
 */
static kl_code add_buffer(kl_gradient *gradient, kl_sum *sum, size_t t, float weight, kl_error *err) {
    const kl_spec_tensor *tensor = &gradient->spec->tensors.at[t];
    void *values = tensor->declared.values, *base = gradient->bases[t];
    size_t n = tensor->size_bytes / sizeof(float);
    bool changed = memcmp(values, base, tensor->size_bytes) != 0, is_float = tensor->declared.dtype == KL_F32;
    if (!changed && !sum->tensors[t].present) return KL_OK;
    if (make_writable(gradient, sum, t, err)) return err->code;
    if (is_float)
        kl_buffer_mean(floats_of(sum, t), base, buffer_node(sum, t), (kl_buffer_node){values, weight}, n);
    else if (!sum->tensors[t].present)
        memcpy(sum->tensors[t].values->data, values, tensor->size_bytes);
    sum->tensors[t].present = true;
    sum->tensors[t].is_difference = is_float && kl_spec_has_stale_buffers(gradient->spec) &&
                                    kl_buffer_to_difference(floats_of(sum, t), base, weight, n);
    memcpy(values, base, tensor->size_bytes);
    return KL_OK;
}

static kl_code sum_list(kl_gradient *gradient, kl_pending_rows *pending, uint32_t width, kl_error *err) {
    kl_rows *all = &gradient->merged_rows;
    if (kl_distinct_find(&gradient->distinct, pending->keys.at, pending->keys.count, err) ||
        kl_rows_gather(all, &gradient->distinct, pending->gradients.at, width, err))
        return err->code;
    for (size_t i = 0; i < pending->summed.count; i++)
        all->seen[gradient->distinct.position[i]] += pending->summed.seen[i] - 1;
    KL_SWAP(pending->summed, *all);
    pending->keys.count = 0;
    return KL_OK;
}

static kl_code add_pending_rows(kl_gradient *gradient, kl_sum *sum, size_t table, float weight,
                                kl_error *err) {
    kl_pending_rows *pending = &gradient->pending[table];
    uint32_t width = width_of(gradient, table);
    kl_rows *rows = &pending->summed;
    if (!weight) pending->keys.count = rows->count = 0;
    if (pending->keys.count && sum_list(gradient, pending, width, err)) return err->code;
    gradient->is_finite &= kl_vector_scale(rows->gradients, rows->gradients, weight, rows->count * width);
    if (gradient->sampled)
        gradient->slot_squares += kl_vector_sum_squares(rows->gradients, rows->count * width);
    kl_code rc = merge_rows(gradient, table, &sum->tables[table], rows, err);
    rows->count = 0;
    return rc;
}

static double sum_squares(const kl_spec *spec, const float *const *parameters) {
    double squares = 0;
    for (size_t t = 0; parameters && t < spec->tensors.count; t++)
        if (parameters[t])
            squares += kl_vector_sum_squares(parameters[t], spec->tensors.at[t].size_bytes / sizeof(float));
    return squares;
}

/* The stack works like a binary counter: two nodes of equal size merge at once, and kl_gradient_total merges
 * the rest from the right. That gives exactly the slot tree. To save a pass over memory, the second slot of a
 * pair is added straight into the first, unless it must be rounded on its own. */
kl_code kl_gradient_add_slot(kl_gradient *gradient, const float *const *parameters, void *const *bases,
                             float share, float factor, bool first, kl_error *err) {
    const kl_spec *spec = gradient->spec;
    bool pairs =
        gradient->depth && gradient->stack[gradient->depth - 1].slots == 1 && !kl_spec_rounds_sums(spec);
    kl_sum *sum = pairs ? &gradient->stack[gradient->depth - 1] : push_empty(gradient);
    sum->slots++;
    if (!factor) parameters = NULL; /* The gradient of a mean over nothing may be NaN. */
    gradient->slot_squares = gradient->sampled ? sum_squares(spec, parameters) * factor * factor : 0;
    kl_code rc = KL_OK;
    for (size_t t = 0; !rc && parameters && t < spec->tensors.count; t++)
        if (spec->tensors.at[t].size_bytes && spec->tensors.at[t].declared.role == KL_PARAMETER &&
            parameters[t])
            rc = add_parameter(gradient, sum, t, parameters[t], factor, err);
    gradient->is_finite &= kl_parallel_op_finish(&gradient->bulk, gradient->thread_pool);
    if (bases) gradient->bases = bases;
    for (size_t t = 0; !rc && bases && t < spec->tensors.count; t++) {
        const kl_tensor *tensor = &spec->tensors.at[t].declared;
        bool counts = first || !spec->job.async || tensor->dtype == KL_F32;
        if (spec->tensors.at[t].size_bytes && tensor->role == KL_BUFFER && counts)
            rc = add_buffer(gradient, sum, t, share, err);
    }
    sum->weight += share;
    if (rc) return rc;
    for (size_t t = 0; t < spec->tables.count; t++)
        if (add_pending_rows(gradient, sum, t, factor, err)) return err->code;
    round_sum(gradient, sum);
    while (gradient->depth > 1 &&
           gradient->stack[gradient->depth - 1].slots == gradient->stack[gradient->depth - 2].slots)
        if (merge_top(gradient, err)) return err->code;
    return KL_OK;
}

kl_code kl_gradient_total(kl_gradient *gradient, const kl_sum **total, kl_error *err) {
    while (gradient->depth > 1)
        if (merge_top(gradient, err)) return err->code;
    *total = &gradient->stack[0];
    return KL_OK;
}

double kl_gradient_squares(const kl_gradient *gradient) {
    const kl_spec *spec = gradient->spec;
    const kl_sum *total = &gradient->stack[0];
    double squares = 0;
    for (size_t t = 0; t < spec->tensors.count; t++)
        if (total->tensors[t].present && spec->tensors.at[t].declared.role == KL_PARAMETER)
            squares +=
                kl_vector_sum_squares(floats_of(total, t), spec->tensors.at[t].size_bytes / sizeof(float));
    for (size_t t = 0; t < spec->tables.count; t++)
        squares +=
            kl_vector_sum_squares(total->tables[t].gradients, total->tables[t].count * width_of(gradient, t));
    return squares;
}

uint64_t kl_gradient_digest(const kl_gradient *gradient) {
    const kl_spec *spec = gradient->spec;
    const kl_sum *total = &gradient->stack[0];
    uint64_t digest = gradient->is_finite;
    for (size_t t = 0; t < spec->tensors.count; t++)
        if (total->tensors[t].present)
            digest = kl_hash(floats_of(total, t), spec->tensors.at[t].size_bytes, digest + t);
    for (size_t t = 0; t < spec->tables.count; t++) {
        const kl_rows *rows = &total->tables[t];
        if (!rows->count) continue;
        digest = kl_hash(rows->keys, rows->count * sizeof *rows->keys, digest + t);
        digest = kl_hash(rows->seen, rows->count * sizeof *rows->seen, digest);
        digest = kl_hash(rows->gradients, rows->count * width_of(gradient, t) * sizeof(float), digest);
    }
    return digest;
}

kl_code kl_gradient_add_initial_rows(kl_gradient *gradient, kl_error *err) {
    kl_sum *sum = push_empty(gradient);
    kl_code rc = KL_OK;
    for (size_t t = 0; !rc && t < gradient->spec->tables.count; t++) {
        const kl_table_config *table = &gradient->spec->tables.at[t].declared;
        if (!table->rows) continue;
        uint64_t *keys = malloc(table->rows * sizeof *keys);
        if (!keys) return kl_fail_memory(err);
        for (uint64_t key = 0; key < table->rows; key++) keys[key] = key;
        rc = kl_distinct_find(&gradient->distinct, keys, table->rows, err);
        if (!rc) rc = kl_rows_gather(&sum->tables[t], &gradient->distinct, table->initial, table->width, err);
        free(keys);
    }
    return rc;
}
