#include "models/learner.h"

#include "models/forward_backward.h"
#include "models/network_inputs.h"

kl_code kl_learner_open(kl_learner *learner, const kl_columns *columns, kl_error *err) {
    const kl_hyperparams *params = learner->params;
    if (kl_network_open(&learner->network, &params->arch, err)) return err->code;
    learner->network.thread_pool = kl_thread_pool_new(params->threads);
    if (!learner->network.thread_pool) return kl_fail_memory(err);
    kl_network_randomise(&learner->network, params->job.seed, params->factor_scale);
    kl_loss_baseline_outputs(&params->objective, columns, learner->network.bias->values);
    return KL_OK;
}

uint32_t kl_learner_group(const kl_learner *learner, const kl_weights *weights) {
    if (weights == learner->network.linear && learner->params->group_count > KL_GROUP_LINEAR)
        return KL_GROUP_LINEAR;
    return weights->bias ? KL_GROUP_BIASES : KL_GROUP_WEIGHTS;
}

kl_code kl_learner_forward(void *context, const kl_batch *batch, kl_error *err) {
    kl_learner *learner = context;
    kl_network *net = &learner->network;
    if (kl_network_set_inputs(net, learner->features, learner->sparse_scaler, batch, err)) return err->code;
    if (net->entries && learner->look_up(learner->table, net->batch.keys, net->entries, net->rows, err))
        return err->code;
    kl_network_forward(net);
    return KL_OK;
}

kl_code kl_learner_train(kl_learner *learner, const kl_batch *batch, double *loss, kl_error *err) {
    kl_network *net = &learner->network;
    if (kl_learner_forward(learner, batch, err)) return err->code;
    *loss = kl_loss_compute(&learner->params->objective, batch, net->outputs, net->output_gradients);
    kl_network_backward(net, (float)learner->params->embedding_l2);
    return KL_OK;
}
