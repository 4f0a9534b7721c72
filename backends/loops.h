/* The axes that an operation merely repeats over, reduced to as few loops as their strides allow.
 */
#ifndef SOFTDOT_BACKENDS_LOOPS_H
#define SOFTDOT_BACKENDS_LOOPS_H

#include "backends/dtypes.h"

#define SD_MAX_VIEWS 8

/* Axes of length 1 are gone and neighbours are merged where every view allows; the last axis moves
 * least through the output. There is always at least one axis. */
typedef struct sd_loops {
    int rank;
    int64_t count; /* the product of the extents */
    int64_t extent[SOFTDOT_MAX_RANK - 1];
    int64_t stride[SOFTDOT_MAX_RANK - 1][SD_MAX_VIEWS];
} sd_loops;

/* A view that most calls lack. It keeps its own strides through the loops, so that only the calls
 * that have it pay for it. */
typedef struct sd_optional_view {
    char *data; /* NULL if it is absent */
    softdot_dtype type;
    int64_t step; /* along the axis that is no loop */
    int64_t stride[SOFTDOT_MAX_RANK - 1];
} sd_optional_view;

/* Adds an axis to loops that began zeroed. `stride` has SD_MAX_VIEWS entries, and the first of
 * them orders the loops. */
void sd_add_loop(sd_loops *loops, int64_t extent, const int64_t *stride);

/* Merges the axes and sets the count. */
void sd_finish_loops(sd_loops *loops);

/* The same with `count` optional views, for which `more` has the axis's strides. */
void sd_add_loop_with(sd_loops *loops, int64_t extent, const int64_t *stride,
                      sd_optional_view *views, int count, const int64_t *more);
void sd_finish_loops_with(sd_loops *loops, sd_optional_view *views, int count);

/* The offsets of the first `views` views at step `index` of the loops. */
SD_INLINE void sd_loop_offsets(const sd_loops *loops, int64_t index, int views, int64_t *offset) {
    for (int v = 0; v < views; v++)
        offset[v] = 0;
#ifdef __CUDA_ARCH__
#pragma unroll 1
#endif
    for (int d = loops->rank - 1; d > 0; d--) {
        const int64_t rest = index / loops->extent[d];
        for (int v = 0; v < views; v++)
            offset[v] += (index - rest * loops->extent[d]) * loops->stride[d][v];
        index = rest;
    }
    for (int v = 0; v < views; v++)
        offset[v] += index * loops->stride[0][v];
}

/* Whether a view's first element, at every step of the loops, is on a multiple of `bytes`. */
SD_INLINE bool sd_loops_aligned(const sd_loops *loops, int view, const void *data, int bytes) {
    uintptr_t bits = (uintptr_t)data;
    for (int d = 0; d < loops->rank; d++)
        bits |= (uintptr_t)loops->stride[d][view];
    return bits % (uintptr_t)bytes == 0;
}

#endif
