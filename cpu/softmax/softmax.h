/* What the softmax loop nests share. */
#ifndef SOFTDOT_CPU_SOFTMAX_SOFTMAX_H
#define SOFTDOT_CPU_SOFTMAX_SOFTMAX_H

#include <math.h>

#include "cpu/device.h"

/* Each fills in the rest of a plan whose `threads` and `stream` are set. */
void sd_cpu_plan_rows(const sd_cpu *cpu, const sd_softmax_problem *p, sd_cpu_plan *plan);
void sd_cpu_plan_columns(const sd_cpu *cpu, const sd_softmax_problem *p, sd_cpu_plan *plan);
void sd_cpu_plan_f64(sd_cpu_plan *plan);

static inline sd_softmax_math sd_math_of(const sd_cpu_job *job) {
    const sd_softmax_problem *p = &job->problem->softmax;
    return (sd_softmax_math){p->in_type, p->out_type, p->log, job->plan.stream,
                             sd_softmax_factors_of(p->scale)};
}

/* Where line `index` starts in each view. */
static inline void sd_line_at(const sd_softmax_problem *p, int64_t index, char **at) {
    int64_t offset[SD_SOFTMAX_VIEWS];
    sd_loop_offsets(&p->lines, index, SD_SOFTMAX_VIEWS, offset);
    for (int v = 0; v < SD_SOFTMAX_VIEWS; v++)
        at[v] = p->data[v] + offset[v];
}

#define SD_NO_PARTIAL ((sd_partial){-INFINITY, 0})

/* In double precision, so that a line of any length loses nothing between its parts. */
static inline sd_partial sd_merge(const sd_softmax_problem *p, sd_partial a, sd_partial b) {
    if (p->backward || a.max == b.max)
        return (sd_partial){a.max, a.sum + b.sum};
    const sd_partial high = a.max > b.max ? a : b, low = a.max > b.max ? b : a;
    const double weight = low.max == -INFINITY ? 0 : exp(p->scale * (low.max - high.max));
    return (sd_partial){high.max, high.sum + low.sum * weight};
}

/* How to finish values held against `max`, in a line whose statistics are `whole`. A line that is
 * all -inf sums to 0, and comes out NaN. */
static inline sd_finish sd_finish_of(const sd_softmax_problem *p, double max, sd_partial whole) {
    const double gap = max == whole.max ? 0 : p->scale * (max - whole.max);
    if (p->log)
        return (sd_finish){1, (float)(gap - log(whole.sum))};
    return (sd_finish){(float)((gap == 0 ? 1 : exp(gap)) / whole.sum), 0};
}

#endif
