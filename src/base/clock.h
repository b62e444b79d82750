/* clock.h: the real time, for drivers. State machines are told the time instead. */
#ifndef KL_BASE_CLOCK_H
#define KL_BASE_CLOCK_H

#include <stdint.h>

uint64_t kl_now_us(void);  /* This clock is monotonic. */
uint64_t kl_wall_us(void); /* This one counts from 1970. */
static inline uint64_t kl_now_ms(void) { return kl_now_us() / 1000; }
void kl_sleep_ms(uint64_t ms); /* A signal may cut it short. */

#endif
