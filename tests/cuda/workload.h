/* A call of every operation on a GPU, with each way of queueing several kernels. The other tests
 * check their values; here they must give the bits of a first, serial run. */
#ifndef SOFTDOT_TESTS_CUDA_WORKLOAD_H
#define SOFTDOT_TESTS_CUDA_WORKLOAD_H

#include <cuda_runtime_api.h>

#include "tests/api/model_calls.h"
#include "tests/harness/test.h"

#define CHECK_CUDA(call) CHECK((call) == cudaSuccess, "%s", cudaGetErrorString(cudaGetLastError()))

enum { LARGE_CALLS = 14, WORKLOAD_CALLS = LARGE_CALLS + MODEL_CALLS };

typedef struct workload {
    const softdot_context *ctx;
    cudaStream_t stream;
    char *outputs;
    bool captures; /* for a test's own use */
} workload;

/* With its outputs cleared. */
workload make_workload(const softdot_context *ctx);
void free_workload(workload *w);

/* Later calls read what earlier ones wrote. */
softdot_status queue_call(const workload *w, int call);
void queue_every_call(const workload *w);

void clear_outputs(const workload *w);
/* Each waits for the stream. */
uint64_t checksum_of_outputs(const workload *w);
void check_outputs(const workload *w);

#endif
