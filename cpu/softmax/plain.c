/* Calls without options, whose kernels take whole lines where they lie. The smallest calls would
 * feel the cost of finding tiles, and so would a gradient, which has little arithmetic. */
#include "cpu/softmax/tile.h"

#define SLAB_ELEMENTS 32768 /* of the columns in the last loop, which are read twice */
#define LONGEST_COLUMN 128  /* beyond it, folding a narrow tensor pays */
#define FEW_STREAMS 8       /* of memory, which the processor follows by itself */

bool sd_has_plain_rows(const sd_problem *problem) {
    const sd_softmax_problem *p = &problem->softmax;
    return !problem->options && sd_softmax_adjacent(p, p->step) &&
           p->length <= (sd_is_backward(p) ? SD_PANEL_FLOATS : SD_SHORT_ROW);
}

bool sd_has_plain_columns(const sd_problem *problem) {
    const sd_softmax_problem *p = &problem->softmax;
    const int last = p->lines.rank - 1;
    const int64_t lines = p->lines.extent[last];
    const bool stays_cached = p->length <= FEW_STREAMS || lines * p->length <= SLAB_ELEMENTS;
    return !problem->options && sd_is_backward(p) &&
           sd_softmax_adjacent(p, p->lines.stride[last]) && lines >= 4 &&
           p->length <= LONGEST_COLUMN && stays_cached;
}

static void plain_task(const void *argument, int thread, int64_t begin, int64_t end) {
    (void)thread;
    const sd_cpu_job *job = argument;
    const sd_softmax_problem *p = &job->problem->softmax;
    const sd_softmax_factors factors = sd_factors_of(p, &(sd_softmax_options){.cap = 0}, p->scale);
    const sd_softmax_math math = {p->in_type,        p->out_type, sd_is_backward(p), sd_is_log(p),
                                  job->plan->stream, 1,           &factors,          false};
    const bool along = job->plan->softmax.along;
    sd_plain_kernel *kernel = !math.backward ? job->kernels->plain_rows
                              : along        ? job->kernels->plain_row_gradients
                                             : job->kernels->plain_column_gradients;
    for (int64_t offset[SD_SOFTMAX_VIEWS], lines; begin < end; begin += lines) {
        lines = sd_neighbours(&p->lines, begin, end);
        sd_loop_offsets(&p->lines, begin, SD_SOFTMAX_VIEWS, offset);
        char *at[SD_SOFTMAX_VIEWS];
        for (int v = 0; v < SD_SOFTMAX_VIEWS; v++)
            at[v] = p->data[v] + offset[v];
        kernel(&math, at, along ? p->lines.stride[p->lines.rank - 1] : p->step, lines, p->length);
    }
    if (math.backward && math.stream)
        job->kernels->fence();
}

static void run_plain(const sd_cpu_job *job) {
    sd_parallel(job->plan->threads, job->problem->softmax.lines.count, plain_task, job);
}

void sd_cpu_plan_plain(const sd_softmax_problem *p, bool along, sd_cpu_plan *plan) {
    plan->kernel = !along                      ? "softmax_columns"
                   : p->length <= SD_SHORT_ROW ? "softmax_short_rows"
                                               : "softmax_rows";
    plan->run = run_plain;
    plan->softmax.along = along;
    plan->threads = (int)sd_min(plan->threads, p->lines.count);
}
