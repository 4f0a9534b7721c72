/* Writes the tokens of the wgmma or the streaming kernel, of any type and layout, as a bf16 panel.
 * An f16 or f32 token takes a column for each plane.
 *
 * The streaming kernel's is [batch][tile][columns][K, in whole steps].
 *
 * The wgmma kernel's is [batch][tile][step][16 units][columns][8 values]. A step of a tile is what
 * one bulk copy moves, and what tensor cores then read with no bank conflicts. Unit i holds pair i
 * of each of the step's four blocks; see sm90_wgmma.cu. */
#include "cuda/row.cuh"
#include "cuda/scaled_dot/args.h"

namespace sd {
namespace {

/* A block takes 16 tokens through one step. */
__global__ void __launch_bounds__(256) pack_tokens(const __grid_constant__ sd_tokens_args a) {
    let_next_kernel_start();
    const sd_token_panel &panel = a.panel;
    const int thread = static_cast<int>(threadIdx.x), step = static_cast<int>(blockIdx.x);
    const int block = a.in_units ? thread % 4 : thread / 4 % 4,
              own_chunk = a.in_units ? thread / SD_WARP % 4 : thread % 4;
    const int token = static_cast<int>(blockIdx.y) * 16 +
                      (a.in_units ? thread / 128 * 8 + thread / 4 % 8 : thread / 16);
    if (token >= panel.tokens)
        return;
    operand_row row(matrix_in_batch(a.tokens, a.batch_stride, blockIdx.z), token);
    row.m.data += token * row.m.row_stride;
    const int64_t index = (4 * step + block) * chunks_per_block + own_chunk;

    const int64_t tile = token / panel.tile_tokens;
    const int unit_words = a.columns * 4;
    char *base = panel.data + blockIdx.z * panel.batch_stride;
    row.for_each_plane(index, chunk_count(a.k, index), a.packed, [&](int plane, uint4 v) {
        const int64_t column = token + (plane - tile) * panel.tile_tokens;
        if (!a.in_units) {
            reinterpret_cast<uint4 *>(
                base)[(tile * a.columns + column) * panel.steps * 16 + index] = v;
            return;
        }
        uint32_t *own = reinterpret_cast<uint32_t *>(base) +
                        ((tile * panel.steps + step) * 16 + 4 * own_chunk) * unit_words +
                        column * 4 + block;
        own[0] = v.x, own[unit_words] = v.y, own[2 * unit_words] = v.z, own[3 * unit_words] = v.w;
    });
}

} // namespace
} // namespace sd

const void *sd_tokens_kernel(void) {
    return sd::address_of(sd::pack_tokens);
}
