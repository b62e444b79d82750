#include "worker/updater.h"

#include <stdlib.h>
#include <string.h>

#include "base/hash.h"
#include "base/shm.h"
#include "job/sampler.h"
#include "job/saved_state.h"
#include "proto/rule_switches.h"

enum { BACKOFF_US = 20000 }; /* A request that has failed is repeated after this. */

kl_updater *kl_updater_new(const kl_spec *spec, kl_link *link, kl_server_requests *exchange,
                           void *const *bases) {
    kl_updater *u = malloc(sizeof *u);
    if (!u) return NULL;
    *u = (kl_updater){.spec = spec, .link = link, .exchange = exchange, .bases = bases};
    u->update.figures = u->named;
    size_t count = spec->tensors.count;
    u->starts = calloc(count, sizeof *u->starts);
    u->digests = calloc(count, sizeof *u->digests);
    u->stored = calloc(count, sizeof *u->stored);
    u->update.has_gradient = u->has_gradient = calloc(count, sizeof *u->has_gradient);
    bool fits = u->starts && u->digests && u->stored && u->has_gradient;
    for (size_t t = 0; fits && t < count; t++)
        if (u->spec->tensors.at[t].declared.role == KL_BUFFER)
            fits = (u->starts[t] = malloc(u->spec->tensors.at[t].size_bytes + 1));
    if (!fits) kl_updater_free(u);
    return fits ? u : NULL;
}

static void drop_entry(kl_updater *u, size_t index) {
    kl_commit_free(&u->log.at[index].commit);
    kl_buf_free(&u->log.at[index].values);
    kl_list_remove(&u->log, index);
}

static void cut_log(kl_updater *u, size_t count) {
    while (u->log.count > count) drop_entry(u, u->log.count - 1);
}

static void drop_state(kl_updater *u) {
    kl_blob_release(u->state);
    u->state = NULL;
}

void kl_updater_drop_initial_state(kl_updater *u) {
    kl_blob_release(u->initial_state);
    u->initial_state = NULL;
}

void kl_updater_free(kl_updater *u) {
    if (!u) return;
    cut_log(u, 0);
    for (size_t t = 0; u->starts && t < u->spec->tensors.count; t++) free(u->starts[t]);
    drop_state(u);
    kl_blob_release(u->initial_state);
    kl_buf_free(&u->result);
    void *arrays[] = {u->starts, u->digests, u->stored, u->has_gradient, u->log.at, u->keys.at, u};
    for (size_t i = 0; i < KL_COUNT(arrays); i++) free(arrays[i]);
}

/* ---- The log ---- */

/* A snapshot at the end of the log is kept, since the master sends nothing more until it has been loaded. */
static void lose_state(kl_updater *u) {
    if (u->request) kl_server_requests_cancel(u->exchange, KL_NOBODY);
    while (u->log.count > 1) drop_entry(u, 0);
    if (u->log.count && (u->link->ended || !kl_commit_is_snapshot(&u->log.at[0].commit))) cut_log(u, 0);
    u->request = KL_NO_REQUEST;
    u->has_state = u->has_result = u->is_digested = false;
    u->must_report = true;
}

static bool starts_with(kl_span whole, kl_span start) {
    return start.size <= whole.size && (!start.size || !memcmp(whole.data, start.data, start.size));
}

/* A worker may have more values than a new master, which then takes them from its report. */
static bool agree(const kl_log_entry *entry, kl_span values) {
    kl_span own = kl_span_of(&entry->values);
    return starts_with(values, own) || starts_with(own, values);
}

static bool is_parent(const kl_updater *u, const kl_log_entry *entry, const kl_commit *commit) {
    if (!kl_obeys(u->link->io, KL_RULE_LINEAGE) && entry->commit.step == commit->step - !commit->revision &&
        (!commit->revision || entry->commit.revision + 1 == commit->revision))
        return true;
    return entry->hash == commit->parent_hash &&
           kl_commit_hash(kl_span_of(&entry->values)) == commit->values_hash;
}

/* Takes `end`, which has no values yet. Entries after it are cut off: their commits reached no server that
 * has survived, and the caller has not taken them. */
static bool extend_log(kl_updater *u, kl_log_entry end, kl_span values) {
    size_t kept = u->log.count;
    while (kept && u->log.at[kept - 1].hash != end.hash && !is_parent(u, &u->log.at[kept - 1], &end.commit))
        kept--;
    bool is_known = kept && u->log.at[kept - 1].hash == end.hash;
    if (!kept || (is_known && !agree(&u->log.at[kept - 1], values))) {
        lose_state(u);
        kept = is_known = 0;
    }
    cut_log(u, kept);
    bool is_wanted = !is_known && (kept || kl_commit_is_snapshot(&end.commit));
    if (!is_wanted || !kl_list_push(&u->log, end)) {
        kl_commit_free(&end.commit);
        if (!is_known) return !is_wanted;
    }
    kl_buf *own = &u->log.at[u->log.count - 1].values;
    return values.size <= own->size || kl_buf_assign(own, values);
}

bool kl_updater_on_progress(kl_updater *u, const kl_message *message) {
    kl_log_entry end = {.hash = kl_commit_hash(message->progress.commit)};
    bool valid =
        message->generation == u->exchange->generation &&
        kl_commit_read(message->progress.commit, &end.commit) &&
        (!end.commit.digests.size || end.commit.digests.size == u->spec->tensors.count * sizeof *u->digests);
    if (!valid) kl_commit_free(&end.commit);
    if (!valid || !extend_log(u, end, message->progress.values)) return false;
    if (u->generation != message->generation) u->resume_us = 0;
    u->generation = message->generation;
    u->told_bytes = message->progress.values.size;
    u->runs_call = message->progress.runs_call;
    u->wants_digests = message->progress.wants_digests;
    u->checkpointed = message->progress.checkpointed;
    u->must_report = true;
    return true;
}

static bool has_master(const kl_updater *u) {
    return u->link->welcomed && u->generation && u->generation == u->exchange->generation;
}

static bool report(kl_updater *u, kl_updater_wait wait, uint64_t blamed) {
    if (!has_master(u) || (!u->must_report && !blamed)) return true;
    kl_position position = {
        .wait = wait, .step = u->step, .stops = u->stops, .has_strayed = u->has_strayed, .blamed = blamed};
    kl_buf values = {0};
    if (u->has_state) {
        const kl_log_entry *taken = &u->log.at[0];
        position.commit_hash = taken->hash;
        position.taken_bytes = u->taken_bytes;
        if (u->has_result || taken->values.size > u->told_bytes)
            kl_write_bytes(&values, taken->values.data, taken->values.size);
        if (u->has_result) kl_write_bytes(&values, u->result.data, u->result.size);
        position.values = kl_span_of(&values);
    }
    if (wait == KL_WAITS_BETWEEN_STEPS && u->wants_digests)
        position.digests =
            (kl_span){(const uint8_t *)u->digests, u->spec->tensors.count * sizeof *u->digests};
    bool fits = !values.failed;
    if (fits) kl_link_send(u->link, &(kl_message){KL_POSITION, u->generation, .position = position});
    kl_buf_free(&values);
    u->must_report = u->has_strayed = false;
    return fits;
}

/* ---- Tensors ---- */

static bool is_assigned(const kl_spec_tensor *tensor) {
    return tensor->declared.role != KL_PARAMETER && tensor->declared.role != KL_SAVED_STATE;
}

/* No digest is 0, which in a commit stands for one that is not known. */
static uint64_t digest_of(const kl_spec_tensor *tensor, const void *values) {
    return is_assigned(tensor) ? kl_hash(values, tensor->size_bytes, 0) | 1 : 0;
}

void kl_updater_digest(kl_updater *u, void *const *tensors) {
    const kl_spec_tensor *all = u->spec->tensors.at;
    for (size_t t = 0; (tensors || !u->is_digested) && t < u->spec->tensors.count; t++)
        u->digests[t] = digest_of(&all[t], tensors ? tensors[t] : all[t].declared.values);
    u->is_digested = !tensors && u->has_state && u->place == KL_AT_BOUNDARY;
}

void kl_updater_digest_initial(kl_updater *u, void *const *tensors) {
    if (u->spec->job.start_from)
        memset(u->digests, 0, u->spec->tensors.count * sizeof *u->digests);
    else
        kl_updater_digest(u, tensors);
}

static void note_stored(kl_updater *u, const kl_commit *snapshot) {
    memcpy(u->stored, snapshot->digests.data, snapshot->digests.size);
}

/* Steps change the servers' buffers too, so `stored` says nothing about those. */
bool kl_updater_has_changed(const kl_updater *u, uint32_t t) {
    const kl_spec_tensor *tensor = &u->spec->tensors.at[t];
    return is_assigned(tensor) && (tensor->declared.role == KL_BUFFER || u->digests[t] != u->stored[t]);
}

static void copy_buffers(const kl_updater *u, void *const *to, void *const *from) {
    for (size_t t = 0; t < u->spec->tensors.count; t++) {
        const kl_spec_tensor *tensor = &u->spec->tensors.at[t];
        if (tensor->declared.role == KL_BUFFER && tensor->size_bytes)
            memcpy(to ? to[t] : tensor->declared.values, from ? from[t] : tensor->declared.values,
                   tensor->size_bytes);
    }
}

void kl_updater_keep_buffers(kl_updater *u) { copy_buffers(u, u->starts, NULL); }

kl_piece kl_updater_state_piece(const kl_updater *u, uint32_t partition, bool is_initial) {
    kl_blob *state = is_initial ? u->initial_state : u->state;
    const kl_spec_tensor *tensor = kl_spec_state(u->spec);
    size_t size = state->size / tensor->partition_count;
    return (kl_piece){state->data + size * (partition - tensor->first_partition), size, state};
}

void *kl_updater_place(kl_updater *u, kl_section section, size_t *size_bytes) {
    const kl_partition *partition = &u->spec->partitions.at[section.partition];
    const kl_spec_tensor *tensor = &u->spec->tensors.at[partition->owner];
    if (tensor->declared.role != KL_SAVED_STATE) {
        u->has_gradient[partition->owner] = tensor->declared.role == KL_PARAMETER;
        *size_bytes = partition->size_bytes;
        return (char *)u->bases[partition->owner] + partition->offset_bytes;
    }
    size_t whole = (size_t)section.rows * tensor->partition_count;
    if (!section.rows || section.rows > KL_MAX_STATE_PIECE) return NULL;
    if (!u->state) u->state = kl_blob_new(whole);
    *size_bytes = section.rows;
    return u->state && u->state->size == whole ? kl_updater_state_piece(u, section.partition, false).data
                                               : NULL;
}

/* ---- Requests to the servers ---- */

static kl_updater_turn pull(kl_updater *u, const kl_log_entry *entry, int64_t held) {
    u->request_hash = entry->hash;
    kl_message request = {KL_PULL,
                          .request = {.version = entry->commit.step, .revision = entry->commit.revision}};
    request.request.held = held;
    return kl_server_requests_ask(u->exchange, request) ? KL_UPDATER_WAITS : KL_UPDATER_LACKS_MEMORY;
}

static bool may_ask(const kl_updater *u) { return has_master(u) && u->link->io->now_us >= u->resume_us; }

/* A tensor whose values are already the snapshot's, as frozen ones usually are, stays off the network. */
static kl_updater_turn begin_load(kl_updater *u) {
    if (!may_ask(u)) return KL_UPDATER_WAITS;
    drop_state(u);
    note_stored(u, &u->log.at[0].commit);
    kl_updater_digest(u, NULL);
    kl_server_requests_begin(u->exchange);
    for (uint32_t p = 0; p < u->spec->dense_partitions; p++) {
        uint32_t t = u->spec->partitions.at[p].owner;
        if (u->spec->tensors.at[t].declared.role == KL_SAVED_STATE || kl_updater_has_changed(u, t))
            kl_section_write(&kl_server_requests_reader(u->exchange, p)->sections,
                             (kl_section){.partition = p});
    }
    u->request = KL_LOADING_SNAPSHOT;
    return pull(u, &u->log.at[0], INT64_MAX);
}

static kl_updater_turn begin_pull(kl_updater *u) {
    if (!may_ask(u)) return KL_UPDATER_WAITS;
    memset(u->has_gradient, 0, u->spec->tensors.count * sizeof *u->has_gradient);
    kl_server_requests_begin(u->exchange);
    u->request = KL_PULLING_GRADIENT;
    return pull(u, &u->log.at[1], u->log.at[1].commit.step - 1);
}

/* Ends the request, and returns whether it has brought what the log still needs. A request fails in every
 * recovery, and is then repeated. But once a later commit exists, the servers no longer have the answer. */
static bool end_request(kl_updater *u) {
    size_t index = u->request == KL_PULLING_GRADIENT;
    u->request = KL_NO_REQUEST;
    if (index >= u->log.count || u->log.at[index].hash != u->request_hash) return false;
    if (!u->exchange->failed) return true;
    u->resume_us = u->link->io->now_us + BACKOFF_US;
    if (index + 1 < u->log.count) lose_state(u);
    if (u->exchange->blamed)
        report(u, u->has_state ? KL_WAITS_FOR_SERVERS : KL_WAITS_FOR_STATE, u->exchange->blamed);
    return false;
}

/* ---- The caller's tasks ---- */

/* The seed differs with each commit of a step, and from those of its slots. */
static kl_updater_turn give(kl_updater *u, kl_task_kind kind, kl_task *task) {
    kl_task first = u->step ? kl_sampler_task(&u->spec->job, (uint64_t)u->step, 1, 0) : (kl_task){0};
    uint64_t stream = kind == KL_TASK_UPDATE && u->has_state ? 1 + u->log.at[0].commit.revision : 0;
    *task = (kl_task){kind, first.step, first.epoch, .seed = kl_derive(first.seed, stream), .stride = 1};
    if (kind == KL_TASK_STEP || kind == KL_TASK_UPDATE || kind == KL_TASK_RESULT) u->place = KL_IN_STEP;
    u->update.is_void = !u->has_state;
    u->given = kind;
    u->must_report = true;
    return KL_UPDATER_HAS_TASK;
}

static kl_updater_turn end_load(kl_updater *u, kl_task *task) {
    if (!u->state || !kl_state_bytes(u->state, &u->bytes)) {
        kl_error err;
        kl_error_set(&err, KL_ECORRUPT, 0, "the servers' snapshot has no sound state");
        kl_link_abort(u->link, &err);
        return KL_UPDATER_WAITS;
    }
    copy_buffers(u, NULL, u->bases);
    for (size_t t = 0; t < u->spec->tensors.count; t++)
        if (!u->stored[t]) u->stored[t] = digest_of(&u->spec->tensors.at[t], u->bases[t]);
    u->has_state = true;
    u->taken_bytes = u->stops = 0;
    u->step = u->log.at[0].commit.step;
    return give(u, KL_TASK_LOAD, task);
}

/* Returns whether the commit has ended the caller's pass. */
static bool take_commit(kl_updater *u) {
    drop_entry(u, 0);
    const kl_commit *commit = &u->log.at[0].commit;
    u->taken_bytes = u->has_result = 0;
    u->must_report = true;
    if (kl_commit_is_snapshot(commit)) note_stored(u, commit);
    if (!kl_commit_has_gradient(commit)) return false;
    /* A skipped step brings the servers no buffers, so theirs lack what the last update made of them. */
    copy_buffers(u, NULL, commit->skipped ? u->starts : u->bases);
    u->update.loss = commit->loss;
    u->figures = commit->figures;
    u->update.figure_count = u->figures.count;
    for (uint32_t i = 0; i < u->figures.count; i++)
        u->named[i] = (kl_figure){u->figures.at[i].name, u->figures.at[i].sum / u->figures.at[i].weight};
    u->update.is_skipped = commit->skipped;
    return true;
}

static kl_updater_turn take_value(kl_updater *u, kl_task *task) {
    const kl_buf *values = &u->log.at[0].values;
    kl_reader in = {.at = values->data + u->taken_bytes, .left = values->size - u->taken_bytes};
    kl_codec_span(&(kl_codec){.in = &in}, &u->bytes);
    u->taken_bytes = in.failed ? values->size : values->size - in.left;
    u->has_result = false;
    return give(u, KL_TASK_RESULT, task);
}

static bool has_next_step(const kl_updater *u) {
    return u->place == KL_AT_BOUNDARY && !u->stops && (uint64_t)u->step < kl_sampler_steps(&u->spec->job);
}

static kl_updater_turn begin_step(kl_updater *u, kl_task *task) {
    u->step++;
    u->passes = 0;
    u->is_digested = false;
    return give(u, KL_TASK_STEP, task);
}

static kl_updater_turn without_state(kl_updater *u, kl_task *task) {
    if (!report(u, KL_WAITS_FOR_STATE, KL_NOBODY)) return KL_UPDATER_LACKS_MEMORY;
    u->bytes = (kl_span){0};
    if (u->place != KL_AT_BOUNDARY)
        return give(u, u->place == KL_IN_PASS ? KL_TASK_UPDATE : KL_TASK_RESULT, task);
    return u->log.count ? begin_load(u) : KL_UPDATER_IS_FREE;
}

/* The log holds what other workers have asked for. If this caller asks for something else, they differ. */
static kl_updater_turn follow_log(kl_updater *u, kl_task *task) {
    bool has_value = u->taken_bytes < u->log.at[0].values.size;
    if (has_value && u->place == KL_IN_CALL) return take_value(u, task);
    if (!has_value && !kl_commit_has_gradient(&u->log.at[1].commit)) return begin_pull(u);
    if (!has_value && u->place == KL_IN_PASS && u->log.at[1].commit.step == u->step) return begin_pull(u);
    if (has_next_step(u) && (has_value || u->log.at[1].commit.step > u->step)) return begin_step(u, task);
    lose_state(u);
    u->has_strayed = true;
    return without_state(u, task);
}

static kl_updater_turn wait_at_end(kl_updater *u, kl_task *task) {
    static const kl_updater_wait waits[] = {[KL_AT_BOUNDARY] = KL_WAITS_BETWEEN_STEPS,
                                            [KL_IN_PASS] = KL_WAITS_FOR_SLOTS,
                                            [KL_IN_CALL] = KL_WAITS_FOR_VALUE};
    bool is_asked = has_master(u) && u->told_bytes == u->taken_bytes;
    if (u->place == KL_IN_CALL && u->runs_call && is_asked && !u->has_result)
        return give(u, KL_TASK_CALL, task);
    if (u->place == KL_AT_BOUNDARY && u->wants_digests && !u->is_digested)
        return give(u, KL_TASK_FLUSH, task);
    return report(u, waits[u->place], KL_NOBODY) ? KL_UPDATER_IS_FREE : KL_UPDATER_LACKS_MEMORY;
}

kl_updater_turn kl_updater_poll(kl_updater *u, kl_task *task) {
    if (u->place == KL_IN_STEP) u->place = KL_AT_BOUNDARY;
    if (u->link->ended) lose_state(u);
    if (u->request && u->exchange->waiting) return KL_UPDATER_WAITS;
    bool was_load = u->request == KL_LOADING_SNAPSHOT;
    if (u->request && end_request(u)) {
        if (was_load) return end_load(u, task);
        if (take_commit(u)) return give(u, KL_TASK_UPDATE, task);
    }
    if (!u->has_state) return without_state(u, task);
    drop_state(u);
    bool is_at_end = u->log.count == 1 && u->taken_bytes == u->log.at[0].values.size;
    return is_at_end ? wait_at_end(u, task) : follow_log(u, task);
}

static bool is_current(const kl_updater *u, const kl_lease *lease) {
    return u->has_state && u->log.count == 1 && u->taken_bytes == u->log.at[0].values.size &&
           lease->version == u->log.at[0].commit.step && lease->revision == u->log.at[0].commit.revision;
}

bool kl_updater_suits(const kl_updater *u, const kl_lease *lease) {
    if (lease->work == KL_INITIALISE) return true;
    return is_current(u, lease) && lease->step == u->step &&
           u->place == (lease->work == KL_TRAIN ? KL_IN_PASS : KL_AT_BOUNDARY);
}

bool kl_updater_begins_step(kl_updater *u, const kl_lease *lease, kl_task *task) {
    return lease->work == KL_TRAIN && is_current(u, lease) && has_next_step(u) &&
           lease->step == u->step + 1 && begin_step(u, task) == KL_UPDATER_HAS_TASK;
}

void kl_updater_request(kl_updater *u, kl_request request) {
    if (request == KL_REQUEST_STOP) u->stops = true;
    if (request == KL_REQUEST_CALL) u->place = KL_IN_CALL;
    if (request != KL_REQUEST_PASS) return;
    u->place = KL_IN_PASS;
    u->passes++;
    kl_updater_keep_buffers(u);
}

void *kl_updater_reserve(kl_updater *u, size_t size_bytes) {
    u->has_reserved = true;
    if (u->place == KL_IN_CALL) {
        u->result.size = 0;
        kl_write_u32(&u->result, (uint32_t)size_bytes);
        return kl_buf_extend(&u->result, size_bytes + 1) ? u->result.data + (--u->result.size - size_bytes)
                                                         : NULL;
    }
    drop_state(u);
    void *memory = kl_state_new(u->spec, size_bytes, &u->state);
    if (memory) kl_shm_prefault(u->state, u->link->io->thread_pool);
    return memory;
}

bool kl_updater_submit(kl_updater *u) {
    kl_task_kind kind = u->given;
    u->given = KL_TASK_END;
    u->has_reserved = false;
    if (kind == KL_TASK_FLUSH) kl_updater_digest(u, NULL);
    if (kind == KL_TASK_CALL) u->has_result = u->has_state;
    return kind == KL_TASK_LOAD || kind == KL_TASK_FLUSH || kind == KL_TASK_CALL;
}

bool kl_updater_begin_lookup(kl_updater *u, uint32_t table, const uint64_t *keys, size_t count) {
    if (!kl_list_reserve(&u->keys, count)) return false;
    if (u->request) kl_server_requests_cancel(u->exchange, KL_NOBODY);
    u->request = KL_NO_REQUEST;
    memcpy(u->keys.at, keys, count * sizeof *keys);
    u->keys.count = count;
    u->table = table;
    return true;
}

kl_updater_turn kl_updater_poll_lookup(kl_updater *u, kl_row_lookup *lookup) {
    if (u->link->ended) lose_state(u);
    if (u->request && u->exchange->waiting) return KL_UPDATER_WAITS;
    if (u->request && end_request(u)) return KL_UPDATER_HAS_TASK;
    if (!u->has_state) return KL_UPDATER_IS_FREE;
    if (!may_ask(u)) return KL_UPDATER_WAITS;
    const kl_log_entry *taken = &u->log.at[0];
    u->request = KL_LOOKING_UP;
    u->request_hash = taken->hash;
    return kl_row_lookup_ask(lookup, u->exchange, &u->spec->tables.at[u->table], u->keys.at, u->keys.count,
                             taken->commit.step, taken->commit.revision)
               ? KL_UPDATER_WAITS
               : KL_UPDATER_LACKS_MEMORY;
}
