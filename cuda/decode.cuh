/* Chunks to bf16, with their scales applied and nothing rounded. */
#ifndef SOFTDOT_CUDA_DECODE_CUH
#define SOFTDOT_CUDA_DECODE_CUH

#include "cuda/chunk.cuh"

namespace sd {

constexpr uint32_t both_halves = 0x00010001;

SD_DEVICE uint32_t multiply_pairs(uint32_t a, uint32_t b) {
    return bit_cast<uint32_t>(__hmul2(bit_cast<__nv_bfloat162>(a), bit_cast<__nv_bfloat162>(b)));
}

/* The values of two scale bytes, one in each half. As an exponent field, 0 reads as zero and 255 as
 * infinity; the maximum mends the first, and adding zero times itself the second. */
SD_DEVICE uint32_t scale_pairs(uint32_t scales) {
    const auto pair = [](uint32_t both) { return bit_cast<__nv_bfloat162>(both); };
    const __nv_bfloat162 value = __hmax2(pair(scales << 7), pair(0x40 * both_halves));
    return bit_cast<uint32_t>(__hfma2(value, pair(0), value));
}

/* A scale byte's value, twice. */
SD_DEVICE uint32_t scale_pair(uint32_t scale) {
    return scale_pairs(scale * both_halves);
}

/* 2^exponent, twice. */
constexpr SD_DEVICE uint32_t power_pair(int exponent) {
    return static_cast<uint32_t>((127 + exponent) << 7) * both_halves;
}

/* An MX code at the top of one byte of a word. The other bits may be anything. */
struct code {
    uint32_t word;
    int byte;
};

/* Element j of a row that begins at word[0]; for GGUF, of a block whose elements do. */
template <softdot_dtype Type, int Words>
SD_DEVICE code code_along(const uint32_t (&word)[Words], int j) {
    constexpr int bits = bits_of<element_of<Type>>;
    if constexpr (Type == SOFTDOT_E2M1_GGUF)
        return {word[j % 16 / 4] << (j < 16 ? 4 : 0), j % 4};
    if constexpr (is_unpacked<Type>)
        return {word[j / 4] << (8 - bits), j % 4};
    const int up = -(j + 1) * bits & 7, byte = ((j + 1) * bits - 1) / 8, w = byte / 4;
    return {bits == 6 && w > 0 ? __funnelshift_l(word[w - 1], word[w], up) : word[w] << up,
            byte % 4};
}

/* For an operand stored [K, rows], of which each word holds one byte for four rows. */
template <softdot_dtype Type, int Units>
SD_DEVICE code code_across(const uint32_t (&unit)[Units], int j, int row) {
    constexpr int bits = bits_of<Type>;
    const int up = -(j + 1) * bits & 7, u = ((j + 1) * bits - 1) / 8;
    if (bits + up <= 8)
        return {unit[u] << up, row};
    const uint32_t high = (0xFF << up & 0xFF) * 0x01010101U;
    return {(unit[u] << up & high) | (unit[u - 1] >> (8 - up) & ~high), row};
}

/* Two codes' fields, put where bf16 keeps the same ones. They read as the values times
 * 2^(bias - 127), subnormals included. E4M3's NaN reads as a number. */
template <softdot_dtype Type>
SD_DEVICE uint32_t place_fields(code low, code high) {
    const sd_format f = sd_mx_format(Type);
    const uint32_t extended =
        permute_with_signs(low.word, high.word, 0xC480 + low.byte * 0x11 + high.byte * 0x1100);
    const uint32_t fields = 0x8000 | ((1 << (f.bits - 1)) - 1) << (7 - f.mantissa);
    return extended << (f.bits - 1 - f.mantissa) & fields * both_halves;
}

/* Two codes of an MX type as bf16. Without FindsNan, E4M3's NaN is the caller's to find. */
template <softdot_dtype Type, bool FindsNan = true>
SD_DEVICE uint32_t decode_codes(code low, code high) {
    const uint32_t bytes = 0x400 + low.byte + high.byte * 0x100;
    if constexpr (Type == SOFTDOT_INT8) {
        /* The low seven bits over 64 plus 2, less 2 or 4 as the sign says; bf16 holds them all. */
        const uint32_t codes = __byte_perm(low.word, high.word, bytes);
        return bit_cast<uint32_t>(
            __hsub2(bit_cast<__nv_bfloat162>((codes & 0x7F * both_halves) | power_pair(1)),
                    bit_cast<__nv_bfloat162>((codes & 0x80 * both_halves) | power_pair(1))));
    } else if constexpr (Type == SOFTDOT_E5M2) {
        const pack<SOFTDOT_F16, 2> halves = {
            {__byte_perm(low.word, high.word, bytes << 4) & 0xFF00 * both_halves}};
        return __byte_perm(sd_bits(halves[0]), sd_bits(halves[1]), 0x7632);
    } else {
        uint32_t pair = place_fields<Type>(low, high);
        /* Adding 1 to a NaN carries out of the field; it then gets bf16's top exponent. */
        if constexpr (Type == SOFTDOT_E4M3 && FindsNan)
            pair |= ((pair + 0x0010 * both_halves) & 0x0800 * both_halves) * 15;
        return multiply_pairs(pair, power_pair(127 - sd_mx_format(Type).bias));
    }
}

/* Sets the top bit of each byte in which some word has E4M3's NaN. */
template <int Words>
SD_DEVICE uint32_t e4m3_nans(const uint32_t (&word)[Words]) {
    uint32_t carries = 0;
#pragma unroll
    for (uint32_t own : word)
        carries |= (own & 0x7F7F7F7F) + 0x01010101;
    return carries & 0x80808080;
}

/* Elements 2i and 2i + 1 of a quantised or BF16 chunk as bf16, before their scale. */
template <softdot_dtype Type, int Words>
SD_DEVICE uint32_t decode_pair(const chunk<Words> &c, int i) {
    if constexpr (Type == SOFTDOT_BF16)
        return c.word[i];
    else
        return decode_codes<element_of<Type>>(code_along<Type>(c.word, 2 * i),
                                              code_along<Type>(c.word, 2 * i + 1));
}

/* The scale byte is E8M0. */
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
