/* cuBLASLt, loaded on first use if it is there. Nothing depends on it. */
#ifndef SOFTDOT_CUDA_SCALED_DOT_CUBLAS_CALLS_H
#define SOFTDOT_CUDA_SCALED_DOT_CUBLAS_CALLS_H

#include <cuda_runtime_api.h>

#include "cuda/plan.h"

/* Only E4M3 has row scales. Strides are in bytes. */
typedef struct sd_blas_operand {
    const void *data;
    const float *row_scales;
    bool across; /* stored [K, rows] */
    int64_t pitch, batch_stride;
} sd_blas_operand;

/* C = A * B^T + bias. `p` has one batch loop, rows of C that are contiguous, and at most one row of
 * bias, of C's type, unless the bias is C. */
typedef struct sd_blas_product {
    sd_dot_problem p;
    softdot_dtype type; /* of both operands */
    sd_blas_operand a, b;
    const float *alpha; /* NULL, or on the device a factor and then a zero */
    void *workspace;
    size_t workspace_bytes;
} sd_blas_product;

sd_library sd_blas_load(void);

/* NULL if cuBLASLt has a safe algorithm for the product in the current context, and else a sentence
 * on why not. It reads no memory. */
const char *sd_blas_refusal(const sd_gpu *gpu, const sd_blas_product *product);

/* If cuBLASLt refuses, nothing is queued and the result is false. */
bool sd_blas_multiply(const sd_gpu *gpu, const sd_blas_product *product, cudaStream_t stream);

#endif
