/* The arithmetic of every f32 softmax kernel. A finish gives a term of a line's sum, what the
 * elements need of that sum, and an element of the output. */
#ifndef SOFTDOT_CUDA_SOFTMAX_FINISH_CUH
#define SOFTDOT_CUDA_SOFTMAX_FINISH_CUH

#include "cuda/kernels.cuh"
#include "cuda/softmax/reduce.cuh"

namespace sd {

/* What each element needs of its line. */
struct line_factors {
    float shift; /* max * shrink */
    float last;  /* sd_last_step; going backward, the sum */
};

/* A line that is all -inf sums to 0, and comes out NaN. */
template <bool Log>
struct forward_finish {
    static constexpr bool log = Log;

    static SD_DEVICE float term(const sd_softmax_factors &f, float x, float, float shift) {
        return fast_exp2(fmaf(x, f.shrink, -shift) * f.gain2);
    }

    static SD_DEVICE line_factors of_line(const sd_softmax_factors &f, partial whole) {
        return {shift_of(f, whole.x), Log ? -logf(whole.y) : fast_reciprocal(whole.y)};
    }

    static SD_DEVICE float result(const sd_softmax_factors &f, float x, float dy,
                                  line_factors line) {
        return Log ? fmaf(fmaf(x, f.shrink, -line.shift), f.gain, line.last)
                   : term(f, x, dy, line.shift) * line.last;
    }
};

template <bool Log>
struct backward_finish {
    static constexpr bool log = Log;

    static SD_DEVICE float term(const sd_softmax_factors &, float y, float dy, float) {
        return Log ? dy : y * dy;
    }

    static SD_DEVICE line_factors of_line(const sd_softmax_factors &, partial whole) {
        return {0, whole.y};
    }

    static SD_DEVICE float result(const sd_softmax_factors &f, float y, float dy,
                                  line_factors line) {
        if constexpr (!Log)
            return y * (dy - line.last) * f.scale;
        /* exp(y) may underflow where its product with the sum does not. */
        const float root = fast_exp2(y * static_cast<float>(SD_LOG2E / 2));
        return fmaf(-root, root * line.last, dy) * f.scale;
    }
};

/* Calls `body` with the finish as a type, so that its loops hold no branch. */
template <bool Backward, class Body>
SD_DEVICE void with_finish(sd_finish finish, Body body) {
    if (__builtin_expect(finish != (Backward ? SD_FINISH_LOG_GRADIENT : SD_FINISH_LOG_SOFTMAX), 1))
        body(std::conditional_t<Backward, backward_finish<false>, forward_finish<false>>{});
    else
        body(std::conditional_t<Backward, backward_finish<true>, forward_finish<true>>{});
}

/* The same for a body that only takes terms, which every forward finish shares. */
template <bool Backward, class Body>
SD_DEVICE void with_terms(sd_finish finish, Body body) {
    with_finish<Backward>(Backward ? finish : SD_FINISH_SOFTMAX, body);
}

/* A share is a thread's elements of a line: `count` of them, as x(n) and going backward dy(n). It
 * knows their max(), and without options store(result) writes result(x, dy) for each. */
template <class Share>
SD_DEVICE float sum_of_terms(const sd_softmax_factors &f, sd_finish finish, const Share &share,
                             float shift) {
    float sum = 0;
    with_terms<Share::backward>(finish, [&](auto terms) {
        sum = tree_sum<Share::count>(
            [&](int n) { return terms.term(f, share.x(n), share.dy(n), shift); });
    });
    return sum;
}

/* Gives the partial of the team's line, or in a split of its segment. */
template <class Team, class Share>
SD_DEVICE partial measure(const Team &team, const sd_softmax_factors &f, sd_finish finish,
                          const Share &share) {
    constexpr bool backward = Share::backward;
    partial own = {0, 0};
    if constexpr (!backward)
        own.x = team.in_warp().max(share.max());
    own.y = team.in_warp().sum(sum_of_terms(f, finish, share, shift_of(f, own.x)));
    return team.template across_warps<0>(online<backward>{f}, own);
}

/* Writes a share of a line that has no options. */
template <class Share>
SD_DEVICE void write_share(const sd_softmax_factors &f, sd_finish finish, Share &share,
                           partial whole) {
    with_finish<Share::backward>(finish, [&](auto last) {
        const line_factors line = last.of_line(f, whole);
        share.store([&](float x, float dy) { return last.result(f, x, dy, line); });
    });
}

/* ---- Finding a line ---- */

/* Where a line starts in each view. */
template <int Views>
struct line_pointers {
    char *at[SD_SOFTMAX_VIEWS];

    SD_DEVICE line_pointers(const sd_softmax_args &a, int64_t line) {
        int64_t offset[Views];
        if (__builtin_expect(a.two_loops, 1)) {
            uint32_t outer = static_cast<uint32_t>(line);
            const uint32_t inner = sd_take_digit(&outer, &a.per_line);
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

/* The last launch of a split runs backwards, to begin with what the one before left in L2. */
SD_DEVICE unsigned block_index(const sd_softmax_args &a) {
    return a.phase == SD_PHASE_FINISH ? gridDim.x - 1 - blockIdx.x : blockIdx.x;
}

/* ---- What a kernel without options has as constants ---- */

template <softdot_dtype In, softdot_dtype Out, bool Backward>
struct operation {
    static constexpr softdot_dtype in = In, out = Out;
    static constexpr bool backward = Backward;
    static constexpr int views = Backward ? 3 : 2;

    static constexpr SD_DEVICE int bytes(int view) {
        return view == SD_OUT ? bytes_of<Out> : bytes_of<In>;
    }
};

template <bool Backward, class Pick>
const void *with_types(const sd_softmax_problem &p, Pick pick) {
    const bool widens = p.out_type != p.in_type;
    if (p.in_type == SOFTDOT_F32)
        return pick(operation<SOFTDOT_F32, SOFTDOT_F32, Backward>{});
    if (p.in_type == SOFTDOT_F16)
        return widens ? pick(operation<SOFTDOT_F16, SOFTDOT_F32, Backward>{})
                      : pick(operation<SOFTDOT_F16, SOFTDOT_F16, Backward>{});
    return widens ? pick(operation<SOFTDOT_BF16, SOFTDOT_F32, Backward>{})
                  : pick(operation<SOFTDOT_BF16, SOFTDOT_BF16, Backward>{});
}

/* Calls `pick` with a value of the problem's `operation` type. */
template <class Pick>
const void *with_operation(const sd_softmax_problem &p, Pick pick) {
    return sd_is_backward(&p) ? with_types<true>(p, pick) : with_types<false>(p, pick);
}

} // namespace sd

#endif
