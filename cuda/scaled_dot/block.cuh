/* 32 elements of a row in one thread's registers, on their way to bf16. */
#ifndef SOFTDOT_CUDA_SCALED_DOT_BLOCK_CUH
#define SOFTDOT_CUDA_SCALED_DOT_BLOCK_CUH

#include "cuda/decode.cuh"

namespace sd {

/* Loads a block of 32 elements that is aligned to 16 bytes, or for 6-bit elements to 8. */
template <int Words>
SD_DEVICE void load_block(uint32_t (&word)[Words], const char *from) {
    constexpr int together = Words == 6 ? 2 : 4;
#pragma unroll
    for (int first = 0; first < Words; first += together) {
        pack<SOFTDOT_F32, together> piece;
        piece.load(from + 4 * first);
#pragma unroll
        for (int i = 0; i < together; i++)
            word[first + i] = piece.word[i];
    }
}

template <softdot_dtype Type>
struct mx_block {
    uint32_t word[bits_of<Type>];
    uint32_t factor;

    /* A NaN spoils every product of its row, so it may as well spoil its block. */
    SD_DEVICE void set_scale(uint32_t scale) {
        factor = scale_pair(Type == SOFTDOT_E4M3 && e4m3_nans(word) ? SD_SCALE_NAN : scale);
    }

    /* Takes the power of two in an FP8 scale, and returns the rest, which must multiply the sums.
     * A block past the end of K stays zeros. */
    SD_DEVICE float set_float_scale(float scale, bool exists) {
        const uint32_t field = sd_bits(scale) & SD_F32_INF;
        const uint32_t power = e4m3_nans(word) ? SD_F32_NAN : max(field, sd_bits(0x1p-126F));
        factor = exists ? __byte_perm(power, 0, 0x3232) : 0;
        return field == 0            ? scale * 0x1p126F
               : field == SD_F32_INF ? scale
                                     : sd_float(sd_bits(scale) ^ field ^ sd_bits(1));
    }

    /* Elements 2i and 2i + 1. */
    template <bool FindsNan = false>
    SD_DEVICE uint32_t pair(int i) const {
        return multiply_pairs(decode_codes<element_of<Type>, FindsNan>(
                                  code_along<Type>(word, 2 * i), code_along<Type>(word, 2 * i + 1)),
                              factor);
    }
};

/* The scales ride on the two multiplications that MXFP4 needs anyway. The first leaves values 2^7
 * too small, as the largest block scale would otherwise overflow. */
template <>
struct mx_block<SOFTDOT_NVFP4> {
    uint32_t word[4];
    uint32_t of_half[2], factor;

    /* Takes two E4M3 bytes, and tensor_factors::power. */
    SD_DEVICE void set_scales(uint32_t first, uint32_t second, float power) {
        const uint32_t both =
            multiply_pairs(decode_codes<SOFTDOT_E4M3>({first, 0}, {second, 0}), power_pair(119));
        of_half[0] = __byte_perm(both, 0, 0x1010), of_half[1] = __byte_perm(both, 0, 0x3232);
        factor = __byte_perm(sd_bits(power * 0x1p7F), 0, 0x3232);
    }

    template <bool = false>
    SD_DEVICE uint32_t pair(int i) const {
        const uint32_t fields = place_fields<SOFTDOT_E2M1>(
            code_along<SOFTDOT_E2M1>(word, 2 * i), code_along<SOFTDOT_E2M1>(word, 2 * i + 1));
        return multiply_pairs(multiply_pairs(fields, of_half[i / 8]), factor);
    }
};

/* `Chunks` chunks of four neighbouring rows of an MX operand that is stored [K, rows]. */
template <softdot_dtype Type, int Chunks>
struct four_rows {
    uint32_t unit[Chunks * bits_of<Type>];
    uint32_t factor[4];

    SD_DEVICE void set_scales(const uint32_t (&scale)[4]) {
        const uint32_t nans = Type == SOFTDOT_E4M3 ? e4m3_nans(unit) : 0;
#pragma unroll
        for (int r = 0; r < 4; r++)
            factor[r] = scale_pair(nans >> 8 * r & 0x80 ? SD_SCALE_NAN : scale[r]);
    }

    SD_DEVICE uint32_t pair(int row, int i) const {
        return multiply_pairs(decode_codes<Type, false>(code_across<Type>(unit, 2 * i, row),
                                                        code_across<Type>(unit, 2 * i + 1, row)),
                              factor[row]);
    }
};

} // namespace sd

#endif
