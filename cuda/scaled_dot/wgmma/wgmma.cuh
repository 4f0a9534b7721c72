/* Scaled dot on Hopper. Both operands are copied from where they lie: the weights, which are
 * quantised, and the tokens, which are bf16 or else come from a panel (tokens.cu).
 *
 * A block's last warpgroup copies. Each of the others takes 64 rows of the weights, decodes them in
 * its registers, and multiplies them by the tile's columns of tokens: up to 128 with four such
 * warpgroups, and up to 192 with three. A tile takes only the columns that it has, so groups of any
 * size cost what they hold.
 *
 * A block that has all of K and stores from its registers goes on to further tiles, whose first
 * steps arrive meanwhile. Any other has one tile. The blocks that share K form a cluster.
 */
#ifndef SOFTDOT_CUDA_SCALED_DOT_WGMMA_WGMMA_CUH
#define SOFTDOT_CUDA_SCALED_DOT_WGMMA_WGMMA_CUH

#include "cuda/types.cuh"

#if SD_HOPPER
#include "cuda/scaled_dot/wgmma/multiply.cuh"
#endif

#include "cuda/scaled_dot/args.h"

namespace sd {

#if SD_HOPPER
/* Calls take(work) for each of the block's tiles. With groups, those that exist come first. */
template <class Take>
SD_DEVICE void each_tile(const sd_wgmma_args &a, Take take) {
    if (a.schedule.groups)
        wait_for_previous_kernel(), let_next_kernel_start();
#pragma unroll 1
    for (uint32_t item = blockIdx.x; item < a.items; item += gridDim.x) {
        sd_work w = sd_work_of(&a.schedule, item);
        if (w.rows == 0)
            return;
        sd_skip_zeros(&a.zeros, SD_STEP_DEPTH, &w);
        take(w);
    }
}

/* A copy takes long to start, so a warp each has the weights and the two halves of the tokens. */
constexpr int copiers = 3;

template <softdot_dtype Type>
SD_DEVICE void copy_tiles(const sd_wgmma_args &a, const sd_wgmma_maps &maps, int warp) {
    step_ring ring(a);
    bool first = true;
    each_tile(a, [&](const sd_work &w) SD_INLINED {
        if (warp == 0) {
#pragma unroll 1
            for (int row = static_cast<int>(threadIdx.x) % SD_WARP; row < w.columns && !first;
                 row += SD_WARP)
                prefetch_to_l2(row_scales<Type>::start_of(a, w, row));
            first = false;
            ring.copy_weights(maps, w, SD_STEP_DEPTH / 8 * bits_of<Type>);
        } else {
            ring.copy_tokens(maps, w, warp - 1);
        }
    });
}

template <softdot_dtype Type, int Narrowest, int Widest>
SD_DEVICE void multiply_tiles(const sd_wgmma_args &a) {
    step_ring ring(a);
    each_tile(a, [&](const sd_work &w) SD_INLINED {
        row_decoder<Type> decoder(a, w);
        if (a.direct)
            keep_bias(a, w);
        else
            epilogue<4>(a.epilogue, w).prefetch(static_cast<int>(threadIdx.x));
        if (a.direct && __shfl_sync(all_lanes, own_row() & -64, 0) >= w.columns)
            return wait_for_copies(), ring.skip(w.steps);
        tile_sums<Widest> sum;
        multiply<Type, Narrowest, Widest>(a, w, ring, decoder, sum);
        if constexpr (row_decoder<Type>::needs_finish)
            decoder.finish(w, sum);
        if (!a.direct)
            sum_tile{a, w}.store<Widest>(sum);
        else if (a.schedule.splits.divisor == 1 || gather_parts<Widest>(a, w, sum))
            store_directly<Widest>(a, w, sum);
        __syncwarp();
    });
}

/* The same arguments, in a form from which the compiler sees that they are plain. */
template <softdot_dtype Type, int Width>
SD_DEVICE sd_wgmma_args as_plain(sd_wgmma_args a, bool grouped) {
    if (!grouped)
        a.gating = {}, a.schedule.groups = 0;
    if (Type != SOFTDOT_FP8)
        a.weights.blocks = {}, a.weights.scale_stride = 1;
    a.direct = true, a.zeros = {};
    if (Width <= SD_WGMMA_NARROW)
        a.planes = {1};
    a.half_bytes = SD_STEP_DEPTH * Width;
    a.tensor_scale = nullptr, a.epilogue.out.bias.row_stride = 0;
    return a;
}
#endif

/* In a model, other kernels have run since this one last did, and each jump into code that is not
 * in cache waits for memory. So a plain product has short, straight versions, with one Width each.
 */
template <softdot_dtype Type, int Narrowest, int Widest, bool Grouped = false>
__global__ void __launch_bounds__(SD_WGMMA_THREADS(SD_WGMMA_ROWS_FOR(Widest)), 1)
    dot_wgmma([[maybe_unused]] const __grid_constant__ sd_wgmma_maps maps,
              [[maybe_unused]] const __grid_constant__ sd_wgmma_args given) {
#if SD_HOPPER
    const sd_wgmma_args plain = as_plain<Type, Widest>(given, Grouped),
                        &a = Narrowest == Widest ? plain : given;
    const int warp = __shfl_sync(all_lanes, static_cast<int>(threadIdx.x) / SD_WARP, 0),
              copier = a.schedule.tile_columns / 16;
    const int threads = SD_WGMMA_THREADS(a.schedule.tile_columns);
    if (warp >= copier) {
        const int own = warp - copier;
        if (own < copiers && is_elected())
            prefetch_map(own == 0 ? maps.weights : own == 1 ? maps.tokens : maps.last_tokens);
        step_ring(a).open(a.stages, copiers, copier, own);
        wait_at(2, warpgroup_threads);
        arrive_at(3, threads);
        lower_registers_to<32>();
        if (own < copiers)
            copy_tiles<Type>(a, maps, own);
    } else {
        if constexpr (bits_of<Type> == 4)
            pair_table<Type>::fill(pair_table_of(a), threads - warpgroup_threads);
        wait_at(3, threads);
        raise_registers_to<registers_for<Widest>>();
        multiply_tiles<Type, Narrowest, Widest>(a);
    }
#else
    __trap();
#endif
}

template <softdot_dtype Type, int Width = 16>
const void *plain_kernel(int columns, bool grouped) {
    if constexpr (Width < SD_WGMMA_COLUMNS)
        if (columns > Width)
            return plain_kernel<Type, Width + 16>(columns, grouped);
    if constexpr (Width <= SD_WGMMA_PLAIN_GROUPS)
        if (grouped)
            return address_of(dot_wgmma<Type, Width, Width, true>);
    return address_of(dot_wgmma<Type, Width, Width>);
}

template <softdot_dtype Type>
const void *wgmma_kernel(const sd_cuda_plan &plan, bool grouped) {
    const int columns = plan.panel_columns;
    if constexpr (bits_of<Type> == 4 || element_of<Type> == SOFTDOT_E4M3)
        if (plan.plain)
            return plain_kernel<Type>(columns, grouped);
    return address_of(columns > SD_WGMMA_NARROW
                          ? dot_wgmma<Type, SD_WGMMA_NARROW + 16, SD_WGMMA_COLUMNS>
                          : dot_wgmma<Type, 16, SD_WGMMA_NARROW>);
}

} // namespace sd

#endif
