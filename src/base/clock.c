#include "base/clock.h"

#include <string.h>
#include <time.h>

static uint64_t read_us(clockid_t clock) {
    struct timespec now;
    clock_gettime(clock, &now);
    return (uint64_t)now.tv_sec * 1000000 + (uint64_t)now.tv_nsec / 1000;
}

uint64_t kl_now_us(void) { return read_us(CLOCK_MONOTONIC); }
uint64_t kl_wall_us(void) { return read_us(CLOCK_REALTIME); }

void kl_sleep_ms(uint64_t ms) {
    nanosleep(&(struct timespec){.tv_sec = (time_t)(ms / 1000), .tv_nsec = (long)(ms % 1000) * 1000000},
              NULL);
}

bool kl_wall_us_parse(const char *text, uint64_t *wall_us) {
    struct tm parts = {0};
    const char *rest = strptime(text, "%Y-%m-%dT%H:%M:%S", &parts);
    if (!rest || !strptime(rest + strspn(rest, ".0123456789"), "%z", &parts)) return false;
    long offset_s = parts.tm_gmtoff;
    time_t seconds = timegm(&parts) - offset_s;
    *wall_us = seconds > 0 ? (uint64_t)seconds * 1000000 : 0;
    return true;
}
