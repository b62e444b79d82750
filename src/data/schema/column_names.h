/* column_names.h: what a column's name suggests. Names are English, in snake_case, camelCase or words. */
#ifndef KL_DATA_SCHEMA_COLUMN_NAMES_H
#define KL_DATA_SCHEMA_COLUMN_NAMES_H

#include <stdbool.h>

bool kl_name_suggests_id(const char *name);
/* A time may be a duration, but a date may not. */
bool kl_name_suggests_date(const char *name);
bool kl_name_suggests_time(const char *name);
bool kl_name_suggests_label(const char *name);
/* A name such as "weight" may also be that of a parcel's or a person's, but "sample_weight" may not. */
bool kl_name_may_be_weight(const char *name);
bool kl_name_suggests_weight(const char *name);

#endif
