/* A whole MX block in one thread's registers, and the cheapest way to bf16 for each format. The
 * pairs of a chunk then come out in an order of that format's own. */
#ifndef SOFTDOT_CUDA_SCALED_DOT_BLOCK_CUH
#define SOFTDOT_CUDA_SCALED_DOT_BLOCK_CUH

#include "cuda/decode.cuh"

namespace sd {

/* Turns a chunk's pairs from their natural order to that of mx_block<type>::pair. */
SD_DEVICE uint4 in_order_of(softdot_dtype type, uint4 v) {
    constexpr uint32_t lows = 0x5410, highs = 0x7632;
    if (type == SOFTDOT_E2M1)
        return {__byte_perm(v.x, v.z, lows), __byte_perm(v.x, v.z, highs),
                __byte_perm(v.y, v.w, lows), __byte_perm(v.y, v.w, highs)};
    if (type == SOFTDOT_E4M3)
        return {__byte_perm(v.x, v.y, lows), __byte_perm(v.x, v.y, highs),
                __byte_perm(v.z, v.w, lows), __byte_perm(v.z, v.w, highs)};
    return v;
}

template <softdot_dtype Type>
SD_DEVICE uint4 in_natural_order(uint4 v) {
    if constexpr (Type == SOFTDOT_E2M1)
        return {__byte_perm(v.x, v.y, 0x5410), __byte_perm(v.z, v.w, 0x5410),
                __byte_perm(v.x, v.y, 0x7632), __byte_perm(v.z, v.w, 0x7632)};
    else
        return in_order_of(Type, v);
}

template <softdot_dtype Type>
struct mx_block {
    static constexpr int bits = bits_of<Type>;
    uint32_t word[bits];
    uint32_t factor;

    SD_DEVICE void set_scale(uint32_t scale) {
        /* A NaN spoils every product of its row, so it may as well spoil its block. */
        if constexpr (Type == SOFTDOT_E4M3) {
            uint32_t carries = 0;
#pragma unroll
            for (uint32_t own : word)
                carries |= (own & 0x7F7F7F7F) + 0x01010101;
            scale = carries & 0x80808080 ? SD_SCALE_NAN : scale;
        }
        factor = scale_pair(scale);
    }

    /* Pair i of chunk c. */
    SD_DEVICE uint32_t pair(int c, int i) const {
        if constexpr (Type == SOFTDOT_E2M1) {
            /* Elements i and i + 4. One product copies a code to the sign's place and to that of
             * the magnitude. */
            const uint32_t codes = word[c] >> i / 2 * 8 & (i % 2 ? 0xF0 : 0x0F) * both_halves;
            const uint32_t placed = codes * (i % 2 ? 0x0104 : 0x1040) & 0x81C0 * both_halves;
            return multiply_pairs(rebias<Type>(placed), factor);
        } else if constexpr (Type == SOFTDOT_E4M3) {
            /* The even bytes of a word, or the odd ones. */
            const uint32_t top = word[2 * c + i / 2] << (i % 2 ? 0 : 8);
            const uint32_t low = i % 2 ? top >> 4 : word[2 * c + i / 2] << 4;
            const uint32_t placed = (top & 0x8000 * both_halves) | (low & 0x07F0 * both_halves);
            return multiply_pairs(rebias<Type>(placed), factor);
        } else {
            const int first = c * bits / 4, shift = c * bits % 4 * 8;
            const chunk<2> own = {
                {__funnelshift_r(word[first], word[first + 1], shift), word[first + 1] >> shift}};
            return multiply_pairs(decode_pair<Type>(own, i), factor);
        }
    }
};

} // namespace sd

#endif
