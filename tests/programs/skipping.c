/* skipping.c: a cmocka program whose one test skips itself, for tests/scripts/test_skips.py. */
#include "support/check.h"

static void test_that_skips(void **state) {
    (void)state;
    skip();
}

int main(void) {
    const struct CMUnitTest tests[] = {cmocka_unit_test(test_that_skips)};
    return cmocka_run_group_tests(tests, NULL, NULL);
}
