#include "job/fingerprint.h"

#include <math.h>
#include <string.h>

#include "base/hash.h"
#include "base/json.h"

enum { PROJECTIONS = 8 }; /* Each takes its weights from one byte of a 64-bit hash. */

/* Values beyond this, infinities and NaNs would drown the others, so only their kind and place count. */
#define LARGEST_VALUE 1e30

static json_t *new_hash(const double *values, size_t count) {
    uint64_t hash = count;
    for (size_t i = 0; i < count; i++) {
        double value = isnan(values[i]) ? NAN : values[i] + 0.0; /* All NaNs are alike, and -0 is 0. */
        uint64_t bits;
        memcpy(&bits, &value, sizeof bits);
        hash = kl_derive(hash, bits);
    }
    return json_pack("{so}", "hash", kl_json_id(hash));
}

static json_t *new_projections(const double *values, size_t count, double tolerance) {
    double sums[PROJECTIONS] = {0}, squares = 0;
    uint64_t hash = count;
    for (size_t i = 0; i < count; i++) {
        double value = values[i];
        if (!(fabs(value) <= LARGEST_VALUE)) {
            hash = kl_derive(kl_derive(hash, i), isnan(value) ? 2 : value > 0);
            continue;
        }
        squares += value * value;
        uint64_t weights = kl_derive(0, i);
        for (size_t p = 0; p < PROJECTIONS; p++, weights >>= 8)
            sums[p] += value * ((double)(weights & 0xff) - 127.5) / 128;
    }
    json_t *list = json_array();
    for (size_t p = 0; p < PROJECTIONS; p++) {
        if (!json_array_append_new(list, json_real(sums[p]))) continue;
        json_decref(list);
        return NULL;
    }
    return json_pack("{so sf so}", "hash", kl_json_id(hash), "margin", tolerance * sqrt(squares),
                     "projections", list);
}

json_t *kl_fingerprint_new(const double *values, size_t count, double tolerance) {
    return tolerance > 0 ? new_projections(values, count, tolerance) : new_hash(values, count);
}

/* The weights have a mean square of 1/3, so three times the mean square of the projections' differences
 * estimates the squared distance between the two arrays. */
bool kl_fingerprint_matches(const json_t *kept, const json_t *shown) {
    if (json_equal(kept, shown)) return true;
    const json_t *ours = json_object_get(kept, "projections"),
                 *theirs = json_object_get(shown, "projections");
    if (json_array_size(ours) != PROJECTIONS || json_array_size(theirs) != PROJECTIONS ||
        !json_equal(json_object_get(kept, "hash"), json_object_get(shown, "hash")))
        return false;
    double squares = 0;
    for (size_t p = 0; p < PROJECTIONS; p++) {
        double gap =
            json_number_value(json_array_get(ours, p)) - json_number_value(json_array_get(theirs, p));
        squares += gap * gap;
    }
    return sqrt(3 * squares / PROJECTIONS) <= kl_json_get_real(kept, "margin");
}
