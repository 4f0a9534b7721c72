/* The loop nest for most products: a strip of the left operand stays in L1 while panels of the
 * right one come from L2. */
#include "cpu/scaled_dot/tile.h"

#define FEW_ROWS INT64_C(64)    /* of A, up to which transposing B into panels would show */
#define TILE_IN_L2 INT64_C(512) /* rows and columns, for a microkernel that outruns L3 */

_Static_assert(SD_LARGEST_TILE / 2 * SD_DEEPEST_SLICE / SOFTDOT_NVFP4_BLOCK <= SD_PATCH_SCALES,
               "a patch must fit");

/* A strip that meets only one group of panels is decoded when it is needed, and never leaves L1.
 * But one of a single block would not repay starting to decode. */
static bool keeps_strips(const sd_matrix *left, int64_t k, const sd_cpu_plan *plan) {
    return plan->packed_columns < plan->tile_columns || sd_rows_are_adjacent(left) ||
           k <= SOFTDOT_MX_BLOCK;
}

static void finish(const sd_cpu_job *job, const sd_dot_tile *t, bool in_range) {
    if (job->plan->microkernel->least_magnitude)
        sd_mend_bf16(job, t);
    if (!in_range)
        sd_mend_nans(job, t);
    sd_write_tile(job, t);
}

/* If C lies along the strips, the last slice finishes each while its sums are in L1. */
static bool finishes_strips(const sd_cpu_job *job, const sd_dot_tile *t, int64_t k, int64_t depth) {
    return k + depth == job->problem->dot.k && sd_writes_rows(t);
}

/* Whether a strip's whole register tiles, if K is one slice, can go straight to C. */
static bool needs_no_epilogue(const sd_microkernel *micro, const sd_dot_tile *strip) {
    const sd_grid *c = &strip->out.c;
    return c->type == SOFTDOT_F32 && c->column_stride == sizeof(float) && !strip->out.bias.data &&
           strip->rows == micro->rows && !micro->least_magnitude;
}

SD_INLINE void multiply_strip(const sd_cpu_job *job, sd_dot_tile *t, const char *strip, int64_t k,
                              int64_t depth, bool in_range) {
    const sd_microkernel *micro = job->plan->microkernel;
    const bool finishes = finishes_strips(job, t, k, depth);
    sd_register_tile r = {strip,
                          t->rest,
                          t->rows,
                          t->columns,
                          depth,
                          (float *)t->out.c.data,
                          t->out.c.row_stride / (int64_t)sizeof(float),
                          k > 0};
    const int64_t panel_bytes = micro->columns * micro->column_bytes;
    const bool direct = finishes && k == 0 && in_range && needs_no_epilogue(micro, t);
    for (; direct && r.columns >= micro->columns; r.columns -= micro->columns) {
        micro->multiply(&r);
        r.panel = (const char *)r.panel + panel_bytes, r.sums += micro->columns;
    }
    t->out.c.data = (char *)r.sums, t->column += t->columns - r.columns, t->columns = r.columns;
    for (r.sums = t->sums, r.pitch = t->pitch; r.columns > 0; r.columns -= micro->columns) {
        micro->multiply(&r);
        r.panel = (const char *)r.panel + panel_bytes, r.sums += micro->columns;
    }
    if (finishes && t->columns > 0)
        finish(job, t, in_range);
}

/* Takes and returns whether all values so far were in the microkernel's range. */
static bool multiply_slice(const sd_cpu_job *job, const sd_dot_tile *t, int64_t k, bool in_range) {
    const sd_microkernel *micro = job->plan->microkernel;
    const int64_t depth = sd_min(micro->depth, job->problem->dot.k - k);
    /* With only one slice, all strips can use the same sums. */
    const bool shares_sums = k == 0 && finishes_strips(job, t, k, depth);
    char *panels = t->rest, *strips = panels + job->plan->packed_columns * micro->column_bytes;
    const bool kept = job->plan->keeps_strips;
    sd_patch_copy staging[2];
    sd_patch left;
    sd_open_patch(&left, &t->left, t->row, t->rows, k, depth, &staging[0]);
    sd_patch right;
    sd_open_patch(&right, &t->right, t->column, t->columns, k, depth, &staging[1]);
    in_range &= !kept || micro->pack_left(&left, t->right.type, strips);
    sd_dot_tile part = *t;
    for (int64_t first = 0; first < t->columns; first += job->plan->packed_columns) {
        const int64_t columns = sd_min(job->plan->packed_columns, t->columns - first);
        const sd_patch group = sd_subpatch(&right, first, columns, 0, depth);
        in_range &= micro->pack_right(&group, panels);
        for (int64_t i = 0; i < t->rows; i += micro->rows) {
            part.row = t->row + i, part.column = t->column + first, part.columns = columns;
            part.rows = sd_min(micro->rows, t->rows - i);
            part.sums = t->sums + (shares_sums ? 0 : i * t->pitch + first);
            const sd_patch strip = sd_subpatch(&left, i, part.rows, 0, depth);
            in_range &= kept || micro->pack_left(&strip, t->right.type, strips);
            part.out = sd_output_at(&t->out, (int64_t[SD_OUTPUT_VIEWS]){0}, i, first);
            multiply_strip(job, &part, strips + (kept ? i * micro->row_bytes : 0), k, depth,
                           in_range);
        }
    }
    return in_range;
}

static void packed_tile(const sd_cpu_job *job, const sd_dot_tile *t) {
    const int64_t depth = job->problem->dot.k;
    if (depth == 0)
        sd_clear_tile(t);
    bool in_range = true;
    for (int64_t k = 0; k < depth; k += job->plan->microkernel->depth)
        in_range = multiply_slice(job, t, k, in_range);
    if (depth == 0 || !sd_writes_rows(t))
        finish(job, t, in_range);
}

/* Tries grids from the coarsest that the scratch allows, and keeps the one on which the busiest
 * thread has least to do. Packing a row costs about as much as multiplying it by 16 others. */
static void choose_tiles(const sd_dot_problem *p, int64_t largest, sd_cpu_plan *plan) {
    const int64_t rows = sd_left_rows(p, plan), columns = sd_right_rows(p, plan);
    int64_t down = sd_ceil_div(rows, largest), across = sd_ceil_div(columns, largest);
    sd_cpu_plan trial = *plan;
    double best = 0;
    for (int attempt = 0; attempt < 8 + plan->threads; attempt++) {
        trial.tile_rows = sd_even_size(rows, down, plan->microkernel->rows);
        trial.tile_columns =
            sd_even_size(columns, across, sd_max(plan->microkernel->columns, SD_WIDEST_VECTOR));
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

static bool takes(const sd_microkernel *micro, const sd_matrix *left, const sd_matrix *right) {
    return sd_is_among(left->type, micro->left_types) &&
           sd_is_among(right->type, micro->right_types) && !sd_has_float_scales(left) &&
           !sd_has_float_scales(right) &&
           (!micro->contiguous || (left->unit_stride == 1 && right->unit_stride == 1));
}

const sd_microkernel *sd_choose_microkernel(const sd_cpu *cpu, const sd_dot_problem *p) {
    const sd_microkernel *fastest_first[] = {&cpu->kernels.integers, &cpu->kernels.bf16};
    for (int i = 0; i < 2 && p->k >= SOFTDOT_MX_BLOCK; i++) {
        const sd_microkernel *micro = fastest_first[i];
        if ((p->reproducible || sd_min(p->m, p->n) >= micro->fewest_rows) &&
            (takes(micro, &p->a, &p->b) || takes(micro, &p->b, &p->a)))
            return micro;
    }
    return &cpu->kernels.floats;
}

/* As the left operand B needs no transposition, which costs as much as a few rows of A. But A is
 * then padded to whole vectors, and C is transposed instead. */
static bool swaps(const sd_cpu *cpu, const sd_dot_problem *p, const sd_microkernel *micro) {
    if (!micro->swapped_name)
        return !takes(micro, &p->a, &p->b);
    /* So few columns would leave most lanes empty. */
    if (p->n <= cpu->kernels.lanes / 4 && p->m / 2 >= cpu->kernels.lanes)
        return true;
    const int64_t rows_of_transposing = cpu->kernels.lanes == 8 ? 2 : 6; /* measured */
    return p->m <= sd_min(FEW_ROWS, p->k / 2) && p->n > 4 * FEW_ROWS &&
           !sd_rows_are_adjacent(&p->b) &&
           sd_round_up(p->m, cpu->kernels.lanes) <
               sd_round_up(p->m, micro->row_step) + rows_of_transposing;
}

static int64_t largest_tile(const sd_dot_problem *p, const sd_cpu_plan *plan) {
    const sd_microkernel *micro = plan->microkernel;
    const int64_t scales =
        sd_max(sd_scale_count(p->a.type, micro->depth), sd_scale_count(p->b.type, micro->depth));
    int64_t largest = micro->outruns_l3 && p->m > FEW_ROWS ? TILE_IN_L2 : SD_LARGEST_TILE;
    /* A gated tile keeps the sums of its gates and its ups in the cache as well. */
    if (largest * scales > SD_PATCH_SCALES || p->gating.on)
        largest = SD_LARGEST_TILE / 2;
    /* Smaller tiles let more threads share the workspace. */
    while (largest > SD_LARGEST_TILE / 4 &&
           plan->threads * largest * (largest + 2 * SD_DOT_PITCH) * (int64_t)sizeof(float) >
               SD_CPU_WORKSPACE)
        largest /= 2;
    return largest;
}

void sd_plan_packed(const sd_cpu *cpu, const sd_dot_problem *p, sd_cpu_plan *plan) {
    const sd_microkernel *micro = sd_choose_microkernel(cpu, p);
    const int64_t in_l2 = cpu->topology->l2_bytes / 2 / micro->column_bytes;
    plan->swapped = swaps(cpu, p, micro);
    plan->kernel = plan->swapped && micro->swapped_name ? micro->swapped_name : micro->name;
    plan->microkernel = micro;
    plan->multiply_tile = packed_tile;
    choose_tiles(p, largest_tile(p, plan), plan);
    plan->packed_columns = sd_even_size(
        plan->tile_columns, sd_ceil_div(plan->tile_columns, sd_max(in_l2, 64)), micro->columns);
    plan->keeps_strips = keeps_strips(plan->swapped ? &p->b : &p->a, p->k, plan);
    plan->thread_bytes = plan->packed_columns * micro->column_bytes +
                         (plan->keeps_strips ? plan->tile_rows : micro->rows) * micro->row_bytes;
}
