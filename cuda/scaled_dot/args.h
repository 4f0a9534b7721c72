/* What the scaled-dot launchers, which are C, share with the kernels: their arguments and
 * addresses. */
#ifndef SOFTDOT_CUDA_SCALED_DOT_ARGS_H
#define SOFTDOT_CUDA_SCALED_DOT_ARGS_H

#include "cuda/plan.h"
#include "cuda/scaled_dot/scheduler.h"

#ifdef __cplusplus
extern "C" {
#endif

typedef struct sd_epilogue {
    sd_output out;
    int64_t batch_stride[SD_OUTPUT_VIEWS];
    bool packed; /* the neighbours that a thread stores together take one access */
} sd_epilogue;

/* For a kernel that stores `count` neighbours together, along the rows of C or else down its
 * columns. */
static inline sd_epilogue sd_epilogue_of(const sd_dot_problem *p, int count, bool down_columns) {
    const sd_grid c = (down_columns ? sd_output_transposed(&p->out) : p->out).c;
    const int bytes = sd_unit_bytes(c.type);
    const sd_epilogue e = {
        p->out,
        {p->batch.stride[0][SD_C], p->batch.stride[0][SD_C_BIAS]},
        c.column_stride == bytes &&
            sd_rows_aligned(c.data, c.row_stride, &p->batch, SD_C, count * bytes)};
    return e;
}

/* The tokens of the wgmma and streaming kernels; tokens.cu gives the layouts. */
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
    bool interleaved; /* for the wgmma kernels */
    bool packed;
} sd_tokens_args;

/* How the wgmma kernel finds a row's scales; wgmma/scales.cuh explains the words. */
typedef struct sd_scale_words {
    int64_t stride;
    int scales;      /* of a row; for FP8, its steps */
    int float_bytes; /* FP8: of a scale */
    int shift;       /* FP8: log2 of the steps that share a scale */
    bool whole;      /* every word is four neighbouring bytes, on a multiple of four */
} sd_scale_words;

typedef struct sd_wgmma_maps {
    /* Each is a CUtensorMap. The copy engine is slow to make up lines beyond a tensor's end, so
     * the last tokens come in boxes of their own. */
    __attribute__((aligned(64))) uint64_t weights[16], tokens[16], last_tokens[16];
} sd_wgmma_maps;

typedef struct sd_wgmma_args {
    sd_schedule schedule;
    sd_zeros zeros;
    uint32_t items; /* of the schedule */
    int stages, stage_bytes, tokens_at, half_bytes;
    int box_columns, last_box_columns; /* that one copy brings */
    int token_lines;
    int blocks; /* of 32, in a row */
    sd_divisor planes;
    sd_divisor fours;  /* of neighbours, in a tile's line of C */
    bool direct;       /* see sd_cuda_plan */
    bool along_tokens; /* C is contiguous that way, and not along the rows of the weights */
    bool read_once;    /* no other block reads the same weights */
    bool tokens_have_batch;
    sd_scale_words scale_words;
    sd_matrix weights;
    int64_t batch_stride[SD_DOT_VIEWS];
    const float *tensor_scale; /* of the tokens */
    sd_gating gating;
    sd_epilogue epilogue;
} sd_wgmma_args;

typedef struct sd_wgmma_bf16_args {
    __attribute__((aligned(64))) uint64_t map[2][16]; /* a CUtensorMap for each of A and B */
    sd_schedule schedule;
    uint32_t items; /* of the schedule */
    bool paired;    /* two blocks share a tile of the schedule, and its B */
    bool across[2], has_batch[2];
    bool decodes;       /* B, whose blocks run along N */
    bool adds_to_f32;   /* C has that type, and is its own bias */
    sd_fused_loss loss; /* without `parts` if there is none */
    int k;
    sd_zeros zeros;
    sd_matrix b;
    int64_t batch_stride[SD_DOT_VIEWS];
    sd_gating gating;
    sd_epilogue epilogue;
} sd_wgmma_bf16_args;

/* An sd_line_layout, and how a block's threads share it. */
typedef struct sd_lines {
    int64_t stride;
    int pitch, flip;
    sd_divisor pieces;
    sd_divisor together; /* the lines that a block copies at a time */
} sd_lines;

typedef struct sd_stream_args {
    sd_schedule schedule;
    sd_divisor row_warps;
    sd_divisor share; /* the fours of weight rows that a block of a cluster finishes */
    int multipliers;  /* threads; the others copy */
    int chains, stages;
    int blocks;                            /* of 32, in a row */
    int stage_bytes, tokens_at, scales_at; /* in a stage; in shared memory */
    sd_scale_access scale_access;
    int scale_mask;
    int bias_at;      /* in shared memory, or 0 if there is none that all tokens share */
    bool whole_words; /* stored [K, rows]: every line starts on a word */
    bool read_once;
    sd_lines weight_lines, token_lines, scale_lines;
    sd_token_panel panel;
    sd_matrix weights;
    int64_t batch_stride[SD_DOT_VIEWS];
    const float *tensor_scale; /* of the tokens */
    sd_epilogue epilogue;
} sd_stream_args;

typedef struct sd_wgmma_small_args {
    sd_schedule schedule;
    sd_matrix operand[2];
    int blocks; /* of 32, in a row */
    int64_t batch_stride[SD_DOT_VIEWS];
    sd_epilogue epilogue;
} sd_wgmma_small_args;

typedef struct sd_mma_args {
    sd_schedule schedule;
    bool a_packed, b_packed;
    int64_t first_batch;
    sd_epilogue epilogue;
    sd_dot_problem p;
} sd_mma_args;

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

/* Writes cuBLASLt's alpha, from what the panels lack of both tensor scales, and then its beta. */
typedef struct sd_alpha_args {
    const float *tensor_scale[2];
    float *to;
    bool f16; /* the panels are */
} sd_alpha_args;

/* A block's tile. Each warp takes a row of it. */
#define SD_COPY_OUT_ROWS 8
#define SD_COPY_OUT_COLUMNS 256

typedef struct sd_copy_out_args {
    sd_schedule schedule;
    const float *from; /* [batch][rows][pitch] */
    int64_t pitch;
    sd_epilogue epilogue;
} sd_copy_out_args;

const void *sd_mma_kernel(sd_cuda_kernel kernel);
const void *sd_stream_kernel(softdot_dtype weights, bool across, int columns);
const void *sd_wgmma_kernel(softdot_dtype weights, const sd_cuda_plan *plan, bool grouped);
const void *sd_wgmma_fp4_kernel(softdot_dtype weights, const sd_cuda_plan *plan, bool grouped);
const void *sd_wgmma_e4m3_kernel(softdot_dtype weights, const sd_cuda_plan *plan, bool grouped);
const void *sd_wgmma_bf16_kernel(void);
const void *sd_wgmma_small_kernel(const sd_wgmma_small_args *args);
const void *sd_tokens_kernel(bool float_scales);
const void *sd_across_kernel(softdot_dtype dtype);
const void *sd_fold_kernel(softdot_dtype dtype);
const void *sd_alpha_kernel(void);
const void *sd_copy_out_kernel(void);

#ifdef __cplusplus
}
#endif

#endif
