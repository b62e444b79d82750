/* tf_example.h: tf.train.Example, in the wire format of protocol buffers:
 *
 *     Example  { 1: Features }           Features { 1: repeated { 1: name, 2: Feature } }
 *     Feature  { one of 1: BytesList, 2: FloatList, 3: Int64List }, each list { 1: repeated value }
 *
 * Numbers may be packed or not, and unknown fields are passed over. */
#ifndef KL_DATA_FORMATS_TF_EXAMPLE_H
#define KL_DATA_FORMATS_TF_EXAMPLE_H

#include "data/formats/row.h"

/* Adds the record's names and cells to the row, or rejects the row and returns false. */
bool kl_example_parse(kl_text bytes, kl_row *row);

#endif
