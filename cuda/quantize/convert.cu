/* Quantise and dequantise with any strides. A thread takes one chunk, so four neighbouring lanes
 * share a block. */
#include "cuda/chunk.cuh"

namespace sd {
namespace {

struct place {
    char *plain;
    sd_matrix q;
    int64_t index; /* of the chunk in its row */
    int count;     /* 0 past the end of a row, or of the tensor */

    SD_DEVICE explicit place(const sd_convert_problem &p) {
        const int64_t item = static_cast<int64_t>(blockIdx.x) * blockDim.x + threadIdx.x;
        const int64_t per_row = SOFTDOT_MX_SCALES(p.k) * chunks_per_block, row = item / per_row;
        const bool live = row < p.rows.count;
        int64_t offset[SD_CONVERT_VIEWS];
        sd_loop_offsets(&p.rows, live ? row : 0, SD_CONVERT_VIEWS, offset);
        plain = p.plain + offset[SD_PLAIN];
        q = sd_matrix_at(&p.q, offset[SD_ELEMENTS], offset[SD_SCALES]);
        index = item - row * per_row;
        count = live ? chunk_count(p.k, index) : 0;
    }

    SD_DEVICE uint8_t &scale() const { return q.scales[index / chunks_per_block * q.scale_stride]; }
};

__global__ void __launch_bounds__(256) quantize(const __grid_constant__ sd_convert_args a) {
    const place at(a.p);
    float values[SD_CHUNK];
    with_float_type(a.p.plain_type, [&](auto type) {
        constexpr softdot_dtype Type = decltype(type)::value;
        chunk<8> in;
        in.load<bits_of<Type>>(at.plain, a.p.plain_stride, at.index, at.count, a.plain_packed);
#pragma unroll
        for (int i = 0; i < SD_CHUNK; i++)
            values[i] = in.value<Type>(i);
    });

    uint32_t amax = 0;
#pragma unroll
    for (float value : values)
        amax = max(amax, __float_as_uint(value) & ~SD_F32_SIGN);
#pragma unroll
    for (int distance = 1; distance < chunks_per_block; distance *= 2)
        amax = max(amax, __shfl_xor_sync(all_lanes, amax, distance));

    with_mx_type(at.q.type, [&](auto type) {
        constexpr softdot_dtype Type = decltype(type)::value;
        const uint32_t scale = sd_block_scale(Type, amax, a.p.rceil);
        const chunk<2> out = encode<Type>(values, scale);
        out.store<bits_of<Type>>(at.q.data, at.q.unit_stride, at.index, at.count,
                                 a.elements_packed);
        if (at.count > 0 && at.index % chunks_per_block == 0)
            at.scale() = static_cast<uint8_t>(scale);
    });
}

__global__ void __launch_bounds__(256) dequantize(const __grid_constant__ sd_convert_args a) {
    const runs_alongside overlap;
    const place at(a.p);
    if (at.count == 0)
        return;
    const uint32_t scale = at.q.scales ? at.scale() : SD_SCALE_ONE;
    float values[SD_CHUNK];
    with_operand_type(at.q.type, [&](auto type) {
        constexpr softdot_dtype Type = decltype(type)::value;
        chunk<8> in;
        in.load<bits_of<Type>>(at.q.data, at.q.unit_stride, at.index, at.count, a.elements_packed);
#pragma unroll
        for (int i = 0; i < SD_CHUNK; i++)
            values[i] = in.value<Type>(i) * sd_scale_value(scale);
    });
    with_float_type(a.p.plain_type, [&](auto type) {
        using output = pack<decltype(type)::value, SD_CHUNK>;
        bit_cast<chunk<output::words>>(output::of(values))
            .template store<output::bytes>(at.plain, a.p.plain_stride, at.index, at.count,
                                           a.plain_packed);
    });
}

} // namespace
} // namespace sd

const void *sd_quantize_kernel(void) {
    return reinterpret_cast<const void *>(sd::quantize);
}
const void *sd_dequantize_kernel(void) {
    return reinterpret_cast<const void *>(sd::dequantize);
}
