/* Gives cuBLASLt what is left of the tensor scales, which only the device knows. */
#include "cuda/row.cuh"
#include "cuda/scaled_dot/args.h"

namespace sd {
namespace {

/* The next kernel must not start early: some of cuBLASLt's read alpha before they wait for the
 * kernel ahead of them (NVIDIA's issue CUB-10409). */
__global__ void write_alpha(const __grid_constant__ sd_alpha_args a) {
    const auto lacking = [&](const float *scale) {
        return a.f16 && scale && isfinite(*scale) ? *scale : tensor_factors(scale).rest;
    };
    a.to[0] = lacking(a.tensor_scale[0]) * lacking(a.tensor_scale[1]);
    a.to[1] = 0;
    wait_for_previous_kernel();
}

} // namespace
} // namespace sd

const void *sd_alpha_kernel(void) {
    return sd::address_of(sd::write_alpha);
}
