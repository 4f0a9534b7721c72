/* Fills the wgmma_bf16 kernel's boxes of B from quantised rows that lie across K, as the gradient
 * of a product reads its weights. A row of a step is eight blocks, and a thread decodes one block
 * of each of four rows. Eight neighbouring lanes take four rows of one box, and so use every bank.
 */
#ifndef SOFTDOT_CUDA_SCALED_DOT_WGMMA_BF16_DECODER_CUH
#define SOFTDOT_CUDA_SCALED_DOT_WGMMA_BF16_DECODER_CUH

#include "cuda/row.cuh"
#include "cuda/scaled_dot/block.cuh"
#include "cuda/scaled_dot/wgmma_bf16/ring.cuh"

namespace sd {

SD_DEVICE tensor_factors factors_of_b(const sd_wgmma_bf16_args &a, const sd_work &w) {
    return tensor_factors(a.b.tensor_scale, w.matrix * a.batch_stride[SD_B_TENSOR_SCALE]);
}

template <softdot_dtype Type>
struct box_decoder {
    static constexpr int bits = bits_of<Type>, scales = chunks_per_block / chunks_per_scale<Type>;
    static constexpr int per_step = 4, rows_apart = SD_BF16_BOX / per_step;
    static constexpr int steps_ahead = 4; /* that L2 fetches */

    struct in_flight {
        uint32_t word[bits], scale[scales];
    };

    const sd_wgmma_bf16_args &a;
    const char *data;
    const uint8_t *first_scale;
    int first_row, end_row;
    int place; /* in a stage's boxes of B */
    float power;

    SD_DEVICE box_decoder(const sd_wgmma_bf16_args &args, const bf16_tile &t)
        : a(args), power(Type == SOFTDOT_NVFP4 ? factors_of_b(a, t).power : 1) {
        const int thread = static_cast<int>(threadIdx.x) % warpgroup_threads,
                  block = thread / 8 % 4 * 2 + thread % 2;
        const int64_t index = t.column / SOFTDOT_MX_BLOCK + block;
        first_row = thread / SD_WARP * 4 + thread / 2 % 4;
        end_row = block * SOFTDOT_MX_BLOCK < t.columns ? a.k : 0;
        place =
            block / 2 * box_bytes + first_row * line_bytes + 16 * (block % 2 * 4 ^ first_row % 8);
        data = a.b.data + t.matrix * a.batch_stride[SD_B] + index * 4 * bits;
        first_scale = a.b.scales + t.matrix * a.batch_stride[SD_B_SCALES] +
                      sd_scale_column_offset(&a.b, index * scales);
    }

    /* Of the thread's row number n. One that does not exist is zeros. */
    SD_DEVICE void fetch(in_flight &to, int n) const {
        const int row = first_row + n * rows_apart;
        to = {};
        if (row >= end_row)
            return;
        load_block(to.word, data + row * a.b.row_stride);
        const uint8_t *scale = first_scale + sd_scale_row_offset(&a.b, row);
#pragma unroll
        for (int i = 0; i < scales; i++)
            to.scale[i] = __ldg(scale + i * a.b.scale_stride);
    }

    SD_DEVICE mx_block<Type> arrived(const in_flight &from, int n) const {
        mx_block<Type> own;
        memcpy(own.word, from.word, sizeof own.word);
        if constexpr (Type == SOFTDOT_NVFP4)
            own.set_scales(from.scale[0], from.scale[1],
                           first_row + n * rows_apart < end_row ? power : 0);
        else
            own.factor = scale_pair(from.scale[0]);
        return own;
    }

    SD_DEVICE void put(const mx_block<Type> &own, char *boxes) const {
#pragma unroll
        for (int c = 0; c < chunks_per_block; c++)
            *reinterpret_cast<uint4 *>(boxes + (place ^ 16 * c)) = {
                own.template pair<true>(4 * c), own.template pair<true>(4 * c + 1),
                own.template pair<true>(4 * c + 2), own.template pair<true>(4 * c + 3)};
    }

    /* Each two threads bring one row of a step to L2. */
    SD_DEVICE void prefetch(const bf16_tile &t, int step) const {
        const int thread = static_cast<int>(threadIdx.x) % warpgroup_threads,
                  row = step * SD_BF16_BOX + thread / 2;
        const int64_t index = (t.column + (thread % 2 ? t.columns - 1 : 0)) / SOFTDOT_MX_BLOCK;
        if (row >= a.k)
            return;
        prefetch_to_l2(a.b.data + t.matrix * a.batch_stride[SD_B] + row * a.b.row_stride +
                       index * 4 * bits);
        prefetch_to_l2(first_scale + sd_scale_row_offset(&a.b, row));
    }

    /* A thread cannot wait for some of its loads alone, so it has those of just one step on their
     * way. They start once the step before has arrived. */
    SD_DEVICE void fill(box_ring &ring, const bf16_tile &t, int warp) const {
        in_flight coming[per_step];
#pragma unroll
        for (int r = 0; r < per_step; r++)
            fetch(coming[r], r);
#pragma unroll 1
        for (int step = 1; step < steps_ahead; step++)
            prefetch(t, step);
#pragma unroll 1
        for (int step = 0; step < t.steps; step++, ring.move_on()) {
            mx_block<Type> block[per_step];
#pragma unroll
            for (int r = 0; r < per_step; r++)
                block[r] = arrived(coming[r], per_step * step + r);
#pragma unroll
            for (int r = 0; r < per_step; r++)
                fetch(coming[r], per_step * (step + 1) + r);
            prefetch(t, step + steps_ahead);
            ring.used(ring.slot).wait(ring.parity ^ 1);
            ring.copy(t, step, warp);
#pragma unroll
            for (int r = 0; r < per_step; r++)
                put(block[r], ring.box(boxes_of_a) + r * rows_apart * line_bytes);
            __syncwarp();
            if (is_elected())
                ring.full(ring.slot).arrive();
        }
    }
};

} // namespace sd

#endif
