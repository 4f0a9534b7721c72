/* Short versions of the row kernel with options, for a softmax or its logarithm whose 16-bit rows
 * each fit a block. They take every logit option.
 *
 * Such a row leaves a warp time for about 600 instructions, and the general version spends that
 * many on choices which these calls never make. Here the compiler sees most of them made. Each
 * thread also works out its line's record, in registers and after its loads have started. */
#include "cuda/softmax/rows/options.cuh"

namespace sd {
namespace {

constexpr int width = 8;

/* A call, cut down to one of its lines. */
struct lone_line {
    sd_softmax_problem p;
    sd_softmax_options o;
    sd_line_record record;

    SD_DEVICE lone_line(const sd_softmax_args &a, const sd_softmax_options &all, int64_t index)
        : p(a.p), o(all) {
        const line_place place(a, index);
        record = place.record(0);
        p.finish = p.finish == SD_FINISH_SOFTMAX ? SD_FINISH_SOFTMAX : SD_FINISH_LOG_SOFTMAX;
        p.out_type = p.in_type = p.in_type == SOFTDOT_F16 ? SOFTDOT_F16 : SOFTDOT_BF16;
        p.step[SD_OUT] = p.step[SD_IN] = 2;
        p.lines.rank = 1;
        o.stage = SD_WHOLE_LINES, o.present &= SD_SHORT_VIEWS;
        static_assert(SD_SHORT_VIEWS >> SD_LOGSUMEXP == 1, "this loop must reach every view");
#pragma unroll
        for (int v = 0; v <= SD_LOGSUMEXP; v++)
            o.view[v].data += place.offset(all.view[v]);
        record.start[SD_BIAS] = o.view[SD_BIAS].data, record.start[SD_MASK] = o.view[SD_MASK].data;
        if (o.causal)
            place.set_kept_by(all, 0, record);
    }
};

/* As many as spill next to nothing. The rows of a warp differ, so their records take more
 * registers than a block's. */
template <sd_cuda_scope Scope, int Values, int Edges>
constexpr int resident_blocks = Scope == SD_SCOPE_BLOCK
                                    ? 4 + (Values == SD_FEWER_VALUES)
                                    : 7 + (Values == SD_FEWER_VALUES && Edges == 0);

/* A thread has `Edges` elements from the ends of its row. */
template <sd_cuda_scope Scope, int Values, int Edges>
__global__ void __launch_bounds__(SD_SHORT_THREADS(Scope), resident_blocks<Scope, Values, Edges>)
    softmax_rows_short(const __grid_constant__ sd_softmax_args a,
                       const __grid_constant__ sd_softmax_options o) {
    const option_team<mode::forward, false> team(a.teams, Scope, blockIdx.x);
    lone_line own(a, o, team.line);
    own.record.live |= Scope == SD_SCOPE_BLOCK;
    const option_line line = {&own.p, &own.o, own.record, true};
    const option_row<mode::forward, width, Edges != 0, main_types::halves> row(a, team, line, 0);
    auto share = [&] {
        auto body = row.template body<Values>();
        using single = decltype(row.edge(0));
        if constexpr (Edges == 0)
            return body;
        else if constexpr (Edges == 2)
            return ragged_share<decltype(body), single, 2>{body, {row.edge(0), row.edge(1)}};
        else
            return ragged_share<decltype(body), single, 1>{body, {row.either_edge(0)}};
    }();
    share.fetch(own.record.at);
    const sd_line scalar = line.scalar();
    read_inputs(a, scalar, own.record);
    run_line<mode::forward>(a, line, team, share, SD_PHASE_ALL);
    if (sd_has(&own.o, SD_LOGSUMEXP) && team.lane == 0 && own.record.live)
        sd_close_with(&scalar, &own.record.inputs, own.record.totals, true, false);
}

template <sd_cuda_scope Scope, int Values>
const void *short_kernel(const sd_cuda_plan &plan) {
    if (plan.kernel == SD_CUDA_SOFTMAX_ROWS)
        return address_of(softmax_rows_short<Scope, Values, 0>);
    if constexpr (Scope == SD_SCOPE_WARP)
        if (plan.lanes < 2 * width)
            return address_of(softmax_rows_short<Scope, Values, 2>);
    return address_of(softmax_rows_short<Scope, Values, 1>);
}

template <sd_cuda_scope Scope>
const void *short_kernel(const sd_cuda_plan &plan) {
    return plan.registers == SD_FEWER_VALUES ? short_kernel<Scope, SD_FEWER_VALUES>(plan)
                                             : short_kernel<Scope, SD_MANY_VALUES(false)>(plan);
}

} // namespace
} // namespace sd

const void *sd_short_rows_kernel(const sd_cuda_plan *plan) {
    return plan->scope == SD_SCOPE_WARP ? sd::short_kernel<SD_SCOPE_WARP>(*plan)
                                        : sd::short_kernel<SD_SCOPE_BLOCK>(*plan);
}
