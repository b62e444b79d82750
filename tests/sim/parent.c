#include "sim/parent.h"

#include <stdlib.h>
#include <string.h>

#include "master/view.h"

/* Keeps what decides each step's update in exact mode, and nothing that varies from run to run. */
static sim_recipe plain_recipe(const sim_recipe *like, uint32_t epochs) {
    const kl_job *job = &like->job;
    return (sim_recipe){.job = {.records = job->records,
                                .batch_size = job->batch_size,
                                .epochs = epochs,
                                .slots = job->slots,
                                .seed = job->seed,
                                .clip_norm = job->clip_norm,
                                .compression = job->compression ? KL_BFLOAT16 : KL_UNCOMPRESSED},
                        .has_table = like->has_table};
}

void sim_parent_init(sim_parent *parent, const sim_recipe *child) {
    parent->source = (kl_parent_source){0};
    sim_cluster_init(&parent->cluster, child->job.seed);
    parent->cluster.recipe = plain_recipe(child, 1 + (uint32_t)sim_below(&parent->cluster.world, 2));
    parent->cluster.servers = 1 + (uint32_t)sim_below(&parent->cluster.world, 3);
    parent->cluster.checkpoint_ms = sim_below(&parent->cluster.world, 2); /* It may then be incremental. */
}

void sim_parent_give(sim_parent *parent, sim_cluster *child) {
    sim_storage *store = &parent->cluster.world.store;
    kl_path id = kl_path_of("{\"kilter_format\": 1, \"id\": \"%016llx\"}",
                            (unsigned long long)parent->cluster.leader.job_id);
    kl_error err;
    if (!parent->source.description &&
        (kl_storage_put(&store->storage, "job.json", id.text, strlen(id.text), KL_PUT_DURABLE, &err) ||
         kl_parent_source_open(&parent->source, &store->storage, SIM_FOLDER, &err)))
        abort();
    parent->folder = *store;
    child->parent = parent;
    child->parent_storage = &parent->folder.storage;
    child->recipe.parent = parent->source.description;
    child->recipe.job.earlier_epochs = parent->cluster.recipe.job.epochs;
}

void sim_parent_delete_if_allowed(sim_cluster *child) {
    if (!child->parent || !child->leading || !child->leading->node->machine) return;
    kl_master_view master = kl_master_inspect(child->leading->master);
    if (master.phase == KL_LEASING && *master.ctx->checkpoint->name.text)
        child->parent->folder.objects.count = 0;
}

void sim_parent_free(sim_parent *parent) {
    kl_parent_source_close(&parent->source);
    sim_cluster_free(&parent->cluster);
}

bool sim_parent_joined_recipe(const sim_recipe *child, sim_recipe *whole) {
    const kl_job *job = &child->job;
    *whole = plain_recipe(child, job->earlier_epochs + job->epochs);
    return child->parent && !child->has_nonces && !job->max_batch_size && !job->max_steps && !job->monitor &&
           !job->worker_updates;
}
