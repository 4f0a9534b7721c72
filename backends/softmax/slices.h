/* The statistics through which the slices of a line learn of each other. */
#ifndef SOFTDOT_BACKENDS_SOFTMAX_SLICES_H
#define SOFTDOT_BACKENDS_SOFTMAX_SLICES_H

#include "backends/softmax/finish.h"

typedef struct sd_kahan {
    double total, excess;
} sd_kahan;

SD_INLINE void sd_kahan_add(sd_kahan *sum, double term) {
    const double corrected = term - sum->excess, total = sum->total + corrected;
    sum->excess = (total - sum->total) - corrected;
    sum->total = total;
}

SD_INLINE double sd_sum_against(double late, sd_totals part, double max) {
    return part.max == max ? part.sum : part.sum * exp(sd_distance(part.max, max, late));
}

/* Some statistics carry a tag in the last bits of their sum. */
SD_INLINE double sd_tagged(double sum, uint64_t tags, uint64_t tag) {
    const uint64_t bits = sd_double_bits(isinf(sum) && tag ? NAN : sum);
    return sd_double((bits & ~(tags - 1)) | tag);
}

SD_INLINE uint64_t sd_tag_of(double sum, uint64_t tags) {
    return sd_double_bits(sum) & (tags - 1);
}

/* The stored maximum is late * max. Dividing gives a float back exactly, but a double may come
 * back one place off. While that changes the logit by less than 1, the stored sum simply refers to
 * the quotient. Beyond that, a tag tells how to get from the quotient to the true maximum. */
enum { SD_QUOTIENT, SD_ONE_FURTHER, SD_ONE_NEARER, SD_NOT_SCALED, SD_MAXIMUM_TAGS };

SD_INLINE bool sd_maximum_is_tagged(const sd_softmax_problem *p, double late, double stored) {
    return p->in_type == SOFTDOT_F64 && late != 1 && isfinite(stored) && fabs(stored) >= 0x1p52;
}

SD_INLINE double sd_unscaled_max(const sd_softmax_problem *p, double late, double stored) {
    const double max = stored / late;
    return p->in_type == SOFTDOT_F64 ? max : (float)max;
}

SD_INLINE sd_totals sd_to_stored(const sd_softmax_problem *p, double late, sd_totals slice) {
    const double scaled = isnan(slice.sum) ? NAN : late * slice.max;
    const double quotient = sd_unscaled_max(p, late, scaled);
    sd_totals stored = {scaled, 0};
    if (isinf(scaled) && isfinite(slice.max)) {
        stored.max = slice.max;
        stored.sum = sd_tagged(slice.sum, SD_MAXIMUM_TAGS, SD_NOT_SCALED);
    } else if (sd_maximum_is_tagged(p, late, scaled)) {
        stored.sum = sd_tagged(slice.sum, SD_MAXIMUM_TAGS,
                               quotient == slice.max              ? SD_QUOTIENT
                               : fabs(quotient) < fabs(slice.max) ? SD_ONE_FURTHER
                                                                  : SD_ONE_NEARER);
    } else {
        stored.sum = sd_sum_against(late, slice, quotient);
    }
    return stored;
}

SD_INLINE sd_totals sd_from_stored(const sd_softmax_problem *p, double late, sd_totals stored) {
    sd_totals slice = {sd_unscaled_max(p, late, stored.max), stored.sum};
    if (!sd_maximum_is_tagged(p, late, stored.max))
        return slice;
    const uint64_t tag = sd_tag_of(stored.sum, SD_MAXIMUM_TAGS);
    slice.max = tag == SD_NOT_SCALED && isinf(late * stored.max)
                    ? stored.max
                    : sd_double(sd_double_bits(slice.max) + (tag == SD_ONE_FURTHER) -
                                (tag == SD_ONE_NEARER));
    slice.sum = sd_tagged(stored.sum, SD_MAXIMUM_TAGS, 0);
    return slice;
}

/* Going backward there is no stored maximum. Where empty lines are constants, a tag tells whether
 * the slice is empty. */
enum { SD_SLICE_HAS_VALUES, SD_SLICE_IS_EMPTY, SD_SLICE_TAGS };

SD_INLINE void sd_write_stats(const sd_line *l, double late, sd_totals slice) {
    if (!sd_is_backward(l->p)) {
        slice = sd_to_stored(l->p, late, slice);
        sd_put_line_value(l, SD_MAXIMA, slice.max);
    } else if (l->o->zero_empty) {
        slice.sum = sd_tagged(slice.sum, SD_SLICE_TAGS,
                              slice.max == -INFINITY ? SD_SLICE_IS_EMPTY : SD_SLICE_HAS_VALUES);
    }
    sd_put_line_value(l, SD_SUMS, slice.sum);
}

SD_INLINE double sd_stat_of(const sd_line *l, int view, int64_t slice) {
    return *(const double *)(sd_line_start(l, view) + slice * l->o->view[view].step);
}

SD_INLINE sd_totals sd_read_slice(const sd_line *l, double late, int64_t slice) {
    sd_totals stored = {0, sd_stat_of(l, SD_SUMS, slice)};
    if (!sd_is_backward(l->p)) {
        stored.max = sd_stat_of(l, SD_MAXIMA, slice);
        return sd_from_stored(l->p, late, stored);
    }
    if (l->o->zero_empty && sd_tag_of(stored.sum, SD_SLICE_TAGS) == SD_SLICE_IS_EMPTY) {
        stored.max = -INFINITY;
        stored.sum = sd_tagged(stored.sum, SD_SLICE_TAGS, 0);
    }
    return stored;
}

/* Merges the statistics of all the line's slices. */
SD_INLINE sd_totals sd_read_stats(const sd_line *l, double late) {
    sd_totals whole = {-INFINITY, 0};
    for (int64_t s = 0; s < l->o->slices; s++) {
        const double max = sd_read_slice(l, late, s).max;
        whole.max = max > whole.max ? max : whole.max;
    }
    sd_kahan sum = {0, 0};
    for (int64_t s = 0; s < l->o->slices; s++) {
        const sd_totals slice = sd_read_slice(l, late, s);
        sd_kahan_add(&sum,
                     sd_is_backward(l->p) ? slice.sum : sd_sum_against(late, slice, whole.max));
    }
    /* A NaN from elsewhere may have a payload, which rounding to bf16 does not expect. */
    whole.sum = isnan(sum.total) ? NAN : sum.total;
    return whole;
}

#endif
