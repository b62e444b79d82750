#include "kube/informer.h"

#include <errno.h>
#include <stdlib.h>
#include <string.h>
#include <sys/eventfd.h>
#include <unistd.h>

#include "base/clock.h"
#include "base/fs.h"
#include "base/hash.h"
#include "base/json.h"
#include "base/thread.h"
#include "base/util.h"
#include "kube/object_fields.h"

enum {
    /* A watch lasts from this to twice this. A frozen server shows only when a watch fails to end. */
    WATCH_S = 45,
    OVERDUE_S = 10,   /* A watch is abandoned this long after it should have ended. */
    HEALTHY_MS = 2000 /* Watches that end sooner than this are restarted with a growing pause. */
};

struct kl_informer {
    kl_kube *kube; /* Only the thread uses this client. */
    kl_kube_target target;
    json_t *texts;     /* This owns the strings of `target`. */
    char version[128]; /* The next watch resumes from this resourceVersion. */
    uint32_t gone_in_a_row;
    int stop_fd, changed_fd;
    kl_thread thread;

    pthread_mutex_t lock; /* This guards the fields below. */
    json_t *objects;      /* Each key is "NAMESPACE NAME". */
    kl_error failure;
};

static bool put(json_t *objects, json_t *object, bool present) {
    /* A space sorts before every character of a namespace. */
    kl_path key = kl_path_of("%s %s", kl_text_at(object, "metadata.namespace"), kl_name_of(object));
    json_object_del(kl_at(object, "metadata"), "managedFields");
    if (!present) json_object_del(objects, key.text);
    return !present || !json_object_set(objects, key.text, object);
}

static void note_version(kl_informer *self, const json_t *object) {
    snprintf(self->version, sizeof self->version, "%s", kl_text_at(object, "metadata.resourceVersion"));
}

/* Takes `objects`, which is NULL with a failure. */
static void publish(kl_informer *self, json_t *objects, const kl_error *failure) {
    pthread_mutex_lock(&self->lock);
    bool same = objects ? json_equal(objects, self->objects) : !strcmp(failure->text, self->failure.text);
    json_decref(self->objects);
    self->objects = objects;
    self->failure = objects ? (kl_error){0} : *failure;
    if (!same) eventfd_write(self->changed_fd, 1);
    pthread_mutex_unlock(&self->lock);
}

/* The objects in events have a kind, but those in a list do not, so it is added here. */
static kl_code list_afresh(kl_informer *self, json_t **objects, kl_error *err) {
    json_t *list;
    if (kl_kube_list(self->kube, &self->target, &list, err)) return err->code;
    note_version(self, list);
    const char *kind = kl_json_get_text(list, "kind");
    json_t *type = json_pack("{ss ss%}", "apiVersion", self->target.api, "kind", kind,
                             strlen(kind) - KL_MIN(strlen(kind), strlen("List")));
    const json_t *items = json_object_get(list, "items");
    bool ok = (*objects = json_object()) != NULL;
    for (size_t i = 0; ok && i < json_array_size(items); i++) {
        json_object_update_missing(json_array_get(items, i), type);
        ok = put(*objects, json_array_get(items, i), true);
    }
    json_decref(type);
    json_decref(list);
    return ok ? KL_OK : kl_fail_memory(err);
}

/* Returns false for an error event, such as one that says that the resourceVersion has expired. */
static bool apply(kl_informer *self, const json_t *event) {
    const char *type = kl_json_get_text(event, "type");
    json_t *object = json_object_get(event, "object");
    bool present = !strcmp(type, "ADDED") || !strcmp(type, "MODIFIED");
    note_version(self, object);
    if (!present && strcmp(type, "DELETED") != 0) return !strcmp(type, "BOOKMARK");
    pthread_mutex_lock(&self->lock);
    bool done = put(self->objects, object, present);
    eventfd_write(self->changed_fd, 1);
    pthread_mutex_unlock(&self->lock);
    return done;
}

/* Applies events until the watch ends. Returns whether it ended in order, so that the next can resume from
 * there. */
static bool follow(kl_informer *self, uint32_t duration_s) {
    uint64_t deadline_ms = kl_now_ms() + (uint64_t)(duration_s + OVERDUE_S) * 1000;
    for (;;) {
        json_t *event;
        kl_error ignored; /* If the failure lasts, the next list reports it. */
        if (kl_kube_next_event(self->kube, deadline_ms, &event, &ignored)) return false;
        if (!event) return true;
        bool applied = apply(self, event);
        json_decref(event);
        if (!applied) return false;
    }
}

/* A list is published only once its watch has been accepted. Otherwise a client that may list but not watch
 * would flap between success and failure. */
static bool watch_once(kl_informer *self, bool resume) {
    json_t *objects = NULL;
    kl_error err;
    uint32_t duration_s = WATCH_S + (uint32_t)(kl_random_id() % WATCH_S);
    if ((!resume && list_afresh(self, &objects, &err)) ||
        kl_kube_watch(self->kube, &self->target, self->version, duration_s, &err)) {
        json_decref(objects);
        /* An expired resourceVersion calls for a new list, and is a failure only if it keeps happening. */
        bool gone = kl_kube_status(self->kube) == 410;
        if (!gone || ++self->gone_in_a_row > 2) publish(self, NULL, &err);
        return false;
    }
    self->gone_in_a_row = 0;
    if (objects) publish(self, objects, NULL);
    return follow(self, duration_s);
}

static void *run(void *context) {
    kl_informer *self = context;
    uint32_t pause_ms = 0;
    bool resume = false;
    do {
        uint64_t began_ms = kl_now_ms();
        resume = watch_once(self, resume);
        if (self->objects && kl_now_ms() - began_ms >= HEALTHY_MS) pause_ms = 0;
    } while (kl_kube_back_off(self->kube, &pause_ms));
    return NULL;
}

static bool keep(kl_informer *self, const char **text) {
    if (!*text) return true;
    json_t *copy = json_string_nocheck(*text);
    *text = json_string_value(copy);
    return !json_array_append_new(self->texts, copy);
}

static kl_code copy_target(kl_informer *self, const kl_kube_target *target, kl_error *err) {
    kl_kube_target *own = &self->target;
    *own = *target;
    kl_buf fields = {0};
    if (own->name) {
        kl_buf_printf(&fields, "%s%smetadata.name=", own->fields ? own->fields : "", own->fields ? "," : "");
        for (const char *c = own->name; *c; c++)
            kl_buf_printf(&fields, "%s%c", strchr("\\,=", *c) ? "\\" : "", *c);
        own->fields = (const char *)fields.data;
    }
    own->name = own->subresource = NULL;
    self->texts = json_array();
    bool ok = !fields.failed && keep(self, &own->api) && keep(self, &own->resource) &&
              keep(self, &own->namespace) && keep(self, &own->labels) && keep(self, &own->fields) &&
              keep(self, &own->query);
    kl_buf_free(&fields);
    return ok ? KL_OK : kl_fail_memory(err);
}

kl_code kl_informer_open(kl_kube *kube, const kl_kube_target *target, kl_informer **out, kl_error *err) {
    *out = NULL;
    kl_informer *self = calloc(1, sizeof *self);
    if (!self) return kl_fail_memory(err);
    pthread_mutex_init(&self->lock, NULL);
    kl_error_set(&self->failure, KL_EAGAIN, 0, "the API server has not listed the %s yet", target->resource);
    self->stop_fd = eventfd(0, EFD_CLOEXEC | EFD_NONBLOCK);
    self->changed_fd = eventfd(0, EFD_CLOEXEC | EFD_NONBLOCK);
    kl_code rc = KL_OK;
    if (self->stop_fd < 0 || self->changed_fd < 0)
        rc = kl_fail(err, KL_EIO, errno, "watch %s", target->resource);
    if (!rc) rc = copy_target(self, target, err);
    if (!rc) rc = kl_kube_clone(kube, self->stop_fd, &self->kube, err);
    if (!rc) rc = kl_thread_start(&self->thread, run, self, err);
    if (rc)
        kl_informer_close(self);
    else
        *out = self;
    return rc;
}

void kl_informer_close(kl_informer *informer) {
    if (!informer) return;
    if (informer->stop_fd >= 0) eventfd_write(informer->stop_fd, 1);
    kl_thread_join(&informer->thread);
    kl_kube_close(informer->kube);
    if (informer->stop_fd >= 0) close(informer->stop_fd);
    if (informer->changed_fd >= 0) close(informer->changed_fd);
    pthread_mutex_destroy(&informer->lock);
    json_decref(informer->objects);
    json_decref(informer->texts);
    free(informer);
}

int kl_informer_fd(const kl_informer *informer) { return informer->changed_fd; }

/* Returns NULL if out of memory. */
static json_t *sorted_values(json_t *objects) {
    kl_strings keys = {0};
    json_t *values = json_array();
    bool ok = true;
    for (void *at = json_object_iter(objects); ok && at; at = json_object_iter_next(objects, at))
        ok = kl_strings_add(&keys, json_object_iter_key(at));
    kl_strings_sort(&keys);
    for (size_t i = 0; ok && i < keys.count; i++)
        ok = !json_array_append(values, json_object_get(objects, keys.at[i]));
    kl_strings_free(&keys);
    if (!ok) json_decref(values);
    return ok ? values : NULL;
}

kl_code kl_informer_read(kl_informer *informer, json_t **items, kl_error *err) {
    pthread_mutex_lock(&informer->lock);
    eventfd_read(informer->changed_fd, &(eventfd_t){0});
    kl_code rc = informer->failure.code;
    if (rc) *err = informer->failure;
    *items = rc ? NULL : sorted_values(informer->objects);
    pthread_mutex_unlock(&informer->lock);
    return rc || *items ? rc : kl_fail_memory(err);
}
