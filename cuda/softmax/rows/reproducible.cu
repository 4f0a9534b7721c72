/* The row and flat kernels in the reproducible mode. */
#include "cuda/softmax/rows/options.cuh"

const void *sd_reproducible_kernel(const sd_softmax_problem *p, const sd_cuda_plan *plan) {
    return sd::options_kernel<sd::mode::reproducible>(*p, *plan);
}
