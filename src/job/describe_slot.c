#include "job/describe_slot.h"

#include <inttypes.h>
#include <stdlib.h>

#include "base/util.h"
#include "job/sampler.h"

enum { MOST_RECORDS_NAMED = 64 };

kl_path kl_name_records(const kl_job *job, uint64_t step, uint32_t stride, uint32_t slot) {
    uint32_t count = slot < job->slots ? kl_sampler_place(job, step, stride, slot).count : 0;
    uint64_t *indices = count ? malloc(count * sizeof *indices) : NULL;
    if (!indices) return (kl_path){""};
    kl_sampler_records(job, step, stride, slot, indices);
    kl_path text = kl_path_of(": of a data set read by index, it holds the records");
    for (uint32_t i = 0; i < KL_MIN(count, MOST_RECORDS_NAMED); i++)
        text = kl_path_of("%s %" PRIu64, text.text, indices[i]);
    free(indices);
    return count > MOST_RECORDS_NAMED ? kl_path_of("%s ...", text.text) : text;
}
