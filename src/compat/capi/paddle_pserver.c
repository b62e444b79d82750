/* paddle_pserver.c: Paddle's pserver client, on compat/capi/pserver_client.h. */
#include <pthread.h>
#include <stdlib.h>

#include "compat/capi/handles.h"
#include "compat/capi/pserver_client.h"
#include "kilter/paddle_pserver.h"

_Static_assert((int)PADDLE_ELEMENT_TYPE_FLOAT64 == (int)KL_ELEMENT_FLOAT64, "the types are numbered alike");

typedef struct {
    pthread_mutex_t mutex;
    kl_pservers *pservers;
    KL_LIST(kl_array) arrays;
    kl_error err;
} session;

static kl_handles sessions;

static paddle_pserver_client open_session(kl_pservers_options options) {
    kl_pservers *pservers;
    kl_error err;
    options.log = kl_paddle_log;
    if (kl_pservers_open(&options, &pservers, &err)) return kl_paddle_fail(&err);
    session *s = malloc(sizeof *s);
    if (s) *s = (session){.mutex = PTHREAD_MUTEX_INITIALIZER, .pservers = pservers};
    int handle = s ? kl_handle_add(&sessions, s) : -1;
    if (handle >= 0) return handle;
    kl_pservers_close(pservers);
    free(s);
    kl_logf(&kl_paddle_log, "out of memory");
    return PSERVER_ERROR;
}

paddle_pserver_client paddle_new_pserver_client(const char *addrs, long long selected) {
    return open_session((kl_pservers_options){.addresses = addrs ? addrs : "", .selected = selected});
}

paddle_pserver_client paddle_new_etcd_pserver_client(const char *endpoints) {
    return open_session((kl_pservers_options){.endpoints = endpoints ? endpoints : ""});
}

void paddle_pserver_client_release(paddle_pserver_client client) {
    session *s = kl_handle_take(&sessions, client);
    if (!s) return;
    kl_pservers_close(s->pservers);
    free(s->arrays.at);
    free(s);
}

static session *enter(paddle_pserver_client client) {
    session *s = kl_handle_get(&sessions, client);
    if (s) pthread_mutex_lock(&s->mutex);
    return s;
}

static int leave(session *s, kl_code rc) {
    int result = rc ? kl_paddle_fail(&s->err) : PSERVER_OK;
    pthread_mutex_unlock(&s->mutex);
    return result;
}

static kl_code convert(const paddle_parameter *given, kl_array *out, kl_error *err) {
    if (!given || !given->name) return kl_fail(err, KL_EINVAL, 0, "a parameter, or its name, is NULL");
    if (given->content_len < 0 || (given->content_len && !given->content))
        return kl_fail(err, KL_EINVAL, 0, "parameter %s has no content of %d bytes", given->name,
                       given->content_len);
    *out = (kl_array){{given->name, given->element_type, (uint32_t)given->content_len, {0}}, given->content};
    return KL_OK;
}

static kl_code convert_all(session *s, paddle_parameter *const *given, int count) {
    if (count < 0 || (count && !given))
        return kl_fail(&s->err, KL_EINVAL, 0, "there is no list of %d", count);
    if (!kl_list_reserve(&s->arrays, (size_t)count)) return kl_fail_memory(&s->err);
    for (int i = 0; i < count; i++)
        if (convert(given[i], &s->arrays.at[i], &s->err)) return kl_error_code(&s->err);
    return KL_OK;
}

int paddle_begin_init_params(paddle_pserver_client client) {
    session *s = enter(client);
    bool selected;
    return !s || leave(s, kl_pservers_elect(s->pservers, &selected, &s->err)) ? PSERVER_ERROR : selected;
}

int paddle_init_param(paddle_pserver_client client, paddle_parameter parameter, const void *config,
                      int config_len) {
    session *s = enter(client);
    kl_array array;
    if (!s) return PSERVER_ERROR;
    if (convert(&parameter, &array, &s->err)) return leave(s, s->err.code);
    if (config_len < 0 || (config_len && !config))
        return leave(s, kl_fail(&s->err, KL_EINVAL, 0, "parameter %s has no config of %d bytes",
                                parameter.name, config_len));
    array.entry.config = (kl_span){config, (size_t)config_len};
    return leave(s, kl_pservers_offer(s->pservers, &array, &s->err));
}

int paddle_finish_init_params(paddle_pserver_client client) {
    session *s = enter(client);
    return s ? leave(s, kl_pservers_finish(s->pservers, &s->err)) : PSERVER_ERROR;
}

int paddle_send_grads(paddle_pserver_client client, paddle_gradient **gradients, int count) {
    session *s = enter(client);
    if (!s) return PSERVER_ERROR;
    kl_code rc =
        count ? convert_all(s, gradients, count) : kl_fail(&s->err, KL_EINVAL, 0, "no gradient to send");
    return leave(s, rc ? rc : kl_pservers_push(s->pservers, s->arrays.at, (size_t)count, &s->err));
}

int paddle_get_params(paddle_pserver_client client, paddle_parameter **parameters, int count) {
    session *s = enter(client);
    if (!s) return PSERVER_ERROR;
    kl_code rc = convert_all(s, parameters, count);
    if (!rc) rc = kl_pservers_get(s->pservers, s->arrays.at, (size_t)count, &s->err);
    for (int i = 0; !rc && i < count; i++) parameters[i]->element_type = s->arrays.at[i].entry.element;
    return leave(s, rc);
}
