#include "cpu/threads.h"

#include <stdbool.h>

#include "backends/formats.h"
#include "cpu/team.h"

#if defined(__x86_64__)
#include <xmmintrin.h>
#else
#include <fenv.h>
#endif

typedef struct region {
    int threads;
    int64_t items;
    sd_task *task;
    const void *job;
} region;

static void run_range(const region *r, int thread, int64_t begin, int64_t end) {
#if defined(__x86_64__)
    const unsigned ieee = 0x1F80, flags = 0x3F, saved = _mm_getcsr();
    const bool differs = (saved & ~flags) != ieee;
    if (differs)
        _mm_setcsr(ieee);
    r->task(r->job, thread, begin, end);
    if (differs)
        _mm_setcsr(saved);
#else
    fenv_t saved;
    fegetenv(&saved);
    fesetenv(FE_DFL_ENV);
    r->task(r->job, thread, begin, end);
    fesetenv(&saved);
#endif
}

#ifdef _OPENMP
#include <omp.h>
#include <stdatomic.h>

/* items * part / parts, without the overflow. */
static int64_t first_item(int64_t items, int64_t part, int64_t parts) {
    return items / parts * part + items % parts * part / parts;
}

/* Where the chunks of a thread's share start. Long ones keep a task's pipeline full, and the short
 * ones at the end let all threads finish together. */
#define CHUNKS 7
static const int64_t chunk_starts[CHUNKS + 1] = {0, 10, 18, 24, 28, 30, 31, 32};

static void run_chunk(const region *r, int thread, int64_t share, int chunk) {
    const int64_t whole = chunk_starts[CHUNKS], parts = r->threads * whole;
    const int64_t begin = first_item(r->items, share * whole + chunk_starts[chunk], parts);
    const int64_t end = first_item(r->items, share * whole + chunk_starts[chunk + 1], parts);
    if (begin < end)
        run_range(r, thread, begin, end);
}

/* A thread does its own share first, which keeps data in its cache from one call to the next. It
 * then helps with the others', since cores differ in speed and some are shared. */
static void run_team(const region *r) {
    /* A line for each counter, which then stays with its thread until another comes to help. */
    struct {
        _Alignas(64) atomic_int chunks;
    } taken[r->threads];
    for (int share = 0; share < r->threads; share++)
        atomic_init(&taken[share].chunks, 0);
#pragma omp parallel num_threads(sd_team_size())
    for (int i = 0, thread = omp_get_thread_num(); i < r->threads && thread < r->threads; i++) {
        const int share = (thread + i) % r->threads;
        while (atomic_load_explicit(&taken[share].chunks, memory_order_relaxed) < CHUNKS) {
            const int own =
                atomic_fetch_add_explicit(&taken[share].chunks, 1, memory_order_relaxed);
            if (own < CHUNKS)
                run_chunk(r, thread, share, own);
        }
    }
}
#endif

void sd_parallel(int threads, int64_t items, sd_task *task, const void *job) {
    const region r = {(int)sd_min(sd_min(threads, items), sd_team_size()), items, task, job};
#ifdef _OPENMP
    if (r.threads > 1) {
        run_team(&r);
        return;
    }
#endif
    run_range(&r, 0, 0, items);
}
