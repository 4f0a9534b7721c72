/* Softmax over lines that run across memory. A block takes a tile of neighbouring lines, so that a
 * warp's accesses are contiguous although each line's are not. The tile's length belongs to one
 * block, to a cluster, or to as many blocks as it takes.
 *
 * A thread holds `Width` neighbouring lines. */
#ifndef SOFTDOT_CUDA_SOFTMAX_COLUMNS_COLUMNS_CUH
#define SOFTDOT_CUDA_SOFTMAX_COLUMNS_COLUMNS_CUH

#include "cuda/softmax/columns/exchange.cuh"

namespace sd {

template <class Op, int Width, int Registers>
struct column_part {
    using input = pack<Op::in, Width>;
    static constexpr int depth = Registers / input::words;
    static constexpr int inputs = Op::views - 1;

    input body[inputs][depth];
    char *out;
    int64_t out_step;
    int lanes, left;

    /* Takes the elements first, first + lanes, ... below `end`, of the lines at `start`. */
    SD_DEVICE column_part(const sd_softmax_args &a, const line_pointers<Op::views> &start,
                          int64_t first, int64_t end)
        : out(start.at[SD_OUT] + first * a.p.step[SD_OUT]),
          out_step(a.p.step[SD_OUT] * a.plan.lanes), lanes(a.plan.lanes),
          left(static_cast<int>(sd_max(end - first, 0))) {
#pragma unroll
        for (int v = 0; v < inputs; v++) {
            const char *from = start.at[SD_IN + v] + first * a.p.step[SD_IN + v];
            const int64_t step = a.p.step[SD_IN + v] * lanes;
#pragma unroll
            for (int i = 0; i < depth; i++, from += step) {
                body[v][i] = input::filled(!Op::backward);
                if (i * lanes < left)
                    body[v][i].load_ahead(from);
            }
        }
    }

    /* Finds each line's partial. With Adds, `own` comes in as the partial of earlier elements. */
    template <bool Adds>
    SD_DEVICE void measure(const sd_softmax_args &a, partial (&own)[Width]) const {
        input larger = body[0][0];
#pragma unroll
        for (int i = 1; i < depth; i++)
            larger.keep_larger(body[0][i]);
        with_terms<Op::backward>(a.p.finish, [&](auto terms) {
#pragma unroll
            for (int j = 0; j < Width; j++) {
                const float max = Op::backward ? 0 : Adds ? fmaxf(own[j].x, larger[j]) : larger[j];
                const float shift = shift_of(a.factors, max);
                const float sum = tree_sum<depth>([&](int i) {
                    return terms.term(a.factors, body[0][i][j], body[inputs - 1][i][j], shift);
                });
                own[j] = {max, Adds ? fmaf(own[j].y,
                                           weight_of<Op::backward>(a.factors, own[j].x, max), sum)
                                    : sum};
            }
        });
    }

    template <class Finish>
    SD_DEVICE void store(const sd_softmax_args &a, Finish finish, const partial (&whole)[Width]) {
        const sd_softmax_factors &f = a.factors;
        line_factors line[Width];
#pragma unroll
        for (int j = 0; j < Width; j++)
            line[j] = finish.of_line(f, whole[j]);
#pragma unroll
        for (int i = 0; i < depth; i++, out += out_step) {
            if (i * lanes >= left)
                break;
#pragma unroll
            for (int v = 0; v < inputs; v++)
                body[v][i].template forget<inputs * Registers >= 32>(a.zero);
            float value[Width];
#pragma unroll
            for (int j = 0; j < Width; j++)
                value[j] = finish.result(f, body[0][i][j], body[inputs - 1][i][j], line[j]);
            pack<Op::out, Width>::of(value).store(out);
        }
    }
};

/* A thread has `Width` lines from `column` on, and of those the elements from first + lane, every
 * plan.lanes-th below `end`. After the exchange's part, shared memory holds a row of partials for
 * each lane. */
template <class Op, int Width>
struct column_tile {
    const sd_softmax_args &a;
    int64_t first_line, first, end;
    int segment, lines, lane, column;
    bool live;

    SD_DEVICE column_tile(const sd_softmax_args &args, bool split) : a(args) {
        const block_place place(a, split);
        first_line = static_cast<int64_t>(place.tile) * a.plan.lines;
        segment = place.segment;
        lines = static_cast<int>(sd_min(a.plan.lines, a.p.lines.count - first_line));
        lane = static_cast<int>(sd_divide(&a.per_thread, threadIdx.x));
        column = static_cast<int>(threadIdx.x) * Width - lane * a.plan.lines;
        live = lane < a.plan.lanes && column < lines;
        first = segment * a.plan.span;
        end = live ? sd_min(first + a.plan.span, a.p.length) : 0;
    }

    SD_DEVICE line_pointers<Op::views> start() const {
        return {a, first_line + (live ? column : 0)};
    }

    SD_DEVICE line_exchange<Op::backward> exchange() const { return {a, segment, lines}; }

    /* Merges the lanes' partials, and calls use(line, merged, rank, lanes). */
    template <class Use>
    SD_DEVICE void across_lanes(const partial (&own)[Width], Use use) const {
        auto *of_lanes = reinterpret_cast<partial *>(dynamic_shared() + a.plan.pane.table_at);
        const int pitch = a.plan.lines | 1;
#pragma unroll
        for (int j = 0; j < Width; j++)
            if (live)
                of_lanes[lane * pitch + column + j] = own[j];
        __syncthreads();
        merge_lines<Op::backward, Width == 1 ? 2 : 4>(a.factors, of_lanes, lines, pitch,
                                                      a.plan.lanes, a.log_group_of_lanes, use);
    }

    SD_DEVICE void take_wholes(partial (&whole)[Width]) const {
#pragma unroll
        for (int j = 0; j < Width; j++)
            whole[j] = exchange().wholes()[live ? column + j : 0];
    }
};

template <class Op>
SD_DEVICE const sd_softmax_args &in_full(const sd_softmax_args &given) {
    return given;
}

/* A small call waits for each line of arguments and of code that it touches. Here the compiler sees
 * that most of either are not needed. */
template <class Op>
SD_DEVICE sd_softmax_args in_full(const sd_plain_columns_args &given) {
    sd_softmax_args a = {given.factors, given.zero};
    a.teams.per_block = given.segments, a.per_thread = given.per_thread;
    a.two_loops = true, a.per_line = {1};
    a.log_group_of_lanes = given.log_group_of_lanes;
    a.log_group_of_blocks = given.log_group_of_blocks;
    a.plan.segments = given.segments.divisor;
    a.plan.scope = given.segments.divisor > 1 ? SD_SCOPE_CLUSTER : SD_SCOPE_BLOCK;
    a.plan.lines = given.lines, a.plan.lanes = given.lanes, a.plan.span = given.span;
    a.plan.owned = given.owned, a.plan.pane.table_at = given.table_at;
    a.p.finish = SD_FINISH_SOFTMAX, a.p.length = given.length, a.p.lines.count = given.columns;
#pragma unroll
    for (int v = 0; v < Op::views; v++)
        a.p.data[v] = given.data[v], a.p.step[v] = given.step[v], a.outer_stride[v] = Op::bytes(v);
    return a;
}

/* The tile waits in the registers of one block, or of a cluster. */
template <class Op, int Width, int Registers, class Args = sd_softmax_args>
__global__ void __launch_bounds__(SD_THREAD_LIMIT(Op::backward, Registers))
    softmax_columns(const __grid_constant__ Args given) {
    const sd_softmax_args &a = in_full<Op>(given);
    const column_tile<Op, Width> tile(a, false);
    column_part<Op, Width, Registers> part(a, tile.start(), tile.first + tile.lane, tile.end);
    tile.exchange().open();
    partial own[Width];
    part.template measure<false>(a, own);
    if (a.plan.lanes > 1 || a.plan.scope != SD_SCOPE_BLOCK) {
        tile.exchange().begin();
        tile.across_lanes(own, [&](int line, partial merged, int rank, int lanes) {
            tile.exchange().offer(line, merged, rank, lanes);
        });
        tile.exchange().conclude();
        tile.take_wholes(own);
    }
    with_finish<Op::backward>(a.p.finish, [&](auto finish) { part.store(a, finish, own); });
}

/* The tile passes through the registers twice. */
template <class Op, int Width>
__global__ void __launch_bounds__(1024)
    softmax_columns_split(const __grid_constant__ sd_softmax_args a) {
    using part_type = column_part<Op, Width, SD_SPLIT_REGISTERS>;
    const column_tile<Op, Width> tile(a, true);
    const auto start = tile.start();
    partial own[Width];
    if (a.phase == SD_PHASE_MEASURE) {
        let_next_kernel_start();
#pragma unroll
        for (partial &nothing : own)
            nothing = {-INFINITY, 0};
        for (int64_t first = tile.first; first < tile.end; first += a.plan.depth)
            part_type(a, start, first + tile.lane, sd_min(first + a.plan.depth, tile.end))
                .template measure<true>(a, own);
        tile.across_lanes(own, [&](int line, partial merged, int rank, int) {
            if (rank == 0)
                tile.exchange().publish(tile.first_line + line, merged);
        });
        return;
    }
    /* The loads are on their way while the kernels before this one end. */
    part_type part(a, start, tile.first + tile.lane, tile.end);
    tile.exchange().collect(tile.first_line);
    tile.take_wholes(own);
    with_finish<Op::backward>(a.p.finish, [&](auto finish) { part.store(a, finish, own); });
}

/* Going backward a thread holds two inputs, and the largest size does not exist. */
template <int Width, int Smallest>
const void *columns_kernel(const sd_softmax_problem &p, const sd_cuda_plan &plan) {
    return with_operation(p, [&](auto op) {
        using Op = decltype(op);
        constexpr int most = Op::backward ? 16 : 32;
        if (plan.scope == SD_SCOPE_SPLIT)
            return address_of(softmax_columns_split<Op, Width>);
        if constexpr (!Op::backward && Op::in == Op::out) {
            using Args = sd_plain_columns_args;
            if (plan.plain)
                return address_of(plan.registers == Smallest
                                      ? softmax_columns<Op, Width, Smallest, Args>
                                  : plan.registers == 16 ? softmax_columns<Op, Width, 16, Args>
                                                         : softmax_columns<Op, Width, most, Args>);
        }
        return address_of(plan.registers == Smallest ? softmax_columns<Op, Width, Smallest>
                          : plan.registers == 16     ? softmax_columns<Op, Width, 16>
                                                     : softmax_columns<Op, Width, most>);
    });
}

} // namespace sd

#endif
