/* Lines along rows: how they are cut into blocks, and faster ways through whole ones. Long rows get
 * the bits that split.c would give them. */
#include "cpu/softmax/partials.h"
#include "cpu/softmax/tile.h"

#define BLOCK_UNIT INT64_C(128) /* elements in a turn of the widest main loop */

/* Tiles of short rows are cheap to find, and fit the stack. */
static void short_task(const void *argument, int thread, int64_t begin, int64_t end) {
    (void)thread;
    _Alignas(SD_CACHE_LINE) float values[SD_PANEL_FLOATS + SD_WIDEST_VECTOR];
    sd_tile t;
    for (sd_tile_open(&t, argument, values); begin < end; begin += t.lines) {
        sd_tile_move(&t, begin,
                     sd_neighbours(&t.p->lines, begin, sd_min(end, begin + t.plan->lines)));
        sd_tile_run_panel(&t);
    }
}

static sd_block input_block(const sd_tile *t, const char *x, int64_t b) {
    const int64_t first = b * t->plan->depth;
    return (sd_block){x + first * t->p->step[SD_IN], sd_min(t->plan->depth, t->p->length - first),
                      0};
}

/* Each row is written while the next one is computed, and each block finds the next one's maximum,
 * so that memory stays as busy as it is in a copy. */
static void pipelined_task(const void *argument, int thread, int64_t begin, int64_t end) {
    const sd_cpu_job *job = argument;
    float *held = sd_thread_scratch(job, thread), max[SD_SEGMENTS];
    sd_row_output outputs[SD_SEGMENTS];
    sd_tile t;
    sd_tile_open(&t, job, held);
    const sd_softmax_problem *p = t.p;
    const int64_t blocks = t.plan->panels, depth = t.plan->depth;
    int64_t offset[SD_SOFTMAX_VIEWS];
    sd_loop_offsets(&p->lines, begin, SD_SOFTMAX_VIEWS, offset);
    sd_block next = input_block(&t, p->data[SD_IN] + offset[SD_IN], 0);
    next.max = t.kernels->row_max(p->in_type, next.x, next.count);
    for (sd_line l = {p, t.o, begin}; l.index < end; l.index++) {
        const char *x = next.x;
        char *y = p->data[SD_OUT] + offset[SD_OUT];
        sd_loop_offsets(&p->lines, sd_min(l.index + 1, end - 1), SD_SOFTMAX_VIEWS, offset);
        sd_totals whole = {0, 0};
        for (int64_t b = 0; b < blocks; b++) {
            const sd_block block = next;
            next = b + 1 < blocks      ? input_block(&t, x, b + 1)
                   : l.index + 1 < end ? input_block(&t, p->data[SD_IN] + offset[SD_IN], 0)
                                       : (sd_block){NULL, 0, 0};
            const sd_totals part = {block.max,
                                    t.kernels->row_hold(&t.math, &block, held + b * depth, &next,
                                                        l.index > begin ? &outputs[b] : NULL)};
            whole = b == 0 ? part : sd_merge(t.factors->late, whole, part);
            max[b] = block.max;
            outputs[b].to = y + b * depth * p->step[SD_OUT];
        }
        sd_norm n =
            t.lines_differ ? sd_close_line(&l, whole, true, false) : (sd_norm){whole.sum, 1, 0};
        if (t.lines_differ && isnan(n.sum + n.share)) /* rounding to bf16 expects no payload */
            n = (sd_norm){NAN, 1, 0};
        for (int64_t b = 0; b < blocks; b++)
            outputs[b].last = sd_affine_of(t.math.log, t.factors->gain, max[b] != whole.max,
                                           sd_gap(t.factors->late, max[b], whole.max), n);
    }
    for (int64_t b = 0; b < blocks; b++)
        t.kernels->row_write(&t.math, held + b * depth, input_block(&t, p->data[SD_IN], b).count,
                             &outputs[b]);
    t.kernels->fence();
}

static void run_whole_rows(const sd_cpu_job *job) {
    const sd_softmax_problem *p = &job->problem->softmax;
    sd_parallel(job->plan->threads, p->lines.count,
                p->length > SD_SHORT_ROW ? pipelined_task : short_task, job);
}

/* It needs a next row, and contiguous elements that are their own logits. */
static bool suits_pipeline(const sd_softmax_problem *p, const sd_softmax_options *o) {
    return !sd_is_backward(p) && o->stage == SD_WHOLE_LINES && sd_writes_elements(p, o) &&
           sd_softmax_adjacent(p, p->step) && !sd_is_overlaid(p, o) && !o->reproducible &&
           !sd_needs_distances(p) && (p->lines.count > 1 || p->length <= SD_PANEL_FLOATS);
}

void sd_cpu_plan_rows(const sd_cpu *cpu, const sd_problem *problem, sd_cpu_plan *plan) {
    const sd_softmax_problem *p = &problem->softmax;
    const bool is_short = p->length <= SD_SHORT_ROW;
    /* Only the pipeline has three blocks in the cache at a time. */
    const bool pipelines = suits_pipeline(p, sd_options_of(problem));
    /* Blocks of one size scan each other in step. */
    const int64_t pieces = sd_ceil_div(
        p->length, pipelines ? SD_ROW_BLOCK_BYTES / sd_softmax_bytes(p, SD_IN) : SD_PANEL_FLOATS);
    const int64_t depth =
        sd_min(p->length, sd_round_up(sd_ceil_div(p->length, pieces), BLOCK_UNIT));
    plan->softmax = (sd_tile_plan){&sd_row_steps,
                                   .along = true,
                                   .moments = plan->softmax.moments,
                                   .limbs = plan->softmax.limbs,
                                   .lines = p->length <= SD_SHORT_ROW / 4   ? 64
                                            : p->length <= SD_SHORT_ROW / 2 ? 32
                                                                            : 16,
                                   .depth = depth,
                                   .panels = depth == p->length ? 1 : sd_ceil_div(p->length, depth),
                                   .fold = 1,
                                   .apart = 1};
    const int64_t blocks = plan->softmax.panels;
    if (!is_short && (!pipelines || blocks > SD_SEGMENTS ||
                      (blocks >= 4 && sd_shares_unevenly(p->lines.count, plan->threads)))) {
        sd_share_tiles(cpu, problem, plan);
        return;
    }
    plan->kernel = is_short ? "softmax_short_rows" : "softmax_rows";
    plan->run = run_whole_rows;
    plan->threads = (int)sd_min(plan->threads, p->lines.count);
    plan->thread_bytes = is_short ? 0 : (p->length + 2 * SD_WIDEST_VECTOR) * (int64_t)sizeof(float);
}
