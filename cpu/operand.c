#include "cpu/operand.h"

static uint8_t *swizzled_at(const sd_matrix *m, int64_t row, int64_t column) {
    return m->scales + row / SD_BAND_ROWS * m->scale_row_stride +
           sd_swizzle((uint64_t)row, (uint64_t)column) * m->scale_stride;
}

void sd_stage_output(sd_window *w, sd_staging *staging) {
    sd_matrix *m = &staging->matrix;
    *m = *w->matrix;
    m->data += w->row * m->row_stride + sd_units(m->type, w->k) * m->unit_stride;
    m->scales = staging->scales;
    m->scale_row_stride = sd_round_up(sd_scale_count(m->type, w->depth), SD_TILE_COLUMNS);
    m->scale_stride = 1;
    m->swizzled = false;
    w->matrix = m;
    w->row = w->k = 0;
}

void sd_stage_input(sd_window *w, sd_staging *staging) {
    const sd_matrix m = *w->matrix;
    const int64_t row = w->row, first = sd_scale_count(m.type, w->k),
                  count = sd_scale_count(m.type, w->depth);
    sd_stage_output(w, staging);
    for (int64_t r = 0; r < w->rows; r++) {
        uint8_t *to = staging->scales + r * staging->matrix.scale_row_stride;
        if (!m.swizzled) {
            for (int64_t c = 0; c < count; c++)
                to[c] = m.scales[(row + r) * m.scale_row_stride + (first + c) * m.scale_stride];
        } else if (m.scale_stride == 1 && first % SD_TILE_COLUMNS == 0) {
            const uint8_t *from = swizzled_at(&m, row + r, first);
#pragma GCC unroll 4
            for (int64_t c = 0; c < count; c += SD_TILE_COLUMNS)
                memcpy(to + c, from + c * SD_BAND_ROWS, SD_TILE_COLUMNS);
        } else {
            for (int64_t c = 0; c < count; c++)
                to[c] = *swizzled_at(&m, row + r, first + c);
        }
    }
}

void sd_write_swizzled(const sd_window *w, bool last_row, sd_staging *staging) {
    const sd_matrix m = *w->matrix;
    const int64_t first = sd_scale_count(m.type, w->k), count = sd_scale_count(m.type, w->depth);
    const int64_t padded = sd_round_up(count, SD_TILE_COLUMNS);
    const int64_t end = last_row ? sd_round_up(w->row + 1, SD_BAND_ROWS) : w->row + 1;
    for (int64_t r = w->row; r < end; r++) {
        const int64_t own = r == w->row ? count : 0;
        memset(staging->scales + own, 0, (size_t)(padded - own));
        uint8_t *to = swizzled_at(&m, r, first);
        for (int64_t c = 0; c < padded; c += SD_TILE_COLUMNS)
            for (int64_t i = 0; i < SD_TILE_COLUMNS; i++)
                to[(c * SD_BAND_ROWS + i) * m.scale_stride] = staging->scales[c + i];
    }
}
