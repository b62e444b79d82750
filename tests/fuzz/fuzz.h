/* fuzz.h: what the libFuzzer targets share. */
#ifndef KL_TEST_FUZZ_H
#define KL_TEST_FUZZ_H

#include "base/fs.h"
#include "checkpoint/manifest.h"
#include "data/formats/text.h"

typedef struct {
    const char *name;                           /* NULL ends a table */
    void (*run)(kl_text bytes, uint8_t choice); /* the input's first byte chooses among its options */
} fuzz_target;

extern const fuzz_target fuzz_data_targets[], fuzz_wire_targets[], fuzz_stored_targets[],
    fuzz_inference_targets[];

/* Counts through the targets of all the tables. NULL after the last. */
const fuzz_target *fuzz_target_at(size_t index);
/* Runs the target that $FUZZ_TARGET names. */
int LLVMFuzzerTestOneInput(const uint8_t *bytes, size_t size);

/* Replaces one of two files in memory. */
kl_path fuzz_write_file(int slot, kl_text bytes);
/* Of the small finished job in $FUZZ_JOB. */
const kl_catalog *fuzz_catalog(void);
kl_storage fuzz_storage(void);

static inline kl_text fuzz_text_of(const kl_buf *buf) {
    return (kl_text){buf->size ? (const char *)buf->data : "", buf->size};
}

static inline kl_span fuzz_span_of(kl_text text) { return (kl_span){(const uint8_t *)text.at, text.size}; }

#endif
