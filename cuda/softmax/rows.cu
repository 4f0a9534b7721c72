/* The row kernel for aligned rows, with one short, straight version for each scope. */
#include "cuda/softmax/rows.cuh"

namespace sd {
namespace {

template <class Op, int Registers, sd_cuda_scope Scope>
__global__ void __launch_bounds__(SD_THREAD_LIMIT(Op::backward, Registers))
    softmax_rows(const __grid_constant__ sd_plain_rows_args a) {
    const row_thread<sd_plain_rows_args> own(a, Scope, blockIdx.x);
    row_part<Op, Registers, false> part(a, own.row, own.segment, own.lane);
    part.load();
    own.store(part, own.measure(part));
}

/* No plan gives part of a warp 32 registers. */
template <class Op, sd_cuda_scope Scope>
const void *rows_kernel(int registers) {
    constexpr int most = Scope == SD_SCOPE_WARP ? 16 : 32;
    return address_of(registers == 8    ? softmax_rows<Op, 8, Scope>
                      : registers == 16 ? softmax_rows<Op, 16, Scope>
                                        : softmax_rows<Op, most, Scope>);
}

} // namespace
} // namespace sd

const void *sd_rows_kernel(const sd_softmax_problem *p, const sd_cuda_plan *plan) {
    return sd::with_operation(*p, [=](auto op) {
        using Op = decltype(op);
        switch (plan->scope) {
        case SD_SCOPE_WARP: return sd::rows_kernel<Op, SD_SCOPE_WARP>(plan->registers);
        case SD_SCOPE_BLOCK: return sd::rows_kernel<Op, SD_SCOPE_BLOCK>(plan->registers);
        default: return sd::rows_kernel<Op, SD_SCOPE_CLUSTER>(plan->registers);
        }
    });
}
