/* Softmax in double precision, one element at a time: for F64, extreme scales and empty slices. */
#ifndef SOFTDOT_BACKENDS_F64_LINE_H
#define SOFTDOT_BACKENDS_F64_LINE_H

#include "backends/slices.h"

/* The elements first, first + step, ... below `end` of a line. */
typedef struct sd_f64_line {
    const sd_softmax_problem *p;
    const sd_softmax_extras *e;
    int64_t first, step, end;
    int64_t offset[SD_SOFTMAX_VIEWS], extra[SD_EXTRA_VIEWS];
} sd_f64_line;

SD_INLINE void sd_f64_locate(sd_f64_line *l, int64_t line) {
    sd_loop_offsets(&l->p->lines, line, SD_SOFTMAX_VIEWS, l->offset);
    sd_loop_offsets(&l->e->lines, line, SD_EXTRA_VIEWS, l->extra);
}

SD_INLINE double sd_f64_load(softdot_dtype dtype, const void *from) {
    return dtype == SOFTDOT_F64 ? *(const double *)from : sd_load(dtype, from, 0);
}

SD_INLINE char *sd_f64_at(const sd_f64_line *l, int view, int64_t i) {
    return l->p->data[view] + l->offset[view] + i * l->p->step[view];
}

SD_INLINE double sd_f64_get(const sd_f64_line *l, int view, int64_t i) {
    return sd_f64_load(l->p->in_type, sd_f64_at(l, view, i));
}

SD_INLINE void sd_f64_put(const sd_f64_line *l, int64_t i, double value) {
    void *to = sd_f64_at(l, SD_OUT, i);
    if (l->p->out_type == SOFTDOT_F64)
        *(double *)to = value;
    else
        sd_store(l->p->out_type, to, 0, (float)value);
}

SD_INLINE const char *sd_f64_extra_at(const sd_f64_line *l, int view, int64_t i) {
    return l->e->data[view] + l->extra[view] + i * l->e->step[view];
}

SD_INLINE bool sd_f64_is_masked(const sd_f64_line *l, int64_t i) {
    return (l->e->causal && i >= l->e->first_kept + l->extra[SD_KEPT]) ||
           (l->e->data[SD_MASK] && !*sd_f64_extra_at(l, SD_MASK, i));
}

SD_INLINE double sd_f64_logit(const sd_f64_line *l, int64_t i) {
    if (sd_f64_is_masked(l, i))
        return -INFINITY;
    const double x = sd_f64_get(l, SD_IN, i);
    if (!l->e->data[SD_BIAS])
        return x;
    const double z =
        fma(l->p->scale, x, sd_f64_load(l->e->bias_type, sd_f64_extra_at(l, SD_BIAS, i)));
    return l->p->in_type == SOFTDOT_F64 ? z : (float)z;
}

SD_INLINE double sd_f64_distance(const sd_f64_line *l, int64_t i, double max) {
    const double z = sd_f64_logit(l, i);
    return z == -INFINITY ? z : sd_softmax_distance(z, max, sd_remaining_scale(l->p, l->e));
}

/* Going backward, the maximum answers one question about the line. For a logarithm it is that of y,
 * and shows an empty line. Otherwise it is that of |y * dy|, and shows a sum that would underflow.
 */
SD_INLINE bool sd_f64_needs_max(const sd_f64_line *l) {
    return !l->p->backward ||
           (l->p->log ? l->e->zero_empty : l->p->scale > 1 && l->e->stage == SD_WHOLE);
}

SD_INLINE double sd_f64_max(const sd_f64_line *l) {
    if (!sd_f64_needs_max(l))
        return 1;
    double max = -INFINITY;
    /* Not fmax, on whose reduction GCC 12 for AArch64 crashes. */
    for (int64_t i = l->first; i < l->end; i += l->step) {
        const double z = !l->p->backward ? sd_f64_logit(l, i)
                         : l->p->log     ? sd_f64_get(l, SD_IN, i)
                                     : fabs(sd_f64_get(l, SD_IN, i) * sd_f64_get(l, SD_GRAD, i));
        max = z > max ? z : max;
    }
    return max;
}

/* Products below this take the scale before they are formed, and cannot then overflow. */
#define SD_F64_TINY 0x1p-500

SD_INLINE bool sd_f64_sum_is_scaled(const sd_f64_line *l, double max) {
    return !l->p->log && sd_f64_needs_max(l) && max < SD_F64_TINY;
}

SD_INLINE double sd_f64_sum(const sd_f64_line *l, double max) {
    const double factor = l->p->backward && sd_f64_sum_is_scaled(l, max) ? l->p->scale : 1;
    sd_kahan sum = {0, 0};
    for (int64_t i = l->first; i < l->end; i += l->step)
        sd_kahan_add(&sum, l->p->backward ? sd_f64_get(l, SD_GRAD, i) *
                                                (l->p->log ? 1 : factor * sd_f64_get(l, SD_IN, i))
                                          : exp(sd_f64_distance(l, i, max)));
    return sum.total;
}

SD_INLINE void sd_f64_forward(const sd_f64_line *l, sd_totals whole) {
    const double sum = whole.sum == 0 && l->e->zero_empty ? 1 : whole.sum, log_sum = log(sum);
    for (int64_t i = l->first; i < l->end; i += l->step) {
        const double d = sd_f64_distance(l, i, whole.max);
        sd_f64_put(l, i, l->p->log ? d - log_sum : exp(d) / sum);
    }
}

/* Where exp(y) * sum may underflow, its factors are taken in an order that stays in range. */
SD_INLINE double sd_f64_log_gradient(double scale, double y, double dy, sd_totals whole) {
    if (y == -INFINITY && whole.max == -INFINITY)
        return 0;
    const double root = exp(y / 2), share = exp(y) * whole.sum;
    if (fabs(share) < SD_F64_TINY || y < -700)
        return scale * dy - (fabs(whole.sum) > 1 ? scale * root * (root * whole.sum)
                                                 : scale * root * root * whole.sum);
    return scale * (dy - share);
}

SD_INLINE void sd_f64_backward(const sd_f64_line *l, sd_totals whole) {
    const double scale = l->p->scale;
    for (int64_t i = l->first; i < l->end; i += l->step) {
        const double y = sd_f64_get(l, SD_IN, i), dy = sd_f64_get(l, SD_GRAD, i);
        const double dx = l->p->log ? sd_f64_log_gradient(scale, y, dy, whole)
                          : sd_f64_sum_is_scaled(l, whole.max) ? scale * y * dy - y * whole.sum
                          : scale > 1                          ? scale * y * (dy - whole.sum)
                                                               : scale * (y * (dy - whole.sum));
        sd_f64_put(l, i, sd_f64_is_masked(l, i) ? 0 : dx);
    }
}

/* Writes the elements, or from the first of them the statistics. `own` is what this call measured.
 */
SD_INLINE void sd_f64_finish(const sd_f64_line *l, sd_totals own) {
    if (l->e->stage == SD_MEASURE) {
        if (l->first == 0)
            sd_write_stats(l->p, l->e, l->extra, own);
        return;
    }
    const sd_totals whole = l->e->stage == SD_FINISH ? sd_read_stats(l->p, l->e, l->extra) : own;
    if (l->p->backward)
        sd_f64_backward(l, whole);
    else
        sd_f64_forward(l, whole);
}

#endif
