/* How the parts of a line combine, in double precision. Nothing here branches or calls libm, so
 * loops over lines vectorise. */
#ifndef SOFTDOT_CPU_SOFTMAX_PARTIALS_H
#define SOFTDOT_CPU_SOFTMAX_PARTIALS_H

#include <math.h>

#include "cpu/kernels.h"

/* One line's share of sd_partials. */
typedef struct sd_partial {
    float max;
    double sum;
} sd_partial;

#define SD_NO_PARTIAL ((sd_partial){-INFINITY, 0})

/* exp(gap) for gap <= 0, within 3e-10; exactly 1 at 0, and 0 below -709. The method is exp_of's. */
SD_INLINE double sd_weight(double gap) {
    const double magic = 0x1.8p52 + 1023, t = gap < -709 ? -709 : gap;
    const double biased = t * SD_LOG2E + magic, r = t - (biased - magic) * SD_LN2, r2 = r * r;
    const double high =
        (1. / 24 + r * (1. / 120)) + r2 * ((1. / 720 + r * (1. / 5040)) + r2 * (1. / 40320));
    const double taylor = (1 + r) + r2 * ((1. / 2 + r * (1. / 6)) + r2 * high);
    return taylor * sd_double(sd_double_bits(biased) << 52);
}

/* scale * (low - high), and 0 if both are -inf. */
SD_INLINE double sd_gap(double scale, double low, double high) {
    return low == high ? 0 : scale * (low - high);
}

SD_INLINE sd_partial sd_merge(double scale, sd_partial a, sd_partial b) {
    const double gap = sd_gap(scale, a.max, b.max), weight = sd_weight(-fabs(gap));
    const double high = gap > 0 ? a.sum : b.sum, low = gap > 0 ? b.sum : a.sum;
    return (sd_partial){a.max > b.max ? a.max : b.max, high + low * weight};
}

/* How to finish values held against `max`. A line that is all -inf sums to 0, and comes out NaN. */
SD_INLINE sd_finish sd_finish_of(const sd_softmax_math *math, bool log, float max,
                                 sd_partial whole) {
    const double gap = sd_gap(math->scale, max, whole.max);
    if (log)
        return (sd_finish){math->factors.gain, (float)(gap - sd_log_sum(whole.sum))};
    return (sd_finish){(float)(sd_weight(gap) / whole.sum), 0};
}

#endif
