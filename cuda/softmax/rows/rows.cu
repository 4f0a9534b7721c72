/* The row kernel for aligned rows without options, with one short, straight version for each scope.
 */
#include "cuda/softmax/rows/rows.cuh"

namespace sd {
namespace {

/* Other GPUs run fewer threads on a multiprocessor, and their assembler objects to this bound. */
#if __CUDA_ARCH__ == 800 || __CUDA_ARCH__ == 900 || __CUDA_ARCH__ == 1000
constexpr int most_blocks = 2; /* of 1024 threads */
#else
constexpr int most_blocks = 1;
#endif

/* A thread with at most 16 elements can do with 32 registers, so a multiprocessor runs all its
 * threads. */
template <class Op, int Registers>
constexpr int resident_blocks = (Op::views - 1) * Registers * 4 / bytes_of<Op::in> <= 16
                                    ? most_blocks
                                    : 1;

template <class Op, int Registers, sd_cuda_scope Scope>
__global__ void __launch_bounds__(SD_THREAD_LIMIT(Op::backward, Registers),
                                  resident_blocks<Op, Registers>)
    softmax_rows(const __grid_constant__ sd_plain_rows_args a) {
    const team<false, 1> own(a.teams, Scope, blockIdx.x);
    char *row[SD_SOFTMAX_VIEWS];
#pragma unroll
    for (int v = 0; v < Op::views; v++)
        row[v] = a.p.data[v] + own.line * a.stride[v];
    packed_share<Op, Registers, false> share({a, own}, row, a.zero);
    write_share(a.factors, a.p.finish, share, measure(own, a.factors, a.p.finish, share));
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
