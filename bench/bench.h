/* softdot-bench: what its files share. */
#ifndef SOFTDOT_BENCH_BENCH_H
#define SOFTDOT_BENCH_BENCH_H

#include <stdio.h>

#include "backends/dtypes.h"

#define COUNT(array) ((int)(sizeof(array) / sizeof(array)[0]))

typedef enum operation { SOFTMAX, BACKWARD, SCALED_DOT, QUANTIZE, DEQUANTIZE, LOSS } operation;

/* What a call has beyond a plain one. The plain one is then its ceiling, except for a GPU's
 * softmax. A scaled dot can have only a bias. */
typedef enum variety {
    PLAIN,
    CAUSAL,
    MASK,
    BIAS,
    WINDOW,
    SOFTCAP,
    SINK,
    LINE_SCALE,
    LOGSUMEXP,
    REPRODUCIBLE
} variety;

/* One row of the table. A scaled dot's shape is M, N, K. */
typedef struct workload {
    const char *suite;
    operation op;
    int rank;
    int64_t shape[SOFTDOT_MAX_RANK];
    int axis;
    softdot_dtype in, out; /* A and C of a scaled dot */
    softdot_dtype b;
    bool log, b_transposed, b_swizzled, fast;
    bool decodes;   /* the ceiling of a scaled dot decodes its operands before cuBLAS */
    bool plain;     /* the ceiling of a softmax is a plain loop over expf */
    int batch;      /* of a scaled dot, if more than 1 */
    variety option; /* a mask or bias is one last axis, broadcast over the others */
    int shift[3];   /* softmax: elements by which the output and each input are misaligned */
} workload;

typedef struct machine {
    softdot_context *ctx;
    bool gpu;
    const char *backend, *level;
    int threads; /* of the CPU */
    int repeats; /* 0 chooses by the time that a call takes */
} machine;

typedef struct result {
    const char *kernel, *ceiling;
    double seconds, ceiling_seconds;
    double bytes, flops;
    size_t workspace_bytes;
} result;

/* ---- data.c ---- */

/* Prints the message and ends the program. */
__attribute__((format(printf, 1, 2), noreturn)) void fail(const char *format, ...);

static inline void must(softdot_status status) {
    if (status != SOFTDOT_OK)
        fail("%s", softdot_last_error());
}

/* ---- suites.c ---- */

typedef struct workloads {
    workload *items;
    int count;
} workloads;

void add_workload(workloads *list, workload w);
/* False if there is no such suite. */
bool add_suite(workloads *list, const char *name, bool gpu, uint64_t seed);
void print_suites(FILE *to);

/* ---- softmax.c, loss.c, mx.c, storage.c: each checks its result, then times it ---- */

result measure_softmax(const machine *m, const workload *w);
result measure_loss(const machine *m, const workload *w);
result measure_convert(const machine *m, const workload *w);
result measure_scaled_dot(const machine *m, const workload *w);
result measure_storage(const machine *m, const workload *w);

/* ---- report.c ---- */

extern const char *const operation_names[LOSS + 1];

void describe_workload(const workload *w, char *text, size_t size);
void print_table_header(FILE *to, const machine *m);
void print_table_row(FILE *to, const machine *m, const workload *w, const result *r);
void print_summary(FILE *to, const workloads *list, const result *results);
void print_json(FILE *to, const machine *m, const workloads *list, const result *results);

#endif
