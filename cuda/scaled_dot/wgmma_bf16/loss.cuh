/* The wgmma_bf16 kernel's sums as a loss's logits; see sd_fused_loss. A thread has two rows of the
 * tile, which it shares with three neighbouring lanes. */
#ifndef SOFTDOT_CUDA_SCALED_DOT_WGMMA_BF16_LOSS_CUH
#define SOFTDOT_CUDA_SCALED_DOT_WGMMA_BF16_LOSS_CUH

#include "cuda/scaled_dot/wgmma_bf16/store.cuh"

namespace sd {

static_assert(SD_PART_CLASSES == SD_BF16_COLUMNS, "a tile makes one part");

struct loss_rows {
    static constexpr int per_row = SD_BF16_COLUMNS / 4;

    int target[2] = {-1, -1}; /* its column of the tile */
    sd_part given[2] = {};

    /* Before the tile's products, which hide these loads. */
    SD_DEVICE void fetch(const sd_fused_loss &loss, const bf16_tile &t) {
#pragma unroll
        for (int r = 0; r < 2; r++) {
            if (row(r) >= t.rows)
                continue;
            const int64_t own = t.row + row(r), first = loss.first_class + t.column;
            const int64_t wanted = sd_load_integer(
                loss.targets.type, loss.targets.data + own * loss.targets.row_stride);
            if (wanted >= first && wanted < first + t.columns)
                target[r] = static_cast<int>(wanted - first);
            if (loss.backward)
                given[r] = loss.parts[own];
        }
    }

    SD_DEVICE void pick(const sd_fused_loss &loss, const bf16_tile &t, const tile_sums &sum) const {
#pragma unroll
        for (int r = 0; r < 2; r++) {
            if (target[r] < 0 || target[r] % 8 / 2 != lane_in_row())
                continue;
            float logit = 0;
#pragma unroll
            for (int i = 0; i < per_row; i++)
                logit = column(i) == target[r] ? sum[place(r, i)] : logit;
            loss.picks[t.row + row(r)] = logit;
        }
        __syncwarp();
    }

    SD_DEVICE void measure(const sd_wgmma_bf16_args &a, const bf16_tile &t, tile_sums &sum) const {
        if (t.columns < SD_BF16_COLUMNS)
#pragma unroll
            for (int n = 0; n < 2 * per_row; n++)
                if (column(n / 2) >= t.columns)
                    sum[place(n % 2, n / 2)] = -INFINITY;
#pragma unroll
        for (int r = 0; r < 2; r++) {
            float max = -INFINITY, four[4] = {};
#pragma unroll
            for (int i = 0; i < per_row; i++)
                max = fmaxf(max, sum[place(r, i)]);
            max = fmaxf(max, __shfl_xor_sync(all_lanes, max, 1));
            max = fmaxf(max, __shfl_xor_sync(all_lanes, max, 2));
#pragma unroll
            for (int i = 0; i < per_row; i++)
                four[i % 4] += weight(a.loss, sum[place(r, i)], max);
            float total = (four[0] + four[1]) + (four[2] + four[3]);
            total += __shfl_xor_sync(all_lanes, total, 1);
            total += __shfl_xor_sync(all_lanes, total, 2);
            if (lane_in_row() == 0 && row(r) < t.rows)
                a.loss.parts[t.column_tile * a.schedule.rows + t.row + row(r)] = {max, total};
        }
    }

    SD_DEVICE void differentiate(const sd_fused_loss &loss, tile_sums &sum) const {
#pragma unroll
        for (int n = 0; n < 2 * per_row; n++) {
            float &own = sum[place(n % 2, n / 2)];
            own = weight(loss, own, given[n % 2].max) * given[n % 2].weight;
        }
    }

  private:
    static SD_DEVICE int lane_in_row() {
        return static_cast<int>(threadIdx.x) % 4;
    }

    static SD_DEVICE int row(int r) {
        const int thread = static_cast<int>(threadIdx.x);
        return thread / SD_WARP * 16 + thread % SD_WARP / 4 + 8 * r;
    }

    static SD_DEVICE int column(int i) {
        return i / 2 * 8 + 2 * lane_in_row() + i % 2;
    }
    static constexpr SD_DEVICE int place(int r, int i) {
        return i / 2 * 4 + 2 * r + i % 2;
    }

    /* Logits that are all -inf weigh 0, not NaN. */
    static SD_DEVICE float weight(const sd_fused_loss &loss, float logit, float max) {
        return fast_exp2((logit - fmaxf(max, -FLT_MAX)) * loss.gain2);
    }
};

} // namespace sd

#endif
