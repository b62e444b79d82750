/* shared_parse.h: lets processes on any number of machines parse one data set into a bucket.
 *
 * The files are divided into parts. One process, the lead, goes through the parts in order, since the
 * statistics and the chunks depend on the order of the records. The others parse parts from the far end, and
 * leave each as segments with a summary, which the lead reads in place of the files. A part's records depend
 * only on its files, so nobody waits for anybody: the lead parses whatever it finds unfinished. */
#ifndef KL_DATA_DATASET_SHARED_PARSE_H
#define KL_DATA_DATASET_SHARED_PARSE_H

#include "data/dataset/index_build.h"
#include "data/dataset/segments.h"

typedef struct kl_shared_parse kl_shared_parse;

/* Everything is borrowed. */
typedef struct {
    kl_storage *storage;
    const char
        *prefix; /* The processes that share the work meet here. It stands for the files and options. */
    const kl_log *log;
    bool alone;            /* The lead trusts no stored part. */
    kl_segments *segments; /* The lead's pass leaves its records here. */
    _Atomic uint64_t
        *least_rows; /* The lead sets it to the sample size of its pass, and a helper follows it. */
} kl_shared_parse_options;

/* Returns NULL if out of memory. */
kl_shared_parse *kl_shared_parse_new(kl_shared_parse_options options);
void kl_shared_parse_free(kl_shared_parse *shared); /* accepts NULL */
/* A pass over this source gets all the records. It gives KL_ECORRUPT if a stored part is damaged. */
kl_record_source kl_shared_parse_lead(kl_shared_parse *shared);
/* A pass over this one parses the parts that nobody has claimed, and then fails, having got no record. */
kl_record_source kl_shared_parse_help(kl_shared_parse *shared);

#endif
