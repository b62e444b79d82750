/* record_payload.h: what the records of a TFRecord or RecordIO file hold. Either container may hold either
 * encoding.
 */
#ifndef KL_DATA_FORMATS_RECORD_PAYLOAD_H
#define KL_DATA_FORMATS_RECORD_PAYLOAD_H

#include "data/formats/binary_records.h"

typedef enum { KL_PAYLOAD_OPAQUE, KL_PAYLOAD_EXAMPLE, KL_PAYLOAD_PICKLE } kl_payload;

/* Detects the payload from a source's first block, which has been cut and not yet parsed, and completes the
 * source's description. Returns the `payload` that it was given if the block has no record to go by. */
kl_payload kl_payload_detect(kl_source *source, const kl_input_block *block, kl_payload payload);
/* Does the work of a container format's `parse`. */
bool kl_payload_parse(kl_payload payload, kl_input_block *block, kl_row *row);

#endif
