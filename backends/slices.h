/* The statistics through which the slices of a line learn of each other. `offset` holds a line's
 * offset in each of the extra views. */
#ifndef SOFTDOT_BACKENDS_SLICES_H
#define SOFTDOT_BACKENDS_SLICES_H

#include <math.h>

#include "backends/exp_log.h"
#include "backends/problem.h"

typedef struct sd_kahan {
    double total, excess;
} sd_kahan;

SD_INLINE void sd_kahan_add(sd_kahan *sum, double term) {
    const double corrected = term - sum->excess, total = sum->total + corrected;
    sum->excess = (total - sum->total) - corrected;
    sum->total = total;
}

/* The maximum is that of the values before sd_remaining_scale. Going backward it is -inf for a
 * log-softmax whose every y is -inf, where empty lines are constants. */
typedef struct sd_totals {
    double max, sum;
} sd_totals;

SD_INLINE double *sd_stat_at(const sd_softmax_extras *e, const int64_t *offset, int view,
                             int64_t slice) {
    return (double *)(e->data[view] + offset[view] + slice * e->step[view]);
}

SD_INLINE double sd_sum_against(double scale, sd_totals part, double max) {
    return part.max == max ? part.sum : part.sum * exp(sd_softmax_distance(part.max, max, scale));
}

/* Some statistics carry a tag in the last bits of their sum. */
SD_INLINE double sd_tagged(double sum, uint64_t tags, uint64_t tag) {
    const uint64_t bits = sd_double_bits(isinf(sum) && tag ? NAN : sum);
    return sd_double((bits & ~(tags - 1)) | tag);
}

SD_INLINE uint64_t sd_tag_of(double sum, uint64_t tags) {
    return sd_double_bits(sum) & (tags - 1);
}

/* The stored maximum is scale * max. Dividing gives a float back exactly, but a double may come
 * back one place off. While that changes the logit by less than 1, the stored sum simply refers to
 * the quotient. Beyond that, a tag tells how to get from the quotient to the true maximum. */
enum { SD_QUOTIENT, SD_ONE_FURTHER, SD_ONE_NEARER, SD_NOT_SCALED, SD_MAXIMUM_TAGS };

SD_INLINE bool sd_maximum_is_tagged(const sd_softmax_problem *p, double scale, double stored) {
    return p->in_type == SOFTDOT_F64 && scale != 1 && isfinite(stored) && fabs(stored) >= 0x1p52;
}

SD_INLINE double sd_unscaled_max(const sd_softmax_problem *p, double scale, double stored) {
    const double max = stored / scale;
    return p->in_type == SOFTDOT_F64 ? max : (float)max;
}

SD_INLINE sd_totals sd_to_stored(const sd_softmax_problem *p, double scale, sd_totals slice) {
    const double scaled = isnan(slice.sum) ? NAN : scale * slice.max;
    const double quotient = sd_unscaled_max(p, scale, scaled);
    sd_totals stored = {scaled, 0};
    if (isinf(scaled) && isfinite(slice.max)) {
        stored.max = slice.max;
        stored.sum = sd_tagged(slice.sum, SD_MAXIMUM_TAGS, SD_NOT_SCALED);
    } else if (sd_maximum_is_tagged(p, scale, scaled)) {
        stored.sum = sd_tagged(slice.sum, SD_MAXIMUM_TAGS,
                               quotient == slice.max              ? SD_QUOTIENT
                               : fabs(quotient) < fabs(slice.max) ? SD_ONE_FURTHER
                                                                  : SD_ONE_NEARER);
    } else {
        stored.sum = sd_sum_against(scale, slice, quotient);
    }
    return stored;
}

SD_INLINE sd_totals sd_from_stored(const sd_softmax_problem *p, double scale, sd_totals stored) {
    sd_totals slice = {sd_unscaled_max(p, scale, stored.max), stored.sum};
    if (!sd_maximum_is_tagged(p, scale, stored.max))
        return slice;
    const uint64_t tag = sd_tag_of(stored.sum, SD_MAXIMUM_TAGS);
    slice.max = tag == SD_NOT_SCALED && isinf(scale * stored.max)
                    ? stored.max
                    : sd_double(sd_double_bits(slice.max) + (tag == SD_ONE_FURTHER) -
                                (tag == SD_ONE_NEARER));
    slice.sum = sd_tagged(stored.sum, SD_MAXIMUM_TAGS, 0);
    return slice;
}

/* Going backward there is no stored maximum. Where empty lines are constants, a tag tells whether
 * the slice is empty. */
enum { SD_SLICE_HAS_VALUES, SD_SLICE_IS_EMPTY, SD_SLICE_TAGS };

SD_INLINE void sd_write_stats(const sd_softmax_problem *p, const sd_softmax_extras *e,
                              const int64_t *offset, sd_totals slice) {
    if (!p->backward) {
        slice = sd_to_stored(p, sd_remaining_scale(p, e), slice);
        *sd_stat_at(e, offset, SD_MAXIMA, 0) = slice.max;
    } else if (e->zero_empty) {
        slice.sum = sd_tagged(slice.sum, SD_SLICE_TAGS,
                              slice.max == -INFINITY ? SD_SLICE_IS_EMPTY : SD_SLICE_HAS_VALUES);
    }
    *sd_stat_at(e, offset, SD_SUMS, 0) = slice.sum;
}

SD_INLINE sd_totals sd_read_slice(const sd_softmax_problem *p, const sd_softmax_extras *e,
                                  const int64_t *offset, int64_t slice) {
    sd_totals stored = {0, *sd_stat_at(e, offset, SD_SUMS, slice)};
    if (!p->backward) {
        stored.max = *sd_stat_at(e, offset, SD_MAXIMA, slice);
        return sd_from_stored(p, sd_remaining_scale(p, e), stored);
    }
    if (e->zero_empty && sd_tag_of(stored.sum, SD_SLICE_TAGS) == SD_SLICE_IS_EMPTY) {
        stored.max = -INFINITY;
        stored.sum = sd_tagged(stored.sum, SD_SLICE_TAGS, 0);
    }
    return stored;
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
    for (int64_t s = 0; s < e->slices; s++) {
        const sd_totals slice = sd_read_slice(p, e, offset, s);
        sd_kahan_add(&sum, p->backward
                               ? slice.sum
                               : sd_sum_against(sd_remaining_scale(p, e), slice, whole.max));
    }
    /* A NaN from elsewhere may have a payload, which rounding to bf16 does not expect. */
    whole.sum = isnan(sum.total) ? NAN : sum.total;
    return whole;
}

#endif
