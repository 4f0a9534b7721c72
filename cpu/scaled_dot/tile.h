/* What the loop nests of scaled dot share.
 *
 * A thread owns tiles of C, sums each in f32 scratch over all of K, and converts it once. Threads
 * share nothing and never wait, and an element's sum does not depend on the tile that holds it. */
#ifndef SOFTDOT_CPU_SCALED_DOT_TILE_H
#define SOFTDOT_CPU_SCALED_DOT_TILE_H

#include "cpu/device.h"
#include "cpu/operand.h"

#define SD_LARGEST_TILE INT64_C(768) /* rows */

/* A tile's rows are those of the left operand, and its columns those of the right. They are A and
 * B, unless the plan swaps them. */
typedef struct sd_dot_tile {
    sd_matrix left, right;
    sd_output out; /* from the tile's corner on */
    int64_t row, rows, column, columns;
    float *sums; /* at the start of the thread's scratch */
    int64_t pitch;
    void *rest; /* of that scratch */
} sd_dot_tile;

/* Tiles divide the columns of C, and with gating each of those takes two rows of B. */
static inline int64_t sd_columns_of_c(const sd_dot_problem *p) {
    return p->gating.on ? p->n / 2 : p->n;
}

static inline int64_t sd_left_rows(const sd_dot_problem *p, const sd_cpu_plan *plan) {
    return plan->swapped ? sd_columns_of_c(p) : p->m;
}

static inline int64_t sd_right_rows(const sd_dot_problem *p, const sd_cpu_plan *plan) {
    return plan->swapped ? p->m : sd_columns_of_c(p);
}

static inline int64_t sd_even_size(int64_t extent, int64_t pieces, int64_t multiple) {
    return sd_round_up(sd_ceil_div(extent, pieces), multiple);
}

static inline bool sd_writes_rows(const sd_dot_tile *t) {
    return sd_abs(t->out.c.column_stride) <= sd_abs(t->out.c.row_stride);
}

int64_t sd_dot_tile_count(const sd_dot_problem *p, const sd_cpu_plan *plan);
sd_task sd_tiles_task; /* takes the job, and a range of its tiles */
void *sd_scratch_after_sums(const sd_cpu_job *job, int thread);
void sd_clear_tile(const sd_dot_tile *t);
void sd_write_tile(const sd_cpu_job *job, const sd_dot_tile *t);

/* For a problem with gating. The buffer has sd_gated_floats, which is 0 without gating. */
void sd_multiply_gated(const sd_cpu_job *job, const sd_dot_tile *t, float *buffer);
int64_t sd_gated_floats(const sd_dot_problem *p, const sd_cpu_plan *plan);

/* Each fills in a plan whose `threads` is set. Its `thread_bytes` leave out the tile's sums and
 * the buffer for gating. The first returns false if the problem does not suit it. */
bool sd_plan_stream(const sd_dot_problem *p, sd_cpu_plan *plan);
void sd_plan_packed(const sd_cpu *cpu, const sd_dot_problem *p, sd_cpu_plan *plan);

void sd_plan_groups(const sd_cpu *cpu, const sd_dot_problem *p, sd_cpu_plan *plan);

/* Before a streaming plan's first tile: its threads have no decoded rows yet. */
void sd_forget_decoded(const sd_cpu_job *job);

/* That which sd_plan_packed will use. */
const sd_microkernel *sd_choose_microkernel(const sd_cpu *cpu, const sd_dot_problem *p);

/* Gives sums of bf16 what they lack of the tensor scales, and mends those that may be flushed. */
void sd_mend_bf16(const sd_cpu_job *job, const sd_dot_tile *t);
/* After a microkernel met values beyond its range. */
void sd_mend_nans(const sd_cpu_job *job, const sd_dot_tile *t);

#endif
