/* Softmax in double precision, one element at a time, for the calls that sd_softmax_needs_f64. */
#ifndef SOFTDOT_BACKENDS_SOFTMAX_F64_H
#define SOFTDOT_BACKENDS_SOFTMAX_F64_H

#include "backends/softmax/slices.h"

/* The elements first, first + step, ... below `end` of a line. */
typedef struct sd_f64_part {
    sd_line line;
    int64_t first, step, end;
    sd_logits logits;
    int64_t offset[SD_SOFTMAX_VIEWS];
} sd_f64_part;

SD_INLINE sd_f64_part sd_f64_part_of(sd_line line, int64_t first, int64_t step, int64_t end) {
    sd_f64_part own = {line, first, step, end, sd_logits_of(&line), {0}};
    sd_loop_offsets(&line.p->lines, line.index, SD_SOFTMAX_VIEWS, own.offset);
    return own;
}

SD_INLINE char *sd_f64_at(const sd_f64_part *own, int view, int64_t i) {
    return own->line.p->data[view] + own->offset[view] + i * own->line.p->step[view];
}

SD_INLINE double sd_f64_get(const sd_f64_part *own, int view, int64_t i) {
    return sd_load_double(own->line.p->in_type, sd_f64_at(own, view, i));
}

SD_INLINE void sd_f64_put(const sd_f64_part *own, int64_t i, double value) {
    void *to = sd_f64_at(own, SD_OUT, i);
    if (own->line.p->out_type == SOFTDOT_F64)
        *(double *)to = value;
    else
        sd_store(own->line.p->out_type, to, 0, (float)value);
}

SD_INLINE double sd_f64_value(const sd_f64_part *own, int64_t i) {
    return sd_logit_value(&own->line, &own->logits, i, sd_f64_get(own, SD_IN, i));
}

SD_INLINE double sd_f64_distance(const sd_f64_part *own, int64_t i, double max) {
    const double value = sd_f64_value(own, i);
    return value == -INFINITY ? value : sd_distance(value, max, own->logits.scaling.late);
}

/* Going backward, the maximum answers one question about the line. For a logarithm it is that of y,
 * and shows an empty line. Otherwise it is that of |y * dy|, and shows a sum that would underflow.
 */
SD_INLINE bool sd_f64_needs_max(const sd_f64_part *own) {
    const sd_line *l = &own->line;
    return !sd_is_backward(l->p) ||
           (sd_is_log(l->p) ? l->o->zero_empty
                            : own->logits.scale > 1 && l->o->stage == SD_WHOLE_LINES);
}

SD_INLINE double sd_f64_max(const sd_f64_part *own) {
    const sd_softmax_problem *p = own->line.p;
    if (!sd_f64_needs_max(own))
        return 1;
    double max = -INFINITY;
    /* Not fmax, on whose reduction GCC 12 for AArch64 crashes. */
    for (int64_t i = own->first; i < own->end; i += own->step) {
        const double value = !sd_is_backward(p) ? sd_f64_value(own, i)
                             : sd_is_log(p)
                                 ? sd_f64_get(own, SD_IN, i)
                                 : fabs(sd_f64_get(own, SD_IN, i) * sd_f64_get(own, SD_GRAD, i));
        max = value > max ? value : max;
    }
    return max;
}

/* Products below this take the scale before they are formed, and cannot then overflow. */
#define SD_F64_TINY 0x1p-500

SD_INLINE bool sd_f64_sum_is_scaled(const sd_f64_part *own, double max) {
    return own->line.p->finish == SD_FINISH_GRADIENT && sd_f64_needs_max(own) && max < SD_F64_TINY;
}

SD_INLINE double sd_f64_sum(const sd_f64_part *own, double max) {
    const sd_softmax_problem *p = own->line.p;
    const double factor = sd_f64_sum_is_scaled(own, max) ? own->logits.scale : 1;
    sd_kahan sum = {0, 0};
    for (int64_t i = own->first; i < own->end; i += own->step)
        sd_kahan_add(&sum, !sd_is_backward(p)
                               ? exp(sd_f64_distance(own, i, max))
                               : sd_f64_get(own, SD_GRAD, i) *
                                     (sd_is_log(p) ? 1 : factor * sd_f64_get(own, SD_IN, i)));
    return sum.total;
}

SD_INLINE sd_moments sd_f64_moments(const sd_f64_part *own, double max) {
    sd_kahan weighted = {0, 0}, distances = {0, 0};
    bool infinite = false; /* Kahan's sum would turn -inf into NaN */
    for (int64_t i = own->first; i < own->end; i += own->step) {
        const double d = sd_f64_distance(own, i, max);
        infinite |= distances.total + d == -INFINITY;
        sd_kahan_add(&distances, infinite ? 0 : d);
        sd_kahan_add(&weighted, own->line.o->entropy && d > -1000 ? d * exp(d) : 0);
    }
    const sd_moments both = {own->line.o->entropy ? weighted.total : NAN,
                             infinite ? -INFINITY : distances.total};
    return both;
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

/* Element i of the output, before a gradient meets the soft cap and the masks. */
SD_INLINE double sd_f64_result(const sd_f64_part *own, int64_t i, sd_totals whole, sd_norm n,
                               double log_sum) {
    const sd_softmax_problem *p = own->line.p;
    const double scale = own->logits.scale;
    if (!sd_is_backward(p)) {
        const double d = sd_f64_distance(own, i, whole.max);
        if (p->finish == SD_FINISH_LOSS_GRADIENT)
            return scale *
                   sd_smooth_gradient((const sd_loss_terms *)sd_line_start(&own->line, SD_UPSTREAM),
                                      own->logits.scaling.late, whole, d);
        return sd_is_log(p) ? d - n.lift - log_sum : exp(d) / n.sum * n.share;
    }
    const double y = sd_f64_get(own, SD_IN, i), dy = sd_f64_get(own, SD_GRAD, i);
    return sd_is_log(p)                           ? sd_f64_log_gradient(scale, y, dy, whole)
           : sd_f64_sum_is_scaled(own, whole.max) ? scale * y * dy - y * whole.sum
           : scale > 1                            ? scale * y * (dy - whole.sum)
                                                  : scale * (y * (dy - whole.sum));
}

/* Writes the part's elements, and from the first part the values for the line or its statistics.
 * `measured` is of the whole line or slice. Returns the part's share of the scale's gradient. */
SD_INLINE double sd_f64_finish(const sd_f64_part *own, sd_totals measured) {
    const sd_line *l = &own->line;
    const sd_logits *z = &own->logits;
    const bool leads = own->first == 0;
    if (l->o->stage == SD_WRITES_STATS) {
        if (leads)
            sd_write_stats(l, z->scaling.late, measured);
        return 0;
    }
    const sd_totals whole =
        l->o->stage == SD_READS_STATS ? sd_read_stats(l, z->scaling.late) : measured;
    sd_norm n = {1, 1, 0};
    if (!sd_is_backward(l->p))
        n = sd_close_line(l, whole, leads, true);
    else if (leads)
        sd_close_gradient(l, whole.sum / (sd_f64_sum_is_scaled(own, whole.max) ? z->scale : 1),
                          true);

    const double log_sum = log(n.sum);
    const sd_optional_view *given = &l->o->view[SD_X];
    sd_kahan dscale = {0, 0};
    for (int64_t i = own->first; i < own->end && sd_writes_elements(l->p, l->o); i += own->step) {
        double result = sd_f64_result(own, i, whole, n, log_sum);
        if (sd_is_gradient(l->p) && sd_is_masked(l, z, i)) {
            result = 0;
        } else if (z->x) {
            const double x = sd_load_double(given->type, z->x + i * given->step);
            result *= z->cap != 0 ? sd_cap_slope(z, x) : 1;
            /* An infinite x does not move with the scale. */
            sd_kahan_add(&dscale, result * (isinf(x) ? 0 : x));
        }
        sd_f64_put(own, i, result);
    }
    return dscale.total / z->scale;
}

#endif
