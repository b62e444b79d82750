/* file_rules.h: what data files have in common, whether they are in a folder or in a bucket. */
#ifndef KL_DATA_FORMATS_FILE_RULES_H
#define KL_DATA_FORMATS_FILE_RULES_H

#include <strings.h>

#include "data/formats/text.h"

#define KL_PATTERN_MARKS "*?[{"
/* This message takes the table's folder. */
#define KL_TABLE_WITH_HISTORY                                                                                \
    "%s is a Delta Lake or Hudi table, whose folder also keeps rows that were deleted or replaced; export "  \
    "it as plain Parquet"

typedef struct {
    uint64_t size_bytes;
    uint64_t version;    /* It changes when the file does, whatever its path. */
    uint64_t changed_us; /* The wall time of the last change. It is 0 in a bucket. */
} kl_file_facts;

/* Only the start of `name` counts. */
static inline bool kl_is_data_name(const char *name) {
    return name[0] != '.' && name[0] != '_' && strncasecmp(name, "readme", 6) != 0;
}

static inline bool kl_is_table_history(kl_text name) {
    return kl_text_is(name, "_delta_log") || kl_text_is(name, ".hoodie");
}

#endif
