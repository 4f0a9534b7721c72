/* What the softmax launcher, which is C, shares with the kernels: their arguments and addresses. */
#ifndef SOFTDOT_CUDA_SOFTMAX_ARGS_H
#define SOFTDOT_CUDA_SOFTMAX_ARGS_H

#include "backends/softmax/logits.h"
#include "cuda/divisor.h"
#include "cuda/plan.h"

#ifdef __cplusplus
extern "C" {
#endif

/* How a block's threads form teams, one for each of its lines: they are laid out as
 * [lines / inner][lanes][inner]. Unless lanes * inner fits a warp, lines equals inner. */
typedef struct sd_teams {
    sd_cuda_scope scope;
    int lines, lanes, segments;
    int log_inner, log_threads; /* the second is of lanes * inner if that fits a warp, else 10 */
    bool tiles_together;        /* blocks go through tiles, and then through segments */
    sd_divisor per_block;       /* whichever of those they go through first */
} sd_teams;

/* What the blocks of a split leave: float2 data[line * line_stride + i * step], for i below count.
 */
typedef struct sd_split_partials {
    void *data;
    int64_t line_stride, step;
    int count;
} sd_split_partials;

/* A kernel with options takes an sd_softmax_options as its second argument. Each 64 bytes that a
 * kernel touches here delay it by 75 ns, so what the smallest calls need lies together. */
typedef struct sd_softmax_args {
    sd_softmax_factors factors;
    uint32_t zero; /* see pack::forget */
    sd_phase phase;
    sd_teams teams;
    /* A short cut through p.lines, if it has at most two axes and fewer than 2^31 lines. */
    bool two_loops;
    sd_divisor per_line;
    int64_t outer_stride[SD_SOFTMAX_VIEWS], inner_stride[SD_SOFTMAX_VIEWS];
    /* The kernels for columns. */
    sd_divisor per_thread; /* takes a thread's index apart */
    /* log2 of the lanes that merge one line's partials, from a block's lanes and from blocks. */
    int log_group_of_lanes, log_group_of_blocks;
    sd_split_partials partials;
    sd_cuda_plan plan;
    sd_softmax_problem p;

    /* Those that stage their tiles. */
    int64_t slab_lines;
    sd_divisor per_slab; /* tiles */
    sd_divisor per_lines, per_lanes;
    sd_staging staging;

    void *merged; /* float2 [line]: the merge kernel's output */
    void *limbs;  /* uint64_t [line][SD_LIMBS]: reproducible sums */
} sd_softmax_args;

/* What plain aligned rows need of the above, under the same names. */
typedef struct sd_plain_rows_args {
    sd_softmax_factors factors;
    uint32_t zero;
    sd_teams teams;
    struct {
        int span;
    } plan;
    struct {
        int length;
        struct {
            int count;
        } lines;
        sd_finish finish;
        char *data[SD_SOFTMAX_VIEWS];
    } p;
    int64_t stride[SD_SOFTMAX_VIEWS];
} sd_plain_rows_args;

/* What the plain softmax of a matrix's columns needs of sd_softmax_args, if it takes one launch. */
typedef struct sd_plain_columns_args {
    sd_softmax_factors factors;
    uint32_t zero;
    sd_divisor segments, per_thread;
    int lines, lanes, span, owned, table_at, log_group_of_lanes, log_group_of_blocks;
    int length, columns;
    char *data[2];
    int64_t step[2];
} sd_plain_columns_args;

const void *sd_rows_kernel(const sd_softmax_problem *p, const sd_cuda_plan *plan);
const void *sd_ragged_kernel(const sd_softmax_problem *p, const sd_cuda_plan *plan);
const void *sd_flat_kernel(const sd_softmax_problem *p, const sd_cuda_plan *plan);
/* Each of those three with options, outside and in the reproducible mode. */
const void *sd_options_kernel(const sd_softmax_problem *p, const sd_cuda_plan *plan);
const void *sd_reproducible_kernel(const sd_softmax_problem *p, const sd_cuda_plan *plan);
const void *sd_short_rows_kernel(const sd_cuda_plan *plan);
const void *sd_sweep_kernel(const sd_softmax_problem *p, const sd_softmax_options *o);
const void *sd_any_strides_kernel(const sd_softmax_problem *p, const sd_cuda_plan *plan,
                                  bool reproducible, bool bare);
const void *sd_bare_kernel(const sd_softmax_problem *p, const sd_cuda_plan *plan,
                           bool reproducible);
const void *sd_strips_kernel(const sd_softmax_problem *p);
const void *sd_staged_kernel(const sd_softmax_problem *p, sd_phase phase);
const void *sd_columns4_kernel(const sd_softmax_problem *p, const sd_cuda_plan *plan);
const void *sd_columns1_kernel(const sd_softmax_problem *p, const sd_cuda_plan *plan);
const void *sd_merge_kernel(bool options);
const void *sd_f64_kernel(void);

#ifdef __cplusplus
}
#endif

#endif
