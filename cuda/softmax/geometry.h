/* From a choice of sizes to a complete softmax plan. What to choose is plan.c's business. */
#ifndef SOFTDOT_CUDA_SOFTMAX_GEOMETRY_H
#define SOFTDOT_CUDA_SOFTMAX_GEOMETRY_H

#include "cuda/plan.h"

#define SD_KIB INT64_C(1024)

typedef struct sd_sizes {
    int registers;
    int threads; /* the most in a block */
    int lines;   /* column kernels: in a tile */
    int skew;    /* row kernel */
    /* If not 0, segments are launched apart instead of as a cluster, and each of the column
     * kernels' segments fills the registers this many times. */
    int rounds;
    bool options; /* row kernel */
} sd_sizes;

/* Whether the rows are evenly spaced, and whole aligned packs in every view. */
bool sd_rows_are_plain(const sd_softmax_problem *p);

/* Whether every row of the output starts on a multiple of `bytes`. */
bool sd_rows_start_on(const sd_softmax_problem *p, int bytes);

/* Whether some row starts or ends off the 16-byte grid. */
bool sd_rows_have_edges(const sd_softmax_problem *p);

/* Whether the rows are contiguous, and the inputs' packs aligned wherever the output's are. */
bool sd_rows_share_packs(const sd_softmax_problem *p);

/* Whether the lines come in aligned, contiguous fours. */
bool sd_lines_come_in_fours(const sd_softmax_problem *p);

/* A slab is the lines along the last loop, and a row of it is one element of each. */
static inline int64_t sd_slab_lines(const sd_softmax_problem *p) {
    return p->lines.extent[p->lines.rank - 1];
}

/* Whether a kernel can find a line by one division of 32 bits. */
static inline bool sd_has_two_loops(const sd_softmax_problem *p) {
    return p->lines.rank <= 2 && p->lines.count <= INT32_MAX;
}

/* Whether the only option is either the reproducible mode or a causal mask. */
static inline bool sd_is_bare(const sd_softmax_problem *p, const sd_softmax_options *o,
                              const sd_cuda_plan *plan) {
    return o->reproducible != o->causal && !(o->present & ~(1U << SD_QUERY)) && o->cap == 0 &&
           !o->zero_empty && plan->scope != SD_SCOPE_SPLIT && sd_has_two_loops(p) &&
           (p->finish == SD_FINISH_SOFTMAX || p->finish == SD_FINISH_LOG_SOFTMAX) &&
           p->in_type == p->out_type;
}

static inline int64_t sd_input_bytes(const sd_softmax_problem *p) {
    return p->lines.count * p->length * sd_softmax_bytes(p, SD_IN);
}

/* Whether a slab's rows are contiguous in every view, and short enough for 32-bit indices. */
bool sd_lines_are_neighbours(const sd_softmax_problem *p);

/* Whether some row of a slab of the output starts within a 32-byte sector. */
bool sd_rows_share_sectors(const sd_softmax_problem *p);

/* Of neighbouring lines: whether each slab is one run of memory in every view. */
bool sd_slabs_are_runs(const sd_softmax_problem *p);

/* The `inner` of a dense [outer][length][inner] layout that all views share, or 0. */
int64_t sd_dense_inner(const sd_softmax_problem *p);

/* Of such a layout: whether the output's 16-byte pieces hold the same elements as the input's. */
bool sd_runs_coincide(const sd_softmax_problem *p);

/* Each uses as few segments, and then as few threads, as hold a line. */
sd_cuda_plan sd_rows_geometry(const sd_softmax_problem *p, sd_sizes sizes);
sd_cuda_plan sd_columns_geometry(const sd_softmax_problem *p, sd_cuda_kernel kernel,
                                 sd_sizes sizes);

sd_cuda_plan sd_sweep_geometry(const sd_softmax_problem *p, int threads, int64_t segments);

/* Makes room for the records of a plan with options. */
void sd_add_records(const sd_softmax_options *o, sd_cuda_plan *plan);

/* Shared memory stands in for `sizes.registers`. Lines must be neighbours in every view, and
 * for a split every slab must be a run. */
sd_cuda_plan sd_staged_geometry(const sd_softmax_problem *p, sd_sizes sizes);
sd_cuda_plan sd_strips_geometry(const sd_softmax_problem *p, int threads, int lanes, int lines);

/* `lanes` take a line, and a block takes about `tile_bytes` of each input. */
sd_cuda_plan sd_flat_geometry(const sd_softmax_problem *p, int threads, int lanes, int tile_bytes);

/* One team of `lanes`, rounded up, for each segment of each line, with `inner` lines interleaved.
 */
sd_cuda_plan sd_team_geometry(const sd_softmax_problem *p, sd_cuda_kernel kernel, int64_t lanes,
                              int inner, int64_t segments);

/* For neighbouring lines without options. */
sd_cuda_plan sd_plan_columns(const sd_gpu *gpu, const sd_softmax_problem *p);

#endif
