/* The planner: a pure function from a problem and a GPU's description to a launch. It needs no
 * CUDA header, and is built and tested everywhere. */
#ifndef SOFTDOT_CUDA_PLAN_H
#define SOFTDOT_CUDA_PLAN_H

#include "backends/problem.h"

#ifdef __cplusplus
extern "C" {
#endif

#define SD_WARP 32
#define SD_STATIC_SHARED 1024 /* bytes that a kernel may declare, besides those of its plan */

typedef struct sd_gpu {
    int arch; /* 90 if Hopper's features may be used, else 80 */
    int multiprocessors;
    int max_cluster;  /* blocks; 1 without clusters */
    int shared_bytes; /* the most that a block may have */
} sd_gpu;

typedef enum sd_cuda_kernel {
    SD_CUDA_ROWS,    /* contiguous lines that are aligned and evenly spaced, in registers */
    SD_CUDA_RAGGED,  /* the same kernel for any contiguous lines */
    SD_CUDA_FLAT,    /* short lines of a dense tensor, through shared memory */
    SD_CUDA_COLUMNS, /* neighbouring lines, four to a thread */
    SD_CUDA_STRIDED, /* the same kernel with one line to a thread, for any strides */
    SD_CUDA_F64,
    SD_CUDA_QUANTIZE,
    SD_CUDA_DEQUANTIZE,
    SD_CUDA_DOT_THIN,
    SD_CUDA_DOT_SMALL,
    SD_CUDA_DOT_LARGE,
    SD_CUDA_DOT_PLANES, /* f16 or f32 operands, each as a sum of bf16 planes */
    SD_CUDA_KERNELS
} sd_cuda_kernel;

/* Who holds a line between its sum and its output. */
typedef enum sd_cuda_scope {
    SD_SCOPE_WARP,
    SD_SCOPE_BLOCK,
    SD_SCOPE_CLUSTER,
    SD_SCOPE_SPLIT, /* nobody: one launch finds each segment's statistics, and another reads again
                     */
} sd_cuda_scope;

typedef struct sd_cuda_plan {
    sd_cuda_kernel kernel;
    sd_cuda_scope scope;
    int64_t blocks;
    int threads, shared_bytes;
    int64_t workspace_bytes;

    /* Softmax. A block takes one segment of each of `lines` lines, with `lanes` threads along it.
     */
    int registers; /* that a thread fills from each input */
    int lines, lanes;
    int64_t segments;
    int64_t span;  /* of a segment: 16-byte packs for the row kernel, else elements */
    int skew;      /* row kernel: a mask; packs are numbered from a multiple of 16 * (skew + 1) */
    int inner;     /* flat kernel: lines that interleave */
    bool premerge; /* split: a launch between the two merges each line's segments */
} sd_cuda_plan;

#define SD_SPLIT_REGISTERS 16

/* The most threads with which a softmax kernel is compiled to run. */
SD_INLINE int sd_cuda_thread_limit(bool backward, int registers) {
    return backward && registers > 16 ? 512 : 1024;
}

/* The scaled-dot kernels: rows of A and of B in a tile; warps that multiply, that load A and that
 * load B; bf16 planes of an operand. */
#define SD_DOT_THIN 16, 64, 4, 4, 8, 1
#define SD_DOT_SMALL 64, 64, 4, 8, 8, 1
#define SD_DOT_LARGE 128, 64, 8, 8, 4, 1
#define SD_DOT_PLANES 64, 64, 8, 4, 4, 3
#define SD_DOT_TILE_DEPTH 64

/* The elements that one thread decodes or encodes at a time. */
#define SD_CHUNK 8

void sd_cuda_make_plan(const sd_gpu *gpu, const sd_problem *problem, sd_cuda_plan *plan);
void sd_cuda_plan_softmax(const sd_gpu *gpu, const sd_softmax_problem *p, sd_cuda_plan *plan);

/* Everything that a plan can ask for. The list ends with an entry whose name is NULL. */
typedef struct sd_cuda_variant {
    const char *name;
    sd_cuda_kernel kernel;
    sd_cuda_scope scope;
    int registers;
} sd_cuda_variant;

extern const sd_cuda_variant sd_cuda_variants[];
const sd_cuda_variant *sd_cuda_variant_of(const sd_cuda_plan *plan);

#ifdef __cplusplus
}
#endif

#endif
