#include "models/local_model.h"

#include <stdlib.h>

#include "job/optimizer_settings.h"
#include "params/optimizer_step.h"

static kl_code look_up(void *context, const uint64_t *keys, size_t count, float *rows, kl_error *err) {
    kl_local_model *model = context;
    uint32_t width = model->learner.params->table.width;
    if (kl_distinct_find(&model->keys, keys, count, err)) return err->code;
    if (!kl_list_reserve(&model->rows, model->keys.count * width)) return kl_fail_memory(err);
    kl_table_lookup(model->table, model->keys.keys, model->keys.count, model->rows.at);
    kl_rows_spread(rows, &model->keys, model->rows.at, width);
    return KL_OK;
}

/* An optimizer keeps its state right after the weights. */
static kl_code add_optimizer_state(kl_weights *weights, const kl_optimizer *optimizer, kl_error *err) {
    size_t count = kl_weights_count(weights);
    float *values =
        reallocarray(weights->values, count * (1 + kl_optimizer_state_count(optimizer)), sizeof *values);
    if (!values) return kl_fail_memory(err);
    weights->values = values;
    kl_update_reset(optimizer, values, count);
    return KL_OK;
}

kl_code kl_local_model_open(kl_local_model *model, const kl_learner *like, const kl_columns *columns,
                            uint64_t epoch_steps, kl_error *err) {
    const kl_hyperparams *params = like->params;
    kl_network *net = &model->learner.network;
    *model = (kl_local_model){.learner = *like};
    model->learner.look_up = look_up;
    model->learner.table = model;
    if (kl_learner_open(&model->learner, columns, err)) return err->code;
    for (uint32_t i = 0; i < net->weight_count; i++)
        if (add_optimizer_state(&net->weights[i],
                                &params->groups[kl_learner_group(&model->learner, &net->weights[i])], err))
            return err->code;
    if (!params->arch.fields) return KL_OK;
    kl_table_shape shape = {.width = params->table.width,
                            .optimizer = params->groups[KL_GROUP_TABLE],
                            .seed = kl_rows_seed(params->job.seed, params->table.name),
                            .init_scale = params->table.init_scale,
                            .admit_count = params->table.admit_count,
                            .evict_steps = params->table.evict_steps,
                            .repeats_after = epoch_steps};
    return kl_table_open(&shape, &model->budget, &model->table, err);
}

void kl_local_model_close(kl_local_model *model) {
    kl_table_close(model->table);
    free(model->rows.at);
    kl_rows_free(&model->gradients);
    kl_distinct_free(&model->keys);
    kl_network_close(&model->learner.network);
}

static double sum_of_squares(const float *values, size_t count) {
    double sum = 0;
    for (size_t i = 0; i < count; i++) sum += (double)values[i] * values[i];
    return sum;
}

static float clipping_scale(const kl_local_model *model) {
    const kl_hyperparams *params = model->learner.params;
    const kl_network *net = &model->learner.network;
    if (!(params->job.clip_norm > 0)) return 1;
    double squares = sum_of_squares(model->gradients.gradients, model->gradients.count * params->table.width);
    for (uint32_t i = 0; i < net->weight_count; i++)
        squares += sum_of_squares(net->weights[i].gradient, kl_weights_count(&net->weights[i]));
    return (float)fmin(params->job.clip_norm / sqrt(squares), 1);
}

kl_code kl_local_model_step(kl_local_model *model, const kl_batch *batch, double rate, kl_error *err) {
    const kl_hyperparams *params = model->learner.params;
    kl_network *net = &model->learner.network;
    double loss;
    model->gradients.count = 0;
    if (kl_learner_train(&model->learner, batch, &loss, err) ||
        (net->entries &&
         kl_rows_gather(&model->gradients, &model->keys, net->row_gradients, params->table.width, err)))
        return err->code;
    uint64_t step = ++model->steps;
    float scale = clipping_scale(model);
    for (uint32_t i = 0; i < net->weight_count; i++) {
        kl_weights *weights = &net->weights[i];
        kl_optimizer optimizer =
            kl_hyperparams_scaled(params, kl_learner_group(&model->learner, weights), rate);
        kl_update_apply(&optimizer, step, scale, weights->values, weights->gradient,
                        kl_weights_count(weights));
    }
    kl_optimizer optimizer = kl_hyperparams_scaled(params, KL_GROUP_TABLE, rate);
    return model->table ? kl_table_apply(model->table, step, &model->gradients, &optimizer, step, scale, err)
                        : KL_OK;
}
