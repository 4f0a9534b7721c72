/* The row and flat kernels with options, outside the reproducible mode. */
#include "cuda/softmax/rows/options.cuh"

const void *sd_options_kernel(const sd_softmax_problem *p, const sd_cuda_plan *plan) {
    return sd_is_backward(p) ? sd::options_kernel<sd::mode::backward>(*p, *plan)
                             : sd::options_kernel<sd::mode::forward>(*p, *plan);
}
