/* Quantise and dequantise for evenly spaced, aligned rows of whole blocks. A thread has all its
 * loads on their way before it uses any. */
#include "cuda/row.cuh"

namespace sd {
namespace {

/* One of a thread's runs of `Chunks` chunks. One past the end repeats the last. */
template <int Chunks>
struct run {
    char *plain, *elements, *row; /* the last is where the elements of the row start */
    unsigned index;               /* of the first chunk, in its row */
    uint8_t *scale;
    bool live, starts_block;

    SD_DEVICE run(const sd_packed_args &a, int i, int plain_bits, int element_bits) {
        const unsigned wanted = (blockIdx.x * (SD_PACKED_CHUNKS / Chunks) + i) * 256 + threadIdx.x;
        const unsigned first = min(wanted * Chunks, a.chunks - Chunks);
        const unsigned number = sd_divide(&a.per_row, first);
        index = first - number * a.per_row.divisor;
        plain = a.plain + number * a.stride[SD_PLAIN] + static_cast<int64_t>(index) * plain_bits;
        row = a.elements + number * a.stride[SD_ELEMENTS];
        elements = row + static_cast<int64_t>(index) * element_bits;
        scale = a.scales + number * a.stride[SD_SCALES] + index / chunks_per_block;
        live = wanted * Chunks < a.chunks;
        starts_block = index % chunks_per_block == 0;
    }
};

/* Two neighbouring lanes share a block. */
template <softdot_dtype Plain, softdot_dtype Type>
__global__ void __launch_bounds__(256) quantize_packed(const __grid_constant__ sd_packed_args a) {
    constexpr int count = SD_PACKED_CHUNKS / 2, bits = bits_of<Type>, plain_bits = bits_of<Plain>;
    chunk<plain_bits / 4> in[count][2];
#pragma unroll
    for (int n = 0; n < 2 * count; n++)
        in[n / 2][n % 2].template load_packed<plain_bits>(run<2>(a, n / 2, plain_bits, bits).plain +
                                                          n % 2 * plain_bits);
#pragma unroll
    for (int i = 0; i < count; i++) {
        const run<2> own(a, i, plain_bits, bits);
        float value[2][SD_CHUNK];
        uint32_t amax = 0;
#pragma unroll
        for (int n = 0; n < 2 * SD_CHUNK; n++) {
            const float v = in[i][n / SD_CHUNK].template value<Plain>(n % SD_CHUNK);
            value[n / SD_CHUNK][n % SD_CHUNK] = v;
            amax = max(amax, __float_as_uint(v) & ~SD_F32_SIGN);
        }
        amax = max(amax, __shfl_xor_sync(all_lanes, amax, 1));
        const uint32_t scale = sd_block_scale(Type, amax, a.rounding);
        if (a.rounding != SOFTDOT_ROUNDING_FLOOR) {
            limit_to_type<Type>(value[0], scale, Plain);
            limit_to_type<Type>(value[1], scale, Plain);
        }
        const chunk<2> out[] = {encode<Type>(value[0], scale), encode<Type>(value[1], scale)};
        if (!own.live)
            continue;
        if constexpr (bits == 8) {
            *reinterpret_cast<uint4 *>(own.elements) = {out[0].word[0], out[0].word[1],
                                                        out[1].word[0], out[1].word[1]};
        } else if constexpr (bits == 4) {
            *reinterpret_cast<uint2 *>(own.elements) = {out[0].word[0], out[1].word[0]};
        } else {
            auto *to = reinterpret_cast<uint32_t *>(own.elements);
            to[0] = out[0].word[0];
            to[1] = out[0].word[1] | out[1].word[0] << 16;
            to[2] = __funnelshift_r(out[1].word[0], out[1].word[1], 16);
        }
        if (own.starts_block)
            *own.scale = static_cast<uint8_t>(scale);
    }
}

template <softdot_dtype Plain, softdot_dtype Type>
__global__ void __launch_bounds__(256) dequantize_packed(const __grid_constant__ sd_packed_args a) {
    const runs_alongside overlap;
    constexpr int bits = bits_of<Type>, plain_bits = bits_of<Plain>;
    chunk<2> in[SD_PACKED_CHUNKS];
    uint32_t scale[SD_PACKED_CHUNKS];
#pragma unroll
    for (int i = 0; i < SD_PACKED_CHUNKS; i++) {
        const run<1> own(a, i, plain_bits, bits);
        if constexpr (Type == SOFTDOT_E2M1_GGUF) {
            const char *block = own.row + own.index / chunks_per_block * gguf_block_bytes;
            in[i].template gather<8>(block + 1 + own.index % 2 * SD_CHUNK, 1, SD_CHUNK);
            in[i].word[0] >>= 2 * (own.index & 2), in[i].word[1] >>= 2 * (own.index & 2);
            scale[i] = __ldg(reinterpret_cast<const uint8_t *>(block));
        } else {
            in[i].template load_packed<bits>(own.elements);
            scale[i] = __ldg(own.scale);
        }
    }
#pragma unroll
    for (int i = 0; i < SD_PACKED_CHUNKS; i++) {
        const run<1> own(a, i, plain_bits, bits);
        /* bf16 holds a value exactly unless it is subnormal, and then rounds it as it should. */
        const auto narrow = bit_cast<pack<SOFTDOT_BF16, SD_CHUNK>>(
            decode<Type>(in[i], Plain == SOFTDOT_BF16 ? scale[i] : SD_SCALE_ONE));
        float value[SD_CHUNK];
#pragma unroll
        for (int j = 0; j < SD_CHUNK; j++)
            value[j] = narrow[j] * sd_scale_value(scale[i]);
        if (own.live && Plain == SOFTDOT_BF16)
            narrow.store(own.plain);
        else if (own.live)
            pack<Plain, SD_CHUNK>::of(value).store(own.plain);
    }
}

template <softdot_dtype Plain>
const void *packed_kernel(bool quantize, softdot_dtype dtype) {
    if (quantize)
        return pick_mx_type(dtype, [](auto type) {
            return address_of(quantize_packed<Plain, decltype(type)::value>);
        });
    return pick_quantized_type(dtype, [](auto type) -> const void * {
        if constexpr (decltype(type)::value == SOFTDOT_NVFP4)
            return nullptr;
        else
            return address_of(dequantize_packed<Plain, decltype(type)::value>);
    });
}

} // namespace
} // namespace sd

const void *sd_packed_kernel(bool quantize, softdot_dtype plain, softdot_dtype dtype) {
    return plain == SOFTDOT_F32   ? sd::packed_kernel<SOFTDOT_F32>(quantize, dtype)
           : plain == SOFTDOT_F16 ? sd::packed_kernel<SOFTDOT_F16>(quantize, dtype)
                                  : sd::packed_kernel<SOFTDOT_BF16>(quantize, dtype);
}
