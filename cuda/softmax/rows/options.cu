/* The row and flat kernels with options, outside the reproducible mode. */
#include "cuda/softmax/rows/options.cuh"

const void *sd_options_kernel(const sd_softmax_problem *p, const sd_cuda_plan *plan) {
    return sd::with_mode(
        *p, [&](auto mode) { return sd::options_kernel<decltype(mode)::value>(*p, *plan); });
}
