/* The row kernel for any contiguous rows whose elements have no options, in any scope. */
#include "cuda/softmax/rows/rows.cuh"

namespace sd {
namespace {

template <class Op, int Registers>
__global__ void __launch_bounds__(SD_THREAD_LIMIT(Op::backward, Registers))
    softmax_ragged(const __grid_constant__ sd_softmax_args a) {
    if (a.phase == SD_PHASE_MEASURE)
        let_next_kernel_start();
    __builtin_assume(a.teams.scope != SD_SCOPE_WARP);
    const team<false, 1> own(a.teams, a.teams.scope, block_index(a));
    const line_pointers<Op::views> row(a, own.line);
    packed_share<Op, Registers, true> share({a, own, true, row.at[SD_OUT], a.p.length, a.plan.skew},
                                            row.at, a.zero);

    partial whole;
    partial *partials = static_cast<partial *>(a.partials.data) + own.line * a.partials.line_stride;
    if (__builtin_expect(a.phase != SD_PHASE_FINISH, 1)) {
        whole = measure(own, a.factors, a.p.finish, share);
    } else {
        wait_for_previous_kernel();
        whole = merge<Op::backward, 4>(a.factors, partials, 1, a.partials.count, SD_WARP);
    }
    if (a.phase != SD_PHASE_MEASURE)
        write_share(a.factors, a.p.finish, share, whole);
    else if (threadIdx.x == 0)
        partials[own.segment] = whole;
}

/* The gradient of logsumexp, and so of a plain loss, is a softmax times a factor for each row. */
template <class Op>
__global__ void __launch_bounds__(SD_THREAD_LIMIT(false, 32))
    softmax_ragged_with_factor(const __grid_constant__ sd_softmax_args a,
                               const __grid_constant__ sd_softmax_options o) {
    __builtin_assume(a.teams.scope != SD_SCOPE_WARP);
    const team<false, 1> own(a.teams, a.teams.scope, blockIdx.x);
    const line_pointers<Op::views> row(a, own.line);
    packed_share<Op, 32, true> share({a, own, true, row.at[SD_OUT], a.p.length, a.plan.skew},
                                     row.at, a.zero);
    const sd_line line = {&a.p, &o, own.line};
    const auto factor = static_cast<float>(sd_line_value(&line, SD_UPSTREAM) * a.p.scale);
    const partial whole = measure(own, a.factors, SD_FINISH_SOFTMAX, share);
    line_factors last = forward_finish<false>::of_line(a.factors, whole);
    last.last *= factor;
    share.store(
        [&](float x, float) { return forward_finish<false>::result(a.factors, x, 0, last); });
    if (threadIdx.x == 0 && own.segment == 0 && sd_has(&o, SD_STATISTICS))
        sd_statistics_of(&line)->totals = {whole.x, whole.y};
}

/* Short rows cannot spread the cost of all that generality. */
template <class Op, int Registers>
__global__ void __launch_bounds__(SD_THREAD_LIMIT(Op::backward, Registers))
    softmax_ragged_in_warp(const __grid_constant__ sd_softmax_args a) {
    const team<false, 1> own(a.teams, SD_SCOPE_WARP, blockIdx.x);
    const bool live = own.line < a.p.lines.count;
    const line_pointers<Op::views> row(a, live ? own.line : 0);
    packed_share<Op, Registers, true> share(
        {a, own, live, row.at[SD_OUT], static_cast<int>(a.p.length), 0}, row.at, a.zero);
    write_share(a.factors, a.p.finish, share, measure(own, a.factors, a.p.finish, share));
}

template <class Op, int Registers>
const void *ragged_kernel(sd_cuda_scope scope) {
    return address_of(scope == SD_SCOPE_WARP ? softmax_ragged_in_warp<Op, Registers>
                                             : softmax_ragged<Op, Registers>);
}

} // namespace
} // namespace sd

const void *sd_ragged_kernel(const sd_softmax_problem *p, const sd_cuda_plan *plan) {
    return sd::with_operation(*p, [=](auto op) {
        using Op = decltype(op);
        if constexpr (!Op::backward)
            if (p->finish == SD_FINISH_LOGSUMEXP_GRADIENT)
                return sd::address_of(sd::softmax_ragged_with_factor<Op>);
        return plan->registers == 8    ? sd::ragged_kernel<Op, 8>(plan->scope)
               : plan->registers == 16 ? sd::ragged_kernel<Op, 16>(plan->scope)
                                       : sd::ragged_kernel<Op, 32>(plan->scope);
    });
}
