#include "cpu/team.h"

#ifdef _OPENMP
#include <ctype.h>
#include <omp.h>
#include <pthread.h>
#include <semaphore.h>
#include <stdio.h>
#include <stdlib.h>
#include <sys/mman.h>
#include <sys/syscall.h>
#include <unistd.h>

#include "backends/formats.h"

#if defined(__GLIBC__) && (__GLIBC__ > 2 || __GLIBC_MINOR__ >= 32)
#include <sys/single_threaded.h>
#define MAY_HAVE_HAD_THREADS (!__libc_single_threaded)
#else
#define MAY_HAVE_HAD_THREADS true
#endif

#define RUNTIME_HEAP_BYTES (2 << 20) /* left free for the runtime's own allocations */
#define FORKED_WITHOUT_EXEC 0x40     /* Linux's PF_FORKNOEXEC */

typedef struct call {
    int wanted, limit;
    void (*work)(const void *);
    const void *argument;
} call;

/* ---- How many threads the system grants ---- */

/* OMP_STACKSIZE is a number and a unit, by default KiB. 0 leaves the size to the system. */
static size_t openmp_stack_bytes(void) {
    const char *text = getenv("OMP_STACKSIZE");
    text = text ? text : getenv("GOMP_STACKSIZE");
    if (!text)
        return 0;
    char *unit;
    const size_t count = strtoull(text, &unit, 10);
    const int letter = toupper((unsigned char)unit[strspn(unit, " \t")]);
    return count << (letter == 'B' ? 0 : letter == 'M' ? 20 : letter == 'G' ? 30 : 10);
}

static void *wait_at_gate(void *gate) {
    pthread_mutex_lock(gate);
    pthread_mutex_unlock(gate);
    return NULL;
}

/* Starts up to `count` threads like the runtime's, ends them again, and returns how many ran at
 * once. That answers for every limit: address space, processes and the cgroup's. */
static int try_threads(int count) {
    void *reserve =
        mmap(NULL, RUNTIME_HEAP_BYTES, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
    if (reserve == MAP_FAILED)
        return 0;
    pthread_attr_t attributes;
    pthread_attr_init(&attributes);
    if (openmp_stack_bytes())
        pthread_attr_setstacksize(&attributes, openmp_stack_bytes());
    pthread_mutex_t gate = PTHREAD_MUTEX_INITIALIZER;
    pthread_t threads[count];
    int started = 0;
    pthread_mutex_lock(&gate);
    while (started < count && !pthread_create(&threads[started], &attributes, wait_at_gate, &gate))
        started++;
    pthread_mutex_unlock(&gate);
    for (int i = 0; i < started; i++)
        pthread_join(threads[i], NULL);
    pthread_attr_destroy(&attributes);
    munmap(reserve, RUNTIME_HEAP_BYTES);
    /* The kernel counts a thread for a moment after it is joined, so at a limit take half. */
    return started == count ? count : started / 2;
}

/* The runtime keeps the threads of a region for the next, and ends those that it does not need.
 * Every region therefore asks for the whole team, and only growing it starts threads. */
static _Thread_local int team_size = 1;

static void run_call(const call *c) {
    /* The runtime starts the threads of a nested region anew each time, if it allows one at all. */
    const bool nested = omp_get_level() > 0;
    const int kept = team_size;
    team_size = nested ? 1 : (int)sd_min(team_size, c->limit);
    if (c->wanted > team_size && omp_get_active_level() < omp_get_max_active_levels())
        team_size += try_threads(c->wanted - team_size);
    c->work(c->argument);
    if (nested)
        team_size = kept;
}

/* ---- After a fork ----
 *
 * GNU OpenMP still believes in the team of the thread that forked, which is now the child's main
 * thread. That thread therefore hands its calls to a deputy, which gets a team of its own. */

static bool main_team_is_lost;

static struct {
    bool started;
    sem_t asked, done;
    const call *call;
} deputy;

static void wait_for(sem_t *semaphore) {
    while (sem_wait(semaphore) != 0) /* a signal came */
        continue;
}

static void *serve_as_deputy(void *unused) {
    for (;;) {
        wait_for(&deputy.asked);
        run_call(deputy.call);
        sem_post(&deputy.done);
    }
    return unused;
}

static bool run_on_deputy(const call *c) {
    if (!deputy.started) {
        pthread_t thread;
        sem_init(&deputy.asked, 0, 0);
        sem_init(&deputy.done, 0, 0);
        if (pthread_create(&thread, NULL, serve_as_deputy, NULL) != 0)
            return false;
        pthread_detach(thread);
        deputy.started = true;
    }
    deputy.call = c;
    sem_post(&deputy.asked);
    wait_for(&deputy.done);
    return true;
}

static _Thread_local bool had_threads;

static void before_fork(void) {
    had_threads = MAY_HAVE_HAD_THREADS;
}

static void in_child(void) {
    main_team_is_lost |= had_threads;
    deputy.started = false;
    team_size = 1;
}

/* The flags are the seventh field after the program's name, which may itself hold any character. */
static bool was_forked(void) {
    char line[512] = "";
    FILE *file = fopen("/proc/self/stat", "re");
    if (file) {
        line[fread(line, 1, sizeof line - 1, file)] = '\0';
        fclose(file);
    }
    const char *field = strrchr(line, ')');
    for (int i = 0; i < 7 && field; i++)
        field = strchr(field + 1, ' ');
    return !field || (strtoul(field, NULL, 10) & FORKED_WITHOUT_EXEC);
}

/* The library may be loaded into a child, long after the fork. */
__attribute__((constructor)) static void watch_forks(void) {
    main_team_is_lost = MAY_HAVE_HAD_THREADS && was_forked();
    pthread_atfork(before_fork, NULL, in_child);
}

void sd_with_team(int wanted, int limit, void (*work)(const void *), const void *argument) {
    const call c = {wanted, limit, work, argument};
    if (wanted > 1 && !(main_team_is_lost && syscall(SYS_gettid) == getpid()))
        run_call(&c);
    else if (wanted <= 1 || !run_on_deputy(&c))
        work(argument);
}

int sd_team_size(void) {
    return team_size;
}

int sd_thread_limit(int requested, int cores) {
    if (requested)
        return requested;
    const char *variable = getenv("OMP_NUM_THREADS");
    const int most = omp_get_max_threads();
    return (variable && *variable) || most < cores ? most : cores;
}
#else
void sd_with_team(int wanted, int limit, void (*work)(const void *), const void *argument) {
    (void)wanted, (void)limit;
    work(argument);
}

int sd_team_size(void) {
    return 1;
}

int sd_thread_limit(int requested, int cores) {
    (void)requested, (void)cores;
    return 1;
}
#endif
