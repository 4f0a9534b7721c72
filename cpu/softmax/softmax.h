/* What the softmax loop nests share. */
#ifndef SOFTDOT_CPU_SOFTMAX_SOFTMAX_H
#define SOFTDOT_CPU_SOFTMAX_SOFTMAX_H

#include <math.h>

#include "cpu/device.h"

/* Each fills in the rest of a plan whose `threads` and `stream` are set. */
void sd_cpu_plan_rows(const sd_cpu *cpu, const sd_softmax_problem *p, sd_cpu_plan *plan);
void sd_cpu_plan_columns(const sd_cpu *cpu, const sd_softmax_problem *p, sd_cpu_plan *plan);
void sd_cpu_plan_f64(sd_cpu_plan *plan);

static inline sd_softmax_math sd_math_of(const sd_cpu_job *job) {
    const sd_softmax_problem *p = &job->problem->softmax;
    return (sd_softmax_math){p->in_type,
                             p->out_type,
                             p->backward,
                             p->log,
                             job->plan.stream,
                             p->scale,
                             sd_softmax_factors_of(p->scale)};
}

/* The scratch in which `threads` threads may keep values between two phases: what their caches hold
 * beside the tensors, and little enough for malloc to serve from pages that it already has. */
static inline int64_t sd_keep_budget(const sd_cpu *cpu, int threads) {
    return sd_min(threads * sd_min(cpu->topology->share_bytes / 2, 4 << 20), 24 << 20);
}

/* Where line `index` starts in each view. */
static inline void sd_line_at(const sd_softmax_problem *p, int64_t index, char **at) {
    int64_t offset[SD_SOFTMAX_VIEWS];
    sd_loop_offsets(&p->lines, index, SD_SOFTMAX_VIEWS, offset);
    for (int v = 0; v < SD_SOFTMAX_VIEWS; v++)
        at[v] = p->data[v] + offset[v];
}

/* Whether threads that each take whole items would stand idle for long. */
static inline bool sd_shares_unevenly(int64_t items, int threads) {
    return 4 * sd_round_up(items, threads) > 5 * items;
}

/* The rows or tiles that threads share at a time. An item is a segment of one of them. */
typedef struct sd_wave {
    const sd_cpu_job *job;
    int64_t first;
    bool finishing; /* the phase that writes, after the one that measures */
} sd_wave;

static inline void sd_run_waves(const sd_cpu_job *job, int64_t count, sd_task *task) {
    for (int64_t first = 0; first < count; first += job->plan.wave) {
        const int64_t items = sd_min(job->plan.wave, count - first) * job->plan.segments;
        sd_parallel(job->plan.threads, items, task, &(sd_wave){job, first, false});
        sd_parallel(job->plan.threads, items, task, &(sd_wave){job, first, true});
    }
}

#endif
