/* clock.h: the real time, for drivers. State machines are told the time instead. */
#ifndef KL_BASE_CLOCK_H
#define KL_BASE_CLOCK_H

#include <stdbool.h>
#include <stdint.h>

uint64_t kl_now_us(void);  /* This clock is monotonic. */
uint64_t kl_wall_us(void); /* This one counts from 1970. */
static inline uint64_t kl_now_ms(void) { return kl_now_us() / 1000; }
void kl_sleep_ms(uint64_t ms); /* A signal may cut it short. */
/* Reads a time of RFC 3339, such as 2026-01-31T12:00:00Z, to the second. Returns false if it is none. */
bool kl_wall_us_parse(const char *text, uint64_t *wall_us);

#endif
