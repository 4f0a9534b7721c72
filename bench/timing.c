#include "bench/timing.h"

#include <math.h>
#include <stdlib.h>
#include <time.h>

#include "bench/data.h"

#define MOST_CONTENDERS 4
#define SHORTEST_SAMPLE 2e-5 /* seconds; the host's clock is too coarse for less */

static double now(void) {
    struct timespec t;
    clock_gettime(CLOCK_MONOTONIC, &t);
    return (double)t.tv_sec + 1e-9 * (double)t.tv_nsec;
}

static double seconds_of(const machine *m, contender c, int calls) {
#ifdef BENCH_HAVE_CUDA
    if (m->gpu)
        return gpu_seconds(c);
#endif
    (void)m;
    const double start = now();
    for (int i = 0; i < calls; i++)
        c.run(c.job);
    return (now() - start) / calls;
}

static int ascending(const void *a, const void *b) {
    return (*(const double *)a > *(const double *)b) - (*(const double *)a < *(const double *)b);
}

void race(const machine *m, contender softdot, const contender *ceilings, int count, result *r) {
    contender all[MOST_CONTENDERS] = {softdot};
    int calls[MOST_CONTENDERS];
    double round = 0;
    for (int c = 0; c <= count; c++) {
        all[c] = c ? ceilings[c - 1] : softdot;
        seconds_of(m, all[c], 1);
        const double once = seconds_of(m, all[c], 1);
        calls[c] = (int)ceil(SHORTEST_SAMPLE / fmax(once, 1e-8));
        round += once;
    }
    const double budget = m->gpu ? 0.01 : 0.5;
    const size_t repeats = (size_t)(m->repeats ? m->repeats : fmin(fmax(budget / round, 7), 51));
    double *samples = malloc(sizeof(double) * MOST_CONTENDERS * repeats);
    if (!samples)
        fail("out of memory");
    /* On an H100 every fourth sample takes 1 us longer, and a fixed order would give most of those
     * to one contender. So each round starts with a random one. */
    uint64_t state = 1;
    for (size_t i = 0; i < repeats; i++) {
        const int first = (int)(next_random(&state) % (uint64_t)(count + 1));
        for (int turn = first; turn <= first + count; turn++) {
            const int c = turn % (count + 1);
            samples[(size_t)c * repeats + i] = seconds_of(m, all[c], calls[c]);
        }
    }

    r->ceiling_seconds = INFINITY;
    for (int c = 0; c <= count; c++) {
        qsort(samples + (size_t)c * repeats, repeats, sizeof(double), ascending);
        const double median = samples[(size_t)c * repeats + repeats / 2];
        if (c == 0) {
            r->seconds = median;
        } else if (median < r->ceiling_seconds) {
            r->ceiling_seconds = median;
            r->ceiling = all[c].name;
        }
    }
    free(samples);
}

void race_traffic(const machine *m, contender softdot, double total_bytes, int inputs, result *r) {
    const size_t bytes = ((size_t)(total_bytes / (inputs + 1)) + 63) / 64 * 64;
    buffer to = output_buffer(m, SOFTDOT_F32, bytes, 0);
    buffer from = random_buffer(m, SOFTDOT_F32, bytes * (size_t)inputs, 0, 0, 1);
    const traffic job = {m, to.data, from.data, inputs > 1 ? from.data + bytes : NULL, bytes};
    const char *name = inputs > 1 ? "add" : "copy";
    /* memcpy comes last, and is left out where there are two inputs. */
    contender ceilings[] = {
        {name, cpu_elementwise, &job}, {name, cpu_streaming, &job}, {name, cpu_memcpy, &job}};
    int count = COUNT(ceilings);
#ifdef BENCH_HAVE_CUDA
    if (m->gpu) {
        ceilings[0].run = gpu_elementwise;
        ceilings[1].run = gpu_memcpy;
        count = 2;
    }
#endif
    race(m, softdot, ceilings, count - (inputs > 1), r);
    r->bytes = total_bytes;
    free_buffer(m, &from);
    free_buffer(m, &to);
}
