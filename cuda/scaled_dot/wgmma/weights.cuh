/* A thread's part of the weights, from their bytes in shared memory to the tensor cores' bf16.
 *
 * Four neighbouring lanes share two neighbouring rows. Tensor cores want elements 2t and 2t + 1 of
 * every eight from lane t, so all four read the same words and each picks its own. K thus keeps its
 * order, and the tokens need no rearranging. */
#ifndef SOFTDOT_CUDA_SCALED_DOT_WGMMA_WEIGHTS_CUH
#define SOFTDOT_CUDA_SCALED_DOT_WGMMA_WEIGHTS_CUH

#include "cuda/scaled_dot/wgmma/ring.cuh"
#include "cuda/scaled_dot/wgmma/scales.cuh"

namespace sd {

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

    /* `own` is own_offset within a stage. The next row's pieces are swizzled alike, unless it
     * starts a new line of 128 bytes. */
    SD_DEVICE void read(const char *shared, int own, int r, int block) {
        constexpr int together = bits == 6 ? 2 : 4, flip = row_bytes == 64 ? 0 : 16;
#pragma unroll
        for (int first = 0; first < bits; first += together) {
            pack<SOFTDOT_F32, together> piece;
            piece.load(shared + r * row_bytes + (own ^ (r * flip ^ 4 * (block * bits + first))));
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
 * instructions in place of five. NVFP4's values are doubled, so that the largest product of its two
 * scales can be halved, and stay finite. */
template <softdot_dtype Type>
struct pair_table {
    uint32_t own; /* this lane's address in the first entry */

    static SD_DEVICE uint32_t computed(code low, code high) {
        return multiply_pairs(place_fields<SOFTDOT_E2M1>(low, high),
                              power_pair(Type == SOFTDOT_NVFP4 ? 127 : 126));
    }

    /* The first `threads` of the block call this. A barrier must follow. */
    static SD_DEVICE void fill(char *table, int threads) {
#pragma unroll 4
        for (uint32_t i = threadIdx.x; i < SD_PAIR_TABLE_BYTES / 16; i += threads) {
            const uint32_t pair = computed({i / 8 << 4, 0}, {i / 8, 0});
            reinterpret_cast<uint4 *>(table)[i] = {pair, pair, pair, pair};
        }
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

/* Makes the fragments of a thread's two rows, and keeps what their sums still need. A block of K is
 * read, unpacked and scaled, and three blocks in a row may each be at one of those steps. */
template <softdot_dtype Type>
struct row_decoder {
    static constexpr softdot_dtype element = element_of<Type>;
    static constexpr bool needs_finish = element == SOFTDOT_E4M3 || Type == SOFTDOT_NVFP4;

    row_scales<Type> scales;
    pair_table<Type> table;
    row_block<Type> raw[2];
    uint32_t fields[8];       /* pair n is of chunk n / 2 and row n % 2 */
    uint32_t factors[2];      /* of each row: for this block and its neighbour, or FP8's powers */
    uint32_t largest[2] = {}; /* of E4M3's fields, whose NaN reads as a number */
    float rest[2] = {1, 1};   /* that the sums so far lack */

    SD_DEVICE row_decoder(const sd_wgmma_args &a, const sd_work &w)
        : scales(a, w, coming_scales_of(a)), table{shared_address(pair_table_of(a)) +
                                                   4 * (threadIdx.x % SD_WARP)} {}

    SD_DEVICE void read(const char *shared, int own, int block) {
        raw[0].read(shared, own, 0, block), raw[1].read(shared, own, 1, block);
    }

    SD_DEVICE void unpack(int step, int block) {
#pragma unroll
        for (int r = 0; r < 2; r++) {
            if (Type == SOFTDOT_NVFP4)
                factors[r] = scales.at(step, r, block);
            else if (Type == SOFTDOT_FP8 ? block == 0 : block % 2 == 0)
                factors[r] = scales.at(step, r, block / 2);
        }
#pragma unroll
        for (int n = 0; n < 8; n++)
            fields[n] = fields_of(raw[n % 2], n / 2);
    }

    /* The two fragments of a block. One past the end of K holds zeros, which must stay so under an
     * infinite scale. */
    SD_DEVICE void scale(uint32_t (&fragment)[2][4], int block, bool exists) {
        if constexpr (element == SOFTDOT_E4M3)
#pragma unroll
            for (int n = 0; n < 8; n++)
                largest[n % 2] = larger_sizes(largest[n % 2], fields[n]);
                /* This is a loop so that it stays a branch, and does not become idle instructions.
                 */
#pragma unroll 1
        for (int left = opaque(int{scales.lacks_lift});
             scales.lift > 0 && __builtin_expect(left > 0, 0); left--) {
            if (Type == SOFTDOT_FP8 && !exists)
                factors[0] = factors[1] = 0;
#pragma unroll
            for (int n = 0; n < 8; n++)
                fields[n] =
                    multiply_pairs(fields[n], Type == SOFTDOT_FP8 ? half_of(factors[n % 2], 0)
                                                                  : power_pair(scales.lift));
        }
#pragma unroll
        for (int n = 0; n < 8; n++) {
            const int half = Type == SOFTDOT_FP8 ? 1 : Type == SOFTDOT_NVFP4 ? n / 4 : block % 2;
            /* The compiler would otherwise go on decoding between the products. */
            fragment[n / 4][n % 4] =
                opaque(multiply_pairs(fields[n], half_of(factors[n % 2], half)));
        }
    }

    /* Where FP8's rest changes, the sums so far change to the new one. All that can be is done
     * while the last products still run. */
    template <int Count>
    SD_DEVICE void rescale(int step, float *sum) {
        const float next[] = {sd_float(scales.at(step, 0, 1)), sd_float(scales.at(step, 1, 1))};
        const float ratio[] = {opaque(rest[0] * fast_reciprocal(next[0])),
                               opaque(rest[1] * fast_reciprocal(next[1]))};
        if (!__any_sync(all_lanes, next[0] != rest[0] || next[1] != rest[1]))
            return;
        wait_for_products<0>();
        pin<Count>(sum);
#pragma unroll
        for (int i = 0; i < Count; i++)
            sum[i] *= ratio[i / 2 % 2];
        pin<Count>(sum);
        rest[0] = next[0], rest[1] = next[1];
    }

    /* Completes the sums of a tile. A NaN spoils every product of its row. */
    template <int Count>
    SD_DEVICE void finish(const sd_work &w, float (&sum)[Count]) {
        const float2 of_tensor = scales.tensor_scales(w);
#pragma unroll
        for (int r = 0; r < 2; r++) {
            constexpr uint32_t nan_fields = 0x7F << 4;
            const bool own = largest_size(largest[r]) == nan_fields;
            if (Type == SOFTDOT_NVFP4)
                rest[r] = tensor_factors(r ? of_tensor.y : of_tensor.x).rest;
            else if (__ballot_sync(all_lanes, own) >> (threadIdx.x & 28) & 15)
                rest[r] = NAN;
        }
#pragma unroll
        for (int i = 0; i < Count; i++)
            sum[i] = fmaf(sum[i], rest[i / 2 % 2], 0);
    }

  private:
    /* This lane's pair of chunk c, before any scale. */
    SD_DEVICE uint32_t fields_of(const row_block<Type> &from, int c) const {
        if constexpr (element == SOFTDOT_E2M1)
            /* Shared memory is the limit, so one pair in four is computed instead. */
            return c < 3 ? table[from.word[c]]
                         : table.computed({from.word[c] << 4, lane_in_four()},
                                          {from.word[c], lane_in_four()});
        else
            return from.with_codes(c, [](code low, code high) {
                if constexpr (row_scales<Type>::lift > 0)
                    return place_fields<element>(low, high);
                else
                    return decode_codes<element>(low, high);
            });
    }
};

} // namespace sd

#endif
