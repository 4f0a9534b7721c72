/* The wgmma kernel's operands on their way through shared memory. A stage holds a step of K: a box
 * of weights, and then the tokens in two halves of 64 elements. */
#ifndef SOFTDOT_CUDA_SCALED_DOT_WGMMA_RING_CUH
#define SOFTDOT_CUDA_SCALED_DOT_WGMMA_RING_CUH

#include "cuda/scaled_dot/stages.cuh"

namespace sd {

/* What follows the stages. */
SD_DEVICE char *kept_bias_of(const sd_wgmma_args &a) {
    return swizzled_memory() + a.stages * a.stage_bytes;
}

SD_DEVICE char *coming_scales_of(const sd_wgmma_args &a) {
    return kept_bias_of(a) + SD_KEPT_BIAS_BYTES;
}

SD_DEVICE char *pair_table_of(const sd_wgmma_args &a) {
    return coming_scales_of(a) + SD_COMING_SCALE_BYTES(a.schedule.tile_columns);
}

/* The columns of a tile's products. The planes of a token are neighbours. */
SD_DEVICE int width_of(const sd_wgmma_args &a, const sd_work &w) {
    return w.rows * static_cast<int>(a.planes.divisor);
}

struct step_ring : ring_place {
    const sd_wgmma_args &a;

    char *memory = kept(swizzled_memory());

    SD_DEVICE explicit step_ring(const sd_wgmma_args &args) : a(args) {}

    SD_DEVICE int stage() const { return slot * a.stage_bytes; }
    SD_DEVICE void move_on() { ring_place::move_on(a.stages); }

    SD_DEVICE void release(int of_slot) const {
        if (is_elected())
            used(of_slot).arrive();
    }

    /* For a warp that has no rows in a tile. */
    SD_DEVICE void skip(int steps) {
#pragma unroll 1
        for (int step = 0; step < steps; step++, move_on())
            full(slot).wait(parity), release(slot);
        __syncwarp();
    }

    /* The first weights are on their way while a kernel before this one writes the tokens. More of
     * them would only hold up that kernel's own loads. */
    SD_DEVICE void copy_weights(const sd_wgmma_maps &maps, const sd_work &w, int step_bytes) {
        const auto row = static_cast<int>(w.column);
        const int matrix = a.batch_stride[SD_B] ? w.matrix : 0;
        each_step(w, a.tokens_at, [&](int step, char *to) {
            full(slot).copy_box(to, maps.weights, step * step_bytes, a.gating.half ? 0 : row,
                                a.gating.half ? row / 2 : 0, matrix, cache_policy(a.read_once));
            wait_for_previous_kernel();
        });
    }

    SD_DEVICE void copy_tokens(const sd_wgmma_maps &maps, const sd_work &w, int half) {
        constexpr int line_bytes = SD_STEP_DEPTH; /* of half a step of one token */
        const int width = width_of(a, w), first = static_cast<int>(w.row * a.planes.divisor);
        int whole = 0, boxed;
        while (whole < width && first + whole + a.box_columns <= a.token_lines)
            whole += a.box_columns;
        for (boxed = whole; boxed < width;)
            boxed += a.last_box_columns;
        const int matrix = a.tokens_have_batch ? w.matrix : 0;
        wait_for_previous_kernel();
        each_step(w, boxed * line_bytes, [&](int step, char *to) {
#pragma unroll 1
            for (int column = 0; column < width;
                 column += column < whole ? a.box_columns : a.last_box_columns)
                full(slot).copy_box(to + a.tokens_at + half * a.half_bytes + column * line_bytes,
                                    column < whole ? maps.tokens : maps.last_tokens,
                                    (2 * step + half) * line_bytes, first + column, 0, matrix,
                                    cache_policy(false));
        });
    }

  private:
    /* Has one lane call copy(step, stage) for each of a tile's steps, once that stage is free. */
    template <class Copy>
    SD_DEVICE void each_step(const sd_work &w, int bytes, Copy copy) {
#pragma unroll 1
        for (int step = w.first_step; step < w.first_step + w.steps; step++, move_on()) {
            used(slot).wait(parity ^ 1);
            if (is_elected())
                full(slot).expect(bytes), copy(step, memory + stage());
        }
        __syncwarp();
    }
};

} // namespace sd

#endif
