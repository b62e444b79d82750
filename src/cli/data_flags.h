/* data_flags.h: the flags that say how to read files. The target of both tables is a kl_data_options. */
#ifndef KL_CLI_DATA_FLAGS_H
#define KL_CLI_DATA_FLAGS_H

#include "base/flags.h"
#include "kilter/data.h"

extern const kl_flag kl_column_flags[]; /* --label and the kinds of column: not where a model knows them */
extern const kl_flag kl_file_flags[];   /* --format and the others that a model does not remember */

#endif
