/* Loop nests for contiguous lines.
 *
 * A row is cut into blocks that fit L1. Each block is held against its own maximum, and gets a
 * factor once the whole row is known. A row that one thread takes and a row that threads split use
 * the same blocks and merge them in the same order, so both give the same bits. */
#include "cpu/softmax/softmax.h"

#define BLOCK INT64_C(2048) /* elements */
#define SEGMENTS 256        /* the most partial results that are kept for a row */
#define WAVE 64             /* rows that are split at a time */

static int64_t blocks_of(const sd_softmax_problem *p) {
    return sd_ceil_div(p->length, BLOCK);
}

static int64_t held_floats(int64_t length) {
    return sd_round_up(length, SD_WIDEST_VECTOR) + SD_WIDEST_VECTOR;
}

/* Moves a row's pointers to block `b`, and returns its length. */
static int64_t block_at(const sd_softmax_problem *p, char *const *row, int64_t b, char **at) {
    for (int v = 0; v < SD_SOFTMAX_VIEWS; v++)
        at[v] = row[v] + b * BLOCK * p->step[v];
    return sd_min(BLOCK, p->length - b * BLOCK);
}

/* ---- A thread takes whole rows ---- */

static void short_task(const void *argument, int thread, int64_t begin, int64_t end) {
    (void)thread;
    const sd_cpu_job *job = argument;
    const sd_softmax_problem *p = &job->problem->softmax;
    const sd_softmax_math math = sd_math_of(job);
    const int last = p->lines.rank - 1;
    const int64_t extent = p->lines.extent[last], *stride = p->lines.stride[last];
    while (begin < end) {
        const int64_t rows = sd_min(end - begin, extent - begin % extent);
        char *at[SD_SOFTMAX_VIEWS];
        sd_line_at(p, begin, at);
        job->kernels->short_rows(&math, at[SD_IN], stride[SD_IN], at[SD_OUT], stride[SD_OUT], rows,
                                 p->length);
        begin += rows;
    }
}

/* Each row is written while the next one is computed. */
static void forward_task(const void *argument, int thread, int64_t begin, int64_t end) {
    const sd_cpu_job *job = argument;
    const sd_softmax_problem *p = &job->problem->softmax;
    const sd_softmax_math math = sd_math_of(job);
    const int64_t blocks = blocks_of(p);
    float *held = sd_thread_scratch(job, thread);
    sd_row_output outputs[SEGMENTS];
    double max[SEGMENTS];
    char *row[SD_SOFTMAX_VIEWS], *next[SD_SOFTMAX_VIEWS], *at[SD_SOFTMAX_VIEWS];
    sd_line_at(p, begin, next);
    for (int64_t r = begin; r < end; r++) {
        memcpy(row, next, sizeof row);
        sd_line_at(p, sd_min(r + 1, end - 1), next);
        sd_partial whole = SD_NO_PARTIAL;
        for (int64_t b = 0; b < blocks; b++) {
            const int64_t count = block_at(p, row, b, at);
            const char *ahead = b + 1 < blocks ? at[SD_IN] + count * p->step[SD_IN] : next[SD_IN];
            const sd_partial part = job->kernels->row_hold(
                &math, at[SD_IN], count, held + b * BLOCK, ahead, r > begin ? &outputs[b] : NULL);
            whole = sd_merge(p, whole, part);
            max[b] = part.max;
            outputs[b].to = at[SD_OUT];
        }
        for (int64_t b = 0; b < blocks; b++)
            outputs[b].finish = sd_finish_of(p, max[b], whole);
    }
    for (int64_t b = 0; b < blocks && begin < end; b++)
        job->kernels->row_write(&math, held + b * BLOCK, block_at(p, row, b, at), &outputs[b]);
    job->kernels->fence();
}

/* The gradient of each row prefetches the next, whose sum then comes from the cache. */
static void backward_task(const void *argument, int thread, int64_t begin, int64_t end) {
    (void)thread;
    const sd_cpu_job *job = argument;
    const sd_softmax_problem *p = &job->problem->softmax;
    const sd_softmax_math math = sd_math_of(job);
    char *row[SD_SOFTMAX_VIEWS], *at[SD_SOFTMAX_VIEWS];
    for (int64_t r = begin; r < end; r++) {
        sd_line_at(p, r, row);
        double sum = 0;
        for (int64_t b = 0; b < blocks_of(p); b++) {
            const int64_t count = block_at(p, row, b, at);
            sum += job->kernels->row_sum(&math, at[SD_IN], at[SD_GRAD], count);
        }
        job->kernels->row_gradient(&math, row, p->lines.stride[p->lines.rank - 1], p->length,
                                   (float)sum);
    }
    job->kernels->fence();
}

static void run_short(const sd_cpu_job *job) {
    sd_parallel(job->plan.threads, job->problem->softmax.lines.count, short_task, job);
}

static void run_whole(const sd_cpu_job *job) {
    const sd_softmax_problem *p = &job->problem->softmax;
    sd_parallel(job->plan.threads, p->lines.count, p->backward ? backward_task : forward_task, job);
}

/* ---- Threads share rows: one phase for the segments' statistics, and one for the output ---- */

typedef struct wave {
    const sd_cpu_job *job;
    int64_t first_row;
    sd_partial *partials; /* [row][segment] */
    float *kept;          /* [row][held_floats], if the plan keeps them */
    bool finishing;
} wave;

static int64_t blocks_per_segment(const sd_softmax_problem *p) {
    return sd_ceil_div(blocks_of(p), SEGMENTS);
}

static void finish_block(const sd_cpu_job *job, const sd_softmax_math *math, char *const *at,
                         int64_t count, float *held, sd_partial part, sd_partial whole) {
    const sd_softmax_problem *p = &job->problem->softmax;
    const int64_t block_bytes = count * p->step[SD_IN];
    if (p->backward) {
        const int64_t ahead[SD_SOFTMAX_VIEWS] = {0, block_bytes, block_bytes};
        job->kernels->row_gradient(math, at, ahead, count, (float)whole.sum);
        return;
    }
    if (!job->plan.keep)
        part = job->kernels->row_hold(math, at[SD_IN], count, held, at[SD_IN] + block_bytes, NULL);
    const sd_row_output output = {at[SD_OUT], sd_finish_of(p, part.max, whole)};
    job->kernels->row_write(math, held, count, &output);
}

static sd_partial measure_block(const sd_cpu_job *job, const sd_softmax_math *math, char *const *at,
                                int64_t count, float *held) {
    const sd_softmax_problem *p = &job->problem->softmax;
    if (p->backward)
        return (sd_partial){0, job->kernels->row_sum(math, at[SD_IN], at[SD_GRAD], count)};
    return job->kernels->row_hold(math, at[SD_IN], count, held, at[SD_IN] + count * p->step[SD_IN],
                                  NULL);
}

static void segments_task(const void *argument, int thread, int64_t begin, int64_t end) {
    const wave *w = argument;
    const sd_cpu_job *job = w->job;
    const sd_softmax_problem *p = &job->problem->softmax;
    const sd_softmax_math math = sd_math_of(job);
    const int64_t segments = job->plan.segments, blocks = blocks_per_segment(p);
    sd_partial whole = SD_NO_PARTIAL;
    for (int64_t item = begin; item < end; item++) {
        const int64_t r = item / segments, s = item % segments;
        if (!w->finishing) {
            w->partials[item] = SD_NO_PARTIAL;
        } else if (item == begin || s == 0) {
            whole = SD_NO_PARTIAL;
            for (int64_t i = 0; i < segments; i++)
                whole = sd_merge(p, whole, w->partials[r * segments + i]);
        }
        char *row[SD_SOFTMAX_VIEWS], *at[SD_SOFTMAX_VIEWS];
        sd_line_at(p, w->first_row + r, row);
        for (int64_t b = s * blocks; b < sd_min((s + 1) * blocks, blocks_of(p)); b++) {
            const int64_t count = block_at(p, row, b, at);
            float *held = job->plan.keep ? w->kept + r * held_floats(p->length) + b * BLOCK
                                         : sd_thread_scratch(job, thread);
            if (w->finishing)
                finish_block(job, &math, at, count, held, w->partials[item], whole);
            else
                w->partials[item] =
                    sd_merge(p, w->partials[item], measure_block(job, &math, at, count, held));
        }
    }
    job->kernels->fence();
}

static int64_t partials_bytes(const sd_cpu_plan *plan) {
    return sd_round_up(plan->wave * plan->segments * (int64_t)sizeof(sd_partial), SD_CACHE_LINE);
}

static void run_split(const sd_cpu_job *job) {
    const int64_t rows = job->problem->softmax.lines.count;
    wave w = {job, 0, (void *)job->workspace, (void *)(job->workspace + partials_bytes(&job->plan)),
              false};
    for (; w.first_row < rows; w.first_row += job->plan.wave) {
        const int64_t items = sd_min(job->plan.wave, rows - w.first_row) * job->plan.segments;
        w.finishing = false;
        sd_parallel(job->plan.threads, items, segments_task, &w);
        w.finishing = true;
        sd_parallel(job->plan.threads, items, segments_task, &w);
    }
}

static void plan_split(const sd_cpu *cpu, const sd_softmax_problem *p, sd_cpu_plan *plan) {
    /* A wave is as many rows as the threads' caches hold between the phases. */
    const int64_t row_bytes = held_floats(p->length) * (int64_t)sizeof(float);
    const int64_t fitting = plan->threads * cpu->topology->share_bytes / 2 / row_bytes;
    plan->kernel = "softmax_rows_split";
    plan->run = run_split;
    plan->segments = sd_ceil_div(blocks_of(p), blocks_per_segment(p));
    plan->wave = sd_min(sd_min(p->lines.count, WAVE), sd_max(fitting, 1));
    plan->keep = !p->backward && fitting > 0 && blocks_per_segment(p) == 1;
    plan->shared_bytes = partials_bytes(plan) + (plan->keep ? plan->wave * row_bytes : 0);
    plan->thread_bytes = held_floats(BLOCK) * (int64_t)sizeof(float);
}

void sd_cpu_plan_rows(const sd_cpu *cpu, const sd_softmax_problem *p, sd_cpu_plan *plan) {
    const int64_t rows = p->lines.count;
    const bool uneven = 4 * sd_round_up(rows, plan->threads) > 5 * rows;
    if (blocks_of(p) > SEGMENTS || (uneven && blocks_of(p) >= 4)) {
        plan_split(cpu, p, plan);
        return;
    }
    const bool is_short = p->length <= SD_SHORT_ROW;
    plan->threads = (int)sd_min(plan->threads, rows);
    plan->stream &= !is_short;
    plan->kernel = is_short && !p->backward ? "softmax_short_rows" : "softmax_rows";
    plan->run = is_short && !p->backward ? run_short : run_whole;
    if (!is_short && !p->backward)
        plan->thread_bytes = held_floats(p->length) * (int64_t)sizeof(float);
}
