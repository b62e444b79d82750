#include "data/dataset/pinned_data.h"

#include <errno.h>
#include <inttypes.h>
#include <pthread.h>
#include <stdatomic.h>

#include "base/system_info.h"
#include "data/formats/text.h"
#include "job/control.h"
#include "job/job_dir.h"

kl_path kl_job_data_folder(const char *job_folder) {
    size_t size = strlen(job_folder);
    while (size && job_folder[size - 1] == '/')
        size--; /* To a bucket, two slashes are not the same as one. */
    return kl_path_of("%.*s/data", (int)size, job_folder);
}

kl_path kl_pin_path(const char *job_folder, uint64_t key) {
    return kl_path_of("%s/" KL_PIN_PREFIX "%016" PRIx64, kl_job_data_folder(job_folder).text, key);
}

static pthread_mutex_t used_keys_lock = PTHREAD_MUTEX_INITIALIZER;
static kl_id_map used_keys;

uint64_t kl_pin_next_key(uint64_t request_key) {
    uint64_t key = request_key;
    pthread_mutex_lock(&used_keys_lock);
    while (kl_id_map_find(&used_keys, key) >= 0) key = kl_derive(key, 0);
    pthread_mutex_unlock(&used_keys_lock);
    return key;
}

kl_code kl_pin_use_key(uint64_t key, kl_error *err) {
    pthread_mutex_lock(&used_keys_lock);
    bool added = kl_id_map_add(&used_keys, key, 0);
    pthread_mutex_unlock(&used_keys_lock);
    return added ? KL_OK : kl_fail_memory(err);
}

static atomic_bool joined;

void kl_pins_note_joined(void) { joined = true; }
bool kl_pins_has_joined(void) { return joined; }

static bool is_declared(const char *job_folder) {
    kl_storage storage;
    kl_error absent;
    return !kl_storage_open(&storage, job_folder, &absent) &&
           !kl_storage_stat(&storage, KL_SPEC_FILE, &(uint64_t){0}, &absent);
}

/* A master that is killed, or that hands over, leaves the record running: the run goes on under the next. */
static bool has_ended(const char *job_folder) {
    kl_storage storage;
    kl_control control;
    kl_error absent;
    return !kl_storage_open(&storage, job_folder, &absent) && !kl_control_read(&storage, &control, &absent) &&
           control.state != KL_RUN_RUNNING;
}

/* Under a supervisor every pin is of this run, as it cleared the others when it started. */
bool kl_pins_are_binding(const char *job_folder) {
    return kl_this_launch() || (is_declared(job_folder) && !has_ended(job_folder));
}

bool kl_pins_are_free(const char *job_folder) { return kl_this_launch() || !is_declared(job_folder); }

kl_code kl_pins_clear(const char *job_folder, kl_error *err) {
    kl_storage folder;
    kl_strings names = {0};
    if (kl_storage_open(&folder, kl_job_data_folder(job_folder).text, err)) return err->code;
    kl_code rc = kl_storage_list(&folder, "", &names, err);
    if (rc && err->os_errno == ENOTDIR) rc = KL_OK;
    for (size_t i = 0; !rc && i < names.count; i++)
        if (kl_text_starts(kl_text_of(names.at[i]), KL_PIN_PREFIX))
            rc = kl_storage_remove(&folder, names.at[i], err);
    kl_strings_free(&names);
    return rc;
}

kl_code kl_pins_clear_if_ended(const char *job_folder, kl_error *err) {
    return has_ended(job_folder) ? kl_pins_clear(job_folder, err) : KL_OK;
}
