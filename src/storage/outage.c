#include "storage/outage.h"

#include <pthread.h>

#include "base/clock.h"
#include "base/system_info.h"

enum { NOTICE_MS = 2000, IMPATIENT_MS = 1500, FIRST_CONTACT_MS = 5000, PATIENT_MS = 600000 };

static const kl_log *_Atomic outage_log;
static atomic_bool has_answered, stops_waiting;

static pthread_mutex_t mutex = PTHREAD_MUTEX_INITIALIZER; /* It guards the rest. */
static uint64_t failing_since_ms;                         /* It is 0 while requests work. */
static bool is_noticed;
static kl_error last_cause;

static void reset_mutex(void) { mutex = (pthread_mutex_t)PTHREAD_MUTEX_INITIALIZER; }
static void reset_at_fork(void) { pthread_atfork(NULL, NULL, reset_mutex); }

static void lock(void) {
    static pthread_once_t once = PTHREAD_ONCE_INIT;
    pthread_once(&once, reset_at_fork);
    pthread_mutex_lock(&mutex);
}

void kl_outage_set_log(const kl_log *log) { outage_log = log; }
void kl_outage_stop_waiting(void) { stops_waiting = true; }

bool kl_outage_describe(kl_error *cause) {
    lock();
    bool noticed = is_noticed;
    if (noticed) *cause = last_cause;
    pthread_mutex_unlock(&mutex);
    return noticed;
}

void kl_outage_note(const kl_error *cause) {
    lock();
    uint64_t now_ms = kl_now_ms();
    if (!cause || !failing_since_ms) failing_since_ms = cause ? now_ms : 0;
    if (cause) last_cause = *cause;
    bool was_noticed = is_noticed, noticed = is_noticed = cause && now_ms - failing_since_ms >= NOTICE_MS;
    pthread_mutex_unlock(&mutex);
    /* A command that has never had an answer soon fails, with one line. */
    if (has_answered && noticed && !was_noticed)
        kl_logf(outage_log, "warning: %s; still trying", cause->text);
    if (has_answered && was_noticed && !noticed) kl_logf(outage_log, "the bucket answers again");
    if (!cause) has_answered = true;
}

/* A server that has never answered is probably the wrong one, unless a supervisor has reached it before us.
 */
uint64_t kl_outage_patience_ms(const kl_storage *storage) {
    if (stops_waiting || (storage->cancel && *storage->cancel)) return 0;
    return storage->is_impatient              ? IMPATIENT_MS
           : has_answered || kl_this_launch() ? PATIENT_MS
                                              : FIRST_CONTACT_MS;
}
