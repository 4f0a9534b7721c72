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
    SD_PHASE_SUM,     /* reproducible: add to each line's limbs, given its maximum */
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

/* For the kernels with extras, and the f64 one. A block's threads are [lines /
 * inner][lanes][inner]; unless lanes * inner fits a warp, lines equals inner. */
typedef struct sd_extras_args {
    sd_softmax_factors factors; /* of sd_remaining_scale */
    float bias_scale;
    float gain2, lowest; /* exp's argument: its factor, and the one whose result is 2^-127 */
    sd_phase phase;
    int lines, lanes, inner, log_inner;
    int log_team; /* of lanes * inner, if that fits a warp; else 10 */
    int segments;
    int from_warps, from_blocks; /* slots of an exchange; the second is 0 without a cluster */
    bool whole_warps;            /* each warp has one line */
    bool overlaid;               /* by a bias or either mask */
    bool tiles_together;         /* blocks go through tiles, and then through segments */
    bool few_lines;              /* below 2^31, so that `extent` serves */
    sd_divisor per_block, extent[SOFTDOT_MAX_RANK - 1];
    /* In the workspace: float2 [line][segment], float2 [line] and uint64_t [line][SD_LIMBS]. */
    void *partials, *totals, *limbs;
    sd_softmax_problem p;
    sd_softmax_extras e;
} sd_extras_args;

/* `packed` says that each whole chunk of a view is contiguous, and aligned for one wide access. */
typedef struct sd_convert_args {
    bool plain_packed, elements_packed;
    bool for_product; /* dequantising leaves out tensor_factors::rest */
    int64_t blocks;
    sd_convert_problem p;
} sd_convert_args;

/* The tensor scales that quantising writes. */
typedef struct sd_measured_args {
    char *data;
    sd_loops loops;
    bool finish; /* each holds the largest magnitude, and becomes the scale; else it is cleared */
} sd_measured_args;

typedef struct sd_packed_args {
    char *plain, *elements;
    uint8_t *scales;
    int64_t stride[SD_SCALES + 1]; /* between rows */
    sd_divisor per_row;            /* chunks */
    uint32_t chunks;
    bool rceil;
} sd_packed_args;

/* The second operand of the fused and streaming kernels; scaled_dot/tokens.cu gives the layouts. */
typedef struct sd_token_panel {
    char *data;
    int64_t batch_stride;
    int tokens, tile_tokens, planes, steps;
} sd_token_panel;

typedef struct sd_tokens_args {
    sd_token_panel panel;
    sd_matrix tokens;
    int64_t batch_stride[SD_OPERAND_VIEWS];
    int64_t k;
    int columns;
    bool in_units; /* for the fused kernel */
    bool packed;
} sd_tokens_args;

/* C, as those kernels see it. */
typedef struct sd_token_output {
    char *data;
    int64_t row_stride, token_stride;
    softdot_dtype type;
    bool packed; /* four neighbours take one store */
} sd_token_output;

typedef struct sd_fused_args {
    __attribute__((aligned(64))) uint64_t weight_map[16]; /* a CUtensorMap */
    sd_token_panel panel;
    const uint8_t *scales;
    int64_t scale_row_stride;
    int stages;
    int rows, blocks; /* of the weights; in a row */
    sd_divisor splits, token_tiles, row_tiles;
    int64_t batch_stride[SD_DOT_VIEWS];
    const float *tensor_scale; /* of the tokens */
    sd_token_output c;
    bool along_tokens; /* C is contiguous that way, and not along the rows of the weights */
    bool read_once;    /* no other block reads the same weights */
} sd_fused_args;

/* An sd_line_layout, and how a block's threads share it. */
typedef struct sd_lines {
    int64_t stride;
    int pitch, flip;
    sd_divisor pieces;
    sd_divisor together; /* the lines that a block copies at a time */
} sd_lines;

typedef struct sd_stream_args {
    sd_divisor splits, token_tiles, row_tiles, groups;
    sd_divisor share; /* the fours of rows that a block of a cluster finishes */
    int multipliers;  /* threads; the others copy */
    int tile_rows, slices, stages;
    int rows, blocks;                      /* of the weights; in a row */
    int stage_bytes, tokens_at, scales_at; /* in a stage; in shared memory */
    sd_scale_access scale_access;
    bool whole_words; /* stored [K, rows]: every line starts on a word */
    bool read_once;
    sd_lines weight_lines, token_lines, scale_lines;
    sd_token_panel panel;
    sd_matrix weights;
    int64_t batch_stride[SD_DOT_VIEWS];
    const float *tensor_scale; /* of the tokens */
    sd_token_output c;
} sd_stream_args;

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
    int64_t batch_stride[SD_OPERAND_VIEWS];
    int64_t rows, k;
    char *to;
    int64_t to_pitch, to_batch_stride;
    float *row_scales; /* FP8 only */
    bool packed;       /* stored [K, rows]: eight rows take one load */
} sd_panel_args;

/* Writes cuBLASLt's alpha, from both operands' tensor_factors::rest, and then its beta. */
typedef struct sd_alpha_args {
    const float *tensor_scale[2];
    float *to;
} sd_alpha_args;

#define SD_COPY_OUT_RUN 256 /* the elements of a row that a warp takes */

typedef struct sd_copy_out_args {
    const float *from; /* [batch][rows][pitch] */
    int64_t pitch;
    unsigned rows;
    int columns;
    sd_divisor runs; /* in a row */
    char *to;
    softdot_dtype type;
    int64_t batch_stride, row_stride, column_stride;
} sd_copy_out_args;

typedef struct sd_dot_args {
    bool a_packed, b_packed;
    bool c_paired; /* even columns of C and their right neighbours take one store */
    int64_t first_batch;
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

/* The probe's limit on threads shows whether its code has Hopper's features. */
#define SD_PROBE_THREADS(hopper) ((hopper) ? 64 : 32)

const void *sd_probe_kernel(void);
const void *sd_rows_kernel(const sd_softmax_problem *p, const sd_cuda_plan *plan);
const void *sd_ragged_kernel(const sd_softmax_problem *p, const sd_cuda_plan *plan);
const void *sd_flat_kernel(const sd_softmax_problem *p, const sd_cuda_plan *plan);
const void *sd_strips_kernel(const sd_softmax_problem *p);
const void *sd_staged_kernel(const sd_softmax_problem *p, sd_phase phase);
const void *sd_columns_kernel(const sd_softmax_problem *p, const sd_cuda_plan *plan);
const void *sd_strided_kernel(const sd_softmax_problem *p, const sd_cuda_plan *plan);
const void *sd_merge_kernel(const sd_softmax_problem *p);
const void *sd_extras_kernel(const sd_extras_args *args, const sd_cuda_plan *plan, bool edges);
const void *sd_totals_kernel(void);
const void *sd_f64_kernel(void);
const void *sd_quantize_kernel(void);
const void *sd_dequantize_kernel(void);
const void *sd_amax_kernel(void);
const void *sd_measured_kernel(void);
const void *sd_packed_kernel(bool quantize, softdot_dtype plain, softdot_dtype dtype);
const void *sd_mma_kernel(sd_cuda_kernel kernel);
const void *sd_wgmma_kernel(softdot_dtype weights, int columns);
const void *sd_stream_kernel(softdot_dtype weights, bool across, int columns);
const void *sd_alpha_kernel(void);
const void *sd_copy_out_kernel(void);
const void *sd_small_kernel(void);
const void *sd_tokens_kernel(void);
const void *sd_across_kernel(softdot_dtype dtype);
const void *sd_fold_kernel(softdot_dtype dtype);

#ifdef __cplusplus
}
#endif

#endif
