/* The arithmetic of every f32 softmax kernel: a term of a line's sum, the merging of partial
 * results, and an element of the output. */
#ifndef SOFTDOT_CUDA_SOFTMAX_MATH_CUH
#define SOFTDOT_CUDA_SOFTMAX_MATH_CUH

#include <float.h>
#include <math.h>

#include <type_traits>

#include "cuda/kernels.cuh"
#include "cuda/pack.cuh"

namespace sd {

/* Of part of a line: x is its maximum, and y the sum of exp(scale * (value - x)). Going backward
 * y is the sum of y * dy or of dy, and x is unused. */
using partial = float2;

/* What each element needs of its line. */
struct finish {
    float shift; /* max * shrink */
    float total; /* 1 / sum, or -log(sum); going backward, the sum */
};

/* A part that is all -inf has max -inf, and -inf - -inf is NaN: any finite shift serves. */
SD_DEVICE float shift_of(const sd_softmax_factors &f, float max) {
    return fmaxf(max, -FLT_MAX) * f.shrink;
}

template <softdot_dtype In, softdot_dtype Out, bool Backward>
struct softmax {
    static constexpr softdot_dtype in = In, out = Out;
    static constexpr bool backward = Backward;
    static constexpr int views = Backward ? 3 : 2;

    static constexpr SD_DEVICE int bytes(int view) {
        return view == SD_OUT ? bytes_of<Out> : bytes_of<In>;
    }

    template <bool Log>
    static SD_DEVICE float term(const sd_softmax_factors &f, float x, float dy, float shift) {
        if constexpr (Backward)
            return Log ? dy : x * dy;
        else
            return fast_exp2(fmaf(x, f.shrink, -shift) * f.gain2);
    }

    /* A line that is all -inf sums to 0, and comes out NaN. */
    template <bool Log>
    static SD_DEVICE finish finish_of(const sd_softmax_factors &f, partial whole) {
        if constexpr (Backward)
            return {0, whole.y};
        else
            return {shift_of(f, whole.x), Log ? -logf(whole.y) : fast_reciprocal(whole.y)};
    }

    template <bool Log>
    static SD_DEVICE float result(const sd_softmax_factors &f, float x, float dy, finish line) {
        if constexpr (Backward && Log) {
            /* exp(y) may underflow where its product with the sum does not. */
            const float root = fast_exp2(x * static_cast<float>(SD_LOG2E / 2));
            return fmaf(-root, root * line.total, dy) * f.scale;
        } else if constexpr (Backward) {
            return x * (dy - line.total) * f.scale;
        } else if constexpr (Log) {
            return fmaf(fmaf(x, f.shrink, -line.shift), f.gain, line.total);
        } else {
            return term<false>(f, x, dy, line.shift) * line.total;
        }
    }
};

/* Calls `body` with `flag` as a constant, so that its loops hold no branch. */
template <class Body>
SD_DEVICE void with_constant(bool flag, Body body) {
    if (__builtin_expect(!flag, 1))
        body(std::false_type{});
    else
        body(std::true_type{});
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

/* Over aligned groups of `lanes` lanes, rounded up to a power of two. The whole warp must call
 * these. */
template <class Combine>
SD_DEVICE float over_group(float value, int lanes, Combine combine) {
#pragma unroll
    for (int distance = 1; distance < SD_WARP; distance *= 2) {
        if (distance >= lanes)
            break;
        value = combine(value, __shfl_xor_sync(all_lanes, value, distance));
    }
    return value;
}

SD_DEVICE float group_max(float value, int lanes) {
    return over_group(value, lanes, [](float x, float y) { return fmaxf(x, y); });
}

SD_DEVICE float group_sum(float value, int lanes) {
    return over_group(value, lanes, [](float x, float y) { return x + y; });
}

SD_DEVICE float warp_sum(float value) {
    return group_sum(value, SD_WARP);
}

/* group_max of a whole warp in one instruction, on integers that sort as the floats do. */
SD_DEVICE float warp_max(float value) {
    const auto flip = [](int bits) { return bits ^ (bits >> 31 & INT32_MAX); };
    return __int_as_float(flip(__reduce_max_sync(all_lanes, flip(__float_as_int(value)))));
}

/* The factor that takes a part's sum from its own maximum to the line's. This is the accurate exp,
 * because its one error falls on a whole part of the line. */
template <bool Backward>
SD_DEVICE float weight_of(const sd_softmax_factors &f, float own, float max) {
    return Backward ? 1 : expf(fmaf(own, f.shrink, -shift_of(f, max)) * f.gain);
}

/* Merges up to 32 neighbouring partials, with a whole warp. */
template <bool Backward>
SD_DEVICE partial merge_few(const sd_softmax_factors &f, const partial *parts, int count) {
    /* Few partials repeat across the warp, so that the sum takes fewer steps. */
    const int lane = static_cast<int>(threadIdx.x) & (count <= 4 ? 3 : SD_WARP - 1);
    const partial part = lane < count ? parts[lane] : partial{-INFINITY, 0};
    const float max = Backward ? 0 : warp_max(part.x);
    const float own = part.y * weight_of<Backward>(f, part.x, max);
    return {max, count <= 4 ? group_sum(own, 4) : warp_sum(own)};
}

/* Merges `count` partials that lie `stride` apart, with a group of `lanes` lanes. A lane takes its
 * first Together at once. Plans leave it few others, so the running sum stays short. */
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
    max = Backward ? 0 : group_max(max, lanes);
    const auto weighed = [&](partial own) { return own.y * weight_of<Backward>(f, own.x, max); };
    float sum = tree_sum<Together>([&](int n) { return weighed(part[n]); });
#pragma unroll 1
    for (int i = rank + Together * lanes; i < count; i += lanes)
        sum += weighed(parts[i * stride]);
    return {max, group_sum(sum, lanes)};
}

/* Where a line starts in each view. */
template <int Views>
struct line_pointers {
    char *at[SD_SOFTMAX_VIEWS];

    SD_DEVICE line_pointers(const sd_softmax_args &a, int64_t line) {
        int64_t offset[Views];
        if (__builtin_expect(a.two_loops, 1)) {
            const uint32_t outer = divide(a.per_line, static_cast<uint32_t>(line));
            const uint32_t inner = static_cast<uint32_t>(line) - outer * a.per_line.divisor;
#pragma unroll
            for (int v = 0; v < Views; v++)
                offset[v] = outer * a.outer_stride[v] + inner * a.inner_stride[v];
        } else {
            sd_loop_offsets(&a.p.lines, line, Views, offset);
        }
#pragma unroll
        for (int v = 0; v < SD_SOFTMAX_VIEWS; v++)
            at[v] = a.p.data[v < Views ? v : SD_IN] + offset[v < Views ? v : SD_IN];
    }
};

/* The second launch of a split runs backwards, to begin with what the first left in L2. */
SD_DEVICE unsigned block_index(const sd_softmax_args &a) {
    return a.phase == SD_PHASE_FINISH ? gridDim.x - 1 - blockIdx.x : blockIdx.x;
}

/* Calls `pick` with a value of the problem's `softmax` type. */
template <bool Backward, class Pick>
const void *with_types(const sd_softmax_problem &p, Pick pick) {
    const bool widens = p.out_type != p.in_type;
    if (p.in_type == SOFTDOT_F32)
        return pick(softmax<SOFTDOT_F32, SOFTDOT_F32, Backward>{});
    if (p.in_type == SOFTDOT_F16)
        return widens ? pick(softmax<SOFTDOT_F16, SOFTDOT_F32, Backward>{})
                      : pick(softmax<SOFTDOT_F16, SOFTDOT_F16, Backward>{});
    return widens ? pick(softmax<SOFTDOT_BF16, SOFTDOT_F32, Backward>{})
                  : pick(softmax<SOFTDOT_BF16, SOFTDOT_BF16, Backward>{});
}

template <class Pick>
const void *with_operation(const sd_softmax_problem &p, Pick pick) {
    return p.backward ? with_types<true>(p, pick) : with_types<false>(p, pick);
}

} // namespace sd

#endif
