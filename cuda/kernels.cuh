/* The device's side of kernels.h. */
#ifndef SOFTDOT_CUDA_KERNELS_CUH
#define SOFTDOT_CUDA_KERNELS_CUH

#include "cuda/kernels.h"
#include "cuda/ptx.cuh"

namespace sd {

/* `stride` has one entry for each of the operand's views. */
SD_DEVICE sd_matrix matrix_in_batch(const sd_matrix &m, const int64_t *stride, unsigned index) {
    const int64_t offset[] = {index * stride[0], index * stride[1], index * stride[2]};
    return sd_matrix_at(&m, offset);
}

template <class Kernel>
const void *address_of(Kernel *kernel) {
    return reinterpret_cast<const void *>(kernel);
}

} // namespace sd

#endif
