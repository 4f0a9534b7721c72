#include "backends/loops.h"

static void set_loop(sd_loops *loops, int d, int64_t extent, const int64_t *stride) {
    loops->extent[d] = extent;
    memmove(loops->stride[d], stride, sizeof loops->stride[d]);
}

void sd_add_loop(sd_loops *loops, int64_t extent, const int64_t *stride) {
    if (extent == 1)
        return;
    int d = loops->rank++;
    for (; d > 0 && sd_abs(loops->stride[d - 1][0]) < sd_abs(stride[0]); d--)
        set_loop(loops, d, loops->extent[d - 1], loops->stride[d - 1]);
    set_loop(loops, d, extent, stride);
}

static bool continues(const sd_loops *loops, int outer, int inner) {
    for (int v = 0; v < SD_MAX_VIEWS; v++)
        if (loops->stride[outer][v] != loops->stride[inner][v] * loops->extent[inner])
            return false;
    return true;
}

void sd_finish_loops(sd_loops *loops) {
    if (loops->rank == 0)
        loops->extent[loops->rank++] = 1;
    loops->count = loops->extent[0];
    int last = 0;
    for (int d = 1; d < loops->rank; d++) {
        loops->count *= loops->extent[d];
        if (continues(loops, last, d))
            set_loop(loops, last, loops->extent[last] * loops->extent[d], loops->stride[d]);
        else
            set_loop(loops, ++last, loops->extent[d], loops->stride[d]);
    }
    loops->rank = last + 1;
}
