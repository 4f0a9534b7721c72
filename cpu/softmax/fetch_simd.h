/* Walks the cache lines of the panel that comes next, so that fetching them can be spread over the
 * arithmetic on this one. */
#ifndef SOFTDOT_CPU_SOFTMAX_FETCH_SIMD_H
#define SOFTDOT_CPU_SOFTMAX_FETCH_SIMD_H

#include "cpu/simd/vector.h"

typedef struct fetcher {
    const char *run;
    int64_t byte, run_bytes, run_stride, runs;
} fetcher;

SD_INLINE fetcher fetcher_of(const sd_panel *panel, int64_t bytes) {
    const bool by_rows = sd_abs(panel->column_stride) <= sd_abs(panel->row_stride);
    const int64_t count = by_rows ? panel->width : panel->rows;
    fetcher f = {panel->data + panel->ahead, 0, count * bytes,
                 by_rows ? panel->row_stride : panel->column_stride,
                 by_rows ? panel->rows : panel->width};
    if (f.run_stride == f.run_bytes)
        f = (fetcher){f.run, 0, f.run_bytes * f.runs, 0, 1};
    if (!panel->ahead || (by_rows ? panel->column_stride : panel->row_stride) != bytes)
        f.runs = 0;
    return f;
}

/* As many bytes as `vectors` of floats have. */
SD_INLINE void fetch(fetcher *f, int vectors) {
    const int64_t bytes = sd_round_up(vectors * VL * (int64_t)sizeof(float), SD_CACHE_LINE);
    if (f->runs == 0)
        return;
    for (int64_t byte = 0; byte < bytes; byte += SD_CACHE_LINE)
        sd_prefetch(f->run + sd_min(f->byte + byte, f->run_bytes - 1));
    f->byte += bytes;
    if (f->byte >= f->run_bytes) {
        sd_prefetch(f->run + f->run_bytes - 1);
        *f = (fetcher){f->run + f->run_stride, 0, f->run_bytes, f->run_stride, f->runs - 1};
    }
}

#endif
