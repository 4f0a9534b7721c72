#ifndef SOFTDOT_CUDA_SCALED_DOT_WGMMA_BF16_LAUNCH_H
#define SOFTDOT_CUDA_SCALED_DOT_WGMMA_BF16_LAUNCH_H

#include "cuda/launch.h"

/* Queues one piece. */
cudaError_t sd_launch_wgmma_bf16(sd_launch l, const sd_dot_problem *p, const sd_cuda_plan *plan,
                                 void *workspace);

#endif
