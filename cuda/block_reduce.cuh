/* What the threads of a block work out together. All of them call these, and get the same answer.
 * The block is a whole number of warps. */
#ifndef SOFTDOT_CUDA_BLOCK_REDUCE_CUH
#define SOFTDOT_CUDA_BLOCK_REDUCE_CUH

#include "cuda/warp.cuh"

namespace sd {

/* For a reduction that a 0 does not change. */
template <class T, class OverWarp>
SD_DEVICE T over_block(T own, OverWarp over_warp) {
    __shared__ T of_warp[SD_WARP];
    own = over_warp(own);
    if (blockDim.x == SD_WARP)
        return own;
    __syncthreads(); /* all have read what the call before left */
    if (threadIdx.x % SD_WARP == 0)
        of_warp[threadIdx.x / SD_WARP] = own;
    __syncthreads();
    const unsigned lane = threadIdx.x % SD_WARP;
    return over_warp(lane < blockDim.x / SD_WARP ? of_warp[lane] : T{0});
}

SD_DEVICE word largest_in_block(word own) {
    return over_block(own, [](word value) { return largest_in_warp(value); });
}

template <class T>
SD_DEVICE T sum_in_block(T own) {
    return over_block(own, [](T value) {
#pragma unroll
        for (int distance = SD_WARP / 2; distance > 0; distance /= 2)
            value += __shfl_xor_sync(all_lanes, value, distance);
        return value;
    });
}

/* Each thread gets the sum of those before it. */
SD_DEVICE word sum_before(word own) {
    __shared__ word of_warp[SD_WARP];
    const unsigned lane = threadIdx.x % SD_WARP, warp = threadIdx.x / SD_WARP;
    word through = sum_through_lane(own);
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
