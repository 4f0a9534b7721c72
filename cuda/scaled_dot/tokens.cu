/* Writes the tokens of the wgmma or the streaming kernel, of any type and layout, as a bf16 panel.
 * A token that bf16 cannot hold takes a line for each of its planes. Lines are whole steps of K.
 *
 * The streaming kernel's panel is [batch][tile][plane][token][K], and the wgmma kernel's is
 * [batch][token][plane][K]. */
#include "cuda/row.cuh"
#include "cuda/scaled_dot/args.h"

namespace sd {
namespace {

/* A block takes 16 tokens through one step. */
template <bool FloatScales>
__global__ void __launch_bounds__(256) pack_tokens(const __grid_constant__ sd_tokens_args a) {
    let_next_kernel_start();
    const sd_token_panel &panel = a.panel;
    const int thread = static_cast<int>(threadIdx.x);
    const int token = static_cast<int>(blockIdx.y) * 16 + thread / 16;
    if (token >= panel.tokens)
        return;
    operand_row row(matrix_in_batch(a.tokens, a.batch_stride, blockIdx.z), token);
    row.m.data += token * row.m.row_stride;
    const int64_t index = int64_t{blockIdx.x} * 16 + thread % 16;
    const int count = chunk_count(a.k, index);

    const int64_t first = a.interleaved
                              ? token * panel.planes
                              : token + token / panel.tile_tokens * (a.columns - panel.tile_tokens);
    const auto put = [&](int plane, uint4 pairs) {
        const int64_t line = first + plane * (a.interleaved ? 1 : panel.tile_tokens);
        reinterpret_cast<uint4 *>(
            panel.data + blockIdx.z * panel.batch_stride)[line * panel.steps * 16 + index] = pairs;
    };
    if constexpr (FloatScales)
        row.for_each_float_plane(index, count, a.packed, put);
    else
        row.for_each_plane(index, count, a.packed, put);
}

} // namespace
} // namespace sd

const void *sd_tokens_kernel(bool float_scales) {
    return sd::address_of(float_scales ? sd::pack_tokens<true> : sd::pack_tokens<false>);
}
