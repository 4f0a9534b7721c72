#include "backends/loops.h"

static void move_loop(sd_loops *loops, sd_optional_view *views, int count, int to, int from,
                      int64_t extent) {
    loops->extent[to] = extent;
    memmove(loops->stride[to], loops->stride[from], sizeof loops->stride[to]);
    for (int v = 0; v < count; v++)
        views[v].stride[to] = views[v].stride[from];
}

void sd_add_loop_with(sd_loops *loops, int64_t extent, const int64_t *stride,
                      sd_optional_view *views, int count, const int64_t *more) {
    if (extent == 1)
        return;
    int d = loops->rank++;
    for (; d > 0 && sd_abs(loops->stride[d - 1][0]) < sd_abs(stride[0]); d--)
        move_loop(loops, views, count, d, d - 1, loops->extent[d - 1]);
    loops->extent[d] = extent;
    memcpy(loops->stride[d], stride, sizeof loops->stride[d]);
    for (int v = 0; v < count; v++)
        views[v].stride[d] = more[v];
}

static bool continues(const sd_loops *loops, const sd_optional_view *views, int count, int outer,
                      int inner) {
    for (int v = 0; v < SD_MAX_VIEWS; v++)
        if (loops->stride[outer][v] != loops->stride[inner][v] * loops->extent[inner])
            return false;
    for (int v = 0; v < count; v++)
        if (views[v].stride[outer] != views[v].stride[inner] * loops->extent[inner])
            return false;
    return true;
}

void sd_finish_loops_with(sd_loops *loops, sd_optional_view *views, int count) {
    const int64_t *extent = loops->extent;
    if (loops->rank == 0)
        loops->extent[0] = 1;
    loops->count = extent[0];
    int last = 0;
    for (int d = 1; d < loops->rank; d++) {
        loops->count *= extent[d];
        if (continues(loops, views, count, last, d))
            move_loop(loops, views, count, last, d, extent[last] * extent[d]);
        else
            move_loop(loops, views, count, ++last, d, extent[d]);
    }
    loops->rank = last + 1;
}

void sd_add_loop(sd_loops *loops, int64_t extent, const int64_t *stride) {
    sd_add_loop_with(loops, extent, stride, NULL, 0, NULL);
}

void sd_finish_loops(sd_loops *loops) {
    sd_finish_loops_with(loops, NULL, 0);
}
