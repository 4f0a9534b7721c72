#include "backends/loops.h"

/* Each function here acts on `sets` loops, which hold different views and share their extents. */

static void move_loop(sd_loops *const *loops, int sets, int to, int from, int64_t extent) {
    for (int s = 0; s < sets; s++) {
        loops[s]->extent[to] = extent;
        memmove(loops[s]->stride[to], loops[s]->stride[from], sizeof loops[s]->stride[to]);
    }
}

static void add(sd_loops *const *loops, int sets, int64_t extent, const int64_t *const *stride) {
    if (extent == 1)
        return;
    int d = loops[0]->rank;
    for (; d > 0 && sd_abs(loops[0]->stride[d - 1][0]) < sd_abs(stride[0][0]); d--)
        move_loop(loops, sets, d, d - 1, loops[0]->extent[d - 1]);
    for (int s = 0; s < sets; s++) {
        loops[s]->rank++;
        loops[s]->extent[d] = extent;
        memcpy(loops[s]->stride[d], stride[s], sizeof loops[s]->stride[d]);
    }
}

static bool continues(sd_loops *const *loops, int sets, int outer, int inner) {
    for (int s = 0; s < sets; s++)
        for (int v = 0; v < SD_MAX_VIEWS; v++)
            if (loops[s]->stride[outer][v] != loops[s]->stride[inner][v] * loops[s]->extent[inner])
                return false;
    return true;
}

static void finish(sd_loops *const *loops, int sets) {
    const int64_t *extent = loops[0]->extent;
    for (int s = 0; s < sets && loops[s]->rank == 0; s++)
        loops[s]->extent[0] = 1;
    int64_t count = extent[0];
    int last = 0;
    for (int d = 1; d < loops[0]->rank; d++) {
        count *= extent[d];
        if (continues(loops, sets, last, d))
            move_loop(loops, sets, last, d, extent[last] * extent[d]);
        else
            move_loop(loops, sets, ++last, d, extent[d]);
    }
    for (int s = 0; s < sets; s++) {
        loops[s]->rank = last + 1;
        loops[s]->count = count;
    }
}

void sd_add_loop(sd_loops *loops, int64_t extent, const int64_t *stride) {
    add(&loops, 1, extent, &stride);
}

void sd_finish_loops(sd_loops *loops) {
    finish(&loops, 1);
}

void sd_add_twin_loop(sd_loops *loops, sd_loops *twin, int64_t extent, const int64_t *stride,
                      const int64_t *twin_stride) {
    add((sd_loops *[]){loops, twin}, twin ? 2 : 1, extent,
        (const int64_t *[]){stride, twin_stride});
}

void sd_finish_twin_loops(sd_loops *loops, sd_loops *twin) {
    finish((sd_loops *[]){loops, twin}, twin ? 2 : 1);
}
