#include "pserver/state.h"

#include <errno.h>
#include <stdlib.h>

#include "base/rlimits.h"

kl_code kl_pserver_set_spec(kl_pserver *s, const char *text, kl_error *err) {
    if (s->spec) return kl_spec_match(s->spec, text, err);
    kl_spec *spec;
    if (kl_spec_parse(text, &spec, err)) return err->code;
    s->parts = calloc(spec->partitions.count, sizeof *s->parts);
    if (s->parts)
        s->spec = spec;
    else
        kl_spec_free(spec);
    return s->parts ? KL_OK : kl_fail_memory(err);
}

/* An error with no errno comes from the server's own budget, and one with an errno from the system. */
void kl_pserver_fail_for_memory(kl_pserver *s, kl_error *err) {
    if (err->os_errno)
        kl_error_set(err, KL_ENOMEM, 0, "a server is out of memory%s", kl_rlimit_remedy(ENOMEM).text);
    else
        kl_error_set(
            err, KL_ENOMEM, 0,
            "a server is out of memory (%s): raise --server-memory, add servers on other machines, or keep "
            "fewer rows by admission or eviction",
            err->text);
    kl_link_abort(&s->link, err);
}

void kl_pserver_check_memory(kl_pserver *s) {
    if (kl_failed_allocations() == s->failed_allocations) return;
    kl_error err;
    (void)kl_fail_memory(&err);
    kl_pserver_fail_for_memory(s, &err);
}
