#include "data/formats/record_payload.h"

#include "data/formats/pickle.h"
#include "data/formats/tf_example.h"

static bool parse_as(kl_payload payload, kl_text bytes, kl_row *row) {
    row->cells.count = row->names.count = 0;
    row->lost = 0;
    if (payload == KL_PAYLOAD_EXAMPLE) return kl_example_parse(bytes, row);
    if (payload == KL_PAYLOAD_PICKLE) return kl_pickle_parse(bytes, row);
    return kl_row_add_name(row, kl_text_of("record")) &&
           kl_row_add(row, (kl_cell){.text = bytes, .kind = KL_CELL_STRING});
}

kl_payload kl_payload_detect(kl_source *source, const kl_input_block *block, kl_payload payload) {
    kl_input_block copy = *block;
    kl_row row = {0};
    bool found = false;
    size_t remark_size = source->remark.size;
    /* Try several records, so that one bad record at the start does not decide the kind of the whole file. */
    for (int tries = 0; !found && tries < 8 && copy.at < copy.bytes.size;) {
        if (!kl_frame_take(&copy, &row) || !row.bytes.size) continue;
        payload = row.bytes.at[0] == '\n' ? KL_PAYLOAD_EXAMPLE : KL_PAYLOAD_PICKLE;
        found = parse_as(payload, row.bytes, &row);
        if (!found && !tries++)
            kl_source_remark(source,
                             "its records are neither tf.train.Example nor pickles of plain data "
                             "(%s), so each is read as one string",
                             row.problem);
    }
    if (found && source->remark.size) source->remark.data[source->remark.size = remark_size] = '\0';
    if (source->remark.size > remark_size) payload = KL_PAYLOAD_OPAQUE;
    source->unlabelled = payload == KL_PAYLOAD_OPAQUE;
    source->unordered = payload == KL_PAYLOAD_EXAMPLE;
    static const char *const names[] = {"strings", "tf.train.Example", "pickles"};
    kl_buf_printf(&source->how, " of %s", names[payload]);
    kl_row_free(&row);
    return payload;
}

bool kl_payload_parse(kl_payload payload, kl_input_block *block, kl_row *row) {
    if (kl_frame_take(block, row)) parse_as(payload, row->bytes, row);
    return true;
}
