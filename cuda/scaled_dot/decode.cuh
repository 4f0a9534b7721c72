/* Chunks to bf16, with their scales applied and nothing rounded. */
#ifndef SOFTDOT_CUDA_SCALED_DOT_DECODE_CUH
#define SOFTDOT_CUDA_SCALED_DOT_DECODE_CUH

#include "cuda/chunk.cuh"

namespace sd {

constexpr uint32_t both_halves = 0x00010001;

SD_DEVICE uint32_t multiply_pairs(uint32_t a, uint32_t b) {
    return bit_cast<uint32_t>(__hmul2(bit_cast<__nv_bfloat162>(a), bit_cast<__nv_bfloat162>(b)));
}

/* Elements 2i and 2i + 1 of an MX or BF16 chunk as bf16, before their scale. */
template <softdot_dtype Type, int Words>
SD_DEVICE uint32_t decode_pair(const chunk<Words> &c, int i) {
    constexpr int bits = bits_of<Type>;
    if constexpr (Type == SOFTDOT_BF16) {
        return c.word[i];
    } else if constexpr (Type == SOFTDOT_INT8) {
        return narrow_pair<SOFTDOT_BF16>(c.template value<Type>(2 * i),
                                         c.template value<Type>(2 * i + 1));
    } else {
        const sd_format f = sd_mx_format(Type);
        const int exponent_bits = bits - 1 - f.mantissa;
        /* Each code goes to the top of its half, and its magnitude then to where bf16 keeps the
         * same fields. That is the value times 2^(bias - 127), subnormals included. */
        const uint32_t top = bits == 8 ? __byte_perm(c.word[i / 2], 0, i % 2 ? 0x3424 : 0x1404)
                                       : c.template field<bits>(2 * i) << (16 - bits) |
                                             c.template field<bits>(2 * i + 1) << (32 - bits);
        const uint32_t magnitude = (top & 0x7FFF * both_halves) >> (8 - exponent_bits);
        uint32_t pair = magnitude | (top & 0x8000 * both_halves);
        /* Adding 1 to the special codes carries out of the field; they get bf16's top exponent. */
        if constexpr (Type == SOFTDOT_E4M3)
            pair |= ((magnitude + 0x0010 * both_halves) & 0x0800 * both_halves) * 15;
        if constexpr (Type == SOFTDOT_E5M2)
            pair |= ((magnitude + 0x0080 * both_halves) & 0x1000 * both_halves) * 7;
        return multiply_pairs(pair, static_cast<uint32_t>((254 - f.bias) << 7) * both_halves);
    }
}

template <softdot_dtype Type, int Words>
SD_DEVICE uint4 decode(const chunk<Words> &c, uint32_t scale) {
    const uint32_t factor = (sd_bits(sd_scale_value(scale)) >> 16) * both_halves;
    uint32_t pair[4];
#pragma unroll
    for (int i = 0; i < 4; i++)
        pair[i] = multiply_pairs(decode_pair<Type>(c, i), factor);
    return make_uint4(pair[0], pair[1], pair[2], pair[3]);
}

/* F16 and F32 have too many bits for one bf16, so a value becomes a sum of planes:
 * plane[0] + plane[1] / plane_gain + plane[2] / plane_gain^2. The gain keeps the low bits of small
 * values in range. Planes are cut, not rounded, so all of them have the value's sign. */
constexpr float plane_gain = 128;
constexpr int most_planes = 3;

SD_INLINE int planes_of(softdot_dtype type) {
    return type == SOFTDOT_F32 ? 3 : type == SOFTDOT_F16 ? 2 : 1;
}

/* Takes the next plane off `values`. An infinity or NaN leaves nothing for the later ones. */
SD_DEVICE uint4 take_plane(float (&values)[SD_CHUNK]) {
    uint32_t pair[4];
#pragma unroll
    for (int i = 0; i < 4; i++)
        pair[i] = __byte_perm(sd_bits(values[2 * i]), sd_bits(values[2 * i + 1]), 0x7632);
#pragma unroll
    for (float &value : values)
        value = isfinite(value) ? (value - sd_float(sd_bits(value) & 0xFFFF0000)) * plane_gain : 0;
    return make_uint4(pair[0], pair[1], pair[2], pair[3]);
}

/* An infinity times another operand's empty plane would be NaN. Products between unequal planes
 * therefore use the largest finite value in its place; the product of the first planes keeps it. */
SD_DEVICE uint32_t finite_pair(uint32_t pair) {
    const auto largest = bit_cast<__nv_bfloat162>(0x7F7F * both_halves);
    return bit_cast<uint32_t>(
        __hmax2(__hmin2(bit_cast<__nv_bfloat162>(pair), largest), __hneg2(largest)));
}

} // namespace sd

#endif
