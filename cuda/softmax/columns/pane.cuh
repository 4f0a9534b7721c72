/* Which elements each thread of the staged kernel takes.
 *
 * A thread's packs, 16 bytes of input each, are aligned in the output, or in the first input if
 * the launch only measures. They lie a multiple of 16
 * bytes apart in every view, so all of them hold the same lines however odd the strides are.
 *
 * A tile is either a run or a pane. A run is all the lines of a narrow slab, read as one stretch
 * of memory. A pane is some lines of a wide slab, and `across` threads take each of its rows.
 * Writing part of a 32-byte sector from one block and the rest from another halves the speed of
 * memory, so in each row a pane writes the sectors that end within it. The first of these reaches
 * back into a halo, whose lines both neighbours measure. */
#ifndef SOFTDOT_CUDA_SOFTMAX_COLUMNS_PANE_CUH
#define SOFTDOT_CUDA_SOFTMAX_COLUMNS_PANE_CUH

#include "cuda/softmax/columns/exchange.cuh"

namespace sd {

/* A thread's packs within some stretch of elements: pack i begins at + i * apart into `length`. */
template <int Width>
struct stretch {
    int at, apart, length;

    SD_DEVICE bool holds_packs(int count) const {
        return at >= 0 && at + (count - 1) * apart + Width <= length;
    }

    SD_DEVICE bool holds_element(int j) const { return at + j >= 0 && at + j < length; }
};

template <class Op>
struct pane {
    static constexpr int width = 16 / bytes_of<Op::in>;
    static constexpr int sector = 32 / bytes_of<Op::out>; /* in elements */

    const sd_softmax_args &a;
    int64_t slab_line, row; /* the block's first */
    /* The block's lines, counted within the slab. It answers for those from `own` on. */
    int first = 0, own = 0, lines;
    int segment;
    int offset;    /* from the first thread's first element to line 0 */
    int phase = 0; /* of the pane's row 0 */
    int lags;

    /* The thread's first pack: its address, and its first element's place in a row or in the run.
     */
    char *at[SD_SOFTMAX_VIEWS];
    int lane, position;
    int line; /* counted from `first` */
    bool live;

    SD_DEVICE pane(const sd_softmax_args &args, sd_phase launch) : a(args) {
        const sd_pane &w = a.plan.pane;
        const block_place place(a, launch != SD_PHASE_ALL);
        const unsigned slab = sd_divide(&a.per_slab, place.tile);
        segment = place.segment;
        row = segment * a.plan.span;
        slab_line = slab * a.slab_lines;
        const line_pointers<Op::views> start(a, slab_line);
        const int anchor = launch == SD_PHASE_MEASURE ? SD_IN : SD_OUT;
        const int slab_phase =
            static_cast<int>(reinterpret_cast<uintptr_t>(start.at[anchor]) % 32) /
            Op::bytes(anchor);
        lags = w.lags[anchor];

        lane = static_cast<int>(sd_divide(&a.per_thread, threadIdx.x));
        const int across = (static_cast<int>(threadIdx.x) - lane * w.across) * width;
        if (w.run) {
            lines = a.plan.lines;
            position = across - slab_phase;
            line = modulo_lines(position + sector * lines);
            offset = modulo_lines(slab_phase);
            live = lane == 0;
        } else {
            own = static_cast<int>(place.tile - slab * a.per_slab.divisor) * a.plan.lines -
                  (slab_phase & (w.grain - 1));
            first = max(own - w.halo, 0);
            lines = min(own + a.plan.lines, static_cast<int>(a.slab_lines)) - first;
            offset = first - (own - w.halo);
            phase = slab_phase + own - w.halo;
            line = across - skew(lane) - offset;
            position = first + line;
            live = lane < a.plan.lanes;
        }
#pragma unroll
        for (int v = 0; v < Op::views; v++)
            at[v] = start.at[v] + (row + lane) * a.p.step[v] +
                    static_cast<int64_t>(position) * Op::bytes(v);
    }

    SD_DEVICE int modulo_lines(int index) const {
        return index - static_cast<int>(sd_divide(&a.per_lines, index)) * lines;
    }

    /* The elements by which a lane's packs begin before the pane. */
    SD_DEVICE int skew(int of_lane) const {
        return (phase + of_lane * a.plan.pane.phase_step) & (width - 1);
    }

    /* Where a line's value from one lane is, if every thread puts down one for each of its own. */
    SD_DEVICE int table_index(int of_line, int of_lane) const {
        const int place = of_line + offset;
        return of_lane * a.plan.pane.table_pitch + skew(of_lane) +
               (a.plan.pane.run && place >= lines ? place - lines : place);
    }

    /* Calls body(j, line) for the elements of a pack. One that lies outside gets some other line.
     */
    template <class Body>
    SD_DEVICE void each_line(Body body) const {
        int next = line;
#pragma unroll
        for (int j = 0; j < width; j++, next++) {
            next = next >= lines ? 0 : next;
            body(j, max(next, 0));
        }
    }

    /* From one of a thread's packs to the next. */
    SD_DEVICE int64_t advance(int view) const {
        return a.p.step[view] * a.plan.lanes;
    }

    SD_DEVICE void next_round() {
        row += a.plan.depth;
#pragma unroll
        for (int v = SD_IN; v < Op::views; v++)
            at[v] += a.plan.depth * a.p.step[v];
    }

    /* A run's round may take in a few elements of the rows on either side. */
    SD_DEVICE int rows() const {
        return static_cast<int>(sd_min(a.p.length - row, a.plan.depth + width));
    }

    /* The thread's packs whose rows exist. */
    SD_DEVICE int packs() const {
        const auto below =
            static_cast<int>(sd_divide(&a.per_lanes, max(rows() - lane, 0) + a.plan.lanes - 1));
        return !live ? 0 : a.plan.pane.run ? a.plan.packs : min(below, a.plan.packs);
    }

    SD_DEVICE stretch<width> in_view() const {
        const int before = row > 0 ? 64 : 0;
        if (a.plan.pane.run)
            return {before + position, a.plan.lanes * lines, before + rows() * lines};
        return {position, 0, static_cast<int>(a.slab_lines)};
    }

    /* What the thread may write. In place there can be no halo, because a neighbour overwrites its
     * elements. A pane then keeps to its own lines, although that cuts sectors. */
    SD_DEVICE stretch<width> to_write() const {
        return a.plan.pane.cuts_sectors ? stretch<width>{line, 0, lines} : in_view();
    }

    /* Whether the block writes a pack of this thread's at `to`. */
    SD_DEVICE bool writes(const char *to) const {
        const int end =
            position - own + sector - (reinterpret_cast<uintptr_t>(to) & 16 ? width : 0);
        return a.plan.pane.run || a.plan.pane.cuts_sectors || (end > 0 && end <= a.plan.lines);
    }
};

} // namespace sd

#endif
