/* The test runner. One list of cases runs against one target: a backend at a level. */
#ifndef SOFTDOT_TESTS_HARNESS_TEST_H
#define SOFTDOT_TESTS_HARNESS_TEST_H

#include <math.h>
#include <stdbool.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "softdot.h"

#define COUNT(array) ((int)(sizeof(array) / sizeof(array)[0]))

typedef struct test_case {
    const char *name;
    void (*run)(void);
} test_case;

#define CASE(function)                                                                             \
    { #function, function }
#define END_OF_CASES                                                                               \
    { NULL, NULL }

extern softdot_context *target; /* under test */
extern softdot_context *golden; /* the CPU if the target is a GPU, else NULL */
extern const char *target_level;

/* A context like the target's, with at most `threads` threads. */
softdot_context *open_target(int threads);

/* Says what the checks that follow are about; a failure prints it. */
__attribute__((format(printf, 1, 2))) void describe(const char *format, ...);

__attribute__((format(printf, 3, 4))) void report_failure(const char *file, int line,
                                                          const char *format, ...);

/* Yields the condition, so that a loop can stop at its first failure. */
#define CHECK(condition, ...)                                                                      \
    ((condition) ? true : (report_failure(__FILE__, __LINE__, __VA_ARGS__), false))
#define CHECK_OK(call) CHECK((call) == SOFTDOT_OK, "%s", softdot_last_error())

/* Zeroed; ends the run if there is no memory. */
void *allocate(size_t bytes);

/* Each case starts from the run's seed, so that it repeats alone. */
uint64_t random_bits(void);
double random_normal(void);
static inline int64_t random_below(int64_t limit) {
    return (int64_t)(random_bits() % (uint64_t)limit);
}

static inline int64_t one_of(const int64_t *values, int count) {
    return values[random_below(count)];
}
#define ONE_OF(...) one_of((const int64_t[]){__VA_ARGS__}, COUNT(((const int64_t[]){__VA_ARGS__})))

/* Notes the kernel of a dry run, for check_reached. */
void note_kernel(const char *name);
bool was_reached(const char *name);
void forget_kernels(void);

/* Fails unless the target has kernels whose names start with `prefix`, and calls have used all. */
void check_reached(const char *prefix);
/* That leaves out the GPU's kernels with options, which this checks. */
void check_options_reached(void);

#endif
