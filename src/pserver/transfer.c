#include "pserver/transfer.h"

#include <stdlib.h>
#include <string.h>

#include "pserver/checkpoint_writer.h"

enum { MOST_WANTS = 4096, MOST_ROUNDS = 8, DEADLINE_TIMEOUTS = 2 };

/* A FETCH is a list of these. */
typedef struct {
    uint32_t partition;
    int64_t since; /* Only what changed after this version is wanted. */
    bool resuming; /* The last reply ended in the middle of this partition's snapshot. */
} wanted_partition;

/* The reply to a FETCH is a list of these. */
typedef struct {
    uint32_t partition;
    int64_t version; /* The sender's version. In a snapshot's first block, that is also the snapshot's. */
    kl_span bytes;   /* A block with no bytes ends the partition. */
} fetched_block;

/* A source is a server from which partitions are being copied. */
typedef struct {
    kl_conn *conn;
    bool waiting;
    uint32_t next;   /* The first partition that this round has yet to finish. */
    bool resuming;   /* Some blocks of that partition have arrived. */
    int64_t version; /* The version of the snapshot that they belong to. */
    uint64_t asked_us;
} transfer_source;

/* These are the partitions on their way to this server. */
typedef struct kl_transfer {
    kl_map from, to;
    uint32_t position; /* This server's position in `to`. */
    kl_part *parts;
    int64_t *versions; /* The version that each partition has reached. */
    transfer_source sources[KL_MAX_SERVERS];
    uint32_t waiting, rounds;
    uint64_t round_bytes, earlier_round_bytes;
    kl_buf chain;     /* The latest commits. This is empty until the last round begins. */
    kl_commit commit; /* The last of them, at which the last round must end. */
    bool complete;
} kl_transfer;

static void want_codec(kl_codec *codec, wanted_partition *want) {
    kl_codec_u32(codec, &want->partition);
    kl_codec_i64(codec, &want->since);
    kl_codec_bool(codec, &want->resuming);
}

static bool read_block(kl_reader *in, fetched_block *block) {
    block->partition = kl_read_u32(in);
    block->version = (int64_t)kl_read_u64(in);
    block->bytes.size = kl_read_u32(in);
    block->bytes.data = kl_read_bytes(in, block->bytes.size);
    return !in->failed && block->version >= 0;
}

/* Appends the next block of a partition's snapshot. Returns false once the partition is finished. */
static bool add_block(kl_pserver *s, uint32_t partition, kl_buf *blocks) {
    kl_write_u32(blocks, partition);
    kl_write_u64(blocks, (uint64_t)s->commit.step);
    kl_write_u32(blocks, 0);
    size_t at = blocks->size;
    kl_part_snapshot_read(&s->parts[partition], s->config.batch_bytes, blocks);
    if (blocks->failed) return false;
    uint32_t size = (uint32_t)(blocks->size - at);
    memcpy(blocks->data + at - sizeof size, &size, sizeof size);
    return size;
}

bool kl_transfer_send(kl_pserver *s, kl_span wants, kl_buf *blocks) {
    if (s->commit.step < 0) return false;
    if (!s->sending_partitions) kl_pserver_abandon_snapshots(s);
    s->sending_partitions = true;
    for (kl_reader in = kl_reader_of(wants); in.left && blocks->size < s->config.batch_bytes;) {
        wanted_partition want;
        want_codec(&(kl_codec){.in = &in}, &want);
        if (in.failed || want.partition >= s->spec->partitions.count || !s->parts[want.partition].spec ||
            want.since > s->commit.step)
            return false;
        if (!want.resuming) kl_part_snapshot_begin(&s->parts[want.partition], want.since);
        while (add_block(s, want.partition, blocks) && blocks->size < s->config.batch_bytes) continue;
    }
    if (!blocks->failed) return true;
    kl_buf_free(blocks);
    return false;
}

void kl_transfer_end(kl_pserver *s, bool adopt) {
    kl_transfer *transfer = s->incoming;
    if (!transfer) return;
    s->incoming = NULL;
    adopt = adopt && transfer->complete;
    for (size_t p = 0; transfer->parts && p < s->spec->partitions.count; p++) {
        if (adopt && transfer->parts[p].spec)
            s->parts[p] = transfer->parts[p];
        else
            kl_part_close(&transfer->parts[p]);
    }
    if (adopt && !s->installed) {
        KL_SWAP(s->map, transfer->to);
        KL_SWAP(s->chain, transfer->chain);
        KL_SWAP(s->commit, transfer->commit);
        s->installed = s->fenced;
    }
    for (size_t i = 0; s->io && i < KL_MAX_SERVERS; i++)
        if (transfer->sources[i].conn) s->io->close(s->io, transfer->sources[i].conn);
    kl_map_free(&transfer->from);
    kl_map_free(&transfer->to);
    kl_buf_free(&transfer->chain);
    kl_commit_free(&transfer->commit);
    free(transfer->parts);
    free(transfer->versions);
    free(transfer);
}

static void report(kl_pserver *s, const kl_error *failure) {
    kl_outcome outcome = {failure ? failure->code : KL_OK, failure ? failure->text : ""};
    kl_link_send(&s->link, &(kl_message){KL_COPIED, s->fenced, .outcome = outcome});
    if (failure) kl_transfer_end(s, false);
}

static uint32_t position_of(const kl_transfer *transfer, const transfer_source *source) {
    return (uint32_t)(source - transfer->sources);
}

static bool is_new_here(const kl_transfer *transfer, uint32_t p) {
    return kl_map_holds(&transfer->to, transfer->position, p) &&
           !kl_map_holds(&transfer->from, transfer->position, p);
}

/* Whether this round fetches the partition from that source. A dense tensor that trains changes all over in
 * every step, so copying it before the last round would be wasted. */
static bool is_due(const kl_pserver *s, const transfer_source *source, uint32_t p) {
    const kl_transfer *transfer = s->incoming;
    const kl_partition *partition = &s->spec->partitions.at[p];
    if (!is_new_here(transfer, p) || kl_map_primary(&transfer->from, p) != position_of(transfer, source))
        return false;
    return transfer->chain.size || partition->is_table ||
           s->spec->tensors.at[partition->owner].declared.role == KL_FROZEN;
}

/* Advances to the next partition that is due. Returns false if this round needs no more from the source. */
static bool find_next(const kl_pserver *s, transfer_source *source) {
    while (source->next < s->spec->partitions.count && !is_due(s, source, source->next)) source->next++;
    return source->next < s->spec->partitions.count;
}

static kl_code fetch(kl_pserver *s, transfer_source *source, kl_error *err) {
    const kl_transfer *transfer = s->incoming;
    kl_buf wants = {0};
    for (uint32_t p = source->next, count = 0; p < s->spec->partitions.count && count < MOST_WANTS; p++) {
        if (!is_due(s, source, p)) continue;
        want_codec(&(kl_codec){.out = &wants},
                   &(wanted_partition){p, transfer->versions[p], !count && source->resuming});
        count++;
    }
    kl_message request = {KL_FETCH, s->fenced,
                          .request = {.version = transfer->commit.step,
                                      .revision = transfer->commit.revision,
                                      .sections = kl_span_of(&wants)}};
    bool fits = !wants.failed;
    if (fits) kl_send(s->io, source->conn, &request, NULL);
    kl_buf_free(&wants);
    source->asked_us = s->io->now_us;
    return fits ? KL_OK : kl_fail_memory(err);
}

/* Every source gets a request, even an empty one. An unreachable source is thus discovered early, and not in
 * the last round, while the job is paused. */
static kl_code begin_round(kl_pserver *s, kl_error *err) {
    kl_transfer *transfer = s->incoming;
    transfer->rounds++;
    transfer->earlier_round_bytes = transfer->round_bytes;
    transfer->round_bytes = 0;
    for (size_t i = 0; i < KL_MAX_SERVERS; i++) {
        transfer_source *source = &transfer->sources[i];
        if (!source->conn) continue;
        *source = (transfer_source){.conn = source->conn, .waiting = true};
        transfer->waiting++;
        find_next(s, source);
        if (fetch(s, source, err)) return err->code;
    }
    return KL_OK;
}

/* Another background round is worth making while the changes are large and still halve each time. */
static kl_code end_round(kl_pserver *s, kl_error *err) {
    kl_transfer *transfer = s->incoming;
    bool shrinking = transfer->rounds == 1 || transfer->round_bytes < transfer->earlier_round_bytes / 2;
    if (!transfer->chain.size && transfer->round_bytes > s->config.batch_bytes && shrinking &&
        transfer->rounds < MOST_ROUNDS)
        return begin_round(s, err);
    transfer->complete = transfer->chain.size;
    report(s, NULL);
    return KL_OK;
}

static kl_code fail_source(const kl_pserver *s, const transfer_source *source, const char *what,
                           kl_error *err) {
    return kl_fail(err, KL_EUNAVAILABLE, 0, "the server at %s %s",
                   s->incoming->from.servers[position_of(s->incoming, source)].address, what);
}

static kl_code take_block(kl_pserver *s, transfer_source *source, const fetched_block *block, kl_error *err) {
    kl_transfer *transfer = s->incoming;
    if (!find_next(s, source) || block->partition != source->next ||
        (transfer->chain.size && block->version != transfer->commit.step))
        return fail_source(s, source, "sent something else than was asked for", err);
    kl_part *part = &transfer->parts[block->partition];
    if (!part->spec && kl_part_open(part, s->spec, block->partition, &s->budget, err)) return err->code;
    if (!source->resuming) source->version = block->version;
    source->resuming = block->bytes.size;
    transfer->round_bytes += block->bytes.size;
    if (block->bytes.size) return kl_part_load(part, block->bytes, err);
    kl_part_loaded(part, source->version);
    transfer->versions[source->next++] = source->version;
    return KL_OK;
}

static kl_code take_reply(kl_pserver *s, transfer_source *source, const kl_frame *frame, kl_error *err) {
    kl_message reply;
    if (!source->waiting || !kl_message_read(frame->head, &reply) || reply.type != KL_REPLY ||
        reply.reply.verdict != KL_SERVED)
        return fail_source(s, source, "no longer lends its partitions", err);
    for (kl_reader in = kl_reader_of(reply.reply.sections); in.left;) {
        fetched_block block;
        if (!read_block(&in, &block)) return fail_source(s, source, "sent a damaged reply", err);
        if (take_block(s, source, &block, err)) return err->code;
    }
    if (find_next(s, source)) return fetch(s, source, err);
    source->waiting = false;
    return --s->incoming->waiting ? KL_OK : end_round(s, err);
}

static transfer_source *find_source(const kl_pserver *s, const kl_conn *conn) {
    for (uint32_t i = 0; s->incoming && i < s->incoming->from.server_count; i++)
        if (s->incoming->sources[i].conn == conn) return &s->incoming->sources[i];
    return NULL;
}

bool kl_transfer_owns(const kl_pserver *s, const kl_conn *conn) { return find_source(s, conn); }

void kl_transfer_receive(kl_pserver *s, const kl_conn *conn, const kl_frame *frame) {
    kl_error err;
    if (take_reply(s, find_source(s, conn), frame, &err)) report(s, &err);
}

void kl_transfer_closed(kl_pserver *s, const kl_conn *conn) {
    transfer_source *source = find_source(s, conn);
    kl_error err;
    source->conn = NULL;
    if (!s->incoming->complete && fail_source(s, source, "hung up", &err)) report(s, &err);
}

void kl_transfer_tick(kl_pserver *s) {
    for (uint32_t i = 0; s->incoming && i < s->incoming->from.server_count; i++) {
        const transfer_source *source = &s->incoming->sources[i];
        kl_error err;
        if (source->waiting &&
            s->io->now_us - KL_MAX(source->asked_us, source->conn->moved_us) >
                DEADLINE_TIMEOUTS * s->link.timeout_us &&
            fail_source(s, source, "does not answer", &err))
            report(s, &err);
    }
}

static kl_code connect_to_sources(kl_pserver *s, kl_error *err) {
    kl_transfer *transfer = s->incoming;
    kl_servers sources = 0;
    for (uint32_t p = 0; p < s->spec->partitions.count; p++) {
        transfer->versions[p] = KL_NO_VERSION;
        if (is_new_here(transfer, p)) sources |= kl_server_bit(kl_map_primary(&transfer->from, p));
    }
    if (!sources) return kl_fail(err, KL_EINVAL, 0, "the master's order makes no sense");
    for (; sources; sources &= sources - 1) {
        uint32_t position = kl_servers_first(sources);
        transfer->sources[position].conn = kl_link_attach(&s->link, &transfer->from.servers[position]);
        if (!transfer->sources[position].conn) return kl_fail_memory(err);
    }
    return KL_OK;
}

static kl_code begin_transfer(kl_pserver *s, const kl_message *order, kl_error *err) {
    kl_transfer_end(s, false);
    s->fenced = order->generation;
    if (s->restore.io_task.busy) return kl_fail(err, KL_EAGAIN, 0, "it is still reading a checkpoint");
    if (kl_pserver_set_spec(s, order->copy.spec, err)) return err->code;
    kl_transfer *transfer = s->incoming = calloc(1, sizeof *s->incoming);
    if (!transfer) return kl_fail_memory(err);
    transfer->parts = calloc(s->spec->partitions.count, sizeof *transfer->parts);
    transfer->versions = calloc(s->spec->partitions.count, sizeof *transfer->versions);
    if (!transfer->parts || !transfer->versions) return kl_fail_memory(err);
    bool valid = kl_map_read(order->copy.from, s->spec, &transfer->from) &&
                 kl_map_read(order->copy.to, s->spec, &transfer->to);
    int position = valid ? kl_map_find(&transfer->to, s->config.hello.id) : -1;
    if (position < 0) return kl_fail(err, KL_EINVAL, 0, "the master's order makes no sense");
    transfer->position = (uint32_t)position;
    /* Until the move ends, the server holds both its old and its new partitions, so it may use the whole
     * budget. */
    s->budget.limit_bytes = s->config.memory_bytes;
    return connect_to_sources(s, err) ? err->code : begin_round(s, err);
}

static kl_code begin_last_round(kl_pserver *s, const kl_message *order, kl_error *err) {
    kl_transfer *transfer = s->incoming;
    if (!transfer || transfer->waiting || transfer->complete || order->generation != s->fenced)
        return kl_fail(err, KL_ECONFLICT, 0, "it has given the copy up");
    if (!kl_buf_assign(&transfer->chain, order->copy.chain) ||
        !kl_commit_read(kl_chain_last(order->copy.chain), &transfer->commit))
        return kl_fail_memory(err);
    return begin_round(s, err);
}

void kl_transfer_order(kl_pserver *s, const kl_message *order) {
    kl_error err;
    if ((order->copy.chain.size ? begin_last_round : begin_transfer)(s, order, &err)) report(s, &err);
}
