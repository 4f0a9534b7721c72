/* The arithmetic that the row and column kernels share. */
#ifndef SOFTDOT_CPU_SOFTMAX_MATH_SIMD_H
#define SOFTDOT_CPU_SOFTMAX_MATH_SIMD_H

#include <float.h>

#include "cpu/simd/vector.h"

typedef struct exp_constants {
    vf shrink, gain, gain2;
    vf lowest; /* the argument whose result is 2^-127, which comes out as zero */
} exp_constants;

SD_INLINE exp_constants exp_constants_of(sd_softmax_factors f) {
    return (exp_constants){vf_set(f.shrink), vf_set(f.gain), vf_set(f.gain2),
                           vf_set(-127 / f.gain2)};
}

/* 2^(t * gain2), for t up to 127 / gain2. NaN stays NaN, and -inf gives exactly 0. */
SD_INLINE vf exp_of(const exp_constants *c, vf t) {
    t = vf_max(c->lowest, t);
    /* Adding 1.5 * 2^23 rounds to an integer n; the extra 127 leaves 2^n's exponent field in the
     * low bits. */
    const vf magic = vf_set(0x1.8p23F + 127);
    const vf biased = vf_fma(t, c->gain2, magic);
    const vf r = vf_fms(t, c->gain2, vf_sub(biased, magic));
    /* The minimax fit to 2^r on [-1/2, 1/2] with p(0) = 1: relative error 1.82 * 2^-24. */
    vf p = vf_fma(vf_set(0x1.5bba12p-10F), r, vf_set(0x1.3cea88p-7F));
    p = vf_fma(p, r, vf_set(0x1.c6b752p-5F));
    p = vf_fma(p, r, vf_set(0x1.ebf9bcp-3F));
    p = vf_fma(p, r, vf_set(0x1.62e42ap-1F));
    p = vf_fma(p, r, vf_set(1));
    return vf_mul(p, vi_float(vi_shl(vf_bits(biased), 23)));
}

/* What to subtract from x * shrink. A part that is all -inf has max -inf, and -inf - -inf is NaN:
 * any finite shift serves instead. */
SD_INLINE vf shift_of(const exp_constants *c, vf max) {
    return vf_mul(vf_max(vf_set(-FLT_MAX), max), c->shrink);
}

/* exp(scale * (x - max)). Stores the value that the last step needs at `held`. */
SD_INLINE vf hold(const exp_constants *c, bool log, vf x, vf shift, float *held) {
    const vf t = vf_fms(x, c->shrink, shift), e = exp_of(c, t);
    vf_store(held, log ? vf_mul(t, c->gain) : e);
    return e;
}

/* A term of the backward sum. */
SD_INLINE vf gradient_term(bool log, vf y, vf dy) { return log ? dy : vf_mul(y, dy); }

/* The gradient before its scale. */
SD_INLINE vf gradient_of(bool log, vf y, vf dy, vf sum) {
    if (!log)
        return vf_mul(y, vf_sub(dy, sum));
    /* exp(y) may underflow where its product with the sum does not, so it comes in two halves.
     * A log-probability is at most 0, but a larger y must still not wrap the exponent. */
    const exp_constants halved = exp_constants_of((sd_softmax_factors){.gain2 = (float)(SD_LOG2E / 2)});
    const vf root = exp_of(&halved, vf_min(vf_set(176), y));
    return vf_sub(dy, vf_mul(vf_mul(root, sum), root));
}

#endif
