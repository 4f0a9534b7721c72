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

/* Vectors that go through exp together. One alone is a chain of latencies longer than some
 * processors look ahead, so each step is written for all of them before the next. */
#define WAYS 8

/* Replaces t by 2^(t * gain2), for t up to 127 / gain2. NaN stays NaN, and -inf gives exactly 0. */
SD_INLINE void exp_of(const exp_constants *c, int count, vf *t) {
    /* Adding 1.5 * 2^23 rounds to an integer n; the extra 127 leaves 2^n's exponent field in the
     * low bits. */
    const vf magic = vf_set(0x1.8p23F + 127);
    /* The minimax fit to 2^r on [-1/2, 1/2] with p(0) = 1: relative error 1.82 * 2^-24. */
    const float fit[] = {0x1.5bba12p-10F, 0x1.3cea88p-7F, 0x1.c6b752p-5F,
                         0x1.ebf9bcp-3F,  0x1.62e42ap-1F, 1};
    vf biased[WAYS], p[WAYS];
    EACH (j, count)
        t[j] = vf_max(c->lowest, t[j]);
    EACH (j, count)
        biased[j] = vf_fma(t[j], c->gain2, magic);
    EACH (j, count)
        t[j] = vf_fms(t[j], c->gain2, vf_sub(biased[j], magic));
    EACH (j, count)
        p[j] = vf_set(fit[0]);
    EACH (i, 5)
        EACH (j, count)
            p[j] = vf_fma(p[j], t[j], vf_set(fit[i + 1]));
    EACH (j, count)
        t[j] = vf_mul(p[j], vi_float(vi_shl(vf_bits(biased[j]), 23)));
}

/* What to subtract from x * shrink. A part that is all -inf has max -inf, and -inf - -inf is NaN:
 * any finite shift serves instead. */
SD_INLINE vf shift_of(const exp_constants *c, vf max) {
    return vf_mul(vf_max(vf_set(-FLT_MAX), max), c->shrink);
}

/* Replaces x by exp(scale * (x - max)), and stores what the last step needs at held[j * pitch]. */
SD_INLINE void hold(const exp_constants *c, bool log, int count, vf *x, vf shift, float *held,
                    int64_t pitch) {
    EACH (j, count)
        x[j] = vf_fms(x[j], c->shrink, shift);
    if (log)
        EACH (j, count)
            vf_store(held + j * pitch, vf_mul(x[j], c->gain));
    exp_of(c, count, x);
    if (!log)
        EACH (j, count)
            vf_store(held + j * pitch, x[j]);
}

/* A term of the backward sum. */
SD_INLINE vf gradient_term(bool log, vf y, vf dy) {
    return log ? dy : vf_mul(y, dy);
}

/* The gradient before its scale. */
SD_INLINE vf gradient_of(bool log, vf y, vf dy, vf sum) {
    if (!log)
        return vf_mul(y, vf_sub(dy, sum));
    /* exp(y) may underflow where its product with the sum does not, so it comes in two halves.
     * A log-probability is at most 0, but a larger y must still not wrap the exponent. */
    const exp_constants halved =
        exp_constants_of((sd_softmax_factors){.gain2 = (float)(SD_LOG2E / 2)});
    vf root = vf_min(vf_set(176), y);
    exp_of(&halved, 1, &root);
    return vf_sub(dy, vf_mul(vf_mul(root, sum), root));
}

#endif
