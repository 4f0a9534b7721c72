/* The one mapping from a block's index to its tile of C and its part of K. It is plain C, so that
 * every build can test it.
 *
 * From the fastest to the slowest, the index counts the splits of K, the row tiles of a band, the
 * column tiles, the bands, and the matrices of the batch. Blocks that run together thus share a few
 * row tiles of A, which stay in L2 while B goes by. */
#ifndef SOFTDOT_CUDA_SCALED_DOT_SCHEDULER_H
#define SOFTDOT_CUDA_SCALED_DOT_SCHEDULER_H

#include "cuda/divisor.h"

typedef struct sd_schedule {
    sd_divisor splits, tiles;   /* the second is of a matrix */
    sd_divisor band_tiles;      /* of a whole band */
    sd_divisor band, last_band; /* row tiles */
    int whole_bands;
    int tile_rows, tile_columns, steps;
    int64_t rows, columns;
    /* With groups there is one A and one C. Rows bounds[g] to bounds[g + 1] meet matrix g of B.
     * Only the device knows the bounds, so there are row tiles enough for any. */
    const int32_t *bounds;
    int groups;
} sd_schedule;

typedef struct sd_work {
    int matrix; /* of the batch, or the group */
    int row_tile;
    int64_t row, column;
    int rows, columns; /* a block whose row tile no group needs has no rows */
    int rank;          /* among the splits of K */
    int first_step, steps;
} sd_work;

/* `band` is at most the row tiles that are wanted in a band. `steps` may be 0 if K is not split. */
static inline sd_schedule sd_schedule_of(int64_t rows, int64_t columns, int tile_rows,
                                         int tile_columns, int64_t band, int splits, int steps,
                                         const int32_t *bounds, int groups) {
    const int64_t down = sd_ceil_div(rows, tile_rows) + (groups ? groups - 1 : 0);
    const int64_t across = sd_ceil_div(columns, tile_columns);
    band = sd_min(band, down);
    const sd_schedule s = {sd_divisor_of(splits),
                           sd_divisor_of(down * across),
                           sd_divisor_of(band * across),
                           sd_divisor_of(band),
                           sd_divisor_of(sd_max(down % band, 1)),
                           (int)(down / band),
                           tile_rows,
                           tile_columns,
                           steps,
                           rows,
                           columns,
                           bounds,
                           groups};
    return s;
}

static inline int64_t sd_schedule_blocks(const sd_schedule *s, int64_t matrices) {
    return (int64_t)s->splits.divisor * s->tiles.divisor * matrices;
}

/* Each group starts a new row tile. Bounds that fall or leave the matrix give no tiles. */
SD_INLINE void sd_find_group(const sd_schedule *s, sd_work *w) {
    /* The group's first row, and the row tiles of those before it. */
    int start = s->bounds[0], before = 0;
    w->row = w->rows = 0;
#ifdef __CUDA_ARCH__
#pragma unroll 1
#endif
    for (int g = 0; g < s->groups; g++) {
        const int end = (int)sd_min(sd_max(s->bounds[g + 1], start), s->rows);
        const int64_t row = start + (int64_t)(w->row_tile - before) * s->tile_rows;
        if (row < end) {
            w->matrix = g;
            w->row = row;
            w->rows = (int)sd_min(end - row, s->tile_rows);
            return;
        }
        before +=
            (int)(((uint32_t)(end - start) + (uint32_t)s->tile_rows - 1) / (uint32_t)s->tile_rows);
        start = end;
    }
}

SD_INLINE sd_work sd_work_of(const sd_schedule *s, uint32_t block) {
    sd_work w;
    w.rank = sd_take_digit(&block, &s->splits);
    uint32_t band = (uint32_t)sd_take_digit(&block, &s->tiles);
    uint32_t column_tile = (uint32_t)sd_take_digit(&band, &s->band_tiles);
    const sd_divisor height = (int)band < s->whole_bands ? s->band : s->last_band;
    w.matrix = (int)block;
    w.row_tile = (int)(band * s->band.divisor) + sd_take_digit(&column_tile, &height);
    w.row = (int64_t)w.row_tile * s->tile_rows;
    w.column = (int64_t)column_tile * s->tile_columns;
    w.rows = (int)sd_min(s->rows - w.row, s->tile_rows);
    w.columns = (int)sd_min(s->columns - w.column, s->tile_columns);
    w.first_step = (int)sd_divide(&s->splits, (uint32_t)(w.rank * s->steps));
    w.steps = (int)sd_divide(&s->splits, (uint32_t)((w.rank + 1) * s->steps)) - w.first_step;
    if (__builtin_expect(s->groups > 0, 0))
        sd_find_group(s, &w);
    return w;
}

#endif
