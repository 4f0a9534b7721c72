/* What the softmax loop nests share. */
#ifndef SOFTDOT_CPU_SOFTMAX_SOFTMAX_H
#define SOFTDOT_CPU_SOFTMAX_SOFTMAX_H

#include <math.h>

#include "backends/slices.h"
#include "cpu/device.h"

/* Each fills in the rest of a plan whose `threads`, `stream`, `limbs` and `along` are set. */
void sd_cpu_plan_rows(const sd_cpu *cpu, const sd_softmax_problem *p, sd_cpu_plan *plan);
void sd_cpu_plan_tiles(const sd_cpu *cpu, const sd_problem *problem, sd_cpu_plan *plan);
void sd_cpu_plan_f64(sd_cpu_plan *plan);

/* A problem without extras has these. */
extern const sd_softmax_extras sd_no_extras;

static inline const sd_softmax_extras *sd_extras_of(const sd_problem *problem) {
    return problem->extras ? problem->extras : &sd_no_extras;
}

static inline sd_softmax_math sd_math_of(const sd_cpu_job *job) {
    const sd_softmax_problem *p = &job->problem->softmax;
    const double scale = sd_remaining_scale(p, sd_extras_of(job->problem));
    return (sd_softmax_math){p->in_type,
                             p->out_type,
                             p->backward,
                             p->log,
                             job->plan.stream,
                             scale,
                             sd_softmax_factors_of(scale),
                             job->plan.limbs};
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

/* The same for the extra views, as offsets. */
static inline void sd_extra_offsets(const sd_softmax_extras *e, int64_t index, int64_t *offset) {
    sd_loop_offsets(&e->lines, index, SD_EXTRA_VIEWS, offset);
}

/* Whether threads that each take whole items would stand idle for long. */
static inline bool sd_shares_unevenly(int64_t items, int threads) {
    return 4 * sd_round_up(items, threads) > 5 * items;
}

/* Only a reproducible sum needs a phase for the maximum: others use each part's own. */
typedef enum sd_phase { SD_PEAKING, SD_SUMMING, SD_FINISHING } sd_phase;

/* The rows or tiles that threads share at a time. An item is a segment of one of them. */
typedef struct sd_wave {
    const sd_cpu_job *job;
    int64_t first;
    sd_phase phase;
} sd_wave;

static inline void sd_run_waves(const sd_cpu_job *job, int64_t count, sd_phase first_phase,
                                sd_task *task) {
    for (int64_t first = 0; first < count; first += job->plan.wave) {
        const int64_t items = sd_min(job->plan.wave, count - first) * job->plan.segments;
        for (sd_phase phase = first_phase; phase <= SD_FINISHING; phase++)
            sd_parallel(job->plan.threads, items, task, &(sd_wave){job, first, phase});
    }
}

#endif
