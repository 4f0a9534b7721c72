/* Reduces the axes that an operation repeats over to as few loops as their strides allow. */
#ifndef SOFTDOT_BACKENDS_LOOPS_H
#define SOFTDOT_BACKENDS_LOOPS_H

#include "backends/problem.h"

/* Adds an axis to loops that began zeroed. `stride` has SD_MAX_VIEWS entries, and the first of
 * them orders the loops. */
void sd_add_loop(sd_loops *loops, int64_t extent, const int64_t *stride);

/* Merges the axes and sets the count. */
void sd_finish_loops(sd_loops *loops);

/* The same with more views in `twin`, unless that is NULL. Both get the same extents. */
void sd_add_twin_loop(sd_loops *loops, sd_loops *twin, int64_t extent, const int64_t *stride,
                      const int64_t *twin_stride);
void sd_finish_twin_loops(sd_loops *loops, sd_loops *twin);

#endif
