/* outage.h: what this process knows of whether remote storage answers, and how long a call waits if it does
 * not. Any thread may call. */
#ifndef KL_STORAGE_OUTAGE_H
#define KL_STORAGE_OUTAGE_H

#include "storage/storage.h"

/* From now on the start and the end of an outage are logged there. The log must last as long as the process.
 */
void kl_outage_set_log(const kl_log *log);
/* Returns whether requests have been failing for some seconds, and then says why. */
bool kl_outage_describe(kl_error *cause);
/* No call waits out an outage from now on. A signal handler may call this. */
void kl_outage_stop_waiting(void);

/* A back end notes each answer of the server's. A call that has failed for some seconds enters the outage,
 * and leaves it when it ends. */
void kl_outage_note_answer(void);
void kl_outage_enter(const kl_error *cause);
void kl_outage_leave(bool was_answered);
/* How long a call on this storage may go on trying. */
uint64_t kl_outage_patience_ms(const kl_storage *storage);

#endif
