/* What the launcher, which is C, shares with the kernels: their arguments and their addresses. */
#ifndef SOFTDOT_CUDA_KERNELS_H
#define SOFTDOT_CUDA_KERNELS_H

#include "cuda/plan.h"

#ifdef __cplusplus
extern "C" {
#endif

typedef enum sd_phase {
    SD_PHASE_BOTH,    /* lines stay in registers throughout */
    SD_PHASE_MEASURE, /* write each segment's statistics to `partials` */
    SD_PHASE_FINISH   /* merge the statistics in `partials`, and write the output */
} sd_phase;

/* n / divisor is ((n * multiplier >> 32) + n) >> shift, for n below 2^31. */
typedef struct sd_divisor {
    uint32_t divisor, multiplier, shift;
} sd_divisor;

typedef struct sd_softmax_args {
    sd_softmax_factors factors;
    sd_phase phase;
    sd_divisor per_block, per_thread; /* take a block's and a thread's index apart */
    /* A short cut through p.lines, if it has at most two axes and fewer than 2^31 lines. */
    bool two_loops;
    sd_divisor per_line;
    int64_t outer_stride[SD_SOFTMAX_VIEWS], inner_stride[SD_SOFTMAX_VIEWS];

    int64_t partial_count; /* for each line */
    void *partials;        /* float2 [line][partial_count] */
    void *merged;          /* float2 [line]: the merge kernel's output */
    sd_cuda_plan plan;
    sd_softmax_problem p;
} sd_softmax_args;

/* `packed` says that each whole chunk of a view is contiguous, and aligned for one wide access. */
typedef struct sd_convert_args {
    bool plain_packed, elements_packed;
    sd_convert_problem p;
} sd_convert_args;

typedef struct sd_dot_args {
    bool a_packed, b_packed;
    bool c_paired; /* even columns of C and their right neighbours take one store */
    sd_dot_problem p;
} sd_dot_args;

/* The alignment that `packed` asks of a type's chunks. */
SD_INLINE int sd_chunk_alignment(int bits) {
    return bits == 6 ? 2 : bits > 16 ? 16 : bits;
}

#define SD_MERGE_THREADS 256

const void *sd_rows_kernel(const sd_softmax_problem *p, const sd_cuda_plan *plan);
const void *sd_ragged_kernel(const sd_softmax_problem *p, const sd_cuda_plan *plan);
const void *sd_flat_kernel(const sd_softmax_problem *p, const sd_cuda_plan *plan);
const void *sd_columns_kernel(const sd_softmax_problem *p, const sd_cuda_plan *plan);
const void *sd_strided_kernel(const sd_softmax_problem *p, const sd_cuda_plan *plan);
const void *sd_merge_kernel(const sd_softmax_problem *p);
const void *sd_f64_kernel(void);
const void *sd_quantize_kernel(void);
const void *sd_dequantize_kernel(void);
const void *sd_mma_kernel(sd_cuda_kernel kernel);

#ifdef __cplusplus
}
#endif

#endif
