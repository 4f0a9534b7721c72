/* Eight consecutive elements of a row, of any type, as the bits that memory holds. */
#ifndef SOFTDOT_CUDA_CHUNK_CUH
#define SOFTDOT_CUDA_CHUNK_CUH

#include "cuda/pack.cuh"
#include "cuda/types.cuh"

namespace sd {

/* `Words` may exceed what a type needs, so that one variable serves whichever type comes. */
template <int Words>
struct chunk {
    uint32_t word[Words];

    template <int Bits>
    static constexpr int unit_bytes = (Bits + 7) / 8;
    template <int Bits>
    static constexpr int units = Bits / unit_bytes<Bits>;
    template <int Bits>
    using unit =
        std::conditional_t<Bits == 32, uint32_t, std::conditional_t<Bits == 16, uint16_t, uint8_t>>;

    SD_DEVICE void clear() {
#pragma unroll
        for (int w = 0; w < Words; w++)
            word[w] = 0;
    }

    /* Field i of `Bits` bits. */
    template <int Bits>
    SD_DEVICE uint32_t field(int i) const {
        const int w = i * Bits / 32, shift = i * Bits % 32;
        const uint32_t low = shift + Bits > 32
                                 ? __funnelshift_r(word[w], word[(w + 1) % Words], shift)
                                 : word[w] >> shift;
        return low & static_cast<uint32_t>((1ULL << Bits) - 1);
    }

    /* The field must be clear. */
    template <int Bits>
    SD_DEVICE void set_field(int i, uint32_t value) {
        const int w = i * Bits / 32, shift = i * Bits % 32;
        word[w] |= value << shift;
        if (shift + Bits > 32)
            word[(w + 1) % Words] |= value >> (32 - shift) % 32;
    }

    /* Element i of a float type. */
    template <softdot_dtype Type>
    SD_DEVICE float value(int i) const {
        return pack<Type, 1>{{field<bits_of<Type>>(i)}}[0];
    }

    /* A whole chunk of a packed view. */
    template <int Bits>
    SD_DEVICE void load_packed(const char *from) {
        if constexpr (Bits == 4) {
            word[0] = __ldg(reinterpret_cast<const uint32_t *>(from));
        } else if constexpr (Bits == 6) {
            const auto *halves = reinterpret_cast<const uint16_t *>(from);
            word[0] = __ldg(halves) | static_cast<uint32_t>(__ldg(halves + 1)) << 16;
            word[1] = __ldg(halves + 2);
        } else if constexpr (Bits == 8) {
            const uint2 v = __ldg(reinterpret_cast<const uint2 *>(from));
            word[0] = v.x, word[1] = v.y;
        } else {
#pragma unroll
            for (int w = 0; w < Bits / 4; w += 4) {
                const uint4 v = __ldg(reinterpret_cast<const uint4 *>(from) + w / 4);
                word[w] = v.x, word[w + 1] = v.y, word[w + 2] = v.z, word[w + 3] = v.w;
            }
        }
    }

    template <int Bits>
    SD_DEVICE void store_packed(char *to) const {
        if constexpr (Bits == 4) {
            *reinterpret_cast<uint32_t *>(to) = word[0];
        } else if constexpr (Bits == 6) {
#pragma unroll
            for (int i = 0; i < 3; i++)
                reinterpret_cast<uint16_t *>(to)[i] = static_cast<uint16_t>(field<16>(i));
        } else if constexpr (Bits == 8) {
            *reinterpret_cast<uint2 *>(to) = make_uint2(word[0], word[1]);
        } else {
#pragma unroll
            for (int w = 0; w < Bits / 4; w += 4)
                reinterpret_cast<uint4 *>(to)[w / 4] =
                    make_uint4(word[w], word[w + 1], word[w + 2], word[w + 3]);
        }
    }

    /* The first `count` elements, from units `stride` bytes apart. The others become zero. */
    template <int Bits>
    SD_DEVICE void gather(const char *from, int64_t stride, int count) {
        constexpr int unit_bits = 8 * unit_bytes<Bits>;
        clear();
#pragma unroll
        for (int u = 0; u < units<Bits>; u++) {
            const int left = count * Bits - u * unit_bits;
            uint32_t bits =
                left > 0 ? __ldg(reinterpret_cast<const unit<Bits> *>(from + u * stride)) : 0;
            if (Bits < 8 && left < 8)
                bits &= (1U << max(left, 0)) - 1;
            set_field<unit_bits>(u, bits);
        }
    }

    template <int Bits>
    SD_DEVICE void scatter(char *to, int64_t stride, int count) const {
        constexpr int unit_bits = 8 * unit_bytes<Bits>;
#pragma unroll
        for (int u = 0; u < units<Bits>; u++)
            if (u * unit_bits < count * Bits)
                *reinterpret_cast<unit<Bits> *>(to + u * stride) =
                    static_cast<unit<Bits>>(field<unit_bits>(u));
    }

    /* Chunk `index` of a row, of which `count` elements exist. */
    template <int Bits>
    SD_DEVICE void load(const char *row, int64_t stride, int64_t index, int count, bool packed) {
        if (packed && count == SD_CHUNK)
            load_packed<Bits>(row + index * Bits);
        else
            gather<Bits>(row + index * units<Bits> * stride, stride, count);
    }

    template <int Bits>
    SD_DEVICE void store(char *row, int64_t stride, int64_t index, int count, bool packed) const {
        if (packed && count == SD_CHUNK)
            store_packed<Bits>(row + index * Bits);
        else
            scatter<Bits>(row + index * units<Bits> * stride, stride, count);
    }
};

/* Keeps values from rounding up past their own type. */
template <softdot_dtype Type>
SD_DEVICE void limit_to_type(float (&value)[SD_CHUNK], uint32_t scale, softdot_dtype plain) {
    if (__builtin_expect(scale != sd_top_scale(Type, plain), 1))
        return;
#pragma unroll
    for (float &own : value)
        own = copysignf(fminf(fabsf(own), sd_top_value(Type, plain)), own);
}

/* The codes of a chunk's values, in a block whose scale byte is `scale`. */
template <softdot_dtype Type>
SD_DEVICE chunk<2> encode(const float (&value)[SD_CHUNK], uint32_t scale) {
    chunk<2> codes = {};
    if (scale == SD_SCALE_NAN)
        return codes;
    const float inverse = sd_scale_value(254 - scale);
    if constexpr (Type == SOFTDOT_E4M3 && on_hopper) {
#pragma unroll
        for (int i = 0; i < SD_CHUNK; i += 4)
            codes.word[i / 4] = four_e4m3(value[i] * inverse, value[i + 1] * inverse,
                                          value[i + 2] * inverse, value[i + 3] * inverse);
    } else if constexpr (Type == SOFTDOT_E2M1) {
        /* sd_encode, cut to what keeps up with memory at half a byte an element. Each code is
         * shifted in from the top, which drops whatever is above it. */
#pragma unroll
        for (const float own : value) {
            const float magnitude = fminf(fabsf(own) * inverse, sd_mx_format(Type).largest);
            const float power = fmaxf(sd_float(sd_bits(magnitude) & SD_F32_INF), 1);
            const uint32_t code =
                sd_bits(fmaf(power, 0x1p22F, magnitude)) + (sd_bits(power) >> 22) - 254;
            codes.word[0] =
                __funnelshift_r(__funnelshift_r(codes.word[0], code, 3), sd_bits(own) >> 31, 1);
        }
    } else {
#pragma unroll
        for (int i = 0; i < SD_CHUNK; i++)
            codes.set_field<bits_of<Type>>(i, sd_encode(Type, value[i], scale));
    }
    return codes;
}

constexpr int chunks_per_block = SOFTDOT_MX_BLOCK / SD_CHUNK;

/* The elements of chunk `index` in a row of k. */
SD_DEVICE int chunk_count(int64_t k, int64_t index) {
    return static_cast<int>(sd_max(sd_min(k - index * SD_CHUNK, SD_CHUNK), 0));
}

} // namespace sd

#endif
