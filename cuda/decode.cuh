/* Chunks to bf16, with their scales applied and nothing rounded. */
#ifndef SOFTDOT_CUDA_DECODE_CUH
#define SOFTDOT_CUDA_DECODE_CUH

#include "cuda/chunk.cuh"

namespace sd {

constexpr uint32_t both_halves = 0x00010001;

SD_DEVICE uint32_t multiply_pairs(uint32_t a, uint32_t b) {
    return bit_cast<uint32_t>(__hmul2(bit_cast<__nv_bfloat162>(a), bit_cast<__nv_bfloat162>(b)));
}

/* A scale byte's value, twice. */
SD_DEVICE uint32_t scale_pair(uint32_t scale) {
    return (sd_bits(sd_scale_value(scale)) >> 16) * both_halves;
}

/* A code's fields, put where bf16 keeps the same ones, read as its value times 2^(bias - 127),
 * subnormals included. This makes them the value. */
template <softdot_dtype Type>
SD_DEVICE uint32_t rebias(uint32_t pair) {
    return multiply_pairs(pair, static_cast<uint32_t>((254 - sd_mx_format(Type).bias) << 7) *
                                    both_halves);
}

/* Two MX codes, each at the top of its half with zeros below, as bf16. */
template <softdot_dtype Type>
SD_DEVICE uint32_t decode_top(uint32_t top) {
    if constexpr (Type == SOFTDOT_INT8) {
        /* The low seven bits over 64 plus 2, less 2 or 4 as the sign says; bf16 holds them all. */
        const uint32_t low = (top >> 8 & 0x7F * both_halves) | 0x4000 * both_halves;
        const uint32_t offset = (top >> 8 & 0x80 * both_halves) | 0x4000 * both_halves;
        return bit_cast<uint32_t>(
            __hsub2(bit_cast<__nv_bfloat162>(low), bit_cast<__nv_bfloat162>(offset)));
    } else {
        const int exponent_bits = bits_of<Type> - 1 - sd_mx_format(Type).mantissa;
        const uint32_t magnitude = (top & 0x7FFF * both_halves) >> (8 - exponent_bits);
        uint32_t pair = magnitude | (top & 0x8000 * both_halves);
        /* Adding 1 to the special codes carries out of the field; they get bf16's top exponent. */
        if constexpr (Type == SOFTDOT_E4M3)
            pair |= ((magnitude + 0x0010 * both_halves) & 0x0800 * both_halves) * 15;
        if constexpr (Type == SOFTDOT_E5M2)
            pair |= ((magnitude + 0x0080 * both_halves) & 0x1000 * both_halves) * 7;
        return rebias<Type>(pair);
    }
}

/* For an operand stored [K, rows]: element j of a chunk for four rows, each code at the top of its
 * byte. `unit` holds the chunk's bytes for those rows. */
template <int Bits>
SD_DEVICE uint32_t codes_at_top(const uint32_t (&unit)[Bits], int j) {
    constexpr uint32_t bytes = 0x01010101, top = 0xFF00 >> Bits & 0xFF;
    const int first = j * Bits / 8, up = 8 - Bits - j * Bits % 8;
    if (up >= 0)
        return unit[first] << up & top * bytes;
    const uint32_t low = top & 0xFF >> -up;
    return (unit[first] >> -up & low * bytes) |
           (unit[(first + 1) % Bits] << (8 + up) & (top ^ low) * bytes);
}

/* Elements 2i and 2i + 1 of an MX or BF16 chunk as bf16, before their scale. */
template <softdot_dtype Type, int Words>
SD_DEVICE uint32_t decode_pair(const chunk<Words> &c, int i) {
    constexpr int bits = bits_of<Type>;
    if constexpr (Type == SOFTDOT_BF16)
        return c.word[i];
    else if constexpr (bits == 8)
        return decode_top<Type>(__byte_perm(c.word[i / 2], 0, i % 2 ? 0x3424 : 0x1404));
    else
        return decode_top<Type>(c.template field<bits>(2 * i) << (16 - bits) |
                                c.template field<bits>(2 * i + 1) << (32 - bits));
}

template <softdot_dtype Type, int Words>
SD_DEVICE uint4 decode(const chunk<Words> &c, uint32_t scale) {
    const uint32_t factor = scale_pair(scale);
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

/* Calls put(plane, pairs) for each plane of a chunk, with its scale applied. */
template <softdot_dtype Type, int Words, class Put>
SD_DEVICE void for_each_plane(const chunk<Words> &c, uint32_t scale, Put put) {
    if constexpr (Type == SOFTDOT_F32 || Type == SOFTDOT_F16) {
        float values[SD_CHUNK];
#pragma unroll
        for (int j = 0; j < SD_CHUNK; j++)
            values[j] = c.template value<Type>(j) * sd_scale_value(scale);
#pragma unroll
        for (int plane = 0; plane < sd_planes_of(Type); plane++)
            put(plane, take_plane(values));
    } else {
        put(0, decode<Type>(c, scale));
    }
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
