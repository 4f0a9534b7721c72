/* The scales of a thread's two rows of weights, from global memory to bf16 factors.
 *
 * They come in words: four bytes, or one of FP8's floats. Four neighbouring lanes share two rows.
 * In a turn each of them converts one word of each row, and lends it to the others.
 *
 * The next turn's words are copied to shared memory meanwhile. A load to registers would not do:
 * ptxas makes other instructions wait for it long before it is needed. */
#ifndef SOFTDOT_CUDA_SCALED_DOT_WGMMA_SCALES_CUH
#define SOFTDOT_CUDA_SCALED_DOT_WGMMA_SCALES_CUH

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

/* The larger magnitude in each half, with any sign. */
SD_DEVICE uint32_t larger_sizes(uint32_t a, uint32_t b) {
    uint32_t larger;
    asm("max.xorsign.abs.bf16x2 %0, %1, %2;" : "=r"(larger) : "r"(a), "r"(b));
    return larger;
}

SD_DEVICE uint32_t largest_size(uint32_t pair) {
    return max(pair & 0x7FFF, pair >> 16 & 0x7FFF);
}

template <softdot_dtype Type>
struct row_scales {
    static constexpr softdot_dtype element = element_of<Type>;
    static constexpr int words_per_step = Type == SOFTDOT_NVFP4 ? 2 : 1;
    static constexpr int steps_per_turn = 4 / words_per_step;

    /* These types' fields read as their values over 2^lift. The factors make up for that, which
     * spares each pair a multiplication, unless one of the warp's would overflow. */
    static constexpr int lift = element == SOFTDOT_E4M3   ? 120
                                : element == SOFTDOT_E3M2 ? 124
                                : element == SOFTDOT_E2M3 ? 126
                                                          : 0;

    const sd_wgmma_args &a;
    const uint8_t *tile;    /* on a multiple of four bytes */
    uint32_t *coming;       /* [row][aligned word around its own], a warp's width apart */
    int first_step, row[2]; /* from `tile` on */
    uint32_t current[2][2];
    uint32_t powers = 0;     /* NVFP4: half the power of two in each row's tensor scale */
    bool lacks_lift = false; /* this turn's factors do */

    static SD_DEVICE const uint8_t *start_of(const sd_wgmma_args &a, const sd_work &w, int row) {
        return a.weights.scales + w.matrix * a.batch_stride[SD_B_SCALES] +
               sd_scale_row_offset(&a.weights, sd_source_row(a.gating.half, w.column + row));
    }

    /* Rows past the end repeat the last one, and their products are never stored. */
    SD_DEVICE row_scales(const sd_wgmma_args &args, const sd_work &w, char *shared)
        : a(args), tile(start_of(a, w, 0)), coming(reinterpret_cast<uint32_t *>(shared) +
                                                   4 * threadIdx.x - 3 * (threadIdx.x % SD_WARP)),
          first_step(w.first_step) {
        const float2 own = tensor_scales(w);
        tile -= reinterpret_cast<uintptr_t>(tile) % 4;
#pragma unroll
        for (int r = 0; r < 2; r++)
            row[r] = static_cast<int>(start_of(a, w, min(own_row() + r, w.columns - 1)) - tile);
        fetch(0);
        if constexpr (Type == SOFTDOT_NVFP4)
            powers = __byte_perm(sd_bits(tensor_factors(own.x).power / 2),
                                 sd_bits(tensor_factors(own.y).power / 2), 0x7632);
    }

    /* Of both rows, so that neither load waits for the other. */
    SD_DEVICE float2 tensor_scales(const sd_work &w) const {
        if (Type != SOFTDOT_NVFP4 || !a.weights.tensor_scale)
            return {1, 1};
        const auto of_row = [&](int r) {
            const int64_t offset =
                w.matrix * a.batch_stride[SD_B_TENSOR_SCALE] +
                sd_source_row(a.gating.half, w.column + min(own_row() + r, w.columns - 1)) *
                    a.weights.tensor_scale_stride;
            return __ldg(a.weights.tensor_scale + (offset >> 2));
        };
        return {of_row(0), of_row(1)};
    }

    /* For the turn that starts at this step. */
    SD_DEVICE void fetch(int step) const {
        const int word = word_of(step), bytes = bytes_of_word(word);
        /* These instructions hold up the tensor cores, so the usual layout has fewer. */
        if (a.scale_words.whole) {
#pragma unroll
            for (int r = 0; r < 2; r++)
                copy_4_ahead(coming + 2 * r * SD_WARP, tile + (opaque(row[r]) + offset_of(word)),
                             bytes > 0 ? 4 : 0);
            return;
        }
#pragma unroll
        for (int r = 0; r < 2; r++) {
            const int start = opaque(row[r]), past = past_boundary(start, word);
            uint32_t *to = coming + 2 * r * SD_WARP;
            if (Type != SOFTDOT_FP8 && a.weights.scale_stride != 1) {
                const uint32_t four = gather(tile + start + word * a.scale_words.stride, bytes);
                to[0] = four << 8 * past, to[SD_WARP] = __funnelshift_l(four, 0, 8 * past);
                continue;
            }
            const uint8_t *from = tile + (start - past + offset_of(word));
            copy_4_ahead(to, from, bytes > 0 ? min(past + bytes, 4) : 0);
            if (Type != SOFTDOT_FP8 && past > 0)
                copy_4_ahead(to + SD_WARP, from + 4, max(past + bytes - 4, 0));
        }
    }

    /* For the same turn. */
    SD_DEVICE void convert(int step) {
        const int word = word_of(step);
        wait_for_copies();
#pragma unroll
        for (int r = 0; r < 2; r++) {
            const uint32_t *from = coming + 2 * r * SD_WARP;
            const uint32_t own = __funnelshift_r(from[0], Type == SOFTDOT_FP8 ? 0 : from[SD_WARP],
                                                 8 * past_boundary(row[r], word));
            if constexpr (Type == SOFTDOT_FP8)
                split(own, current[r]);
            else
#pragma unroll
                for (int i = 0; i < 2; i++)
                    current[r][i] = two_of(own, 2 * i, r, 2 * i < bytes_of_word(word));
        }
        if constexpr (Type == SOFTDOT_FP8)
            lacks_lift = __any_sync(all_lanes, (current[0][0] | current[1][0]) & 0x4000);
        else if constexpr (lift > 0)
            add_lift();
    }

    /* Pair `index` of a step's for row r: two bf16 factors, or FP8's rest. */
    SD_DEVICE uint32_t at(int step, int r, int index) const {
        return __shfl_sync(all_lanes, current[r][index % 2], step * words_per_step + index / 2, 4);
    }

  private:
    SD_DEVICE int word_of(int step) const {
        return words_per_step * (first_step + step) + lane_in_four();
    }

    /* Those that exist. There are none if this is not positive. */
    SD_DEVICE int bytes_of_word(int word) const {
        if constexpr (Type == SOFTDOT_FP8)
            return word < a.scale_words.scales ? a.scale_words.float_bytes : 0;
        else
            return min(a.scale_words.scales - 4 * word, 4);
    }

    /* Within its row. An int has the reach for contiguous bytes. */
    SD_DEVICE auto offset_of(int word) const {
        if constexpr (Type == SOFTDOT_FP8)
            return (word >> a.scale_words.shift) * a.scale_words.stride;
        else
            return word * static_cast<int>(a.scale_words.stride);
    }

    /* Words of four bytes are a multiple of four apart. */
    SD_DEVICE int past_boundary(int start, int word) const {
        return static_cast<int>(start + (Type == SOFTDOT_FP8 ? offset_of(word) : 0)) & 3;
    }

    SD_DEVICE uint32_t gather(const uint8_t *from, int bytes) const {
        uint32_t four = 0;
#pragma unroll
        for (int i = 0; i < 4; i++)
            four |= i < bytes ? uint32_t{__ldg(from + i * a.weights.scale_stride)} << 8 * i : 0;
        return four;
    }

    /* A block past the end of K holds zeros, which must stay so under an infinite tensor scale. */
    SD_DEVICE uint32_t two_of(uint32_t four, int first, int r, bool exists) const {
        if constexpr (Type == SOFTDOT_NVFP4)
            return multiply_pairs(decode_codes<SOFTDOT_E4M3>({four, first}, {four, first + 1}),
                                  half_of(exists ? powers : 0, r));
        else
            return scale_pairs(__byte_perm(four, 0, 0x4140 + first * 0x101));
    }

    SD_DEVICE void add_lift() {
        const uint32_t largest = larger_sizes(larger_sizes(current[0][0], current[0][1]),
                                              larger_sizes(current[1][0], current[1][1]));
        lacks_lift = __any_sync(all_lanes, largest_size(largest) > (power_pair(127 - lift) >> 16));
#pragma unroll
        for (int n = 0; n < 4; n++)
            current[n / 2][n % 2] = multiply_pairs(current[n / 2][n % 2],
                                                   lacks_lift ? power_pair(0) : power_pair(lift));
    }

    /* A float scale becomes two powers of two, which take an element's fields to its value over
     * `rest`, and that rest, which is from 1 to 2 and multiplies the sums. The first power is 1 if
     * the second can hold the lift. */
    SD_DEVICE void split(uint32_t raw, uint32_t (&to)[2]) const {
        const auto type = static_cast<softdot_dtype>(a.weights.blocks.scale_type);
        const float scale = type == SOFTDOT_F32    ? sd_float(raw)
                            : type == SOFTDOT_BF16 ? sd_float(raw << 16)
                            : type == SOFTDOT_F16  ? pack<SOFTDOT_F16, 2>{{raw}}[0]
                                                   : sd_scale_value(raw);
        const bool small = fabsf(scale) < 0x1p8F;
        const uint32_t bits = sd_bits(small ? scale * 0x1p120F : scale);
        const bool usual = scale != 0 && isfinite(scale);
        to[0] = (small ? power_pair(0) : power_pair(lift)) >> 16 |
                (isnan(scale) ? 0x7FC00000 : bits & 0xFF800000);
        to[1] = sd_bits(1) | (usual ? bits & 0x7FFFFF : 0);
    }
};

} // namespace sd

#endif
