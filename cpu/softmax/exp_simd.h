/* The arithmetic that the row and column kernels share. */
#ifndef SOFTDOT_CPU_SOFTMAX_EXP_SIMD_H
#define SOFTDOT_CPU_SOFTMAX_EXP_SIMD_H

#include "cpu/simd/vector.h"

#define WAYS 4            /* vectors whose exp is computed side by side */
#define TERMS 8           /* vectors that are added as a tree before they join a long sum */
#define STEP (TERMS * VL) /* elements in one turn of a row's main loop */

/* Calls `function` with the input and output types and `log` as constant first arguments. */
#define WITH_MODE(math, function, ...)                                                             \
    ((math)->log ? WITH_TYPES(math, function, true, __VA_ARGS__)                                   \
                 : WITH_TYPES(math, function, false, __VA_ARGS__))
#define WITH_TYPES(math, function, ...)                                                            \
    ((math)->out_type == SOFTDOT_F32                                                               \
         ? SD_WITH_FLOAT_TYPE((math)->in_type, function, SOFTDOT_F32, __VA_ARGS__)                 \
     : (math)->out_type == SOFTDOT_F16 ? function(SOFTDOT_F16, SOFTDOT_F16, __VA_ARGS__)           \
                                       : function(SOFTDOT_BF16, SOFTDOT_BF16, __VA_ARGS__))

/* A sum whose error does not grow with the number of terms (Kahan's method). */
typedef struct vsum {
    vf total, excess;
} vsum;

SD_INLINE vsum vsum_zero(void) {
    return (vsum){vf_set(0), vf_set(0)};
}

SD_INLINE vsum vsum_add(vsum sum, vf term) {
    const vf corrected = vf_sub(term, sum.excess), total = vf_add(sum.total, corrected);
    return (vsum){total, vf_sub(vf_sub(total, sum.total), corrected)};
}

/* The sum of 1, 2, 4 or 8 vectors. */
SD_INLINE vf add_tree(int count, const vf *v) {
    if (count < 4)
        return count == 1 ? v[0] : vf_add(v[0], v[1]);
    return count == 4 ? vf_add4(v) : vf_add(vf_add4(v), vf_add4(v + 4));
}

typedef struct exp_constants {
    vf shrink, gain2;
    vf lowest; /* the argument whose result is 2^-127, which comes out as zero */
} exp_constants;

SD_INLINE exp_constants exp_constants_of(const sd_softmax_factors *f) {
    return (exp_constants){vf_set(f->shrink), vf_set(f->exp_gain), vf_set(f->lowest)};
}

/* For the lines that run down the columns from `c` on, of `width`. */
SD_INLINE exp_constants constants_of_columns(const sd_softmax_math *math, int64_t c,
                                             int64_t width) {
    if (!math->per_line)
        return exp_constants_of(math->factors);
    float shrink[VL], gain[VL], lowest[VL];
    for (int64_t lane = 0; lane < VL; lane++) {
        const sd_softmax_factors *f = &math->factors[sd_min(c + lane, width - 1)];
        shrink[lane] = f->shrink, gain[lane] = f->exp_gain, lowest[lane] = f->lowest;
    }
    return (exp_constants){vf_load(shrink), vf_load(gain), vf_load(lowest)};
}

SD_INLINE void store_doubles(double *to, vf v) {
    float lanes[VL];
    vf_store(lanes, v);
#pragma omp simd
    for (int64_t lane = 0; lane < VL; lane++)
        to[lane] = lanes[lane];
}

/* Prefetches, for a line that lies along a row, the next panel's elements from `i` on. It counts
 * cache lines as if they held floats, so that the loop unrolls. */
SD_INLINE void fetch_along(const sd_panel *panel, int64_t row, int64_t i, int vectors) {
    const int64_t bytes = panel->column_stride;
    const char *from = panel->data + panel->ahead + row * panel->row_stride + i * bytes;
    const int64_t floats = SD_CACHE_LINE / sizeof(float);
    EACH (line, (vectors * VL + floats - 1) / floats)
        sd_prefetch(from + line * floats * bytes);
}

/* Replaces t by 2^(t * gain2), for t up to 127 / gain2. NaN stays NaN, and -inf gives exactly 0.
 * One vector alone is a long chain of latencies, so each step is taken for up to WAYS of them. */
SD_INLINE void exp_of(const exp_constants *c, int count, vf *t) {
    const vf magic = vf_set(SD_EXP_MAGIC);
    const float fit[] = {SD_EXP_FIT};
    vf biased[WAYS], p[WAYS];
#ifndef SD_HAVE_TIMES_POWER
    EACH (j, count)
        t[j] = vf_max(c->lowest, t[j]);
#endif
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
#ifdef SD_HAVE_TIMES_POWER
        t[j] = vf_times_power(p[j], vf_sub(biased[j], magic));
#else
        t[j] = vf_mul(p[j], vi_float(vi_shl(vf_bits(biased[j]), 23)));
#endif
}

/* What `hold` subtracts. A part that is all -inf has max -inf, and -inf - -inf is NaN: any finite
 * shift serves instead. */
SD_INLINE vf shift_of(const exp_constants *c, bool log, vf max) {
    const vf finite = vf_max(vf_set(-FLT_MAX), max);
    return log ? vf_mul(finite, c->shrink) : finite;
}

/* Replaces x by exp(scale * (x - max)), and stores what the last step needs at held[j * pitch]. */
SD_INLINE void hold(const exp_constants *c, bool log, int count, vf *x, vf shift, float *held,
                    int64_t pitch) {
    EACH (j, count)
        x[j] = log ? vf_fms(x[j], c->shrink, shift) : vf_sub(x[j], shift);
    if (log)
        EACH (j, count)
            vf_store(held + j * pitch, x[j]);
    exp_of(c, count, x);
    if (!log)
        EACH (j, count)
            vf_store(held + j * pitch, x[j]);
}

/* Holds `count` vectors of a row from element i on, and returns the sum of their exps. */
SD_INLINE vf hold_vectors(softdot_dtype in, bool log, const exp_constants *c, int count, vf shift,
                          const char *x, float *held, int64_t i) {
    vf e[WAYS];
    EACH (j, count)
        e[j] = load_at(in, x, i + j * VL);
    hold(c, log, count, e, shift, held + i, VL);
    return add_tree(count, e);
}

SD_INLINE vf hold_step(softdot_dtype in, bool log, const exp_constants *c, vf shift, const char *x,
                       float *held, int64_t i) {
    vf sums[TERMS / WAYS];
    EACH (w, TERMS / WAYS)
        sums[w] = hold_vectors(in, log, c, WAYS, shift, x, held, i + w * WAYS * VL);
    return add_tree(TERMS / WAYS, sums);
}

/* Adds to `sum` the fewer than TERMS whole vectors from i on, having held them. */
SD_INLINE vf hold_rest(softdot_dtype in, bool log, const exp_constants *c, vf shift, const char *x,
                       float *held, int64_t i, int64_t count, vf sum) {
    EACH (halvings, 3) {
        const int vectors = TERMS / 2 >> halvings;
        if (i + vectors * VL <= count) {
            sum = vf_add(sum, hold_vectors(in, log, c, vectors, shift, x, held, i));
            i += vectors * VL;
        }
    }
    return sum;
}

SD_INLINE vf finish_vector(bool log, vf held, vf factor, vf offset) {
    return log ? vf_fma(held, factor, offset) : vf_mul(held, factor);
}

/* Finishes an even number of held vectors from element i on. */
SD_INLINE void write_vectors(softdot_dtype out, bool log, int count, const float *held, char *to,
                             int64_t i, vf factor, vf offset, bool stream) {
    vf v[TERMS];
    EACH (j, count)
        v[j] = finish_vector(log, vf_load(held + i + j * VL), factor, offset);
    store_vectors(out, to, i, count, v, stream);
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
    const float gain = (float)(SD_LOG2E / 2);
    const exp_constants halved = {vf_set(1), vf_set(gain), vf_set(-127 / gain)};
    vf root = vf_min(vf_set(176), y);
    exp_of(&halved, 1, &root);
    return vf_sub(dy, vf_mul(vf_mul(root, sum), root));
}

#endif
