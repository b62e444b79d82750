/* hash.h: hashes, checksums and seeded random numbers. Stored models depend on their exact values. */
#ifndef KL_BASE_HASH_H
#define KL_BASE_HASH_H

#include <stddef.h>
#include <stdint.h>

/* A bijection that mixes every bit into every other (the SplitMix64 finaliser). */
static inline uint64_t kl_mix(uint64_t x) {
    x = (x ^ (x >> 30)) * 0xbf58476d1ce4e5b9U;
    x = (x ^ (x >> 27)) * 0x94d049bb133111ebU;
    return x ^ (x >> 31);
}

#define KL_GOLDEN 0x9e3779b97f4a7c15U

/* Derives an independent seed for each `value`. */
static inline uint64_t kl_derive(uint64_t seed, uint64_t value) {
    return kl_mix(kl_mix(seed + KL_GOLDEN) ^ value);
}

uint64_t kl_hash(const void *bytes, size_t n, uint64_t seed);  /* This is XXH3. */
uint32_t kl_crc32c(uint32_t crc, const void *bytes, size_t n); /* `crc` is 0 or an earlier result. */

/* Any state is a valid seed. */
typedef struct {
    uint64_t state;
} kl_rng;

static inline uint64_t kl_rng_next(kl_rng *rng) { return kl_mix(rng->state += KL_GOLDEN); }
static inline uint64_t kl_rng_below(kl_rng *rng, uint64_t bound) {
    return (uint64_t)(((unsigned __int128)kl_rng_next(rng) * bound) >> 64);
}
static inline double kl_rng_unit(kl_rng *rng) {
    return (double)(kl_rng_next(rng) >> 11) * 0x1p-53;
} /* [0, 1) */

/* Where a seeded permutation of 0..count-1 sends `index`, in constant memory and expected constant time. */
uint64_t kl_permute(uint64_t index, uint64_t count, uint64_t seed);

/* Returns a random number from the operating system, for an identity. It is never 0. */
uint64_t kl_random_id(void);

#endif
