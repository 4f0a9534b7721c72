/* A line in shared memory that is short enough for the registers of a few lanes. */
#ifndef SOFTDOT_CUDA_SOFTMAX_SHORT_LINE_CUH
#define SOFTDOT_CUDA_SOFTMAX_SHORT_LINE_CUH

#include "cuda/softmax/staging.cuh"

namespace sd {

/* The elements of a line that one thread takes, in shared memory. */
template <class Op>
struct shared_line {
    char *at[SD_SOFTMAX_VIEWS];
    int step[SD_SOFTMAX_VIEWS];

    SD_DEVICE pack<Op::in, 1> element(int view, int i) const {
        pack<Op::in, 1> own;
        own.load(at[view] + i * step[view]);
        return own;
    }

    SD_DEVICE float x(int i) const { return element(SD_IN, i)[0]; }
    SD_DEVICE float dy(int i) const { return Op::backward ? element(SD_GRAD, i)[0] : 0; }

    SD_DEVICE void put(int i, float value) const {
        pack<Op::out, 1>::of({value}).store(at[SD_OUT] + i * step[SD_OUT]);
    }
};

/* A lane's share has `count` elements. Only the last two of Count may be missing. A lane with no
 * line repeats another's work, and stores nothing. */
template <class Op, int Count>
SD_DEVICE void finish_short_line(const sd_softmax_args &a, const shared_line<Op> &share, int count,
                                 bool live) {
    const auto exists = [&](int i) { return i < Count - 2 || i < count; };
    float x[Count], dy[Count];
    partial whole = {-INFINITY, 0};
#pragma unroll
    for (int i = 0; i < Count; i++) {
        x[i] = exists(i) ? share.x(i) : Op::backward ? 0 : -INFINITY;
        dy[i] = exists(i) ? share.dy(i) : 0;
        whole.x = fmaxf(whole.x, x[i]);
    }
    whole.x = Op::backward ? 0 : lane_group{a.plan.lanes}.max(whole.x);
    const float shift = shift_of(a.factors, whole.x);
    with_terms<Op::backward>(a.p.finish, [&](auto terms) {
        whole.y = tree_sum<Count>([&](int i) { return terms.term(a.factors, x[i], dy[i], shift); });
    });
    whole.y = lane_group{a.plan.lanes}.sum(whole.y);
    __syncwarp(); /* results may replace what such a lane reads */
    if (!live)
        return;
    with_finish<Op::backward>(a.p.finish, [&](auto finish) {
        line_factors line = finish.of_line(a.factors, whole);
        line.shift = shift; /* the same value, which lets the compiler keep the terms */
#pragma unroll
        for (int i = 0; i < Count; i++)
            if (exists(i))
                share.put(i, finish.result(a.factors, x[i], dy[i], line));
    });
}

template <class Body>
SD_DEVICE void with_short_count(int count, Body body) {
    switch (count) {
    case 2: body(std::integral_constant<int, 2>{}); break;
    case 4: body(std::integral_constant<int, 4>{}); break;
    case 6: body(std::integral_constant<int, 6>{}); break;
    case 8: body(std::integral_constant<int, 8>{}); break;
    case 10: body(std::integral_constant<int, 10>{}); break;
    case 12: body(std::integral_constant<int, 12>{}); break;
    case 14: body(std::integral_constant<int, 14>{}); break;
    default: body(std::integral_constant<int, 16>{}); break;
    }
}

} // namespace sd

#endif
