/* Softmax over short lines that run across memory, at any alignment. A block takes a wide strip of
 * them through shared memory, and a few lanes take each line. */
#include "cuda/softmax/short_line.cuh"

namespace sd {
namespace {

/* Neighbouring lines of one slab, laid out in shared memory as a.staging says. */
template <class Op>
struct strip {
    const sd_softmax_args &a;
    int64_t first; /* within the slab */
    int lines, rows;
    line_pointers<Op::views> global;

    SD_DEVICE strip(const sd_softmax_args &args, unsigned slab)
        : a(args),
          first(static_cast<int64_t>(blockIdx.x - slab * a.per_slab.divisor) * a.plan.lines),
          lines(static_cast<int>(sd_min(a.plan.lines, a.slab_lines - first))),
          rows(static_cast<int>(a.p.length)), global(a, slab * a.slab_lines + first) {}

    SD_DEVICE void fetch(int view) const {
        const int bytes = lines * Op::bytes(view);
        const bool whole_pieces =
            (first > 0 && first + lines + 8 <= a.slab_lines) ||
            within_dense(a, view, global.at[view] - 16, (rows - 1) * a.p.step[view] + bytes + 32);
        each_row(view, [&](copiers t, char *to, const char *from) {
#pragma unroll 1
            for (int at = 16 * t.rank - past_piece(from); at < bytes; at += 16 * t.size)
                if (__builtin_expect(whole_pieces || (at >= 0 && at + 16 <= bytes), 1))
                    copy_16_async(to + at, from + at);
                else
                    fetch_part<Op::in>(to + at, from + at, max(-at, 0), min(bytes - at, 16));
        });
    }

    SD_DEVICE void write() const {
        each_row(SD_OUT, [&](copiers t, const char *from, char *to) {
            const int head = -past_piece(to) & 15;
            const unaligned_reader<Op::out> reader(from + head);
            cover<bytes_of<Op::out>>(
                t, to, lines * bytes_of<Op::out>,
                [&](int at) { reader.at(at - head).store(to + at); },
                [&](int at) { copy_element<Op::out>(to + at, from + at); });
        });
    }

    /* The elements lane, lane + lanes, ... of a line. */
    SD_DEVICE shared_line<Op> share(int line, int lane, int lanes) const {
        shared_line<Op> own;
#pragma unroll
        for (int v = 0; v < Op::views; v++) {
            own.at[v] = shared(v) + line * Op::bytes(v) + lane * pitch(v);
            own.step[v] = lanes * pitch(v);
        }
        return own;
    }

  private:
    /* Unless it is wider, the output takes the place of the first input. */
    static constexpr SD_DEVICE int home(int view) {
        return view == SD_OUT && Op::in == Op::out ? SD_IN : view;
    }

    SD_DEVICE char *shared(int view) const {
        return mirror(a.staging.offset[home(view)], global.at[home(view)]);
    }

    SD_DEVICE int pitch(int view) const {
        return a.staging.pitch[home(view)];
    }

    /* Calls visit(team, shared row, global row). Many rows go a warp to each. */
    template <class Visit>
    SD_DEVICE void each_row(int view, Visit visit) const {
        const copiers block = whole_block();
        const bool by_warps = rows >= 7;
        const copiers own = by_warps ? copiers{block.rank % SD_WARP, SD_WARP} : block;
        const int teams = by_warps ? block.size / SD_WARP : 1;
        int row = by_warps ? block.rank / SD_WARP : 0;
        char *mirrored = shared(view) + row * pitch(view),
             *start = global.at[view] + row * a.p.step[view];
#pragma unroll 1
        for (; row < rows;
             row += teams, mirrored += teams * pitch(view), start += teams * a.p.step[view])
            visit(own, mirrored, start);
    }
};

template <class Op>
__global__ void __launch_bounds__(256, 4)
    softmax_strips(const __grid_constant__ sd_softmax_args a) {
    const strip<Op> tile(a, sd_divide(&a.per_slab, blockIdx.x));
#pragma unroll
    for (int v = SD_IN; v < Op::views; v++)
        tile.fetch(v);
    wait_for_copies();
    __syncthreads();

    const int thread = static_cast<int>(threadIdx.x), log_lanes = 31 - __clz(a.plan.lanes);
    const int lane = thread & (a.plan.lanes - 1);
    const int count = (tile.rows - lane + a.plan.lanes - 1) >> log_lanes;
    with_short_count(a.plan.registers, [&](auto most) {
#pragma unroll 1
        for (int first = (thread & -SD_WARP) >> log_lanes; first < tile.lines;
             first += static_cast<int>(blockDim.x) >> log_lanes) {
            const int line = first + (thread % SD_WARP >> log_lanes);
            finish_short_line<Op, decltype(most)::value>(
                a, tile.share(min(line, tile.lines - 1), lane, a.plan.lanes), count,
                line < tile.lines);
        }
    });
    __syncthreads();
    tile.write();
}

} // namespace
} // namespace sd

const void *sd_strips_kernel(const sd_softmax_problem *p) {
    return sd::with_operation(
        *p, [](auto op) { return sd::address_of(sd::softmax_strips<decltype(op)>); });
}
