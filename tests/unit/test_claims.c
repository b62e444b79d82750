/* How an observer times the silence of a claim's holder. */
#include <string.h>

#include "base/clock.h"
#include "storage/claims.h"
#include "support/check.h"

enum { OUTAGE_MS = 3100 }; /* This is longer than three of the holder's periods. */

static kl_error err;
static kl_storage folder;
static bool is_out;

/* As remote storage does, it waits out the outage and then succeeds. */
static kl_code get_patiently(kl_storage *storage, const char *key, uint64_t offset, size_t most_bytes,
                             kl_buf *out, uint64_t *size_bytes, kl_error *error) {
    if (is_out) kl_sleep_ms(OUTAGE_MS);
    is_out = false;
    return folder.backend->get(storage, key, offset, most_bytes, out, size_bytes, error);
}

static void test_an_outage_is_not_the_holders_silence(void **state) {
    assert_ok(kl_storage_open(&folder, *state, &err));
    const char *claim = "{\"period_ms\": 1000}";
    assert_ok(kl_storage_put(&folder, "role/0000000001", claim, strlen(claim), KL_PUT_REPORT, &err));
    kl_storage_backend backend = *folder.backend;
    backend.get = get_patiently;
    kl_storage storage = {.backend = &backend, .url = folder.url};
    kl_claim_view view = {.storage = &storage, .series = {"role"}};
    assert_ok(kl_claim_view_refresh(&view, &err));
    is_out = true;
    assert_ok(kl_claim_view_refresh(&view, &err));
    assert_false(is_out);
    assert_false(kl_claim_view_is_free(&view));
    view.changed_ms -= OUTAGE_MS;
    assert_true(kl_claim_view_is_free(&view));
    kl_claim_view_free(&view);
}

int main(void) {
    const struct CMUnitTest tests[] = {scratch_test(test_an_outage_is_not_the_holders_silence)};
    return cmocka_run_group_tests(tests, NULL, NULL);
}
