/* The threads that share a line of a softmax with extras: part of a warp, a block or a cluster. */
#ifndef SOFTDOT_CUDA_SOFTMAX_TEAM_CUH
#define SOFTDOT_CUDA_SOFTMAX_TEAM_CUH

#include "cuda/softmax/math.cuh"

namespace sd {

using fixed_point = unsigned long long;

/* A team can combine values twice, in rounds 0 and 1. Each has its own shared memory: a slot for
 * each line from every warp, and then from every block. */
struct line_team {
    const sd_extras_args &a;
    int64_t line;
    int lane, segment;
    bool live;

    SD_DEVICE line_team(const sd_extras_args &args, unsigned tile, int own_segment)
        : a(args), segment(own_segment) {
        const int thread = static_cast<int>(threadIdx.x);
        line = static_cast<int64_t>(tile) * a.lines + (thread >> a.log_team << a.log_inner) +
               (thread & (a.inner - 1));
        lane = (thread & ((1 << a.log_team) - 1)) >> a.log_inner;
        live = line < a.p.lines.count;
        if (!a.from_blocks)
            return;
            /* As a loop this stays a branch. racecheck takes a predicated one for the whole warp's.
             */
#pragma unroll 1
        for (int round = thread == 0 ? first_round() : 2; round < 2; round++)
            mail(round).expect(a.from_blocks);
        mailbox::open_all();
    }

    /* A NaN wins. */
    SD_DEVICE float max(float own) const {
        return a.whole_warps
                   ? along_warps(own, 0, -INFINITY, [](float x) { return warp_max(x); })
                   : any_way(own, 0, -INFINITY, [](float x, float y) { return max_or_nan(x, y); });
    }

    /* Across lines, a lane adds its slots one after another, which would cost floats too much. */
    SD_DEVICE float sum(float own) const {
        return a.whole_warps ? along_warps(own, 1, 0.0F, [](float x) { return warp_sum(x); })
                             : static_cast<float>(sum(static_cast<double>(own)));
    }

    SD_DEVICE double sum(double own) const {
        return any_way(own, 1, 0.0, [](double x, double y) { return x + y; });
    }

    SD_DEVICE fixed_point sum(fixed_point own, int round = 1) const {
        const auto in_thirds = [](fixed_point x) {
            fixed_point sum = 0;
#pragma unroll
            for (int shift = 0; shift < 64; shift += 22)
                sum += static_cast<fixed_point>(__reduce_add_sync(
                           all_lanes, static_cast<unsigned>(x >> shift) & 0x3FFFFF))
                       << shift;
            return sum;
        };
        return a.whole_warps ? along_warps(own, round, fixed_point{0}, in_thirds)
                             : any_way(own, round, fixed_point{0},
                                       [](fixed_point x, fixed_point y) { return x + y; });
    }

  private:
    SD_DEVICE int first_round() const {
        return a.p.backward && !a.e.zero_empty;
    }

    static SD_DEVICE mailbox &mail(int round) {
        __shared__ mailbox boxes[2];
        return boxes[round];
    }

    template <class T, class OverWarp>
    SD_DEVICE T along_warps(T own, int round, T nothing, OverWarp over_warp) const {
        return over_warps(over_warp(own), round, 0, [&](const float2 *slots, int count) {
            const int i = static_cast<int>(threadIdx.x) % SD_WARP;
            return over_warp(i < count ? *reinterpret_cast<const T *>(slots + i) : nothing);
        });
    }

    template <class T, class Combine>
    SD_DEVICE T any_way(T own, int round, T nothing, Combine combine) const {
        const auto over_lanes = [&](T value, int threads) {
#pragma unroll 1
            for (int distance = a.inner; distance < threads; distance *= 2)
                value = combine(value, __shfl_xor_sync(all_lanes, value, distance));
            return value;
        };
        return over_warps(over_lanes(own, 1 << min(a.log_team, 5)), round, a.log_inner,
                          [&](const float2 *slots, int count) {
                              T value = nothing;
#pragma unroll 1
                              for (int i = static_cast<int>(threadIdx.x) % SD_WARP; i < count;
                                   i += SD_WARP)
                                  value = combine(value, *reinterpret_cast<const T *>(slots + i));
                              return over_lanes(value, SD_WARP);
                          });
    }

    /* From each warp's value to the team's. A whole warp calls gather(slots, count). */
    template <class T, class Gather>
    SD_DEVICE T over_warps(T own, int round, int log_inner, Gather gather) const {
        if (a.log_team <= 5)
            return own;
        const int thread = static_cast<int>(threadIdx.x), inner = 1 << log_inner;
        float2 *slots =
            reinterpret_cast<float2 *>(dynamic_shared()) + round * (a.from_warps + a.from_blocks);
        if (thread % SD_WARP < inner)
            *reinterpret_cast<T *>(slots + (thread / SD_WARP << log_inner) + thread % SD_WARP) =
                own;
        __syncthreads();
        if (!a.from_blocks)
            return gather(slots, a.from_warps);

        if (round == first_round())
            mailbox::wait_for_peers();
        if ((thread & -SD_WARP) < a.from_blocks) {
            float2 message = {};
            own = gather(slots, a.from_warps);
            memcpy(&message, &own, sizeof own);
#pragma unroll 1
            for (int i = thread; i < a.from_blocks; i += static_cast<int>(blockDim.x))
                mail(round).send(slots + a.from_warps + (segment << log_inner) + (i & (inner - 1)),
                                 i >> log_inner, message);
        }
        mail(round).wait_for_all();
        return gather(slots + a.from_warps, a.from_blocks);
    }
};

} // namespace sd

#endif
