/* The workspace of a call that brings none. Taking and returning it never waits for the GPU, and
 * both can be captured in a graph.
 *
 * It comes from a stream-ordered pool. Where the device has no pools, as on a virtual GPU, it comes
 * from blocks of ordinary memory that calls use in turn. */
#ifndef SOFTDOT_CUDA_SCRATCH_H
#define SOFTDOT_CUDA_SCRATCH_H

#include <cuda_runtime_api.h>
#include <pthread.h>
#include <stdbool.h>

#include "backends/backend.h"

typedef struct sd_scratch_source {
    int device;
    bool pools;
    pthread_mutex_t lock;
    cudaMemPool_t pool; /* made on first use, because that starts a CUDA context */
    bool used_blocks;
} sd_scratch_source;

void sd_open_scratch_source(sd_scratch_source *source, int device, bool pools);
void sd_close_scratch_source(sd_scratch_source *source);

/* The memory serves work that is queued on `stream` between these two. `context` is the number of
 * the current context. The scratch's block is NULL if the memory is the pool's. */
cudaError_t sd_take_scratch(sd_scratch_source *source, unsigned long long context, size_t bytes,
                            cudaStream_t stream, sd_scratch *scratch);
cudaError_t sd_return_scratch(sd_scratch scratch, cudaStream_t stream);

#endif
