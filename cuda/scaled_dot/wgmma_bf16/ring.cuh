/* The wgmma_bf16 kernel's tiles, and their way through shared memory. A stage holds 64 of K, as two
 * boxes of A and four of B. A box has 64 swizzled lines of 128 bytes. Those are rows of its
 * operand, or values of K if that lies across. */
#ifndef SOFTDOT_CUDA_SCALED_DOT_WGMMA_BF16_RING_CUH
#define SOFTDOT_CUDA_SCALED_DOT_WGMMA_BF16_RING_CUH

#include "cuda/scaled_dot/stages.cuh"

namespace sd {

constexpr int line_bytes = 2 * SD_BF16_BOX, box_bytes = SD_BF16_BOX * line_bytes;
constexpr int boxes_of_a = SD_BF16_ROWS / SD_BF16_BOX;

/* A warpgroup multiplies each box of A, and the last one fills the stages. */
constexpr int multipliers = boxes_of_a * warpgroup_threads, fillers = warpgroup_threads / SD_WARP;

/* The second block of a pair has the lower rows of their tile, and may have none. */
struct bf16_tile : sd_work {
    int first_k, end_k;
};

SD_DEVICE int rank_in_pair(const sd_wgmma_bf16_args &a) {
    return a.paired ? static_cast<int>(blockIdx.x) % 2 : 0;
}

SD_DEVICE bool groups_share_k(const sd_wgmma_bf16_args &a) {
    return a.schedule.bounds && !a.schedule.groups;
}

/* Calls take(tile) for each of the block's tiles. With groups, those that exist come first. */
template <class Take>
SD_DEVICE void each_tile(const sd_wgmma_bf16_args &a, Take take) {
#pragma unroll 1
    for (uint32_t item = blockIdx.x >> a.paired; item < a.items; item += gridDim.x >> a.paired) {
        bf16_tile t = {sd_work_of(&a.schedule, item), 0, a.k};
        if (t.rows == 0)
            return;
        sd_skip_zeros(&a.zeros, SD_BF16_BOX, &t);
        if (groups_share_k(a)) {
            t.first_k = a.schedule.bounds[t.matrix], t.end_k = a.schedule.bounds[t.matrix + 1];
            t.steps = (t.end_k - t.first_k + SD_BF16_BOX - 1) / SD_BF16_BOX;
        }
        t.row += SD_BF16_ROWS * rank_in_pair(a);
        t.rows = min(t.rows - SD_BF16_ROWS * rank_in_pair(a), SD_BF16_ROWS);
        take(t);
    }
}

struct box_ring : ring_place {
    const sd_wgmma_bf16_args &a;

    SD_DEVICE explicit box_ring(const sd_wgmma_bf16_args &args) : a(args) {}

    SD_DEVICE void open(int warp) const {
        ring_place::open(SD_BF16_STAGES, fillers << a.decodes, multipliers / SD_WARP << a.paired,
                         warp);
    }

    SD_DEVICE char *box(int index) const {
        return swizzled_memory() + slot * SD_BF16_STAGE_BYTES + index * box_bytes;
    }

    SD_DEVICE void move_on() { ring_place::move_on(SD_BF16_STAGES); }

    /* Both blocks of a pair write to a stage, so both must hear that it is free. */
    SD_DEVICE void release(int of_slot) const {
        const int lane = static_cast<int>(threadIdx.x) % SD_WARP;
        if (a.paired && lane < 2)
            used(of_slot).arrive_in(lane);
        else if (lane == 0)
            used(of_slot).arrive();
        __syncwarp();
    }

    /* The warps that fill share a step's boxes, since each copy takes long to start. Boxes outside
     * the tile are left out. */
    SD_DEVICE void copy(const bf16_tile &t, int step, int warp) const {
        const int k = t.first_k + step * SD_BF16_BOX, first = warp * SD_BF16_BOX;
        const int box_of_a = warp / 2;
        const bool has_a = warp % 2 != rank_in_pair(a) && box_of_a * SD_BF16_BOX < t.rows,
                   has_b = !a.decodes && first < t.columns;
        if (is_elected()) {
            full(slot).expect((has_a + has_b) * box_bytes);
            if (has_a)
                copy_box<0>(box(box_of_a), static_cast<int>(t.row) + box_of_a * SD_BF16_BOX, k,
                            t.matrix);
            if (has_b && (!a.paired || warp % 2 == rank_in_pair(a)))
                copy_box<1>(box(boxes_of_a + warp), static_cast<int>(t.column) + first, k,
                            t.matrix);
        }
        __syncwarp();
    }

    /* The lines of a group's last step from `first` on belong to the next group, and may hold
     * anything. All threads that multiply call this. */
    SD_DEVICE void clear_lines(int first) const {
#pragma unroll 1
        for (int at = first * line_bytes + 16 * static_cast<int>(threadIdx.x); at < box_bytes;
             at += 16 * multipliers)
#pragma unroll
            for (int i = 0; i < SD_BF16_STAGE_BYTES / box_bytes; i++)
                *reinterpret_cast<uint4 *>(box(i) + at) = {};
        show_to_tensor_cores();
        wait_at(1, multipliers);
    }

  private:
    template <int Operand>
    SD_DEVICE void copy_box(char *to, int row, int k, int matrix) const {
        const bool across = a.across[Operand], halves = Operand == 1 && a.gating.half;
        const int x = 2 * (across ? row : k),
                  y = across   ? k
                      : halves ? 0
                               : row,
                  z = halves ? row / 2 : 0, w = a.has_batch[Operand] ? matrix : 0;
        if (Operand == 1 && a.paired)
            full(slot).copy_box_to_pair(to, a.map[Operand], x, y, z, w);
        else
            full(slot).copy_box(to, a.map[Operand], x, y, z, w, cache_policy(false));
    }
};

} // namespace sd

#endif
