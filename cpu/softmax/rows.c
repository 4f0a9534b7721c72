/* Loop nests for contiguous lines.
 *
 * A row is cut into blocks that fit L1. Each block is held against its own maximum, and gets a
 * factor once the whole row is known. A row that one thread takes and a row that threads split use
 * the same blocks and merge them in the same order, so both give the same bits. */
#include "cpu/softmax/partials.h"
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

static sd_block input_block(const sd_softmax_problem *p, const char *x, int64_t b) {
    return (sd_block){x + b * BLOCK * p->step[SD_IN], sd_min(BLOCK, p->length - b * BLOCK), 0};
}

static sd_partial merge(const sd_softmax_math *math, bool first, sd_partial whole,
                        sd_partial part) {
    if (first || math->backward)
        return (sd_partial){part.max, (first ? 0 : whole.sum) + part.sum};
    return sd_merge(math->scale, whole, part);
}

/* A row of one block has no use for an exp. */
static sd_finish finish_of(const sd_softmax_math *math, float max, sd_partial whole) {
    if (!math->log && max == whole.max)
        return (sd_finish){(float)(1 / whole.sum), 0};
    return sd_finish_of(math, math->log, max, whole);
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
        job->kernels->short_rows(&math, at, stride, rows, p->length);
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
    float max[SEGMENTS];
    char *row[SD_SOFTMAX_VIEWS], *next_row[SD_SOFTMAX_VIEWS];
    sd_line_at(p, begin, next_row);
    sd_block next = input_block(p, next_row[SD_IN], 0);
    next.max = job->kernels->row_max(p->in_type, next.x, next.count);
    for (int64_t r = begin; r < end; r++) {
        memcpy(row, next_row, sizeof row);
        sd_line_at(p, sd_min(r + 1, end - 1), next_row);
        sd_partial whole = SD_NO_PARTIAL;
        for (int64_t b = 0; b < blocks; b++) {
            const sd_block block = next;
            next = b + 1 < blocks ? input_block(p, row[SD_IN], b + 1)
                   : r + 1 < end  ? input_block(p, next_row[SD_IN], 0)
                                  : (sd_block){NULL, 0, 0};
            const float sum = job->kernels->row_hold(&math, &block, held + b * BLOCK, &next,
                                                     r > begin ? &outputs[b] : NULL);
            whole = merge(&math, b == 0, whole, (sd_partial){block.max, sum});
            max[b] = block.max;
            outputs[b].to = row[SD_OUT] + b * BLOCK * p->step[SD_OUT];
        }
        for (int64_t b = 0; b < blocks; b++)
            outputs[b].finish = finish_of(&math, max[b], whole);
    }
    for (int64_t b = 0; b < blocks && begin < end; b++)
        job->kernels->row_write(&math, held + b * BLOCK, sd_min(BLOCK, p->length - b * BLOCK),
                                &outputs[b]);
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

/* A thread's scratch. The shared one has a partial for each segment of a wave, and then the rows'
 * held values if the plan keeps them. */
typedef struct thread_scratch {
    _Alignas(SD_CACHE_LINE) float held[BLOCK + 2 * SD_WIDEST_VECTOR];
    int64_t merged_row;
    sd_partial whole; /* of that row */
} thread_scratch;

static int64_t blocks_per_segment(const sd_softmax_problem *p) {
    return sd_ceil_div(blocks_of(p), SEGMENTS);
}

static int64_t partials_bytes(const sd_cpu_plan *plan) {
    return sd_round_up(plan->wave * plan->segments * (int64_t)sizeof(sd_partial), SD_CACHE_LINE);
}

/* An f32 output that stays in the cache can hold its own values. Kernels may overrun a block by a
 * vector, so the row's end is left out. */
static int64_t blocks_held_in_output(const sd_softmax_problem *p, const sd_cpu_plan *plan) {
    return p->out_type == SOFTDOT_F32 && !plan->stream ? (p->length - SD_WIDEST_VECTOR) / BLOCK : 0;
}

/* For each row. */
static int64_t kept_bytes(const sd_softmax_problem *p, const sd_cpu_plan *plan) {
    return held_floats(p->length - blocks_held_in_output(p, plan) * BLOCK) * (int64_t)sizeof(float);
}

/* A thread's place in a run of blocks, which ends before `end`. */
typedef struct cursor {
    const sd_cpu_job *job;
    sd_softmax_math math;
    char *row[SD_SOFTMAX_VIEWS];
    int64_t end;
    sd_block next; /* with its maximum, unless it is empty */
} cursor;

static sd_partial measure_block(cursor *c, int64_t b, float *held) {
    const sd_softmax_problem *p = &c->job->problem->softmax;
    const sd_cpu_kernels *kernels = c->job->kernels;
    sd_block block = input_block(p, c->row[SD_IN], b);
    if (p->backward) {
        const char *dy = input_block(p, c->row[SD_GRAD], b).x;
        return (sd_partial){0, kernels->row_sum(&c->math, block.x, dy, block.count)};
    }
    block.max = c->next.count ? c->next.max : kernels->row_max(p->in_type, block.x, block.count);
    c->next = b + 1 < c->end ? input_block(p, c->row[SD_IN], b + 1) : (sd_block){NULL, 0, 0};
    return (sd_partial){block.max, kernels->row_hold(&c->math, &block, held, &c->next, NULL)};
}

static void finish_block(cursor *c, int64_t b, float *held, sd_partial part, sd_partial whole) {
    const sd_softmax_problem *p = &c->job->problem->softmax;
    char *at[SD_SOFTMAX_VIEWS];
    const int64_t count = block_at(p, c->row, b, at), block_bytes = count * p->step[SD_IN];
    if (p->backward) {
        const int64_t ahead[SD_SOFTMAX_VIEWS] = {0, block_bytes, block_bytes};
        c->job->kernels->row_gradient(&c->math, at, ahead, count, (float)whole.sum);
        return;
    }
    if (!c->job->plan.keep)
        part = measure_block(c, b, held);
    const sd_row_output output = {at[SD_OUT], finish_of(&c->math, part.max, whole)};
    c->job->kernels->row_write(&c->math, held, count, &output);
}

/* Does segments [begin, end) of row `r` of the wave. */
static void do_segments(const sd_wave *w, thread_scratch *own, int64_t r, int64_t begin,
                        int64_t end) {
    const sd_cpu_job *job = w->job;
    const sd_softmax_problem *p = &job->problem->softmax;
    const int64_t blocks = blocks_per_segment(p);
    sd_partial *partials = (sd_partial *)job->workspace + r * job->plan.segments;
    float *kept =
        (void *)(job->workspace + partials_bytes(&job->plan) + r * kept_bytes(p, &job->plan));
    cursor c = {job, sd_math_of(job), .end = sd_min(end * blocks, blocks_of(p))};
    sd_line_at(p, w->first + r, c.row);
    if (w->phase == SD_FINISHING && own->merged_row != w->first + r) {
        own->merged_row = w->first + r;
        for (int64_t s = 0; s < job->plan.segments; s++)
            own->whole = merge(&c.math, s == 0, own->whole, partials[s]);
    }
    for (int64_t b = begin * blocks; b < c.end; b++) {
        const int64_t in_scratch = b - blocks_held_in_output(p, &job->plan);
        float *held = !job->plan.keep  ? own->held
                      : in_scratch < 0 ? (float *)c.row[SD_OUT] + b * BLOCK
                                       : kept + in_scratch * BLOCK;
        sd_partial *part = &partials[b / blocks];
        if (w->phase == SD_FINISHING)
            finish_block(&c, b, held, *part, own->whole);
        else
            *part = merge(&c.math, b % blocks == 0, *part, measure_block(&c, b, held));
    }
}

static void segments_task(const void *argument, int thread, int64_t begin, int64_t end) {
    const sd_wave *w = argument;
    const int64_t segments = w->job->plan.segments;
    for (int64_t r = begin / segments; r * segments < end; r++)
        do_segments(w, sd_thread_scratch(w->job, thread), r, sd_max(begin - r * segments, 0),
                    sd_min(end - r * segments, segments));
    w->job->kernels->fence();
}

static void run_split(const sd_cpu_job *job) {
    for (int thread = 0; thread < job->plan.threads; thread++)
        ((thread_scratch *)sd_thread_scratch(job, thread))->merged_row = -1;
    sd_run_waves(job, job->problem->softmax.lines.count, SD_SUMMING, segments_task);
}

static void plan_split(const sd_cpu *cpu, const sd_softmax_problem *p, sd_cpu_plan *plan) {
    /* A wave is as many rows as the threads' caches hold between the phases. */
    const int64_t row_bytes = held_floats(p->length) * (int64_t)sizeof(float);
    const int64_t fitting = sd_keep_budget(cpu, plan->threads) / row_bytes;
    plan->kernel = "softmax_rows_split";
    plan->run = run_split;
    plan->segments = sd_ceil_div(blocks_of(p), blocks_per_segment(p));
    plan->wave = sd_min(sd_min(p->lines.count, WAVE), sd_max(fitting, 1));
    plan->keep = !p->backward && fitting > 0 && blocks_per_segment(p) == 1;
    plan->shared_bytes = partials_bytes(plan) + (plan->keep ? plan->wave * kept_bytes(p, plan) : 0);
    plan->thread_bytes = sizeof(thread_scratch);
}

void sd_cpu_plan_rows(const sd_cpu *cpu, const sd_softmax_problem *p, sd_cpu_plan *plan) {
    const int64_t rows = p->lines.count;
    const bool uneven = sd_shares_unevenly(rows, plan->threads);
    if (blocks_of(p) > SEGMENTS || (uneven && blocks_of(p) >= 4)) {
        plan_split(cpu, p, plan);
        return;
    }
    const bool is_short = p->length <= SD_SHORT_ROW;
    plan->threads = (int)sd_min(plan->threads, rows);
    plan->stream &= !(is_short && p->backward);
    plan->kernel = is_short && !p->backward ? "softmax_short_rows" : "softmax_rows";
    plan->run = is_short && !p->backward ? run_short : run_whole;
    if (!is_short && !p->backward)
        plan->thread_bytes = held_floats(p->length) * (int64_t)sizeof(float);
}
