/* discover_adaptdl.c: a job's members are the replicas that AdaptDL's variables, or its supervisor, name. */
#include <jansson.h>
#include <stdlib.h>
#include <string.h>

#include "base/clock.h"
#include "base/fs.h"
#include "base/http.h"
#include "base/system_info.h"
#include "launch/env_settings.h"
#include "launch/membership.h"
#include "placement/hosts.h"

enum { LISTEN_MS = 20, RETRY_MS = 500, LONGEST_REQUEST_MS = 60000 };

typedef struct {
    kl_finder finder; /* It comes first, so that a finder can be cast to this struct. */
    uint32_t rank, count, restarts, port;
    kl_address chief;

    kl_http *http; /* It is NULL if there is no AdaptDL supervisor. */
    kl_path url;
    bool asking;
    uint64_t asked_ms;
    kl_error trouble;
    json_t *hosts; /* That supervisor's answer. */
} adaptdl_finder;

bool kl_is_under_adaptdl(void) {
    return kl_environment("ADAPTDL_NUM_REPLICAS") || kl_environment("ADAPTDL_REPLICA_RANK") ||
           kl_environment("ADAPTDL_CHECKPOINT_PATH");
}

/* AdaptDL's supervisor answers 408 while some replica has no address yet. */
static kl_code take_answer(adaptdl_finder *f, kl_reader body, kl_error *err) {
    if (kl_http_status(f->http) != 200)
        return kl_fail(err, KL_EUNAVAILABLE, 0, "it answers with HTTP %d", kl_http_status(f->http));
    json_t *hosts = json_loadb((const char *)body.at, body.left, 0, NULL);
    if (json_array_size(hosts) == f->count) {
        f->hosts = hosts;
        return KL_OK;
    }
    json_decref(hosts);
    return kl_fail(err, KL_EUNAVAILABLE, 0, "its answer is not a list of %u addresses", f->count);
}

static kl_code discover(adaptdl_finder *f, kl_error *err) {
    if (kl_now_ms() - f->asked_ms >= (f->asking ? LONGEST_REQUEST_MS : RETRY_MS)) {
        f->asked_ms = kl_now_ms();
        f->asking = !kl_http_begin(f->http, "GET", f->url.text, (const char *[]){NULL}, NULL, &f->trouble);
    }
    kl_reader body;
    kl_code rc = f->asking ? kl_http_read_all(f->http, kl_now_ms() + LISTEN_MS, &body, err) : KL_EAGAIN;
    if (rc != KL_EAGAIN) {
        f->asking = false;
        if (!rc && !take_answer(f, body, err)) return KL_OK;
        f->trouble = *err;
    }
    return kl_fail(err, KL_EAGAIN, 0,
                   "the supervisor at ADAPTDL_SUPERVISOR_URL has not named the replicas%s%s",
                   f->trouble.code ? ": " : "", f->trouble.text);
}

static kl_code look(kl_finder *finder, kl_membership *out, kl_error *err) {
    adaptdl_finder *f = (adaptdl_finder *)finder;
    *out = (kl_membership){.rank = (int)f->rank, .generation = f->restarts, .in_pods = true};
    if (f->http && !f->hosts && discover(f, err)) return err->code;
    for (uint32_t i = 0; i < f->count; i++) {
        kl_address member = i ? (kl_address){0} : f->chief;
        const char *host = json_string_value(json_array_get(f->hosts, i));
        if (f->hosts && kl_address_parse(host ? host : "", &member, err))
            return kl_wrap(err, "the answer of the supervisor at ADAPTDL_SUPERVISOR_URL");
        member.port = i ? 0 : (int)f->port;
        if (!kl_list_push(&out->task_types[KL_TASK_TYPE_WORKERS], member)) return kl_fail_memory(err);
    }
    return KL_OK;
}

static void close_finder(kl_finder *finder) {
    adaptdl_finder *f = (adaptdl_finder *)finder;
    kl_http_close(f->http);
    json_decref(f->hosts);
    free(f);
}

static kl_code read_variables(adaptdl_finder *f, int cancel_fd, kl_error *err) {
    if (kl_variable_number("ADAPTDL_NUM_REPLICAS", 1, KL_MAX_HOSTS, &f->count, err) ||
        kl_variable_number("ADAPTDL_REPLICA_RANK", 0, f->count - 1, &f->rank, err) ||
        kl_variable_number("ADAPTDL_NUM_RESTARTS", 0, UINT32_MAX, &f->restarts, err) ||
        kl_variable_number("ADAPTDL_MASTER_PORT", 0, UINT16_MAX, &f->port, err))
        return err->code;
    const char *chief = kl_variable_or("ADAPTDL_MASTER_ADDR", "0.0.0.0");
    const char *supervisor = kl_environment("ADAPTDL_SUPERVISOR_URL");
    if (kl_address_parse(strcmp(chief, "0.0.0.0") ? chief : "127.0.0.1", &f->chief, err))
        return kl_wrap(err, "ADAPTDL_MASTER_ADDR");
    if (!supervisor) return KL_OK;
    if (kl_variables_require((const char *[]){"ADAPTDL_JOB_ID", NULL}, err)) return err->code;
    const char *job = kl_variable_or("ADAPTDL_JOB_ID", "");
    if (job[strspn(job, "abcdefghijklmnopqrstuvwxyz0123456789-./")])
        return kl_fail(err, KL_EINVAL, 0, "ADAPTDL_JOB_ID is '%s': it must be NAMESPACE/NAME", job);
    f->url = kl_path_of("%s/discover/%s/%u", supervisor, job, f->restarts);
    return kl_http_open(cancel_fd, &f->http, err);
}

kl_code kl_find_by_adaptdl(int cancel_fd, kl_finder **out, kl_error *err) {
    adaptdl_finder *f = calloc(1, sizeof *f);
    *out = NULL;
    if (!f) return kl_fail_memory(err);
    f->finder = (kl_finder){look, close_finder, {-1, -1, -1}};
    f->count = 1;
    if (read_variables(f, cancel_fd, err)) {
        close_finder(&f->finder);
        return kl_error_code(err);
    }
    *out = &f->finder;
    return KL_OK;
}
