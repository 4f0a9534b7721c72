/* The loop nest for a left operand of few rows. That one is decoded, and the right one goes from
 * memory to registers, once. */
#include "cpu/scaled_dot/tile.h"

#define MOST_ROWS 8          /* up to which packing does not pay */
#define DEPTH INT64_C(16384) /* of the decoded rows */
#define L1_FLOATS 5120       /* of them, that stay in L1 */
#define GROUP INT64_C(16)    /* rows of the right operand that stay there for a second pass */

/* A thread's scratch after the sums. A tile often needs the same rows as the one before it. */
typedef struct decoded {
    const void *data, *scales; /* whose rows these are, or NULL */
    _Alignas(SD_CACHE_LINE) float rows[];
} decoded;

static int64_t pitch_of(const sd_dot_problem *p) {
    return sd_round_up(sd_min(p->k, DEPTH), SOFTDOT_MX_BLOCK) + 16;
}

static void decode_left(const sd_cpu_job *job, const sd_tile *t, int64_t k, int64_t depth) {
    const sd_dot_problem *p = &job->problem->dot;
    decoded *left = t->rest;
    if (depth == p->k && left->data == t->left.data && left->scales == t->left.scales)
        return;
    left->data = t->left.data;
    left->scales = t->left.scales;
    job->kernels->decode_rows(&(sd_window){&t->left, 0, t->rows, k, depth}, left->rows,
                              pitch_of(p));
    for (int64_t i = 0; i < t->rows && !sd_rows_are_adjacent(&t->right); i++)
        job->kernels->stream_order(t->right.type, left->rows + i * pitch_of(p), depth);
}

/* Takes a window in slices of `depth`, and each slice past all the decoded rows. */
static void stream_window(const sd_cpu_job *job, const sd_tile *t, sd_stream_kernel *kernel,
                          const sd_window *w, int64_t depth) {
    const int64_t passes = sd_ceil_div(t->rows, SD_STREAM_ROWS),
                  pitch = pitch_of(&job->problem->dot);
    const float *left = ((const decoded *)t->rest)->rows;
    for (int64_t k = 0; k < w->depth; k += depth) {
        const sd_window slice = {w->matrix, w->row, w->rows, w->k + k, sd_min(depth, w->depth - k)};
        for (int64_t pass = 0; pass < passes; pass++) {
            const int64_t i = t->rows * pass / passes, end = t->rows * (pass + 1) / passes;
            kernel(&slice, left + i * pitch + k, end - i, pitch,
                   t->sums + i * t->pitch + w->row - t->column, t->pitch);
        }
    }
}

static void stream_slab(const sd_cpu_job *job, const sd_tile *t, int64_t k, int64_t depth) {
    const sd_cpu_kernels *kernels = job->kernels;
    if (sd_rows_are_adjacent(&t->right)) {
        stream_window(job, t, kernels->stream_across,
                      &(sd_window){&t->right, t->column, t->columns, k, depth}, SOFTDOT_MX_BLOCK);
        return;
    }
    const int64_t slices = sd_ceil_div(depth * sd_min(t->rows, SD_STREAM_ROWS), L1_FLOATS);
    for (int64_t j = 0; j < t->columns; j += GROUP)
        stream_window(
            job, t, kernels->stream_along,
            &(sd_window){&t->right, t->column + j, sd_min(GROUP, t->columns - j), k, depth},
            sd_even_size(depth, slices, INT64_C(4) * SOFTDOT_MX_BLOCK));
}

static void stream_task(const void *argument, int thread, int64_t begin, int64_t end) {
    const sd_cpu_job *job = argument;
    const sd_dot_problem *p = &job->problem->dot;
    for (int64_t index = begin; index < end; index++) {
        const sd_tile t = sd_tile_at(job, thread, index);
        sd_clear_tile(&t);
        for (int64_t k = 0; k < p->k; k += DEPTH) {
            decode_left(job, &t, k, sd_min(DEPTH, p->k - k));
            stream_slab(job, &t, k, sd_min(DEPTH, p->k - k));
        }
        sd_write_tile(job, &t);
    }
}

static void run(const sd_cpu_job *job) {
    for (int thread = 0; thread < job->plan.threads; thread++)
        *(decoded *)sd_tile_at(job, thread, 0).rest = (decoded){NULL, NULL};
    sd_parallel(job->plan.threads, sd_tile_count(&job->problem->dot, &job->plan), stream_task, job);
}

static bool can_stream(int64_t left_rows, const sd_matrix *right) {
    return left_rows <= MOST_ROWS &&
           (right->unit_stride == sd_unit_bytes(right->type) || sd_rows_are_adjacent(right));
}

bool sd_plan_stream(const sd_dot_problem *p, sd_cpu_plan *plan) {
    plan->swapped = p->n < p->m && can_stream(p->n, &p->a);
    if (!plan->swapped && !can_stream(p->m, &p->b))
        return false;
    /* Narrow tiles balance the threads. Wide ones repay a decoding that cannot be shared, and give
     * long runs of memory across rows. */
    const bool across = sd_rows_are_adjacent(plan->swapped ? &p->a : &p->b);
    const int64_t columns = sd_right_rows(p, plan), widest = across || p->k > DEPTH ? 1024 : 64;
    plan->kernel = across ? "dot_stream_across" : "dot_stream";
    plan->run = run;
    plan->tile_rows = sd_left_rows(p, plan);
    plan->tile_columns =
        sd_even_size(columns, sd_round_up(sd_ceil_div(columns, widest), plan->threads), GROUP);
    plan->thread_bytes =
        (int64_t)sizeof(decoded) + plan->tile_rows * pitch_of(p) * (int64_t)sizeof(float);
    return true;
}
