/* Softmax over lines with any strides and options. A thread takes single elements, and neighbouring
 * lanes take neighbouring lines where that makes a warp's accesses contiguous. */
#include "cuda/softmax/line.cuh"

namespace sd {
namespace {

template <mode Mode, int Values>
__global__ void __launch_bounds__(1024)
    softmax_any_strides(const __grid_constant__ sd_softmax_args a,
                        const __grid_constant__ sd_softmax_options o) {
    const int lanes = a.teams.lanes;
    const line_block<Mode, true> block(a, o, lanes * Values);
    const int64_t after = a.p.length - block.base - block.team.lane;
    const auto left = static_cast<uint32_t>(
        block.team.line < a.p.lines.count ? sd_max(sd_min(after, lanes * Values), 0) : 0);
    logit_share<Mode, 1, Values, true> share(
        block.line, block.team.lane, lanes,
        bits_between(0, static_cast<int>(sd_divide(&a.per_lanes, left + lanes - 1)), Values));
    block.run(share);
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
