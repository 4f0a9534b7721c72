#include "cpu/threads.h"

#include <stdbool.h>
#include <stdlib.h>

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
#include <pthread.h>
#include <stdatomic.h>
#if defined(__GLIBC__) && (__GLIBC__ > 2 || __GLIBC_MINOR__ >= 32)
#include <sys/single_threaded.h>
#define MAY_HAVE_THREADS (!__libc_single_threaded)
#else
#define MAY_HAVE_THREADS true
#endif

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
static void *run_team(void *argument) {
    const region *r = argument;
    /* A line for each counter, which then stays with its thread until another comes to help. */
    struct {
        _Alignas(64) atomic_int chunks;
    } taken[r->threads];
    for (int share = 0; share < r->threads; share++)
        atomic_init(&taken[share].chunks, 0);
#pragma omp parallel num_threads(r->threads)
    for (int i = 0, thread = omp_get_thread_num(); i < r->threads; i++) {
        const int share = (thread + i) % r->threads;
        while (atomic_load_explicit(&taken[share].chunks, memory_order_relaxed) < CHUNKS) {
            const int own =
                atomic_fetch_add_explicit(&taken[share].chunks, 1, memory_order_relaxed);
            if (own < CHUNKS)
                run_chunk(r, thread, share, own);
        }
    }
    return NULL;
}

/* After fork, GNU OpenMP still believes in the team of the thread that forked, and would wait for
 * it for ever. That thread therefore hands its regions to a new one, which gets a new team. */
static _Thread_local bool had_threads, team_is_lost;

static void before_fork(void) {
    had_threads = MAY_HAVE_THREADS;
}
static void in_child(void) {
    team_is_lost |= had_threads;
}

__attribute__((constructor)) static void watch_forks(void) {
    pthread_atfork(before_fork, NULL, in_child);
}

static bool run_threaded(region *r) {
    if (!team_is_lost) {
        run_team(r);
        return true;
    }
    pthread_t leader;
    return pthread_create(&leader, NULL, run_team, r) == 0 && pthread_join(leader, NULL) == 0;
}

int sd_thread_limit(int requested, int cores) {
    if (requested)
        return requested;
    const char *variable = getenv("OMP_NUM_THREADS");
    const int most = omp_get_max_threads();
    return (variable && *variable) || most < cores ? most : cores;
}
#else
static bool run_threaded(region *r) {
    (void)r;
    return false;
}

int sd_thread_limit(int requested, int cores) {
    (void)requested;
    (void)cores;
    return 1;
}
#endif

void sd_parallel(int threads, int64_t items, sd_task *task, const void *job) {
    region r = {items < threads ? (int)items : threads, items, task, job};
    if (r.threads <= 1 || !run_threaded(&r))
        run_range(&r, 0, 0, items);
}
