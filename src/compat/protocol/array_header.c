#include "compat/protocol/array_header.h"

#include <string.h>

static const struct {
    const char *name;
    size_t size_bytes;
} elements[] = {{"int32", 4}, {"uint32", 4}, {"int64", 8}, {"uint64", 8}, {"float32", 4}, {"float64", 8}};

size_t kl_element_bytes(uint32_t element) { return elements[element].size_bytes; }
const char *kl_element_name(uint32_t element) { return elements[element].name; }

void kl_array_header_codec(kl_codec *codec, kl_array_header *entry) {
    kl_codec_text(codec, &entry->name);
    kl_codec_up_to(codec, &entry->element, KL_ELEMENT_FLOAT64);
    kl_codec_up_to(codec, &entry->size_bytes, KL_MAX_ENTRY_BYTES);
    kl_codec_span(codec, &entry->config);
}

bool kl_array_header_read(kl_reader *in, kl_array_header *entry) {
    if (!in->left) return false;
    kl_array_header_codec(&(kl_codec){.in = in}, entry);
    return !in->failed;
}

kl_code kl_array_header_check(const kl_array_header *entry, kl_error *err) {
    if (!*entry->name || strlen(entry->name) > KL_MAX_ENTRY_NAME_BYTES)
        return kl_fail(err, KL_EINVAL, 0, "a parameter's name has 1 to %d bytes", KL_MAX_ENTRY_NAME_BYTES);
    if (entry->element > KL_ELEMENT_FLOAT64)
        return kl_fail(err, KL_EINVAL, 0, "parameter %s: %d is no element type", entry->name,
                       (int)entry->element);
    if (entry->size_bytes % kl_element_bytes(entry->element))
        return kl_fail(err, KL_EINVAL, 0, "parameter %s: %u bytes are not a whole number of %s", entry->name,
                       entry->size_bytes, kl_element_name(entry->element));
    return KL_OK;
}

uint32_t kl_array_header_server(const char *name, uint32_t count) {
    uint32_t hash = 0x811c9dc5;
    for (; *name; name++) hash = (hash ^ (uint8_t)*name) * 16777619;
    return hash % count;
}
