/* The row kernel for any contiguous rows, in any scope. */
#include "cuda/softmax/rows.cuh"

namespace sd {
namespace {

template <class Op, int Registers>
__global__ void __launch_bounds__(SD_THREAD_LIMIT(Op::backward, Registers))
    softmax_ragged(const __grid_constant__ sd_softmax_args a) {
    if (a.phase == SD_PHASE_MEASURE)
        let_next_kernel_start();
    const row_thread<sd_softmax_args> own(a, a.plan.scope, block_index(a));
    row_part<Op, Registers, true> part(a, own.row, own.segment, own.lane, a.p.length, a.plan.skew);
    part.load();

    partial whole;
    partial *partials = static_cast<partial *>(a.partials.data) + own.row * a.partials.line_stride;
    if (__builtin_expect(a.phase != SD_PHASE_FINISH, 1)) {
        whole = own.measure(part);
    } else {
        wait_for_previous_kernel();
        whole = merge<Op::backward, 4>(a.factors, partials, 1, a.partials.count, SD_WARP);
    }
    if (a.phase != SD_PHASE_MEASURE)
        own.store(part, whole);
    else if (threadIdx.x == 0)
        partials[own.segment] = whole;
}

/* Short rows cannot spread the cost of all that generality. */
template <class Op, int Registers>
__global__ void __launch_bounds__(SD_THREAD_LIMIT(Op::backward, Registers))
    softmax_ragged_in_warp(const __grid_constant__ sd_softmax_args a) {
    const row_thread<sd_softmax_args> own(a, SD_SCOPE_WARP, blockIdx.x);
    row_part<Op, Registers, true> part(a, own.row, 0, own.lane, static_cast<int>(a.p.length), 0);
    part.load();
    own.store(part, own.measure(part));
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
        return plan->registers == 8    ? sd::ragged_kernel<Op, 8>(plan->scope)
               : plan->registers == 16 ? sd::ragged_kernel<Op, 16>(plan->scope)
                                       : sd::ragged_kernel<Op, 32>(plan->scope);
    });
}
