/* handles.h: what Paddle's two client APIs share. Any thread may call. */
#ifndef KL_COMPAT_CAPI_HANDLES_H
#define KL_COMPAT_CAPI_HANDLES_H

#include "base/error.h"
#include "base/util.h"

/* Numbers from 0, none given out twice. Zeroed is empty. */
typedef KL_LIST(void *) kl_handles;

int kl_handle_add(kl_handles *handles, void *object); /* -1 if out of memory */
/* These give NULL, and say so, for a number that is not in use. */
void *kl_handle_get(kl_handles *handles, int handle);
void *kl_handle_take(kl_handles *handles, int handle);

/* Lines on standard error, where Paddle's library wrote its own: its calls cannot return a cause. */
extern const kl_log kl_paddle_log;
/* Logs the error and gives -1. */
int kl_paddle_fail(const kl_error *err);

#endif
