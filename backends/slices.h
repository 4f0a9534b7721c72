/* The statistics through which the slices of a line learn of each other. `offset` holds a line's
 * offset in each of the extra views. */
#ifndef SOFTDOT_BACKENDS_SLICES_H
#define SOFTDOT_BACKENDS_SLICES_H

#include <math.h>

#include "backends/problem.h"

typedef struct sd_kahan {
    double total, excess;
} sd_kahan;

SD_INLINE void sd_kahan_add(sd_kahan *sum, double term) {
    const double corrected = term - sum->excess, total = sum->total + corrected;
    sum->excess = (total - sum->total) - corrected;
    sum->total = total;
}

/* The maximum is that of the values before sd_remaining_scale. Going backward it is unused. */
typedef struct sd_totals {
    double max, sum;
} sd_totals;

SD_INLINE double *sd_stat_at(const sd_softmax_extras *e, const int64_t *offset, int view,
                             int64_t slice) {
    return (double *)(e->data[view] + offset[view] + slice * e->step[view]);
}

/* A stored maximum is scaled, and its sum refers to this value. A float comes back from that round
 * trip exactly, and a double within its last place. */
SD_INLINE double sd_unscaled_max(const sd_softmax_problem *p, double scale, double stored) {
    const double max = stored / scale;
    return p->in_type == SOFTDOT_F64 ? max : (float)max;
}

SD_INLINE double sd_sum_against(double scale, sd_totals part, double max) {
    return part.max == max ? part.sum : part.sum * exp(sd_softmax_distance(part.max, max, scale));
}

SD_INLINE void sd_write_stats(const sd_softmax_problem *p, const sd_softmax_extras *e,
                              const int64_t *offset, sd_totals slice) {
    if (!p->backward) {
        const double scale = sd_remaining_scale(p, e),
                     stored = isnan(slice.sum) ? NAN : scale * slice.max;
        *sd_stat_at(e, offset, SD_MAXIMA, 0) = stored;
        slice.sum = sd_sum_against(scale, slice, sd_unscaled_max(p, scale, stored));
    }
    *sd_stat_at(e, offset, SD_SUMS, 0) = slice.sum;
}

SD_INLINE sd_totals sd_read_slice(const sd_softmax_problem *p, const sd_softmax_extras *e,
                                  const int64_t *offset, int64_t slice) {
    const sd_totals totals = {p->backward
                                  ? 0
                                  : sd_unscaled_max(p, sd_remaining_scale(p, e),
                                                    *sd_stat_at(e, offset, SD_MAXIMA, slice)),
                              *sd_stat_at(e, offset, SD_SUMS, slice)};
    return totals;
}

/* Merges the statistics of all the line's slices. */
SD_INLINE sd_totals sd_read_stats(const sd_softmax_problem *p, const sd_softmax_extras *e,
                                  const int64_t *offset) {
    sd_totals whole = {-INFINITY, 0};
    for (int64_t s = 0; s < e->slices; s++) {
        const double max = sd_read_slice(p, e, offset, s).max;
        whole.max = max > whole.max ? max : whole.max;
    }
    sd_kahan sum = {0, 0};
    for (int64_t s = 0; s < e->slices; s++)
        sd_kahan_add(&sum, sd_sum_against(sd_remaining_scale(p, e), sd_read_slice(p, e, offset, s),
                                          whole.max));
    /* A NaN from elsewhere may have a payload, which rounding to bf16 does not expect. */
    whole.sum = isnan(sum.total) ? NAN : sum.total;
    return whole;
}

#endif
