/* The statistics through which the slices of a line learn of each other. */
#ifndef SOFTDOT_CPU_SOFTMAX_SLICES_H
#define SOFTDOT_CPU_SOFTMAX_SLICES_H

#include "backends/problem.h"

/* The maximum is that of the values before sd_remaining_scale. Going backward it is unused. */
typedef struct sd_totals {
    double max, sum;
} sd_totals;

/* `offset` holds a line's offset in each of the extra views. */
void sd_write_stats(const sd_problem *problem, const int64_t *offset, sd_totals slice);

/* Merges the statistics of all the line's slices. */
sd_totals sd_read_stats(const sd_problem *problem, const int64_t *offset);

#endif
