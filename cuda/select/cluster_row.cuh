/* A row that the blocks of a cluster share. Each thread owns a run of neighbouring classes, and the
 * runs follow each other in the order of blocks and threads.
 *
 * If the runs are short enough, the row is read once and waits in shared memory. A run is then an
 * odd number of fours, so that the lanes of a warp read different banks. */
#ifndef SOFTDOT_CUDA_SELECT_CLUSTER_ROW_CUH
#define SOFTDOT_CUDA_SELECT_CLUSTER_ROW_CUH

#include "backends/select/row.h"
#include "cuda/block_reduce.cuh"
#include "cuda/pack.cuh"
#include "cuda/types.cuh"

namespace sd {

struct cluster_row {
    const sd_select_row &row;
    bool is_held;
    float4 *held;
    int run, length;
    int64_t start; /* the block's first class; what lies outside the row is -inf */
    bool plain =
        !row.bias && !row.mask && row.line.p->step[SD_IN] == sd_softmax_bytes(row.line.p, SD_IN);
    word alive = ~word{0}; /* a bit for each of a held run's values that a pass may still want */

    /* A plain row starts with up to three classes more, so that its fours are aligned. The
     * block must then wait for its copies, and at a barrier. */
    SD_DEVICE cluster_row(const sd_select_row &own, const sd_cuda_plan &plan, int rank, bool holds,
                          char *room)
        : row(own), is_held(holds), held(reinterpret_cast<float4 *>(room)), run(plan.run),
          length(static_cast<int>(own.line.p->length)), start(int64_t{rank} * blockDim.x * run) {
        if (plain)
            start -= reinterpret_cast<uintptr_t>(row.x) >> (row.line.p->step[SD_IN] / 2) & 3;
        if (!is_held)
            return;
        const int fours = run / 4 * static_cast<int>(blockDim.x), first = start < 0;
        const int end =
            plain ? static_cast<int>(sd_max(sd_min((length - start) / 4, fours), first)) : 0;
        with_float_type(row.line.p->in_type,
                        [&](auto type) { read_whole<decltype(type)::value>(first, end); });
        /* That leaves a plain row's two ends, and all of any other row. */
#pragma unroll 1
        for (int at = end - first + static_cast<int>(threadIdx.x); at < fours;
             at += static_cast<int>(blockDim.x)) {
            const int four = at < end ? 0 : at;
            held[four] = four_from_memory(start + 4 * four);
        }
    }

    SD_DEVICE int64_t class_of(int thread, int i) const {
        return start + int64_t{thread} * run + i;
    }

    SD_DEVICE float value(int thread, int i) const {
        return is_held ? reinterpret_cast<const float *>(held)[thread * run + i]
                       : from_memory(class_of(thread, i));
    }

    /* Calls visit(value) for all of this thread's run. */
    template <class Visit>
    SD_DEVICE void each(Visit visit) const {
        const int thread = static_cast<int>(threadIdx.x);
        const auto take = [&](float4 four) SD_INLINED {
            visit(four.x), visit(four.y), visit(four.z), visit(four.w);
        };
        if (!is_held) {
#pragma unroll 1
            for (int i = 0; i < run; i += 4)
                take(four_from_memory(class_of(thread, i)));
            return;
        }
        const float4 *own = held + thread * run / 4;
        take(own[0]);
#pragma unroll 1
        for (int i = 1; i < run / 4; i += 2)
            take(own[i]), take(own[i + 1]);
    }

    /* Calls visit(value) for those from `low` up. No later call may have a lower one, so each pass
     * of a filter meets only the few values that the pass before has left. */
    template <class Visit>
    SD_DEVICE void each_from(float low, Visit visit) {
        if (!is_held)
            return each([&](float own) SD_INLINED {
                if (own >= low)
                    visit(own);
            });
        if (__any_sync(all_lanes, __popcll(alive) > 8))
            sift(low);
        const float *own = reinterpret_cast<const float *>(held) + threadIdx.x * run;
        auto left = static_cast<uint32_t>(alive), later = static_cast<uint32_t>(alive >> 32);
#pragma unroll 1
        for (int first = 0; left | later;) {
            if (!left)
                left = later, later = 0, first = 32;
            const int bit = 31 - __clz(static_cast<int>(left));
            const float value = own[first + bit];
            left ^= 1U << bit;
            if (value >= low)
                visit(value);
            else
                alive ^= word{1} << (first + bit);
        }
    }

  private:
    SD_DEVICE void sift(float low) {
        const float4 *own = held + threadIdx.x * run / 4;
        uint32_t half[2] = {};
#pragma unroll
        for (int i = 0; i < SD_LONGEST_HELD_RUN && i < run; i += 4) {
            const float4 four = own[i / 4];
            const float value[] = {four.x, four.y, four.z, four.w};
#pragma unroll
            for (int j = 0; j < 4; j++)
                if (value[j] >= low)
                    half[i / 32] |= 1U << (i % 32 + j);
        }
        alive = word{half[1]} << 32 | half[0];
    }

    SD_DEVICE float from_memory(int64_t i) const {
        return i >= 0 && i < length ? sd_select_value(&row, i) : -INFINITY;
    }

    SD_DEVICE float4 four_from_memory(int64_t i) const {
        float4 four;
        if (!plain || i < 0 || i + 4 > length)
            return {from_memory(i), from_memory(i + 1), from_memory(i + 2), from_memory(i + 3)};
        with_float_type(row.line.p->in_type, [&](auto type) {
            pack<decltype(type)::value, 4> own;
            own.load(global(row.x) + i * bytes_of<decltype(type)::value>);
            four = {own[0], own[1], own[2], own[3]};
        });
        return four;
    }

    template <softdot_dtype Type>
    SD_DEVICE void read_whole(int first, int end) const {
        constexpr int together = SD_LONGEST_HELD_RUN / 4;
        const int threads = static_cast<int>(blockDim.x);
        const char *from = global(row.x) + start * bytes_of<Type>;
        if constexpr (Type == SOFTDOT_F32) {
#pragma unroll 4
            for (int at = first + static_cast<int>(threadIdx.x); at < end; at += threads)
                copy_16_async(held + at, from + 16 * at);
            return;
        }
        const int at = first + static_cast<int>(threadIdx.x);
        pack<Type, 4> own[together] = {};
#pragma unroll
        for (int n = 0; n < together; n++)
            if (at + n * threads < end)
                own[n].load(from + (at + n * threads) * (4 * bytes_of<Type>));
#pragma unroll
        for (int n = 0; n < together; n++)
            if (at + n * threads < end)
                held[at + n * threads] = {own[n][0], own[n][1], own[n][2], own[n][3]};
    }
};

} // namespace sd

#endif
