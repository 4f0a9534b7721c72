/* Forward kernels for several rows at a time.
 *
 * One short row is a chain of latencies: maximum, exp, sum, division. So each step is taken for
 * many rows, and a transposition then gives each row's maximum or sum a lane of one vector. A row
 * that ends within a vector takes its last VL elements again, which needs no masked access. */
#include "cpu/softmax/exp_simd.h"

SD_INLINE vf lane_maxima(softdot_dtype in, const char *x, int64_t length) {
    vf max[2] = {load_at(in, x, 0), load_at(in, x, length - VL)};
    int64_t i = VL;
    for (; i + 2 * VL < length; i += 2 * VL)
        EACH (j, 2)
            max[j] = vf_max(max[j], load_at(in, x, i + j * VL));
    if (i + VL < length)
        max[0] = vf_max(max[0], load_at(in, x, i));
    return vf_max(max[0], max[1]);
}

/* Gives each of up to VL rows a lane. */
SD_INLINE vf group_max(softdot_dtype in, const char *x, int64_t stride, int64_t rows,
                       int64_t length, vf *each) {
    for (int64_t r = 0; r < rows; r++)
        each[r] = lane_maxima(in, x + r * stride, length);
    return reduce_each(BY_MAX, each);
}

static void rows_max(softdot_dtype dtype, const sd_panel *panel, float *max) {
    vf each[VL] = {0};
    for (int64_t r = 0; r < panel->rows; r += VL)
        vf_store(max + r, SD_WITH_FLOAT_TYPE(dtype, group_max, panel->data + r * panel->row_stride,
                                             panel->row_stride, sd_min(VL, panel->rows - r),
                                             panel->width, each));
}

/* Returns each lane's sum. Of the last VL elements, it counts those that no whole vector covers. */
SD_INLINE vf hold_row(softdot_dtype in, bool log, const exp_constants *c, vf shift, const char *x,
                      int64_t length, float *held) {
    const vi unseen = last_lanes(length % VL);
    vf sum = vf_set(0);
    if (length % VL) {
        sum = load_at(in, x, length - VL);
        hold(c, log, 1, &sum, shift, held + length - VL, VL);
        sum = vi_float(vi_and(vf_bits(sum), unseen));
    }
    const int64_t steps_end = length / STEP * STEP;
    if (steps_end + VL <= length)
        sum = hold_rest(in, log, c, shift, x, held, steps_end, length, sum);
    for (int64_t i = 0; i < steps_end; i += STEP)
        sum = vf_add(sum, hold_step(in, log, c, shift, x, held, i));
    return sum;
}

/* The same in place, for the kept vectors of a row of any length that the logits step has left. */
SD_INLINE vf hold_floats(bool log, const exp_constants *c, vf shift, const sd_panel *panel,
                         int64_t row, sd_kept kept) {
    float *held = panel->values + row * panel->pitch;
    const int64_t end = sd_round_up(kept.end, VL);
    vsum sum = vsum_zero();
    for (int64_t i = kept.first / VL * VL; i < end; i += STEP) {
        fetch_along(panel, row, i, TERMS);
        sum = vsum_add(sum, i + STEP <= end
                                ? hold_step(SOFTDOT_F32, log, c, shift, (char *)held, held, i)
                                : hold_rest(SOFTDOT_F32, log, c, shift, (char *)held, held, i, end,
                                            vf_set(0)));
    }
    return sum.total;
}

SD_INLINE void sum_as(softdot_dtype in, bool log, const sd_softmax_math *math,
                      const sd_panel *given, const sd_overlay *overlay, sd_partials part) {
    const sd_panel panel = *given;
    vf each[VL] = {0};
    for (int64_t first = 0; first < panel.rows; first += VL) {
        for (int64_t r = first; r < sd_min(first + VL, panel.rows); r++) {
            const exp_constants c = exp_constants_of(math->factors + (math->per_line ? r : 0));
            const vf shift = shift_of(&c, log, vf_set(part.max[r]));
            each[r - first] =
                overlay
                    ? hold_floats(log, &c, shift, &panel, r, sd_kept_of(&panel, overlay->kept, r))
                    : hold_row(in, log, &c, shift, panel.data + r * panel.row_stride, panel.width,
                               panel.values + r * panel.pitch);
        }
        store_doubles(part.sum + first, reduce_each(BY_SUM, each));
    }
}

static void rows_sum(const sd_softmax_math *math, const sd_panel *panel, const sd_overlay *overlay,
                     sd_partials part) {
    overlay && math->log ? sum_as(SOFTDOT_F32, true, math, panel, overlay, part)
    : overlay            ? sum_as(SOFTDOT_F32, false, math, panel, overlay, part)
    : math->log          ? SD_WITH_FLOAT_TYPE(math->in_type, sum_as, true, math, panel, NULL, part)
                : SD_WITH_FLOAT_TYPE(math->in_type, sum_as, false, math, panel, NULL, part);
}

SD_INLINE void write_row(softdot_dtype out, bool adds, const float *held, char *y, int64_t length,
                         float factor, float offset) {
    const vf f = vf_set(factor), o = vf_set(offset);
    int64_t i = 0;
    for (; i + 4 * VL <= length; i += 4 * VL)
        write_vectors(out, adds, 4, held, y, i, f, o, false);
    for (; i < length; i += VL) {
        const int64_t at = sd_min(i, length - VL);
        vf_store_as(out, y + at * sd_unit_bytes(out), finish_vector(adds, vf_load(held + at), f, o),
                    false);
    }
}

SD_INLINE void write_as(softdot_dtype out, sd_panel panel, const float *factor,
                        const float *offset) {
    for (int64_t r = 0; r < panel.rows; r++)
        write_row(out, true, panel.values + r * panel.pitch, panel.data + r * panel.row_stride,
                  panel.width, factor[r], offset[r]);
}

static void rows_write(const sd_softmax_math *math, const sd_panel *panel, const float *factor,
                       const float *offset) {
    SD_WITH_FLOAT_TYPE(math->out_type, write_as, *panel, factor, offset);
}

/* Without options nothing comes between the steps, so they share one loop. */
SD_INLINE void plain_as(softdot_dtype in, softdot_dtype out, bool log, const sd_softmax_math *math,
                        char *const *at, const int64_t *stride, int64_t rows, int64_t length) {
    const exp_constants c = exp_constants_of(math->factors);
    const int64_t x_stride = stride[SD_IN], y_stride = stride[SD_OUT];
    const float gain = math->factors->gain;
    _Alignas(SD_CACHE_LINE) float held[VL][SD_SHORT_ROW + VL], of_row[VL];
    vf each[VL];
    EACH (r, VL)
        each[r] = vf_set(1);
    for (int64_t first = 0; first < rows; first += VL) {
        const int64_t group = sd_min(VL, rows - first);
        const char *x = at[SD_IN] + first * x_stride;
        char *y = at[SD_OUT] + first * y_stride;
        vf_store(of_row, shift_of(&c, log, group_max(in, x, x_stride, group, length, each)));
        for (int64_t r = 0; r < group; r++) {
            if (math->stream) {
                prefetch_bytes(x + (r + 2 * VL) * x_stride, length * sd_unit_bytes(in));
                prefetch_bytes(y + (r + VL) * y_stride, length * sd_unit_bytes(out));
            }
            each[r] = hold_row(in, log, &c, vf_set(of_row[r]), x + r * x_stride, length, held[r]);
        }
        vf_store(of_row, reduce_each(BY_SUM, each));
#pragma omp simd
        for (int64_t r = 0; r < VL; r++)
            of_row[r] = log ? (float)(0 - sd_log_sum(of_row[r])) : 1 / of_row[r];
        for (int64_t r = 0; r < group; r++)
            write_row(out, log, held[r], y + r * y_stride, length, log ? gain : of_row[r],
                      of_row[r]);
    }
}

static void plain_rows(const sd_softmax_math *math, char *const *at, const int64_t *stride,
                       int64_t rows, int64_t length) {
    WITH_MODE(math, plain_as, math, at, stride, rows, length);
}

void SD_AT_LEVEL(sd_install_short_rows)(sd_cpu_kernels *kernels) {
    kernels->plain_rows = plain_rows;
    kernels->rows_max = rows_max;
    kernels->rows_sum = rows_sum;
    kernels->rows_write = rows_write;
}
