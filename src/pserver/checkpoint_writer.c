#include "pserver/checkpoint_writer.h"

#include <errno.h>
#include <stdio.h>
#include <stdlib.h>

void kl_pserver_free_writer(kl_block_writer *writer) {
    if (writer) kl_block_writer_free(writer);
    free(writer);
}

/* If the I/O task still has the writer, end_flush frees it. */
static void close_save(kl_pserver *s) {
    if (s->save.writer != s->save.flushing) kl_pserver_free_writer(s->save.writer);
    s->save.writer = NULL;
}

void kl_pserver_abandon_snapshots(kl_pserver *s) {
    if (!s->save.writer && !s->sending_partitions) return;
    for (size_t p = 0; p < s->spec->partitions.count; p++) kl_part_snapshot_abandon(&s->parts[p]);
    close_save(s);
    s->sending_partitions = false;
}

/* The master retries a failed save, since storage may gain room. If the system has refused memory, a retry
 * would not help, so that fails the job. */
static void report_failure(kl_pserver *s, kl_error *err) {
    if (err->os_errno == ENOMEM) kl_pserver_fail_for_memory(s, err);
    kl_link_send(&s->link,
                 &(kl_message){KL_SAVED, s->fenced, {err->code, err->text}, .saved.name = s->save.name.text});
    kl_pserver_abandon_snapshots(s);
}

static void report_success(kl_pserver *s) {
    kl_block_writer *writer = s->save.writer;
    kl_buf extents = {0};
    for (size_t e = 0; e < writer->extents.count; e++) {
        kl_extent *extent = &writer->extents.at[e];
        if (extent->whole || extent->size_bytes) kl_extent_codec(&(kl_codec){.out = &extents}, extent);
    }
    kl_error err;
    if (extents.failed) {
        (void)kl_fail_memory(&err);
        report_failure(s, &err);
    } else {
        kl_link_send(&s->link,
                     &(kl_message){KL_SAVED, s->fenced,
                                   .saved = {s->save.name.text, writer->size_bytes, kl_span_of(&extents)}});
        close_save(s);
    }
    kl_buf_free(&extents);
}

static void run_flush(kl_io_task *io_task, kl_storage *storage) {
    const kl_pserver *s = io_task->context;
    io_task->code = kl_block_writer_flush(s->save.flushing, storage, &io_task->err);
}

/* Deleting a large unfinished file takes long, and the recovery that abandoned it must not wait for that. */
static void run_drop(kl_io_task *io_task, kl_storage *storage) {
    (void)storage;
    kl_block_writer_free(((kl_pserver *)io_task->context)->save.flushing);
}

static void end_flush(kl_io_task *io_task);

static void next_batch(kl_pserver *s) {
    if (!s->save.writer || s->save.io_task.busy) return;
    kl_block_writer_fill(s->save.writer, s->parts, s->config.batch_bytes);
    s->save.flushing = s->save.writer;
    s->save.io_task = (kl_io_task){.run = run_flush, .done = end_flush, .context = s};
    s->io->start(s->io, &s->save.io_task);
}

static void end_flush(kl_io_task *io_task) {
    kl_pserver *s = io_task->context;
    kl_block_writer *flushed = s->save.flushing;
    if (flushed != s->save.writer && flushed->upload) {
        io_task->run = run_drop;
        s->io->start(s->io, io_task);
        return;
    }
    s->save.flushing = NULL;
    if (flushed != s->save.writer)
        kl_pserver_free_writer(flushed);
    else if (io_task->code)
        report_failure(s, &io_task->err);
    else if (kl_block_writer_finished(flushed))
        report_success(s);
    next_batch(s);
}

void kl_pserver_save(kl_pserver *s, const kl_message *save) {
    if (!kl_checkpoint_term(save->save.name)) {
        kl_link_drop(&s->link);
        return;
    }
    if (s->sending_partitions)
        /* The master would not have begun a transfer unless it had given this save up. */
        return;
    kl_pserver_abandon_snapshots(s);
    snprintf(s->save.name.text, sizeof s->save.name.text, "%s", save->save.name);
    s->save.writer = calloc(1, sizeof *s->save.writer);
    kl_error err;
    kl_code rc = s->save.writer ? kl_block_writer_begin(s->save.writer, s->save.name.text, &s->map,
                                                        s->position, s->parts, save->save.since, &err)
                                : kl_fail_memory(&err);
    if (rc)
        report_failure(s, &err);
    else
        next_batch(s);
}
