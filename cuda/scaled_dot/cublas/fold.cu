/* For fast products: rewrites an MX operand as E4M3 under one f32 scale a row, the largest of the
 * row's own. Blocks with smaller scales move down E4M3's range, and lose what falls off its end. */
#include "cuda/decode.cuh"
#include "cuda/scaled_dot/args.h"

namespace sd {
namespace {

/* A warp takes a row. */
template <softdot_dtype Type>
__global__ void __launch_bounds__(256) fold_scales(const __grid_constant__ sd_panel_args a) {
    const runs_alongside overlap;
    constexpr int bits = bits_of<Type>, together = 8;
    const int lift = Type == SOFTDOT_E4M3 ? 0 : 7 - sd_mx_format(Type).emax;
    const int lane = static_cast<int>(threadIdx.x) % SD_WARP;
    const int64_t row = static_cast<int64_t>(blockIdx.x) * 8 + threadIdx.x / SD_WARP;
    if (row >= a.rows)
        return;
    const int64_t offset[SD_OPERAND_VIEWS] = {row * a.from.row_stride,
                                              row * a.from.scale_row_stride};
    const sd_matrix m = sd_matrix_at(&a.from, offset);
    const int chunks = static_cast<int>(a.k / SD_CHUNK);
    int largest = 0;
#pragma unroll 4
    for (int block = lane; block < chunks / chunks_per_block; block += SD_WARP)
        largest = max(largest, m.scales[block]);
    largest = __reduce_max_sync(all_lanes, largest);
    if (lane == 0)
        a.row_scales[row] = sd_scale_value(largest) * sd_scale_value(SD_SCALE_ONE - lift);

    auto *to = reinterpret_cast<uint2 *>(a.to + row * a.to_pitch);
    for (int first = lane; first < chunks; first += together * SD_WARP) {
        chunk<2> raw[together];
        int scale[together];
#pragma unroll
        for (int i = 0; i < together; i++) {
            const int index = min(first + i * SD_WARP, chunks - 1);
            raw[i].template load_packed<bits>(m.data + index * bits);
            scale[i] = __ldg(m.scales + index / chunks_per_block);
        }
#pragma unroll
        for (int i = 0; i < together; i++) {
            const auto v = bit_cast<pack<SOFTDOT_BF16, 8>>(
                decode<Type>(raw[i], max(scale[i] - largest + SD_SCALE_ONE + lift, 1)));
            if (first + i * SD_WARP < chunks)
                to[first + i * SD_WARP] = {four_e4m3(v[0], v[1], v[2], v[3]),
                                           four_e4m3(v[4], v[5], v[6], v[7])};
        }
    }
}

} // namespace
} // namespace sd

const void *sd_fold_kernel(softdot_dtype dtype) {
    return sd::pick_mx_type(dtype, [](auto type) -> const void * {
        constexpr softdot_dtype Type = decltype(type)::value;
        if constexpr (Type == SOFTDOT_E5M2 || Type == SOFTDOT_INT8)
            return nullptr;
        else
            return sd::address_of(sd::fold_scales<Type>);
    });
}
