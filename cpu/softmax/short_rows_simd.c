/* The forward kernel for short, contiguous lines.
 *
 * One short row is a chain of latencies: maximum, exp, sum, division. So each step is taken for VL
 * rows, and a transposition then gives each row's maximum or sum a lane of one vector. A row that
 * ends within a vector takes its last VL elements again, which needs no masked access. */
#include "cpu/softmax/math_simd.h"
#include "cpu/softmax/partials.h"

#define HELD_FLOATS (SD_SHORT_ROW + VL)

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

/* `unseen` has all bits set in those lanes of the last VL elements that no whole vector covers. */
SD_INLINE vf hold_row(softdot_dtype in, bool log, const exp_constants *c, vf shift, const char *x,
                      int64_t length, vi unseen, float *held) {
    vf sum = vf_set(0);
    if (length % VL) {
        sum = load_at(in, x, length - VL);
        hold(c, log, 1, &sum, shift, held + length / VL * VL, VL);
        sum = vi_float(vi_and(vf_bits(sum), unseen));
    }
    const int64_t steps_end = length / STEP * STEP;
    if (steps_end + VL <= length)
        sum = hold_rest(in, log, c, shift, x, held, steps_end, length, sum);
    for (int64_t i = 0; i < steps_end; i += STEP)
        sum = vf_add(sum, hold_step(in, log, c, shift, x, held, i));
    return sum;
}

SD_INLINE void write_row(softdot_dtype out, bool log, const float *held, char *y, int64_t length,
                         vf factor, vf offset) {
    int64_t i = 0;
    for (; i + 4 * VL <= length; i += 4 * VL)
        write_vectors(out, log, 4, held, y, i, factor, offset, false);
    for (; i < length; i += VL)
        vf_store_as(out, y + sd_min(i, length - VL) * sd_unit_bytes(out),
                    finish_vector(log, vf_load(held + i), factor, offset), false);
}

SD_INLINE void short_rows_as(softdot_dtype in, softdot_dtype out, bool log,
                             const sd_softmax_math *math, char *const *at, const int64_t *stride,
                             int64_t rows, int64_t length) {
    const exp_constants c = exp_constants_of(math->factors, log);
    const int64_t x_stride = stride[SD_IN], y_stride = stride[SD_OUT];
    const float gain = math->factors.gain;
    _Alignas(SD_CACHE_LINE) float held[VL][HELD_FLOATS], each[VL];
    for (int64_t lane = 0; lane < VL; lane++)
        each[lane] = sd_float(lane >= VL - length % VL ? ~0U : 0);
    const vi unseen = vf_bits(vf_load(each));
    vf partial[VL];
    EACH (r, VL)
        partial[r] = vf_set(1);
    for (int64_t first = 0; first < rows; first += VL) {
        const int64_t group = sd_min(VL, rows - first);
        const char *x = at[SD_IN] + first * x_stride;
        char *y = at[SD_OUT] + first * y_stride;
        for (int64_t r = 0; r < group; r++)
            partial[r] = lane_maxima(in, x + r * x_stride, length);
        vf_store(each, shift_of(&c, log, reduce_each(BY_MAX, partial)));
        for (int64_t r = 0; r < group; r++) {
            if (math->stream) {
                prefetch_bytes(x + (r + 2 * VL) * x_stride, length * sd_unit_bytes(in));
                prefetch_bytes(y + (r + VL) * y_stride, length * sd_unit_bytes(out));
            }
            partial[r] =
                hold_row(in, log, &c, vf_set(each[r]), x + r * x_stride, length, unseen, held[r]);
        }
        /* A row that is all -inf sums to 0, and either finish then gives NaN. */
        const vf sums = reduce_each(BY_SUM, partial);
        vf_store(each, log ? sums : vf_div(vf_set(1), sums));
#pragma omp simd
        for (int64_t r = 0; r < (log ? VL : 0); r++)
            each[r] = (float)-sd_log_sum(each[r]);
        for (int64_t r = 0; r < group; r++)
            write_row(out, log, held[r], y + r * y_stride, length, vf_set(log ? gain : each[r]),
                      vf_set(log ? each[r] : 0));
    }
}

static void short_rows(const sd_softmax_math *math, char *const *at, const int64_t *stride,
                       int64_t rows, int64_t length) {
    WITH_MODE(math, short_rows_as, math, at, stride, rows, length);
}

void SD_AT_LEVEL(sd_install_short_rows)(sd_cpu_kernels *kernels) {
    kernels->short_rows = short_rows;
}
