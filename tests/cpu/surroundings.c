/* The shared library in processes that are hard on OpenMP. Each case needs a process of its own,
 * and this program is not linked to the library, so that it decides when that is loaded.
 *
 *     softdot-surroundings LIBRARY CASE
 */
#include <dlfcn.h>
#include <omp.h>
#include <stdbool.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/resource.h>
#include <sys/wait.h>
#include <unistd.h>

#include "softdot.h"

#define ROWS 512
#define COLUMNS 1024

static const char *library_path;
static float values[ROWS * COLUMNS];

static struct {
    __typeof__(softdot_create) *create;
    __typeof__(softdot_thread_count) *thread_count;
    __typeof__(softdot_softmax) *softmax;
} softdot;

static void require(bool condition, const char *claim) {
    if (condition)
        return;
    fprintf(stderr, "not so: %s\n", claim);
    _exit(EXIT_FAILURE);
}

static void look_up(void *library, const char *name, void *slot) {
    void *function = library ? dlsym(library, name) : NULL;
    require(function != NULL, "the library loads");
    memcpy(slot, &function, sizeof function);
}

static softdot_context *open_cpu(int threads) {
    void *library = dlopen(library_path, RTLD_NOW);
    look_up(library, "softdot_create", &softdot.create);
    look_up(library, "softdot_thread_count", &softdot.thread_count);
    look_up(library, "softdot_softmax", &softdot.softmax);
    softdot_context_options options = SOFTDOT_CONTEXT_OPTIONS_INIT;
    options.threads = threads;
    softdot_context *ctx;
    require(softdot.create("cpu", &options, &ctx) == SOFTDOT_OK, "the CPU opens");
    return ctx;
}

static void take_softmax(const softdot_context *ctx) {
    const softdot_tensor x = {values, SOFTDOT_F32, 2, {ROWS, COLUMNS}, {COLUMNS, 1}};
    memset(values, 0, sizeof values);
    require(softdot.softmax(ctx, &x, &x, NULL, NULL) == SOFTDOT_OK, "the call succeeds");
    for (int i = 0; i < ROWS * COLUMNS; i++)
        require(values[i] == 1.0F / COLUMNS, "every probability is 1/1024");
}

/* The number after `label` in /proc/self/status. */
static long own_status(const char *label) {
    FILE *file = fopen("/proc/self/status", "r");
    require(file != NULL, "the process has a status");
    long number = 0;
    for (char line[256]; fgets(line, sizeof line, file);)
        if (strncmp(line, label, strlen(label)) == 0)
            number = strtol(line + strlen(label), NULL, 10);
    fclose(file);
    return number;
}

static void run_in_child(void (*body)(void)) {
    const pid_t child = fork();
    if (child == 0) {
        alarm(30);
        body();
        _exit(EXIT_SUCCESS);
    }
    int status = -1;
    require(waitpid(child, &status, 0) == child && status == 0, "the child succeeds in time");
}

static void run_on_threads(void) {
    const softdot_context *ctx = open_cpu(3);
    take_softmax(ctx);
    take_softmax(ctx);
    require(own_status("Threads:") >= 3, "the call had its threads");
}

static void run_on_threads_and_fork_again(void) {
    run_on_threads();
    run_in_child(run_on_threads);
}

static void loaded_after_fork(void) {
    int members = 0;
#pragma omp parallel num_threads(3) reduction(+ : members)
    members++;
    require(members == 3, "the parent has a team");
    run_in_child(run_on_threads_and_fork_again);
}

/* With no room for a stack, with room for a few, and then without a limit. */
static void little_address_space(void) {
    const softdot_context *ctx = open_cpu(16);
    struct rlimit usual;
    require(getrlimit(RLIMIT_AS, &usual) == 0, "there is a limit to read");
    for (rlim_t spare = 4 << 20; spare <= 64 << 20; spare *= 2) {
        const struct rlimit tight = {(rlim_t)own_status("VmSize:") * 1024 + spare, usual.rlim_max};
        require(setrlimit(RLIMIT_AS, &tight) == 0, "the limit can be set");
        take_softmax(ctx);
    }
    require(setrlimit(RLIMIT_AS, &usual) == 0, "the limit can be lifted");
    take_softmax(ctx);
    require(own_status("Threads:") >= 16, "the team grows once it can");
}

/* For binding.cmake. */
static void print_thread_count(void) {
    const softdot_context *ctx = open_cpu(0);
    take_softmax(ctx);
    printf("%d", softdot.thread_count(ctx));
}

int main(int argc, char **argv) {
    require(argc == 3, "the arguments are LIBRARY and CASE");
    library_path = argv[1];
    if (strcmp(argv[2], "loaded_after_fork") == 0)
        loaded_after_fork();
    else if (strcmp(argv[2], "little_address_space") == 0)
        little_address_space();
    else if (strcmp(argv[2], "thread_count") == 0)
        print_thread_count();
    else
        require(false, "the case exists");
    return EXIT_SUCCESS;
}
