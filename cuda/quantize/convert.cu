/* Quantise and dequantise with any strides and storage. */
#include "cuda/row.cuh"

namespace sd {
namespace {

/* A thread's first chunk. It takes Chunks of one row, which lie `per_row` apart. */
template <int Chunks>
struct place_of {
    char *plain;
    sd_matrix q;
    int64_t row;   /* in its matrix, if rows share their scales */
    int64_t index; /* of the chunk in its row */
    int64_t per_row;
    int count; /* 0 past the end of a row, or of the tensor */

    SD_DEVICE explicit place_of(const sd_convert_problem &p, int64_t block = blockIdx.x)
        : per_row(SOFTDOT_MX_SCALES(p.k) * (chunks_per_block / Chunks)) {
        const int64_t item = block * blockDim.x + threadIdx.x, step = item / per_row;
        const bool live = step < p.rows.count;
        int64_t offset[SD_CONVERT_VIEWS];
        sd_loop_offsets(&p.rows, live ? step : 0, SD_CONVERT_VIEWS, offset);
        plain = p.plain + offset[SD_PLAIN];
        q = sd_matrix_at(&p.q, offset + SD_ELEMENTS);
        row = offset[SD_ROW];
        index = item - step * per_row;
        count = live ? chunk_count(p.k, index) : 0;
    }

    SD_DEVICE void load_plain(const sd_convert_args &a, float (&values)[SD_CHUNK]) const {
        with_float_type(a.p.plain_type, [&](auto type) {
            constexpr softdot_dtype Type = decltype(type)::value;
            chunk<8> in;
            in.load<bits_of<Type>>(plain, a.p.plain_stride, index, count, a.plain_packed);
#pragma unroll
            for (int i = 0; i < SD_CHUNK; i++)
                values[i] = in.value<Type>(i);
        });
    }
};

/* Quantising takes one chunk a thread, so four neighbouring lanes share a block. */
using place = place_of<1>;

/* One code a byte. */
template <int Bits>
SD_DEVICE chunk<2> unpack(const chunk<2> &codes) {
    chunk<2> bytes = {};
#pragma unroll
    for (int i = 0; i < SD_CHUNK; i++)
        bytes.set_field<8>(i, codes.field<Bits>(i));
    return bytes;
}

/* The whole warp calls this. */
template <softdot_dtype Type>
SD_DEVICE void store_codes(const place &at, const operand_row &to, const chunk<2> &codes,
                           bool packed) {
    if constexpr (Type == SOFTDOT_E2M1_GGUF) {
        chunk<2> bytes = unpack<4>(codes);
#pragma unroll
        for (uint32_t &word : bytes.word)
            word |= __shfl_xor_sync(all_lanes, word, 2) << 4;
        bytes.scatter<8>(to.gguf_bytes(at.index), at.q.unit_stride, at.index & 2 ? 0 : at.count);
    } else {
        (is_unpacked<Type> ? unpack<bits_of<element_of<Type>>>(codes) : codes)
            .template store<bits_of<Type>>(at.q.data, at.q.unit_stride, at.index, at.count, packed);
    }
}

/* Zeroes the swizzled padding that lies right of a scale, or below it. */
SD_DEVICE void pad_tile(const sd_convert_problem &p, const place &at, int64_t column) {
    const int64_t right = column + 1 == sd_scale_count(p.q.type, p.k)
                              ? sd_round_up(column + 1, SD_TILE_COLUMNS)
                              : column + 1;
    const int64_t bottom =
        at.row + 1 == p.matrix_rows ? sd_round_up(at.row + 1, SD_BAND_ROWS) : at.row + 1;
    for (int64_t r = at.row; r < bottom; r++)
        for (int64_t c = column + (r == at.row); c < right; c++)
            at.q.scales[sd_scale_row_offset(&at.q, r) + sd_scale_column_offset(&at.q, c)] = 0;
}

__global__ void __launch_bounds__(256) quantize(const __grid_constant__ sd_convert_args a) {
    const place at(a.p);
    const operand_row to(at.q, at.row);
    float values[SD_CHUNK];
    at.load_plain(a, values);
    uint32_t amax = 0;
#pragma unroll
    for (float value : values)
        amax = max(amax, __float_as_uint(value) & ~SD_F32_SIGN);

    with_quantized_type(at.q.type, [&](auto type) {
        constexpr softdot_dtype Type = decltype(type)::value;
#pragma unroll
        for (int distance = 1; distance < chunks_per_scale<Type>; distance *= 2)
            amax = max(amax, __shfl_xor_sync(all_lanes, amax, distance));
        uint32_t scale, power;
        if constexpr (Type == SOFTDOT_NVFP4) {
            const float tensor_scale = at.q.tensor_scale ? *at.q.tensor_scale : 1;
            scale = sd_nvfp4_block_scale(amax, tensor_scale, a.p.plain_type);
            power = scale == SD_NVFP4_SCALE_NAN ? SD_SCALE_NAN : SD_SCALE_ONE;
            const float inverse = sd_nvfp4_inverse(scale, tensor_scale);
#pragma unroll
            for (float &value : values)
                value = value * sd_nvfp4_lift(tensor_scale) * inverse;
        } else {
            power = scale = sd_block_scale(element_of<Type>, amax, a.p.rounding);
            limit_to_type<element_of<Type>>(values, scale, a.p.plain_type);
        }
        store_codes<Type>(at, to, encode<element_of<Type>>(values, power), a.elements_packed);
        if (at.count > 0 && at.index % chunks_per_scale<Type> == 0)
            *to.scale_at<Type>(at.index) = static_cast<uint8_t>(scale);
    });
    const int shift = at.q.type == SOFTDOT_NVFP4 ? 1 : 2;
    if (at.q.swizzled && at.count > 0 && at.index >> shift << shift == at.index)
        pad_tile(a.p, at, at.index >> shift);
}

/* The whole warp calls this. */
SD_DEVICE void raise(float *shared, uint32_t bits) {
    const unsigned sharers = __match_any_sync(all_lanes, reinterpret_cast<uintptr_t>(shared));
    bits = __reduce_max_sync(sharers, bits);
    if (static_cast<int>(threadIdx.x) % SD_WARP == __ffs(sharers) - 1 && bits > 0)
        atomicMax(reinterpret_cast<uint32_t *>(shared), bits);
}

/* Raises each tensor scale to its largest finite magnitude. A block takes many of the quantising
 * kernel's, so that few warps queue at one address. */
__global__ void __launch_bounds__(256) find_amax(const __grid_constant__ sd_convert_args a) {
    float *shared = nullptr;
    uint32_t amax = 0;
    for (int64_t block = blockIdx.x; block < a.blocks; block += gridDim.x) {
        const place at(a.p, block);
        float values[SD_CHUNK];
        at.load_plain(a, values);
        if (__any_sync(all_lanes, at.q.tensor_scale != shared)) {
            raise(shared, amax);
            shared = at.q.tensor_scale, amax = 0;
        }
#pragma unroll
        for (float value : values)
            amax = max(amax, isfinite(value) ? __float_as_uint(value) & ~SD_F32_SIGN : 0);
    }
    raise(shared, amax);
}

__global__ void __launch_bounds__(256) set_measured(const __grid_constant__ sd_measured_args a) {
    const int64_t index = static_cast<int64_t>(blockIdx.x) * blockDim.x + threadIdx.x;
    if (index >= a.loops.count)
        return;
    int64_t offset;
    sd_loop_offsets(&a.loops, index, 1, &offset);
    float &scale = *reinterpret_cast<float *>(a.data + offset);
    scale = a.finish ? sd_nvfp4_tensor_scale(scale) : 0;
}

/* With `apart`, the tensor scale is left out of every value that is finite with it. */
template <softdot_dtype Type>
SD_DEVICE void decode_chunk(const chunk<8> &in, uint32_t byte, float tensor_scale, bool apart,
                            float (&values)[SD_CHUNK]) {
    const float scale =
        Type == SOFTDOT_NVFP4 ? sd_decode(SOFTDOT_E4M3, byte) : sd_scale_value(byte);
#pragma unroll
    for (int i = 0; i < SD_CHUNK; i++) {
        if constexpr (bits_of<Type> >= 16)
            values[i] = in.value<Type>(i) * scale;
        else
            values[i] = pack<SOFTDOT_BF16, 2>{{decode_pair<Type>(in, i / 2)}}[i % 2] * scale;
        if (Type == SOFTDOT_NVFP4 && !(apart && isfinite(values[i] * tensor_scale)))
            values[i] *= tensor_scale;
    }
}

/* All of a thread's loads are on their way before it decodes the first. */
__global__ void __launch_bounds__(256) dequantize(const __grid_constant__ sd_convert_args a) {
    const runs_alongside overlap;
    constexpr int chunks = SD_DEQUANTIZE_CHUNKS;
    const place_of<chunks> at(a.p);
    if (at.count == 0)
        return;
    const operand_row from(at.q, at.row);
    const auto index = [&](int j) { return at.index + j * at.per_row; };
    int count[chunks];
#pragma unroll
    for (int j = 0; j < chunks; j++)
        count[j] = chunk_count(a.p.k, index(j));
    float values[chunks][SD_CHUNK];
    const auto decode_all = [&](auto type) {
        constexpr softdot_dtype Type = decltype(type)::value;
        /* An f16 panel has no room for the tensor scale, and a bf16 one for its power of two. */
        const bool apart = a.for_product && a.p.plain_type == SOFTDOT_F16;
        const float tensor_scale = Type != SOFTDOT_NVFP4 || !at.q.tensor_scale ? 1
                                   : a.for_product && !apart
                                       ? tensor_factors(at.q.tensor_scale).power
                                       : *at.q.tensor_scale;
        uint32_t byte[chunks];
        chunk<8> in[chunks];
#pragma unroll
        for (int j = 0; j < chunks; j++) {
            byte[j] = from.scale<Type>(index(j), count[j]);
            in[j] = from.load<Type>(index(j), count[j], a.elements_packed);
        }
#pragma unroll
        for (int j = 0; j < chunks; j++)
            decode_chunk<Type>(in[j], byte[j], tensor_scale, apart, values[j]);
    };
    if (at.q.type != SOFTDOT_FP8) {
        with_any_type(at.q.type, decode_all);
    } else {
#pragma unroll
        for (int j = 0; j < chunks; j++)
            from.decode_floats<SOFTDOT_E4M3>(index(j), count[j], a.elements_packed, values[j]);
    }
    with_float_type(a.p.plain_type, [&](auto type) {
        using output = pack<decltype(type)::value, SD_CHUNK>;
#pragma unroll
        for (int j = 0; j < chunks; j++)
            bit_cast<chunk<output::words>>(output::of(values[j]))
                .template store<output::bytes>(at.plain, a.p.plain_stride, index(j), count[j],
                                               a.plain_packed);
    });
}

} // namespace
} // namespace sd

const void *sd_quantize_kernel(void) {
    return sd::address_of(sd::quantize);
}
const void *sd_amax_kernel(void) {
    return sd::address_of(sd::find_amax);
}
const void *sd_measured_kernel(void) {
    return sd::address_of(sd::set_measured);
}
const void *sd_dequantize_kernel(void) {
    return sd::address_of(sd::dequantize);
}
