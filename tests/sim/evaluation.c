#include "sim/evaluation.h"

#include <math.h>

#include "base/json.h"
#include "job/job_dir.h"
#include "job/sampler.h"

void sim_evaluation_draw(kl_job *job) {
    kl_rng rng = {~job->seed};
    uint64_t steps = kl_sampler_steps(job);
    if (!kl_rng_below(&rng, 4)) job->max_steps = steps - kl_rng_below(&rng, steps / 2);
    if (!kl_rng_below(&rng, 3)) {
        job->monitor = "score";
        job->monitor_max = kl_rng_below(&rng, 2);
        job->patience = (uint32_t)kl_rng_below(&rng, 4);
    }
    if (!job->evaluate && !job->monitor) return;
    if (kl_rng_below(&rng, 3)) job->evaluate_every = steps / 12 + 1 + kl_rng_below(&rng, 4);
    job->evaluation_slots = (uint32_t)kl_rng_below(&rng, 9);
}

static bool depends_on_marks(const kl_job *job) { return kl_mix(job->seed + 1) % 3 == 0; }

/* There are few values, so that they tie, and one of them is not a number. */
static double score_of(const kl_job *job, uint64_t steps) {
    uint64_t drawn = kl_derive(job->seed, steps) % 12;
    return drawn ? (double)drawn : NAN;
}

/* These differ so much in size that their sum depends on its order. */
static double term_of(uint32_t slot) { return (slot % 2 ? -1e16 : 1e16) * (slot % 4 < 2) + 0.1 * slot; }

void sim_evaluation_log(const kl_job *job, kl_worker *worker, uint32_t slot, uint64_t steps, float mark) {
    kl_worker_log(worker, "batches", (double)steps, 1);
    kl_worker_log(worker, "score", score_of(job, steps) + (depends_on_marks(job) ? 10 * mark : 0), slot + 1);
    kl_worker_log(worker, "terms", term_of(slot), 1);
    if (!slot) kl_worker_log(worker, "mark", mark, 1);
}

static bool has_every_record(const kl_job *job, sim_storage *store, uint64_t last) {
    double sum = 0;
    for (uint32_t slot = 0; slot < job->evaluation_slots; slot++) sum += term_of(slot);
    uint64_t every = kl_sampler_period_steps(job);
    bool right = true;
    for (uint32_t period = 1; (period - 1) * every < last; period++) {
        json_t *record;
        kl_job_dir_read_epoch(&store->storage, period, &record, &(kl_error){0});
        const json_t *figures = json_object_get(record, job->monitor ? "valid" : "test");
        right &= kl_json_get_real(figures, "batches") == (double)KL_MIN(period * every, last) &&
                 fabs(kl_json_get_real(figures, "terms") - sum / job->evaluation_slots) <
                     1e-9 * fmax(fabs(sum), 1);
        json_decref(record);
    }
    return right;
}

typedef struct {
    uint64_t best, last;
} ending;

static ending expected_ending(const kl_job *job) {
    ending end = {0, 0};
    for (uint32_t waited = 0;
         end.last < kl_sampler_steps(job) && (!job->patience || waited < job->patience);) {
        end.last = KL_MIN(end.last + kl_sampler_period_steps(job), kl_sampler_steps(job));
        double gain = (score_of(job, end.last) - score_of(job, end.best)) * (job->monitor_max ? 1 : -1);
        if (end.best ? gain > 0 : !isnan(score_of(job, end.last))) end.best = end.last;
        waited = end.best == end.last ? 0 : waited + 1;
    }
    return end;
}

sim_failure sim_evaluation_check(const kl_job *job, sim_storage *store, uint64_t steps, float mark) {
    json_t *result;
    kl_storage_get_json(&store->storage, KL_RESULT_FILE, &result, &(kl_error){0});
    ending got = {(uint64_t)kl_json_get_integer(result, "best_step") / kl_sampler_step_commits(job),
                  (uint64_t)kl_json_get_integer(result, "steps") / kl_sampler_step_commits(job)};
    ending want = !job->monitor           ? (ending){0, kl_sampler_steps(job)}
                  : depends_on_marks(job) ? got
                                          : expected_ending(job);
    bool right =
        got.best == want.best && got.last == want.last && steps == (got.best ? got.best : got.last) &&
        json_is_true(json_object_get(result, "stopped_early")) == (got.last < kl_sampler_steps(job)) &&
        (!got.best || (float)kl_json_get_real(json_object_get(result, "valid"), "mark") == mark);
    json_decref(result);
    if (!right) return SIM_WRONG_BEST;
    return job->evaluate && !has_every_record(job, store, got.last) ? SIM_WRONG_EVALUATION : SIM_NO_FAILURE;
}
