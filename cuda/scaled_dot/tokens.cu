/* Writes the fused kernel's second operand, of any type and layout, as a bf16 panel:
 * [batch][tile][step][16 units][columns][8 values]. A step of a tile is what one bulk copy moves,
 * and what tensor cores then read with no bank conflicts. Unit 4c + i holds pair i of chunk c from
 * each of the step's four blocks; see sm90_wgmma.cu. An f16 or f32 token takes a column for each
 * plane. */
#include "cuda/scaled_dot/block.cuh"

namespace sd {
namespace {

/* A block takes 16 tokens through one step. */
__global__ void __launch_bounds__(256) pack_tokens(const __grid_constant__ sd_tokens_args a) {
    let_next_kernel_start();
    const sd_token_panel &panel = a.panel;
    const int thread = static_cast<int>(threadIdx.x), step = static_cast<int>(blockIdx.x);
    const int block = thread % 4, own_chunk = thread / SD_WARP % 4;
    const int token = static_cast<int>(blockIdx.y) * 16 + thread / 128 * 8 + thread / 4 % 8;
    if (token >= panel.tokens)
        return;
    const sd_matrix m =
        sd_matrix_at(&a.tokens, blockIdx.z * a.batch_stride[0] + token * a.tokens.row_stride,
                     blockIdx.z * a.batch_stride[1] + token * a.tokens.scale_row_stride);
    const int64_t index = (4 * step + block) * chunks_per_block + own_chunk;
    const int count = chunk_count(a.k, index);
    const uint32_t scale =
        m.scales && count ? m.scales[index / chunks_per_block * m.scale_stride] : SD_SCALE_ONE;

    const int tile = token / panel.tile_tokens, unit_words = a.columns * 4;
    auto *to =
        reinterpret_cast<uint32_t *>(panel.data + blockIdx.z * panel.batch_stride) +
        ((static_cast<int64_t>(tile) * panel.steps + step) * 16 + 4 * own_chunk) * unit_words +
        (token - tile * panel.tile_tokens) * 4 + block;
    const auto put = [&](int plane, uint4 pairs) {
        const uint4 v = in_order_of(a.weight_type, pairs);
        uint32_t *own = to + plane * panel.tile_tokens * 4;
        own[0] = v.x, own[unit_words] = v.y, own[2 * unit_words] = v.z, own[3 * unit_words] = v.w;
    };
    with_operand_type(m.type, [&](auto type) {
        constexpr softdot_dtype Type = decltype(type)::value;
        chunk<8> raw;
        raw.load<bits_of<Type>>(m.data, m.unit_stride, index, count, a.packed);
        for_each_plane<Type>(raw, scale, put);
    });
}

} // namespace
} // namespace sd

const void *sd_tokens_kernel(void) {
    return sd::address_of(sd::pack_tokens);
}
