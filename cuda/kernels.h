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

/* The statistics of a split: float2 data[line * line_stride + i * step], for i below count. */
typedef struct sd_partials {
    void *data;
    int64_t line_stride, step;
    int count;
} sd_partials;

typedef struct sd_softmax_args {
    sd_softmax_factors factors;
    uint32_t zero; /* see pack::forget */
    sd_phase phase;
    sd_divisor per_block, per_thread; /* take a block's and a thread's index apart */
    /* A short cut through p.lines, if it has at most two axes and fewer than 2^31 lines. */
    bool two_loops;
    sd_divisor per_line;
    int64_t outer_stride[SD_SOFTMAX_VIEWS], inner_stride[SD_SOFTMAX_VIEWS];
    /* Tiles: log2 of the lanes that merge one line's partials, from a block's lanes and from
     * blocks. */
    int log_group_of_lanes, log_group_of_blocks;
    sd_cuda_plan plan;

    /* Kernels that stage tiles in shared memory. */
    int64_t slab_lines;
    sd_divisor per_slab; /* tiles */
    sd_divisor per_lines, per_lanes;
    sd_staging staging;

    sd_partials partials;
    void *merged; /* float2 [line]: the merge kernel's output */
    sd_softmax_problem p;
} sd_softmax_args;

/* What plain rows need of the above, under the same names. Large arguments delay some launches by
 * a microsecond, which the smallest calls would feel. */
typedef struct sd_plain_rows_args {
    sd_softmax_factors factors;
    uint32_t zero;
    sd_divisor per_block, per_thread;
    struct {
        int lines, lanes, segments, span;
    } plan;
    struct {
        int length;
        struct {
            int count;
        } lines;
        bool log;
        char *data[SD_SOFTMAX_VIEWS];
    } p;
    int64_t stride[SD_SOFTMAX_VIEWS];
} sd_plain_rows_args;

/* `packed` says that each whole chunk of a view is contiguous, and aligned for one wide access. */
typedef struct sd_convert_args {
    bool plain_packed, elements_packed;
    sd_convert_problem p;
} sd_convert_args;

typedef struct sd_packed_args {
    char *plain, *elements;
    uint8_t *scales;
    int64_t stride[SD_CONVERT_VIEWS]; /* between rows */
    sd_divisor per_row;               /* chunks */
    uint32_t chunks;
    bool rceil;
} sd_packed_args;

/* The fused kernel's second operand; scaled_dot/tokens.cu gives the layout. */
typedef struct sd_token_panel {
    char *data;
    int64_t batch_stride;
    int tokens, tile_tokens, planes, steps;
} sd_token_panel;

typedef struct sd_tokens_args {
    sd_token_panel panel;
    sd_matrix tokens;
    int64_t batch_stride[2]; /* of elements and of scales */
    int64_t k;
    int columns;
    softdot_dtype weight_type;
    bool packed;
} sd_tokens_args;

typedef struct sd_fused_args {
    __attribute__((aligned(64))) uint64_t weight_map[16]; /* a CUtensorMap */
    sd_token_panel panel;
    const uint8_t *scales;
    int64_t scale_row_stride;
    int stages;
    int rows, blocks; /* of the weights; in a row */
    sd_divisor splits, token_tiles, row_tiles;
    int64_t batch_stride[SD_DOT_VIEWS];
    char *c;
    softdot_dtype c_type;
    int64_t c_row_stride, c_token_stride;
    bool along_tokens; /* C is contiguous that way, and not along the rows of the weights */
    bool c_packed;     /* four neighbours take one store */
} sd_fused_args;

typedef struct sd_small_args {
    sd_matrix operand[2];
    int rows[2], blocks; /* of A and B; in a row */
    int64_t batch_stride[SD_DOT_VIEWS];
    char *c;
    softdot_dtype c_type;
    int64_t c_row_stride, c_column_stride;
    bool c_paired; /* every even column and its right neighbour take one store */
} sd_small_args;

/* An operand on its way to cuBLASLt. */
typedef struct sd_panel_args {
    sd_matrix from;
    int64_t batch_stride[2];
    int64_t rows, k;
    char *to;
    int64_t to_pitch, to_batch_stride;
    float *row_scales; /* FP8 only */
    bool packed;       /* stored [K, rows]: eight rows take one load */
} sd_panel_args;

typedef struct sd_dot_args {
    bool a_packed, b_packed;
    bool c_paired; /* even columns of C and their right neighbours take one store */
    sd_dot_problem p;
} sd_dot_args;

/* The alignment that `packed` asks of a type's chunks. */
SD_INLINE int sd_chunk_alignment(int bits) {
    return bits == 6 ? 2 : bits > 16 ? 16 : bits;
}

SD_INLINE bool sd_is_packed(const sd_matrix *m, const sd_loops *loops, int view) {
    return m->unit_stride == sd_unit_bytes(m->type) &&
           sd_rows_aligned(m->data, m->row_stride, loops, view,
                           sd_chunk_alignment(sd_dtype_bits(m->type)));
}

#define SD_MERGE_THREADS 512

const void *sd_rows_kernel(const sd_softmax_problem *p, const sd_cuda_plan *plan);
const void *sd_ragged_kernel(const sd_softmax_problem *p, const sd_cuda_plan *plan);
const void *sd_flat_kernel(const sd_softmax_problem *p, const sd_cuda_plan *plan);
const void *sd_strips_kernel(const sd_softmax_problem *p);
const void *sd_staged_kernel(const sd_softmax_problem *p, sd_phase phase);
const void *sd_columns_kernel(const sd_softmax_problem *p, const sd_cuda_plan *plan);
const void *sd_strided_kernel(const sd_softmax_problem *p, const sd_cuda_plan *plan);
const void *sd_merge_kernel(const sd_softmax_problem *p);
const void *sd_f64_kernel(void);
const void *sd_quantize_kernel(void);
const void *sd_dequantize_kernel(void);
const void *sd_packed_kernel(bool quantize, softdot_dtype plain, softdot_dtype dtype);
const void *sd_mma_kernel(sd_cuda_kernel kernel);
const void *sd_wgmma_kernel(softdot_dtype weights, int columns);
const void *sd_small_kernel(void);
const void *sd_tokens_kernel(void);
const void *sd_across_kernel(softdot_dtype dtype);
const void *sd_fold_kernel(softdot_dtype dtype);

#ifdef __cplusplus
}
#endif

#endif
