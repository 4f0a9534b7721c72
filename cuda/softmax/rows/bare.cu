/* The row kernel for calls that are reproducible or causal, and have no other option. */
#include "cuda/softmax/rows/options.cuh"

namespace sd {
namespace {

template <mode Mode, int Values, bool Ragged>
const void *of_type(softdot_dtype type) {
    return address_of(
        type == SOFTDOT_F32
            ? softmax_rows_options<Mode, 4, Values, Ragged, main_types::floats, true>
            : softmax_rows_options<Mode, 8, Values, Ragged, main_types::halves, true>);
}

template <mode Mode>
const void *bare_kernel(const sd_softmax_problem &p, const sd_cuda_plan &plan) {
    return with_values<Mode>(plan, [&](auto values) {
        constexpr int Values = decltype(values)::value;
        return plan.kernel == SD_CUDA_SOFTMAX_RAGGED ? of_type<Mode, Values, true>(p.in_type)
                                                     : of_type<Mode, Values, false>(p.in_type);
    });
}

} // namespace
} // namespace sd

const void *sd_bare_kernel(const sd_softmax_problem *p, const sd_cuda_plan *plan,
                           bool reproducible) {
    return reproducible ? sd::bare_kernel<sd::mode::reproducible>(*p, *plan)
                        : sd::bare_kernel<sd::mode::forward>(*p, *plan);
}
