#ifndef SOFTDOT_CUDA_SCALED_DOT_WGMMA_LAUNCH_H
#define SOFTDOT_CUDA_SCALED_DOT_WGMMA_LAUNCH_H

#include "cuda/launch.h"

/* Queues one piece. */
cudaError_t sd_launch_wgmma(sd_launch l, const sd_dot_problem *p, const sd_cuda_plan *plan,
                            void *workspace);

#endif
