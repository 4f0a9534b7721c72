#ifndef SOFTDOT_CUDA_LAUNCH_H
#define SOFTDOT_CUDA_LAUNCH_H

#include <cuda_runtime_api.h>

#include "cuda/kernels.h"

/* Queues a plan's kernels on the current device. */
cudaError_t sd_cuda_launch(const sd_gpu *gpu, const sd_problem *problem, const sd_cuda_plan *plan,
                           cudaStream_t stream, void *workspace);

/* ---- What the launchers share ---- */

typedef struct sd_launch {
    const sd_gpu *gpu;
    cudaStream_t stream;
    int64_t blocks[3];
    int threads, shared_bytes, cluster;
    bool early; /* may start before the kernel ahead of it ends, and then waits for it itself */
} sd_launch;

static inline sd_launch sd_launch_of(const sd_gpu *gpu, cudaStream_t stream,
                                     const sd_cuda_plan *plan) {
    const sd_launch l = {gpu, stream, {plan->blocks, 1, 1}, plan->threads, plan->shared_bytes,
                         1,   false};
    return l;
}

/* A kernel that has only one parameter ignores `more`. */
cudaError_t sd_start_with(const sd_launch *l, const void *kernel, const void *args,
                          const void *more);

static inline cudaError_t sd_start(const sd_launch *l, const void *kernel, const void *args) {
    return sd_start_with(l, kernel, args, NULL);
}

cudaError_t sd_launch_convert(const sd_launch *l, const sd_problem *problem,
                              const sd_cuda_plan *plan, bool for_product);
cudaError_t sd_launch_softmax(sd_launch l, const sd_problem *problem, const sd_cuda_plan *plan,
                              void *workspace);
cudaError_t sd_launch_dot(sd_launch l, const sd_dot_problem *given, const sd_cuda_plan *plan,
                          void *workspace);

#endif
