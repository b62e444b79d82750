/* format_list.h: the one list of formats. Detection, the values of --format, its error and its help all come
 * from here. */
#ifndef KL_DATA_FORMATS_FORMAT_LIST_H
#define KL_DATA_FORMATS_FORMAT_LIST_H

/* A row has the text that precedes the name in a sentence, the name for --format, the kl_format that reads
 * it, and any kl_read_settings that the name implies. Detection tries the binary formats and then the text
 * ones, each from the last row to the first, so a format with a stricter signature belongs further down. */
#define KL_FORMATS(ROW, last_joint)                                                                          \
    ROW("", "csv", kl_format_csv, .not_blanks = true)                                                        \
    ROW(", ", "tsv", kl_format_csv, .separator = '\t')                                                       \
    ROW(", ", "whitespace", kl_format_csv, .separator = ' ')                                                 \
    ROW(", ", "criteo", kl_format_csv, .separator = '\t', .criteo = true)                                    \
    ROW(", ", "libsvm", kl_format_libsvm)                                                                    \
    ROW(", ", "libffm", kl_format_libffm)                                                                    \
    ROW(", ", "vw", kl_format_vw)                                                                            \
    ROW(", ", "jsonl", kl_format_jsonl)                                                                      \
    ROW(", ", "parquet", kl_format_parquet)                                                                  \
    ROW(", ", "idx", kl_format_idx)                                                                          \
    ROW(", ", "tfrecord", kl_format_tfrecord)                                                                \
    ROW(last_joint, "recordio", kl_format_recordio)

/* The names as one string literal, such as "csv, tsv or idx". */
#define KL_FORMAT_NAMES(last_joint) KL_FORMATS(KL_FORMAT_NAME, last_joint)
#define KL_FORMAT_NAME(joint, name, ...) joint name

#endif
