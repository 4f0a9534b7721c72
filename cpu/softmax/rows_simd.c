/* Kernels for lines that are contiguous. */
#include "cpu/softmax/math_simd.h"

#define STEP (WAYS * VL) /* elements in one turn of a main loop */
#define GROUP 8          /* short rows in flight together */

/* Calls `function` with the input and output types and `log` as constant first arguments. */
#define WITH_MODE(math, function, ...)                                                             \
    ((math)->log ? WITH_TYPES(math, function, true, __VA_ARGS__)                                   \
                 : WITH_TYPES(math, function, false, __VA_ARGS__))
#define WITH_TYPES(math, function, ...)                                                            \
    ((math)->out_type == SOFTDOT_F32                                                               \
         ? SD_WITH_FLOAT_TYPE((math)->in_type, function, SOFTDOT_F32, __VA_ARGS__)                 \
     : (math)->out_type == SOFTDOT_F16 ? function(SOFTDOT_F16, SOFTDOT_F16, __VA_ARGS__)           \
                                       : function(SOFTDOT_BF16, SOFTDOT_BF16, __VA_ARGS__))

SD_INLINE vf load_at(softdot_dtype dtype, const char *x, int64_t i) {
    return vf_load_as(dtype, x + i * sd_unit_bytes(dtype));
}

/* Up to VL elements from i, none of them at or past `end`. */
SD_INLINE vf load_until(softdot_dtype dtype, const char *x, int64_t i, int64_t end, float fill) {
    if (i + VL <= end)
        return load_at(dtype, x, i);
    return vf_load_part(dtype, x + i * sd_unit_bytes(dtype), end - i, vf_set(fill));
}

SD_INLINE void store_until(softdot_dtype dtype, char *y, int64_t i, int64_t end, vf v,
                           bool stream) {
    if (i + VL <= end)
        vf_store_as(dtype, y + i * sd_unit_bytes(dtype), v, stream);
    else
        vf_store_part(dtype, y + i * sd_unit_bytes(dtype), v, end - i);
}

SD_INLINE void prefetch_step(softdot_dtype dtype, const char *x, int64_t i) {
    for (int64_t byte = 0; byte < STEP * sd_unit_bytes(dtype); byte += SD_CACHE_LINE)
        sd_prefetch(x + i * sd_unit_bytes(dtype) + byte);
}

/* The elements of an output that fill whole cache lines, which alone may be streamed. */
typedef struct span {
    int64_t begin, end;
} span;

SD_INLINE span whole_lines(softdot_dtype dtype, const char *to, int64_t count) {
    const int64_t bytes = sd_unit_bytes(dtype), line = SD_CACHE_LINE / bytes;
    const int64_t begin = sd_min((int64_t)(-(uintptr_t)to % SD_CACHE_LINE) / bytes, count);
    const int64_t end = begin + (count - begin) / line * line;
    /* A store that has to wait for its line would hold up the streamed ones behind it. */
    if (end < count)
        sd_prefetch(to + end * bytes);
    return (span){begin, end};
}

/* ---- Forward ---- */

SD_INLINE float row_max(softdot_dtype in, const char *x, int64_t count) {
    vf max[4] = {vf_set(-INFINITY), vf_set(-INFINITY), vf_set(-INFINITY), vf_set(-INFINITY)};
    int64_t i = 0;
    for (; i + 4 * VL <= count; i += 4 * VL)
        EACH (j, 4)
            max[j] = vf_max(max[j], load_at(in, x, i + j * VL));
    for (; i < count; i += VL)
        max[0] = vf_max(max[0], load_until(in, x, i, count, -INFINITY));
    return vf_largest(vf_max(vf_max(max[0], max[1]), vf_max(max[2], max[3])));
}

SD_INLINE vf add_ways(const vf *v) {
    return vf_add(vf_add4(v), vf_add4(v + 4));
}

SD_INLINE vf hold_step(softdot_dtype in, bool log, const exp_constants *c, vf shift, const char *x,
                       float *held, int64_t i) {
    vf e[WAYS];
    EACH (j, WAYS)
        e[j] = load_at(in, x, i + j * VL);
    hold(c, log, WAYS, e, shift, held + i, VL);
    return add_ways(e);
}

/* The fewer than STEP elements from i on. */
SD_INLINE vf hold_rest(softdot_dtype in, bool log, const exp_constants *c, vf shift, const char *x,
                       float *held, int64_t i, int64_t count) {
    vf sum = vf_set(0);
    for (; i < count; i += VL) {
        vf e = load_until(in, x, i, count, -INFINITY);
        hold(c, log, 1, &e, shift, held + i, VL);
        sum = vf_add(sum, e);
    }
    return sum;
}

/* Reads up to a vector past `end` in `held`, which is padded for that. */
SD_INLINE void write_range(softdot_dtype out, const float *held, const sd_row_output *output,
                           int64_t begin, int64_t end, bool stream) {
    const vf factor = vf_set(output->finish.factor), offset = vf_set(output->finish.offset);
    char *to = output->to;
    for (int64_t i = begin; i < end; i += VL)
        store_until(out, to, i, end, vf_fma(vf_load(held + i), factor, offset), stream);
}

/* Reading the next block, computing this one and writing the previous one all share one loop, so
 * that memory stays as busy as it is in a copy. */
SD_INLINE sd_partial hold_as(softdot_dtype in, softdot_dtype out, bool log,
                             const sd_softmax_math *math, const char *x, int64_t count, float *held,
                             const char *next, const sd_row_output *previous) {
    const float max = row_max(in, x, count);
    const exp_constants c = exp_constants_of(math->factors);
    const vf shift = shift_of(&c, vf_set(max));
    const bool stream = math->stream;
    vsum sum = vsum_zero();
    int64_t i = 0;
    if (previous) {
        /* Writing runs `lines.begin` elements ahead, so it reads each value before its successor
         * lands there. */
        const sd_row_output output = *previous;
        const vf factor = vf_set(output.finish.factor), offset = vf_set(output.finish.offset);
        const span lines = whole_lines(out, output.to, count);
        write_range(out, held, &output, 0, lines.begin, false);
        for (; lines.begin + i + STEP <= lines.end; i += STEP) {
            prefetch_step(in, next, i);
            /* Loads come first: one that follows a store at the same offset in another page waits
             * for it. */
            vf e[WAYS];
            EACH (j, WAYS)
                e[j] = load_at(in, x, i + j * VL);
            EACH (j, WAYS) {
                const int64_t at = lines.begin + i + j * VL;
                vf_store_as(out, output.to + at * sd_unit_bytes(out),
                            vf_fma(vf_load(held + at), factor, offset), stream);
            }
            hold(&c, log, WAYS, e, shift, held + i, VL);
            sum = vsum_add(sum, add_ways(e));
        }
        write_range(out, held, &output, lines.begin + i, lines.end, stream);
        write_range(out, held, &output, lines.end, count, false);
    }
    for (; i + STEP <= count; i += STEP) {
        prefetch_step(in, next, i);
        sum = vsum_add(sum, hold_step(in, log, &c, shift, x, held, i));
    }
    sum = vsum_add(sum, hold_rest(in, log, &c, shift, x, held, i, count));
    return (sd_partial){max, vf_sum(sum.total)};
}

static sd_partial row_hold(const sd_softmax_math *math, const char *x, int64_t count, float *held,
                           const char *next, const sd_row_output *previous) {
    return WITH_MODE(math, hold_as, math, x, count, held, next, previous);
}

SD_INLINE void write_as(softdot_dtype out, const float *held, int64_t count,
                        const sd_row_output *output, bool stream) {
    const span lines = whole_lines(out, output->to, count);
    write_range(out, held, output, 0, lines.begin, false);
    write_range(out, held, output, lines.begin, lines.end, stream);
    write_range(out, held, output, lines.end, count, false);
}

static void row_write(const sd_softmax_math *math, const float *held, int64_t count,
                      const sd_row_output *output) {
    SD_WITH_FLOAT_TYPE(math->out_type, write_as, held, count, output, math->stream);
}

/* One short row is a chain of latencies: maximum, exp, sum, division. Taking each step for a
 * group of rows lets the chains overlap. */
// NOLINTBEGIN(readability-non-const-parameter): y is written through sd_row_output
SD_INLINE void short_rows_as(softdot_dtype in, softdot_dtype out, bool log,
                             const sd_softmax_math *math, const char *x, int64_t x_stride, char *y,
                             int64_t y_stride, int64_t rows, int64_t length) {
    const exp_constants c = exp_constants_of(math->factors);
    _Alignas(SD_CACHE_LINE) float held[GROUP][SD_SHORT_ROW];
    float max[GROUP], sum[GROUP];
    for (int64_t first = 0; first < rows; first += GROUP) {
        const int64_t group = sd_min(GROUP, rows - first);
        for (int64_t r = 0; r < group; r++)
            max[r] = row_max(in, x + (first + r) * x_stride, length);
        for (int64_t r = 0; r < group; r++) {
            const char *row = x + (first + r) * x_stride;
            const char *next = x + sd_min(first + r + GROUP, rows - 1) * x_stride;
            const vf shift = shift_of(&c, vf_set(max[r]));
            vsum total = vsum_zero();
            int64_t i = 0;
            for (; i + STEP <= length; i += STEP) {
                prefetch_step(in, next, i);
                total = vsum_add(total, hold_step(in, log, &c, shift, row, held[r], i));
            }
            sum[r] =
                vf_sum(vf_add(total.total, hold_rest(in, log, &c, shift, row, held[r], i, length)));
        }
        for (int64_t r = 0; r < group; r++) {
            /* A row that is all -inf sums to 0, and either finish then gives NaN. */
            const sd_row_output output = {y + (first + r) * y_stride,
                                          {log ? 1 : 1 / sum[r], log ? -logf(sum[r]) : 0}};
            write_range(out, held[r], &output, 0, length, false);
        }
    }
}

// NOLINTEND(readability-non-const-parameter)

static void short_rows(const sd_softmax_math *math, const char *x, int64_t x_stride, char *y,
                       int64_t y_stride, int64_t rows, int64_t length) {
    WITH_MODE(math, short_rows_as, math, x, x_stride, y, y_stride, rows, length);
}

/* ---- Backward ---- */

SD_INLINE double sum_as(softdot_dtype in, bool log, const char *y, const char *dy, int64_t count) {
    vsum sum = vsum_zero();
    int64_t i = 0;
    for (; i + STEP <= count; i += STEP) {
        vf term[WAYS];
        EACH (j, WAYS)
            term[j] = gradient_term(log, load_at(in, y, i + j * VL), load_at(in, dy, i + j * VL));
        sum = vsum_add(sum, add_ways(term));
    }
    for (; i < count; i += VL)
        sum = vsum_add(sum, gradient_term(log, load_until(in, y, i, count, 0),
                                          load_until(in, dy, i, count, 0)));
    return vf_sum(sum.total);
}

static double row_sum(const sd_softmax_math *math, const char *y, const char *dy, int64_t count) {
    return math->log ? SD_WITH_FLOAT_TYPE(math->in_type, sum_as, true, y, dy, count)
                     : SD_WITH_FLOAT_TYPE(math->in_type, sum_as, false, y, dy, count);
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
                           int64_t count, float total) {
    char *const at[] = {views[SD_OUT], views[SD_IN], views[SD_GRAD]};
    const char *next_y = at[SD_IN] + ahead[SD_IN], *next_dy = at[SD_GRAD] + ahead[SD_GRAD];
    const vf scale = vf_set(math->factors.scale), sum = vf_set(total);
    const bool stream = math->stream;
    const span lines = stream ? whole_lines(out, at[SD_OUT], count) : (span){0, count};
    gradient_range(in, out, log, at, scale, sum, 0, lines.begin, false);
    int64_t i = lines.begin;
    for (; i + STEP <= lines.end; i += STEP) {
        prefetch_step(in, next_y, i);
        prefetch_step(in, next_dy, i);
        vf dx[WAYS];
        EACH (j, WAYS)
            dx[j] = gradient_of(log, load_at(in, at[SD_IN], i + j * VL),
                                load_at(in, at[SD_GRAD], i + j * VL), sum);
        EACH (j, WAYS)
            vf_store_as(out, at[SD_OUT] + (i + j * VL) * sd_unit_bytes(out), vf_mul(dx[j], scale),
                        stream);
    }
    gradient_range(in, out, log, at, scale, sum, i, lines.end, stream);
    gradient_range(in, out, log, at, scale, sum, lines.end, count, false);
}

static void row_gradient(const sd_softmax_math *math, char *const *at, const int64_t *ahead,
                         int64_t count, float sum) {
    WITH_MODE(math, gradient_as, math, at, ahead, count, sum);
}

static void fence(void) {
    vf_fence();
}

void SD_AT_LEVEL(sd_install_rows)(sd_cpu_kernels *kernels) {
    kernels->lanes = VL;
    kernels->short_rows = short_rows;
    kernels->row_hold = row_hold;
    kernels->row_write = row_write;
    kernels->row_sum = row_sum;
    kernels->row_gradient = row_gradient;
    kernels->fence = fence;
}
