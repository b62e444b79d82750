#include "models/train_options.h"

#include <math.h>

kl_train_options kl_train_options_empty(void) {
    return (kl_train_options){
        .goal = KL_NOT_CHOSEN,
        .model = KL_NOT_CHOSEN,
        .mode = KL_NOT_CHOSEN,
        .staleness = KL_NOT_CHOSEN,
        .optimizer = KL_NOT_CHOSEN,
        .table_optimizer = KL_NOT_CHOSEN,
        .schedule = KL_NOT_CHOSEN,
        .embedding_l2 = NAN,
        .lr = NAN,
        .table_lr = NAN,
        .momentum = NAN,
        .weight_decay = NAN,
        .beta1 = NAN,
        .beta2 = NAN,
        .rho = NAN,
        .eps = NAN,
        .l1 = NAN,
        .l2 = NAN,
        .clip_norm = NAN,
    };
}

void kl_train_options_free(kl_train_options *options) {
    kl_strings_free(&options->paths);
    json_decref(options->parent);
    json_decref(options->parent_model);
    kl_strings_free(&options->test_paths);
    kl_strings_free(&options->valid);
}

static kl_data_options with_paths(kl_data_options data, const kl_strings *paths) {
    data.paths = (const char *const *)paths->at;
    data.path_count = paths->count;
    return data;
}

kl_data_options kl_train_data(const kl_train_options *options) {
    return with_paths(options->data, &options->paths);
}

kl_data_options kl_test_data(const kl_train_options *options) {
    kl_data_options data = with_paths(options->data, &options->test_paths);
    data.label = options->test_label;
    return data;
}
