/* Kernels for panels, in which each lane of a vector belongs to a different line. */
#include "cpu/softmax/math_simd.h"

/* Rows are too far apart for the hardware to follow, so they are prefetched this many ahead. */
#define ROWS_AHEAD 12

SD_INLINE int64_t width_of(const sd_panel *panel, int64_t row) {
    return row == panel->rows - 1 ? panel->last_width : panel->width;
}

SD_INLINE void prefetch_row(softdot_dtype dtype, const sd_panel *panel, int64_t row) {
    if (row >= panel->rows - 1 || panel->column_stride != sd_unit_bytes(dtype))
        return;
    const char *data = panel->data + row * panel->row_stride;
    const int64_t bytes = panel->width * sd_unit_bytes(dtype);
    for (int64_t byte = 0; byte < bytes; byte += SD_CACHE_LINE)
        sd_prefetch(data + byte);
    sd_prefetch(data + bytes - 1);
}

SD_INLINE void load_as(softdot_dtype dtype, const sd_panel *given, float fill, float *max) {
    const sd_panel panel = *given;
    for (int64_t c = 0; c < panel.pitch; c += VL)
        vf_store(max + c, vf_set(-INFINITY));
    for (int64_t r = 0; r < panel.rows; r++) {
        float *row = panel.values + r * panel.pitch;
        const int64_t width = width_of(&panel, r);
        prefetch_row(dtype, &panel, r + ROWS_AHEAD);
        load_run(dtype, row, panel.data + r * panel.row_stride, panel.column_stride, width, fill);
        for (int64_t c = sd_round_up(width, VL); c < panel.pitch; c += VL)
            vf_store(row + c, vf_set(fill));
        for (int64_t c = 0; c < panel.pitch; c += VL)
            vf_store(max + c, vf_max(vf_load(max + c), vf_load(row + c)));
    }
}

static void panel_load(softdot_dtype dtype, const sd_panel *panel, float fill, float *max) {
    SD_WITH_FLOAT_TYPE(dtype, load_as, panel, fill, max);
}

/* The terms of `count` rows from `row`, in the vector of columns at `c`. */
SD_INLINE void terms_at(bool backward, bool log, const exp_constants *constants, int count,
                        vf *term, float *x, const float *other, int64_t pitch, int64_t row,
                        int64_t c) {
    const int64_t at = row * pitch + c;
    EACH (j, count)
        term[j] = vf_load(x + at + j * pitch);
    if (backward)
        EACH (j, count)
            term[j] = gradient_term(log, term[j], vf_load(other + at + j * pitch));
    else
        hold(constants, log, count, term, vf_load(other + c), x + at, pitch);
}

/* `other` is each column's shift going forward, and the panel of dy going backward. */
SD_INLINE void sum_columns(bool backward, bool log, const sd_softmax_math *math,
                           const sd_panel *panel, const float *other, float *sum) {
    const exp_constants constants = exp_constants_of(math->factors);
    const int64_t rows = panel->rows, pitch = panel->pitch;
    float *x = panel->values;
    vsum sums[SD_PANEL_WIDTH / VL];
    for (int64_t c = 0; c < pitch; c += VL)
        sums[c / VL] = vsum_zero();
    int64_t r = 0;
    for (; r + 4 <= rows; r += 4)
        for (int64_t c = 0; c < pitch; c += VL) {
            vf term[4];
            terms_at(backward, log, &constants, 4, term, x, other, pitch, r, c);
            sums[c / VL] = vsum_add(sums[c / VL], vf_add4(term));
        }
    for (int64_t c = 0; c < pitch; c += VL) {
        vsum total = sums[c / VL];
        for (int64_t rest = r; rest < rows; rest++) {
            vf term;
            terms_at(backward, log, &constants, 1, &term, x, other, pitch, rest, c);
            total = vsum_add(total, term);
        }
        vf_store(sum + c, total.total);
    }
}

static void panel_hold(const sd_softmax_math *math, const sd_panel *panel, const float *max,
                       float *sum) {
    const exp_constants constants = exp_constants_of(math->factors);
    float shift[SD_PANEL_WIDTH];
    for (int64_t c = 0; c < panel->pitch; c += VL)
        vf_store(shift + c, shift_of(&constants, vf_load(max + c)));
    if (math->log)
        sum_columns(false, true, math, panel, shift, sum);
    else
        sum_columns(false, false, math, panel, shift, sum);
}

static void panel_sum(const sd_softmax_math *math, const sd_panel *y, const sd_panel *dy,
                      float *sum) {
    if (math->log)
        sum_columns(true, true, math, y, dy->values, sum);
    else
        sum_columns(true, false, math, y, dy->values, sum);
}

static void panel_gradient(const sd_softmax_math *math, const sd_panel *y, const sd_panel *dy,
                           const float *sum) {
    for (int64_t r = 0; r < y->rows; r++)
        for (int64_t c = 0; c < y->pitch; c += VL) {
            const int64_t at = r * y->pitch + c;
            vf_store(dy->values + at, gradient_of(math->log, vf_load(y->values + at),
                                                  vf_load(dy->values + at), vf_load(sum + c)));
        }
}

SD_INLINE void write_as(softdot_dtype dtype, const sd_panel *given, const float *factor,
                        const float *offset, bool may_stream) {
    const sd_panel panel = *given;
    const int64_t bytes = sd_unit_bytes(dtype);
    const uintptr_t edges =
        (uintptr_t)panel.data | (uintptr_t)(panel.row_stride | panel.width * bytes);
    const bool adjacent = panel.column_stride == bytes;
    const bool stream = may_stream && adjacent && edges % SD_CACHE_LINE == 0;
    for (int64_t r = 0; r < panel.rows; r++) {
        float *row = panel.values + r * panel.pitch;
        char *to = panel.data + r * panel.row_stride;
        const int64_t width = width_of(&panel, r), direct = adjacent ? width / VL * VL : 0;
        if (!stream)
            prefetch_row(dtype, &panel, r + ROWS_AHEAD);
        for (int64_t c = 0; c < width; c += VL) {
            const vf v = vf_fma(vf_load(row + c), vf_load(factor + c), vf_load(offset + c));
            if (c < direct)
                vf_store_as(dtype, to + c * bytes, v, stream);
            else
                vf_store(row + c, v);
        }
        store_run(dtype, to + direct * bytes, panel.column_stride, row + direct, width - direct);
    }
}

static void panel_write(const sd_softmax_math *math, const sd_panel *panel, const float *factor,
                        const float *offset) {
    SD_WITH_FLOAT_TYPE(math->out_type, write_as, panel, factor, offset, math->stream);
}

void SD_AT_LEVEL(sd_install_columns)(sd_cpu_kernels *kernels) {
    kernels->panel_load = panel_load;
    kernels->panel_hold = panel_hold;
    kernels->panel_sum = panel_sum;
    kernels->panel_gradient = panel_gradient;
    kernels->panel_write = panel_write;
}
