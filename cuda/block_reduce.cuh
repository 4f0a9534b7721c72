/* What the threads of a block work out together. All of them call these, and get the same answer.
 * The block is a whole number of warps. */
#ifndef SOFTDOT_CUDA_BLOCK_REDUCE_CUH
#define SOFTDOT_CUDA_BLOCK_REDUCE_CUH

#include "cuda/kernels.cuh"

namespace sd {

using word = unsigned long long;

/* `none` leaves any value as it is. */
template <class T, class Combine>
SD_DEVICE T over_block(T own, T none, Combine combine) {
    __shared__ T of_warp[SD_WARP];
    const auto over_warp = [&](T value) {
#pragma unroll
        for (int distance = SD_WARP / 2; distance > 0; distance /= 2)
            value = combine(value, __shfl_xor_sync(all_lanes, value, distance));
        return value;
    };
    own = over_warp(own);
    if (blockDim.x == SD_WARP)
        return own;
    __syncthreads(); /* all have read what the call before left */
    if (threadIdx.x % SD_WARP == 0)
        of_warp[threadIdx.x / SD_WARP] = own;
    __syncthreads();
    const unsigned lane = threadIdx.x % SD_WARP;
    return over_warp(lane < blockDim.x / SD_WARP ? of_warp[lane] : none);
}

SD_DEVICE word largest_in_block(word own) {
    return over_block(own, word{0}, [](word a, word b) { return a > b ? a : b; });
}

template <class T>
SD_DEVICE T sum_in_block(T own) {
    return over_block(own, T{0}, [](T a, T b) { return a + b; });
}

/* Each thread gets the sum of those before it. */
SD_DEVICE word sum_before(word own) {
    __shared__ word of_warp[SD_WARP];
    const unsigned lane = threadIdx.x % SD_WARP, warp = threadIdx.x / SD_WARP;
    word through = own;
#pragma unroll
    for (unsigned distance = 1; distance < SD_WARP; distance *= 2) {
        const word earlier = __shfl_up_sync(all_lanes, through, distance);
        through += lane >= distance ? earlier : 0;
    }
    __syncthreads();
    if (lane == SD_WARP - 1)
        of_warp[warp] = through;
    __syncthreads();
    for (unsigned w = 0; w < warp; w++)
        through += of_warp[w];
    return through - own;
}

} // namespace sd

#endif
