/* transfer_send.c: answering another server's FETCH with snapshots, a batch at a time, while steps go on. The
 * master gives a partition one new holder at most in a generation, and takes no checkpoint meanwhile. */
#include <string.h>

#include "pserver/state.h"

void kl_want_codec(kl_codec *codec, kl_want *want) {
    kl_codec_u32(codec, &want->partition);
    kl_codec_i64(codec, &want->since);
    kl_codec_bool(codec, &want->resuming);
}

bool kl_lent_read(kl_reader *in, kl_lent *lent) {
    lent->partition = kl_read_u32(in);
    lent->version = (int64_t)kl_read_u64(in);
    lent->bytes.size = kl_read_u32(in);
    lent->bytes.data = kl_read_bytes(in, lent->bytes.size);
    return !in->failed && lent->version >= 0;
}

/* False once the partition is finished. */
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

bool kl_pserver_send_transfer(kl_pserver *s, kl_span wants, kl_buf *blocks) {
    if (s->commit.step < 0) return false;
    if (!s->transfer) kl_pserver_abandon_snapshots(s);
    s->transfer = s->installed;
    for (kl_reader in = kl_reader_of(wants); in.left && blocks->size < s->config.batch_bytes;) {
        kl_want want;
        kl_want_codec(&(kl_codec){.in = &in}, &want);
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
