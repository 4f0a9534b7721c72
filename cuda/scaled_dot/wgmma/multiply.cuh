/* A warpgroup's loop over the steps of a tile. A step has four blocks of 32, and each is two
 * products.
 *
 * How far a warpgroup runs ahead depends on the registers that its sums leave. With enough, it
 * unpacks the next block and reads the one after that while the tensor cores take this one. With
 * few, it waits for each block's products, and the other warpgroups fill the gaps. */
#ifndef SOFTDOT_CUDA_SCALED_DOT_WGMMA_MULTIPLY_CUH
#define SOFTDOT_CUDA_SCALED_DOT_WGMMA_MULTIPLY_CUH

#include "cuda/scaled_dot/wgmma/store.cuh"

namespace sd {

/* Of a thread that multiplies, in a block of four such warpgroups or of three. */
template <int Widest>
constexpr int registers_for = Widest > SD_WGMMA_NARROW ? 160 : 112;

template <softdot_dtype Type, int Width, int Widest, bool Plain>
struct tile_loop {
    static constexpr int spare = registers_for<Widest> - Width / 2;
    static constexpr int turn = row_scales<Type>::steps_per_turn;
    /* In a kernel with many widths, ptxas would give up and run each product alone. */
    static constexpr bool overlaps = Plain && spare >= 64;
    static constexpr bool unpacks_early = spare >= (bits_of<Type> == 4 && Plain ? 64 : 80);

    const sd_wgmma_args &a;
    const sd_work &w;
    step_ring &ring;
    row_decoder<Type> &decoder;
    int own = 0; /* where the thread's rows lie in the stage that it reads */

    SD_DEVICE void run(tile_sums<Widest> &sum) {
        clear(sum, 0, Width / 2);
        pin<Width / 2>(sum);
        start_turn(0);
        enter_stage();
        decoder.read(ring.memory, own, 0);
        if (unpacks_early)
            decoder.unpack(0, 0), decoder.read(ring.memory, own, 1);
        int last_slot = 0;
        __builtin_assume(w.steps > 0);
#pragma unroll 1
        for (int step = 0; step < w.steps; step++) {
            const int slot = ring.slot;
            const uint64_t tokens = describe_swizzled(ring.memory + ring.stage() + a.tokens_at);
#pragma unroll
            for (int block = 0; block < 4; block++) {
                take_block(sum, step, block, tokens);
                if (overlaps ? block == 0 && step > 0 : block == 3)
                    ring.release(overlaps ? last_slot : slot);
            }
            last_slot = slot;
        }
        if (overlaps)
            wait_for_products<0>(), ring.release(last_slot);
        pin<Width / 2>(sum);
        clear(sum, Width / 2, Widest / 2);
    }

  private:
    static SD_DEVICE void clear(tile_sums<Widest> &sum, int first, int end) {
#pragma unroll
        for (int i = first; i < end; i++)
            sum[i] = 0;
    }

    SD_DEVICE void start_turn(int step) {
        decoder.scales.convert(step);
        if (step + turn < w.steps)
            decoder.scales.fetch(step + turn);
    }

    SD_DEVICE void enter_stage() {
        ring.full(ring.slot).wait(ring.parity);
        own = ring.stage() + row_block<Type>::own_offset();
    }

    /* Blocks from 4 on are of the next step. After the last step, its own are read again in their
     * place, and go unused. */
    SD_DEVICE void read(int step, int block) {
        if (block == 4) {
            ring.move_on();
            if (step + 1 < w.steps)
                enter_stage();
        }
        decoder.read(ring.memory, own, block % 4);
    }

    /* Afterwards the products of the block before are done, and without overlap this one's too. */
    SD_DEVICE void take_block(tile_sums<Widest> &sum, int step, int block, uint64_t tokens) {
        const bool turns = block == 3 && (step + 1) % turn == 0 && step + 1 < w.steps;
        uint32_t fragment[2][4];
        if (!unpacks_early)
            decoder.unpack(step, block);
        decoder.scale(fragment, block, 4 * (w.first_step + step) + block < a.blocks);
        if (unpacks_early) {
            if (turns)
                start_turn(step + 1);
            decoder.unpack(step + block / 3, (block + 1) % 4), read(step, block + 2);
        }
        if (Type == SOFTDOT_FP8 && block == 0)
            decoder.template rescale<Width / 2>(step, sum);
        begin_products();
#pragma unroll
        for (int j = 2 * block; j < 2 * block + 2; j++)
            start_product<Width>(sum, fragment[j % 2],
                                 tokens + (j / 4 * (a.half_bytes >> 4) + j % 4 * 2));
        commit_products();
        if (!unpacks_early) {
            if (turns)
                start_turn(step + 1);
            read(step, block + 1);
        }
        wait_for_products<int{overlaps}>();
    }
};

/* Takes the narrowest products from Width on that hold the tile's columns. */
template <softdot_dtype Type, int Width, int Widest, bool Plain = Width == Widest>
SD_DEVICE void multiply(const sd_wgmma_args &a, const sd_work &w, step_ring &ring,
                        row_decoder<Type> &decoder, tile_sums<Widest> &sum) {
    if (Width == Widest || width_of(a, w) <= Width)
        tile_loop<Type, Width, Widest, Plain>{a, w, ring, decoder}.run(sum);
    else if constexpr (Width < Widest)
        multiply<Type, Width + 16, Widest, Plain>(a, w, ring, decoder, sum);
}

} // namespace sd

#endif
