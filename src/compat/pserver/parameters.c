#include "compat/pserver/parameters.h"

#include <stdlib.h>
#include <string.h>

static bool is_real(const kl_array_header *entry) { return entry->element >= KL_ELEMENT_FLOAT32; }

static kl_code define_parameter(kl_parameter_set *set, const kl_array_header *entry, kl_error *err) {
    size_t count = set->parameters.count;
    kl_parameter parameter = {.entry = *entry};
    if (count && strcmp(set->parameters.at[count - 1].entry.name, entry->name) >= 0)
        return kl_fail(err, KL_EINVAL, 0, "parameter %s is out of order", entry->name);
    if (kl_array_header_check(entry, err) ||
        kl_paddle_optimizer_read(entry->config, &parameter.optimizer, err))
        return err->code;
    size_t arrays = 1 + (is_real(entry) ? kl_paddle_optimizer_state_count(&parameter.optimizer) : 0);
    if (!kl_list_reserve(&set->parameters, count + 1)) return kl_fail_memory(err);
    parameter.values = kl_blob_new(arrays * entry->size_bytes);
    if (!parameter.values) return kl_fail_memory(err);
    memset(parameter.values->data, 0, parameter.values->size);
    set->parameters.at[set->parameters.count++] = parameter;
    return KL_OK;
}

kl_code kl_parameters_define(kl_parameter_set *set, kl_span entries, kl_error *err) {
    set->entries = kl_blob_new(entries.size);
    if (!set->entries) return kl_fail_memory(err);
    if (entries.size) memcpy(set->entries->data, entries.data, entries.size);
    kl_reader in = {.at = set->entries->data, .left = entries.size};
    for (kl_array_header entry; kl_array_header_read(&in, &entry);)
        if (define_parameter(set, &entry, err)) return err->code;
    return in.failed ? kl_fail(err, KL_EINVAL, 0, "the list of parameters is malformed") : KL_OK;
}

kl_code kl_parameters_snapshot(const kl_parameter_set *set, kl_parameter_set *out, kl_error *err) {
    *out = (kl_parameter_set){.lineage = set->lineage, .version = set->version};
    out->entries = kl_blob_keep(set->entries);
    for (size_t i = 0; i < set->parameters.count; i++) {
        if (!kl_list_push(&out->parameters, set->parameters.at[i])) return kl_fail_memory(err);
        kl_blob_keep(set->parameters.at[i].values);
    }
    for (size_t i = 0; i < set->senders.count; i++)
        if (!kl_list_push(&out->senders, set->senders.at[i])) return kl_fail_memory(err);
    return KL_OK;
}

void kl_parameters_free(kl_parameter_set *set) {
    for (size_t i = 0; i < set->parameters.count; i++) kl_blob_release(set->parameters.at[i].values);
    kl_blob_release(set->entries);
    free(set->parameters.at);
    free(set->senders.at);
    *set = (kl_parameter_set){0};
}

static int compare_name(const void *name, const void *parameter) {
    return strcmp(name, ((const kl_parameter *)parameter)->entry.name);
}

static kl_parameter *named(const kl_parameter_set *set, const char *name) {
    if (!set->parameters.count) return NULL;
    return bsearch(name, set->parameters.at, set->parameters.count, sizeof(kl_parameter), compare_name);
}

kl_code kl_parameters_find(const kl_parameter_set *set, const kl_array_header *entry, kl_parameter **out,
                           kl_error *err) {
    *out = named(set, entry->name);
    if (!*out) return kl_fail(err, KL_ENOTFOUND, 0, "parameter: %s does not exist", entry->name);
    if ((*out)->entry.size_bytes == entry->size_bytes) return KL_OK;
    return kl_fail(err, KL_EINVAL, 0, "parameter %s has %u bytes, not %u", entry->name,
                   (*out)->entry.size_bytes, entry->size_bytes);
}

/* Does every part of an update that can fail, so that a push is applied whole or not at all. Values that a
 * snapshot or an unsent answer still shares are copied first. */
static kl_code prepare(kl_parameter_set *set, const kl_array_header *gradient, kl_error *err) {
    kl_parameter *parameter;
    if (kl_parameters_find(set, gradient, &parameter, err)) return err->code;
    const char *element = kl_element_name(parameter->entry.element);
    if (gradient->element != parameter->entry.element)
        return kl_fail(err, KL_EINVAL, 0, "parameter %s is %s, but its gradient is %s", gradient->name,
                       element, kl_element_name(gradient->element));
    if (!is_real(gradient))
        return kl_fail(err, KL_EINVAL, 0, "parameter %s is %s: only float32 and float64 take gradients",
                       gradient->name, element);
    if (parameter->values->references == 1) return KL_OK;
    kl_blob *own = kl_blob_new(parameter->values->size);
    if (!own) return kl_fail_memory(err);
    memcpy(own->data, parameter->values->data, own->size);
    kl_blob_release(parameter->values);
    parameter->values = own;
    return KL_OK;
}

static size_t sender_position(const kl_parameter_set *set, uint64_t id) {
    size_t low = 0, high = set->senders.count;
    while (low < high) {
        size_t middle = low + (high - low) / 2;
        if (set->senders.at[middle].id < id)
            low = middle + 1;
        else
            high = middle;
    }
    return low;
}

static void forget_oldest_sender(kl_parameter_set *set) {
    size_t oldest = 0;
    for (size_t i = 1; i < set->senders.count; i++)
        if (set->senders.at[i].version < set->senders.at[oldest].version) oldest = i;
    kl_list_remove(&set->senders, oldest);
}

/* Adds the sender if it is new. Returns NULL if out of memory. */
static kl_sender *sender_of(kl_parameter_set *set, uint64_t id) {
    size_t at = sender_position(set, id);
    if (at < set->senders.count && set->senders.at[at].id == id) return &set->senders.at[at];
    if (set->senders.count >= KL_MAX_SENDERS) forget_oldest_sender(set);
    if (!kl_list_reserve(&set->senders, set->senders.count + 1)) return NULL;
    at = sender_position(set, id);
    kl_sender *sender = &set->senders.at[at];
    memmove(sender + 1, sender, (set->senders.count++ - at) * sizeof *sender);
    *sender = (kl_sender){.id = id};
    return sender;
}

kl_code kl_parameters_push(kl_parameter_set *set, uint64_t sender, uint64_t sequence, kl_span entries,
                           const uint8_t *gradients, kl_error *err) {
    kl_sender *last = sender_of(set, sender);
    if (!last) return kl_fail_memory(err);
    if (sequence <= last->sequence) return KL_OK;
    kl_array_header entry;
    for (kl_reader in = kl_reader_of(entries); kl_array_header_read(&in, &entry);)
        if (prepare(set, &entry, err)) return err->code;
    for (kl_reader in = kl_reader_of(entries); kl_array_header_read(&in, &entry);) {
        kl_parameter *p = named(set, entry.name);
        kl_paddle_optimizer_apply(&p->optimizer, ++p->updates, entry.element == KL_ELEMENT_FLOAT64,
                                  p->values->data, gradients,
                                  entry.size_bytes / kl_element_bytes(entry.element));
        gradients += kl_gradient_room(&entry);
    }
    *last = (kl_sender){sender, sequence, ++set->version};
    return KL_OK;
}
