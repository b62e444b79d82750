#include "sim/model.h"

#include <math.h>
#include <stdlib.h>
#include <string.h>

#include "base/fs.h"
#include "job/job_dir.h"
#include "job/parent.h"
#include "job/sampler.h"
#include "job/saved_state.h"
#include "sim/evaluation.h"

enum { PLAIN_GROUP, ADAM_GROUP, COASTING_GROUP, EXACT_TENSORS = 6, TENSORS = 9 };

sim_recipe sim_recipe_draw(kl_rng *rng) {
    sim_recipe recipe = {0};
    kl_job *job = &recipe.job;
    job->records = 5 + kl_rng_below(rng, SIM_MOST_RECORDS - 5);
    job->batch_size = 7 + (uint32_t)kl_rng_below(rng, SIM_MOST_BATCH - 7);
    job->epochs = 2 + (uint32_t)kl_rng_below(rng, 4);
    job->slots = 1 + (uint32_t)kl_rng_below(rng, 7);
    job->seed = kl_rng_next(rng);
    job->clip_norm = (double[]){0, 0, 1e9, 2}[kl_rng_below(rng, 4)];
    job->evaluate = !kl_rng_below(rng, 3);
    recipe.has_table = kl_rng_below(rng, 2);
    job->async = !kl_rng_below(rng, 3);
    if (job->async) job->staleness = (int32_t)kl_rng_below(rng, 7);
    recipe.has_nonces = job->async || kl_rng_below(rng, 2);
    job->compression =
        (kl_compression[]){KL_BFLOAT16, KL_BFLOAT16_FEEDBACK, 0, 0, 0, 0}[kl_mix(job->seed) % 6];
    if (job->compression == KL_BFLOAT16_FEEDBACK)
        recipe.has_nonces = true; /* Feedback does not promise equal bytes. */
    /* Feedback would blur the ages, and so would bfloat16 above 256. */
    if (job->async && job->compression)
        job->compression = kl_sampler_commits(job) <= 256 ? KL_BFLOAT16 : KL_UNCOMPRESSED;
    if (!job->async && job->slots > 1 && job->records > 3 * (uint64_t)job->batch_size && job->seed % 4) {
        job->max_batch_size = SIM_MOST_RECORDS;
        job->epochs += 10; /* The batch needs time to grow. */
    }
    sim_evaluation_draw(job);
    job->worker_updates = !job->async && !job->max_batch_size && kl_mix(job->seed + 2) % 3;
    if (job->worker_updates && !job->evaluate && !job->monitor && !job->max_steps)
        recipe.last_step = kl_mix(job->seed + 3) % (2 * kl_sampler_steps(job));
    return recipe;
}

static float draw(kl_rng *rng) { return (float)kl_rng_unit(rng) - 0.5F; }

/* The tensors that keep count of this job start afresh, so that it is checked like any other. */
static void start_from_parent(sim_model *model) {
    static const char *const own[] = {"counts", "batches", "clock", "read", "since"};
    kl_error err;
    if (kl_spec_set_parent(model->spec, model->recipe.parent, &err)) abort();
    for (size_t i = 0; i < (model->recipe.job.async ? KL_COUNT(own) : 2); i++)
        if (kl_spec_start_afresh(model->spec, own[i], &err)) abort();
}

/* The three parameters become the workers' own, and each gets a tensor for its gradient. */
static void declare_for_updaters(sim_model *model, const kl_tensor *tensors) {
    float *const gradients[] = {model->gradients.counts, model->gradients.marks, model->gradients.weights};
    kl_error err;
    for (size_t t = 0; t < SIM_FIRST_GRADIENT + KL_COUNT(gradients); t++) {
        kl_tensor tensor = tensors[t % SIM_FIRST_GRADIENT];
        kl_path name = kl_path_of("%s%s", tensor.name, t < SIM_FIRST_GRADIENT ? "" : ".grad");
        tensor.name = name.text;
        tensor.group = KL_NO_GROUP;
        if (t < KL_COUNT(gradients)) tensor.role = KL_ASSIGNED;
        if (t >= SIM_FIRST_GRADIENT) tensor.values = gradients[t - SIM_FIRST_GRADIENT];
        if (kl_spec_add_tensor(model->spec, &tensor, &err)) abort();
    }
    if (kl_state_declare(model->spec, &err)) abort();
}

static void declare(sim_model *model) {
    kl_optimizer plain = kl_optimizer_defaults(KL_SGD), adam = kl_optimizer_defaults(KL_ADAM);
    plain.lr = 1;
    kl_optimizer coasting = plain;
    coasting.momentum = 1;
    uint64_t updates = model->recipe.job.async ? kl_sampler_commits(&model->recipe.job) : 0;
    const kl_tensor tensors[TENSORS] = {
        {"counts",
         model->recipe.job.max_batch_size ? KL_BUFFER : KL_PARAMETER,
         KL_F32,
         1,
         {model->recipe.job.records},
         PLAIN_GROUP,
         model->counts},
        {"marks", KL_PARAMETER, KL_F32, 1, {SIM_MARKS}, PLAIN_GROUP, model->marks},
        {"weights", KL_PARAMETER, KL_F32, 1, {SIM_WEIGHTS}, ADAM_GROUP, model->weights},
        {"mean", KL_BUFFER, KL_F32, 1, {KL_COUNT(model->mean)}, 0, model->mean},
        {"batches", KL_BUFFER, KL_I64, 0, {0}, 0, &model->batches},
        {"frozen", KL_FROZEN, KL_F32, 1, {KL_COUNT(model->frozen)}, 0, model->frozen},
        {"clock", KL_PARAMETER, KL_F32, 0, {0}, PLAIN_GROUP, &model->clock},
        {"read", KL_PARAMETER, KL_F32, 1, {updates}, PLAIN_GROUP, model->read},
        {"since", KL_PARAMETER, KL_F32, 1, {updates}, COASTING_GROUP, model->since},
    };
    kl_table_config table = {.name = "table",
                             .width = SIM_WIDTH,
                             .group = ADAM_GROUP,
                             .init_scale = 0.1F,
                             .admit_count = 2,
                             .evict_steps = 4};
    kl_error err;
    kl_code rc = kl_spec_new(&model->recipe.job, &model->spec, &err);
    if (rc || kl_spec_add_group(model->spec, &plain, &err) || kl_spec_add_group(model->spec, &adam, &err) ||
        kl_spec_add_group(model->spec, &coasting, &err))
        abort();
    if (model->recipe.job.worker_updates) declare_for_updaters(model, tensors);
    for (size_t t = 0; !model->recipe.job.worker_updates && t < (updates ? TENSORS : EXACT_TENSORS); t++)
        if (kl_spec_add_tensor(model->spec, &tensors[t], &err)) abort();
    if (kl_spec_add_text(model->spec, "settings", "data", "always the same", &err)) abort();
    if (model->recipe.parent) start_from_parent(model);
    if ((model->recipe.has_table && kl_spec_add_table(model->spec, &table, &err)) ||
        kl_spec_seal(model->spec, &err))
        abort();
}

void sim_model_init(sim_model *model, const sim_recipe *recipe, kl_rng *nonces) {
    *model = (sim_model){.recipe = *recipe};
    model->recipe.job.seed += recipe->is_impostor;
    kl_rng rng = {recipe->job.seed};
    float mark = recipe->has_nonces ? draw(nonces) : 0;
    for (size_t i = 0; i < SIM_MARKS; i++) model->marks[i] = mark;
    for (size_t i = 0; i < SIM_WEIGHTS; i++) model->weights[i] = draw(&rng);
    for (size_t i = 0; i < KL_COUNT(model->frozen); i++) model->frozen[i] = draw(&rng);
    declare(model);
}

static bool is_uniform(const float *marks) {
    for (size_t i = 1; i < SIM_MARKS; i++)
        if (marks[i] != marks[0]) return false;
    return true;
}

sim_failure sim_model_begin(sim_model *model, kl_worker *worker, const kl_task *task) {
    if (task->kind == KL_TASK_TRAIN)
        kl_sampler_records(&model->spec->job, task->step, task->stride, task->slot, model->records);
    for (uint32_t i = 0; i < task->count; i++) model->keys[i] = model->records[i] % 23;
    if (model->recipe.has_table) kl_worker_lookup(worker, 0, model->keys, task->count);
    bool in_step = !model->spec->job.async || task->kind == KL_TASK_EVALUATE;
    if (!in_step && task->slot) return SIM_NO_FAILURE; /* Only slot 0 counts batches. */
    if (in_step && !is_uniform(model->marks)) return SIM_FORKED;
    int64_t ahead =
        model->batches - ((int64_t)task->step - (task->kind == KL_TASK_TRAIN && !model->is_second_pass));
    return ahead < 0 || (ahead && in_step) ? SIM_WRONG_VERSION
                                           : SIM_NO_FAILURE; /* A withdrawn lease may be behind. */
}

/* In some exact jobs, slots weigh up to four times their records. */
static double slot_weight(const kl_job *job, const kl_task *task, uint32_t slot) {
    kl_task other = kl_sampler_task(job, task->step, task->stride, slot);
    bool weighs = !job->async && !job->max_batch_size && !job->compression && kl_mix(job->seed + 1) % 3 == 0;
    return other.count * (weighs ? 1.0 + (double)(other.seed >> 62) : 1);
}

void sim_model_finish(sim_model *model, kl_worker *worker, const kl_task *task, kl_rng *nonces) {
    if (task->kind == KL_TASK_EVALUATE) {
        sim_evaluation_log(&model->spec->job, worker, task->slot, (uint64_t)model->batches, model->marks[0]);
        kl_worker_submit(worker, NULL, 0);
        return;
    }
    kl_rng rng = {task->seed};
    float counts[SIM_MOST_RECORDS] = {0}, marks[SIM_MARKS], weights[SIM_WEIGHTS],
          mark = draw(model->recipe.has_nonces ? nonces : &rng);
    uint64_t step_in_lineage = model->spec->job.earlier_steps + task->step;
    float signal = model->mean[0] + model->frozen[step_in_lineage % KL_COUNT(model->frozen)];
    double weight = slot_weight(&model->spec->job, task, task->slot), step_weight = 0;
    for (uint32_t s = 0; s < model->spec->job.slots; s++)
        step_weight += slot_weight(&model->spec->job, task, s);
    kl_worker_weigh(worker, weight);
    float one = -(float)step_weight / (float)weight; /* Once weighted, it adds 1. */
    bool grows = model->spec->job.max_batch_size;
    for (uint32_t i = 0; i < task->count; i++)
        (grows ? model->counts : counts)[model->records[i]] += grows ? -one : one;
    float read[SIM_MOST_UPDATES] = {0}, since[SIM_MOST_UPDATES] = {0};
    size_t update = model->spec->job.async ? (task->step - 1) * model->spec->job.slots + task->slot : 0;
    read[update] = one * roundf(model->clock);
    since[update] = one;
    for (uint32_t i = 0; model->recipe.has_table && i < task->count * SIM_WIDTH; i++) {
        signal += model->rows[i];
        model->rows[i] += model->weights[i % SIM_WEIGHTS];
    }
    for (size_t i = 0; i < SIM_MARKS; i++) marks[i] = mark;
    for (size_t i = 0; i < SIM_WEIGHTS; i++)
        weights[i] = model->weights[(i + 1) % SIM_WEIGHTS] * draw(&rng) + signal;
    if (model->is_faulty && !model->spec->job.worker_updates && kl_rng_below(nonces, 2))
        marks[kl_rng_below(nonces, SIM_MARKS)] += 1;
    model->mean[0] = 0.9F * model->mean[0] + 0.1F * model->weights[0];
    bool is_first = !model->is_second_pass;
    model->batches += is_first * task->stride;
    if (model->recipe.has_table && is_first)
        kl_worker_add_rows(worker, 0, model->keys, task->count, model->rows);
    const float *all[TENSORS + 1] = {grows || !is_first ? NULL : counts,
                                     marks,
                                     task->seed % 4 ? weights : NULL,
                                     [EXACT_TENSORS] = &one,
                                     read,
                                     since};
    if (model->spec->job.worker_updates) memcpy(all + SIM_FIRST_GRADIENT, all, 3 * sizeof *all);
    kl_worker_submit(worker, all, 1);
}

/* The span is empty if the file has no such tensor. */
static kl_span find_tensor(const kl_buf *file, const char *name) {
    kl_reader in = {.at = file->data, .left = file->size};
    size_t length = kl_read_u64(&in);
    const uint8_t *text = kl_read_bytes(&in, length);
    json_t *header = text ? json_loadb((const char *)text, length, 0, NULL) : NULL;
    json_int_t begin = 0, end = 0;
    json_unpack(header, "{s{s[II]}}", name, "data_offsets", &begin, &end);
    json_decref(header);
    kl_read_bytes(&in, (size_t)begin);
    const uint8_t *bytes = kl_read_bytes(&in, (size_t)(end - begin));
    return (kl_span){bytes, bytes ? (size_t)(end - begin) : 0};
}

static bool read_tensor(const kl_buf *file, const char *name, void *values, size_t count) {
    kl_span tensor = find_tensor(file, name);
    if (tensor.size != count * sizeof(float)) return false;
    memcpy(values, tensor.data, tensor.size);
    return true;
}

bool sim_models_agree(const sim_storage *a, const sim_storage *b) {
    static const char *const names[] = {"marks", "weights", "mean", "frozen", "table.keys", "table.rows"};
    bool agree = true;
    for (size_t i = 0; i < KL_COUNT(names); i++) {
        kl_span left = find_tensor(&sim_storage_find(a, KL_MODEL_FILE)->bytes, names[i]),
                right = find_tensor(&sim_storage_find(b, KL_MODEL_FILE)->bytes, names[i]);
        agree &= left.size == right.size && (!left.size || !memcmp(left.data, right.data, left.size));
    }
    return agree;
}

/* Every record counts once in each whole epoch, and once more if the steps after those have it. */
static bool is_counted_right(const kl_job *job, float *counts, uint64_t steps) {
    uint64_t epochs = steps / kl_sampler_epoch_steps(job), records[SIM_MOST_RECORDS];
    for (uint64_t step = epochs * kl_sampler_epoch_steps(job) + 1; step <= steps; step++) {
        for (uint32_t slot = 0; slot < job->slots; slot++) {
            kl_sampler_records(job, step, 1, slot, records);
            for (uint32_t i = kl_sampler_place(job, step, 1, slot).count; i--;) counts[records[i]]--;
        }
    }
    for (size_t i = 0; i < job->records; i++)
        if (fabsf(counts[i] - (float)epochs) > 1e-3F) return false;
    return true;
}

static bool is_within_bound(const kl_job *job, const kl_buf *file) {
    float clock, read[SIM_MOST_UPDATES], since[SIM_MOST_UPDATES];
    size_t updates = kl_sampler_commits(job);
    if (!read_tensor(file, "clock", &clock, 1) || !read_tensor(file, "read", read, updates) ||
        !read_tensor(file, "since", since, updates))
        return false;
    for (size_t i = 0; i < updates; i++) /* An empty slot makes no update. */
        if (since[i] > 0 && roundf(clock - since[i] - read[i]) > (float)job->staleness) return false;
    return true;
}

sim_failure sim_model_check(const sim_recipe *recipe, sim_storage *store) {
    kl_job settled = recipe->job;
    const kl_job *job = &settled;
    if (kl_sampler_settle(&settled, &(kl_error){0})) abort();
    const sim_object *file = sim_storage_find(store, KL_MODEL_FILE);
    float counts[SIM_MOST_RECORDS], marks[SIM_MARKS];
    uint64_t steps;
    if (!file || !read_tensor(&file->bytes, "batches", &steps, sizeof steps / sizeof(float)) ||
        !read_tensor(&file->bytes, "counts", counts, job->records) ||
        !read_tensor(&file->bytes, "marks", marks, SIM_MARKS))
        return SIM_UNREADABLE_MODEL;
    if (!is_uniform(marks)) return SIM_FORKED;
    bool clipped = job->clip_norm > 0 && job->clip_norm < 1e9 && !job->max_batch_size;
    bool is_stopped = recipe->last_step && recipe->last_step < kl_sampler_steps(job);
    if (!clipped &&
        !is_counted_right(job, counts, job->monitor || is_stopped ? steps : kl_sampler_steps(job)))
        return SIM_MISCOUNTED;
    if (is_stopped) return steps == recipe->last_step ? SIM_NO_FAILURE : SIM_WRONG_BEST;
    if (job->async && !clipped && !is_within_bound(job, &file->bytes)) return SIM_TOO_STALE;
    return sim_evaluation_check(job, store, steps, marks[0]);
}
