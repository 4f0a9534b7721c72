/* One row of an operand, however it is stored. */
#ifndef SOFTDOT_CUDA_ROW_CUH
#define SOFTDOT_CUDA_ROW_CUH

#include "cuda/decode.cuh"

namespace sd {

constexpr int gguf_block_bytes = 1 + SOFTDOT_MX_BLOCK / 2;

template <softdot_dtype Type>
constexpr int chunks_per_scale = sd_block_size(Type) / SD_CHUNK;

/* bf16 has the range of NVFP4's values, but not the bits of their tensor scale. So products take
 * the values times `power`, from 2^-120 to 2^120, and their sums are multiplied by `rest`. */
struct tensor_factors {
    float power = 1, rest = 1;

    /* `offset` is in bytes. */
    SD_DEVICE explicit tensor_factors(const float *tensor_scale, int64_t offset = 0) {
        if (tensor_scale)
            *this = tensor_factors(__ldg(tensor_scale + (offset >> 2)));
    }

    SD_DEVICE explicit tensor_factors(float tensor_scale) : power(tensor_scale) {
        if (!isfinite(power)) {
            power = isnan(power) ? NAN : power; /* one that survives being cut to 16 bits */
            return;
        }
        const uint32_t field =
            min(max(sd_bits(power) & SD_F32_INF, sd_bits(0x1p-120F)), sd_bits(0x1p120F));
        rest = power * sd_float(2 * sd_bits(1) - field);
        power = sd_float(field);
    }
};

/* `m.data` is the row's own, and `m.scales` that of its matrix. */
struct operand_row {
    sd_matrix m;

    SD_DEVICE operand_row(const sd_matrix &matrix, int64_t row) : m(matrix) {
        if (m.scales)
            m.scales += sd_scale_row_offset(&m, row);
        m.tensor_scale += row * m.tensor_scale_stride / 4;
    }

    /* The scale byte of chunk `index`. */
    template <softdot_dtype Type>
    SD_DEVICE uint8_t *scale_at(int64_t index) const {
        const int64_t block = static_cast<uint64_t>(index) / chunks_per_scale<Type>;
        if constexpr (Type == SOFTDOT_E2M1_GGUF)
            return reinterpret_cast<uint8_t *>(m.data + block * gguf_block_bytes * m.unit_stride);
        return m.scales + sd_scale_column_offset(&m, block);
    }

    template <softdot_dtype Type>
    SD_DEVICE uint32_t scale(int64_t index, int count) const {
        const bool scaled = sd_is_quantized(Type) || m.scales;
        return scaled && count > 0     ? __ldg(scale_at<Type>(index))
               : Type == SOFTDOT_NVFP4 ? 0
                                       : SD_SCALE_ONE;
    }

    /* Of GGUF: the eight bytes that a chunk shares with another. */
    SD_DEVICE char *gguf_bytes(int64_t index) const {
        return reinterpret_cast<char *>(scale_at<SOFTDOT_E2M1_GGUF>(index)) +
               (1 + (index & 1) * SD_CHUNK) * m.unit_stride;
    }

    template <softdot_dtype Type>
    SD_DEVICE chunk<8> load(int64_t index, int count, bool packed) const {
        chunk<8> c = {};
        if constexpr (Type == SOFTDOT_E2M1_GGUF) {
            c.gather<8>(gguf_bytes(index), m.unit_stride, count);
            c.word[0] >>= 2 * (index & 2), c.word[1] >>= 2 * (index & 2);
        } else {
            c.load<bits_of<Type>>(m.data, m.unit_stride, index, count, packed);
        }
        return c;
    }

    /* A chunk of NVFP4, or as E4M3 one of FP8, with all of its scales. Missing elements are 0. */
    template <softdot_dtype Type>
    SD_DEVICE void decode_floats(int64_t index, int count, bool packed,
                                 float (&values)[SD_CHUNK]) const {
        const chunk<8> c = load<Type>(index, count, packed);
        const float block = count <= 0 ? 0
                            : Type == SOFTDOT_NVFP4
                                ? sd_decode(SOFTDOT_E4M3, scale<Type>(index, count))
                                : sd_fp8_scale_at(&m, scale_at<Type>(index));
        const float tensor_scale = sd_tensor_scale_of(&m, 0);
#pragma unroll
        for (int i = 0; i < SD_CHUNK; i++)
            values[i] = i < count ? pack<SOFTDOT_BF16, 2>{{decode_pair<Type>(c, i / 2)}}[i % 2] *
                                        block * tensor_scale
                                  : 0;
    }

    /* Calls put(plane, pairs) for each of the most planes, with float scales. */
    template <class Put>
    SD_DEVICE void for_each_float_plane(int64_t index, int count, bool packed, Put put) const {
        float values[SD_CHUNK];
        if (m.type == SOFTDOT_FP8)
            decode_floats<SOFTDOT_E4M3>(index, count, packed, values);
        else
            decode_floats<SOFTDOT_NVFP4>(index, count, packed, values);
#pragma unroll
        for (int plane = 0; plane < most_planes; plane++)
            put(plane, take_plane(values));
    }

    /* The same for any other chunk, with all of its scales but tensor_factors::rest. */
    template <class Put>
    SD_DEVICE void for_each_plane(int64_t index, int count, bool packed, Put put) const {
        with_any_type(m.type, [&](auto type) {
            constexpr softdot_dtype Type = decltype(type)::value;
            const uint32_t byte = scale<Type>(index, count);
            const chunk<8> c = load<Type>(index, count, packed);
            if constexpr (Type == SOFTDOT_NVFP4) {
                const uint32_t block = decode_codes<SOFTDOT_E4M3>({byte, 0}, {byte, 0}),
                               power = (sd_bits(tensor_factors(m.tensor_scale).power) >> 16) *
                                       both_halves;
                uint32_t pair[4];
#pragma unroll
                for (int i = 0; i < 4; i++) {
                    /* The elements that are missing stay zero under an infinite scale. */
                    const uint32_t present = 2 * i + 1 < count ? 0xFFFFFFFF
                                             : 2 * i < count   ? 0xFFFF
                                                               : 0;
                    pair[i] =
                        multiply_pairs(multiply_pairs(decode_pair<Type>(c, i), block), power) &
                        present;
                }
                put(0, make_uint4(pair[0], pair[1], pair[2], pair[3]));
            } else {
                sd::for_each_plane<Type>(c, byte, put);
            }
        });
    }
};

} // namespace sd

#endif
