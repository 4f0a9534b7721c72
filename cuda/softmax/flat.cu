/* Softmax over short lines of a dense [outer][length][inner] tensor. A block's lines are one run of
 * memory, which moves to and from shared memory in aligned 16-byte pieces whatever the lines' own
 * length and alignment. A few lanes then take each line. */
#include "cuda/softmax/short_line.cuh"

namespace sd {
namespace {

template <softdot_dtype Type>
SD_DEVICE void fetch_run(char *to, const char *from, int bytes) {
    cover<bytes_of<Type>>(
        whole_block(), from, bytes, [&](int offset) { copy_16_async(to + offset, from + offset); },
        [&](int offset) { copy_element<Type>(to + offset, from + offset); });
}

template <softdot_dtype Type>
SD_DEVICE void write_run(char *to, const char *from, int bytes) {
    cover<bytes_of<Type>>(
        whole_block(), to, bytes,
        [&](int offset) {
            piece p;
            p.load(from + offset);
            p.store(to + offset);
        },
        [&](int offset) { copy_element<Type>(to + offset, from + offset); });
}

/* Rows (an inner of 1) give each lane a contiguous share, whose offsets are then constants. */
template <class Op, bool Rows, int Count>
SD_DEVICE void finish_lines(const sd_softmax_args &a, char *const *run, int lines) {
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
        shared_line<Op> share;
#pragma unroll
        for (int v = 0; v < Op::views; v++) {
            share.at[v] = run[v] + (line + (slab * (length - 1) + begin) * inner) * Op::bytes(v);
            share.step[v] = (Rows ? 1 : inner << log_lanes) * Op::bytes(v);
        }
        finish_short_line<Op, Count>(a, share, count, own < lines);
    }
}

/* Shared memory: the output's run and then each input's, all padded by 16 bytes. */
template <class Op, bool Rows>
__global__ void __launch_bounds__(256) softmax_flat(const __grid_constant__ sd_softmax_args a) {
    constexpr int in_bytes = bytes_of<Op::in>, out_bytes = bytes_of<Op::out>;
    const int64_t first_line = static_cast<int64_t>(blockIdx.x) * a.plan.lines;
    const int lines = static_cast<int>(sd_min(a.plan.lines, a.p.lines.count - first_line));
    const int elements = lines * static_cast<int>(a.p.length);
    const int room = (elements + 15) / 8 * 8;

    char *run[SD_SOFTMAX_VIEWS];
    char *out = a.p.data[SD_OUT] + first_line * a.p.length * out_bytes;
    run[SD_OUT] = mirror(0, out);
#pragma unroll
    for (int v = SD_IN; v < Op::views; v++) {
        const char *from = a.p.data[v] + first_line * a.p.length * in_bytes;
        run[v] = mirror(room * (out_bytes + (v - SD_IN) * in_bytes), from);
        fetch_run<Op::in>(run[v], from, elements * in_bytes);
    }
    wait_for_copies();
    __syncthreads();
    with_short_count(a.plan.registers, [&](auto count) {
        finish_lines<Op, Rows, decltype(count)::value>(a, run, lines);
    });
    __syncthreads();
    write_run<Op::out>(out, run[SD_OUT], elements * out_bytes);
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
