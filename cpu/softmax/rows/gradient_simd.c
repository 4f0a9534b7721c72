/* Backward kernels for lines that are contiguous. */
#include "cpu/softmax/exp_simd.h"

SD_INLINE vf lane_sums(softdot_dtype in, bool log, const char *y, const char *dy, int64_t count) {
    vsum sum = vsum_zero();
    int64_t i = 0;
    for (; i + STEP <= count; i += STEP) {
        vf term[TERMS];
        EACH (j, TERMS)
            term[j] = gradient_term(log, load_at(in, y, i + j * VL), load_at(in, dy, i + j * VL));
        sum = vsum_add(sum, add_tree(TERMS, term));
    }
    for (; i < count; i += VL)
        sum = vsum_add(sum, gradient_term(log, load_until(in, y, i, count, 0),
                                          load_until(in, dy, i, count, 0)));
    return sum.total;
}

static double row_sum(const sd_softmax_math *math, const char *y, const char *dy, int64_t count) {
    return vf_sum(math->log ? SD_WITH_FLOAT_TYPE(math->in_type, lane_sums, true, y, dy, count)
                            : SD_WITH_FLOAT_TYPE(math->in_type, lane_sums, false, y, dy, count));
}

SD_INLINE void gradient_range(softdot_dtype in, softdot_dtype out, bool log, char *const *at,
                              vf scale, vf sum, int64_t begin, int64_t end, bool stream) {
    for (int64_t i = begin; i < end; i += VL) {
        const vf y = load_until(in, at[SD_IN], i, end, 0);
        const vf dy = load_until(in, at[SD_GRAD], i, end, 0);
        store_until(out, at[SD_OUT], i, end, vf_mul(gradient_of(log, y, dy, sum), scale), stream);
    }
}

SD_INLINE void gradient_as(softdot_dtype in, softdot_dtype out, bool log,
                           const sd_softmax_math *math, char *const *views, const int64_t *ahead,
                           int64_t count, float total, bool stream) {
    char *const at[] = {views[SD_OUT], views[SD_IN], views[SD_GRAD]};
    const char *next_y = at[SD_IN] + ahead[SD_IN], *next_dy = at[SD_GRAD] + ahead[SD_GRAD];
    const vf scale = vf_set(math->factors->scale), sum = vf_set(total);
    const int64_t bytes = sd_unit_bytes(in);
    const span lines = stream ? whole_lines(out, at[SD_OUT], count) : (span){0, count};
    gradient_range(in, out, log, at, scale, sum, 0, lines.begin, false);
    int64_t i = lines.begin;
    for (; i + STEP <= lines.end; i += STEP) {
        prefetch_bytes(next_y + i * bytes, STEP * bytes);
        prefetch_bytes(next_dy + i * bytes, STEP * bytes);
        vf dx[TERMS];
        EACH (j, TERMS)
            dx[j] = vf_mul(gradient_of(log, load_at(in, at[SD_IN], i + j * VL),
                                       load_at(in, at[SD_GRAD], i + j * VL), sum),
                           scale);
        store_vectors(out, at[SD_OUT], i, TERMS, dx, stream);
    }
    gradient_range(in, out, log, at, scale, sum, i, lines.end, stream);
    gradient_range(in, out, log, at, scale, sum, lines.end, count, false);
}

static void row_gradient(const sd_softmax_math *math, char *const *at, const int64_t *ahead,
                         int64_t count, float sum) {
    WITH_MODE(math, gradient_as, math, at, ahead, count, sum, math->stream);
}

/* Each row is finished while it is still in L1. */
SD_INLINE void plain_as(softdot_dtype in, softdot_dtype out, bool log, const sd_softmax_math *math,
                        char *const *first, const int64_t *stride, int64_t rows, int64_t length) {
    const bool stream = math->stream && length > SD_SHORT_ROW;
    for (int64_t r = 0; r < rows; r++) {
        char *at[SD_SOFTMAX_VIEWS];
        EACH (v, SD_SOFTMAX_VIEWS)
            at[v] = first[v] + r * stride[v];
        const float sum = vf_sum(lane_sums(in, log, at[SD_IN], at[SD_GRAD], length));
        gradient_as(in, out, log, math, at, stride, length, sum, stream);
    }
}

/* ---- Rows shorter than a STEP ----
 *
 * As in short_simd.c, VL rows are summed together, and a row that ends within a vector takes its
 * last VL elements again. A `narrow` row has fewer than that. */

SD_INLINE vf load_last(softdot_dtype in, bool narrow, const char *x, int64_t length) {
    return narrow ? vf_load_part(in, x, length, vf_set(0)) : load_at(in, x, length - VL);
}

SD_INLINE vf short_sums(softdot_dtype in, bool log, bool narrow, const char *y, const char *dy,
                        int64_t length) {
    vf sum =
        gradient_term(log, load_last(in, narrow, y, length), load_last(in, narrow, dy, length));
    if (narrow)
        return sum;
    sum = vi_float(vi_and(vf_bits(sum), last_lanes((length - 1) % VL + 1)));
    for (int64_t i = 0; i < length - VL; i += VL)
        sum = vf_add(sum, gradient_term(log, load_at(in, y, i), load_at(in, dy, i)));
    return sum;
}

/* The last vector is read first, because the output may be an input. */
SD_INLINE void short_gradient(softdot_dtype in, softdot_dtype out, bool log, bool narrow, char *dx,
                              const char *y, const char *dy, int64_t length, vf sum, vf scale) {
    const vf last = vf_mul(
        gradient_of(log, load_last(in, narrow, y, length), load_last(in, narrow, dy, length), sum),
        scale);
    if (narrow) {
        vf_store_part(out, dx, last, length);
        return;
    }
    for (int64_t i = 0; i < length - VL; i += VL)
        vf_store_as(out, dx + i * sd_unit_bytes(out),
                    vf_mul(gradient_of(log, load_at(in, y, i), load_at(in, dy, i), sum), scale),
                    false);
    vf_store_as(out, dx + (length - VL) * sd_unit_bytes(out), last, false);
}

SD_INLINE void short_as(softdot_dtype in, softdot_dtype out, bool log, bool narrow,
                        const sd_softmax_math *math, char *const *at, const int64_t *stride,
                        int64_t rows, int64_t length) {
    const vf scale = vf_set(math->factors->scale);
    const int64_t dx_stride = stride[SD_OUT], y_stride = stride[SD_IN], dy_stride = stride[SD_GRAD];
    char *dx = at[SD_OUT];
    const char *y = at[SD_IN], *dy = at[SD_GRAD];
    vf each[VL] = {0};
    for (; rows > 0; rows -= VL) {
        const int64_t group = sd_min(VL, rows);
        for (int64_t r = 0; r < group; r++)
            each[r] = short_sums(in, log, narrow, y + r * y_stride, dy + r * dy_stride, length);
        float sums[VL];
        vf_store(sums, reduce_each(BY_SUM, each));
        for (int64_t r = 0; r < group; r++, dx += dx_stride, y += y_stride, dy += dy_stride)
            short_gradient(in, out, log, narrow, dx, y, dy, length, vf_set(sums[r]), scale);
    }
}

static void plain_row_gradients(const sd_softmax_math *math, char *const *at, const int64_t *stride,
                                int64_t rows, int64_t length) {
    if (length < VL)
        WITH_MODE(math, short_as, true, math, at, stride, rows, length);
    else if (length < STEP)
        WITH_MODE(math, short_as, false, math, at, stride, rows, length);
    else
        WITH_MODE(math, plain_as, math, at, stride, rows, length);
}

void SD_AT_LEVEL(sd_install_gradient)(sd_cpu_kernels *kernels) {
    kernels->plain_row_gradients = plain_row_gradients;
    kernels->row_sum = row_sum;
    kernels->row_gradient = row_gradient;
}
