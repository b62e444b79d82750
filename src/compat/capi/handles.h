/* handles.h: the integer handles and the log that Paddle's two C APIs share. Any thread may call. */
#ifndef KL_COMPAT_CAPI_HANDLES_H
#define KL_COMPAT_CAPI_HANDLES_H

#include "base/error.h"
#include "base/util.h"

/* Handles count from 0, and none is given out twice. Zeroed is empty. */
typedef KL_LIST(void *) kl_handles;

int kl_handle_add(kl_handles *handles, void *object); /* Returns -1 if out of memory. */
/* For a handle that is not in use, these log that and return NULL. kl_handle_take also releases the
 * handle. */
void *kl_handle_get(kl_handles *handles, int handle);
void *kl_handle_take(kl_handles *handles, int handle);

/* Paddle's calls cannot return a cause, so errors go to standard error, where Paddle's library wrote its
 * own. */
extern const kl_log kl_paddle_log;
/* Logs the error and gives -1. */
int kl_paddle_fail(const kl_error *err);

#endif
