/* The wgmma kernel's operands on their way through shared memory. A stage holds a step of K: a box
 * of weights, and then the tokens in two halves of 64 elements. */
#ifndef SOFTDOT_CUDA_SCALED_DOT_WGMMA_RING_CUH
#define SOFTDOT_CUDA_SCALED_DOT_WGMMA_RING_CUH

#include "cuda/scaled_dot/stages.cuh"

namespace sd {

/* The columns of a tile's products. The planes of a token are neighbours. */
SD_DEVICE int width_of(const sd_wgmma_args &a, const sd_work &w) {
    return w.rows * static_cast<int>(a.planes.divisor);
}

struct step_ring : ring_place {
    const sd_wgmma_args &a;

    SD_DEVICE explicit step_ring(const sd_wgmma_args &args) : a(args) {}

    SD_DEVICE int stage() const { return slot * a.stage_bytes; }
    SD_DEVICE void move_on() { ring_place::move_on(a.stages); }

    /* For a warp that has no rows in a tile. */
    SD_DEVICE void skip(int steps) {
#pragma unroll 1
        for (int step = 0; step < steps; step++, move_on()) {
            full(slot).wait(parity);
            if (is_elected())
                used(slot).arrive();
        }
        __syncwarp();
    }

    /* Copies a tile's steps. The first weights are on their way while a kernel before this one
     * writes the tokens. More of them would only hold up that kernel's own loads.
     *
     * L2 fetches the weights of several steps at once, so they may not all be marked as used. */
    SD_DEVICE void fill(const sd_wgmma_maps &maps, const sd_work &w, int step_bytes) {
        constexpr int line_bytes = SD_STEP_DEPTH; /* of half a step of one token */
        const int width = width_of(a, w), first = static_cast<int>(w.row * a.planes.divisor);
        const auto row = static_cast<int>(w.column);
        int whole = 0, boxed;
        while (whole < width && first + whole + a.box_columns <= a.token_lines)
            whole += a.box_columns;
        for (boxed = whole; boxed < width;)
            boxed += a.last_box_columns;
        const int of_weights = a.batch_stride[SD_B] ? w.matrix : 0,
                  of_tokens = a.tokens_have_batch ? w.matrix : 0;
#pragma unroll 1
        for (int step = w.first_step; step < w.first_step + w.steps; step++, move_on()) {
            used(slot).wait(parity ^ 1);
            if (!is_elected())
                continue;
            char *to = swizzled_memory() + stage();
            full(slot).expect(a.tokens_at + 2 * boxed * line_bytes);
            full(slot).copy_box(to, maps.weights, step * step_bytes, a.gating.half ? 0 : row,
                                a.gating.half ? row / 2 : 0, of_weights,
                                cache_policy(a.read_once && step % 2));
            wait_for_previous_kernel();
#pragma unroll 1
            for (int column = 0; column < width;
                 column += column < whole ? a.box_columns : a.last_box_columns)
#pragma unroll
                for (int half = 0; half < 2; half++)
                    full(slot).copy_box(to + a.tokens_at + half * a.half_bytes +
                                            column * line_bytes,
                                        column < whole ? maps.tokens : maps.last_tokens,
                                        (2 * step + half) * line_bytes, first + column, 0,
                                        of_tokens, cache_policy(false));
        }
        __syncwarp();
    }
};

} // namespace sd

#endif
