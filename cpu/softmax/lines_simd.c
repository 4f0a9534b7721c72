/* Kernels for loaded panels with a line along each row. */
#include "cpu/softmax/fetch_simd.h"
#include "cpu/softmax/math_simd.h"

SD_INLINE void sum_as(bool log, const sd_softmax_math *math, const sd_panel *given,
                      const int32_t *kept, sd_partials part) {
    const sd_panel panel = *given;
    const exp_constants c = exp_constants_of(math->factors, log);
    for (int64_t r = 0; r < panel.rows; r++) {
        float *held = panel.values + r * panel.pitch;
        const char *z = (const char *)held;
        const int64_t count = sd_round_up(sd_kept_width(&panel, kept, r), VL);
        const vf shift = shift_of(&c, log, vf_set(part.max[r]));
        vsum sum = vsum_zero();
        int64_t i = 0;
        for (; i + STEP <= count; i += STEP) {
            fetch_along(&panel, r, i, TERMS);
            sum = vsum_add(sum, hold_step(SOFTDOT_F32, log, &c, shift, z, held, i));
        }
        if (i < count) {
            fetch_along(&panel, r, i, TERMS);
            sum =
                vsum_add(sum, hold_rest(SOFTDOT_F32, log, &c, shift, z, held, i, count, vf_set(0)));
        }
        part.sum[r] = vf_sum(sum.total);
    }
}

static void lines_sum(const sd_softmax_math *math, const sd_panel *panel, const int32_t *kept,
                      sd_partials part) {
    math->log ? sum_as(true, math, panel, kept, part) : sum_as(false, math, panel, kept, part);
}

/* A row that ends within a vector writes its last VL elements again. */
SD_INLINE void write_as(softdot_dtype out, const sd_panel *given, const float *factor,
                        const float *offset) {
    const sd_panel panel = *given;
    for (int64_t r = 0; r < panel.rows; r++) {
        const float *held = panel.values + r * panel.pitch;
        char *to = panel.data + r * panel.row_stride;
        const vf f = vf_set(factor[r]), o = vf_set(offset[r]);
        int64_t i = 0;
        for (; i + 4 * VL <= panel.width; i += 4 * VL)
            write_vectors(out, true, 4, held, to, i, f, o, false);
        for (; i < panel.width; i += VL) {
            const int64_t at = sd_min(i, panel.width - VL);
            vf_store_as(out, to + at * sd_unit_bytes(out), vf_fma(vf_load(held + at), f, o), false);
        }
    }
}

static void short_lines_write(softdot_dtype dtype, const sd_panel *panel, const float *factor,
                              const float *offset) {
    SD_WITH_FLOAT_TYPE(dtype, write_as, panel, factor, offset);
}

void SD_AT_LEVEL(sd_install_lines)(sd_cpu_kernels *kernels) {
    kernels->short_lines_write = short_lines_write;
    kernels->lines_sum = lines_sum;
}
