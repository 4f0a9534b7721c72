/* Softmax over lines that run across memory. A block takes a tile of neighbouring lines, so that a
 * warp's accesses are contiguous although each line's are not. The tile's length belongs to one
 * block, to a cluster, or to as many blocks as it takes.
 *
 * A thread holds `Width` neighbouring lines. With a width of 1 any strides will do. */
#ifndef SOFTDOT_CUDA_SOFTMAX_COLUMNS_CUH
#define SOFTDOT_CUDA_SOFTMAX_COLUMNS_CUH

#include "cuda/softmax/math.cuh"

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
                    body[v][i].load(from);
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
        with_constant(Op::backward && a.p.log, [&](auto log) {
#pragma unroll
            for (int j = 0; j < Width; j++) {
                const float max = Op::backward ? 0 : Adds ? fmaxf(own[j].x, larger[j]) : larger[j];
                const float shift = Op::shift_of(a.factors, max);
                const float sum = tree_sum<depth>([&](int i) {
                    return Op::template term<decltype(log)::value>(a.factors, body[0][i][j],
                                                                   body[inputs - 1][i][j], shift);
                });
                own[j] = {max, Adds ? fmaf(own[j].y,
                                           weight_of<Op::backward>(a.factors, own[j].x, max), sum)
                                    : sum};
            }
        });
    }

    template <bool Log>
    SD_DEVICE void store(const sd_softmax_factors &f, const finish (&line)[Width]) {
#pragma unroll
        for (int i = 0; i < depth; i++, out += out_step) {
            if (i * lanes >= left)
                break;
#pragma unroll
            for (int v = 0; v < inputs; v++)
                body[v][i].forget();
            float value[Width];
#pragma unroll
            for (int j = 0; j < Width; j++)
                value[j] =
                    Op::template result<Log>(f, body[0][i][j], body[inputs - 1][i][j], line[j]);
            pack<Op::out, Width>::of(value).store(out);
        }
    }
};

/* Gives each of the tile's `lines` lines to a group of lanes, which merges its `count` partials,
 * found at parts[line * line_stride + i * part_stride], and calls use(line, merged, lane, lanes).
 */
template <bool Backward, class Use>
SD_DEVICE void merge_lines(const sd_softmax_args &a, const partial *parts, int lines,
                           int line_stride, int part_stride, int count, Use use) {
    const int threads = static_cast<int>(blockDim.x), thread = static_cast<int>(threadIdx.x);
    /* As many lanes as the threads allow, while each still has a few partials to take. */
    const int log_lanes = max(
        min(min(5, 32 - __clz((count - 1) / 4)), __clz(a.plan.lines - 1) - __clz(threads) - 1), 0);
#pragma unroll 1
    for (int first = 0; first < lines; first += threads >> log_lanes) {
        const int line = first + (thread >> log_lanes), lanes = 1 << log_lanes;
        const partial merged =
            merge<Backward>(a.factors, parts + (line < lines ? line * line_stride : 0), part_stride,
                            line < lines ? count : 0, lanes);
        if (line < lines)
            use(line, merged, thread & (lanes - 1), lanes);
    }
}

/* A block's place in the problem, and a thread's in the block. Shared memory holds
 * wholes[pitch], then of_lanes[lanes][pitch], then for a cluster of_blocks[segments][pitch]. */
template <class Op, int Width>
struct column_tile {
    const sd_softmax_args &a;
    int64_t first_line, first, end; /* this thread's elements start at `first` */
    int segment, lines, lane, column, pitch;
    bool live;

    /* Blocks that run together read neighbouring tiles, and so share pages of memory. */
    SD_DEVICE column_tile(const sd_softmax_args &args, bool segments_together) : a(args) {
        const unsigned block = segments_together ? blockIdx.x : block_index(a);
        const unsigned quotient = divide(a.per_block, block),
                       rest = block - quotient * a.per_block.divisor;
        first_line = static_cast<int64_t>(segments_together ? quotient : rest) * a.plan.lines;
        segment = static_cast<int>(segments_together ? rest : quotient);
        lines = static_cast<int>(sd_min(a.plan.lines, a.p.lines.count - first_line));
        lane = static_cast<int>(divide(a.per_thread, threadIdx.x));
        column = static_cast<int>(threadIdx.x) * Width - lane * a.plan.lines;
        pitch = a.plan.lines | 1;
        live = lane < a.plan.lanes && column < lines;
        first = segment * a.plan.span + lane;
        end = live ? sd_min((segment + 1) * a.plan.span, a.p.length) : 0;
    }

    SD_DEVICE line_pointers<Op::views> start() const {
        return {a, first_line + (live ? column : 0)};
    }

    static SD_DEVICE partial *shared() {
        extern __shared__ partial column_shared[];
        return column_shared;
    }

    SD_DEVICE partial *of_lanes() const { return shared() + pitch; }
    SD_DEVICE partial *of_blocks() const { return of_lanes() + a.plan.lanes * pitch; }

    SD_DEVICE void share(const partial (&own)[Width]) const {
#pragma unroll
        for (int j = 0; j < Width; j++)
            if (live)
                of_lanes()[lane * pitch + column + j] = own[j];
        __syncthreads();
    }

    /* Merges each line's partials, and gives every thread the results for its lines. */
    SD_DEVICE void conclude(const partial *parts, int line_stride, int part_stride, int count,
                            partial (&line)[Width]) const {
        merge_lines<Op::backward>(a, parts, lines, line_stride, part_stride, count,
                                  [&](int index, partial whole, int rank, int) {
                                      if (rank == 0)
                                          shared()[index] = whole;
                                  });
        __syncthreads();
#pragma unroll
        for (int j = 0; j < Width; j++)
            line[j] = shared()[live ? column + j : 0];
    }
};

template <class Op, bool Log, int Width>
SD_DEVICE void finishes_of(const sd_softmax_args &a, const partial (&whole)[Width],
                           finish (&line)[Width]) {
#pragma unroll
    for (int j = 0; j < Width; j++)
        line[j] = Op::template finish_of<Log>(a.factors, whole[j]);
}

/* The tile waits in the registers of one block, or of a cluster. */
template <class Op, int Width, int Registers>
__global__ void __launch_bounds__(Op::max_threads(Registers))
    softmax_columns(const __grid_constant__ sd_softmax_args a) {
    __shared__ mailbox mail;
    const column_tile<Op, Width> tile(a, true);
    const int segments = static_cast<int>(a.plan.segments);
    if (segments > 1)
        mail.open(tile.lines * segments);
    column_part<Op, Width, Registers> part(a, tile.start(), tile.first, tile.end);
    partial own[Width];
    part.template measure<false>(a, own);

    if (a.plan.lanes > 1 || segments > 1) {
        tile.share(own);
        if (segments > 1) {
            mailbox::wait_for_peers();
            merge_lines<Op::backward>(a, tile.of_lanes(), tile.lines, 1, tile.pitch, a.plan.lanes,
                                      [&](int index, partial merged, int rank, int lanes) {
                                          for (; rank < segments; rank += lanes)
                                              mail.send(tile.of_blocks() +
                                                            tile.segment * tile.pitch + index,
                                                        rank, merged);
                                      });
            mail.wait_for_all();
        }
        tile.conclude(segments > 1 ? tile.of_blocks() : tile.of_lanes(), 1, tile.pitch,
                      segments > 1 ? segments : a.plan.lanes, own);
    }
    with_constant(a.p.log, [&](auto log) {
        constexpr bool Log = decltype(log)::value;
        finish line[Width];
        finishes_of<Op, Log>(a, own, line);
        part.template store<Log>(a.factors, line);
    });
}

/* The tile passes through the registers twice, in rounds, with no barrier between them. */
template <class Op, int Width>
__global__ void __launch_bounds__(1024)
    softmax_columns_split(const __grid_constant__ sd_softmax_args a) {
    using part_type = column_part<Op, Width, SD_SPLIT_REGISTERS>;
    const column_tile<Op, Width> tile(a, false);
    const auto start = tile.start();
    const int count = static_cast<int>(a.partial_count), round = part_type::depth * a.plan.lanes;
    partial *partials = static_cast<partial *>(a.partials) + tile.first_line * count;

    if (a.phase == SD_PHASE_MEASURE) {
        let_next_kernel_start();
        partial own[Width];
#pragma unroll
        for (partial &nothing : own)
            nothing = {-INFINITY, 0};
        for (int64_t first = tile.first; first < tile.end; first += round)
            part_type(a, start, first, tile.end).template measure<true>(a, own);
        tile.share(own);
        merge_lines<Op::backward>(a, tile.of_lanes(), tile.lines, 1, tile.pitch, a.plan.lanes,
                                  [&](int index, partial merged, int rank, int) {
                                      if (rank == 0)
                                          partials[index * count + tile.segment] = merged;
                                  });
        return;
    }
    /* The first round is on its way while the kernels before this one end. */
    part_type part(a, start, tile.first, tile.end);
    partial whole[Width];
    wait_for_previous_kernel();
    tile.conclude(partials, count, 1, count, whole);
    with_constant(a.p.log, [&](auto log) {
        constexpr bool Log = decltype(log)::value;
        finish line[Width];
        finishes_of<Op, Log>(a, whole, line);
        for (int64_t first = tile.first + round;; first += round) {
            part.template store<Log>(a.factors, line);
            if (first >= tile.end)
                break;
            part = part_type(a, start, first, tile.end);
        }
    });
}

/* Going backward a thread holds two inputs, and the largest size does not exist. */
template <int Width, int Smallest>
const void *columns_kernel(const sd_softmax_problem &p, const sd_cuda_plan &plan) {
    return with_operation(p, [&](auto op) {
        using Op = decltype(op);
        return address_of(plan.scope == SD_SCOPE_SPLIT ? softmax_columns_split<Op, Width>
                          : plan.registers == Smallest ? softmax_columns<Op, Width, Smallest>
                          : plan.registers == 16       ? softmax_columns<Op, Width, 16>
                                                       : softmax_columns < Op,
                          Width, Op::backward ? 16 : 32 >);
    });
}

} // namespace sd

#endif
