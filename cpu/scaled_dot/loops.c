/* The loop nests of scaled dot.
 *
 * A thread owns tiles of C, sums each in f32 scratch over all of K, and converts it once. Threads
 * share nothing and never wait, and an element's sum does not depend on the tile that holds it. */
#include "cpu/device.h"

#define GRAIN 1e6 /* multiply-adds */
#define LARGEST_TILE INT64_C(768)
#define STREAM_LIMIT 8              /* rows of A up to which packing B does not pay */
#define STREAM_DEPTH INT64_C(4096)  /* of A's decoded rows */
#define STREAM_COLUMNS INT64_C(512) /* rows of B for each decoding of A */
#define STREAM_GROUP INT64_C(8)     /* rows of B that stay in L1 for a second pass */

typedef struct tile {
    sd_matrix a, b;
    char *c;
    int64_t row, rows, column, columns;
    float *sums;
    int64_t pitch;
} tile;

static int64_t tile_count(const sd_dot_problem *p, const sd_cpu_plan *plan) {
    return p->batch.count * sd_ceil_div(p->m, plan->tile_rows) *
           sd_ceil_div(p->n, plan->tile_columns);
}

/* One line more than the width spreads a tile's rows over the cache sets. */
static int64_t sums_pitch(const sd_cpu_plan *plan) {
    return plan->tile_columns + 16;
}

static tile tile_at(const sd_cpu_job *job, int thread, int64_t index) {
    const sd_dot_problem *p = &job->problem->dot;
    const sd_cpu_plan *plan = &job->plan;
    const int64_t down = sd_ceil_div(p->m, plan->tile_rows);
    const int64_t across = sd_ceil_div(p->n, plan->tile_columns);
    int64_t offset[SD_DOT_VIEWS];
    sd_loop_offsets(&p->batch, index / across / down, SD_DOT_VIEWS, offset);
    tile t = {.a = sd_matrix_at(&p->a, offset[SD_A], offset[SD_A_SCALES]),
              .b = sd_matrix_at(&p->b, offset[SD_B], offset[SD_B_SCALES]),
              .c = p->c + offset[SD_C],
              .row = index / across % down * plan->tile_rows,
              .column = index % across * plan->tile_columns,
              .sums = sd_thread_scratch(job, thread),
              .pitch = sums_pitch(plan)};
    t.rows = sd_min(plan->tile_rows, p->m - t.row);
    t.columns = sd_min(plan->tile_columns, p->n - t.column);
    return t;
}

static void clear_tile(const tile *t) {
    memset(t->sums, 0, (size_t)(t->rows * t->pitch) * sizeof(float));
}

static void write_tile(const sd_cpu_job *job, const tile *t) {
    const sd_dot_problem *p = &job->problem->dot;
    for (int64_t i = 0; i < t->rows; i++)
        job->kernels->store(p->c_type,
                            t->c + (t->row + i) * p->c_row_stride + t->column * p->c_column_stride,
                            p->c_column_stride, t->sums + i * t->pitch, t->columns);
}

/* ---- Packed: a strip of A stays in L1 while panels of B stream from L2 ---- */

static void multiply_slice(const sd_cpu_job *job, const tile *t, int64_t k, float *a, float *b) {
    const sd_cpu_kernels *kernels = job->kernels;
    const int64_t depth = sd_min(SD_DOT_DEPTH, job->problem->dot.k - k);
    const int64_t spare_rows = sd_round_up(t->rows, kernels->dot_rows) - t->rows;
    kernels->decode_rows(&(sd_window){&t->a, t->row, t->rows, k, depth}, a, SD_DOT_PITCH);
    memset(a + t->rows * SD_DOT_PITCH, 0, (size_t)(spare_rows * SD_DOT_PITCH) * sizeof(float));
    for (int64_t first = 0; first < t->columns; first += job->plan.packed_columns) {
        const int64_t columns = sd_min(job->plan.packed_columns, t->columns - first);
        kernels->decode_panels(&(sd_window){&t->b, t->column + first, columns, k, depth}, b);
        for (int64_t i = 0; i < t->rows; i += kernels->dot_rows)
            for (int64_t j = 0; j < columns; j += kernels->dot_columns)
                kernels->dot_tile(a + i * SD_DOT_PITCH, b + j * SD_DOT_DEPTH, depth,
                                  t->sums + i * t->pitch + first + j, t->pitch, k > 0);
    }
}

static void packed_task(const void *argument, int thread, int64_t begin, int64_t end) {
    const sd_cpu_job *job = argument;
    for (int64_t index = begin; index < end; index++) {
        const tile t = tile_at(job, thread, index);
        float *a = t.sums + job->plan.tile_rows * t.pitch;
        float *b = a + job->plan.tile_rows * SD_DOT_PITCH;
        if (job->problem->dot.k == 0)
            clear_tile(&t);
        for (int64_t k = 0; k < job->problem->dot.k; k += SD_DOT_DEPTH)
            multiply_slice(job, &t, k, a, b);
        write_tile(job, &t);
    }
}

static void run_packed(const sd_cpu_job *job) {
    sd_parallel(job->plan.threads, tile_count(&job->problem->dot, &job->plan), packed_task, job);
}

/* ---- Streamed: B goes from memory to registers, once ---- */

static int64_t stream_pitch(const sd_dot_problem *p) {
    return sd_round_up(sd_min(p->k, STREAM_DEPTH), SOFTDOT_MX_BLOCK) + 16;
}

static void stream_task(const void *argument, int thread, int64_t begin, int64_t end) {
    const sd_cpu_job *job = argument;
    const sd_dot_problem *p = &job->problem->dot;
    const int64_t a_pitch = stream_pitch(p);
    for (int64_t index = begin; index < end; index++) {
        const tile t = tile_at(job, thread, index);
        float *a = t.sums + t.rows * t.pitch;
        clear_tile(&t);
        for (int64_t k = 0; k < p->k; k += STREAM_DEPTH) {
            const int64_t depth = sd_min(STREAM_DEPTH, p->k - k);
            job->kernels->decode_rows(&(sd_window){&t.a, 0, t.rows, k, depth}, a, a_pitch);
            for (int64_t j = 0; j < t.columns; j += STREAM_GROUP) {
                const sd_window b = {&t.b, t.column + j, sd_min(STREAM_GROUP, t.columns - j), k,
                                     depth};
                for (int64_t i = 0; i < t.rows; i += SD_STREAM_ROWS)
                    job->kernels->stream_dot(&b, a + i * a_pitch,
                                             sd_min(SD_STREAM_ROWS, t.rows - i), a_pitch,
                                             t.sums + i * t.pitch + j, t.pitch);
            }
        }
        write_tile(job, &t);
    }
}

static void run_stream(const sd_cpu_job *job) {
    sd_parallel(job->plan.threads, tile_count(&job->problem->dot, &job->plan), stream_task, job);
}

/* ---- Planning ---- */

static int64_t even_size(int64_t extent, int64_t pieces, int64_t multiple) {
    return sd_round_up(sd_ceil_div(extent, pieces), multiple);
}

/* Tries grids from the coarsest that the scratch allows, and keeps the one on which the busiest
 * thread has least to do. Packing a row costs about as much as multiplying it by 16 others. */
static void choose_tiles(const sd_cpu_kernels *kernels, const sd_dot_problem *p,
                         sd_cpu_plan *plan) {
    int64_t down = sd_ceil_div(p->m, LARGEST_TILE), across = sd_ceil_div(p->n, LARGEST_TILE);
    sd_cpu_plan trial = *plan;
    double best = 0;
    for (int attempt = 0; attempt < 8 + plan->threads; attempt++) {
        trial.tile_rows = even_size(p->m, down, kernels->dot_rows);
        trial.tile_columns =
            even_size(p->n, across, sd_max(kernels->dot_columns, SD_WIDEST_VECTOR));
        const int64_t work =
            trial.tile_rows * trial.tile_columns + 16 * (trial.tile_rows + trial.tile_columns);
        const double cost =
            (double)sd_ceil_div(tile_count(p, &trial), plan->threads) * (double)work;
        if (attempt == 0 || cost < best) {
            best = cost;
            *plan = trial;
        }
        ++*(trial.tile_rows > trial.tile_columns ? &down : &across);
    }
}

void sd_cpu_plan_dot(const sd_cpu *cpu, const sd_dot_problem *p, sd_cpu_plan *plan) {
    /* However few rows A has, decoding B costs as much as several. */
    const double work =
        (double)p->batch.count * (double)(p->m + 4) * (double)p->n * (double)(p->k + 8);
    plan->threads = sd_threads_for(cpu, work, GRAIN);
    int64_t floats;
    if (p->m <= STREAM_LIMIT && p->b.unit_stride == sd_unit_bytes(p->b.type)) {
        const int64_t pieces = sd_round_up(sd_ceil_div(p->n, STREAM_COLUMNS), plan->threads);
        plan->kernel = "dot_stream";
        plan->run = run_stream;
        plan->tile_rows = p->m;
        plan->tile_columns = even_size(p->n, pieces, SD_WIDEST_VECTOR);
        floats = p->m * stream_pitch(p);
    } else {
        const int64_t in_l2 = cpu->topology->l2_bytes / 2 / (SD_DOT_DEPTH * (int64_t)sizeof(float));
        plan->kernel = "dot_packed";
        plan->run = run_packed;
        choose_tiles(&cpu->kernels, p, plan);
        plan->packed_columns =
            even_size(plan->tile_columns, sd_ceil_div(plan->tile_columns, sd_max(in_l2, 64)),
                      cpu->kernels.dot_columns);
        floats = plan->tile_rows * SD_DOT_PITCH + plan->packed_columns * SD_DOT_DEPTH;
    }
    plan->threads = (int)sd_min(plan->threads, tile_count(p, plan));
    plan->thread_bytes = (floats + plan->tile_rows * sums_pitch(plan)) * (int64_t)sizeof(float);
}
