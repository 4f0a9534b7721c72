/* Moves a product from the workspace to a C that cuBLASLt cannot write quickly. */
#include "cuda/pack.cuh"
#include "cuda/types.cuh"

namespace sd {
namespace {

/* A warp takes a run of one row. Neighbouring lanes take neighbouring elements, so its stores fill
 * sectors at any alignment. */
__global__ void __launch_bounds__(256) copy_out(const __grid_constant__ sd_copy_out_args a) {
    constexpr int each = SD_COPY_OUT_RUN / SD_WARP;
    unsigned row = blockIdx.x * (256 / SD_WARP) + threadIdx.x / SD_WARP;
    const int first =
        take_digit(row, a.runs) * SD_COPY_OUT_RUN + static_cast<int>(threadIdx.x) % SD_WARP;
    if (row >= a.rows)
        return;
    const float *from = a.from + (int64_t{blockIdx.y} * a.rows + row) * a.pitch + first;
    float value[each];
#pragma unroll
    for (int i = 0; i < each; i++)
        value[i] = first + i * SD_WARP < a.columns ? __ldcs(from + i * SD_WARP) : 0;
    char *to = a.to + blockIdx.y * a.batch_stride + row * a.row_stride + first * a.column_stride;
    with_float_type(a.type, [&](auto type) {
#pragma unroll
        for (int i = 0; i < each; i++)
            if (first + i * SD_WARP < a.columns)
                pack<decltype(type)::value, 1>::of({value[i]})
                    .store(to + i * SD_WARP * a.column_stride);
    });
}

} // namespace
} // namespace sd

const void *sd_copy_out_kernel(void) {
    return sd::address_of(sd::copy_out);
}
