#include "support/check.h"

#include <spawn.h>
#include <stdlib.h>
#include <string.h>
#include <sys/wait.h>
#include <unistd.h>

void assert_contains(const char *text, const char *part) {
    if (!strstr(text, part)) fail_msg("\"%s\" is not in \"%s\"", part, text);
}

void skip_if_allowed(const char *file, int line, const char *function) {
    char *check = getenv("KILTER_SKIP_CHECK");
    if (check && *check) {
        kl_path test = kl_path_of("%s::%s", file, function);
        char *words[] = {check, test.text, "it calls skip()", NULL};
        pid_t child;
        int status;
        if (posix_spawnp(&child, check, NULL, NULL, words, environ) || waitpid(child, &status, 0) != child ||
            status != 0)
            fail_msg("%s did not allow the skip at %s:%d", check, file, line);
    }
    _skip(file, line);
}

int scratch_setup(void **state) {
    const char *parent = getenv("TMPDIR");
    char *path = strdup(kl_path_of("%s/kilter-test-XXXXXX", parent ? parent : "/tmp").text);
    *state = path;
    return path && mkdtemp(path) ? 0 : -1;
}

int scratch_teardown(void **state) {
    kl_error err;
    kl_code rc = kl_fs_remove_tree(*state, &err);
    free(*state);
    return rc ? -1 : 0;
}
