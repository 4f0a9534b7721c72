/* The flat kernel: softmax over short lines of a dense [outer][length][inner] tensor. A block's
 * lines are one run of memory, which moves to and from shared memory in aligned 16-byte pieces
 * whatever the lines' own length and alignment. A few lanes then take each line. */
#ifndef SOFTDOT_CUDA_SOFTMAX_ROWS_FLAT_CUH
#define SOFTDOT_CUDA_SOFTMAX_ROWS_FLAT_CUH

#include "cuda/softmax/short_line.cuh"

namespace sd {

/* Shared memory holds the output's run and then each input's, all padded by 16 bytes, unless the
 * output replaces the first input. The ends of a run move in elements of Unit, which may be halves
 * of its own. */
template <int Views, softdot_dtype Unit>
struct flat_tile {
    int64_t first_line;
    int lines, length, out_bytes;
    char *run[SD_SOFTMAX_VIEWS], *out;

    SD_DEVICE flat_tile(const sd_softmax_args &a, int in_bytes, int own_out_bytes)
        : first_line(static_cast<int64_t>(blockIdx.x) * a.plan.lines),
          lines(static_cast<int>(sd_min(a.plan.lines, a.p.lines.count - first_line))),
          length(static_cast<int>(a.p.length)), out_bytes(own_out_bytes),
          out(a.p.data[SD_OUT] + first_line * a.p.length * out_bytes) {
        const int room = (lines * length + 15) / 8 * 8;
        const int before = a.plan.in_place ? 0 : out_bytes;
        run[SD_OUT] = run[SD_GRAD] = mirror(0, out);
#pragma unroll
        for (int v = SD_IN; v < Views; v++) {
            const char *from = a.p.data[v] + first_line * a.p.length * in_bytes;
            char *to = run[v] = mirror(room * (before + (v - SD_IN) * in_bytes), from);
            cover<bytes_of<Unit>>(
                whole_block(), from, lines * length * in_bytes,
                [&](int offset) { copy_16_async(to + offset, from + offset); },
                [&](int offset) { copy_element<Unit>(to + offset, from + offset); });
        }
    }

    /* Waits for the inputs. */
    SD_DEVICE void arrive() const {
        wait_for_copies();
        __syncthreads();
    }

    /* Calls body(line, live) in every warp that has a line. A team there with none repeats the last
     * one, so the warp must meet between its reads and its writes. */
    template <class Body>
    SD_DEVICE void each_line(int log_lanes, Body body) const {
        const int end = ((lines << log_lanes) + SD_WARP - 1) & -SD_WARP;
#pragma unroll 1
        for (int at = static_cast<int>(threadIdx.x); at < end; at += static_cast<int>(blockDim.x))
            body(min(at >> log_lanes, lines - 1), at >> log_lanes < lines);
    }

    /* A barrier must come first. */
    SD_DEVICE void write() const {
        cover<bytes_of<Unit>>(
            whole_block(), out, lines * length * out_bytes,
            [&](int offset) {
                piece p;
                p.load(run[SD_OUT] + offset);
                p.store(out + offset);
            },
            [&](int offset) { copy_element<Unit>(out + offset, run[SD_OUT] + offset); });
    }
};

} // namespace sd

#endif
