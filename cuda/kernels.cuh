/* The device's side of kernels.h. */
#ifndef SOFTDOT_CUDA_KERNELS_CUH
#define SOFTDOT_CUDA_KERNELS_CUH

#include "cuda/kernels.h"
#include "cuda/ptx.cuh"

namespace sd {

SD_DEVICE uint32_t divide(const sd_divisor &d, uint32_t n) {
    return (__umulhi(n, d.multiplier) + n) >> d.shift;
}

template <class Kernel>
const void *address_of(Kernel *kernel) {
    return reinterpret_cast<const void *>(kernel);
}

} // namespace sd

#endif
