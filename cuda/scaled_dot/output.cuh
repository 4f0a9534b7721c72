/* The last steps of the kernels that take tokens in planes, on four neighbours in C. */
#ifndef SOFTDOT_CUDA_SCALED_DOT_OUTPUT_CUH
#define SOFTDOT_CUDA_SCALED_DOT_OUTPUT_CUH

#include "cuda/row.cuh"

namespace sd {

/* Planes come from the least significant up. An infinite weight makes NaN of an empty plane, but
 * the first plane then has the whole answer. */
SD_DEVICE void add_plane(float (&value)[4], float4 plane) {
    const float own[] = {plane.x, plane.y, plane.z, plane.w};
#pragma unroll
    for (int j = 0; j < 4; j++)
        value[j] = isfinite(own[j]) ? fmaf(value[j], 1 / plane_gain, own[j]) : own[j];
}

/* Stores the first `count`, times `factor`. */
template <softdot_dtype Type>
SD_DEVICE void store_four(char *to, int64_t step, bool packed, const float (&value)[4], int count,
                          float factor) {
    if (packed && count >= 4) {
        pack<Type, 4>::of(
            {value[0] * factor, value[1] * factor, value[2] * factor, value[3] * factor})
            .store(to);
        return;
    }
#pragma unroll
    for (int j = 0; j < 4; j++)
        if (j < count)
            pack<Type, 1>::of({value[j] * factor}).store(to + j * step);
}

} // namespace sd

#endif
