/* How the parts of a line combine, in double precision. Nothing here branches or calls libm, so
 * loops over lines vectorise. */
#ifndef SOFTDOT_CPU_SOFTMAX_PARTIALS_H
#define SOFTDOT_CPU_SOFTMAX_PARTIALS_H

#include "cpu/kernels.h"

/* late * (low - high), and 0 if both are -inf. */
SD_INLINE double sd_gap(double late, double low, double high) {
    return low == high ? 0 : late * (low - high);
}

SD_INLINE sd_totals sd_merge(double late, sd_totals a, sd_totals b) {
    const double gap = sd_gap(late, a.max, b.max), weight = sd_weight(-fabs(gap));
    const double high = gap > 0 ? a.sum : b.sum, low = gap > 0 ? b.sum : a.sum;
    return (sd_totals){a.max > b.max ? a.max : b.max, high + low * weight};
}

/* How to finish values that are held against a maximum `gap` from the line's. `gain` is what a
 * logarithm's held values lack. */
SD_INLINE sd_affine sd_affine_of(bool log, float gain, bool has_gap, double gap, sd_norm n) {
    if (has_gap)
        n = (sd_norm){n.sum, n.share * sd_weight(gap), n.lift - gap};
    return log ? (sd_affine){gain, sd_last_step(true, n)} : (sd_affine){sd_last_step(false, n), 0};
}

#endif
