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
#if defined(__GLIBC__) && (__GLIBC__ > 2 || __GLIBC_MINOR__ >= 32)
#include <sys/single_threaded.h>
#define MAY_HAVE_THREADS (!__libc_single_threaded)
#else
#define MAY_HAVE_THREADS true
#endif

static void *run_team(void *argument) {
    const region *r = argument;
#pragma omp parallel num_threads(r->threads)
    {
        const int team = omp_get_num_threads(), thread = omp_get_thread_num();
        run_range(r, thread, r->items * thread / team, r->items * (thread + 1) / team);
    }
    return NULL;
}

/* After fork, GNU OpenMP still believes in the team of the thread that forked, and would wait for
 * it for ever. That thread therefore hands its regions to a new one, which gets a new team. */
static _Thread_local bool had_threads, team_is_lost;

static void before_fork(void) { had_threads = MAY_HAVE_THREADS; }
static void in_child(void) { team_is_lost |= had_threads; }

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
