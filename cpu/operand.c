#include "cpu/operand.h"

#define NEIGHBOURS INT64_C(16) /* rows whose swizzled scales share a few cache lines */

static uint8_t *scale_at(const sd_matrix *m, int64_t row, int64_t column) {
    return m->scales + sd_scale_row_offset(m, row) + sd_scale_column_offset(m, column);
}

void sd_stage_output(sd_patch *w, sd_patch_copy *staging) {
    sd_matrix *m = &staging->matrix;
    *m = *w->matrix;
    m->data += w->row * m->row_stride + sd_units(m->type, w->k) * m->unit_stride;
    m->scales = staging->scales;
    m->scale_row_stride = sd_round_up(sd_scale_count(m->type, w->depth), SD_TILE_COLUMNS);
    m->scale_stride = 1;
    m->swizzled = false;
    if (m->tensor_scale)
        m->tensor_scale = (float *)((char *)m->tensor_scale + w->row * m->tensor_scale_stride);
    w->matrix = m;
    w->row = w->k = 0;
}

/* Copies whole tiles' worth of columns of `rows` rows, which must not cross a multiple of 32. */
SD_INLINE void unswizzle(int64_t rows, const uint8_t *from, int64_t count, uint8_t *to,
                         int64_t pitch) {
    for (int64_t c = 0; c < count; c += SD_TILE_COLUMNS)
#pragma GCC unroll 16
        for (int64_t r = 0; r < rows; r++)
            memcpy(to + r * pitch + c, from + c * SD_BAND_ROWS + sd_swizzle((uint64_t)r, 0),
                   SD_TILE_COLUMNS);
}

/* A band's first rows touch all of its cache lines at once, too far apart for the processor to
 * foresee. So the rows of the band before each fetch a share. */
static void fetch_next_band(const sd_matrix *m, int64_t row, int64_t first, int64_t count) {
    const uint8_t *from = scale_at(m, sd_round_up(row + 1, SD_BAND_ROWS), first);
    prefetch_bytes((const char *)from + row % SD_BAND_ROWS * count, NEIGHBOURS * count);
}

static void stage_fp8(const sd_matrix *m, int64_t row, int64_t rows, int64_t first, int64_t count,
                      sd_patch_copy *staging) {
    const bool alike = row >> m->blocks.row_shift == (row + rows - 1) >> m->blocks.row_shift;
    const int64_t within = (INT64_C(1) << m->blocks.column_shift) - 1;
    staging->matrix.scale_stride = sizeof(float);
    staging->matrix.scale_row_stride = alike ? 0 : count * (int64_t)sizeof(float);
    for (int64_t r = 0; r < (alike ? 1 : rows); r++)
        for (int64_t c = 0; c < count;) {
            const float factor = sd_fp8_scale_at(m, scale_at(m, row + r, first + c));
            for (const int64_t end = sd_min(((first + c) | within) + 1 - first, count); c < end;
                 c++)
                staging->factors[r * count + c] = factor;
        }
}

void sd_stage_input(sd_patch *w, sd_patch_copy *staging) {
    const sd_matrix m = *w->matrix;
    const int64_t row = w->row, first = sd_scale_count(m.type, w->k),
                  count = sd_scale_count(m.type, w->depth);
    sd_stage_output(w, staging);
    if (m.type == SOFTDOT_FP8) {
        stage_fp8(&m, row, w->rows, first, count, staging);
        return;
    }
    const int64_t pitch = staging->matrix.scale_row_stride;
    for (int64_t r = 0; r < w->rows; r++) {
        uint8_t *to = staging->scales + r * pitch;
        if (!m.swizzled || m.scale_stride != 1 || first % SD_TILE_COLUMNS != 0) {
            for (int64_t c = 0; c < count; c++)
                to[c] = *scale_at(&m, row + r, first + c);
        } else if ((row + r) % NEIGHBOURS == 0 && r + NEIGHBOURS <= w->rows) {
            fetch_next_band(&m, row + r, first, pitch);
            unswizzle(NEIGHBOURS, scale_at(&m, row + r, first), count, to, pitch);
            r += NEIGHBOURS - 1;
        } else {
            unswizzle(1, scale_at(&m, row + r, first), count, to, pitch);
        }
    }
}

void sd_write_swizzled(const sd_patch *w, bool last_row, sd_patch_copy *staging) {
    const sd_matrix m = *w->matrix;
    const int64_t first = sd_scale_count(m.type, w->k), count = sd_scale_count(m.type, w->depth);
    const int64_t padded = sd_round_up(count, SD_TILE_COLUMNS);
    const int64_t end = last_row ? sd_round_up(w->row + 1, SD_BAND_ROWS) : w->row + 1;
    for (int64_t r = w->row; r < end; r++) {
        const int64_t own = r == w->row ? count : 0;
        memset(staging->scales + own, 0, (size_t)(padded - own));
        uint8_t *to = scale_at(&m, r, first);
        for (int64_t c = 0; c < padded; c += SD_TILE_COLUMNS)
            for (int64_t i = 0; i < SD_TILE_COLUMNS; i++)
                to[(c * SD_BAND_ROWS + i) * m.scale_stride] = staging->scales[c + i];
    }
}
