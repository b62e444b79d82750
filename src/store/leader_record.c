#include "store/leader_record.h"

#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "base/json.h"
#include "job/job_dir.h"

void kl_leader_record_from_json(const json_t *json, kl_leader_record *out) {
    out->leader = (kl_leader){kl_json_get_id(json, "id"), kl_json_get_id(json, "job"),
                              (uint32_t)kl_json_get_integer(json, "term"), ""};
    snprintf(out->leader.address, sizeof out->leader.address, "%s", kl_json_get_text(json, "address"));
    out->folder = kl_path_of("%s", kl_json_get_text(json, "folder"));
}

json_t *kl_leader_record_to_json(const kl_leader_record *record) {
    const kl_leader *leader = &record->leader;
    return json_pack("{so so sI so so}", "id", kl_json_id(leader->id), "job", kl_json_id(leader->job_id),
                     "term", (json_int_t)leader->term, "address", kl_json_text(leader->address), "folder",
                     kl_json_text(record->folder.text));
}

kl_code kl_leader_record_get(kl_store *store, const char *key, kl_leader_record *out, kl_error *err) {
    json_t *json;
    kl_code rc = kl_store_get_json(store, key, &json, &out->revision, err);
    kl_leader_record_from_json(json, out);
    json_decref(json);
    return rc;
}

kl_code kl_leader_record_swap(kl_store *store, const char *key, kl_leader_record *record, uint64_t lease,
                              kl_error *err) {
    json_t *json = kl_leader_record_to_json(record);
    char *text = json_dumps(json, JSON_COMPACT);
    json_decref(json);
    kl_code rc =
        text ? kl_store_swap(store, NULL, key, text, lease, &record->revision, err) : kl_fail_memory(err);
    free(text);
    return rc;
}

bool kl_url_identifies_job(const char *url) {
    const char *name = kl_store_url_name(url);
    return *name && strcmp(name, KL_DEFAULT_JOB_NAME) != 0;
}

bool kl_job_is_done_in(const char *folder, uint64_t job_id) {
    kl_storage storage;
    kl_error ignored;
    return !kl_storage_open(&storage, folder, &ignored) && kl_job_dir_is_done(&storage) &&
           !kl_job_dir_check_id(&storage, job_id, &ignored);
}
