#include "compat/etcd/resume.h"

#include <stdio.h>
#include <stdlib.h>

#include "base/json.h"

kl_code kl_resume_read_queue(kl_store *store, uint32_t *pass, kl_error *err) {
    kl_buf text = {0};
    kl_revision revision;
    kl_code rc = kl_store_get(store, KL_QUEUE_STATE_KEY, &text, &revision, err);
    json_t *state = !rc && revision ? json_loadb((char *)text.data, text.size, 0, NULL) : NULL;
    const json_t *progress = json_object_get(state, "progress");
    if (kl_json_get_integer(progress, "tasks")) *pass = (uint32_t)kl_json_get_integer(progress, "pass");
    json_decref(state);
    kl_buf_free(&text);
    return rc;
}

static kl_code read_key(kl_store *store, uint32_t *pass, kl_revision *revision, kl_error *err) {
    kl_buf text = {0};
    kl_code rc = kl_store_get(store, KL_RESUME_KEY, &text, revision, err);
    if (!rc && *revision) *pass = (uint32_t)strtoul((char *)text.data, NULL, 10);
    kl_buf_free(&text);
    return rc;
}

kl_code kl_resume_read(kl_store *store, uint32_t *pass, kl_error *err) {
    kl_revision revision;
    if (read_key(store, pass, &revision, err)) return err->code;
    return revision ? KL_OK : kl_fail(err, KL_ENOTFOUND, 0, "etcd has no /" KL_RESUME_KEY);
}

kl_code kl_resume_write(kl_store *store, uint32_t pass, kl_error *err) {
    char text[16];
    snprintf(text, sizeof text, "%u", pass);
    kl_code rc;
    do {
        uint32_t stored = 0;
        kl_revision revision;
        rc = read_key(store, &stored, &revision, err);
        if (!rc && (!revision || stored < pass))
            rc = kl_store_swap(store, KL_RESUME_KEY, text, 0, &revision, err);
    } while (rc == KL_ECONFLICT);
    return rc;
}
