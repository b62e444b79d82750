#include "models/exp_log.h"

#include <math.h>

#include "base/util.h"

double kl_exp(double x) {
    static const double inverse_factorials[] = {1,          1,           1. / 2,       1. / 6,
                                                1. / 24,    1. / 120,    1. / 720,     1. / 5040,
                                                1. / 40320, 1. / 362880, 1. / 3628800, 1. / 39916800};
    if (isnan(x)) return x;
    if (x < -60) return 0;
    int halvings = (int)(0.5 - x * M_LOG2E);
    double rest = x + halvings * M_LN2, sum = 0;
    for (size_t i = KL_COUNT(inverse_factorials); i-- > 0;) sum = sum * rest + inverse_factorials[i];
    return ldexp(sum, -halvings);
}

double kl_ln(double x) {
    int doublings;
    double rest = frexp(x, &doublings);
    if (rest < M_SQRT1_2) rest *= 2, doublings--;
    /* ln((1 + s) / (1 - s)) = 2 (s + s^3 / 3 + s^5 / 5 + ...) */
    static const double inverse_odds[] = {1,       1. / 3,  1. / 5,  1. / 7, 1. / 9,
                                          1. / 11, 1. / 13, 1. / 15, 1. / 17};
    double s = (rest - 1) / (rest + 1), sum = 0;
    for (size_t i = KL_COUNT(inverse_odds); i-- > 0;) sum = sum * (s * s) + inverse_odds[i];
    return doublings * M_LN2 + 2 * s * sum;
}
