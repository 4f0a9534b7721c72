/* The wgmma_bf16 kernel's way from its sums to the epilogue. */
#ifndef SOFTDOT_CUDA_SCALED_DOT_WGMMA_BF16_STORE_CUH
#define SOFTDOT_CUDA_SCALED_DOT_WGMMA_BF16_STORE_CUH

#include "cuda/scaled_dot/gating.cuh"
#include "cuda/scaled_dot/wgmma_bf16/ring.cuh"

namespace sd {

using tile_sums = float[SD_BF16_COLUMNS / 2];

/* A bias with rows of its own is as large as C, and should be in L2 by the end of the tile. */
SD_DEVICE void prefetch_bias(const sd_wgmma_bf16_args &a, const bf16_tile &t) {
    const sd_grid &bias = a.epilogue.out.bias;
    const int row = static_cast<int>(threadIdx.x);
    if (bias.data && bias.row_stride != 0 && row < t.rows &&
        bias.column_stride == sd_unit_bytes(bias.type))
        prefetch_run(epilogue<4>(a.epilogue, t).out.bias.data + row * bias.row_stride,
                     t.columns * static_cast<int>(bias.column_stride));
    __syncwarp();
}

/* A warp's 16 rows pass through shared memory, 64 columns at a time, so that its stores fill cache
 * lines. A lane then has four columns of every second row. */
struct warp_rows {
    static constexpr int width = SD_BF16_BOX, per_lane = 8;
    using neighbours = epilogue<4>::neighbours;

    int first_row;
    int lane = static_cast<int>(threadIdx.x) % SD_WARP;

    SD_DEVICE void store(const sd_wgmma_bf16_args &a, const bf16_tile &t, float factor,
                         const tile_sums &sum) const {
        if (a.gating.on)
            return store_any(gated_epilogue<4>(a.epilogue.out, t.matrix * a.batch_stride[SD_C_BIAS],
                                               a.gating, t),
                             sum);
        const epilogue<4> out(a.epilogue, t, factor);
        if (out.packed && out.columns % 4 == 0 && (out.bias_repeats() || a.adds_to_f32))
            with_float_type(out.out.c.type, [&](auto type) SD_INLINED {
                store_packed<decltype(type)::value>(out, sum);
            });
        else
            store_any(out, sum);
    }

  private:
    SD_DEVICE int own_row(int i) const { return first_row + lane / 16 + 2 * i; }
    SD_DEVICE int own_column() const { return lane % 16 * 4; }

    /* Runs of eight sums change places within a row, which keeps rows in different banks. */
    static SD_DEVICE float *at(int row, int column) {
        return reinterpret_cast<float *>(swizzled_memory() + SD_BF16_STAGES * SD_BF16_STAGE_BYTES) +
               row * width + (column ^ (row & 3) * 8);
    }

    /* Of the columns from `first` on. */
    SD_DEVICE void put(int first, const tile_sums &sum) const {
        __syncwarp();
#pragma unroll
        for (int part = 0; part < SD_BF16_COLUMNS / width; part++)
            if (first == part * width)
#pragma unroll
                for (int n = 0; n < width / 4; n++)
                    *reinterpret_cast<float2 *>(
                        at(first_row + lane / 4 + n % 2 * 8, n / 2 * 8 + lane % 4 * 2)) = {
                        sum[part * width / 2 + 2 * n], sum[part * width / 2 + 2 * n + 1]};
        __syncwarp();
    }

    SD_DEVICE neighbours take(int i) const {
        return bit_cast<neighbours>(
            *reinterpret_cast<const float4 *>(at(own_row(i), own_column())));
    }

    /* The bias is on its way while the sums pass through shared memory. */
    template <softdot_dtype Type>
    SD_DEVICE void store_packed(const epilogue<4> &out, const tile_sums &sum) const {
#pragma unroll 1
        for (int first = 0; first < out.columns; first += width) {
            const int column = first + own_column();
            const auto exists = [&](int i) {
                return own_row(i) < out.rows && column < out.columns;
            };
            neighbours added[per_lane] = {};
            if (Type == SOFTDOT_F32 && !out.bias_repeats()) {
#pragma unroll
                for (int i = 0; i < per_lane; i++)
                    if (exists(i))
                        added[i] = bit_cast<neighbours>(*reinterpret_cast<const float4 *>(
                            out.out.c.data + own_row(i) * out.out.c.row_stride + 4 * column));
            } else {
                const neighbours same = out.bias(0, column);
#pragma unroll
                for (neighbours &own : added)
                    own = same;
            }
            put(first, sum);
#pragma unroll
            for (int i = 0; i < per_lane; i++)
                out.store_if<Type>(exists(i), own_row(i), column, take(i).value, added[i]);
        }
    }

    template <class Epilogue>
    SD_DEVICE void store_any(const Epilogue &out, const tile_sums &sum) const {
#pragma unroll 1
        for (int first = 0; first < out.columns; first += width) {
            const int column = first + own_column();
            neighbours added = out.bias(0, column);
            put(first, sum);
            with_float_type(out.out.c.type, [&](auto type) {
#pragma unroll 2
                for (int i = 0; i < per_lane; i++) {
                    if (!out.bias_repeats())
                        added = out.bias(own_row(i), column);
                    out.template store<decltype(type)::value>(own_row(i), column, take(i).value,
                                                              added);
                }
            });
        }
    }
};

} // namespace sd

#endif
