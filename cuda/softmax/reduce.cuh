/* How the threads that share a line combine what each has measured.
 *
 * A reducer has a state, and combines the states of a group of lanes. A team takes any reducer on
 * from its warps to its block and its cluster:
 *
 *     lanes --shuffles--> warp --shared memory--> block --mailboxes--> cluster */
#ifndef SOFTDOT_CUDA_SOFTMAX_REDUCE_CUH
#define SOFTDOT_CUDA_SOFTMAX_REDUCE_CUH

#include <type_traits>

#include "cuda/pack.cuh"
#include "cuda/softmax/args.h"
#include "cuda/warp.cuh"

namespace sd {

/* An sd_totals in floats: x is the maximum, and y the sum. */
using partial = float2;
using fixed_point = unsigned long long;

/* A part that is all -inf has max -inf, and -inf - -inf is NaN: any finite shift serves. */
SD_DEVICE float shift_of(const sd_softmax_factors &f, float max) {
    return fmaxf(max, -FLT_MAX) * f.shrink;
}

/* The factor that takes a part's sum from its own maximum to the line's. This is the accurate exp,
 * because its one error falls on a whole part of the line. */
template <bool Backward>
SD_DEVICE float weight_of(const sd_softmax_factors &f, float own, float max) {
    return Backward ? 1 : expf(fmaf(own, f.shrink, -shift_of(f, max)) * f.gain);
}

/* term(First) + ... + term(First + Count - 1), added as a tree to keep the error logarithmic. */
template <int Count, int First = 0, class Term>
SD_DEVICE float tree_sum(Term term) {
    if constexpr (Count == 1)
        return term(First);
    else
        return tree_sum<Count / 2, First>(term) +
               tree_sum<Count - Count / 2, First + Count / 2>(term);
}

/* ---- Within a warp ---- */

/* Every `apart`-th of an aligned run of `count` lanes; both are powers of two. `whole` promises
 * that the whole warp has one line, which allows faster instructions. All of a warp must call
 * these. */
struct lane_group {
    int count, apart = 1;
    bool whole = false;

    template <class T, class Combine>
    SD_DEVICE T over(T value, Combine combine) const {
#pragma unroll
        for (int distance = 1; distance < SD_WARP; distance *= 2) {
            if (distance >= count)
                break;
            if (distance >= apart)
                value = combine(value, __shfl_xor_sync(all_lanes, value, distance));
        }
        return value;
    }

    /* A NaN that max_or_nan has made wins. */
    SD_DEVICE float max(float value) const {
        /* Flipped, the bits sort as integers as the floats do. */
        const auto flip = [](int bits) { return bits ^ (bits >> 31 & INT32_MAX); };
        return whole
                   ? __int_as_float(flip(__reduce_max_sync(all_lanes, flip(__float_as_int(value)))))
                   : over(value, [](float x, float y) { return max_or_nan(x, y); });
    }

    template <class T>
    SD_DEVICE T sum(T value) const {
        const auto add = [](T x, T y) { return x + y; };
        if (!whole || count < SD_WARP)
            return over(value, add);
        if constexpr (std::is_same_v<T, fixed_point>)
            return sum_in_warp(value);
        else
            return lane_group{SD_WARP}.over(value, add);
    }
};

/* ---- Reducers. Only those that can `combine` two states serve lines that interleave. ---- */

struct largest {
    using state = float;
    static SD_DEVICE float none() { return -INFINITY; }
    static SD_DEVICE float combine(float x, float y) { return max_or_nan(x, y); }
    static SD_DEVICE float over(lane_group g, float own) { return g.max(own); }
};

template <class T>
struct total {
    using state = T;
    static SD_DEVICE T none() { return 0; }
    static SD_DEVICE T combine(T x, T y) { return x + y; }
    static SD_DEVICE T over(lane_group g, T own) { return g.sum(own); }
};

/* The online softmax: sums against maxima of their own. Going backward they simply add. */
template <bool Backward>
struct online {
    using state = partial;
    const sd_softmax_factors &f;

    static SD_DEVICE partial none() { return {-INFINITY, 0}; }

    SD_DEVICE partial over(lane_group g, partial own) const {
        const float max = Backward ? 0 : g.max(own.x);
        return {max, g.sum(own.y * weight_of<Backward>(f, own.x, max))};
    }
};

/* The online softmax of `count` partials that lie `stride` apart, with a group of `lanes` lanes. A
 * lane takes its first Together at once. Plans leave it few others, so the running sum stays short.
 */
template <bool Backward, int Together, class Stride>
SD_DEVICE partial merge(const sd_softmax_factors &f, const partial *parts, Stride stride, int count,
                        int lanes) {
    const int rank = static_cast<int>(threadIdx.x) & (lanes - 1);
    partial part[Together];
    float max = -INFINITY;
#pragma unroll
    for (int n = 0; n < Together; n++) {
        const int i = rank + n * lanes;
        part[n] = i < count ? parts[i * stride] : partial{-INFINITY, 0};
        max = fmaxf(max, part[n].x);
    }
#pragma unroll 1
    for (int i = rank + Together * lanes; !Backward && i < count; i += lanes)
        max = fmaxf(max, parts[i * stride].x);
    max = Backward ? 0 : lane_group{lanes}.max(max);
    const auto weighed = [&](partial own) { return own.y * weight_of<Backward>(f, own.x, max); };
    float sum = tree_sum<Together>([&](int n) { return weighed(part[n]); });
#pragma unroll 1
    for (int i = rank + Together * lanes; i < count; i += lanes)
        sum += weighed(parts[i * stride]);
    return {max, lane_group{lanes}.sum(sum)};
}

/* ---- Teams ---- */

/* The threads that share a line, or in a split a segment of one. With Interleaved, neighbouring
 * lanes may have different lines.
 *
 * A team reduces in rounds 0 to Rounds - 1. All blocks of a cluster must go through the same ones,
 * and start with 0. Each round has its own shared memory: a slot for each line from every warp, and
 * then from every block. */
template <bool Interleaved, int Rounds>
struct team {
    static constexpr bool interleaved = Interleaved;
    static constexpr int rounds = Rounds;

    const sd_teams &shape;
    sd_cuda_scope scope;
    int64_t line;
    int slot = 0; /* of the line among the block's */
    int segment = 0, lane = static_cast<int>(threadIdx.x);

    /* A scope that is a constant leaves only its own code behind. */
    SD_DEVICE team(const sd_teams &all, sd_cuda_scope own, unsigned block)
        : shape(all), scope(own) {
        if (scope == SD_SCOPE_CLUSTER) {
            /* racecheck misreads a predicated barrier as the whole warp's, so this is a loop. */
#pragma unroll 1
            for (int round = threadIdx.x == 0 ? 0 : Rounds; round < Rounds; round++)
                mail(round).expect(shape.segments << log_inner());
            mailbox::open_all();
        }
        if (scope == SD_SCOPE_CLUSTER || scope == SD_SCOPE_SPLIT) {
            const int fast = sd_take_digit(&block, &shape.per_block);
            segment = Interleaved && shape.tiles_together ? static_cast<int>(block) : fast;
            block = Interleaved && shape.tiles_together ? fast : block;
        }
        line = block;
        if (Interleaved || scope == SD_SCOPE_WARP) {
            slot = (lane >> shape.log_threads << log_inner()) + (lane & (inner() - 1));
            line = line * shape.lines + slot;
            lane = (lane & ((1 << shape.log_threads) - 1)) >> log_inner();
        }
    }

    /* The lanes of this warp that share this thread's line. */
    SD_DEVICE lane_group in_warp() const {
        const int count = scope == SD_SCOPE_WARP ? 1 << shape.log_threads : SD_WARP;
        return {count, inner(), count == SD_WARP && inner() == 1};
    }

    template <int Round, class Reducer>
    SD_DEVICE auto reduce(Reducer reducer, typename Reducer::state own) const {
        return across_warps<Round>(reducer, reducer.over(in_warp(), own));
    }

    /* The same from a state that is already its warp's. */
    template <int Round, class Reducer>
    SD_DEVICE auto across_warps(Reducer reducer, typename Reducer::state own) const {
        if (scope == SD_SCOPE_WARP)
            return own;
        const int thread = static_cast<int>(threadIdx.x);
        const int from_warps = static_cast<int>(blockDim.x / SD_WARP) << log_inner(),
                  from_blocks = shape.segments << log_inner();
        const int room = Interleaved ? from_warps : SD_WARP;
        float2 *slots = reinterpret_cast<float2 *>(dynamic_shared()) +
                        Round * (room + (!Interleaved                ? SD_LARGEST_CLUSTER
                                         : scope == SD_SCOPE_CLUSTER ? from_blocks
                                                                     : 0));
        if (thread % SD_WARP < inner())
            *reinterpret_cast<decltype(own) *>(slots + (thread / SD_WARP << log_inner()) +
                                               thread % SD_WARP) = own;
        __syncthreads();
        if (scope != SD_SCOPE_CLUSTER)
            return gather(reducer, slots, from_warps);

        if (Round == 0)
            mailbox::wait_for_peers();
        if (Interleaved ? (thread & -SD_WARP) < from_blocks : thread < SD_WARP) {
            float2 message = {};
            own = gather(reducer, slots, from_warps);
            memcpy(&message, &own, sizeof own);
#pragma unroll 1
            for (int i = thread; i < from_blocks;
                 i += Interleaved ? static_cast<int>(blockDim.x) : SD_WARP)
                mail(Round).send(slots + room + (segment << log_inner()) + (i & (inner() - 1)),
                                 i >> log_inner(), message);
        }
        mail(Round).wait_for_all();
        return gather(reducer, slots + room, from_blocks);
    }

  private:
    SD_DEVICE int log_inner() const {
        return Interleaved ? shape.log_inner : 0;
    }
    SD_DEVICE int inner() const {
        return 1 << log_inner();
    }

    static SD_DEVICE mailbox &mail(int round) {
        __shared__ mailbox boxes[Rounds];
        return boxes[round];
    }

    template <class Reducer>
    SD_DEVICE auto gather(Reducer reducer, const float2 *slots, int count) const {
        using state = typename Reducer::state;
        const auto slot = [&](int i) { return *reinterpret_cast<const state *>(slots + i); };
        int i = static_cast<int>(threadIdx.x) % SD_WARP;
        if constexpr (Interleaved) {
            state own = reducer.none();
#pragma unroll 1
            for (; i < count; i += SD_WARP)
                own = reducer.combine(own, slot(i));
            return reducer.over({SD_WARP, inner(), inner() == 1}, own);
        } else {
            /* Few partials repeat across the warp, so that their sum takes fewer steps. */
            constexpr bool shuffles =
                std::is_same_v<state, partial> || std::is_same_v<Reducer, total<float>>;
            const int lanes = shuffles && count <= 4 ? 4 : SD_WARP;
            i &= lanes - 1;
            return reducer.over({lanes, 1, true}, i < count ? slot(i) : reducer.none());
        }
    }
};

} // namespace sd

#endif
