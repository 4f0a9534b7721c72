/* The logits step, which turns an element x into the logit
 *
 *     z = late * (early * v + bias),  where v is x, or with a soft cap tanh(scale * x / cap)
 *
 * or into -inf if it is masked. Kernels hold the bracket, which is called the value. They subtract
 * the maximum before they multiply by `late`, because that product would round. So without a bias,
 * the scale or the cap is all late.
 *
 * This file is the scalar definition. cpu/softmax/logits_simd.c and cuda/softmax/logits.cuh are its
 * vector twins. */
#ifndef SOFTDOT_BACKENDS_SOFTMAX_LOGITS_H
#define SOFTDOT_BACKENDS_SOFTMAX_LOGITS_H

#include <float.h>

#include "backends/formats.h"
#include "backends/softmax/exp_log.h"
#include "backends/softmax/problem.h"

/* ---- One line ---- */

typedef struct sd_line {
    const sd_softmax_problem *p;
    const sd_softmax_options *o;
    int64_t index;
} sd_line;

/* Takes the step of loop `d` off an index. A GPU divides 64-bit integers in a subroutine that takes
 * many registers. An index is below 2^48, so a product of doubles gives the same quotient. */
SD_INLINE int64_t sd_take_step(const sd_line *l, int d, int64_t *index) {
    const int64_t whole = *index;
    *index = (int64_t)(((double)whole + 0.5) * l->o->reciprocal[d]);
    return whole - *index * l->p->lines.extent[d];
}

SD_INLINE int64_t sd_offset_in(const sd_line *l, const sd_optional_view *view) {
    int64_t offset = 0, index = l->index;
#ifdef __CUDA_ARCH__
#pragma unroll 1
#endif
    for (int d = l->p->lines.rank - 1; d > 0; d--)
        offset += sd_take_step(l, d, &index) * view->stride[d];
    return offset + index * view->stride[0];
}

SD_INLINE int64_t sd_line_offset(const sd_line *l, int view) {
    return sd_offset_in(l, &l->o->view[view]);
}

/* Where the line starts in an option's view, or NULL if that is absent. */
SD_INLINE char *sd_line_start(const sd_line *l, int view) {
    return sd_has(l->o, view) ? l->o->view[view].data + sd_line_offset(l, view) : NULL;
}

SD_INLINE double sd_load_double(softdot_dtype dtype, const void *from) {
    return dtype == SOFTDOT_F64 ? *(const double *)from : sd_load(dtype, from, 0);
}

SD_INLINE double sd_line_value(const sd_line *l, int view) {
    return sd_load_double(l->o->view[view].type, sd_line_start(l, view));
}

/* NaN if the line's own scale is not finite and positive. */
SD_INLINE double sd_line_scale(const sd_line *l) {
    if (!sd_has(l->o, SD_LINE_SCALE))
        return l->p->scale;
    const double scale = sd_line_value(l, SD_LINE_SCALE);
    return scale > 0 && scale < INFINITY ? scale : NAN;
}

/* The elements that the causal mask and the window keep. */
typedef struct sd_range {
    int64_t first, end;
} sd_range;

/* It may reach past either end of the line. */
SD_INLINE sd_range sd_kept_range(const sd_line *l) {
    sd_range kept = {0, l->p->length};
    if (l->o->causal) {
        kept.end = l->o->first_end + sd_line_offset(l, SD_QUERY);
        kept.first = kept.end - l->o->window;
    }
    return kept;
}

/* ---- The scale ---- */

typedef struct sd_scaling {
    double early, late;
} sd_scaling;

/* A bad scale makes `late` NaN. A tiny one, which only a line's own can be in the f32 kernels, does
 * part of its work early and exactly. */
SD_INLINE sd_scaling sd_scaling_of(const sd_softmax_problem *p, const sd_softmax_options *o,
                                   double scale) {
    const double outer = o->cap != 0 && !isnan(scale) ? o->cap : scale;
    const sd_scaling before_bias = {outer, isnan(outer) ? outer : 1}, usual = {1, outer},
                     tiny = {0x1p-90, outer * 0x1p90};
    return sd_has(o, SD_BIAS)                             ? before_bias
           : outer < 0x1p-60 && p->in_type != SOFTDOT_F64 ? tiny
                                                          : usual;
}

/* A line's scale as the f32 kernels want it. late * (value - max) is computed as
 * (value * shrink - max * shrink) * gain. With `late` below 1, shrink is 1/2: value - max could
 * overflow although the result is finite. */
typedef struct sd_softmax_factors {
    float shrink, gain;
    float gain2; /* gain * log2(e), for exp2 */
    float scale; /* as given, for gradients */
    float early;
    float cap_gain; /* from |x| to the argument of sd_cap_expm1 */
    /* For sd_exp2. Only a logarithm needs value - max shrunk, so otherwise exp_gain includes
     * shrink. The argument `lowest` gives 2^-127, which comes out as zero. */
    float exp_gain, lowest;
    double late;
} sd_softmax_factors;

/* Whether the f32 kernels keep a line's distances for its finish, and not their exps. */
SD_INLINE bool sd_holds_distances(const sd_softmax_problem *p) {
    return sd_is_log(p) || sd_needs_distances(p);
}

SD_INLINE float sd_finite_float(double value) {
    return value > FLT_MAX ? FLT_MAX : (float)value;
}

SD_INLINE sd_softmax_factors sd_factors_of(const sd_softmax_problem *p, const sd_softmax_options *o,
                                           double scale) {
    const sd_scaling s = sd_scaling_of(p, o, scale);
    const float shrink = s.late < 1 ? 0.5F : 1;
    const double gain = s.late < 1 ? 2 * s.late : s.late;
    const float gain2 = sd_finite_float(gain * SD_LOG2E);
    const float exp_gain = sd_holds_distances(p) ? gain2 : gain2 * shrink;
    const sd_softmax_factors f = {
        shrink,
        (float)gain,
        gain2,
        (float)scale,
        (float)s.early,
        o->cap != 0 ? -sd_finite_float(sd_quotient(2 * SD_LOG2E * scale, o->cap)) : 0,
        exp_gain,
        sd_float_quotient(-127, exp_gain),
        s.late};
    return f;
}

/* late * (value - max) in double precision. */
SD_INLINE double sd_distance(double value, double max, double late) {
    return late < 1 ? (value / 2 - max / 2) * (2 * late) : (value - max) * late;
}

/* ---- The soft cap in f32, which every backend computes alike in the reproducible mode ---- */

#define SD_LOWEST_CAP_EXPONENT (-127.0F)

/* With t = -2 * log2(e) * |a|, gives 2^t - 1 to a relative error that stays small near 0. */
SD_INLINE float sd_cap_expm1(float t) {
    const float fit[] = {SD_EXP_FIT};
    t = t < SD_LOWEST_CAP_EXPONENT ? SD_LOWEST_CAP_EXPONENT : t;
    const float biased = t + SD_EXP_MAGIC, rest = t - (biased - SD_EXP_MAGIC);
    float p = fit[0];
    for (int i = 1; i < 5; i++)
        p = fmaf(p, rest, fit[i]);
    const float power = sd_float(sd_bits(biased) << 23);
    return fmaf(p * rest, power, power - 1);
}

/* n / d, correctly rounded, for d from 1 to 2. A GPU's own division takes these steps, but also
 * calls a subroutine for other ranges. */
SD_INLINE float sd_cap_quotient(float n, float d) {
#ifdef __CUDA_ARCH__
    float r;
    asm("rcp.approx.ftz.f32 %0, %1;" : "=f"(r) : "f"(d));
    r = fmaf(r, fmaf(-d, r, 1), r);
    const float q = __fmul_rn(n, r);
    return fmaf(fmaf(-d, q, n), r, q);
#else
    return n / d;
#endif
}

/* The value under a soft cap: tanh(a) = -e / (e + 2), where e = exp(-2a) - 1. */
SD_INLINE float sd_capped(float x, float cap_gain) {
    const float e = sd_cap_expm1(fabsf(x) * cap_gain);
    return x == -INFINITY ? x : copysignf(sd_cap_quotient(e, e + 2), x);
}

/* ---- The whole step in double precision ---- */

typedef struct sd_logits {
    double scale, cap;
    sd_scaling scaling;
    const char *bias, *mask, *x; /* the line's starts */
    sd_range kept;
} sd_logits;

SD_INLINE sd_logits sd_logits_of(const sd_line *l) {
    const double scale = sd_line_scale(l);
    const sd_logits z = {scale,
                         l->o->cap,
                         sd_scaling_of(l->p, l->o, scale),
                         sd_line_start(l, SD_BIAS),
                         sd_line_start(l, SD_MASK),
                         sd_line_start(l, SD_X),
                         sd_kept_range(l)};
    return z;
}

SD_INLINE bool sd_is_masked(const sd_line *l, const sd_logits *z, int64_t i) {
    return i < z->kept.first || i >= z->kept.end ||
           (z->mask && !z->mask[i * l->o->view[SD_MASK].step]);
}

/* scale * x / cap, in an order that stays in range. */
SD_INLINE double sd_cap_argument(const sd_logits *z, double x) {
    return isinf(z->scale * x) ? z->scale * (x / z->cap) : z->scale * x / z->cap;
}

/* The value of element i. Beside f32 data it is rounded to f32 after a bias, as the f32 kernels
 * round it, and wherever statistics must give it back exactly. */
SD_INLINE double sd_logit_value(const sd_line *l, const sd_logits *z, int64_t i, double x) {
    if (sd_is_masked(l, z, i))
        return -INFINITY;
    const sd_optional_view *bias = &l->o->view[SD_BIAS];
    const double v = z->cap != 0 && x != -INFINITY ? tanh(sd_cap_argument(z, x)) : x;
    const double value =
        z->bias ? fma(z->scaling.early, v, sd_load_double(bias->type, z->bias + i * bias->step))
                : z->scaling.early * v;
    const bool rounds = l->p->in_type != SOFTDOT_F64 && (z->bias || l->o->stage != SD_WHOLE_LINES);
    return rounds ? (float)value : value;
}

/* The derivative of the capped logit by scale * x: 1 - tanh^2, in a form that does not cancel. */
SD_INLINE double sd_cap_slope(const sd_logits *z, double x) {
    const double e = exp(-2 * fabs(sd_cap_argument(z, x)));
    return 4 * e / ((1 + e) * (1 + e));
}

#endif
