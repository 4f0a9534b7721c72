/* Products of bf16 on Hopper, for what cuBLASLt cannot do: sizes that only the device knows, an
 * order of K that ignores M, a quantised B whose blocks run along N, and logits that a loss takes
 * from the registers.
 *
 * A block takes tiles of 128 x 256, or 128 x 192, in turn. Two warpgroups multiply 64 rows each,
 * from shared memory. A third copies both operands there, or decodes B. Where they can, two blocks
 * take neighbouring rows, and each copies half of B for both. */
#include "cuda/types.cuh"

#if SD_HOPPER
#include "cuda/scaled_dot/wgmma_bf16/decoder.cuh"
#include "cuda/scaled_dot/wgmma_bf16/loss.cuh"
#endif

#include "cuda/scaled_dot/args.h"

namespace sd {
namespace {

#if SD_HOPPER
/* A step's products run while the warpgroup waits for the next stage. */
template <int Width, bool AAcross, bool BAcross>
SD_DEVICE void multiply(box_ring &ring, const bf16_tile &t, int warpgroup, tile_sums &sum) {
    const auto describe = [](const char *box, bool across) {
        return across ? describe_swizzled_across(box, box_bytes) : describe_swizzled(box);
    };
    constexpr int next_along = 2, next_across = 128;
    int last = -1;
#pragma unroll 1
    for (int step = 0; step < t.steps; step++, ring.move_on()) {
        ring.full(ring.slot).wait(ring.parity);
        const int depth = t.end_k - t.first_k - step * SD_BF16_BOX;
        if (AAcross && BAcross && depth < SD_BF16_BOX && groups_share_k(ring.a))
            ring.clear_lines(depth);
        /* Here, because in a decoder the fence would wait for the loads that it has on their way.
         */
        if (BAcross && ring.a.decodes)
            show_to_tensor_cores();
        const uint64_t left = describe(ring.box(warpgroup), AAcross),
                       right = describe(ring.box(boxes_of_a), BAcross);
        begin_products();
#pragma unroll
        for (int j = 0; j < SD_BF16_BOX / 16; j++)
            start_product<Width, AAcross, BAcross>(
                sum, left + j * (AAcross ? next_across : next_along),
                right + j * (BAcross ? next_across : next_along));
        commit_products();
        wait_for_products<1>();
        if (last >= 0)
            ring.release(last);
        last = ring.slot;
    }
    wait_for_products<0>();
    if (last >= 0)
        ring.release(last);
}

template <int Width>
SD_DEVICE void multiply_any(box_ring &ring, const bf16_tile &t, int warpgroup, tile_sums &sum) {
    const bool *across = ring.a.across;
    if (across[0] && across[1])
        multiply<Width, true, true>(ring, t, warpgroup, sum);
    else if (across[0])
        multiply<Width, true, false>(ring, t, warpgroup, sum);
    else if (across[1])
        multiply<Width, false, true>(ring, t, warpgroup, sum);
    else
        multiply<Width, false, false>(ring, t, warpgroup, sum);
}

SD_DEVICE void multiply_tiles(const sd_wgmma_bf16_args &a, int warp) {
    box_ring ring(a);
    const int warpgroup = warp / 4;
    each_tile(a, [&](const bf16_tile &t) SD_INLINED {
        const bool adds_zeros = a.adds_to_f32 && sd_rows_are_zeros(&a.zeros, t.row);
        if ((warpgroup * SD_BF16_BOX >= t.rows && !groups_share_k(a)) || adds_zeros) {
#pragma unroll 1
            for (int step = 0; step < t.steps; step++, ring.move_on())
                ring.full(ring.slot).wait(ring.parity), ring.release(ring.slot);
            return;
        }
        prefetch_bias(a, t);
        loss_rows loss;
        if (a.loss.parts)
            loss.fetch(a.loss, t);
        tile_sums sum = {};
        pin<SD_BF16_COLUMNS / 2>(sum);
        if (t.columns > SD_BF16_COLUMNS - SD_BF16_BOX)
            multiply_any<SD_BF16_COLUMNS>(ring, t, warpgroup, sum);
        else
            multiply_any<SD_BF16_COLUMNS - SD_BF16_BOX>(ring, t, warpgroup, sum);
        pin<SD_BF16_COLUMNS / 2>(sum);
        if (a.loss.parts) {
            loss.pick(a.loss, t, sum);
            if (!a.loss.backward)
                return loss.measure(a, t, sum);
            loss.differentiate(a.loss, sum);
        }
        if (16 * warp < t.rows)
            warp_rows{16 * warp}.store(a, t, factors_of_b(a, t).rest, sum);
    });
}

SD_DEVICE void fill_tiles(const sd_wgmma_bf16_args &a, int warp) {
    box_ring ring(a);
    const auto decode = [&](auto type) SD_INLINED {
        each_tile(a, [&](const bf16_tile &t) SD_INLINED {
            box_decoder<decltype(type)::value>(a, t).fill(ring, t, warp);
        });
    };
    if (a.b.type == SOFTDOT_NVFP4)
        return decode(type_constant<SOFTDOT_NVFP4>{});
    if (a.decodes)
        return with_mx_type(a.b.type, decode);
    each_tile(a, [&](const bf16_tile &t) SD_INLINED {
#pragma unroll 1
        for (int step = 0; step < t.steps; step++, ring.move_on()) {
            ring.used(ring.slot).wait(ring.parity ^ 1);
            ring.copy(t, step, warp);
        }
    });
}
#endif

__global__ void __launch_bounds__(SD_BF16_THREADS, 1)
    dot_wgmma_bf16([[maybe_unused]] const __grid_constant__ sd_wgmma_bf16_args a) {
#if SD_HOPPER
    const int warp = __shfl_sync(all_lanes, static_cast<int>(threadIdx.x) / SD_WARP, 0),
              copier = multipliers / SD_WARP;
    if (warp >= copier)
        box_ring(a).open(warp - copier);
    sync_cluster();
    wait_for_previous_kernel();
    if (warp >= copier) {
        lower_registers_to<104>();
        fill_tiles(a, warp - copier);
        if (a.paired)
            leave_cluster();
    } else {
        raise_registers_to<200>();
        multiply_tiles(a, warp);
        if (a.paired)
            leave_cluster();
    }
#else
    __trap();
#endif
}

} // namespace
} // namespace sd

const void *sd_wgmma_bf16_kernel(void) {
    return sd::address_of(sd::dot_wgmma_bf16);
}
