/* The route through cuBLASLt: each operand is decoded to a panel, and cuBLASLt multiplies those. */
#ifndef SOFTDOT_CUDA_SCALED_DOT_CUBLAS_LAUNCH_H
#define SOFTDOT_CUDA_SCALED_DOT_CUBLAS_LAUNCH_H

#include "cuda/launch.h"

/* The result of a launch that cuBLASLt refused. No CUDA call that softdot makes returns it. */
#define SD_LIBRARY_REFUSED cudaErrorNotYetImplemented

/* NULL if cuBLASLt can serve every piece of the plan in the current context, and else why not. */
const char *sd_cublas_refusal(const sd_gpu *gpu, const sd_dot_problem *given,
                              const sd_cuda_plan *plan);

/* `p` is one piece. */
cudaError_t sd_launch_cublas(sd_launch l, const sd_dot_problem *p, const sd_cuda_plan *plan,
                             char *workspace);

#endif
