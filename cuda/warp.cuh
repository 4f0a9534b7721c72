/* What the lanes of a warp work out together. All of them call these. */
#ifndef SOFTDOT_CUDA_WARP_CUH
#define SOFTDOT_CUDA_WARP_CUH

#include "cuda/kernels.cuh"

namespace sd {

using word = unsigned long long;

SD_DEVICE word largest_in_warp(word own) {
    const auto own_high = static_cast<unsigned>(own >> 32);
    const unsigned high = __reduce_max_sync(all_lanes, own_high);
    return word{high} << 32 |
           __reduce_max_sync(all_lanes, own_high == high ? static_cast<unsigned>(own) : 0);
}

SD_DEVICE word sum_in_warp(word own) {
    word sum = 0;
#pragma unroll
    for (int shift = 0; shift < 64; shift += 22)
        sum += word{__reduce_add_sync(all_lanes, static_cast<unsigned>(own >> shift) & 0x3FFFFF)}
               << shift;
    return sum;
}

/* The sum of this lane and those before it. */
template <class T>
SD_DEVICE T sum_through_lane(T own) {
#pragma unroll
    for (unsigned distance = 1; distance < SD_WARP; distance *= 2) {
        const T earlier = __shfl_up_sync(all_lanes, own, distance);
        own += threadIdx.x % SD_WARP >= distance ? earlier : 0;
    }
    return own;
}

} // namespace sd

#endif
