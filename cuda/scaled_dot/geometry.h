/* What the scaled-dot planner and launcher both work out from a problem. Which way to take is
 * plan.c's business. */
#ifndef SOFTDOT_CUDA_SCALED_DOT_GEOMETRY_H
#define SOFTDOT_CUDA_SCALED_DOT_GEOMETRY_H

#include "cuda/plan.h"

#define SD_MIB (INT64_C(1) << 20)
#define SD_BLAS_WORKSPACE (32 * SD_MIB)
#define SD_ALPHA_BYTES 256 /* follow it, and the panels follow them */

/* The bytes of panels in a workspace, which with cuBLASLt's own stays under 512 MiB. It is kept
 * within 128 MiB in a chain, and without pools, where each stream and graph holds on to its own. */
static inline int64_t sd_panel_budget(const sd_gpu *gpu, const sd_dot_problem *p) {
    return (gpu->pools && !p->in_chain ? 448 : 91) * SD_MIB;
}

/* Where the next piece begins: a step of the batch loops, and a row and column of C. */
typedef struct sd_piece_cursor {
    int64_t batch, row, column;
} sd_piece_cursor;

/* Gives a plan's pieces in turn, from a zeroed cursor. False after the last. */
bool sd_next_piece(const sd_dot_problem *p, const sd_cuda_plan *plan, sd_piece_cursor *at,
                   sd_dot_problem *piece);

/* The same product with A and B exchanged, and C transposed. */
sd_dot_problem sd_dot_swapped(const sd_dot_problem *p);

/* How an operand reaches cuBLASLt. */
typedef struct sd_panel_layout {
    bool in_place;        /* it has the panel's type already */
    bool across;          /* stored [K, rows] */
    int64_t pitch, bytes; /* in bytes; of one matrix, or 0 if in place */
} sd_panel_layout;

/* `view` is SD_A or SD_B, and the panel has `rows` of its rows. */
sd_panel_layout sd_panel_layout_of(const sd_dot_problem *p, int view, int64_t rows,
                                   softdot_dtype type);

static inline softdot_dtype sd_panel_type(sd_cuda_kernel kernel) {
    return kernel == SD_CUDA_DOT_CUBLAS_FP8   ? SOFTDOT_E4M3
           : kernel == SD_CUDA_DOT_CUBLAS_F16 ? SOFTDOT_F16
           : kernel == SD_CUDA_DOT_CUBLAS_F32 ? SOFTDOT_F32
                                              : SOFTDOT_BF16;
}

/* The f32 matrix that cuBLASLt writes where it cannot write C. */
static inline int64_t sd_staged_pitch(int64_t n) {
    return sd_round_up(n, 64) * (int64_t)sizeof(float);
}

/* The matrices of an operand in `count` steps of the last batch loop. */
static inline int64_t sd_distinct_matrices(const sd_dot_problem *p, int view, int64_t count) {
    const int64_t *stride = p->batch.stride[p->batch.rank - 1];
    return stride[view] || stride[view + 1] || stride[view + 2] ? count : 1;
}

static inline const sd_matrix *sd_operand_of(const sd_dot_problem *p, int view) {
    return view == SD_A ? &p->a : &p->b;
}

static inline int64_t sd_last_extent(const sd_dot_problem *p) {
    return p->batch.extent[p->batch.rank - 1];
}

static inline int64_t sd_piece_count(const sd_dot_problem *p, const sd_cuda_plan *plan) {
    return p->batch.count / sd_last_extent(p) * sd_ceil_div(sd_last_extent(p), plan->piece.batch) *
           sd_ceil_div(p->m, plan->piece.m) * sd_ceil_div(p->n, plan->piece.n);
}

/* The rows and columns of an mma kernel's tile. */
int sd_mma_rows(sd_cuda_kernel kernel);
int sd_mma_columns(sd_cuda_kernel kernel);

/* The least multiple of `unit` that cuts `whole` into as few parts as `most` does. */
static inline int64_t sd_even_part(int64_t whole, int64_t most, int64_t unit) {
    const int64_t parts = sd_ceil_div(whole, sd_max(most / unit, 1) * unit);
    return sd_min(sd_round_up(sd_ceil_div(whole, parts), unit), whole);
}

/* Whether an operand is bf16 with no scales, in aligned rows along K. */
bool sd_is_plain_bf16(const sd_dot_problem *p, int view);

/* ---- The wgmma and streaming kernels, for which A is the tokens and B the weights ---- */

static inline int sd_tile_tokens(const sd_dot_problem *p, const sd_cuda_plan *plan) {
    return plan->panel_columns / sd_planes_in(&p->a);
}

/* What the epilogue needs of A's tensor scale. Three planes hold all of it. */
static inline const float *sd_scale_of_tokens(const sd_dot_problem *p) {
    return sd_has_float_scales(&p->a) ? NULL : p->a.tensor_scale;
}

/* A piece starts on a multiple of this many rows, so that it has its own scales. */
int64_t sd_grain_of(const sd_matrix *m, int64_t rows, int64_t wanted);

/* Sets a plan's pieces, blocks and workspace, unless its tokens do not fit. */
void sd_cut_into_pieces(const sd_gpu *gpu, const sd_dot_problem *p, int64_t tile_rows,
                        bool needs_panel, sd_cuda_plan *plan);

/* Whether the copy engine can bring an operand that lies along K, or else `across` it, and whether
 * it can bring the gates and ups of B in turn. */
bool sd_can_map(const sd_dot_problem *p, int view, bool across);
bool sd_can_map_halves(const sd_dot_problem *p);

/* Whether the kernel can read the weights. */
bool sd_suits_wgmma(const sd_dot_problem *p);
bool sd_suits_wgmma_bf16(const sd_dot_problem *p);
bool sd_suits_stream(const sd_dot_problem *p);

#define SD_BAND_BYTES (16 * SD_MIB) /* of tokens, which stay in L2 while the weights go by */

/* The row tiles of a band. With groups, bands of one keep the tiles that exist together. */
static inline int64_t sd_band_of(const sd_dot_problem *p, const sd_cuda_plan *plan) {
    return p->groups.bounds ? 1 : sd_max(SD_BAND_BYTES / (2 * p->k * plan->panel_columns), 1);
}

bool sd_wgmma_may_shorten(const sd_dot_problem *p);

/* If the last wave of tiles would leave multiprocessors idle, the weights can be cut into more
 * tiles, of which this many are shorter. There are `down` tiles of tokens. */
int64_t sd_short_tiles(const sd_gpu *gpu, int64_t down, int64_t n, int weight_rows);

/* If the last wave would be nearly empty, its weights can be a tail: a second launch, which splits
 * their K over the whole GPU. Gives the rows before the tail, or 0 if there can be none. */
int64_t sd_rows_before_tail(const sd_gpu *gpu, const sd_dot_problem *p, int columns,
                            int weight_rows);
void sd_add_tail(sd_cuda_plan *plan, int64_t rows_before, int weight_rows, int splits);

/* Whether the wgmma kernel needs no panel of the tokens, and whether C suits its direct stores. */
bool sd_wgmma_reads_in_place(const sd_dot_problem *p);
bool sd_wgmma_can_store_directly(const sd_dot_problem *p);

/* Whether a short version of the kernel takes tiles of this width. */
bool sd_wgmma_is_plain(const sd_dot_problem *p, int columns);

int sd_wgmma_stage_bytes(const sd_dot_problem *p, int columns, int weight_rows);

/* Runs of bytes, `stride` apart in global memory and `pitch` apart in shared memory. */
typedef struct sd_line_layout {
    int64_t stride;
    int pitch, pieces; /* of 16 bytes, that cover one */
    int flip;          /* odd lines have these bits of their offsets inverted */
} sd_line_layout;

typedef struct sd_stream_layout {
    bool across; /* the weights are stored [K, rows] */
    sd_line_layout weights, tokens, scales;
    int tokens_at, stage_bytes, scale_bytes;
    int scale_mask; /* of the columns of scales, which go round in a ring unless it is all ones */
} sd_stream_layout;

/* Whether a stage holds the rows of weights back to back. */
bool sd_streams_densely(const sd_matrix *m);

/* Whether a block reads the bias while it waits for its first stage. */
static inline bool sd_keeps_bias(const sd_dot_problem *p) {
    return p->out.bias.data && p->out.bias.row_stride == 0;
}

sd_stream_layout sd_stream_layout_of(const sd_dot_problem *p, const sd_cuda_plan *plan);

/* ---- From a choice of sizes to a plan. One that cannot be made has no blocks. ---- */

static inline int sd_stream_copiers(int multipliers) {
    return multipliers > SD_STREAM_WARPS - 4 ? 2 : 4;
}

sd_cuda_plan sd_mma_geometry(const sd_gpu *gpu, const sd_dot_problem *p);
sd_cuda_plan sd_wgmma_small_geometry(const sd_dot_problem *p);
sd_cuda_plan sd_stream_geometry(const sd_gpu *gpu, const sd_dot_problem *p, int columns,
                                int row_warps, sd_k_order order);
sd_cuda_plan sd_wgmma_geometry(const sd_gpu *gpu, const sd_dot_problem *p, int columns,
                               int weight_rows, int splits);
sd_cuda_plan sd_wgmma_bf16_geometry(const sd_gpu *gpu, const sd_dot_problem *p);
sd_cuda_plan sd_cublas_geometry(const sd_gpu *gpu, const sd_dot_problem *p, bool fp8);

#endif
