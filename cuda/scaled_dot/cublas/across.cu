/* Decodes an MX operand that is stored [K, rows] to bf16, in the same layout. */
#include "cuda/decode.cuh"
#include "cuda/scaled_dot/args.h"

namespace sd {
namespace {

/* A block takes 256 rows through two blocks of K, and a thread eight rows through one chunk. */
template <softdot_dtype Type>
__global__ void __launch_bounds__(256) decode_across(const __grid_constant__ sd_panel_args a) {
    const runs_alongside overlap;
    constexpr int bits = bits_of<Type>;
    __shared__ __align__(16) uint16_t factors[2][256];
    const sd_matrix m = matrix_in_batch(a.from, a.batch_stride, blockIdx.z);
    const int thread = static_cast<int>(threadIdx.x), warp = thread / SD_WARP,
              own = thread % SD_WARP * 8;
    const int64_t tile = static_cast<int64_t>(blockIdx.x) * 256, index = blockIdx.y * 8 + warp;
    const int rows = chunk_count(a.rows - tile, thread % SD_WARP), count = chunk_count(a.k, index);

    uint32_t scale[2];
    const uint8_t *scales = m.scales + sd_scale_row_offset(&m, tile + thread);
#pragma unroll
    for (int i = 0; i < 2; i++) {
        const int64_t block = blockIdx.y * 2 + i;
        const bool exists = tile + thread < a.rows && block * SOFTDOT_MX_BLOCK < a.k;
        scale[i] = exists ? __ldg(scales + sd_scale_column_offset(&m, block)) : 0;
    }

    /* A small operand waits longer for instructions than for data, so the usual way has one jump.
     */
    uint32_t unit[2][bits] = {};
    const char *from = m.data + tile + own + index * bits * m.unit_stride;
    if (__builtin_expect(a.packed && count == SD_CHUNK && rows == SD_CHUNK, 1)) {
#pragma unroll
        for (int u = 0; u < bits; u++, from += m.unit_stride) {
            const uint2 both = __ldg(reinterpret_cast<const uint2 *>(from));
            unit[0][u] = both.x, unit[1][u] = both.y;
        }
    } else if (count == SD_CHUNK && tile + own > 0 && tile + own + 12 <= a.rows) {
        /* Away from the ends of a row, misaligned bytes can come as the words around them. */
#pragma unroll
        for (int u = 0; u < bits; u++, from += m.unit_stride) {
            const auto past = static_cast<uint32_t>(reinterpret_cast<uintptr_t>(from) % 4);
            pack<SOFTDOT_F32, 3> around;
            around.load_words(from - past);
            unit[0][u] = __funnelshift_r(around.word[0], around.word[1], 8 * past);
            unit[1][u] = __funnelshift_r(around.word[1], around.word[2], 8 * past);
        }
    } else if (__builtin_expect(rows > 0 && count > 0, 0)) {
#pragma unroll
        for (int u = 0; u < bits; u++, from += m.unit_stride) {
            chunk<2> raw;
            raw.gather<8>(from, 1, 8 * u < count * bits ? rows : 0);
            unit[0][u] = raw.word[0], unit[1][u] = raw.word[1];
        }
    }
#pragma unroll
    for (int i = 0; i < 2; i++)
        factors[i][thread] = static_cast<uint16_t>(scale_pair(scale[i]));
    __syncthreads();

    pack<SOFTDOT_BF16, 8> factor, value;
    factor.load(reinterpret_cast<const char *>(&factors[warp / chunks_per_block][own]));
    char *to =
        a.to + blockIdx.z * a.to_batch_stride + index * SD_CHUNK * a.to_pitch + 2 * (tile + own);
#pragma unroll
    for (int j = 0; j < SD_CHUNK; j++) {
#pragma unroll
        for (int i = 0; i < 4; i++)
            value.word[i] =
                multiply_pairs(decode_codes<Type>(code_across<Type>(unit[i / 2], j, i % 2 * 2),
                                                  code_across<Type>(unit[i / 2], j, i % 2 * 2 + 1)),
                               factor.word[i]);
        /* The panel's rows are padded to whole packs. */
        if (j < count && rows > 0)
            value.store(to + j * a.to_pitch);
    }
}

} // namespace
} // namespace sd

const void *sd_across_kernel(softdot_dtype dtype) {
    return sd::pick_mx_type(
        dtype, [](auto type) { return sd::address_of(sd::decode_across<decltype(type)::value>); });
}
