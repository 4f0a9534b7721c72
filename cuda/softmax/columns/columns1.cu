/* The column kernel with one line to a thread. */
#include "cuda/softmax/columns/columns.cuh"

const void *sd_columns1_kernel(const sd_softmax_problem *p, const sd_cuda_plan *plan) {
    return sd::columns_kernel<1, 4>(*p, *plan);
}
