#include "compat/capi/handles.h"

#include <pthread.h>
#include <stdio.h>

static pthread_mutex_t mutex = PTHREAD_MUTEX_INITIALIZER;

static void write_line(void *context, const char *line) {
    (void)context;
    fprintf(stderr, "kilter: %s\n", line);
}

const kl_log kl_paddle_log = {.write = write_line};

int kl_paddle_fail(const kl_error *err) {
    kl_logf(&kl_paddle_log, "%s", err->text);
    return -1;
}

int kl_handle_add(kl_handles *handles, void *object) {
    pthread_mutex_lock(&mutex);
    int handle = kl_list_push(handles, object) ? (int)handles->count - 1 : -1;
    pthread_mutex_unlock(&mutex);
    return handle;
}

static void *find(kl_handles *handles, int handle, bool take) {
    pthread_mutex_lock(&mutex);
    void *object = handle >= 0 && (size_t)handle < handles->count ? handles->at[handle] : NULL;
    if (object && take) handles->at[handle] = NULL;
    pthread_mutex_unlock(&mutex);
    if (!object) kl_logf(&kl_paddle_log, "%d is not the handle of an open client", handle);
    return object;
}

void *kl_handle_get(kl_handles *handles, int handle) { return find(handles, handle, false); }
void *kl_handle_take(kl_handles *handles, int handle) { return find(handles, handle, true); }
