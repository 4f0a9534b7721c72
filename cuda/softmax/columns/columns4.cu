/* The column kernel with four lines to a thread. */
#include "cuda/softmax/columns/columns.cuh"

const void *sd_columns4_kernel(const sd_softmax_problem *p, const sd_cuda_plan *plan) {
    return sd::columns_kernel<4, 8>(*p, *plan);
}
