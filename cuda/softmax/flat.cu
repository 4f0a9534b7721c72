/* Softmax over short lines of a dense [outer][length][inner] tensor. A block's lines are one run of
 * memory, which moves to and from shared memory in aligned 16-byte pieces whatever the lines' own
 * length and alignment. A few lanes then take each line. */
#include "cuda/softmax/math.cuh"

namespace sd {
namespace {

/* A run's copy in shared memory keeps its offset from a 16-byte boundary. */
SD_DEVICE char *mirror(char *shared, const char *global) {
    return shared + reinterpret_cast<uintptr_t>(global) % 16;
}

/* Calls piece(offset) for each aligned 16 bytes of a run, and element(offset) for the rest. */
template <int Bytes, class Piece, class Element>
SD_DEVICE void cover(const char *global, int bytes, Piece piece, Element element) {
    const int thread = static_cast<int>(threadIdx.x);
    const int head = min(static_cast<int>(-reinterpret_cast<uintptr_t>(global) % 16), bytes);
    const int tail = head + (bytes - head) / 16 * 16;
#pragma unroll 2
    for (int offset = head + 16 * thread; offset < tail;
         offset += 16 * static_cast<int>(blockDim.x))
        piece(offset);
    if (thread * Bytes < head)
        element(thread * Bytes);
    if (tail + thread * Bytes < bytes)
        element(tail + thread * Bytes);
}

template <class Op>
struct staged {
    char *at[SD_SOFTMAX_VIEWS];

    SD_DEVICE float get(int view, int index) const {
        pack<Op::in, 1> element;
        element.load(at[view] + index * bytes_of<Op::in>);
        return element[0];
    }
};

/* A lane's share of a line: `count` elements from `first`, `step` apart. Only the last two of Count
 * may be missing. A lane with no line repeats another's work, and stores nothing. */
template <class Op, int Count>
SD_DEVICE void finish_line(const sd_softmax_args &a, const staged<Op> &tile, int first, int step,
                           int count, bool live) {
    const auto exists = [&](int i) { return i < Count - 2 || i < count; };
    float x[Count], dy[Count];
    partial whole = {-INFINITY, 0};
#pragma unroll
    for (int i = 0; i < Count; i++) {
        x[i] = exists(i) ? tile.get(SD_IN, first + i * step) : Op::backward ? 0 : -INFINITY;
        dy[i] = Op::backward && exists(i) ? tile.get(SD_GRAD, first + i * step) : 0;
        whole.x = fmaxf(whole.x, x[i]);
    }
    whole.x = Op::backward ? 0 : group_max(whole.x, a.plan.lanes);
    const float shift = Op::shift_of(a.factors, whole.x);
    with_constant(Op::backward && a.p.log, [&](auto log) {
        whole.y = tree_sum<Count>([&](int i) {
            return Op::template term<decltype(log)::value>(a.factors, x[i], dy[i], shift);
        });
    });
    whole.y = group_sum(whole.y, a.plan.lanes);
    if (!live)
        return;
    with_constant(a.p.log, [&](auto log) {
        constexpr bool Log = decltype(log)::value;
        finish line = Op::template finish_of<Log>(a.factors, whole);
        line.shift = shift; /* the same value, which lets the compiler keep the terms */
#pragma unroll
        for (int i = 0; i < Count; i++)
            if (exists(i))
                pack<Op::out, 1>::of({Op::template result<Log>(a.factors, x[i], dy[i], line)})
                    .store(tile.at[SD_OUT] + (first + i * step) * bytes_of<Op::out>);
    });
}

/* Rows (an inner of 1) give each lane a contiguous share, whose offsets are then constants. */
template <class Op, bool Rows, int Count>
SD_DEVICE void finish_lines(const sd_softmax_args &a, const staged<Op> &tile, int lines) {
    const int length = static_cast<int>(a.p.length), inner = Rows ? 1 : a.plan.inner;
    const int log_lanes = 31 - __clz(a.plan.lanes),
              lane = static_cast<int>(threadIdx.x) & (a.plan.lanes - 1);
    const int begin = Rows ? lane * length >> log_lanes : lane;
    const int count = Rows ? ((lane + 1) * length >> log_lanes) - begin
                           : (length - lane + a.plan.lanes - 1) >> log_lanes;
#pragma unroll 1
    for (int first = 0; first < lines; first += static_cast<int>(blockDim.x) >> log_lanes) {
        const int own = first + (static_cast<int>(threadIdx.x) >> log_lanes),
                  line = min(own, lines - 1);
        const int slab = Rows ? line : static_cast<int>(divide(a.per_thread, line));
        finish_line<Op, Count>(a, tile, line + (slab * (length - 1) + begin) * inner,
                               Rows ? 1 : inner << log_lanes, count, own < lines);
    }
}

/* Shared memory: the output's run and then each input's, all padded by 16 bytes. */
template <class Op, bool Rows>
__global__ void __launch_bounds__(256) softmax_flat(const __grid_constant__ sd_softmax_args a) {
    extern __shared__ uint4 shared[];
    constexpr int in_bytes = bytes_of<Op::in>, out_bytes = bytes_of<Op::out>;
    const int64_t first_line = static_cast<int64_t>(blockIdx.x) * a.plan.lines;
    const int lines = static_cast<int>(sd_min(a.plan.lines, a.p.lines.count - first_line));
    const int elements = lines * static_cast<int>(a.p.length);
    const int room = (elements + 15) / 8 * 8;

    staged<Op> tile;
    char *out = a.p.data[SD_OUT] + first_line * a.p.length * out_bytes;
    char *const base = reinterpret_cast<char *>(shared);
    tile.at[SD_OUT] = mirror(base, out);
#pragma unroll
    for (int v = SD_IN; v < Op::views; v++) {
        const char *from = a.p.data[v] + first_line * a.p.length * in_bytes;
        char *to = tile.at[v] = mirror(base + room * (out_bytes + (v - SD_IN) * in_bytes), from);
        cover<in_bytes>(
            from, elements * in_bytes,
            [&](int offset) { copy_16_async(to + offset, from + offset); },
            [&](int offset) {
                pack<Op::in, 1> element;
                element.load(from + offset);
                element.store(to + offset);
            });
    }
    wait_for_copies();
    __syncthreads();

    switch (a.plan.registers) {
    case 2: finish_lines<Op, Rows, 2>(a, tile, lines); break;
    case 4: finish_lines<Op, Rows, 4>(a, tile, lines); break;
    case 6: finish_lines<Op, Rows, 6>(a, tile, lines); break;
    case 8: finish_lines<Op, Rows, 8>(a, tile, lines); break;
    case 10: finish_lines<Op, Rows, 10>(a, tile, lines); break;
    case 12: finish_lines<Op, Rows, 12>(a, tile, lines); break;
    case 14: finish_lines<Op, Rows, 14>(a, tile, lines); break;
    default: finish_lines<Op, Rows, 16>(a, tile, lines); break;
    }
    __syncthreads();

    const auto write = [&](auto piece, int offset) {
        piece.load(tile.at[SD_OUT] + offset);
        piece.store(out + offset);
    };
    cover<out_bytes>(
        out, elements * out_bytes, [&](int offset) { write(pack<SOFTDOT_F32, 4>(), offset); },
        [&](int offset) { write(pack<Op::out, 1>(), offset); });
}

} // namespace
} // namespace sd

const void *sd_flat_kernel(const sd_softmax_problem *p, const sd_cuda_plan *plan) {
    return sd::with_operation(*p, [=](auto op) {
        using Op = decltype(op);
        return sd::address_of(plan->inner == 1 ? sd::softmax_flat<Op, true>
                                               : sd::softmax_flat<Op, false>);
    });
}
