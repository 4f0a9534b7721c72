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
 * threads. One that keeps 16 exps for an f32 output would spill, which delays a launch. */
template <class Op, int Registers, sd_cuda_scope Scope>
constexpr int resident_blocks =
    (Op::views - 1) * Registers * 4 / bytes_of<Op::in> <=
            (Scope == SD_SCOPE_WARP && Op::out == SOFTDOT_F32 && !Op::backward ? 8 : 16)
        ? most_blocks
        : 1;

template <class Op, int Registers, sd_cuda_scope Scope>
__global__ void __launch_bounds__(SD_THREAD_LIMIT(Op::backward, Registers),
                                  resident_blocks<Op, Registers, Scope>)
    softmax_rows(const __grid_constant__ sd_plain_rows_args a) {
    const team<false, 1> own(a.teams, Scope, blockIdx.x);
    char *row[SD_SOFTMAX_VIEWS];
#pragma unroll
    for (int v = 0; v < Op::views; v++)
        row[v] = a.p.data[v] + own.line * a.stride[v];
    packed_share<Op, Registers, false> share({a, own}, row, a.zero);
    const auto run = [&](const sd_softmax_factors &f, sd_finish finish) {
        write_share(f, finish, share, measure(own, f, finish, share));
    };
    /* Within a warp a softmax keeps its exps, and the values for a logarithm would not fit too. */
    if (Scope != SD_SCOPE_WARP || Op::backward) {
        run(a.factors, a.p.finish);
    } else if (__builtin_expect(a.p.finish == SD_FINISH_SOFTMAX, 1)) {
        run(a.factors, SD_FINISH_SOFTMAX);
    } else {
        sd_softmax_factors f = a.factors;
        f.shrink = opaque(f.shrink);
        run(f, SD_FINISH_LOG_SOFTMAX);
    }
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
