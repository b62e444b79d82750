/* parse_time.h: dates and times as people and programs write them, as seconds since 1970 in UTC. */
#ifndef KL_DATA_SCHEMA_PARSE_TIME_H
#define KL_DATA_SCHEMA_PARSE_TIME_H

#include "data/formats/parse_number.h"

enum { KL_HOUR_SECONDS = 3600, KL_DAY_SECONDS = 24 * KL_HOUR_SECONDS };

/* How a date such as 01/02/2026 is meant. */
typedef enum { KL_ORDER_UNKNOWN, KL_DAY_FIRST, KL_MONTH_FIRST } kl_date_order;

typedef struct {
    double seconds;      /* A time with no zone is taken as UTC, and one with no date as on 1970-01-01. */
    kl_date_order order; /* It is unknown unless the text can be a date in only one of the two orders. */
} kl_time;

/* Gives KL_NUMBER_AMBIGUOUS if the date depends on an order that is unknown. */
kl_reading kl_time_read(kl_text text, kl_date_order order, kl_time *out);
/* Says whether a number is a date as 20260131 is, or a time as 20260131235959 is. */
bool kl_time_from_digits(double number, double *seconds);
/* Says whether a number is a spreadsheet's count of days, for a date from 1950 to 2049. */
bool kl_time_from_serial(double number, double *seconds);
/* Tells by its size whether a Unix time counts seconds, milliseconds, microseconds or nanoseconds. */
double kl_time_from_unix(double number);

/* Gives 2026-01-31, or 2026-01-31 23:59:59 if it is not midnight. */
kl_digits kl_time_spell(double seconds);

#endif
