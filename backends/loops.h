/* Reduces the axes that an operation repeats over to as few loops as their strides allow. */
#ifndef SOFTDOT_BACKENDS_LOOPS_H
#define SOFTDOT_BACKENDS_LOOPS_H

#include "backends/problem.h"

/* Adds an axis to loops that began zeroed. `stride` has SD_MAX_VIEWS entries, and the first of
 * them orders the loops. */
void sd_add_loop(sd_loops *loops, int64_t extent, const int64_t *stride);

/* Merges the axes and sets the count. */
void sd_finish_loops(sd_loops *loops);

#endif
