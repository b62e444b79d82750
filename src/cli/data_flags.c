#include "cli/data_flags.h"

#include "data/formats/format_list.h"

#define AT(field) offsetof(kl_data_options, field)

const kl_flag kl_column_flags[] = {
    {"label", KL_FLAG_TEXT, AT(label), "COLUMN",
     "what to predict: a name or a 0-based number (default: the last); for IDX images, the label file", 0, 0},
    {"ignore", KL_FLAG_NAMES, AT(ignore), "A,B", "columns to leave out", 0, 0},
    {"numeric", KL_FLAG_NAMES, AT(numeric), "A,B", "columns that are amounts, and nothing else", 0, 0},
    {"categorical", KL_FLAG_NAMES, AT(categorical), "A,B", "columns whose cells are names, such as ids", 0,
     0},
    {"time", KL_FLAG_NAMES, AT(time), "A,B", "columns of dates or times", 0, 0},
    {"list", KL_FLAG_NAMES, AT(list), "A,B", "columns whose cells are lists, such as a|b|c", 0, 0},
    {"text", KL_FLAG_NAMES, AT(text), "A,B", "columns of free text", 0, 0},
    {"weight", KL_FLAG_TEXT, AT(weight), "COLUMN", "how much each record counts", 0, 0},
    {"positive", KL_FLAG_TEXT, AT(positive), "CLASS",
     "whose probability is predicted (default: the larger label)", 0, 0},
    {0},
};

const kl_flag kl_file_flags[] = {
    {"format", KL_FLAG_TEXT, AT(format), "F", KL_FORMAT_NAMES(" or ") " (default: found by content)", 0, 0},
    {"separator", KL_FLAG_TEXT, AT(separator), "C", "between a table's cells: one character, or tab", 0, 0},
    {"decimal", KL_FLAG_TEXT, AT(decimal), ".|,", "the decimal mark of a table", 0, 0},
    {"header", KL_FLAG_TEXT, AT(header), "yes|no", "whether a table's first row names its columns", 0, 0},
    {"encoding", KL_FLAG_TEXT, AT(encoding), "NAME", "of text files, as iconv names it (default UTF-8)", 0,
     0},
    {"skip-bad", KL_FLAG_U64, AT(skip_bad), "N", "skip up to N bad records, and report them (default 0)", 0,
     0},
    {0},
};
