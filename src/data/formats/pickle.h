/* pickle.h: a pickled record as a row. A dict's keys, or a tuple's or list's places, are its columns. Each
 * holds a number, a string, None, an array, or lists of those, which are flattened; (index, value) tuples in
 * a list are sparse pairs, as in Paddle. */
#ifndef KL_DATA_FORMATS_PICKLE_H
#define KL_DATA_FORMATS_PICKLE_H

#include "data/formats/row.h"

/* In a pickled dict, the value of this key names the label's column. */
#define KL_LABEL_KEY "__label__"

/* Adds the record's names and cells to the row, or rejects the row and returns false. It runs no code from
 * the pickle. */
bool kl_pickle_parse(kl_text bytes, kl_row *row);

#endif
