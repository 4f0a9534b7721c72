/* cuBLASLt, loaded on first use if it is there. Nothing depends on it. */
#ifndef SOFTDOT_CUDA_SCALED_DOT_BLAS_H
#define SOFTDOT_CUDA_SCALED_DOT_BLAS_H

#include <cuda_runtime_api.h>

#include "cuda/plan.h"

/* bf16, or E4M3 if it has row scales. Strides are in bytes. */
typedef struct sd_blas_operand {
    const void *data;
    const float *row_scales;
    bool across; /* stored [K, rows] */
    int64_t pitch, batch_stride;
} sd_blas_operand;

sd_library sd_blas_load(void);

/* Queues p's product of these operands on the current device. p has one batch loop, and rows of C
 * that are contiguous. `alpha` is NULL, or on the device a factor and then a zero. If cuBLASLt
 * declines, nothing is queued and the result is false. */
bool sd_blas_multiply(const sd_dot_problem *p, const sd_blas_operand *a, const sd_blas_operand *b,
                      const float *alpha, void *workspace, size_t workspace_bytes,
                      cudaStream_t stream);

#endif
