#include "cpu/scaled_dot/tile.h"

#define GRAIN 4e5 /* multiply-adds */

int64_t sd_dot_tile_count(const sd_dot_problem *p, const sd_cpu_plan *plan) {
    return p->batch.count * sd_ceil_div(sd_left_rows(p, plan), plan->tile_rows) *
           sd_ceil_div(sd_right_rows(p, plan), plan->tile_columns);
}

/* One line more than the width spreads a wide tile's rows over the cache sets. */
static int64_t sums_pitch(const sd_cpu_plan *plan) {
    return plan->tile_columns + (plan->tile_columns > 64 ? 16 : 0);
}

/* A tile's sums, and then the buffer for gating. */
static int64_t floats_of_sums(const sd_dot_problem *p, const sd_cpu_plan *plan) {
    return plan->tile_rows * sums_pitch(plan) + sd_gated_floats(p, plan);
}

void *sd_scratch_after_sums(const sd_cpu_job *job, int thread) {
    return (float *)sd_thread_scratch(job, thread) + floats_of_sums(&job->problem->dot, job->plan);
}

static sd_dot_tile tile_at(const sd_cpu_job *job, int thread, int64_t index) {
    const sd_dot_problem *p = &job->problem->dot;
    const sd_cpu_plan *plan = job->plan;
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
    sd_dot_tile t = {.left = operands[plan->swapped],
                     .right = operands[!plan->swapped],
                     .row = index / across % down * plan->tile_rows,
                     .column = index % across * plan->tile_columns,
                     .sums = sd_thread_scratch(job, thread),
                     .pitch = sums_pitch(plan)};
    t.rows = sd_min(plan->tile_rows, sd_left_rows(p, plan) - t.row);
    t.columns = sd_min(plan->tile_columns, sd_right_rows(p, plan) - t.column);
    const sd_output out = plan->swapped ? sd_output_transposed(&p->out) : p->out;
    t.out = sd_output_at(&out, offset + SD_C, t.row, t.column);
    t.rest = sd_scratch_after_sums(job, thread);
    return t;
}

void sd_clear_tile(const sd_dot_tile *t) {
    memset(t->sums, 0, (size_t)(t->rows * t->pitch) * sizeof(float));
}

void sd_write_tile(const sd_cpu_job *job, const sd_dot_tile *t) {
    if (sd_writes_rows(t) || t->rows < sd_min(t->columns, SD_WIDEST_VECTOR)) {
        job->kernels->store(&t->out, t->sums, t->pitch, t->rows, t->columns, false);
        return;
    }
    /* The sums are read as an operand whose rows are adjacent, which transposes them. */
    const sd_output transposed = sd_output_transposed(&t->out);
    const sd_matrix sums = {(char *)t->sums, NULL, SOFTDOT_F32, sizeof(float),
                            .unit_stride = t->pitch * (int64_t)sizeof(float)};
    for (int64_t j = 0; j < t->columns; j += SD_WIDEST_VECTOR)
        for (int64_t i = 0; i < t->rows; i += SD_DOT_DEPTH) {
            _Alignas(SD_CACHE_LINE) float turned[SD_WIDEST_VECTOR][SD_DOT_PITCH];
            const sd_patch part = sd_patch_of(&sums, j, sd_min(SD_WIDEST_VECTOR, t->columns - j), i,
                                              sd_min(SD_DOT_DEPTH, t->rows - i));
            const sd_output out = sd_output_at(&transposed, (int64_t[SD_OUTPUT_VIEWS]){0}, j, i);
            job->kernels->decode_rows(&part, turned[0], SD_DOT_PITCH);
            job->kernels->store(&out, turned[0], SD_DOT_PITCH, part.rows, part.depth, false);
        }
}

void sd_tiles_task(const void *argument, int thread, int64_t begin, int64_t end) {
    const sd_cpu_job *job = argument;
    const sd_microkernel *micro = job->plan->microkernel; /* NULL in a streaming plan */
    if (micro && micro->enter)
        micro->enter();
    for (int64_t index = begin; index < end; index++) {
        const sd_dot_tile t = tile_at(job, thread, index);
        if (job->problem->dot.gating.on)
            sd_multiply_gated(job, &t,
                              (float *)t.rest - sd_gated_floats(&job->problem->dot, job->plan));
        else
            job->plan->multiply_tile(job, &t);
    }
    if (micro && micro->leave)
        micro->leave();
}

static void run_tiles(const sd_cpu_job *job) {
    sd_forget_decoded(job);
    sd_parallel(job->plan->threads, sd_dot_tile_count(&job->problem->dot, job->plan), sd_tiles_task,
                job);
}

void sd_cpu_plan_dot(const sd_cpu *cpu, const sd_dot_problem *p, sd_cpu_plan *plan) {
    /* However few rows one operand has, decoding the other costs as much as several. So does
     * writing a sum, however short K is. */
    const double matrices = p->groups.bounds ? 1 : (double)p->batch.count;
    const double work = matrices * (double)(p->m + 8) * (double)(p->n + 8) * (double)(p->k + 32);
    plan->threads = sd_threads_for(cpu, work, GRAIN);
    if (p->groups.bounds) {
        sd_plan_groups(cpu, p, plan);
        return;
    }
    /* Packed tiles add an element's products in one order, whatever their shape. */
    if (p->reproducible || sd_choose_microkernel(cpu, p) != &cpu->kernels.floats ||
        !sd_plan_stream(p, plan))
        sd_plan_packed(cpu, p, plan);
    plan->run = run_tiles;
    plan->thread_bytes += floats_of_sums(p, plan) * (int64_t)sizeof(float);
    plan->threads = (int)sd_min(sd_min(plan->threads, sd_dot_tile_count(p, plan)),
                                SD_CPU_WORKSPACE / plan->thread_bytes);
}
