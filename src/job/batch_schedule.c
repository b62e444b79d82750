#include "job/batch_schedule.h"

#include <ctype.h>
#include <stdlib.h>

#include "base/error.h"
#include "base/util.h"
#include "job/sampler.h"

uint32_t kl_batch_schedule_count_up_to(const kl_batch_schedule *strides, uint64_t step) {
    uint32_t count = strides->count;
    while (count && strides->at[count - 1].step > step) count--;
    return count;
}

uint32_t kl_batch_schedule_at(const kl_batch_schedule *strides, uint64_t step) {
    uint32_t count = kl_batch_schedule_count_up_to(strides, step);
    return count ? strides->at[count - 1].stride : 1;
}

uint32_t kl_batch_schedule_update(const kl_batch_schedule *strides, const kl_job *job, uint64_t step) {
    uint32_t next = kl_batch_schedule_count_up_to(strides, step);
    uint32_t stride = kl_sampler_stride(job, step, kl_batch_schedule_at(strides, step));
    return next < strides->count ? KL_MIN(stride, (uint32_t)(strides->at[next].step - step)) : stride;
}

void kl_batch_schedule_codec(kl_codec *codec, kl_batch_schedule *strides) {
    kl_codec_up_to(codec, &strides->count, KL_MOST_STRIDES);
    for (uint32_t i = 0; i < strides->count; i++) {
        kl_codec_u32(codec, &strides->at[i].step);
        kl_codec_u32(codec, &strides->at[i].stride);
        if (codec->in && (!strides->at[i].stride || strides->at[i].step <= (i ? strides->at[i - 1].step : 0)))
            codec->in->failed = true;
    }
}

void kl_batch_schedule_print(const kl_batch_schedule *strides, const kl_job *job, kl_buf *out) {
    bool from_start = kl_batch_schedule_count_up_to(strides, 1);
    if (!from_start) kl_buf_printf(out, "1:%u", job->batch_size);
    for (uint32_t i = 0; i < strides->count; i++)
        kl_buf_printf(out, "%s%u:%u", i || !from_start ? "," : "", strides->at[i].step,
                      strides->at[i].stride * job->batch_size);
}

static bool read_number(const char **text, unsigned long long *out) {
    char *end;
    if (!isdigit((unsigned char)**text)) return false;
    *out = strtoull(*text, &end, 10);
    *text = end;
    return true;
}

kl_code kl_batch_schedule_parse(const char *text, const kl_job *job, kl_batch_schedule *out, kl_error *err) {
    out->count = 0;
    for (unsigned long long last = 0, step, size; text; last = step) {
        const char *item = text;
        if (!read_number(&text, &step) || *text++ != ':' || !read_number(&text, &size) ||
            (*text && *text != ','))
            return kl_fail(err, KL_EINVAL, 0,
                           "the batch schedule must be STEP:BATCH_SIZE pairs with commas between, such as "
                           "1:32,200:64; it has '%.24s'",
                           item);
        if (step <= last || step > kl_sampler_steps(job))
            return kl_fail(err, KL_EINVAL, 0,
                           "the batch schedule has step %llu, but its steps must rise from 1 to at most %llu",
                           step, (unsigned long long)kl_sampler_steps(job));
        if (!size || size % job->batch_size || size > job->max_batch_size)
            return kl_fail(err, KL_EINVAL, 0,
                           "the batch schedule has the size %llu, but each must be a multiple of the batch "
                           "size (%u), up to the maximum (%u)",
                           size, job->batch_size, job->max_batch_size);
        text = *text ? text + 1 : NULL;
        uint32_t stride = (uint32_t)(size / job->batch_size);
        if (stride == kl_batch_schedule_at(out, step)) continue;
        if (out->count == KL_MOST_STRIDES)
            return kl_fail(err, KL_EINVAL, 0, "the batch schedule has over %d changes", KL_MOST_STRIDES);
        out->at[out->count].step = (uint32_t)step;
        out->at[out->count++].stride = stride;
    }
    return KL_OK;
}
