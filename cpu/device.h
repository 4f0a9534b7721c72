/* The CPU as the loop nests see it, and their plans. */
#ifndef SOFTDOT_CPU_DEVICE_H
#define SOFTDOT_CPU_DEVICE_H

#include "cpu/kernels.h"
#include "cpu/threads.h"
#include "cpu/topology.h"

typedef struct sd_cpu {
    sd_device base;
    sd_cpu_kernels kernels;
    const sd_topology *topology;
} sd_cpu;

typedef struct sd_cpu_job sd_cpu_job;

/* Block sizes that decide how sums are grouped never depend on `threads`, so results do not. */
typedef struct sd_cpu_plan {
    const char *kernel;
    void (*run)(const sd_cpu_job *job);
    int threads;
    int64_t shared_bytes, thread_bytes; /* scratch for all threads together, and for each */
    int64_t tile_rows, tile_columns;
    int64_t packed_columns; /* scaled dot: rows of B that are packed at a time */
    int64_t fold;           /* softmax: rows of a narrow view that lie side by side in a panel */
    int64_t inner;          /* softmax: the lines that lie between two columns of a tile, plus 1 */
    int64_t segments;       /* softmax: the pieces of a split line */
    int64_t wave;           /* softmax: the lines or tiles that are split at a time */
    int limbs;              /* softmax: as in sd_softmax_math */
    bool along;             /* softmax: lines lie along the rows of a panel, not down its columns */
    bool swapped;           /* scaled dot: B and A change places, and C is written transposed */
    bool stream;            /* output bypasses the caches */
    bool keep;              /* softmax: held values stay in scratch between the phases */
} sd_cpu_plan;

struct sd_cpu_job {
    const sd_cpu_kernels *kernels;
    const sd_problem *problem;
    sd_cpu_plan plan;
    char *workspace;
};

static inline void *sd_thread_scratch(const sd_cpu_job *job, int thread) {
    return job->workspace + job->plan.shared_bytes + thread * job->plan.thread_bytes;
}

/* As many threads as have `grain` of the work each. Below that, waking one costs more than it
 * saves. */
static inline int sd_threads_for(const sd_cpu *cpu, double work, double grain) {
    return work >= grain * cpu->base.threads ? cpu->base.threads
                                             : (int)sd_max((int64_t)(work / grain), 1);
}

void sd_cpu_plan_softmax(const sd_cpu *cpu, const sd_problem *problem, sd_cpu_plan *plan);
void sd_cpu_plan_convert(const sd_cpu *cpu, const sd_problem *problem, sd_cpu_plan *plan);
void sd_cpu_plan_dot(const sd_cpu *cpu, const sd_dot_problem *p, sd_cpu_plan *plan);

#endif
