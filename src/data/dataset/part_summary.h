/* part_summary.h: what the parsing of one part (shared_parse.h) found beside its records. It is stored
 * sealed:
 *
 *     stamp | rows | skipped | how | remarks | bad records | records of each file | labels | segments */
#ifndef KL_DATA_DATASET_PART_SUMMARY_H
#define KL_DATA_DATASET_PART_SUMMARY_H

#include "data/dataset/parallel_parse.h"
#include "data/dataset/segments.h"

enum { KL_PART_FILES = 64 };

/* Set `files`, `skipped_before`, and the count and the limit of findings.skips. Zero the rest. */
typedef struct {
    size_t files;
    uint64_t skipped_before; /* Earlier parts had so many bad records, from which `findings` counts on. */
    kl_findings findings;
    uint64_t file_records[KL_PART_FILES];
    /* A class is spelt as in its first record, which the records themselves do not show. */
    kl_buf labels;
    kl_id_map label_places;
} kl_part_summary;

/* Counts a record of the part's file of that index. False if out of memory. */
bool kl_part_summary_add(kl_part_summary *summary, size_t file, const kl_parsed_record *record);
/* Borrows the spelling of a record's label. */
kl_text kl_part_summary_spelling(const kl_part_summary *summary, kl_text record);
/* `stamp` is that of the part's files, and its segments are those from `first_segment` on. */
void kl_part_summary_encode(const kl_part_summary *summary, uint64_t stamp, const kl_segments *segments,
                            size_t first_segment, kl_buf *out);
/* Appends the part's segments. It returns false, and may have done some of that, if the bytes are damaged,
 * have another stamp, or have too many bad records. */
bool kl_part_summary_decode(const kl_buf *bytes, uint64_t stamp, kl_part_summary *summary,
                            kl_segments *segments);
void kl_part_summary_free(kl_part_summary *summary);

#endif
