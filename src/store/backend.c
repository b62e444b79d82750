#include "store/backend.h"

#include <poll.h>

#include "base/util.h"

kl_code kl_store_check_open(const kl_store *store, kl_error *err) {
    return store->interrupted ? kl_fail(err, KL_EUNAVAILABLE, 0, "the store was interrupted") : KL_OK;
}

kl_code kl_store_wait(kl_store *store, int fd, uint64_t duration_ms, kl_error *err) {
    struct pollfd fds[] = {{.fd = store->interrupt_fd, .events = POLLIN}, {.fd = fd, .events = POLLIN}};
    poll(fds, KL_COUNT(fds), (int)KL_MIN(duration_ms, INT32_MAX));
    return kl_store_check_open(store, err);
}
