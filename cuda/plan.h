/* The planner: a pure function from a problem and a GPU's description to a launch. It needs no
 * CUDA header, and is built and tested everywhere. */
#ifndef SOFTDOT_CUDA_PLAN_H
#define SOFTDOT_CUDA_PLAN_H

#include "backends/problem.h"
#include "backends/softmax/finish.h"

#ifdef __cplusplus
extern "C" {
#endif

#define SD_WARP 32
#define SD_STATIC_SHARED 1024 /* bytes that a kernel may declare, besides those of its plan */

/* What cuBLASLt can be asked for: nothing, products of floats, or also FP8 ones with a scale a row.
 */
typedef enum sd_library { SD_LIBRARY_NONE, SD_LIBRARY_BF16, SD_LIBRARY_FP8 } sd_library;

#define SD_LARGEST_CLUSTER 16 /* blocks */

/* What one CUDA context offers, which in a green context is a part of the GPU. */
typedef struct sd_gpu {
    int arch; /* 90 if the loaded code has Hopper's features and they may be used, else 80 */
    int multiprocessors;
    int max_cluster;  /* blocks; 1 without clusters */
    int shared_bytes; /* the most that a block may have */
    sd_library library;
    int generation; /* the major number of the compute capability */
    bool pools;     /* scratch can be allocated in stream order */
} sd_gpu;

/* Each kernel's name in a plan, and its file, follow from its name here. */
typedef enum sd_cuda_kernel {
    SD_CUDA_SOFTMAX_ROWS,     /* contiguous lines that are aligned, in registers */
    SD_CUDA_SOFTMAX_RAGGED,   /* the same for any contiguous lines */
    SD_CUDA_SOFTMAX_SWEEP,    /* long ones for the loss */
    SD_CUDA_SOFTMAX_FLAT,     /* short lines of a dense tensor, through shared memory */
    SD_CUDA_SOFTMAX_COLUMNS4, /* neighbouring lines in registers, four to a thread */
    SD_CUDA_SOFTMAX_COLUMNS1, /* the same with one to a thread */
    SD_CUDA_SOFTMAX_STRIPS,   /* short neighbouring lines at any alignment, through shared memory */
    SD_CUDA_SOFTMAX_STAGED,   /* long ones */
    SD_CUDA_SOFTMAX_ANY_STRIDES, /* whatever the others decline */
    SD_CUDA_SOFTMAX_F64,
    SD_CUDA_LOSS_ROWS,
    SD_CUDA_SAMPLE,
    SD_CUDA_TOP_K,
    SD_CUDA_GLUE,
    SD_CUDA_QUANTIZE,
    SD_CUDA_DEQUANTIZE,
    SD_CUDA_QUANTIZE_PACKED,
    SD_CUDA_DEQUANTIZE_PACKED,
    SD_CUDA_FP8_QUANTIZE,
    SD_CUDA_DOT_MMA_16X64, /* mma.sync, for any strides */
    SD_CUDA_DOT_MMA_64X64,
    SD_CUDA_DOT_MMA_128X64,
    SD_CUDA_DOT_MMA_PLANES,  /* f16 or f32 operands, each as a sum of bf16 planes */
    SD_CUDA_DOT_MMA_STORED,  /* the same for any storage */
    SD_CUDA_DOT_STREAM,      /* mma.sync, for few tokens */
    SD_CUDA_DOT_WGMMA_SMALL, /* wgmma in one launch, decoding both operands to shared memory */
    SD_CUDA_DOT_WGMMA,       /* wgmma, decoding the weights in registers */
    SD_CUDA_DOT_WGMMA_BF16,  /* wgmma on tiles of bf16 in shared memory */
    SD_CUDA_DOT_CUBLAS_BF16, /* panels of that type, and cuBLASLt */
    SD_CUDA_DOT_CUBLAS_F16,
    SD_CUDA_DOT_CUBLAS_F32,
    SD_CUDA_DOT_CUBLAS_FP8,
    SD_CUDA_KERNELS
} sd_cuda_kernel;

/* Who holds a line between its sum and its output. */
typedef enum sd_cuda_scope {
    SD_SCOPE_WARP,
    SD_SCOPE_BLOCK,
    SD_SCOPE_CLUSTER,
    SD_SCOPE_SPLIT, /* nobody: one launch measures each segment, and another reads it again */
} sd_cuda_scope;

/* The staged kernel's view of a tile, in elements; softmax/columns/pane.cuh explains it. */
typedef struct sd_pane {
    bool run;
    bool cuts_sectors; /* in place, where a halo would read what a neighbour writes */
    uint8_t lags[2];   /* bit v: input v does not share the alignment of SD_OUT, or of SD_IN */
    int across;        /* threads along a row, or along a run */
    int grain;         /* rows start a multiple of this apart within their sectors */
    int halo, phase_step, table_pitch;
    int running_at, table_at; /* bytes into shared memory */
} sd_pane;

/* How the streaming kernel reads scales. */
typedef enum sd_scale_access {
    SD_SCALES_IN_LINES,
    SD_SCALES_IN_FOURS, /* four of a row are an aligned word, or FP8's are f32 */
    SD_SCALES_SINGLY
} sd_scale_access;

typedef enum sd_dot_route {
    SD_ROUTE_MMA,
    SD_ROUTE_STREAM,
    SD_ROUTE_WGMMA_SMALL,
    SD_ROUTE_WGMMA,
    SD_ROUTE_WGMMA_BF16,
    SD_ROUTE_CUBLAS
} sd_dot_route;

/* The order in which an element's products are added. Plans that share it give a row of C the same
 * bits, whatever their tiles; only cuBLASLt makes choices of its own. */
typedef struct sd_k_order {
    sd_dot_route route; /* settles the order within a step of K */
    int splits;         /* runs of steps, each summed by one block of a cluster */
    int chains;         /* sums that take turns at a run's steps, each in its own warp */
    bool swapped;       /* A and B have changed places */
} sd_k_order;

typedef struct sd_cuda_plan {
    sd_cuda_kernel kernel;
    int64_t blocks;
    int threads, shared_bytes;
    int64_t workspace_bytes;

    /* Softmax. A block takes one segment of each of `lines` lines, with `lanes` threads along it.
     */
    sd_cuda_scope scope;
    bool options;  /* the kernel takes them, and holds its elements as floats */
    bool in_place; /* flat kernel: in shared memory, the output replaces the first input */
    int records;   /* of lines with options, in a block */
    int registers; /* that a thread fills from each input */
    int lines, lanes;
    int inner; /* flat and any-strides kernels: lines that interleave */
    int64_t segments;
    int64_t span;  /* of a segment: 16-byte packs for the row kernel, else elements */
    int skew;      /* row kernel: a mask; packs are numbered from a multiple of 16 * (skew + 1) */
    int depth;     /* columns: the elements of each line that a block holds at a time */
    int64_t reach; /* columns: the length that segments cover, with any slack for alignment */
    int packs;     /* staged kernel: that a thread holds of each input */
    sd_pane pane;
    int owned;     /* a cluster's block merges this many lines for all; 0 if each merges all */
    bool premerge; /* split: a launch between the two merges each line's segments */

    bool plain; /* the row, column and wgmma kernels have short versions for usual problems */

    /* The sampler, whose rows also have `segments`. */
    int run;        /* a thread's classes */
    bool holds_row; /* in shared memory */

    /* Scaled dot. */
    sd_k_order order;
    struct {
        int64_t batch, m, n;
    } piece;           /* the most that goes through the kernels at a time */
    int panel_columns; /* wgmma and streaming kernels: a block's tokens, times their planes */
    int stages;        /* of their rings in shared memory */
    int weight_rows;   /* wgmma kernel: in a tile */
    int short_tiles;   /* the last so many along the weights have 64 rows fewer */
    bool direct;       /* its blocks store from their registers, and take many tiles if unsplit */
    int row_warps;     /* streaming kernel: warps along the rows of the weights */
    /* Unless these are zeros, the weights from piece.n on have their own tiles and order. */
    struct {
        int weight_rows, splits;
    } tail;
    sd_scale_access scale_access;
    bool staged_c; /* cuBLASLt writes to the workspace, and a copy follows */
} sd_cuda_plan;

static inline int sd_power_of_two_from(int64_t least) {
    int power = 1;
    while (power < least)
        power *= 2;
    return power;
}

/* Whether the fast kernel for dequantising takes this storage, given aligned rows. */
static inline bool sd_has_packed_decoder(const sd_matrix *m) {
    return (sd_is_mx(m->type) || m->type == SOFTDOT_E2M1_GGUF || sd_is_unpacked(m->type)) &&
           !m->swizzled;
}

SD_INLINE int sd_pane_lines(const sd_cuda_plan *plan) {
    return plan->lines + plan->pane.halo;
}

/* Between the rows of partials that a block receives from its cluster. */
SD_INLINE int sd_exchange_pitch(const sd_cuda_plan *plan) {
    return (plan->owned ? plan->owned : sd_pane_lines(plan)) | 1;
}

/* What the threads of a line with options share; softmax/records.cuh fills it. Its size is an odd
 * number of eight bytes, so that neighbours lie in different banks. */
typedef struct sd_line_record {
    sd_softmax_factors f;
    sd_line_inputs inputs;
    sd_totals totals;
    int64_t index;
    /* Of the block's segment: */
    char *at[SD_SOFTMAX_VIEWS];
    const char *start[SD_QUERY]; /* in the views that have a value for each element */
    int kept[2];                 /* from and before */
    bool live, padding[8];       /* a slot that is not live repeats another's line */
} sd_line_record;

/* Where each view's part of a tile lies in shared memory. */
typedef struct sd_staging {
    int offset[SD_SOFTMAX_VIEWS];
    int pitch[SD_SOFTMAX_VIEWS]; /* between rows */
    int64_t
        dense_bytes[SD_SOFTMAX_VIEWS]; /* if the whole view is one run from its pointer; else 0 */
    int end;
} sd_staging;

sd_staging sd_staging_of(const sd_softmax_problem *p, const sd_cuda_plan *plan);

#define SD_ITEM_THREADS 128 /* of a kernel whose threads each take one item of a scalar step */

#define SD_GLUE_THREADS 512

/* The sampler's blocks. A thread holds at most SD_LONGEST_HELD_RUN classes in shared memory. */
#define SD_SAMPLER_THREADS 512
#define SD_LONGEST_HELD_RUN 60

#define SD_SPLIT_REGISTERS 16
#define SD_SWEEP_THREADS 256
#define SD_SWEEP_PACKS 4             /* of 16 bytes, that a thread takes at a time */
#define SD_LONGEST_SEGMENT (1 << 30) /* elements, with options */

/* For the flat kernel with options. */
#define SD_FLAT_GRAIN 4     /* a lane has a multiple of this many elements */
#define SD_FLAT_THREADS 128 /* in a block */

/* The two values of `registers` for the row and any-strides kernels with options. */
#define SD_FEW_VALUES 8
#define SD_MANY_VALUES(backward) ((backward) ? 16 : 32)

/* Beside 16-bit elements, a soft cap up to this takes a cheaper tanh. */
#define SD_LARGEST_FAST_CAP 256

/* The row kernel's short versions with options have this in place of SD_FEW_VALUES, and take these
 * views. */
#define SD_FEWER_VALUES 24
#define SD_SHORT_THREADS(scope) ((scope) == SD_SCOPE_WARP ? 128 : 256) /* the most in a block */
#define SD_SHORT_VIEWS                                                                             \
    (1U << SD_BIAS | 1U << SD_MASK | 1U << SD_QUERY | 1U << SD_LINE_SCALE | 1U << SD_SINK |        \
     1U << SD_LOGSUMEXP)

/* The most threads with which a softmax kernel is compiled to run. */
#define SD_THREAD_LIMIT(backward, registers) ((backward) && (registers) > 16 ? 512 : 1024)

/* What comes before the row in the sampler's shared memory: a bin for each thread, and twice
 * a tally for each warp of the cluster. */
SD_INLINE int sd_sampler_bytes(const sd_cuda_plan *plan) {
    return 8 * plan->threads + 2 * 16 * plan->threads / SD_WARP * (int)plan->segments;
}

/* The shared memory for one round of a team whose lines do not interleave. */
#define SD_ROUND_BYTES (8 * (SD_WARP + SD_LARGEST_CLUSTER))

/* The mma kernels: rows of A and of B in a tile; warps that multiply, that load A and that
 * load B; bf16 planes of an operand. */
#define SD_MMA_16X64 16, 64, 4, 4, 8, 1
#define SD_MMA_64X64 64, 64, 4, 8, 8, 1
#define SD_MMA_128X64 128, 64, 8, 8, 4, 1
#define SD_MMA_PLANES 64, 64, 8, 4, 4, 3
#define SD_MMA_DEPTH 64

#define SD_STEP_DEPTH 128 /* the K of a step, in the wgmma and streaming kernels */

/* The most that a block of the wgmma kernel has: rows of weights, and columns of tokens. Registers
 * hold the sums of all those rows only if the tile is narrow. */
#define SD_WGMMA_ROWS 256
#define SD_WGMMA_COLUMNS 192
#define SD_WGMMA_NARROW 128
#define SD_WGMMA_ROWS_FOR(columns) (SD_WGMMA_ROWS - 64 * ((columns) > SD_WGMMA_NARROW))
/* The tiles of groups differ in width, so only the narrowest gain by a version with just one. */
#define SD_WGMMA_PLAIN_GROUPS 32
#define SD_WGMMA_THREADS(rows) (2 * (rows) + 128)
#define SD_WGMMA_ROW_BYTES(bits) ((bits) == 4 ? 64 : 128) /* that a row has in a stage */
#define SD_MOST_STAGES 6
/* These follow the wgmma kernel's stages; the last only for 4-bit weights. */
#define SD_KEPT_BIAS_BYTES (4 * SD_WGMMA_ROWS)
#define SD_COMING_SCALE_BYTES(rows) (32 * (rows))
#define SD_PAIR_TABLE_BYTES (256 * 4 * SD_WARP)
#define SD_SWIZZLE_BYTES 1024 /* that a stage is aligned to */

/* A block of the wgmma_bf16 kernel. Its operands come in square boxes, which are a step deep. */
#define SD_BF16_BOX 64
#define SD_BF16_ROWS 128
#define SD_BF16_COLUMNS 256
#define SD_BF16_THREADS 384
#define SD_BF16_STAGES 4
#define SD_BF16_STAGE_BYTES (2 * SD_BF16_BOX * (SD_BF16_ROWS + SD_BF16_COLUMNS))
#define SD_BF16_SUM_BYTES (4 * SD_BF16_BOX * SD_BF16_ROWS) /* follow the stages */

/* The most that a block of the streaming kernel has. */
#define SD_STREAM_WARPS 16
#define SD_STREAM_MULTIPLIERS (SD_STREAM_WARPS - 2) /* the other warps copy */
#define SD_STREAM_STAGES 6
#define SD_STREAM_SCALES 64 /* of a row, that it copies at a time */

#define SD_SMALL_THREADS 640
#define SD_SMALL_SIDE 64
#define SD_SMALL_STAGES 4

/* The bf16 values whose sum holds one of this type. */
SD_INLINE int sd_planes_of(softdot_dtype type) {
    return type == SOFTDOT_F32 ? 3 : type == SOFTDOT_F16 ? 2 : 1;
}

SD_INLINE int sd_planes_in(const sd_matrix *m) {
    return sd_planes_of(sd_has_float_scales(m) ? SOFTDOT_F32 : m->type);
}

/* Whether a view's rows all start on a multiple of `bytes`. */
SD_INLINE bool sd_rows_aligned(const void *data, int64_t row_stride, const sd_loops *loops,
                               int view, int bytes) {
    return row_stride % bytes == 0 && sd_loops_aligned(loops, view, data, bytes);
}

/* The elements that one thread decodes or encodes at a time. */
#define SD_CHUNK 8
#define SD_PACKED_CHUNKS 4     /* that a thread of the packed conversions takes */
#define SD_DEQUANTIZE_CHUNKS 4 /* and of dequantising anything else; it divides a block */

void sd_cuda_make_plan(const sd_gpu *gpu, const sd_problem *problem, sd_cuda_plan *plan);
void sd_cuda_plan_softmax(const sd_gpu *gpu, const sd_problem *problem, sd_cuda_plan *plan);
/* The fastest plan with the `required` order, or with any if that is NULL. If the problem has no
 * such plan, the result is one for the mma route. One that is declined has no blocks. */
void sd_cuda_plan_dot(const sd_gpu *gpu, const sd_dot_problem *p, const sd_k_order *required,
                      sd_cuda_plan *plan);

/* Everything that a plan can ask for. The list ends with an entry whose name is NULL. */
typedef struct sd_cuda_variant {
    const char *name;
    sd_cuda_kernel kernel;
    sd_cuda_scope scope;
    int size; /* registers or panel columns, where they tell variants apart */
    bool options;
} sd_cuda_variant;

extern const sd_cuda_variant sd_cuda_variants[];
const sd_cuda_variant *sd_cuda_variant_of(const sd_cuda_plan *plan);

#ifdef __cplusplus
}
#endif

#endif
