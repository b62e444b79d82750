/* sparse_text.h: the sparse features of one column, written as in the format that the column came from. Both
 * calls add a cell for each feature, or reject the row and return false. */
#ifndef KL_DATA_FORMATS_SPARSE_TEXT_H
#define KL_DATA_FORMATS_SPARSE_TEXT_H

#include "data/formats/row.h"

/* `text` is `index:value ...`. */
bool kl_libsvm_add_features(kl_text text, uint32_t column, kl_row *row);
/* `text` is `feature[:value] ...`, and `name` is that of its namespace, with the bar. */
bool kl_vowpal_wabbit_add_features(kl_text name, double scale, kl_text text, uint32_t column, kl_row *row);

#endif
