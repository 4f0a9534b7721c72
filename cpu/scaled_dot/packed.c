/* The loop nest for most products: a strip of the left operand stays in L1 while panels of the
 * right one come from L2. */
#include "cpu/scaled_dot/tile.h"

#define FEW_ROWS INT64_C(64) /* of A, up to which transposing B into panels would show */

_Static_assert(SD_LARGEST_TILE *SD_DOT_DEPTH / SOFTDOT_NVFP4_BLOCK <= SD_PATCH_SCALES,
               "a patch must fit");

/* A strip that meets only one group of panels is decoded when it is needed, and never leaves L1. */
static bool keeps_strips(const sd_matrix *left, const sd_cpu_plan *plan) {
    return plan->packed_columns < plan->tile_columns || sd_rows_are_adjacent(left);
}

static void decode_strips(const sd_cpu_kernels *kernels, sd_patch w, float *strips) {
    const int64_t spare_rows = sd_round_up(w.rows, kernels->dot_rows) - w.rows;
    kernels->decode_rows(&w, strips, SD_DOT_PITCH);
    if (spare_rows)
        memset(strips + w.rows * SD_DOT_PITCH, 0,
               (size_t)(spare_rows * SD_DOT_PITCH) * sizeof(float));
}

static void multiply_slice(const sd_cpu_job *job, const sd_dot_tile *t, int64_t k, float *panels,
                           float *strips) {
    const sd_cpu_kernels *kernels = job->kernels;
    const int64_t depth = sd_min(SD_DOT_DEPTH, job->problem->dot.k - k);
    const bool kept = keeps_strips(&t->left, job->plan);
    sd_patch_copy staging[2];
    sd_patch left;
    sd_open_patch(&left, &t->left, t->row, t->rows, k, depth, &staging[0]);
    sd_patch right;
    sd_open_patch(&right, &t->right, t->column, t->columns, k, depth, &staging[1]);
    if (kept)
        decode_strips(kernels, left, strips);
    for (int64_t first = 0; first < t->columns; first += job->plan->packed_columns) {
        const int64_t columns = sd_min(job->plan->packed_columns, t->columns - first);
        const sd_patch group = sd_subpatch(&right, first, columns, 0, depth);
        kernels->decode_panels(&group, panels);
        for (int64_t i = 0; i < t->rows; i += kernels->dot_rows) {
            const int64_t rows = sd_min(kernels->dot_rows, t->rows - i);
            if (!kept)
                decode_strips(kernels, sd_subpatch(&left, i, rows, 0, depth), strips);
            for (int64_t j = 0; j < columns; j += kernels->dot_columns)
                kernels->dot_tile(strips + (kept ? i * SD_DOT_PITCH : 0), panels + j * SD_DOT_DEPTH,
                                  depth, t->sums + i * t->pitch + first + j, t->pitch, k > 0,
                                  columns - j <= kernels->lanes);
        }
    }
}

static void packed_task(const void *argument, int thread, int64_t begin, int64_t end) {
    const sd_cpu_job *job = argument;
    for (int64_t index = begin; index < end; index++) {
        const sd_dot_tile t = sd_dot_tile_at(job, thread, index);
        float *panels = t.rest;
        float *strips = panels + job->plan->packed_columns * SD_DOT_DEPTH;
        if (job->problem->dot.k == 0)
            sd_clear_tile(&t);
        for (int64_t k = 0; k < job->problem->dot.k; k += SD_DOT_DEPTH)
            multiply_slice(job, &t, k, panels, strips);
        sd_write_tile(job, &t);
    }
}

static void run_packed(const sd_cpu_job *job) {
    sd_parallel(job->plan->threads, sd_dot_tile_count(&job->problem->dot, job->plan), packed_task,
                job);
}

/* Tries grids from the coarsest that the scratch allows, and keeps the one on which the busiest
 * thread has least to do. Packing a row costs about as much as multiplying it by 16 others. */
static void choose_tiles(const sd_cpu_kernels *kernels, const sd_dot_problem *p, int64_t largest,
                         sd_cpu_plan *plan) {
    const int64_t rows = sd_left_rows(p, plan), columns = sd_right_rows(p, plan);
    int64_t down = sd_ceil_div(rows, largest), across = sd_ceil_div(columns, largest);
    sd_cpu_plan trial = *plan;
    double best = 0;
    for (int attempt = 0; attempt < 8 + plan->threads; attempt++) {
        trial.tile_rows = sd_even_size(rows, down, kernels->dot_rows);
        trial.tile_columns =
            sd_even_size(columns, across, sd_max(kernels->dot_columns, SD_WIDEST_VECTOR));
        const int64_t work =
            trial.tile_rows * trial.tile_columns + 16 * (trial.tile_rows + trial.tile_columns);
        const double cost =
            (double)sd_ceil_div(sd_dot_tile_count(p, &trial), plan->threads) * (double)work;
        if (attempt == 0 || cost < best) {
            best = cost;
            *plan = trial;
        }
        ++*(trial.tile_rows > trial.tile_columns ? &down : &across);
    }
}

void sd_plan_packed(const sd_cpu *cpu, const sd_dot_problem *p, sd_cpu_plan *plan) {
    const sd_cpu_kernels *kernels = &cpu->kernels;
    const int64_t in_l2 = cpu->topology->l2_bytes / 2 / (SD_DOT_DEPTH * (int64_t)sizeof(float));
    /* As the left operand B needs no transposition, which costs as much as about 6 rows of A. But
     * A is then padded to whole vectors. */
    plan->swapped = p->m <= FEW_ROWS && p->n > 4 * FEW_ROWS && !sd_rows_are_adjacent(&p->b) &&
                    sd_round_up(p->m, kernels->lanes) < sd_round_up(p->m, kernels->dot_rows) + 6;
    plan->kernel = plan->swapped ? "dot_packed_swapped" : "dot_packed";
    plan->run = run_packed;
    /* Smaller tiles let more threads share the workspace. */
    int64_t largest = SD_LARGEST_TILE;
    while (largest > SD_LARGEST_TILE / 4 &&
           plan->threads * largest * (largest + 2 * SD_DOT_PITCH) * (int64_t)sizeof(float) >
               SD_DOT_WORKSPACE)
        largest /= 2;
    choose_tiles(kernels, p, largest, plan);
    plan->packed_columns =
        sd_even_size(plan->tile_columns, sd_ceil_div(plan->tile_columns, sd_max(in_l2, 64)),
                     kernels->dot_columns);
    const bool kept = keeps_strips(plan->swapped ? &p->b : &p->a, plan);
    plan->thread_bytes = (plan->packed_columns * SD_DOT_DEPTH +
                          (kept ? plan->tile_rows : kernels->dot_rows) * SD_DOT_PITCH) *
                         (int64_t)sizeof(float);
}
