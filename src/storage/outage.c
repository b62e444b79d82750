#include "storage/outage.h"

#include <pthread.h>

#include "base/system_info.h"

enum { IMPATIENT_MS = 1500, FIRST_CONTACT_MS = 5000, PATIENT_MS = 600000 };

static const kl_log *_Atomic outage_log;
static atomic_bool has_answered, stops_waiting;

static pthread_mutex_t mutex = PTHREAD_MUTEX_INITIALIZER; /* It guards the rest. */
static uint32_t stuck_calls;
static kl_error last_cause;

static void reset(void) {
    mutex = (pthread_mutex_t)PTHREAD_MUTEX_INITIALIZER;
    stuck_calls = 0;
}

static void reset_at_fork(void) { pthread_atfork(NULL, NULL, reset); }

static void lock(void) {
    static pthread_once_t once = PTHREAD_ONCE_INIT;
    pthread_once(&once, reset_at_fork);
    pthread_mutex_lock(&mutex);
}

void kl_outage_set_log(const kl_log *log) { outage_log = log; }
void kl_outage_stop_waiting(void) { stops_waiting = true; }
void kl_outage_note_answer(void) { has_answered = true; }

bool kl_outage_describe(kl_error *cause) {
    lock();
    bool is_out = stuck_calls;
    if (is_out) *cause = last_cause;
    pthread_mutex_unlock(&mutex);
    return is_out;
}

/* A command that has never had an answer soon fails, with one line, so nothing is logged for it. */
void kl_outage_enter(const kl_error *cause) {
    lock();
    last_cause = *cause;
    bool is_first = !stuck_calls++;
    pthread_mutex_unlock(&mutex);
    if (is_first && has_answered) kl_logf(outage_log, "warning: %s; still trying", cause->text);
}

void kl_outage_leave(bool was_answered) {
    lock();
    bool is_last = !--stuck_calls;
    pthread_mutex_unlock(&mutex);
    if (is_last && was_answered) kl_logf(outage_log, "the bucket answers again");
}

/* A server that has never answered is probably the wrong one, unless a supervisor has reached it before us.
 */
uint64_t kl_outage_patience_ms(const kl_storage *storage) {
    if (stops_waiting || (storage->cancel && *storage->cancel)) return 0;
    if (storage->is_impatient) return IMPATIENT_MS;
    return has_answered || kl_this_launch() ? PATIENT_MS : FIRST_CONTACT_MS;
}
