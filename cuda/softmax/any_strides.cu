/* Softmax over lines with any strides and options. A thread takes single elements, and neighbouring
 * lanes take neighbouring lines where that makes a warp's accesses contiguous. */
#include "cuda/softmax/line.cuh"

namespace sd {
namespace {

template <mode Mode, int Values, bool Bare>
__global__ void __launch_bounds__(1024)
    softmax_any_strides(const __grid_constant__ sd_softmax_args a,
                        const __grid_constant__ sd_softmax_options o) {
    const int lanes = a.teams.lanes;
    const line_block<Mode, true> block(a, o, Bare ? blockIdx.x : block_index(a));
    const int64_t after =
        a.p.length - int64_t{block.team.segment} * (lanes * Values) - block.team.lane;
    const auto left = static_cast<uint32_t>(
        block.team.line < a.p.lines.count ? sd_max(sd_min(after, lanes * Values), 0) : 0);
    const uint32_t present =
        bits_between(0, static_cast<int>(sd_divide(&a.per_lanes, left + lanes - 1)), Values);
    block.template run<Bare>(
        lanes * Values, [](const sd_line_record &) {},
        [&](const option_line &line) {
            return logit_share<Mode, 1, Values, true>(line, block.team.lane, lanes, present);
        });
}

template <mode Mode, bool Bare = false>
const void *kernel_for(const sd_cuda_plan &plan) {
    return with_values<Mode>(plan, [](auto values) {
        return address_of(softmax_any_strides<Mode, decltype(values)::value, Bare>);
    });
}

} // namespace
} // namespace sd

const void *sd_any_strides_kernel(const sd_softmax_problem *p, const sd_cuda_plan *plan,
                                  bool reproducible, bool bare) {
    if (reproducible)
        return bare ? sd::kernel_for<sd::mode::reproducible, true>(*plan)
                    : sd::kernel_for<sd::mode::reproducible>(*plan);
    return sd::with_mode(*p,
                         [&](auto mode) { return sd::kernel_for<decltype(mode)::value>(*plan); });
}
