#include "compat/etcd/resume_pass.h"

#include <stdlib.h>

#include "base/json.h"

kl_code kl_resume_read_queue(kl_store *store, uint32_t *pass, kl_error *err) {
    json_t *state;
    kl_code rc = kl_store_get_json(store, KL_QUEUE_STATE_KEY, &state, &(kl_revision){0}, err);
    const json_t *progress = json_object_get(state, "progress");
    if (kl_json_get_integer(progress, "tasks")) *pass = (uint32_t)kl_json_get_integer(progress, "pass");
    json_decref(state);
    return rc;
}

static kl_code read_key(kl_store *store, uint32_t *pass, kl_revision *revision, kl_error *err) {
    kl_path text;
    kl_code rc = kl_store_get_text(store, KL_RESUME_KEY, &text, revision, err);
    if (!rc && *revision) *pass = (uint32_t)strtoul(text.text, NULL, 10);
    return rc;
}

kl_code kl_resume_read(kl_store *store, uint32_t *pass, kl_error *err) {
    kl_revision revision;
    if (read_key(store, pass, &revision, err)) return err->code;
    return revision ? KL_OK : kl_fail(err, KL_ENOTFOUND, 0, "etcd has no /" KL_RESUME_KEY);
}

kl_code kl_resume_write(kl_store *store, uint32_t pass, kl_error *err) {
    kl_code rc;
    do {
        uint32_t stored = 0;
        kl_revision revision;
        rc = read_key(store, &stored, &revision, err);
        if (!rc && (!revision || stored < pass))
            rc = kl_store_swap(store, NULL, KL_RESUME_KEY, kl_path_of("%u", pass).text, 0, &revision, err);
    } while (rc == KL_ECONFLICT);
    return rc;
}
