/* Packing, which is where every format and layout becomes plain floats. It works on patches of
 * VL rows by one block, reads each in the direction in which memory is contiguous, and transposes
 * it if the other direction is wanted. */
#include "cpu/scaled_dot/decode_simd.h"

#define PANEL_WIDTH (2 * VL)

typedef struct patch {
    int64_t row, rows, k, count;
} patch;

/* To out[row * pitch + k]. */
SD_INLINE void read_along_k(softdot_dtype dtype, const sd_matrix *m, patch p, float *out,
                            int64_t pitch) {
    for (int64_t r = 0; r < p.rows; r++) {
        float spare[BLOCK];
        const char *block = whole_block(dtype, m, p.row + r, p.k, p.count, spare);
        const vf scale = vf_set(scale_at(m, p.row + r, p.k));
        EACH (j, BLOCK_VECTORS)
            vf_store(out + r * pitch + j * VL, vf_mul(decode_along_k(dtype, block, j), scale));
    }
}

/* To out[k * pitch + row], for a whole patch. */
SD_INLINE void read_across_rows(softdot_dtype dtype, const sd_matrix *m, patch p, float *out,
                                int64_t pitch) {
    float scales[VL];
    for (int64_t r = 0; r < VL; r++)
        scales[r] = scale_at(m, p.row + r, p.k);
    const vf scale = vf_load(scales);
    const char *block = block_at(dtype, m, p.row, p.k);
    const int64_t stride = m->unit_stride;
    for (int64_t k = 0; k < BLOCK; k += 4)
        EACH (i, 4)
            vf_store(out + (k + i) * pitch,
                     vf_mul(decode_across_rows(dtype, block, stride, k + i), scale));
}

SD_INLINE bool rows_are_adjacent(softdot_dtype dtype, const sd_matrix *m) {
    return m->row_stride == sd_unit_bytes(dtype) && m->unit_stride != sd_unit_bytes(dtype);
}

SD_INLINE void pack_patch(softdot_dtype dtype, bool panels, const sd_matrix *m, patch p, float *out,
                          int64_t pitch) {
    _Alignas(SD_CACHE_LINE) float turned[VL * BLOCK];
    const bool across = rows_are_adjacent(dtype, m) && p.rows == VL && p.count == BLOCK;
    if (across == panels) {
        across ? read_across_rows(dtype, m, p, out, pitch) : read_along_k(dtype, m, p, out, pitch);
    } else if (across) {
        read_across_rows(dtype, m, p, turned, VL);
        for (int64_t k = 0; k < BLOCK; k += VL)
            transpose(turned + k * VL, VL, out + k, pitch);
    } else {
        if (p.rows < VL)
            memset(turned, 0, sizeof turned);
        read_along_k(dtype, m, p, turned, BLOCK);
        for (int64_t k = 0; k < BLOCK; k += VL)
            transpose(turned + k, BLOCK, out + k * pitch, pitch);
    }
}

SD_INLINE void pack_as(softdot_dtype dtype, bool panels, const sd_window *w, float *out,
                       int64_t pitch) {
    const sd_matrix m = *w->matrix;
    const int64_t rows = panels ? sd_round_up(w->rows, PANEL_WIDTH) : w->rows;
    /* Consecutive patches follow memory, so that each cache line is used up while it is near. */
    const bool rows_first = rows_are_adjacent(dtype, &m);
    int64_t r = 0, k = 0;
    while (r < rows && k < w->depth) {
        const patch p = {w->row + r, sd_min(VL, w->rows - r), w->k + k,
                         sd_min(BLOCK, w->depth - k)};
        const int64_t at = panels ? r / PANEL_WIDTH * PANEL_WIDTH * SD_DOT_DEPTH + k * PANEL_WIDTH +
                                        r % PANEL_WIDTH
                                  : r * pitch + k;
        pack_patch(dtype, panels, &m, p, out + at, pitch);
        if (rows_first) {
            r = r + VL < rows ? r + VL : 0;
            k += r == 0 ? BLOCK : 0;
        } else {
            k = k + BLOCK < w->depth ? k + BLOCK : 0;
            r += k == 0 ? VL : 0;
        }
    }
}

static void decode_rows(const sd_window *window, float *out, int64_t pitch) {
    SD_WITH_OPERAND_TYPE(window->matrix->type, pack_as, false, window, out, pitch);
}

static void decode_panels(const sd_window *window, float *out) {
    SD_WITH_OPERAND_TYPE(window->matrix->type, pack_as, true, window, out, PANEL_WIDTH);
}

void SD_AT_LEVEL(sd_install_pack)(sd_cpu_kernels *kernels) {
    kernels->decode_rows = decode_rows;
    kernels->decode_panels = decode_panels;
}
