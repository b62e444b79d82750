/* data_print.h: what `kilter data stats` and `kilter data head` print. */
#ifndef KL_CLI_DATA_PRINT_H
#define KL_CLI_DATA_PRINT_H

#include "data/formats/input.h"

kl_code kl_show_stats(const kl_input *input, const kl_data_options *options, bool json, kl_error *err);
kl_code kl_show_head(const kl_input *input, const kl_data_options *options, uint32_t rows, bool json,
                     kl_error *err);

#endif
