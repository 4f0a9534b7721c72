#include "cpu/softmax/slices.h"

#include "cpu/softmax/softmax.h"

static double *stat_at(const sd_softmax_extras *e, const int64_t *offset, int view, int64_t slice) {
    return (double *)(e->data[view] + offset[view] + slice * e->step[view]);
}

/* A stored maximum is scaled, and its sum refers to this value. A float comes back from that round
 * trip exactly, and a double within its last place. */
static double unscaled(const sd_problem *problem, double stored) {
    const double max = stored / sd_remaining_scale(problem);
    return problem->softmax.in_type == SOFTDOT_F64 ? max : (float)max;
}

static double sum_against(const sd_problem *problem, sd_totals part, double max) {
    if (part.max == max)
        return part.sum;
    return part.sum * exp(sd_softmax_distance(part.max, max, sd_remaining_scale(problem)));
}

void sd_write_stats(const sd_problem *problem, const int64_t *offset, sd_totals slice) {
    const sd_softmax_extras *e = problem->extras;
    if (!problem->softmax.backward) {
        const double stored = isnan(slice.sum) ? NAN : sd_remaining_scale(problem) * slice.max;
        *stat_at(e, offset, SD_MAXIMA, 0) = stored;
        slice.sum = sum_against(problem, slice, unscaled(problem, stored));
    }
    *stat_at(e, offset, SD_SUMS, 0) = slice.sum;
}

static sd_totals read_slice(const sd_problem *problem, const int64_t *offset, int64_t slice) {
    const sd_softmax_extras *e = problem->extras;
    return (sd_totals){
        problem->softmax.backward ? 0 : unscaled(problem, *stat_at(e, offset, SD_MAXIMA, slice)),
        *stat_at(e, offset, SD_SUMS, slice)};
}

sd_totals sd_read_stats(const sd_problem *problem, const int64_t *offset) {
    sd_totals whole = {-INFINITY, 0};
    for (int64_t s = 0; s < problem->extras->slices; s++) {
        const double max = read_slice(problem, offset, s).max;
        whole.max = max > whole.max ? max : whole.max;
    }
    sd_kahan sum = {0, 0};
    for (int64_t s = 0; s < problem->extras->slices; s++)
        sd_kahan_add(&sum, sum_against(problem, read_slice(problem, offset, s), whole.max));
    /* A NaN from elsewhere may have a payload, which rounding to bf16 does not expect. */
    whole.sum = isnan(sum.total) ? NAN : sum.total;
    return whole;
}
