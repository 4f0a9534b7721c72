/* The CPU as the loop nests see it, and their plans. */
#ifndef SOFTDOT_CPU_DEVICE_H
#define SOFTDOT_CPU_DEVICE_H

#include "cpu/kernels.h"
#include "cpu/threads.h"
#include "cpu/topology.h"

#define SD_CPU_WORKSPACE (INT64_C(500) << 20) /* for all threads; docs/api.md promises 512 MiB */

typedef struct sd_cpu {
    sd_device base;
    sd_cpu_kernels kernels;
    const sd_topology *topology;
} sd_cpu;

typedef struct sd_cpu_job sd_cpu_job;
struct sd_dot_tile;

/* cpu/softmax/tile.h explains tiles and panels. */
typedef struct sd_tile_plan {
    const struct sd_steps *steps;
    bool along;       /* lines lie along the rows of a panel, not down its columns */
    bool keep;        /* held values stay in scratch between the phases */
    bool moments;     /* partials have them, after the limbs */
    int limbs;        /* as in sd_softmax_math */
    int64_t lines;    /* in a tile */
    int64_t apart;    /* from the index of one of them to the next */
    int64_t fold;     /* rows of a narrow view that lie side by side in a panel */
    int64_t depth;    /* folds of a line's elements in a panel */
    int64_t panels;   /* in a tile */
    int64_t segments; /* runs of them, each of which leaves one partial result */
    int64_t wave;     /* the tiles that are split at a time */
} sd_tile_plan;

/* Block sizes that decide how sums are grouped never depend on `threads`, so results do not. */
typedef struct sd_cpu_plan {
    const char *kernel;
    void (*run)(const sd_cpu_job *job);
    int64_t shared_bytes, thread_bytes; /* scratch for all threads together, and for each */
    int threads;
    bool stream; /* output bypasses the caches */
    union {
        sd_tile_plan softmax;
        struct { /* scaled dot */
            void (*multiply_tile)(const sd_cpu_job *job, const struct sd_dot_tile *tile);
            int64_t tile_rows, tile_columns;
            int64_t packed_columns; /* rows of B that are packed at a time */
            const sd_microkernel *microkernel;
            bool keeps_strips; /* all of a tile's are packed at once */
            bool swapped;      /* B and A change places, and C is written transposed */
        };
    };
} sd_cpu_plan;

struct sd_cpu_job {
    const sd_cpu *cpu;
    const sd_cpu_kernels *kernels;
    const sd_problem *problem;
    const sd_cpu_plan *plan;
    char *workspace;
};

static inline void *sd_thread_scratch(const sd_cpu_job *job, int thread) {
    return job->workspace + job->plan->shared_bytes + thread * job->plan->thread_bytes;
}

/* As many threads as have `grain` of the work each. Below that, waking one costs more than it
 * saves. */
static inline int sd_threads_for(const sd_cpu *cpu, double work, double grain) {
    return work >= grain * cpu->base.threads ? cpu->base.threads
                                             : (int)sd_max((int64_t)(work / grain), 1);
}

void sd_cpu_plan_softmax(const sd_cpu *cpu, const sd_problem *problem, sd_cpu_plan *plan);
void sd_cpu_plan_loss(const sd_cpu *cpu, const sd_problem *problem, sd_cpu_plan *plan);
void sd_cpu_plan_select(const sd_cpu *cpu, const sd_problem *problem, sd_cpu_plan *plan);
void sd_cpu_plan_convert(const sd_cpu *cpu, const sd_problem *problem, sd_cpu_plan *plan);
void sd_cpu_plan_dot(const sd_cpu *cpu, const sd_dot_problem *p, sd_cpu_plan *plan);
void sd_cpu_plan_glue(const sd_cpu *cpu, const sd_glue_problem *p, sd_cpu_plan *plan);

#endif
