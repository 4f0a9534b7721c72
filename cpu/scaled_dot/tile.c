#include "cpu/scaled_dot/tile.h"

#define GRAIN 1e6 /* multiply-adds */

int64_t sd_tile_count(const sd_dot_problem *p, const sd_cpu_plan *plan) {
    return p->batch.count * sd_ceil_div(sd_left_rows(p, plan), plan->tile_rows) *
           sd_ceil_div(sd_right_rows(p, plan), plan->tile_columns);
}

/* One line more than the width spreads a wide tile's rows over the cache sets. */
static int64_t sums_pitch(const sd_cpu_plan *plan) {
    return plan->tile_columns + (plan->tile_columns > 64 ? 16 : 0);
}

sd_tile sd_tile_at(const sd_cpu_job *job, int thread, int64_t index) {
    const sd_dot_problem *p = &job->problem->dot;
    const sd_cpu_plan *plan = &job->plan;
    const int64_t down = sd_ceil_div(sd_left_rows(p, plan), plan->tile_rows);
    const int64_t across = sd_ceil_div(sd_right_rows(p, plan), plan->tile_columns);
    const int64_t step = index / across / down;
    int64_t offset[SD_DOT_VIEWS];
    sd_loop_offsets(&p->batch, step, SD_DOT_VIEWS, offset);
    sd_matrix operands[] = {p->a, p->b};
    if (p->k > 0) { /* or else their pointers are NULL */
        operands[0] = sd_matrix_at(&p->a, offset + SD_A);
        operands[1] = sd_matrix_at(&p->b, offset + SD_B);
    }
    sd_tile t = {.left = operands[plan->swapped],
                 .right = operands[!plan->swapped],
                 .c = p->c + offset[SD_C],
                 .row = index / across % down * plan->tile_rows,
                 .column = index % across * plan->tile_columns,
                 .sums = sd_thread_scratch(job, thread),
                 .pitch = sums_pitch(plan)};
    t.rows = sd_min(plan->tile_rows, sd_left_rows(p, plan) - t.row);
    t.columns = sd_min(plan->tile_columns, sd_right_rows(p, plan) - t.column);
    t.rest = t.sums + plan->tile_rows * t.pitch;
    return t;
}

void sd_clear_tile(const sd_tile *t) {
    memset(t->sums, 0, (size_t)(t->rows * t->pitch) * sizeof(float));
}

void sd_write_tile(const sd_cpu_job *job, const sd_tile *t) {
    const sd_dot_problem *p = &job->problem->dot;
    const int64_t down = job->plan.swapped ? p->c_column_stride : p->c_row_stride;
    const int64_t across = job->plan.swapped ? p->c_row_stride : p->c_column_stride;
    char *c = t->c + t->row * down + t->column * across;
    if (sd_abs(across) <= sd_abs(down) || t->rows < t->columns) {
        for (int64_t i = 0; i < t->rows; i++)
            job->kernels->store(p->c_type, c + i * down, across, t->sums + i * t->pitch, t->columns,
                                false);
        return;
    }
    float column[SD_LARGEST_TILE];
    for (int64_t j = 0; j < t->columns; j++) {
        for (int64_t i = 0; i < t->rows; i++)
            column[i] = t->sums[i * t->pitch + j];
        job->kernels->store(p->c_type, c + j * across, down, column, t->rows, false);
    }
}

void sd_cpu_plan_dot(const sd_cpu *cpu, const sd_dot_problem *p, sd_cpu_plan *plan) {
    /* However few rows one operand has, decoding the other costs as much as several. */
    const double work =
        (double)p->batch.count * (double)(p->m + 4) * (double)(p->n + 4) * (double)(p->k + 8);
    plan->threads = sd_threads_for(cpu, work, GRAIN);
    if (!sd_plan_stream(p, plan))
        sd_plan_packed(cpu, p, plan);
    plan->thread_bytes += plan->tile_rows * sums_pitch(plan) * (int64_t)sizeof(float);
    plan->threads = (int)sd_min(sd_min(plan->threads, sd_tile_count(p, plan)),
                                SD_DOT_WORKSPACE / plan->thread_bytes);
}
