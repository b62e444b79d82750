/* transfer_receive.c: fetching the partitions that a server is to take on. Rounds in the background each
 * bring what changed during the one before; the last is made while the job stands still. */
#include <stdlib.h>

#include "pserver/state.h"

enum { MOST_WANTS = 4096, MOST_ROUNDS = 8, DEADLINE_TIMEOUTS = 2 };

void kl_pserver_end_copy(kl_pserver *s, bool adopt) {
    kl_copy *copy = s->copy;
    if (!copy) return;
    s->copy = NULL;
    adopt = adopt && copy->complete;
    for (size_t p = 0; copy->parts && p < s->spec->partitions.count; p++) {
        if (adopt && copy->parts[p].spec)
            s->parts[p] = copy->parts[p];
        else
            kl_part_close(&copy->parts[p]);
    }
    if (adopt && !s->installed) {
        KL_SWAP(s->map, copy->to);
        KL_SWAP(s->chain, copy->chain);
        KL_SWAP(s->commit, copy->commit);
        s->installed = s->fenced;
    }
    for (size_t i = 0; i < KL_MAX_SERVERS; i++)
        if (copy->lenders[i].conn) s->io->close(s->io, copy->lenders[i].conn);
    kl_map_free(&copy->from);
    kl_map_free(&copy->to);
    kl_buf_free(&copy->chain);
    kl_commit_free(&copy->commit);
    free(copy->parts);
    free(copy->versions);
    free(copy);
}

static void report(kl_pserver *s, const kl_error *failure) {
    kl_outcome outcome = {failure ? failure->code : KL_OK, failure ? failure->text : ""};
    kl_link_send(&s->link, &(kl_message){KL_COPIED, s->fenced, .outcome = outcome});
    if (failure) kl_pserver_end_copy(s, false);
}

static uint32_t position_of(const kl_copy *copy, const kl_transfer_source *lender) {
    return (uint32_t)(lender - copy->lenders);
}

static bool is_new_here(const kl_copy *copy, uint32_t p) {
    return kl_map_holds(&copy->to, copy->position, p) && !kl_map_holds(&copy->from, copy->position, p);
}

/* A dense tensor that trains changes all over with every step, so it is left for the last round. */
static bool is_due(const kl_pserver *s, const kl_transfer_source *lender, uint32_t p) {
    const kl_copy *copy = s->copy;
    const kl_partition *partition = &s->spec->partitions.at[p];
    if (!is_new_here(copy, p) || kl_map_primary(&copy->from, p) != position_of(copy, lender)) return false;
    return copy->chain.size || partition->is_table ||
           s->spec->tensors.at[partition->owner].declared.role == KL_FROZEN;
}

/* False if this round has nothing more for the lender. */
static bool find_next(const kl_pserver *s, kl_transfer_source *lender) {
    while (lender->next < s->spec->partitions.count && !is_due(s, lender, lender->next)) lender->next++;
    return lender->next < s->spec->partitions.count;
}

static kl_code fetch(kl_pserver *s, kl_transfer_source *lender, kl_error *err) {
    const kl_copy *copy = s->copy;
    kl_buf wants = {0};
    for (uint32_t p = lender->next, count = 0; p < s->spec->partitions.count && count < MOST_WANTS; p++) {
        if (!is_due(s, lender, p)) continue;
        kl_want_codec(&(kl_codec){.out = &wants},
                      &(kl_want){p, copy->versions[p], !count && lender->resuming});
        count++;
    }
    kl_message request = {KL_FETCH, s->fenced,
                          .request = {.version = copy->commit.step, .sections = kl_span_of(&wants)}};
    bool fits = !wants.failed;
    if (fits) kl_send(s->io, lender->conn, &request, NULL);
    kl_buf_free(&wants);
    lender->asked_us = s->io->now_us;
    return fits ? KL_OK : kl_fail_memory(err);
}

/* Every lender is asked, if only for nothing: one that cannot be reached must not be found out in the pause.
 */
static kl_code begin_round(kl_pserver *s, kl_error *err) {
    kl_copy *copy = s->copy;
    copy->rounds++;
    copy->earlier_round_bytes = copy->round_bytes;
    copy->round_bytes = 0;
    for (size_t i = 0; i < KL_MAX_SERVERS; i++) {
        kl_transfer_source *lender = &copy->lenders[i];
        if (!lender->conn) continue;
        *lender = (kl_transfer_source){.conn = lender->conn, .waiting = true};
        copy->waiting++;
        find_next(s, lender);
        if (fetch(s, lender, err)) return err->code;
    }
    return KL_OK;
}

static kl_code end_round(kl_pserver *s, kl_error *err) {
    kl_copy *copy = s->copy;
    bool shrinking = copy->rounds == 1 || copy->round_bytes < copy->earlier_round_bytes / 2;
    if (!copy->chain.size && copy->round_bytes > s->config.batch_bytes && shrinking &&
        copy->rounds < MOST_ROUNDS)
        return begin_round(s, err);
    copy->complete = copy->chain.size;
    report(s, NULL);
    return KL_OK;
}

static kl_code refuse(const kl_pserver *s, const kl_transfer_source *lender, const char *what,
                      kl_error *err) {
    return kl_fail(err, KL_EUNAVAILABLE, 0, "the server at %s %s",
                   s->copy->from.servers[position_of(s->copy, lender)].address, what);
}

static kl_code take_block(kl_pserver *s, kl_transfer_source *lender, const kl_lent *lent, kl_error *err) {
    kl_copy *copy = s->copy;
    if (!find_next(s, lender) || lent->partition != lender->next ||
        (copy->chain.size && lent->version != copy->commit.step))
        return refuse(s, lender, "sent something else than was asked for", err);
    kl_part *part = &copy->parts[lent->partition];
    if (!part->spec && kl_part_open(part, s->spec, lent->partition, &s->budget, err)) return err->code;
    if (!lender->resuming) lender->version = lent->version;
    lender->resuming = lent->bytes.size;
    copy->round_bytes += lent->bytes.size;
    if (lent->bytes.size) return kl_part_load(part, lent->bytes, err);
    kl_part_loaded(part, lender->version);
    copy->versions[lender->next++] = lender->version;
    return KL_OK;
}

static kl_code take_reply(kl_pserver *s, kl_transfer_source *lender, const kl_frame *frame, kl_error *err) {
    kl_message reply;
    if (!lender->waiting || !kl_message_read(frame->head, &reply) || reply.type != KL_REPLY ||
        reply.reply.verdict != KL_SERVED)
        return refuse(s, lender, "no longer lends its partitions", err);
    for (kl_reader in = kl_reader_of(reply.reply.sections); in.left;) {
        kl_lent lent;
        if (!kl_lent_read(&in, &lent)) return refuse(s, lender, "sent a damaged reply", err);
        if (take_block(s, lender, &lent, err)) return err->code;
    }
    if (find_next(s, lender)) return fetch(s, lender, err);
    lender->waiting = false;
    return --s->copy->waiting ? KL_OK : end_round(s, err);
}

void kl_pserver_on_fetched(kl_pserver *s, kl_transfer_source *lender, const kl_frame *frame) {
    kl_error err;
    if (take_reply(s, lender, frame, &err)) report(s, &err);
}

kl_transfer_source *kl_pserver_lender(const kl_pserver *s, const kl_conn *conn) {
    for (uint32_t i = 0; s->copy && i < s->copy->from.server_count; i++)
        if (s->copy->lenders[i].conn == conn) return &s->copy->lenders[i];
    return NULL;
}

void kl_pserver_lose_lender(kl_pserver *s, kl_transfer_source *lender) {
    kl_error err;
    lender->conn = NULL;
    if (!s->copy->complete && refuse(s, lender, "hung up", &err)) report(s, &err);
}

void kl_pserver_watch_lenders(kl_pserver *s) {
    for (uint32_t i = 0; s->copy && i < s->copy->from.server_count; i++) {
        const kl_transfer_source *lender = &s->copy->lenders[i];
        kl_error err;
        if (lender->waiting &&
            s->io->now_us - KL_MAX(lender->asked_us, lender->conn->moved_us) >
                DEADLINE_TIMEOUTS * s->link.timeout_us &&
            refuse(s, lender, "does not answer", &err))
            report(s, &err);
    }
}

static kl_code call_lenders(kl_pserver *s, kl_error *err) {
    kl_copy *copy = s->copy;
    kl_servers lenders = 0;
    for (uint32_t p = 0; p < s->spec->partitions.count; p++) {
        copy->versions[p] = KL_NO_VERSION;
        if (is_new_here(copy, p)) lenders |= kl_server_bit(kl_map_primary(&copy->from, p));
    }
    if (!lenders) return kl_fail(err, KL_EINVAL, 0, "the master's order makes no sense");
    for (; lenders; lenders &= lenders - 1) {
        uint32_t position = kl_servers_first(lenders);
        copy->lenders[position].conn = kl_link_attach(&s->link, &copy->from.servers[position]);
        if (!copy->lenders[position].conn) return kl_fail_memory(err);
    }
    return KL_OK;
}

static kl_code begin_copy(kl_pserver *s, const kl_message *order, kl_error *err) {
    kl_pserver_end_copy(s, false);
    if (s->installed != order->generation) kl_pserver_wipe(s); /* a spare, perhaps with an earlier life */
    s->fenced = order->generation;
    if (s->restore.io_task.busy) return kl_fail(err, KL_EAGAIN, 0, "it is still reading a checkpoint");
    if (kl_pserver_learn_the_job(s, order->copy.spec, err)) return err->code;
    kl_copy *copy = s->copy = calloc(1, sizeof *s->copy);
    if (!copy) return kl_fail_memory(err);
    copy->parts = calloc(s->spec->partitions.count, sizeof *copy->parts);
    copy->versions = calloc(s->spec->partitions.count, sizeof *copy->versions);
    if (!copy->parts || !copy->versions) return kl_fail_memory(err);
    bool valid = kl_map_read(order->copy.from, s->spec, &copy->from) &&
                 kl_map_read(order->copy.to, s->spec, &copy->to);
    int position = valid ? kl_map_find(&copy->to, s->config.hello.id) : -1;
    if (position < 0) return kl_fail(err, KL_EINVAL, 0, "the master's order makes no sense");
    copy->position = (uint32_t)position;
    s->budget.limit_bytes = s->config.memory_bytes; /* for now it has both shares */
    return call_lenders(s, err) ? err->code : begin_round(s, err);
}

static kl_code finish_copy(kl_pserver *s, const kl_message *order, kl_error *err) {
    kl_copy *copy = s->copy;
    if (!copy || copy->waiting || copy->complete || order->generation != s->fenced)
        return kl_fail(err, KL_ECONFLICT, 0, "it has given the copy up");
    if (!kl_buf_assign(&copy->chain, order->copy.chain) ||
        !kl_commit_read(kl_chain_last(order->copy.chain), &copy->commit))
        return kl_fail_memory(err);
    return begin_round(s, err);
}

void kl_pserver_copy(kl_pserver *s, const kl_message *order) {
    kl_error err;
    if ((order->copy.chain.size ? finish_copy : begin_copy)(s, order, &err)) report(s, &err);
}
