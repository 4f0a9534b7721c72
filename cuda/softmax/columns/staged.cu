/* Softmax over long lines that run across memory, at any alignment. Each thread's packs wait in
 * shared memory, which holds more than the registers do and takes them all at once. The tile's
 * length belongs to one block, to a cluster, or to as many blocks as it takes. */
#include "cuda/softmax/columns/pane.cuh"
#include "cuda/softmax/staging.cuh"

namespace sd {
namespace {

/* One thread's packs. After the exchange's part, shared memory holds the block's partials, a table
 * with a float for each line of each thread, and then each input as [packs][threads] pieces. */
template <class Op>
struct staged_part {
    static constexpr int width = pane<Op>::width;
    using input = pack<Op::in, width>;

    const sd_softmax_args &a;
    pane<Op> &w;
    int first_slot, pitch; /* threads with no packs share a spare piece, and compute for nobody */

    SD_DEVICE explicit staged_part(pane<Op> &own)
        : a(own.a), w(own), first_slot(w.live ? 16 * static_cast<int>(threadIdx.x) : -32),
          pitch(w.live ? a.staging.pitch[SD_IN] : 0) {}

    SD_DEVICE partial *running() const {
        return reinterpret_cast<partial *>(dynamic_shared() + a.plan.pane.running_at);
    }

    SD_DEVICE float *table() const {
        return reinterpret_cast<float *>(dynamic_shared() + a.plan.pane.table_at);
    }

    SD_DEVICE char *slot(int view, int i) const {
        return dynamic_shared() + a.staging.offset[view] + first_slot + i * pitch;
    }

    SD_DEVICE input get(int view, int i) const {
        input own;
        own.load(slot(Op::backward ? view : SD_IN, i));
        return own;
    }

    /* Starts to copy the aligned pieces in which the packs begin. */
    SD_DEVICE void fetch(int view) const {
        constexpr int bytes = bytes_of<Op::in>;
        const int lag = past_piece(w.at[view]);
        const char *from = w.at[view] - lag;
        char *to = slot(view, 0);
        auto s = w.in_view();
        s.at -= lag / bytes;
        /* A run's last pack ends in a piece that begins none. */
        const int count = w.packs() + (a.plan.pane.run && lag && threadIdx.x == 0);
        const int64_t advance = w.advance(view);
        if (s.holds_packs(count) || within_dense(a, view, from, (count - 1) * advance + 16)) {
#pragma unroll 4
            for (int i = 0; i < count; i++, from += advance, to += pitch)
                copy_16_ahead(to, from);
            return;
        }
#pragma unroll 1
        for (int i = 0; i < count && s.at < s.length; i++) {
            if (s.holds_packs(1) || within_dense(a, view, from, 16))
                copy_16_async(to, from);
            else
                fetch_part<Op::in>(to, from, max(-s.at, 0) * bytes,
                                   min(s.length - s.at, width) * bytes);
            from += advance, to += pitch, s.at += s.apart;
        }
    }

    SD_DEVICE void fetch() const {
#pragma unroll
        for (int v = SD_IN; v < Op::views; v++)
            fetch(v);
    }

    /* Moves each pack to the start of its piece. It ends in the next thread's. */
    SD_DEVICE void realign(int view) const {
        const unaligned_reader<Op::in> reader(slot(view, 0) + past_piece(w.at[view]));
#pragma unroll 1
        for (int i = 0; i < a.plan.packs; i += 2) {
            const piece moved[] = {reader.at(i * pitch), reader.at((i + 1) * pitch)};
            __syncthreads();
            if (w.live) {
                moved[0].store(slot(view, i));
                moved[1].store(slot(view, i + 1));
            }
        }
    }

    SD_DEVICE void arrive() const {
        wait_for_copies();
        if (!w.lags)
            return;
        __syncthreads();
#pragma unroll
        for (int v = SD_IN; v < Op::views; v++)
            if (w.lags >> v & 1)
                realign(v);
    }

    /* What lies past the ends of the lines must add nothing to them. */
    SD_DEVICE void blank_the_rest() const {
        auto s = w.in_view();
        const int count = w.packs();
        if (!w.live || (s.apart ? s.holds_packs(count) : count == a.plan.packs))
            return;
#pragma unroll 1
        for (int i = s.apart ? 0 : count; i < a.plan.packs; i++, s.at += s.apart) {
            const bool none = i >= count || s.at >= s.length;
#pragma unroll
            for (int v = SD_IN; v < Op::views; v++) {
                if (none)
                    input::filled(!Op::backward).store(slot(v, i));
#pragma unroll 1
                for (int j = 0; !none && !s.holds_packs(1) && j < width; j++)
                    if (!s.holds_element(j))
                        pack<Op::in, 1>::filled(!Op::backward).store(slot(v, i) + j * Op::bytes(v));
            }
        }
    }

    /* Combines the threads' values for each line, and calls use(line, result, rank, lanes). */
    template <bool Sum, class Use>
    SD_DEVICE void across_lanes(const float (&own)[width], Use use) const {
#pragma unroll
        for (int j = 0; j < width; j += 4)
            piece::of({own[j], own[j + 1], own[j + 2], own[j + 3]})
                .store(reinterpret_cast<char *>(table() + threadIdx.x * width + j));
        __syncthreads();
        for_each_line(w.lines, a.log_group_of_lanes, [&](int line, int rank, int lanes) {
            /* A few lines may have thousands of values each. */
            std::conditional_t<Sum, double, float> part = Sum ? 0 : -INFINITY;
#pragma unroll 2
            for (int lane = rank; lane < (line < w.lines ? a.plan.lanes : 0); lane += lanes) {
                const float value = table()[w.table_index(line, lane)];
                part = Sum ? part + value : fmaxf(part, value);
            }
            const float all =
                Sum ? lane_group{lanes}.sum<float>(part) : lane_group{lanes}.max(part);
            if (line < w.lines)
                use(line, all, rank, lanes);
        });
    }

    SD_DEVICE void maxima(float (&max)[width]) const {
        input larger = input::filled(true);
#pragma unroll 1
        for (int i = 0; i < a.plan.packs; i += 2) {
            larger.keep_larger(get(SD_IN, i));
            larger.keep_larger(get(SD_IN, i + 1));
        }
#pragma unroll
        for (int j = 0; j < width; j++)
            max[j] = larger[j];
    }

    SD_DEVICE void sums(const float (&max)[width], float (&sum)[width]) const {
        float shift[width];
#pragma unroll
        for (int j = 0; j < width; j++)
            shift[j] = shift_of(a.factors, max[j]), sum[j] = 0;
        with_terms<Op::backward>(a.p.finish, [&](auto terms) {
#pragma unroll 1
            for (int i = 0; i < a.plan.packs; i += 2) {
                const input x[] = {get(SD_IN, i), get(SD_IN, i + 1)};
                const input dy[] = {get(SD_GRAD, i), get(SD_GRAD, i + 1)};
#pragma unroll
                for (int j = 0; j < width; j++)
                    sum[j] += tree_sum<2>(
                        [&](int n) { return terms.term(a.factors, x[n][j], dy[n][j], shift[j]); });
            }
        });
    }

    /* The block's partial of a line, given what this round adds to its sum. */
    SD_DEVICE partial total(bool first_round, int line, float added) const {
        const partial before = Op::backward && first_round ? partial{0, 0} : running()[line];
        return {before.x, before.y + added};
    }

    /* Leaves each line's maximum in running(), with the sum of earlier rounds, and calls use(line,
     * this round's sum, rank, lanes). The maximum is settled first, so no lane's sum needs a
     * weight. */
    template <class Use>
    SD_DEVICE void measure(bool first_round, Use use) const {
        blank_the_rest();
        float max[width] = {}, sum[width];
        if constexpr (!Op::backward) {
            maxima(max);
            across_lanes<false>(max, [&](int line, float larger, int rank, int) {
                if (rank != 0)
                    return;
                partial own = {larger, 0};
                if (!first_round) {
                    const partial before = running()[line];
                    own.x = fmaxf(larger, before.x);
                    own.y = before.y * weight_of<false>(a.factors, before.x, own.x);
                }
                running()[line] = own;
            });
            __syncthreads();
            w.each_line([&](int j, int line) { max[j] = running()[line].x; });
        }
        sums(max, sum);
        across_lanes<true>(sum, use);
    }

    template <class Finish>
    SD_DEVICE void store(Finish finish, const partial *wholes) const {
        line_factors line[width];
        w.each_line([&](int j, int own) { line[j] = finish.of_line(a.factors, wholes[own]); });
        const auto results = [&](int i, float(&value)[width]) {
            const input x = get(SD_IN, i), dy = get(SD_GRAD, i);
#pragma unroll
            for (int j = 0; j < width; j++)
                value[j] = finish.result(a.factors, x[j], dy[j], line[j]);
        };
        auto s = w.to_write();
        const int64_t advance = w.advance(SD_OUT);
        char *to = w.at[SD_OUT];
        /* Packs are 16-byte aligned, so every second one lies alike within its sector. */
        const int count[] = {w.writes(to) ? w.packs() : 0, w.writes(to + advance) ? w.packs() : 0};
        float value[width];
        if (__all_sync(all_lanes, s.holds_packs(a.plan.packs) || count[0] + count[1] == 0)) {
#pragma unroll 1
            for (int first = 0; first < a.plan.packs; first += 2)
#pragma unroll
                for (int i = 0; i < 2; i++, to += advance) {
                    results(first + i, value);
                    const auto narrow = pack<Op::out, width>::of(value);
                    if (first + i < count[i])
                        narrow.store(to);
                }
            return;
        }
#pragma unroll 1
        for (int i = 0; i < a.plan.packs; i++, to += advance, s.at += s.apart) {
            results(i, value);
            if (i >= (i % 2 ? count[1] : count[0]) || s.at >= s.length)
                continue;
            if (s.holds_packs(1)) {
                pack<Op::out, width>::of(value).store(to);
                continue;
            }
#pragma unroll
            for (int j = 0; j < width; j++)
                if (s.holds_element(j))
                    pack<Op::out, 1>::of({value[j]}).store(to + j * bytes_of<Op::out>);
        }
    }
};

template <class Op, sd_phase Phase>
__global__ void __launch_bounds__(1024) softmax_staged(const __grid_constant__ sd_softmax_args a) {
    pane<Op> w(a, Phase);
    if (w.lines <= 0)
        return;
    const staged_part<Op> part(w);
    const line_exchange<Op::backward> exchange = {a, w.segment, w.lines};
    if constexpr (Phase == SD_PHASE_MEASURE) {
        let_next_kernel_start();
        const int64_t end = sd_min(w.row + a.plan.span, a.plan.reach);
        for (bool first = true;; first = false, w.next_round()) {
            const bool last = w.row + a.plan.depth >= end;
            part.fetch();
            part.arrive();
            part.measure(first, [&](int line, float sum, int rank, int) {
                if (rank == 0 && !last)
                    part.running()[line] = part.total(first, line, sum);
                else if (rank == 0 && w.first + line >= w.own)
                    exchange.publish(w.slab_line + w.first + line, part.total(first, line, sum));
            });
            if (last)
                return;
            __syncthreads();
        }
    }
    part.fetch();
    if constexpr (Phase == SD_PHASE_FINISH) {
        exchange.collect(w.slab_line + w.first);
        part.arrive();
    } else {
        exchange.open();
        part.arrive();
        exchange.begin();
        part.measure(true, [&](int line, float sum, int rank, int lanes) {
            exchange.offer(line, part.total(true, line, sum), rank, lanes);
        });
        exchange.conclude();
    }
    with_finish<Op::backward>(a.p.finish,
                              [&](auto finish) { part.store(finish, exchange.wholes()); });
}

} // namespace
} // namespace sd

const void *sd_staged_kernel(const sd_softmax_problem *p, sd_phase phase) {
    return sd::with_operation(*p, [=](auto op) {
        using Op = decltype(op);
        /* Only 16-bit lines need this kernel for a split. */
        if constexpr (Op::out != SOFTDOT_F32)
            if (phase != SD_PHASE_ALL)
                return sd::address_of(phase == SD_PHASE_MEASURE
                                          ? sd::softmax_staged<Op, SD_PHASE_MEASURE>
                                          : sd::softmax_staged<Op, SD_PHASE_FINISH>);
        return sd::address_of(sd::softmax_staged<Op, SD_PHASE_ALL>);
    });
}
