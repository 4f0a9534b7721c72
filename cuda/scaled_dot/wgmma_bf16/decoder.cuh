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
        bool exists;
    };

    /* A single warp runs this on each scheduler, and waits out every step of an address. So they
     * only ever move on by sums. Swizzled scales take two different strides in turn. */
    const sd_wgmma_bf16_args &a;
    const char *data;
    const uint8_t *scale;
    int scale_step, other_scale_step;
    int rows_left; /* from the thread's first row of the next step on */
    int place;     /* in a stage's boxes of B */
    int ahead;     /* the one of its rows that it prefetches */
    float power;

    SD_DEVICE box_decoder(const sd_wgmma_bf16_args &args, const bf16_tile &t)
        : a(args), scale_step(scale_offset(SD_BF16_BOX)),
          other_scale_step(scale_offset(2 * SD_BF16_BOX) - scale_step),
          power(Type == SOFTDOT_NVFP4 ? factors_of_b(a, t).power : 1) {
        const int thread = static_cast<int>(threadIdx.x) % warpgroup_threads,
                  block = thread / 8 % 4 * 2 + thread % 2,
                  row = thread / SD_WARP * 4 + thread / 2 % 4;
        const int64_t index = t.column / SOFTDOT_MX_BLOCK + block;
        rows_left = block * SOFTDOT_MX_BLOCK < t.columns ? a.k - row : 0;
        place = block / 2 * box_bytes + row * line_bytes + 16 * (block % 2 * 4 ^ row % 8);
        ahead = steps_ahead * SD_BF16_BOX + block % per_step * rows_apart;
        data = a.b.data + t.matrix * a.batch_stride[SD_B] + row * a.b.row_stride + index * 4 * bits;
        scale = a.b.scales + t.matrix * a.batch_stride[SD_B_SCALES] + scale_offset(row) +
                sd_scale_column_offset(&a.b, index * scales);
    }

    SD_DEVICE int scale_offset(int row) const {
        return static_cast<int>(sd_scale_row_offset(&a.b, row));
    }

    /* Of the next step. A row that does not exist is zeros. */
    SD_DEVICE void fetch(in_flight (&to)[per_step], const int (&scale_at)[per_step + 1]) {
#pragma unroll
        for (int r = 0; r < per_step; r++) {
            to[r] = {{}, {}, r * rows_apart < rows_left};
            if (!to[r].exists)
                continue;
            load_block(to[r].word, data + r * rows_apart * a.b.row_stride);
#pragma unroll
            for (int i = 0; i < scales; i++)
                to[r].scale[i] = __ldg(scale + scale_at[r] + i * a.b.scale_stride);
        }
        if (ahead < rows_left)
            prefetch_to_l2(data + ahead * a.b.row_stride),
                prefetch_to_l2(scale + scale_at[per_step]);
        data += SD_BF16_BOX * a.b.row_stride, scale += scale_step, rows_left -= SD_BF16_BOX;
        const int taken = scale_step;
        scale_step = other_scale_step, other_scale_step = taken;
    }

    SD_DEVICE mx_block<Type> arrived(const in_flight &from) const {
        mx_block<Type> own;
        memcpy(own.word, from.word, sizeof own.word);
        if constexpr (Type == SOFTDOT_NVFP4)
            own.set_scales(from.scale[0], from.scale[1], from.exists ? power : 0);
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

    /* A thread cannot wait for some of its loads alone, so it has those of just one step on their
     * way. They start once the step before has arrived. */
    SD_DEVICE void fill(box_ring &ring, const bf16_tile &t, int warp) {
        int scale_at[per_step + 1];
#pragma unroll
        for (int r = 0; r <= per_step; r++)
            scale_at[r] = opaque(scale_offset(r < per_step ? r * rows_apart : ahead));
        in_flight coming[per_step];
        fetch(coming, scale_at);
#pragma unroll 1
        for (int step = 0; step < t.steps; step++, ring.move_on()) {
            mx_block<Type> block[per_step];
#pragma unroll
            for (int r = 0; r < per_step; r++)
                block[r] = arrived(coming[r]);
            fetch(coming, scale_at);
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
