#include "data/dataset/parallel_parse.h"

#include <stdlib.h>

#include "base/thread.h"
#include "data/schema/encode_columns.h"
#include "data/schema/unseen.h"

enum { REMARKS_LISTED = 5 };

typedef struct {
    /* A bad row has a `size` of 0, and `spelling_size` is then that of its problem. */
    uint32_t size, spelling_size;
} item_head;

typedef struct {
    uint64_t line, offset;
    uint32_t lost;
    bool misfit, unknown;
} bad_row;

typedef struct {
    kl_input_block block;
    /* Each item_head precedes a record and its label's spelling, or a bad_row and its problem. */
    kl_buf items;
    kl_error err;
    bool done;
} ring_entry;

typedef struct {
    kl_row row;
    kl_encoder encoder;
    kl_record_batch batch;
    kl_cell_keeper keeper;
} parser_state;

/* The blocks numbered from `taken` up to `cut` are in flight, in a ring. One thread at a time cuts a block,
 * and then parses it while another cuts the next. The caller's thread does the same whenever it would
 * otherwise wait. */
struct kl_pipeline {
    const kl_encoding *encoding;
    kl_findings *findings;
    kl_pass pass; /* Only the thread that set `cutting` may use it. */
    pthread_mutex_t lock;
    pthread_cond_t changed;
    uint64_t cut, taken;
    bool cutting, ended;
    kl_thread threads[KL_MAX_PARSE_THREADS - 1];
    parser_state caller_parser;

    ring_entry *current; /* The entry that the caller is reading. */
    kl_reader rest;      /* The unread items of `current`. */
    uint64_t lines;      /* The lines of its file that precede `current`. */
    bool in_file;
    uint32_t remarks;
    kl_unseen unseen;

    size_t ring_size;
    ring_entry ring[];
};

static void add_row(const kl_pipeline *p, parser_state *parser, ring_entry *entry) {
    kl_buf *items = &entry->items;
    kl_row *row = &parser->row;
    kl_encoder *encoder = &parser->encoder;
    size_t start = items->size;
    item_head item = {0};
    encoder->misfit = encoder->unknown = false;
    if (!kl_buf_extend(items, sizeof item)) return;
    kl_text text;
    if (!row->lost && kl_encode(p->encoding, encoder, entry->block.source, row, items)) {
        item.size = (uint32_t)(items->size - start - sizeof item);
        text = encoder->spelling;
        if (p->encoding->kept.count) {
            kl_keep_cells(&p->encoding->kept, entry->block.source, row, &parser->keeper);
            text = (kl_text){(const char *)parser->keeper.text.data, parser->keeper.text.size};
            items->failed |= parser->keeper.text.failed;
        }
    } else {
        kl_write_bytes(items,
                       &(bad_row){row->line, row->offset, row->lost, encoder->misfit, encoder->unknown},
                       sizeof(bad_row));
        text = (kl_text){row->problem, strlen(row->problem) + 1};
    }
    item.spelling_size = (uint32_t)text.size;
    kl_write_bytes(items, text.at, text.size);
    memcpy(items->data + start, &item, sizeof item);
}

static void add_batch(const kl_record_batch *batch, size_t record_bytes, kl_buf *items) {
    uint8_t *out =
        kl_buf_extend(items, batch->count * (sizeof(item_head) + record_bytes) + batch->spellings.size);
    for (size_t i = 0; out && i < batch->count; i++) {
        size_t start = batch->spelling_ends[i];
        item_head item = {(uint32_t)record_bytes, (uint32_t)(batch->spelling_ends[i + 1] - start)};
        out = mempcpy(out, &item, sizeof item);
        out = mempcpy(out, batch->records.data + i * record_bytes, record_bytes);
        if (item.spelling_size) out = mempcpy(out, batch->spellings.data + start, item.spelling_size);
    }
}

static void parse(const kl_pipeline *p, parser_state *parser, ring_entry *entry) {
    while (kl_encode_columns(p->encoding, &parser->encoder, &entry->block, &parser->row, &parser->batch))
        add_batch(&parser->batch, p->encoding->blank.size, &entry->items);
    uint64_t lost = 0;
    while (lost <= p->findings->skips.limit && kl_block_parse(&entry->block, &parser->row)) {
        add_row(p, parser, entry);
        lost += parser->row.lost;
    }
    if (parser->row.failed || entry->items.failed) kl_error_set(&entry->err, KL_ENOMEM, 0, "out of memory");
}

/* Cuts and parses one block, or returns false if none can be cut now. The caller holds the lock, which is
 * released during the work. */
static bool parse_next_block(kl_pipeline *p, parser_state *parser) {
    if (p->cutting || p->ended || p->cut - p->taken == p->ring_size) return false;
    ring_entry *entry = &p->ring[p->cut++ % p->ring_size];
    p->cutting = true;
    pthread_mutex_unlock(&p->lock);
    entry->items.size = 0;
    kl_code rc = entry->err.code = kl_pass_cut(&p->pass, &entry->block, &entry->err);
    pthread_mutex_lock(&p->lock);
    p->cutting = false;
    p->ended |= rc || kl_pass_over(&p->pass);
    pthread_cond_broadcast(&p->changed);
    pthread_mutex_unlock(&p->lock);
    if (!rc) parse(p, parser, entry);
    pthread_mutex_lock(&p->lock);
    entry->done = true;
    pthread_cond_broadcast(&p->changed);
    return true;
}

static void free_parser(parser_state *parser) {
    kl_row_free(&parser->row);
    kl_encoder_free(&parser->encoder);
    kl_record_batch_free(&parser->batch);
    kl_cell_keeper_free(&parser->keeper);
}

static void *run_thread(void *argument) {
    kl_pipeline *p = argument;
    parser_state parser = {0};
    pthread_mutex_lock(&p->lock);
    while (!p->ended)
        if (!parse_next_block(p, &parser)) pthread_cond_wait(&p->changed, &p->lock);
    pthread_mutex_unlock(&p->lock);
    free_parser(&parser);
    return NULL;
}

/* The first file of a data set defines the columns, so it must be read as inference read it, without knowing
 * them. Only later files are told the columns. */
static kl_code opened(void *context, kl_source *source, kl_error *err) {
    kl_pipeline *p = context;
    kl_encoding_inform(p->encoding, &p->pass.settings);
    return kl_encoding_bind(p->encoding, source, err);
}

kl_code kl_pipeline_open(const kl_input *input, const kl_encoding *encoding, kl_findings *findings,
                         kl_pipeline **out, kl_error *err) {
    size_t ring_size = 3 * (size_t)input->threads;
    kl_pipeline *p = *out = calloc(1, sizeof *p + ring_size * sizeof *p->ring);
    if (!p) return kl_fail_memory(err);
    if (encoding->purpose == KL_PURPOSE_SCAN && !kl_unseen_open(&p->unseen, encoding)) {
        free(p->unseen.at);
        free(p);
        *out = NULL;
        return kl_fail_memory(err);
    }
    p->encoding = encoding;
    p->findings = findings;
    p->ring_size = ring_size;
    p->pass = (kl_pass){.input = input, .settings = input->settings, .opened = opened, .context = p};
    if (encoding->purpose == KL_PURPOSE_SCAN) kl_encoding_inform(encoding, &p->pass.settings);
    pthread_mutex_init(&p->lock, NULL);
    pthread_cond_init(&p->changed, NULL);
    /* If a thread cannot be started, the others do its share. */
    for (uint32_t i = 0; i + 1 < input->threads; i++)
        if (kl_thread_start(&p->threads[i], run_thread, p, &(kl_error){0})) break;
    return KL_OK;
}

static void begin_file(kl_pipeline *p, const kl_source *source) {
    kl_findings *findings = p->findings;
    p->lines = source->lines_before;
    p->in_file = true;
    if (!findings->how.size && !source->empty)
        kl_write_bytes(&findings->how, source->how.data, source->how.size);
    if (source->remark.size && p->remarks++ < REMARKS_LISTED)
        kl_buf_printf(&findings->remarks, "%s: %s\n", source->path, (const char *)source->remark.data);
}

/* Returns the current entry to the ring and waits for the next. `current` is NULL at the end. */
static void advance(kl_pipeline *p) {
    if (p->current) {
        p->lines += p->current->block.lines;
        p->findings->non_records += p->current->block.non_records;
        p->in_file = !p->current->block.last;
        if (!p->in_file) kl_source_close(p->current->block.source);
    }
    pthread_mutex_lock(&p->lock);
    if (p->current) {
        p->current->done = false;
        p->taken++;
        pthread_cond_broadcast(&p->changed);
    }
    ring_entry *next = &p->ring[p->taken % p->ring_size];
    while (!next->done && !(p->ended && p->taken == p->cut))
        if (!parse_next_block(p, &p->caller_parser)) pthread_cond_wait(&p->changed, &p->lock);
    p->current = next->done ? next : NULL;
    pthread_mutex_unlock(&p->lock);
}

static kl_code skip(kl_pipeline *p, item_head item, kl_error *err) {
    bad_row bad;
    memcpy(&bad, kl_read_bytes(&p->rest, sizeof bad), sizeof bad);
    const char *problem = (const char *)kl_read_bytes(&p->rest, item.spelling_size);
    kl_skips none = {0}; /* A column that inference missed must cause a retry, not use up --skip-bad. */
    kl_code rc = kl_skips_add(bad.unknown ? &none : &p->findings->skips, p->current->block.source,
                              p->lines + bad.line, bad.offset, bad.lost, problem, err);
    p->findings->misfit = rc && bad.misfit;
    return rc;
}

static void remark_on_non_records(kl_findings *findings) {
    if (!findings->non_records) return;
    kl_buf_printf(
        &findings->remarks,
        "passed over %llu row%s with no record: comments, rules, bare separators or repeated headers\n",
        (unsigned long long)findings->non_records, findings->non_records == 1 ? "" : "s");
    findings->non_records = 0;
}

kl_code kl_pipeline_next(kl_pipeline *p, kl_parsed_record *out, kl_error *err) {
    for (;;) {
        while (!p->rest.left) {
            advance(p);
            *out = (kl_parsed_record){0};
            if (!p->current) {
                remark_on_non_records(p->findings);
                kl_unseen_describe(&p->unseen, &p->findings->remarks);
                return KL_OK;
            }
            if (p->current->err.code) return (*err = p->current->err).code;
            if (!p->in_file) begin_file(p, p->current->block.source);
            p->rest = (kl_reader){p->current->items.data, p->current->items.size, false};
        }
        item_head item;
        memcpy(&item, kl_read_bytes(&p->rest, sizeof item), sizeof item);
        p->findings->rows++;
        if (!item.size) {
            if (skip(p, item, err)) return err->code;
            continue;
        }
        const char *bytes = (const char *)kl_read_bytes(&p->rest, (size_t)item.size + item.spelling_size);
        *out = (kl_parsed_record){
            {bytes, item.size}, {bytes + item.size, item.spelling_size}, p->current->block.source->file};
        kl_unseen_add(&p->unseen, out->bytes);
        return KL_OK;
    }
}

bool kl_pipeline_has_ready(const kl_pipeline *p) {
    for (kl_reader rest = p->rest; rest.left;) {
        item_head item;
        memcpy(&item, kl_read_bytes(&rest, sizeof item), sizeof item);
        if (item.size) return true;
        kl_read_bytes(&rest, sizeof(bad_row) + item.spelling_size);
    }
    return false;
}

void kl_pipeline_close(kl_pipeline *p) {
    if (!p) return;
    pthread_mutex_lock(&p->lock);
    p->ended = true;
    pthread_cond_broadcast(&p->changed);
    pthread_mutex_unlock(&p->lock);
    for (size_t i = 0; i < KL_COUNT(p->threads); i++) kl_thread_join(&p->threads[i]);
    for (uint64_t i = p->taken; i < p->cut; i++)
        if (p->ring[i % p->ring_size].block.last) kl_source_close(p->ring[i % p->ring_size].block.source);
    for (size_t i = 0; i < p->ring_size; i++) {
        kl_buf_free(&p->ring[i].block.bytes);
        kl_buf_free(&p->ring[i].items);
    }
    kl_pass_close(&p->pass);
    free_parser(&p->caller_parser);
    free(p->unseen.at);
    pthread_mutex_destroy(&p->lock);
    pthread_cond_destroy(&p->changed);
    free(p);
}

void kl_findings_free(kl_findings *findings) {
    kl_buf_free(&findings->skips.report);
    kl_buf_free(&findings->how);
    kl_buf_free(&findings->remarks);
}
