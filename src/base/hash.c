#include "base/hash.h"

#include <assert.h>
#include <isa-l/crc.h>
#include <sys/random.h>
#include <unistd.h>
#include <xxhash.h>

#include "base/clock.h"
#include "base/util.h"

uint64_t kl_hash(const void *bytes, size_t n, uint64_t seed) { return XXH3_64bits_withSeed(bytes, n, seed); }

uint32_t kl_crc32c(uint32_t crc, const void *bytes, size_t n) {
    unsigned char *at = (unsigned char *)bytes; /* ISA-L only reads it. */
    crc = ~crc;
    while (n) {
        size_t part = KL_MIN(n, (size_t)1 << 30); /* ISA-L takes the length as an int. */
        crc = crc32_iscsi(at, (int)part, crc);
        at += part;
        n -= part;
    }
    return ~crc;
}

/* This is a Feistel network over the next even power of two, applied until the result lands inside the range.
 */
uint64_t kl_permute(uint64_t index, uint64_t count, uint64_t seed) {
    assert(index < count);
    if (count == 1) return 0;
    int half_bits = (64 - __builtin_clzll(count - 1) + 1) / 2;
    uint64_t mask = ((uint64_t)1 << half_bits) - 1, key = kl_mix(seed + KL_GOLDEN);
    do {
        uint64_t left = index >> half_bits, right = index & mask;
        for (uint64_t round = 1; round <= 6; round++) {
            uint64_t next = left ^ (kl_mix(key + round * KL_GOLDEN + right) & mask);
            left = right;
            right = next;
        }
        index = left << half_bits | right;
    } while (index >= count);
    return index;
}

uint64_t kl_random_id(void) {
    uint64_t id = 0;
    if (getrandom(&id, sizeof id, 0) != sizeof id) id = kl_derive(kl_wall_us(), (uint64_t)getpid());
    return id ? id : 1;
}
