/* The column kernel with one line to a thread. */
#include "cuda/softmax/columns.cuh"

const void *sd_strided_kernel(const sd_softmax_problem *p, const sd_cuda_plan *plan) {
    return sd::columns_kernel<1, 4>(*p, *plan);
}
