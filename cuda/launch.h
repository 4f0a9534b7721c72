#ifndef SOFTDOT_CUDA_LAUNCH_H
#define SOFTDOT_CUDA_LAUNCH_H

#include <cuda_runtime_api.h>

#include "cuda/plan.h"

/* Queues a plan's kernels on the current device. */
cudaError_t sd_cuda_launch(const sd_gpu *gpu, const sd_problem *problem, const sd_cuda_plan *plan,
                           cudaStream_t stream, void *workspace);

#endif
