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

SD_INLINE double sd_f64_max(const sd_f64_line *l) {
    double max = -INFINITY;
    /* Not fmax, on whose reduction GCC 12 for AArch64 crashes. */
    for (int64_t i = l->first; i < l->end && !l->p->backward; i += l->step) {
        const double z = sd_f64_logit(l, i);
        max = z > max ? z : max;
    }
    return max;
}

SD_INLINE double sd_f64_sum(const sd_f64_line *l, double max) {
    sd_kahan sum = {0, 0};
    for (int64_t i = l->first; i < l->end; i += l->step)
        sd_kahan_add(&sum, l->p->backward ? sd_f64_get(l, SD_GRAD, i) *
                                                (l->p->log ? 1 : sd_f64_get(l, SD_IN, i))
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

SD_INLINE void sd_f64_backward(const sd_f64_line *l, sd_totals whole) {
    for (int64_t i = l->first; i < l->end; i += l->step) {
        const double y = sd_f64_get(l, SD_IN, i), dy = sd_f64_get(l, SD_GRAD, i);
        const double dx =
            l->p->scale * (l->p->log ? dy - exp(y) * whole.sum : y * (dy - whole.sum));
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
