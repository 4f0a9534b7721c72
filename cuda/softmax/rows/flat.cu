/* The flat kernel without options. */
#include "cuda/softmax/rows/flat.cuh"

namespace sd {
namespace {

/* Rows (an inner of 1) give each lane a contiguous share, whose offsets are then constants. */
template <class Op, bool Rows>
__global__ void __launch_bounds__(256) softmax_flat(const __grid_constant__ sd_softmax_args a) {
    const flat_tile<Op::views, Op::in> tile(a, bytes_of<Op::in>, bytes_of<Op::out>);
    const int length = tile.length, inner = Rows ? 1 : a.plan.inner,
              log_lanes = a.teams.log_threads;
    const int lane = static_cast<int>(threadIdx.x) & (a.plan.lanes - 1);
    const int begin = Rows ? lane * length >> log_lanes : lane;
    const int count = Rows ? ((lane + 1) * length >> log_lanes) - begin
                           : (length - lane + a.plan.lanes - 1) >> log_lanes;
    tile.arrive();
    with_short_count(a.plan.registers, [&](auto most) {
        tile.each_line(log_lanes, [&](int line, bool live) {
            const int slab = Rows ? line : static_cast<int>(sd_divide(&a.per_thread, line));
            shared_line<Op> share;
#pragma unroll
            for (int v = 0; v < Op::views; v++) {
                share.at[v] =
                    tile.run[v] + (line + (slab * (length - 1) + begin) * inner) * Op::bytes(v);
                share.step[v] = (Rows ? 1 : inner << log_lanes) * Op::bytes(v);
            }
            finish_short_line<Op, decltype(most)::value>(a, share, count, live);
        });
    });
    __syncthreads();
    tile.write();
}

} // namespace
} // namespace sd

const void *sd_flat_kernel(const sd_softmax_problem *p, const sd_cuda_plan *plan) {
    return sd::with_operation(*p, [=](auto op) {
        using Op = decltype(op);
        return sd::address_of(plan->inner == 1 ? sd::softmax_flat<Op, true>
                                               : sd::softmax_flat<Op, false>);
    });
}
