/* Problems: what a call has become once its arguments are checked. A problem's output is never
 * empty, its strides are in bytes, and no offset within it overflows. */
#ifndef SOFTDOT_BACKENDS_PROBLEM_H
#define SOFTDOT_BACKENDS_PROBLEM_H

#include "backends/storage.h"

#define SD_MAX_VIEWS 7

/* The axes that an operation merely repeats over, with each view's strides. Axes of length 1 are
 * gone and neighbours are merged where every view allows; the last axis moves least through the
 * output. There is always at least one axis. */
typedef struct sd_loops {
    int rank;
    int64_t count; /* the product of the extents */
    int64_t extent[SOFTDOT_MAX_RANK - 1];
    int64_t stride[SOFTDOT_MAX_RANK - 1][SD_MAX_VIEWS];
} sd_loops;

/* The offsets of the first `views` views at step `index` of the loops. */
SD_INLINE void sd_loop_offsets(const sd_loops *loops, int64_t index, int views, int64_t *offset) {
    for (int v = 0; v < views; v++)
        offset[v] = 0;
#ifdef __CUDA_ARCH__
#pragma unroll 1
#endif
    for (int d = loops->rank - 1; d > 0; d--) {
        const int64_t rest = index / loops->extent[d];
        for (int v = 0; v < views; v++)
            offset[v] += (index - rest * loops->extent[d]) * loops->stride[d][v];
        index = rest;
    }
    for (int v = 0; v < views; v++)
        offset[v] += index * loops->stride[0][v];
}

/* Whether a view's first element, at every step of the loops, is on a multiple of `bytes`. */
SD_INLINE bool sd_loops_aligned(const sd_loops *loops, int view, const void *data, int bytes) {
    uintptr_t bits = (uintptr_t)data;
    for (int d = 0; d < loops->rank; d++)
        bits |= (uintptr_t)loops->stride[d][view];
    return bits % (uintptr_t)bytes == 0;
}

/* ---- Softmax ---- */

/* SD_IN is x, or y going backward. Going forward SD_GRAD repeats SD_IN, so that code which asks
 * about the layout of every view needs no special case. */
enum { SD_OUT, SD_IN, SD_GRAD, SD_SOFTMAX_VIEWS };

typedef struct sd_softmax_problem {
    char *data[SD_SOFTMAX_VIEWS];
    softdot_dtype in_type, out_type;
    bool backward, log;
    double scale;
    int64_t length;                 /* of a line: the elements that are normalised together */
    int64_t step[SD_SOFTMAX_VIEWS]; /* between neighbours in a line */
    sd_loops lines;
} sd_softmax_problem;

SD_INLINE int sd_softmax_bytes(const sd_softmax_problem *p, int view) {
    return sd_unit_bytes(view == SD_OUT ? p->out_type : p->in_type);
}

/* Whether these strides, one a view, each lead to the very next element. */
SD_INLINE bool sd_softmax_adjacent(const sd_softmax_problem *p, const int64_t *stride) {
    for (int v = 0; v < SD_SOFTMAX_VIEWS; v++)
        if (stride[v] != sd_softmax_bytes(p, v))
            return false;
    return true;
}

/* The f32 kernels fold the scale into constants, which needs room in the exponent. */
SD_INLINE bool sd_scale_is_extreme(double scale) {
    return scale < 0x1p-60 || scale > 0x1p60;
}

/* Going backward, each product that underflows f32 loses up to 2^-150 before the scale multiplies
 * it. Together those losses must stay below 2^-126. */
SD_INLINE bool sd_scale_magnifies_underflow(const sd_softmax_problem *p) {
    return p->backward && p->scale > 1 && p->scale * (double)(p->log ? 2 : p->length + 1) > 0x1p24;
}

SD_INLINE bool sd_softmax_needs_f64(const sd_softmax_problem *p) {
    return p->in_type == SOFTDOT_F64 || sd_scale_is_extreme(p->scale) ||
           sd_scale_magnifies_underflow(p);
}

#define SD_LOG2E 0x1.71547652b82fep0

/* scale * (x - max) is computed as (x * shrink - max * shrink) * gain. The maximum is subtracted
 * before any product rounds. With a scale below 1, shrink is 1/2: x - max could overflow although
 * the result is finite. */
typedef struct sd_softmax_factors {
    float shrink, gain;
    float gain2; /* gain * log2(e), for exp2 */
    float scale;
} sd_softmax_factors;

SD_INLINE sd_softmax_factors sd_softmax_factors_of(double scale) {
    const double shrink = scale < 1 ? 0.5 : 1;
    const sd_softmax_factors factors = {(float)shrink, (float)(scale / shrink),
                                        (float)(scale / shrink * SD_LOG2E), (float)scale};
    return factors;
}

/* The same in double precision. */
SD_INLINE double sd_softmax_distance(double x, double max, double scale) {
    return scale < 1 ? (x / 2 - max / 2) * (2 * scale) : (x - max) * scale;
}

/* Of lines that are cut into slices, a call either measures a slice or finishes it. */
typedef enum sd_stage { SD_WHOLE, SD_MEASURE, SD_FINISH } sd_stage;

/* SD_KEPT has no memory: its offset is the number of elements that a line has more than the first
 * under the causal mask. */
enum { SD_BIAS, SD_MASK, SD_MAXIMA, SD_SUMS, SD_KEPT, SD_EXTRA_VIEWS };

/* What a softmax may have beyond its problem. While measuring, the problem's SD_OUT repeats SD_IN
 * and is not written, and its lines may be empty. */
typedef struct sd_softmax_extras {
    char *data[SD_EXTRA_VIEWS]; /* NULL for a view that is absent */
    int64_t step[SD_EXTRA_VIEWS];
    sd_loops lines; /* with the extents of the problem's */
    softdot_dtype bias_type;
    bool causal, zero_empty, reproducible;
    int64_t first_kept; /* elements of the first line under the causal mask; may be negative */
    sd_stage stage;
    int64_t slices; /* the length of the statistics */
} sd_softmax_extras;

/* The scale that is left for the exp: a bias is added to values that are already scaled. */
SD_INLINE double sd_remaining_scale(const sd_softmax_problem *p, const sd_softmax_extras *e) {
    return e->data[SD_BIAS] ? 1 : p->scale;
}

/* The longest reproducible line: the parts of its fixed-point sum are exact in a double. */
#define SD_REPRODUCIBLE_LENGTH (INT64_C(1) << 30)

/* ---- Block-scaled operations ---- */

/* Rows of k elements, with a scale for each block. */
typedef struct sd_matrix {
    char *data;
    uint8_t *scales; /* NULL if there are none */
    softdot_dtype type;
    int64_t row_stride, unit_stride; /* a unit is an element, or a byte of a packed type */
    int64_t scale_row_stride, scale_stride;
    bool swizzled;       /* scale_row_stride then leads to the next band */
    float *tensor_scale; /* NULL for 1 */
} sd_matrix;

/* An operand's views are neighbours, in this order: elements, scales, tensor scale. */
#define SD_OPERAND_VIEWS 3

SD_INLINE sd_matrix sd_matrix_at(const sd_matrix *m, const int64_t *offset) {
    sd_matrix moved = *m;
    moved.data += offset[0];
    if (moved.scales)
        moved.scales += offset[1];
    if (moved.tensor_scale)
        moved.tensor_scale = (float *)((char *)moved.tensor_scale + offset[2]);
    return moved;
}

/* Whether it is anything but plain MX or floats. */
SD_INLINE bool sd_is_stored(const sd_matrix *m) {
    return m->swizzled || sd_is_other_storage(m->type);
}

/* From `scales` to the first of a row's, and from there to one of its others. */
SD_INLINE int64_t sd_scale_row_offset(const sd_matrix *m, int64_t row) {
    return m->swizzled ? row / SD_BAND_ROWS * m->scale_row_stride +
                             sd_swizzle((uint64_t)row, 0) * m->scale_stride
                       : row * m->scale_row_stride;
}

SD_INLINE int64_t sd_scale_column_offset(const sd_matrix *m, int64_t column) {
    return (m->swizzled ? sd_swizzle(0, (uint64_t)column) : column) * m->scale_stride;
}

/* SD_ROW has no memory. If the scales are swizzled, its offset is the row's index in its matrix,
 * and that of SD_SCALES leads to the start of that matrix. */
enum { SD_PLAIN, SD_ELEMENTS, SD_SCALES, SD_TENSOR_SCALE, SD_ROW, SD_CONVERT_VIEWS };

/* Quantise or dequantise. Rows are the steps of `rows`, so q.row_stride is unused. */
typedef struct sd_convert_problem {
    char *plain;
    softdot_dtype plain_type;
    int64_t plain_stride;
    sd_matrix q;
    int64_t k;
    sd_loops rows;
    bool rceil;
    int64_t matrix_rows;
    const sd_loops *measured; /* over the tensor scales that quantising writes, or NULL */
} sd_convert_problem;

enum {
    SD_C,
    SD_A,
    SD_A_SCALES,
    SD_A_TENSOR_SCALE,
    SD_B,
    SD_B_SCALES,
    SD_B_TENSOR_SCALE,
    SD_DOT_VIEWS
};

typedef struct sd_dot_problem {
    sd_matrix a, b;
    char *c;
    softdot_dtype c_type;
    int64_t c_row_stride, c_column_stride;
    int64_t m, n, k; /* k may be 0, and the operands' pointers are then NULL */
    sd_loops batch;
    bool fast;
} sd_dot_problem;

typedef enum sd_operation { SD_SOFTMAX, SD_QUANTIZE, SD_DEQUANTIZE, SD_SCALED_DOT } sd_operation;

typedef struct sd_problem {
    sd_operation operation;
    union {
        sd_softmax_problem softmax;
        sd_convert_problem convert;
        sd_dot_problem dot;
    };
    const sd_softmax_extras *extras; /* NULL if there are none */
} sd_problem;

#endif
