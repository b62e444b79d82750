/* credential_helper.h: runs a program of the user's that prints a credential, such as a kubeconfig's plugin.
 */
#ifndef KL_BASE_CREDENTIAL_HELPER_H
#define KL_BASE_CREDENTIAL_HELPER_H

#include "base/bytes.h"
#include "base/process.h"

/* Fills the empty `output`, which the caller frees, and which no error repeats. An interactive program keeps
 * our terminal, and has longer to finish. The wait ends once cancel_fd is readable (-1: never). The code is
 * KL_EINVAL if the program fails, with `os_errno` set if it could not be started. */
kl_code kl_credential_helper_run(const kl_process_options *options, bool interactive, int cancel_fd,
                                 kl_buf *output, kl_error *err);

#endif
