/* Softmax over lines with any strides and options. A thread takes single elements, and neighbouring
 * lanes take neighbouring lines where that makes a warp's accesses contiguous. */
#include "cuda/softmax/line.cuh"

namespace sd {
namespace {

template <mode Mode, int Values>
__global__ void __launch_bounds__(1024)
    softmax_any_strides(const __grid_constant__ sd_softmax_args a,
                        const __grid_constant__ sd_softmax_options o) {
    const team<true, rounds_for<Mode, true>> own(a.teams, a.teams.scope, block_index(a));
    const bool live = own.line < a.p.lines.count;
    const int64_t index = live ? own.line : 0;
    const option_line line(a, o, index, line_pointers<SD_SOFTMAX_VIEWS>(a, index).at);
    const int lanes = a.teams.lanes;
    const int64_t first = static_cast<int64_t>(own.segment) * (lanes * Values) + own.lane;
    const auto left =
        static_cast<uint32_t>(live ? sd_max(sd_min(a.p.length - first, lanes * Values), 0) : 0);
    logit_share<Mode, 1, Values, true> share(
        line, first, lanes,
        bits_between(0, static_cast<int>(sd_divide(&a.per_lanes, left + lanes - 1)), Values));
    run_line<Mode>(a, line, own, share, a.phase, live);
}

template <mode Mode>
const void *kernel_for(const sd_cuda_plan &plan) {
    return with_values<Mode>(plan, [](auto values) {
        return address_of(softmax_any_strides<Mode, decltype(values)::value>);
    });
}

} // namespace
} // namespace sd

const void *sd_any_strides_kernel(const sd_softmax_problem *p, const sd_cuda_plan *plan,
                                  bool reproducible) {
    if (reproducible)
        return sd::kernel_for<sd::mode::reproducible>(*plan);
    return sd::with_mode(*p,
                         [&](auto mode) { return sd::kernel_for<decltype(mode)::value>(*plan); });
}
