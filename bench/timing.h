/* Timing, and the ceilings that softdot is timed against. */
#ifndef SOFTDOT_BENCH_TIMING_H
#define SOFTDOT_BENCH_TIMING_H

#include "bench/bench.h"

#ifdef __cplusplus
extern "C" {
#endif

typedef struct contender {
    const char *name;
    void (*run)(const void *job);
    const void *job;
} contender;

/* Times softdot and each ceiling in turn, again and again, and fills in the medians of softdot and
 * of the fastest ceiling. */
void race(const machine *m, contender softdot, const contender *ceilings, int count, result *r);

/* Moving memory with no work between: to = from, or from + other. */
typedef struct traffic {
    const machine *m;
    void *to;
    const void *from, *other;
    size_t bytes; /* of each */
} traffic;

/* Races against the ways to move `total_bytes`, reading `inputs` bytes for each one written. */
void race_traffic(const machine *m, contender softdot, double total_bytes, int inputs, result *r);

/* A product of bf16 operands into f32, or as many multiply-adds in registers. */
typedef struct product {
    const machine *m;
    int64_t rows, columns, depth;
    int batch;
    const void *a, *b;
    void *c;
} product;

/* ---- cpu_ceilings.c: the job is a traffic, or for the last a product ---- */

void cpu_memcpy(const void *job);
void cpu_elementwise(const void *job);
void cpu_streaming(const void *job);
void cpu_read(const void *job);
void cpu_fma_peak(const void *job);

/* ---- gpu.cu ---- */

void gpu_start(const char *backend);
/* Flushes L2, then times one run between two events. */
double gpu_seconds(contender c);
void gpu_memcpy(const void *job);
void gpu_elementwise(const void *job);
bool gpu_has_cublas(void);
void gpu_cublas(const void *job);

#ifdef __cplusplus
}
#endif

#endif
