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

/* items * chunk / chunks, without the overflow. */
static int64_t first_item(int64_t items, int64_t chunk, int64_t chunks) {
    return items / chunks * chunk + items % chunks * chunk / chunks;
}

#define CHUNKS 8 /* in each thread's share */

/* A thread does its own share first, which keeps data in its cache from one call to the next. It
 * then helps with the others', since cores differ in speed and some are shared. */
static void *run_team(void *argument) {
    const region *r = argument;
    const int64_t most = r->items / r->threads, chunks = most < CHUNKS ? most : CHUNKS;
    const int64_t total = chunks * r->threads;
    atomic_int taken[r->threads];
    for (int share = 0; share < r->threads; share++)
        atomic_init(&taken[share], 0);
#pragma omp parallel num_threads(r->threads)
    for (int i = 0, thread = omp_get_thread_num(); i < r->threads; i++) {
        const int share = (thread + i) % r->threads;
        while (atomic_load_explicit(&taken[share], memory_order_relaxed) < chunks) {
            const int64_t own = atomic_fetch_add_explicit(&taken[share], 1, memory_order_relaxed);
            const int64_t chunk = share * chunks + own;
            if (own < chunks)
                run_range(r, thread, first_item(r->items, chunk, total),
                          first_item(r->items, chunk + 1, total));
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
