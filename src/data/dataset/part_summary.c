#include "data/dataset/part_summary.h"

#include <stdlib.h>

#include "data/dataset/sealed_bytes.h"

static uint64_t label_of(kl_text record) {
    uint64_t label = KL_NO_LABEL;
    memcpy(&label, record.at, KL_MIN(sizeof label, record.size));
    return label;
}

bool kl_part_summary_add(kl_part_summary *s, size_t file, const kl_parsed_record *record) {
    s->file_records[file]++;
    uint64_t label = label_of(record->bytes);
    /* Beyond that many, the statistics keep no classes. */
    if (s->label_places.count > KL_MAX_CLASSES || kl_id_map_find(&s->label_places, label) >= 0) return true;
    kl_write_u64(&s->labels, label);
    size_t place = s->labels.size;
    kl_write_sized(&s->labels, record->spelling.at, record->spelling.size);
    return !s->labels.failed && kl_id_map_add(&s->label_places, label, place);
}

kl_text kl_part_summary_spelling(const kl_part_summary *s, kl_text record) {
    int32_t place = kl_id_map_find(&s->label_places, label_of(record));
    if (place < 0) return kl_text_of("");
    return kl_read_sized(&(kl_reader){.at = s->labels.data + place, .left = s->labels.size - (size_t)place});
}

void kl_part_summary_encode(const kl_part_summary *s, uint64_t stamp, const kl_segments *segments,
                            size_t first_segment, kl_buf *out) {
    const kl_findings *found = &s->findings;
    kl_write_u64(out, stamp);
    kl_write_u64(out, found->rows);
    kl_write_u64(out, found->skips.count - s->skipped_before);
    const kl_buf *texts[] = {&found->how, &found->remarks, &found->skips.report};
    for (size_t i = 0; i < KL_COUNT(texts); i++) kl_write_sized(out, texts[i]->data, texts[i]->size);
    kl_write_bytes(out, s->file_records, s->files * sizeof *s->file_records);
    kl_write_sized(out, s->labels.data, s->labels.size);
    kl_segments_encode(segments, first_segment, out);
    kl_seal(out);
}

static bool copy_sized(kl_reader *in, kl_buf *to) {
    kl_text text = kl_read_sized(in);
    if (!in->failed) kl_write_bytes(to, text.at, text.size);
    return !in->failed && !to->failed;
}

static bool index_labels(kl_part_summary *s) {
    kl_reader in = {.at = s->labels.data, .left = s->labels.size};
    while (in.left && !in.failed) {
        uint64_t label = kl_read_u64(&in);
        if (!kl_id_map_add(&s->label_places, label, s->labels.size - in.left)) return false;
        kl_read_sized(&in);
    }
    return !in.failed;
}

bool kl_part_summary_decode(const kl_buf *bytes, uint64_t stamp, kl_part_summary *s, kl_segments *segments) {
    kl_reader in = kl_unseal(bytes);
    kl_findings *found = &s->findings;
    if (in.failed || kl_read_u64(&in) != stamp) return false;
    found->rows = kl_read_u64(&in);
    if (__builtin_add_overflow(found->skips.count, kl_read_u64(&in), &found->skips.count) ||
        found->skips.count > found->skips.limit || !copy_sized(&in, &found->how) ||
        !copy_sized(&in, &found->remarks) || !copy_sized(&in, &found->skips.report))
        return false;
    for (size_t i = 0; i < s->files; i++) s->file_records[i] = kl_read_u64(&in);
    return copy_sized(&in, &s->labels) && index_labels(s) && kl_segments_decode(&in, segments);
}

void kl_part_summary_free(kl_part_summary *s) {
    kl_findings_free(&s->findings);
    kl_buf_free(&s->labels);
    free(s->label_places.slots);
}
