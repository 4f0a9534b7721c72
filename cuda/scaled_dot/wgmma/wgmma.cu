/* Scaled dot on Hopper. Both operands are copied from where they lie: the weights, which are
 * quantised, and the tokens, which are bf16 or else come from a panel (tokens.cu).
 *
 * One warp of a block copies. Each of up to four warpgroups takes 64 rows of the weights, decodes
 * them in its registers, and multiplies them by up to 128 columns of tokens. A tile takes only the
 * columns that it has, so groups of any size cost what they hold.
 *
 * A block that has all of K and stores from its registers goes on to further tiles, whose first
 * steps arrive meanwhile. Any other has one tile. The blocks that share K form a cluster.
 */
#include "cuda/types.cuh"

#if SD_HOPPER
#include "cuda/scaled_dot/wgmma/store.cuh"
#endif

#include "cuda/scaled_dot/args.h"

namespace sd {
namespace {

#if SD_HOPPER
/* A warpgroup waits for its products, and the others keep the tensor cores busy meanwhile. Narrow
 * tiles leave registers for two blocks at a time. */
template <softdot_dtype Type, int Width>
SD_DEVICE void multiply(const sd_wgmma_args &a, const sd_work &w, step_ring &ring,
                        row_decoder<Type> &decoder, tile_sums &sum) {
    constexpr bool overlaps = bits_of<Type> == 4 && Width <= 64;
    constexpr int together = bits_of < Type >> 4 && Width <= 32 ? 2 : 1;
    constexpr bool reads_early = bits_of<Type> == 4 || Width <= 64;
    const auto clear = [&](int first, int end) {
#pragma unroll
        for (int i = first; i < end; i++)
            sum[i] = 0;
    };
    clear(0, Width / 2);
    pin<Width / 2>(sum);
    decoder.scales.convert();
    __builtin_assume(w.steps > 0);
#pragma unroll 1
    for (int step = 0; step < w.steps; step++, ring.move_on()) {
        const bool turns = step % decoder.scales.steps_per_turn == 0;
        if (turns && step > 0)
            decoder.scales.convert();
        if constexpr (Type == SOFTDOT_FP8) {
            pin<Width / 2>(sum);
            decoder.rescale(step, sum, Width / 2);
            pin<Width / 2>(sum);
        }
        ring.full(ring.slot).wait(ring.parity);
        const int own = ring.stage() + row_block<Type>::own_offset();
        const int blocks = a.blocks - 4 * (w.first_step + step);
        const uint64_t tokens = describe_swizzled(swizzled_memory() + ring.stage() + a.tokens_at);
        row_block<Type> raw[together][2];
        const auto read = [&](int block) {
#pragma unroll
            for (int n = 0; n < 2 * together; n++)
                raw[n / 2][n % 2].read(swizzled_memory(), own, n % 2, block + n / 2);
        };
        read(0);
#pragma unroll
        for (int block = 0; block < 4; block += together) {
            uint32_t fragment[together][2][4];
#pragma unroll
            for (int i = 0; i < together; i++)
                decoder.decode(fragment[i], raw[i], step, block + i, block + i < blocks);
            begin_products();
#pragma unroll
            for (int n = 0; n < 2 * together; n++) {
                const int j = 2 * block + n;
                start_product<Width>(sum, fragment[n / 2][n % 2],
                                     tokens + (j / 4 * (a.half_bytes >> 4) + j % 4 * 2));
            }
            commit_products();
            if (reads_early && block + together < 4)
                read(block + together);
            if (!overlaps || block == 3)
                wait_for_products<0>();
            if (!reads_early && block + together < 4)
                read(block + together);
            if (block == 0 && turns)
                decoder.scales.fetch(step + decoder.scales.steps_per_turn);
        }
        if (is_elected())
            ring.used(ring.slot).arrive();
    }
    pin<Width / 2>(sum);
    clear(Width / 2, SD_WGMMA_COLUMNS / 2);
}

template <softdot_dtype Type, int Width = 16>
SD_DEVICE void multiply_any(const sd_wgmma_args &a, const sd_work &w, step_ring &ring,
                            row_decoder<Type> &decoder, tile_sums &sum) {
    if (Width == SD_WGMMA_COLUMNS || width_of(a, w) <= Width)
        multiply<Type, Width>(a, w, ring, decoder, sum);
    else if constexpr (Width < SD_WGMMA_COLUMNS)
        multiply_any<Type, Width + 16>(a, w, ring, decoder, sum);
}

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

template <softdot_dtype Type>
SD_DEVICE void copy_tiles(const sd_wgmma_args &a, const sd_wgmma_maps &maps) {
    step_ring ring(a);
    bool first = true;
    each_tile(a, [&](const sd_work &w) SD_INLINED {
    /* The warps that multiply load their scales only when they get to the tile. */
#pragma unroll 1
        for (int row = static_cast<int>(threadIdx.x) % SD_WARP; row < w.columns && !first;
             row += SD_WARP)
            prefetch_to_l2(row_scales<Type>::start_of(a, w, row));
        first = false;
        ring.fill(maps, w, SD_STEP_DEPTH / 8 * bits_of<Type>);
    });
}

template <softdot_dtype Type, int Width>
SD_DEVICE void multiply_tiles(const sd_wgmma_args &a) {
    constexpr int columns = Width > 0 ? Width : SD_WGMMA_COLUMNS;
    step_ring ring(a);
    bool first = true;
    each_tile(a, [&](const sd_work &w) SD_INLINED {
        char *table = swizzled_memory() + a.stages * a.stage_bytes + SD_KEPT_BIAS_BYTES;
        row_decoder<Type> decoder(a, w, table);
        if (a.direct)
            keep_bias(a, w);
        else
            epilogue<4>(a.epilogue, w).prefetch(static_cast<int>(threadIdx.x));
        if (bits_of<Type> == 4 && first)
            pair_table<Type>::fill(table, 2 * a.schedule.tile_columns);
        first = false;
        if (a.direct && __shfl_sync(all_lanes, own_row() & -64, 0) >= w.columns)
            return ring.skip(w.steps);
        tile_sums sum;
        if constexpr (Width > 0) {
            multiply<Type, Width>(a, w, ring, decoder, sum);
        } else {
            multiply_any<Type>(a, w, ring, decoder, sum);
        }
        if constexpr (row_decoder<Type>::needs_finish)
            decoder.finish(w, sum);
        if (!a.direct)
            sum_tile{a, w}.store(sum);
        else if (a.schedule.splits.divisor == 1 || gather_parts<columns>(a, w, sum))
            store_directly<columns>(a, w, sum);
        __syncwarp();
    });
}

/* The same arguments, in a form from which the compiler sees that they are plain. */
template <softdot_dtype Type>
SD_DEVICE sd_wgmma_args as_plain(sd_wgmma_args a, bool grouped) {
    if (!grouped)
        a.gating = {}, a.schedule.groups = 0;
    if (Type != SOFTDOT_FP8)
        a.weights.blocks = {};
    a.direct = true, a.zeros = {}, a.planes = {1};
    a.scale_words.access = a.scale_words.access == 4 ? 4 : 2;
    a.tensor_scale = nullptr, a.epilogue.out.bias.row_stride = 0;
    return a;
}
#endif

/* In a model, other kernels have run since this one last did, and each jump into code that is not
 * in cache waits for memory. So a plain product has short, straight versions, with one Width each.
 */
template <softdot_dtype Type, int Width = 0, bool Grouped = false>
__global__ void __launch_bounds__(SD_WGMMA_THREADS(SD_WGMMA_ROWS), 1)
    dot_wgmma([[maybe_unused]] const __grid_constant__ sd_wgmma_maps maps,
              [[maybe_unused]] const __grid_constant__ sd_wgmma_args given) {
#if SD_HOPPER
    const sd_wgmma_args plain = as_plain<Type>(given, Grouped), &a = Width > 0 ? plain : given;
    const int warp = __shfl_sync(all_lanes, static_cast<int>(threadIdx.x) / SD_WARP, 0),
              copier = a.schedule.tile_columns / 16;
    if (warp == copier && is_elected())
        prefetch_map(maps.weights), prefetch_map(maps.tokens), prefetch_map(maps.last_tokens);
    step_ring::open(a.stages, 1, copier);
    __syncthreads();
    if (warp >= copier) {
        lower_registers_to<32>();
        if (warp == copier)
            copy_tiles<Type>(a, maps);
    } else {
        raise_registers_to<112>();
        multiply_tiles<Type, Width>(a);
    }
#else
    __trap();
#endif
}

/* The tiles of groups differ in width, so only the narrowest gain by having just one. */
constexpr int widest_grouped = 32;

template <softdot_dtype Type, int Width = 16>
const void *plain_kernel(const sd_schedule &s) {
    if constexpr (Width < SD_WGMMA_COLUMNS)
        if (s.tile_rows > Width)
            return plain_kernel<Type, Width + 16>(s);
    if constexpr (Width <= widest_grouped)
        if (s.groups)
            return address_of(dot_wgmma<Type, Width, true>);
    return address_of(s.groups ? dot_wgmma<Type> : dot_wgmma<Type, Width>);
}

/* Only the formats of most checkpoints have plain versions, which take long to compile. */
template <softdot_dtype Type>
const void *wgmma_kernel(const sd_wgmma_args &a) {
    if constexpr (bits_of<Type> == 4 || element_of<Type> == SOFTDOT_E4M3)
        if (a.direct && !a.zeros.from && a.planes.divisor == 1 && !a.tensor_scale &&
            a.scale_words.access > 1)
            return plain_kernel<Type>(a.schedule);
    return address_of(dot_wgmma<Type>);
}

} // namespace
} // namespace sd

const void *sd_wgmma_kernel(const sd_wgmma_args *args) {
    const softdot_dtype weights = args->weights.type;
    if (!sd_is_mx(weights))
        return weights == SOFTDOT_FP8 ? sd::wgmma_kernel<SOFTDOT_FP8>(*args)
                                      : sd::wgmma_kernel<SOFTDOT_NVFP4>(*args);
    return sd::pick_mx_type(
        weights, [=](auto type) { return sd::wgmma_kernel<decltype(type)::value>(*args); });
}
