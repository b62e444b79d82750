/* check.h: cmocka, and what every unit test needs beside it. */
#ifndef KL_TEST_CHECK_H
#define KL_TEST_CHECK_H

#include <setjmp.h>
#include <stdarg.h>
#include <stddef.h>
#include <stdint.h>

#include <cmocka.h>

#include "base/error.h"
#include "base/fs.h"

/* Fails the test, with the error's text, unless `call` gives KL_OK. A `kl_error err` must be in scope. */
#define assert_ok(call)                                                                                      \
    do {                                                                                                     \
        if ((call) != KL_OK) fail_msg("%s: %s", #call, err.text);                                            \
    } while (0)

void assert_contains(const char *text, const char *part);

/* As cmocka's skip(), but in CI the test fails unless $KILTER_SKIP_CHECK allows it (see .ci/may-skip). */
#undef skip
#define skip() skip_if_allowed(__FILE__, __LINE__, __func__)
void skip_if_allowed(const char *file, int line, const char *function);

/* A cmocka setup and teardown: *state is the path of a new, empty folder. */
int scratch_setup(void **state);
int scratch_teardown(void **state);
#define scratch_test(test) cmocka_unit_test_setup_teardown(test, scratch_setup, scratch_teardown)

#endif
