/* model.h: what the simulated workers train. Each tensor shows one kind of fault:
 *
 * - counts: the counting model. After E epochs every weight is E, or records were lost or repeated. Where the
 * batch grows it is a buffer, which no gain scales.
 * - marks: every gradient adds one number to all its elements, which lie on all the servers. If they ever
 * differ, the servers' histories have forked. With nonces, that number is new in every attempt, so that a
 * replay cannot hide it.
 * - clock, read and since, in async mode: every update adds 1 to the clock, and writes the clock that it
 * pulled into its own element of `read`. Its element of `since` has a momentum of 1, so it counts the updates
 * from there to the end. Together they give each gradient's age, without asking the master.
 * - the rest depend on the weights that were pulled, so a stale read changes the model's bytes. */
#ifndef KL_SIM_MODEL_H
#define KL_SIM_MODEL_H

#include "sim/failure.h"
#include "sim/world.h"
#include "worker/worker.h"

enum {
    SIM_MOST_RECORDS = 64,
    SIM_MOST_BATCH = 16,
    SIM_MARKS = 96,
    SIM_WEIGHTS = 19,
    SIM_WIDTH = 3,
    SIM_FIRST_GRADIENT = 6, /* The number of that tensor, in a job whose workers run the update. */
    SIM_MOST_UPDATES = 320
};

typedef struct {
    kl_job job;
    bool has_table, has_nonces, is_impostor;
    uint64_t last_step;   /* Unless it is 0, the workers' script stops the job here. */
    const json_t *parent; /* It is NULL unless the job continues another (parent.h). */
} sim_recipe;

typedef struct {
    sim_recipe recipe;
    bool is_faulty; /* Some of its gradients are wrong, or its next update is. */
    kl_spec *spec;
    float counts[SIM_MOST_RECORDS], marks[SIM_MARKS], weights[SIM_WEIGHTS], mean[2], frozen[40];
    float clock, read[SIM_MOST_UPDATES], since[SIM_MOST_UPDATES];
    int64_t batches;
    uint64_t records[SIM_MOST_RECORDS], keys[SIM_MOST_RECORDS];
    float rows[SIM_MOST_RECORDS * SIM_WIDTH];
    /* The rest is for script.h. */
    struct {
        float counts[SIM_MOST_RECORDS], marks[SIM_MARKS], weights[SIM_WEIGHTS];
    } gradients;
    struct {
        uint64_t step;
        float velocity[SIM_WEIGHTS + 1];
    } state;
    float value;
    uint32_t action;
    bool is_second_pass;
} sim_model;

sim_recipe sim_recipe_draw(kl_rng *rng);
void sim_model_init(sim_model *model, const sim_recipe *recipe, kl_rng *nonces);

/* A task in two halves, with the wait for its lookup between them. The first gives what is wrong with the
 * weights that were pulled. */
sim_failure sim_model_begin(sim_model *model, kl_worker *worker, const kl_task *task);
void sim_model_finish(sim_model *model, kl_worker *worker, const kl_task *task, kl_rng *nonces);

/* Returns what is wrong with a finished job's folder. */
sim_failure sim_model_check(const sim_recipe *recipe, sim_storage *store);
/* Whether two finished jobs agree in all that a child takes from its parent. */
bool sim_models_agree(const sim_storage *a, const sim_storage *b);

#endif
