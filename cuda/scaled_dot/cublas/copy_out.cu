/* Moves a product from the workspace to a C that cuBLASLt cannot write quickly, or with a bias that
 * it cannot add. */
#include "cuda/scaled_dot/epilogue.cuh"

namespace sd {
namespace {

/* A warp takes a run of one row. Neighbouring lanes take neighbouring elements, so its stores fill
 * sectors at any alignment. */
__global__ void __launch_bounds__(SD_COPY_OUT_ROWS *SD_WARP)
    copy_out(const __grid_constant__ sd_copy_out_args a) {
    constexpr int each = SD_COPY_OUT_COLUMNS / SD_WARP;
    const sd_work w = sd_dense_work_of(&a.schedule, blockIdx.x);
    const int row = static_cast<int>(threadIdx.x) / SD_WARP,
              lane = static_cast<int>(threadIdx.x) % SD_WARP;
    if (row >= w.rows)
        return;
    const epilogue<1> out(a.epilogue, w);
    const float *from =
        a.from + (w.matrix * a.schedule.rows + w.row + row) * a.pitch + w.column + lane;
    float value[each];
    epilogue<1>::neighbours added[each];
#pragma unroll
    for (int i = 0; i < each; i++)
        value[i] = lane + i * SD_WARP < w.columns ? __ldcs(from + i * SD_WARP) : 0;
#pragma unroll
    for (int i = 0; i < each; i++)
        added[i] = out.bias(row, lane + i * SD_WARP);
    with_float_type(out.out.c.type, [&](auto type) {
#pragma unroll
        for (int i = 0; i < each; i++)
            out.store<decltype(type)::value>(row, lane + i * SD_WARP, {value[i]}, added[i]);
    });
}

} // namespace
} // namespace sd

const void *sd_copy_out_kernel(void) {
    return sd::address_of(sd::copy_out);
}
