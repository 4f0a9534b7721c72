/* The exp, sum and logarithm of the reproducible mode, which every backend must compute alike. No
 * multiplication here may be fused with an addition unless the code says so. */
#ifndef SOFTDOT_BACKENDS_SOFTMAX_EXP_LOG_H
#define SOFTDOT_BACKENDS_SOFTMAX_EXP_LOG_H

#include <math.h>

#include "backends/arithmetic.h"

#define SD_LOG2E 0x1.71547652b82fep0
#define SD_LN2 0x1.62e42fefa39efp-1

/* Adding 1.5 * 2^23 rounds to an integer n; the extra 127 leaves 2^n's exponent field in the low
 * bits. */
#define SD_EXP_MAGIC (0x1.8p23F + 127)

/* The minimax fit to 2^r on [-1/2, 1/2] with p(0) = 1: relative error 1.82 * 2^-24. */
#define SD_EXP_FIT                                                                                 \
    0x1.5bba12p-10F, 0x1.3cea88p-7F, 0x1.c6b752p-5F, 0x1.ebf9bcp-3F, 0x1.62e42ap-1F, 1

/* 2^(t * gain), for t from `lowest`, which gives 0, up to 0. */
SD_INLINE float sd_exp2(float t, float gain, float lowest) {
    const float fit[] = {SD_EXP_FIT};
    t = fmaxf(t, lowest);
    const float biased = fmaf(t, gain, SD_EXP_MAGIC), rest = fmaf(t, gain, SD_EXP_MAGIC - biased);
    float p = fit[0];
    for (int i = 1; i < 6; i++)
        p = fmaf(p, rest, fit[i]);
    return p * sd_float(sd_bits(biased) << 23);
}

/* Each exp is cut into limbs of 23 bits, which are summed as integers. Adding the first rounder
 * cuts an exp, which is in [0, 1], and each other what the one before left over. */
#define SD_LIMBS 3
#define SD_LIMB_ROUNDERS 1, 0x1.8p-23F, 0x1.8p-46F
#define SD_LIMB_UNITS 0x1p-23, 0x1p-46, 0x1p-69

/* The terms' rounding errors together stay within 2^-23. */
SD_INLINE int sd_limbs_for(int64_t length) {
    return length > INT64_C(1) << 24 ? SD_LIMBS : 2;
}

/* n / d, correctly rounded, where both are finite, d is not 0, and nothing comes near the ends of
 * the range. A GPU's own division takes these steps. For other cases it calls a subroutine, whose
 * mere presence makes a kernel spill registers. */
SD_INLINE double sd_quotient(double n, double d) {
#ifdef __CUDA_ARCH__
    double r;
    asm("rcp.approx.ftz.f64 %0, %1;" : "=d"(r) : "d"(d));
    const double error = fma(-d, r, 1.0);
    r = fma(r, fma(error, error, error), r);
    r = fma(r, fma(-d, r, 1.0), r);
    const double q = __dmul_rn(n, r);
    return fma(fma(-d, q, n), r, q);
#else
    return n / d;
#endif
}

/* The same for floats. Rounding their quotient twice gives the same result as rounding it once. */
SD_INLINE float sd_float_quotient(float n, float d) {
#ifdef __CUDA_ARCH__
    return (float)sd_quotient(n, d);
#else
    return n / d;
#endif
}

/* exp(gap) for gap <= 0, within 3e-10; exactly 1 at 0, and 0 below -709. Like sd_log_sum it neither
 * branches nor calls libm, so loops over lines vectorise. */
SD_INLINE double sd_weight(double gap) {
    const double magic = 0x1.8p52 + 1023, t = gap < -709 ? -709 : gap;
    const double biased = t * SD_LOG2E + magic, r = t - (biased - magic) * SD_LN2, r2 = r * r;
    const double high =
        (1. / 24 + r * (1. / 120)) + r2 * ((1. / 720 + r * (1. / 5040)) + r2 * (1. / 40320));
    const double taylor = (1 + r) + r2 * ((1. / 2 + r * (1. / 6)) + r2 * high);
    return taylor * sd_double(sd_double_bits(biased) << 52);
}

/* log(sum) for a sum of at least 1/2, within 3e-11; -inf at 0, and NaN for NaN. */
SD_INLINE double sd_log_sum(double sum) {
    /* sum = 2^n * m with m within a factor of sqrt(2) of 1, and log(m) = 2 * atanh(s). */
    const uint64_t one = sd_double_bits(1), bits = sd_double_bits(sum);
    const uint64_t field = (bits + (one - sd_double_bits(0x1.6a09e667f3bcdp-1))) >> 52;
    const double n = sd_double(field | sd_double_bits(0x1p52)) - (0x1p52 + 1023);
    const double m = sd_double(bits - (field << 52) + one), s = sd_quotient(m - 1, m + 1),
                 s2 = s * s;
    const double series =
        2 + s2 * (2. / 3 + s2 * (2. / 5 + s2 * (2. / 7 + s2 * (2. / 9 + s2 * (2. / 11)))));
    return sum > 0 ? n * SD_LN2 + s * series : sum - INFINITY;
}

#endif
