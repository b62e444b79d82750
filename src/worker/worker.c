#include "worker/worker.h"

#include <errno.h>
#include <math.h>
#include <stdlib.h>
#include <string.h>

#include "base/rlimits.h"
#include "job/slot_weight.h"
#include "worker/compression.h"
#include "worker/gradient.h"
#include "worker/row_lookup.h"
#include "worker/server_requests.h"

/* A worker waits this long after a failed lease, so that retries do not spin. */
enum { BACKOFF_US = 20000 };

typedef struct {
    kl_generation generation;
    kl_lease lease;
    kl_buf live;
} held_lease;

typedef enum { IDLE, PULLING, BETWEEN_SLOTS, COMPUTING, PUSHING } activity;

struct kl_worker {
    kl_machine machine; /* It comes first, so that a machine can be cast to its worker. */
    const kl_spec *spec;
    kl_link link;
    kl_server_requests exchange;
    kl_gradient gradient;
    kl_packing packing;
    KL_LIST(held_lease) leases; /* Unless the worker is IDLE, it is working on the first. */
    activity activity;
    uint64_t resume_us;
    kl_times times; /* These are for the current lease. */
    uint64_t lap_us;
    /* For each table, this counts the keys that the lease has looked up and pushed. */
    uint32_t (*keys)[2];
    bool is_to_host;
    kl_updater *updater; /* It is NULL unless the workers run the update. */

    /* Pulls write each tensor here: to the caller's memory, or for a buffer to our own copy, from which every
     * slot starts. */
    void **bases;
    /* Pulls overwrite the caller's initial values. These copies are kept until there is a checkpoint, since a
     * recovery before that must redo step 0. */
    void **initials;
    bool overwritten;
    /* The version that `bases` holds. A new generation resets it, since equal versions of two generations may
     * differ. */
    int64_t held;

    uint32_t slot;
    kl_task task;
    double weight; /* As in kl_client_weigh, or NaN for the default. */
    kl_metrics metrics;
    kl_buf results; /* Each finished slot's loss, weight, metrics and so on, as DONE has them. */
    kl_optimizers tuned;
    kl_row_lookup lookup;
    uint32_t lookup_width;
    size_t lookup_count;
};

static void run_out_of_memory(kl_worker *w) {
    kl_error err;
    kl_error_set(&err, KL_ENOMEM, 0, "the worker is out of memory%s", kl_rlimit_remedy(ENOMEM).text);
    kl_link_end(&w->link, &err);
}

/* Returns the time since the last call. */
static uint64_t lap(kl_worker *w) {
    uint64_t before_us = w->lap_us;
    w->lap_us = w->link.io->stopwatch(w->link.io);
    return w->lap_us - before_us;
}

static void drop_first_lease(kl_worker *w) {
    kl_buf_free(&w->leases.at[0].live);
    kl_list_remove(&w->leases, 0);
    w->activity = IDLE;
}

/* The master waits for an answer to every lease, so one that is given up must be reported. */
static void give_up_lease(kl_worker *w, uint64_t blamed) {
    const held_lease *first = &w->leases.at[0];
    kl_link_send(&w->link, &(kl_message){KL_FAILED, first->generation,
                                         .failed = {first->lease.attempt.number, blamed}});
    drop_first_lease(w);
}

static void lose_master(kl_worker *w) {
    kl_server_requests_cancel(&w->exchange, KL_NOBODY);
    while (w->leases.count) drop_first_lease(w);
    if (w->updater) w->updater->generation = 0;
}

/* Returns true while servers have yet to reply. If a request has failed, this gives up the lease. */
static bool is_exchanging(kl_worker *w) {
    if (w->updater && w->updater->request) return false; /* The updater sees to its own. */
    if (w->exchange.failed && w->activity != IDLE) {
        give_up_lease(w, w->exchange.blamed);
        w->resume_us = w->link.io->now_us + BACKOFF_US;
    }
    w->exchange.failed = false;
    return w->exchange.waiting;
}

static void ask(kl_worker *w, kl_message request) {
    if (!kl_server_requests_ask(&w->exchange, request)) run_out_of_memory(w);
}

/* Adds a section, padded to 8 bytes, to the push for each server that holds its partition. */
static bool add_padded(kl_worker *w, kl_section section, const kl_piece *pieces, size_t count) {
    static const uint8_t zeros[8];
    for (kl_servers rest = w->exchange.map.holders.at[section.partition]; rest; rest &= rest - 1) {
        kl_server_request *call = &w->exchange.calls[kl_servers_first(rest)];
        size_t size = 0;
        kl_section_write(&call->sections, section);
        for (size_t i = 0; i < count; size += pieces[i++].size)
            if (!kl_pieces_add(&call->body, pieces[i].data, pieces[i].size, pieces[i].owner)) return false;
        if (!kl_pieces_add(&call->body, (void *)zeros, kl_padding(size), NULL)) return false;
    }
    return true;
}

static bool is_packing(const kl_worker *w) {
    return w->spec->job.compression && w->leases.at[0].lease.work == KL_TRAIN;
}

/* Returns the compressed counterpart of `piece`, which is a part of the floats at `all`. */
static kl_piece packed_piece(const kl_packed *packed, const void *all, kl_piece piece) {
    return (kl_piece){packed->values.at + ((const float *)piece.data - (const float *)all), piece.size / 2,
                      NULL};
}

/* Step 0 and a snapshot push values in place of a gradient. */
static bool add_values(kl_worker *w, uint32_t p, bool is_initial) {
    const kl_partition *partition = &w->spec->partitions.at[p];
    const kl_tensor *tensor = &w->spec->tensors.at[partition->owner].declared;
    if (tensor->role == KL_SAVED_STATE) {
        kl_piece piece = kl_updater_state_piece(w->updater, p, is_initial);
        return add_padded(w, (kl_section){p, (uint32_t)piece.size}, &piece, 1);
    }
    if (kl_tensor_is_reduced(tensor) ||
        (!is_initial && !kl_updater_has_changed(w->updater, partition->owner)))
        return true;
    char *values = is_initial && w->overwritten ? w->initials[partition->owner] : tensor->values;
    return add_padded(w, (kl_section){.partition = p},
                      &(kl_piece){values + partition->offset_bytes, partition->size_bytes, NULL}, 1);
}

static bool add_partition(kl_worker *w, const kl_sum *sum, uint32_t p) {
    const kl_partition *partition = &w->spec->partitions.at[p];
    uint32_t owner = partition->owner, work = w->leases.at[0].lease.work;
    if (work != KL_TRAIN && !partition->is_table) return add_values(w, p, work == KL_INITIALISE);
    if (work == KL_SNAPSHOT) return true;
    if (!partition->is_table) {
        kl_blob *blob = sum->tensors[owner].present ? sum->tensors[owner].values : NULL;
        char *values = blob ? (char *)blob->data : NULL;
        if (!values) return true;
        kl_piece piece = {values + partition->offset_bytes, partition->size_bytes, blob};
        if (is_packing(w) && kl_spec_packs(w->spec, partition))
            piece = packed_piece(&w->packing.tensors[owner], values, piece);
        return add_padded(w, (kl_section){p, sum->tensors[owner].is_difference}, &piece, 1);
    }
    if (!sum->tables[owner].count) return true;
    uint32_t width = w->spec->tables.at[owner].declared.width;
    kl_rows rows = kl_rows_shard(&sum->tables[owner], width, partition->shard);
    w->keys[owner][1] += (uint32_t)rows.count;
    kl_piece pieces[] = {{rows.keys, rows.count * sizeof *rows.keys, NULL},
                         {rows.seen, rows.count * sizeof *rows.seen, NULL},
                         {rows.gradients, rows.count * width * sizeof(float), NULL}};
    if (rows.count && is_packing(w))
        pieces[2] = packed_piece(&w->packing.tables[owner], sum->tables[owner].gradients, pieces[2]);
    return !rows.count || add_padded(w, (kl_section){p, (uint32_t)rows.count}, pieces, KL_COUNT(pieces));
}

/* Every server gets a push, even an empty one, since it must have each attempt that a commit names. A
 * gradient that is not finite is left out, because the step will be skipped. */
static void push(kl_worker *w) {
    const kl_sum *total;
    kl_error err;
    bool fits = !kl_gradient_total(&w->gradient, &total, &err);
    w->times.compute = lap(w);
    w->activity = PUSHING;
    if (fits && w->leases.at[0].lease.proof == KL_ONLY_DIGEST) return;
    kl_server_requests_begin(&w->exchange);
    if (fits && w->gradient.is_finite && is_packing(w)) fits = kl_packing_fill(&w->packing, w->spec, total);
    for (uint32_t p = 0; fits && w->gradient.is_finite && p < w->spec->partitions.count; p++)
        fits = add_partition(w, total, p);
    if (fits)
        ask(w, (kl_message){KL_PUSH, .request.lease = w->leases.at[0].lease});
    else
        run_out_of_memory(w);
}

static void report_done(kl_worker *w) {
    const held_lease *first = &w->leases.at[0];
    const kl_job *job = &w->spec->job;
    double squares = job->async && job->clip_norm > 0 && first->lease.work == KL_TRAIN
                         ? kl_gradient_squares(&w->gradient)
                         : 0;
    w->times.push = lap(w);
    kl_buf optimizers = {0};
    if (w->tuned.count) kl_optimizers_codec(&(kl_codec){.out = &optimizers}, &w->tuned);
    kl_message done = {KL_DONE, first->generation,
                       .done = {first->lease.attempt.number, w->gradient.is_finite, squares,
                                kl_span_of(&w->results), kl_span_of(&optimizers),
                                first->lease.proof ? kl_gradient_digest(&w->gradient) : 0,
                                first->lease.work == KL_TRAIN ? first->lease.attempt.count : 0, w->times}};
    done.done.keys = (kl_span){(const uint8_t *)w->keys, w->spec->tables.count * sizeof *w->keys};
    if (w->updater && (first->lease.work == KL_INITIALISE || first->lease.work == KL_SNAPSHOT))
        done.done.digests =
            (kl_span){(const uint8_t *)w->updater->digests, w->spec->tensors.count * sizeof(uint64_t)};
    if (optimizers.failed || w->results.failed)
        run_out_of_memory(w);
    else
        kl_link_send(&w->link, &done);
    kl_buf_free(&optimizers);
    drop_first_lease(w);
}

static double slot_weight(const kl_worker *w) {
    return isnan(w->weight) || !w->task.count ? w->task.count : w->weight;
}

static void note_result(kl_worker *w, double loss) {
    kl_write_f64(&w->results, loss);
    kl_write_f64(&w->results, w->gradient.slot_squares);
    kl_write_f64(&w->results, slot_weight(w));
    kl_write_u32(&w->results, w->task.count);
    kl_metrics_codec(&(kl_codec){.out = &w->results}, &w->metrics);
    w->metrics.count = 0;
}

static void release_initials(kl_worker *w) {
    for (size_t t = 0; w->initials && t < w->spec->tensors.count; t++) free(w->initials[t]);
    free(w->initials);
    w->initials = NULL;
    if (w->updater) kl_updater_drop_initial_state(w->updater);
}

static bool copy_initials(kl_worker *w) {
    w->initials = calloc(w->spec->tensors.count + 1, sizeof *w->initials);
    for (size_t t = 0; w->initials && t < w->spec->tensors.count; t++) {
        const kl_spec_tensor *tensor = &w->spec->tensors.at[t];
        if (!tensor->size_bytes || !kl_tensor_is_in_model(&tensor->declared)) continue;
        w->initials[t] = malloc(tensor->size_bytes);
        if (!w->initials[t]) return false;
        memcpy(w->initials[t], tensor->declared.values, tensor->size_bytes);
    }
    return w->initials;
}

/* Step 0 pushes the initial values in place of a gradient. */
static void initialise(kl_worker *w) {
    kl_error err;
    if (w->overwritten && !w->initials) {
        kl_error_set(&err, KL_EFAILED, 0,
                     "the job's checkpoints are gone: run the command again to train from the start");
        kl_link_abort(&w->link, &err);
    } else if (kl_gradient_add_initial_rows(&w->gradient, &err)) {
        run_out_of_memory(w);
    } else {
        if (w->updater) kl_updater_digest_initial(w->updater, w->overwritten ? w->initials : NULL);
        note_result(w, 0);
        push(w);
    }
}

/* Call it before the caller's tensors are written. */
static void keep_initials(kl_worker *w, bool checkpointed) {
    if (checkpointed)
        release_initials(w);
    else if (!w->overwritten && !copy_initials(w))
        run_out_of_memory(w);
    w->overwritten = true;
}

static void begin_lease(kl_worker *w) {
    const kl_lease *lease = &w->leases.at[0].lease;
    kl_gradient_reset(&w->gradient);
    w->gradient.sampled = lease->sampled;
    w->results.size = w->tuned.count = w->metrics.count = 0;
    w->slot = lease->attempt.first;
    w->activity = PULLING;
    w->times = (kl_times){0};
    memset(w->keys, 0, w->spec->tables.count * sizeof *w->keys);
    lap(w);
    if (lease->work == KL_INITIALISE) {
        initialise(w);
        return;
    }
    keep_initials(w, lease->checkpointed);
    if (w->updater) w->held = lease->version; /* It has its own weights. */
    if (w->updater && lease->work == KL_EVALUATE) kl_updater_keep_buffers(w->updater);
    if (w->held == lease->version || !w->spec->dense_partitions) return;
    kl_server_requests_begin(&w->exchange);
    ask(w, (kl_message){KL_PULL, .request = {.version = lease->version, .held = w->held}});
}

static void end_slot(kl_worker *w, const float *const *gradients, double loss) {
    const kl_lease *lease = &w->leases.at[0].lease;
    kl_place place = kl_sampler_place(&w->spec->job, (uint64_t)lease->step, lease->stride, w->slot);
    float share = (float)((double)place.count / place.step_records);
    float factor = kl_slot_factor(&w->spec->job, place, slot_weight(w));
    kl_error err;
    kl_code rc = kl_gradient_add_slot(&w->gradient, gradients, place.count ? w->bases : NULL, share, factor,
                                      !w->slot, &err);
    note_result(w, loss);
    w->activity = BETWEEN_SLOTS;
    if (rc)
        run_out_of_memory(w);
    else if (++w->slot == lease->attempt.first + lease->attempt.count)
        push(w);
}

/* A slot's changes to the buffers count only through a commit. */
static void reset_buffers(const kl_worker *w) {
    for (size_t t = 0; t < w->spec->tensors.count; t++) {
        const kl_spec_tensor *tensor = &w->spec->tensors.at[t];
        if (tensor->declared.role == KL_BUFFER && tensor->size_bytes)
            memcpy(tensor->declared.values, w->updater ? w->updater->starts[t] : w->bases[t],
                   tensor->size_bytes);
    }
}

static void begin_slot(kl_worker *w) {
    const kl_lease *lease = &w->leases.at[0].lease;
    if (lease->work == KL_SNAPSHOT) {
        w->task = (kl_task){KL_TASK_SAVE, (uint64_t)lease->step, .stride = 1};
        w->activity = COMPUTING;
        return;
    }
    bool evaluates = lease->work == KL_EVALUATE;
    w->weight = NAN;
    w->task = kl_sampler_task(&w->spec->job, (uint64_t)lease->step, lease->stride, evaluates ? 0 : w->slot);
    if (evaluates) {
        w->task = (kl_task){
            KL_TASK_EVALUATE, w->task.step, w->task.epoch, w->slot, .seed = kl_mix(w->task.seed + w->slot),
            .stride = 1};
    } else if (!w->task.count) {
        /* A step with fewer records than slots has empty slots, which the caller never sees. */
        end_slot(w, NULL, 0);
        return;
    }
    reset_buffers(w);
    w->activity = COMPUTING;
}

/* Lets the updater catch up, and gives up the leases that it is then not in the place for. */
static kl_updater_turn poll_updater(kl_worker *w, kl_task *task) {
    kl_updater *updater = w->updater;
    if (updater->log.count) keep_initials(w, updater->checkpointed);
    kl_updater_turn turn = kl_updater_poll(updater, task);
    if (turn == KL_UPDATER_LACKS_MEMORY) run_out_of_memory(w);
    while (turn == KL_UPDATER_IS_FREE && w->leases.count &&
           !kl_updater_suits(updater, &w->leases.at[0].lease)) {
        if (kl_updater_begins_step(updater, &w->leases.at[0].lease, task)) return KL_UPDATER_HAS_TASK;
        give_up_lease(w, KL_NOBODY);
    }
    return turn;
}

bool kl_worker_poll(kl_worker *w, kl_task *task) {
    /* Once the job is done, a caller that is still in a step must be let out of it. */
    if (w->updater && w->link.ended)
        return !w->link.outcome.code && kl_updater_poll(w->updater, task) == KL_UPDATER_HAS_TASK;
    while (!w->link.ended && !is_exchanging(w)) {
        kl_updater_turn turn = w->updater && w->activity == IDLE ? poll_updater(w, task) : KL_UPDATER_IS_FREE;
        if (turn != KL_UPDATER_IS_FREE) return turn == KL_UPDATER_HAS_TASK;
        switch (w->activity) {
        case IDLE:
            if (!w->leases.count || w->link.io->now_us < w->resume_us) return false;
            begin_lease(w);
            break;
        case PULLING:
            if (w->held != w->leases.at[0].lease.version) w->times.pull = lap(w);
            w->held = w->leases.at[0].lease.version;
            w->activity = BETWEEN_SLOTS;
            break;
        case BETWEEN_SLOTS:
            if (w->updater && !kl_updater_suits(w->updater, &w->leases.at[0].lease))
                give_up_lease(w, KL_NOBODY);
            else
                begin_slot(w);
            break;
        case COMPUTING: *task = w->task; return true;
        case PUSHING: report_done(w); break;
        }
    }
    return false;
}

static bool has_task(const kl_worker *w) { return w->activity == COMPUTING && !w->link.ended; }

static bool is_in_update(const kl_worker *w) {
    return w->updater && (w->updater->place == KL_IN_STEP || w->updater->place == KL_IN_CALL);
}

void kl_worker_lookup(kl_worker *w, uint32_t table, const uint64_t *keys, size_t count) {
    w->lookup_width = w->spec->tables.at[table].declared.width;
    w->lookup_count = count;
    if (count && is_in_update(w) && !kl_updater_begin_lookup(w->updater, table, keys, count))
        run_out_of_memory(w);
    if (!has_task(w) || !count) return;
    if (kl_row_lookup_ask(&w->lookup, &w->exchange, &w->spec->tables.at[table], keys, count, w->held,
                          w->leases.at[0].lease.revision))
        w->keys[table][0] += (uint32_t)w->lookup.distinct.count;
    else
        run_out_of_memory(w);
}

bool kl_worker_looked_up(kl_worker *w, float *rows) {
    if (!w->link.ended && is_exchanging(w)) return false;
    if (!w->lookup_count) return true;
    kl_updater_turn turn =
        is_in_update(w) ? kl_updater_poll_lookup(w->updater, &w->lookup) : KL_UPDATER_IS_FREE;
    if (turn == KL_UPDATER_LACKS_MEMORY) run_out_of_memory(w);
    if (turn == KL_UPDATER_WAITS) return false;
    if (has_task(w) || turn == KL_UPDATER_HAS_TASK)
        kl_rows_spread(rows, &w->lookup.distinct, w->lookup.rows.at, w->lookup_width);
    else
        memset(rows, 0, w->lookup_count * w->lookup_width * sizeof *rows);
    return true;
}

void kl_worker_add_rows(kl_worker *w, uint32_t table, const uint64_t *keys, size_t count,
                        const float *gradients) {
    kl_error err;
    if (has_task(w) &&
        kl_gradient_add_rows(&w->gradient, table, keys, count, gradients, &w->lookup.distinct, &err))
        run_out_of_memory(w);
}

/* Every slot of a step sets the same values, so only those of a commit's first slot are sent. Groups that are
 * not tuned still follow the schedule. */
void kl_worker_tune(kl_worker *w, uint32_t group, const kl_optimizer *optimizer) {
    if (!has_task(w) || (w->slot && !w->spec->job.async)) return;
    if (!w->tuned.count && !kl_spec_scheduled(w->spec, w->task.step, &w->tuned))
        run_out_of_memory(w);
    else
        w->tuned.at[group] = *optimizer;
}

bool kl_worker_log(kl_worker *w, const char *name, double value, double weight) {
    return !has_task(w) || kl_metrics_add(&w->metrics, name, weight ? value * weight : 0, weight);
}

void kl_worker_weigh(kl_worker *w, double weight) {
    if (has_task(w)) w->weight = weight;
}

void kl_worker_set_count(kl_worker *w, uint32_t records) {
    if (has_task(w)) w->task.count = records;
}

void kl_worker_submit(kl_worker *w, const float *const *gradients, double loss) {
    if (w->updater && kl_updater_submit(w->updater)) return;
    if (w->updater && w->task.kind == KL_TASK_EVALUATE) reset_buffers(w);
    if (w->activity == COMPUTING) /* The caller may have left a lookup unfinished. */
        kl_server_requests_cancel(&w->exchange, KL_NOBODY);
    if (is_exchanging(w) || !has_task(w)) return;
    if (w->task.kind == KL_TASK_TRAIN) {
        end_slot(w, gradients, loss);
    } else if (w->task.kind == KL_TASK_SAVE) {
        kl_updater_digest(w->updater, NULL);
        kl_gradient_release_tensors(&w->gradient); /* The push copies the weights into those pages. */
        note_result(w, 0);
        push(w);
    } else {
        const kl_attempt *attempt = &w->leases.at[0].lease.attempt;
        note_result(w, 0);
        w->activity = BETWEEN_SLOTS;
        if (++w->slot == attempt->first + attempt->count) report_done(w);
    }
}

/* A map begins a new generation, which voids the leases and the weights of the last one. */
static bool take_map(kl_worker *w, const kl_message *order) {
    while (w->leases.count) give_up_lease(w, KL_NOBODY);
    w->held = KL_NO_VERSION;
    w->resume_us = 0;
    return kl_server_requests_set_map(&w->exchange, w->spec, order->generation, order->bytes);
}

static bool take_lease(kl_worker *w, const kl_message *order) {
    const kl_lease *lease = &order->lease;
    uint32_t slots = kl_work_slots(&w->spec->job, (kl_work)lease->work);
    if (!order->generation || order->generation != w->exchange.generation || !lease->attempt.count ||
        lease->attempt.first + lease->attempt.count > slots ||
        (lease->work == KL_INITIALISE) != !lease->step || (lease->work == KL_SNAPSHOT && !w->updater) ||
        (lease->proof && lease->work != KL_TRAIN))
        return false;
    held_lease held = {.generation = order->generation, .lease = *lease};
    bool copied = !lease->live.size || kl_buf_assign(&held.live, lease->live);
    held.lease.live = kl_span_of(&held.live);
    if (copied && kl_list_push(&w->leases, held)) return true;
    kl_buf_free(&held.live);
    return false;
}

/* Returns false if the order makes no sense, or there is no memory for it. */
static bool obey(kl_worker *w, const kl_message *order) {
    switch (order->type) {
    case KL_MAP: return take_map(w, order);
    case KL_LEASE: return take_lease(w, order);
    case KL_PROGRESS: return w->updater && kl_updater_on_progress(w->updater, order);
    case KL_HOST: w->is_to_host = true; return true;
    default: return false;
    }
}

static void on_receive(kl_machine *machine, kl_conn *conn, const kl_frame *frame) {
    kl_worker *w = (kl_worker *)machine;
    if (conn->tag) {
        kl_server_requests_receive(&w->exchange, conn->tag, frame);
        return;
    }
    kl_message order;
    kl_link_event event = kl_link_receive(&w->link, frame, &order);
    if (event == KL_LINK_ORDER && !obey(w, &order)) {
        kl_link_drop(&w->link);
        event = KL_LINK_LOST;
    }
    if (event == KL_LINK_LOST) lose_master(w);
}

/* Pulled values are read straight into the tensors. If the pull fails half way, `held` has not advanced, so
 * the next pull fetches them all again. */
static bool place_values(kl_worker *w, kl_span sections, kl_pieces *into) {
    kl_reader in = kl_reader_of(sections);
    for (kl_section section; kl_section_read(&in, &section);) {
        if (section.partition >= w->spec->dense_partitions) return false;
        const kl_partition *partition = &w->spec->partitions.at[section.partition];
        size_t size = partition->size_bytes;
        void *place = w->updater ? kl_updater_place(w->updater, section, &size)
                                 : (char *)w->bases[partition->owner] + partition->offset_bytes;
        if (!place || !kl_pieces_add(into, place, size, NULL)) return false;
    }
    return !in.failed;
}

static void on_place(kl_machine *machine, kl_conn *conn, const kl_frame *frame, kl_pieces *into) {
    kl_worker *w = (kl_worker *)machine;
    kl_server_request *call = conn->tag;
    if (!call) return; /* The master sends no bodies. */
    kl_message reply;
    bool valid = call->waiting && kl_message_read(frame->head, &reply) && reply.type == KL_REPLY;
    if (valid && w->exchange.asked == KL_PULL) valid = place_values(w, reply.reply.sections, into);
    for (size_t i = 0; valid && i < call->into.count; i++) valid = kl_list_push(into, call->into.at[i]);
    if (!valid || kl_pieces_size(into) != frame->body_bytes) kl_server_requests_blame(&w->exchange, call);
}

static void on_closed(kl_machine *machine, kl_conn *conn, int cause) {
    (void)cause;
    kl_worker *w = (kl_worker *)machine;
    if (conn->tag) {
        kl_server_requests_closed(&w->exchange, conn->tag);
    } else {
        kl_link_closed(&w->link);
        lose_master(w);
    }
}

static void on_tick(kl_machine *machine) {
    kl_worker *w = (kl_worker *)machine;
    if (kl_link_tick(&w->link) == KL_LINK_LOST) lose_master(w);
    kl_server_requests_tick(&w->exchange);
}

void kl_worker_follow(kl_worker *w, const kl_leader *leader) {
    if (kl_link_follow(&w->link, leader) == KL_LINK_LOST) lose_master(w);
}

kl_code kl_worker_open(kl_io *io, const kl_spec *spec, const kl_hello *hello, kl_worker **out,
                       kl_error *err) {
    *out = NULL;
    kl_worker *w = calloc(1, sizeof *w);
    if (!w) return kl_fail_memory(err);
    w->machine = (kl_machine){on_place, on_receive, on_closed, on_tick};
    w->spec = spec;
    w->held = KL_NO_VERSION;
    kl_link_init(&w->link, io, hello);
    w->link.hello.role = KL_WORKER;
    w->link.hello.spec = spec->text;
    w->exchange.link = &w->link;
    w->bases = calloc(spec->tensors.count + 1, sizeof *w->bases);
    w->keys = calloc(spec->tables.count + 1, sizeof *w->keys);
    bool fits = !kl_gradient_init(&w->gradient, spec, io->thread_pool, err) && w->bases && w->keys;
    for (size_t t = 0; fits && t < spec->tensors.count; t++) {
        const kl_spec_tensor *tensor = &spec->tensors.at[t];
        w->bases[t] =
            tensor->declared.role == KL_BUFFER ? malloc(tensor->size_bytes + 1) : tensor->declared.values;
        fits = w->bases[t] || !tensor->size_bytes || tensor->declared.role == KL_SAVED_STATE;
    }
    if (fits && spec->job.worker_updates)
        fits = (w->updater = kl_updater_new(spec, &w->link, &w->exchange, w->bases));
    if (fits)
        *out = w;
    else
        kl_worker_close(w);
    return fits ? KL_OK : kl_fail_memory(err);
}

void kl_worker_close(kl_worker *w) {
    if (!w) return;
    while (w->leases.count) drop_first_lease(w);
    for (size_t t = 0; w->bases && t < w->spec->tensors.count; t++)
        if (w->spec->tensors.at[t].declared.role == KL_BUFFER) free(w->bases[t]);
    release_initials(w);
    kl_updater_free(w->updater);
    kl_server_requests_free(&w->exchange);
    kl_gradient_free(&w->gradient);
    kl_packing_free(&w->packing, w->spec);
    kl_row_lookup_free(&w->lookup);
    kl_buf_free(&w->results);
    free(w->bases);
    free(w->keys);
    free(w->leases.at);
    free(w->tuned.at);
    free(w);
}

kl_machine *kl_worker_machine(kl_worker *w) { return &w->machine; }
kl_link *kl_worker_link(kl_worker *w) { return &w->link; }
kl_updater *kl_worker_updater(kl_worker *w) { return w->updater; }
bool kl_worker_is_to_host(const kl_worker *w) { return w->is_to_host; }
