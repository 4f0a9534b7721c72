/* A thread's part of the weights, from their bytes in shared memory to the tensor cores' bf16.
 *
 * Four neighbouring lanes share two neighbouring rows. Tensor cores want elements 2t and 2t + 1 of
 * every eight from lane t, so all four read the same words and each picks its own. K thus keeps its
 * order, and the tokens need no rearranging. */
#ifndef SOFTDOT_CUDA_SCALED_DOT_WGMMA_WEIGHTS_CUH
#define SOFTDOT_CUDA_SCALED_DOT_WGMMA_WEIGHTS_CUH

#include "cuda/barrier.cuh"
#include "cuda/row.cuh"
#include "cuda/scaled_dot/args.h"

namespace sd {

SD_DEVICE int lane_in_four() {
    return static_cast<int>(threadIdx.x) % 4;
}

/* Of the tile's rows of weights, the first of this thread's two. */
SD_DEVICE int own_row() {
    return static_cast<int>(threadIdx.x) / 4 * 2;
}

/* One half of a pair, twice. A multiplication takes this at no cost. */
SD_DEVICE uint32_t half_of(uint32_t pair, int half) {
    const auto own = bit_cast<__nv_bfloat162>(pair);
    return bit_cast<uint32_t>(half ? __high2bfloat162(own) : __low2bfloat162(own));
}

/* The scales of a thread's rows. They come in words: four bytes, or one of FP8's floats. Each of
 * the four lanes loads and converts every fourth word, one turn early, and lends it to the others.
 */
template <softdot_dtype Type>
struct row_scales {
    static constexpr int words_per_step = Type == SOFTDOT_NVFP4 ? 2 : 1;

    const sd_wgmma_args &a;
    const uint8_t *tile;
    int first_step, row[2]; /* from `tile` on */
    uint32_t coming[2][2], current[2][2];

    static SD_DEVICE const uint8_t *start_of(const sd_wgmma_args &a, const sd_work &w, int row) {
        return a.weights.scales + w.matrix * a.batch_stride[SD_B_SCALES] +
               sd_scale_row_offset(&a.weights, sd_source_row(a.gating.half, w.column + row));
    }

    /* Rows past the end repeat the last one, and their products are never stored. */
    SD_DEVICE row_scales(const sd_wgmma_args &args, const sd_work &w)
        : a(args), tile(start_of(a, w, 0)), first_step(w.first_step) {
#pragma unroll
        for (int r = 0; r < 2; r++)
            row[r] = static_cast<int>(start_of(a, w, min(own_row() + r, w.columns - 1)) - tile);
        fetch(0);
    }

    static constexpr int steps_per_turn = 4 / words_per_step;

    /* For the turn that starts at this step. */
    SD_DEVICE void fetch(int step) {
        const int word = words_per_step * (first_step + step) + lane_in_four();
        const uint8_t *column = tile + (Type == SOFTDOT_FP8 ? word >> a.scale_words.shift : word) *
                                           a.scale_words.stride;
        const int left = a.scale_words.scales - (Type == SOFTDOT_FP8 ? 1 : 4) * word;
        coming[0][0] = coming[0][1] = coming[1][0] = coming[1][1] = 0;
        if (left <= 0)
            return;
        const auto each_row = [&](auto load) {
            load(coming[0], column + opaque(row[0])), load(coming[1], column + opaque(row[1]));
        };
        if (a.scale_words.access == 4) {
            each_row([](uint32_t *to, const uint8_t *from) { to[0] = load_ahead<4>(from); });
        } else if (a.scale_words.access == 2) {
            each_row([&](uint32_t *to, const uint8_t *from) {
                to[0] = load_ahead<2>(from);
                if (Type != SOFTDOT_FP8 && left > 2)
                    to[1] = load_ahead<2>(from + 2);
            });
        } else {
#pragma unroll 1
            for (int i = 0; i < (Type == SOFTDOT_FP8 ? 1 : min(left, 4)); i++)
                each_row([&](uint32_t *to, const uint8_t *from) {
                    to[0] |= load_ahead<1>(from + i * a.weights.scale_stride) << 8 * i;
                });
        }
    }

    /* A fetch right after this would go to other registers, and wait to be moved. */
    SD_DEVICE void convert() {
#pragma unroll
        for (int r = 0; r < 2; r++) {
            if constexpr (Type == SOFTDOT_FP8) {
                split(coming[r][0], current[r]);
            } else {
                const uint32_t four = coming[r][0] | coming[r][1] << 16;
                current[r][0] = two_of(four, 0), current[r][1] = two_of(four, 2);
            }
        }
    }

    /* Pair `index` of a step's for row r: two bf16 factors, or FP8's rest. */
    SD_DEVICE uint32_t at(int step, int r, int index) const {
        return __shfl_sync(all_lanes, current[r][index % 2], step * words_per_step + index / 2, 4);
    }

  private:
    /* NVFP4's are 2^119 too large, which leaves its values 2^7 too small. The whole 2^126 that the
     * fields lack would overflow. */
    static SD_DEVICE uint32_t two_of(uint32_t four, int first) {
        if constexpr (Type == SOFTDOT_NVFP4)
            return multiply_pairs(decode_codes<SOFTDOT_E4M3>({four, first}, {four, first + 1}),
                                  power_pair(119));
        else
            return scale_pairs(__byte_perm(four, 0, 0x4140 + first * 0x101));
    }

    /* A float scale becomes two powers of two, which take an element's fields to its value over
     * `rest`, and that rest, which is from 1 to 2 and multiplies the sums. */
    SD_DEVICE void split(uint32_t raw, uint32_t (&to)[2]) const {
        const auto type = static_cast<softdot_dtype>(a.weights.blocks.scale_type);
        const float scale = type == SOFTDOT_F32    ? sd_float(raw)
                            : type == SOFTDOT_BF16 ? sd_float(raw << 16)
                            : type == SOFTDOT_F16  ? pack<SOFTDOT_F16, 2>{{raw}}[0]
                                                   : sd_scale_value(raw);
        const bool small = fabsf(scale) < 1;
        const uint32_t bits = sd_bits(small ? scale * 0x1p120F : scale);
        const bool usual = scale != 0 && isfinite(scale);
        to[0] = (small ? 0x3F80 : 0x7B80) | (isnan(scale) ? 0x7FC00000 : bits & 0xFF800000);
        to[1] = sd_bits(1) | (usual ? bits & 0x7FFFFF : 0);
    }
};

/* One block of 32 of a row, as it lies in shared memory. */
template <softdot_dtype Type>
struct row_block {
    static constexpr softdot_dtype element = element_of<Type>;
    static constexpr int bits = bits_of<Type>;
    static constexpr int row_bytes = SD_WGMMA_ROW_BYTES(bits);

    uint32_t word[bits];

    /* The copy engine swizzles the pieces of a row, so that different rows use different banks. */
    static SD_DEVICE int own_offset() {
        const int start = own_row() * row_bytes;
        return start | (start >> 3 & (row_bytes - 16));
    }

    /* `own` is own_offset within a stage. */
    SD_DEVICE void read(const char *shared, int own, int r, int block) {
        constexpr int together = bits == 6 ? 2 : 4, next_row = row_bytes == 64 ? 64 : 128 + 16;
#pragma unroll
        for (int first = 0; first < bits; first += together) {
            pack<SOFTDOT_F32, together> piece;
            piece.load(shared + (own ^ r * next_row ^ 4 * (block * bits + first)));
#pragma unroll
            for (int i = 0; i < together; i++)
                word[first + i] = piece.word[i];
        }
    }

    /* Gives use(low, high) this lane's two codes of chunk c. */
    template <class Use>
    SD_DEVICE uint32_t with_codes(int c, Use use) const {
        const int t = lane_in_four();
        if constexpr (bits == 8) {
            /* Bytes 4 to 7 of the first word are those of the second, and the other way round. */
            return use(code{word[2 * c], 2 * t}, code{word[2 * c + 1], 2 * t - 3});
        } else {
            const uint32_t both = __byte_perm(word[6 * c / 4], word[6 * c / 4 + 1],
                                              (6 * c % 4 + 3 * t / 2) * 0x11 + 0x10)
                                  << (t % 2 ? 0 : 4);
            return use(code{both << 6, 1}, code{both, 1});
        }
    }
};

/* What each byte of two 4-bit codes decodes to, once for each bank. Looking that up takes two
 * instructions in place of five. */
template <softdot_dtype Type>
struct pair_table {
    uint32_t own; /* this lane's address in the first entry */

    static SD_DEVICE uint32_t computed(code low, code high) {
        return Type == SOFTDOT_NVFP4 ? place_fields<SOFTDOT_E2M1>(low, high)
                                     : decode_codes<SOFTDOT_E2M1>(low, high);
    }

    /* All threads that multiply call this. */
    static SD_DEVICE void fill(char *table, int threads) {
#pragma unroll 4
        for (uint32_t i = threadIdx.x; i < SD_PAIR_TABLE_BYTES / 16; i += threads) {
            const uint32_t pair = computed({i / 8 << 4, 0}, {i / 8, 0});
            reinterpret_cast<uint4 *>(table)[i] = {pair, pair, pair, pair};
        }
        wait_at(1, threads);
    }

    /* Of this lane's byte of a word. */
    SD_DEVICE uint32_t operator[](uint32_t word) const {
        uint32_t pair;
        asm("ld.shared.u32 %0, [%1];"
            : "=r"(pair)
            : "r"(__dp4a(word, 4U * SD_WARP << 8 * lane_in_four(), own)));
        return pair;
    }
};

/* Makes the fragments of a thread's two rows, and keeps what their sums still need. */
template <softdot_dtype Type>
struct row_decoder {
    static constexpr softdot_dtype element = element_of<Type>;
    static constexpr bool needs_finish = element == SOFTDOT_E4M3 || Type == SOFTDOT_NVFP4;

    row_scales<Type> scales;
    pair_table<Type> table;
    uint32_t factors[2];      /* of each row: for this block and its neighbour, or FP8's powers */
    uint32_t powers = 0;      /* of NVFP4's tensor scales, one for each row */
    uint32_t largest[2] = {}; /* of E4M3's fields, whose NaN reads as a number */
    float rest[2] = {1, 1};   /* that the sums so far lack */

    SD_DEVICE row_decoder(const sd_wgmma_args &a, const sd_work &w, const char *own_table)
        : scales(a, w), table{shared_address(own_table) + 4 * (threadIdx.x % SD_WARP)} {
        if constexpr (Type == SOFTDOT_NVFP4)
            powers = __byte_perm(sd_bits(tensor_scale(w, 0).power * 0x1p7F),
                                 sd_bits(tensor_scale(w, 1).power * 0x1p7F), 0x7632);
    }

    /* Where FP8's rest changes, the sums so far change to the new one. No product may be running.
     */
    SD_DEVICE void rescale(int step, float (&sum)[SD_WGMMA_COLUMNS / 2], int count) {
        const float next[] = {sd_float(scales.at(step, 0, 1)), sd_float(scales.at(step, 1, 1))};
        if (!__any_sync(all_lanes, next[0] != rest[0] || next[1] != rest[1]))
            return;
        const float ratio[] = {rest[0] * fast_reciprocal(next[0]),
                               rest[1] * fast_reciprocal(next[1])};
#pragma unroll
        for (int i = 0; i < count; i++)
            sum[i] *= ratio[i / 2 % 2];
        rest[0] = next[0], rest[1] = next[1];
    }

    /* The two fragments of a block. One past the end of K holds zeros, which must stay so under an
     * infinite scale. */
    SD_DEVICE void decode(uint32_t (&fragment)[2][4], const row_block<Type> (&raw)[2], int step,
                          int block, bool exists) {
#pragma unroll
        for (int r = 0; r < 2; r++) {
            if (Type == SOFTDOT_NVFP4)
                factors[r] = scales.at(step, r, block);
            else if (Type == SOFTDOT_FP8 ? block == 0 : block % 2 == 0)
                factors[r] = scales.at(step, r, block / 2);
        }
        if (Type == SOFTDOT_FP8 && block > 0 && !exists)
            factors[0] = factors[1] = 0;
        const uint32_t own_powers = exists ? powers : 0;
#pragma unroll
        for (int n = 0; n < 8; n++) {
            const int c = n / 2, r = n % 2;
            uint32_t pair = fields_of(raw[r], r, c);
            if (Type == SOFTDOT_FP8)
                pair = multiply_pairs(multiply_pairs(pair, half_of(factors[r], 0)),
                                      half_of(factors[r], 1));
            else if (Type == SOFTDOT_NVFP4)
                pair = multiply_pairs(multiply_pairs(pair, half_of(factors[r], c / 2)),
                                      half_of(own_powers, r));
            else
                pair = multiply_pairs(pair, half_of(factors[r], block % 2));
            /* The compiler would otherwise go on decoding between the products. */
            fragment[n / 4][n % 4] = opaque(pair);
        }
    }

    /* Completes the sums of a tile. A NaN spoils every product of its row. */
    SD_DEVICE void finish(const sd_work &w, float (&sum)[SD_WGMMA_COLUMNS / 2]) {
#pragma unroll
        for (int r = 0; r < 2; r++) {
            constexpr uint32_t nan_fields = 0x7F << 4;
            const bool own = max(largest[r] & 0xFFFF, largest[r] >> 16) == nan_fields;
            if (Type == SOFTDOT_NVFP4)
                rest[r] = tensor_scale(w, r).rest;
            else if (__ballot_sync(all_lanes, own) >> (threadIdx.x & 28) & 15)
                rest[r] = NAN;
        }
#pragma unroll
        for (int i = 0; i < SD_WGMMA_COLUMNS / 2; i++)
            sum[i] = fmaf(sum[i], rest[i / 2 % 2], 0);
    }

  private:
    /* This lane's pair of chunk c, before any scale. */
    SD_DEVICE uint32_t fields_of(const row_block<Type> &raw, int r, int c) {
        if constexpr (element == SOFTDOT_E2M1)
            /* Shared memory is the limit, so one pair in four is computed instead. */
            return c < 3 ? table[raw.word[c]]
                         : table.computed({raw.word[c] << 4, lane_in_four()},
                                          {raw.word[c], lane_in_four()});
        else
            return raw.with_codes(c, [&](code low, code high) {
                if constexpr (element == SOFTDOT_E4M3)
                    largest[r] = larger_sizes(largest[r], place_fields<element>(low, high));
                if constexpr (Type == SOFTDOT_FP8)
                    return place_fields<element>(low, high);
                else
                    return decode_codes<element, false>(low, high);
            });
    }

    static SD_DEVICE uint32_t larger_sizes(uint32_t sizes, uint32_t pair) {
        return bit_cast<uint32_t>(
            __hmax2(bit_cast<__nv_bfloat162>(sizes), __habs2(bit_cast<__nv_bfloat162>(pair))));
    }

    SD_DEVICE tensor_factors tensor_scale(const sd_work &w, int r) const {
        const sd_wgmma_args &a = scales.a;
        return tensor_factors(
            a.weights.tensor_scale,
            w.matrix * a.batch_stride[SD_B_TENSOR_SCALE] +
                sd_source_row(a.gating.half, w.column + min(own_row() + r, w.columns - 1)) *
                    a.weights.tensor_scale_stride);
    }
};

} // namespace sd

#endif
