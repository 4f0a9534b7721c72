/* The row and flat kernels with options. Threads take the same places, but hold floats. */
#ifndef SOFTDOT_CUDA_SOFTMAX_ROWS_OPTIONS_CUH
#define SOFTDOT_CUDA_SOFTMAX_ROWS_OPTIONS_CUH

#include "cuda/softmax/line.cuh"
#include "cuda/softmax/rows/flat.cuh"
#include "cuda/softmax/rows/rows.cuh"

namespace sd {

/* A thread's packs and its two edges, as one share. */
template <class Body, class Edge>
struct ragged_share {
    static constexpr bool backward = Body::backward, staged = false;
    static constexpr int count = Body::count + 2;
    Body body;
    Edge edge[2];

    SD_DEVICE bool exists(int n) const {
        return n < Body::count ? body.exists(n % Body::count) : edge[n % 2].exists(0);
    }
    SD_DEVICE float x(int n) const {
        return n < Body::count ? body.x(n % Body::count) : edge[n % 2].x(0);
    }
    SD_DEVICE float dy(int n) const {
        return n < Body::count ? body.dy(n % Body::count) : edge[n % 2].dy(0);
    }
    SD_DEVICE float max() const {
        return max_or_nan(body.max(), max_or_nan(edge[0].max(), edge[1].max()));
    }

    SD_DEVICE void keep(int2 range) {
        body.keep(range);
        if (has_edges())
            edge[0].keep(range), edge[1].keep(range);
    }

    SD_DEVICE void fetch(char *const *start) {
        body.fetch(start), edge[0].fetch(start), edge[1].fetch(start);
    }

    /* The edges arrive first, while the body still waits in few registers. */
    SD_DEVICE void arrive() {
        edge[0].blank(), edge[1].blank();
        if (has_edges())
            edge[0].arrive(), edge[1].arrive();
        body.arrive();
    }

    template <class Visit>
    SD_DEVICE void each(Visit visit) {
        body.each(visit), edge[0].each(visit), edge[1].each(visit);
    }

    SD_DEVICE void unwind() {
        body.unwind();
        if (has_edges())
            edge[0].unwind(), edge[1].unwind();
    }

    SD_DEVICE void write(char *start, bool nans) const {
        body.write(start, nans);
        if (has_edges())
            edge[0].write(start, nans), edge[1].write(start, nans);
    }

    SD_DEVICE bool has_edges() const { return edge[0].present | edge[1].present; }
};

/* A block of the row kernel with options. */
template <mode Mode, int Width, bool Ragged>
struct row_block : line_block<Mode, false> {
    row_place<Width> place;
    int origin; /* the place's, within the segment */

    /* A span is whole cache lines, so a segment starts as far into one as its row does. */
    SD_DEVICE row_block(const sd_softmax_args &a, const sd_softmax_options &o)
        : line_block<Mode, false>(a, o, static_cast<int>(a.plan.span) * Width),
          place(a, this->team, Ragged ? this->start.at[SD_OUT] : nullptr, a.p.length,
                Ragged ? a.plan.skew : 0),
          origin(static_cast<int>(place.origin - this->base)) {}

    /* The thread's packs from number `from` on. */
    template <int Values>
    SD_DEVICE logit_share<Mode, Width, Values / Width, true> body(int from = 0) const {
        uint32_t present = 0;
#pragma unroll
        for (int i = 0; i < Values / Width; i++)
            present |= place.exists(from + i) ? ((1U << Width) - 1) << i * Width : 0;
        return {this->line, origin + (place.first + from * place.lanes) * Width,
                place.lanes * Width, opaque(present)};
    }
};

template <mode Mode, int Width, int Values, bool Ragged>
__global__ void __launch_bounds__(1024)
    softmax_rows_options(const __grid_constant__ sd_softmax_args a,
                         const __grid_constant__ sd_softmax_options o) {
    const row_block<Mode, Width, Ragged> block(a, o);
    auto body = block.template body<Values>();
    if constexpr (Ragged) {
        const auto edge = [&](int e) {
            return logit_share<Mode, 1, 1, true>(
                block.line, block.origin + static_cast<int>(block.place.edge_offset(e)), 0,
                block.place.has_edge[e]);
        };
        ragged_share<decltype(body), decltype(edge(0))> share = {body, {edge(0), edge(1)}};
        block.run(share);
    } else {
        block.run(body);
    }
}

template <mode Mode>
__global__ void __launch_bounds__(256, 4)
    softmax_flat_options(const __grid_constant__ sd_softmax_args a,
                         const __grid_constant__ sd_softmax_options o) {
    const int in_bytes = a.p.in_type == SOFTDOT_F32 ? 4 : 2;
    const flat_tile<Mode == mode::backward ? 3 : 2, SOFTDOT_BF16> tile(
        a, in_bytes, a.p.out_type == SOFTDOT_F32 ? 4 : 2);
    const line_records records = {a, o};
    records.open(tile.first_line, 0);
    tile.arrive();
    const option_team<Mode, false> own(a.teams, SD_SCOPE_WARP, 0);
    const int begin = own.lane * tile.length >> a.teams.log_threads,
              count = ((own.lane + 1) * tile.length >> a.teams.log_threads) - begin;
    with_short_count(a.plan.registers, [&](auto most) SD_INLINED {
        constexpr int Count = decltype(most)::value;
        /* All but a lane's last two elements exist. */
        const uint32_t present = ((1U << (Count - 2)) - 1) | bits_between(0, count, Count);
        tile.each_line(a.teams.log_threads, [&](int index, bool live) SD_INLINED {
            const int at = index * tile.length;
            char *const start[] = {tile.run[SD_OUT] + at * tile.out_bytes,
                                   tile.run[SD_IN] + at * in_bytes,
                                   tile.run[SD_GRAD] + at * in_bytes};
            const option_line line = records.line(index);
            logit_share<Mode, Count, 1, false> share(line, begin, 0, present);
            if (o.causal)
                share.keep({line.record.kept[0], line.record.kept[1]});
            share.fetch(start);
            run_line<Mode>(a, line, own, share, SD_PHASE_ALL, start[SD_OUT], !live);
        });
    });
    __syncthreads();
    if (sd_writes_elements(&a.p, &o))
        tile.write();
    if (records.have_outputs())
        records.close<Mode == mode::backward>();
}

template <mode Mode>
const void *options_kernel(const sd_softmax_problem &p, const sd_cuda_plan &plan) {
    if (plan.kernel == SD_CUDA_SOFTMAX_FLAT)
        return address_of(softmax_flat_options<Mode>);
    return with_values<Mode>(plan, [&](auto values) {
        constexpr int Values = decltype(values)::value;
        const bool wide = p.out_type == SOFTDOT_F32;
        if (plan.kernel == SD_CUDA_SOFTMAX_RAGGED)
            return address_of(wide ? softmax_rows_options<Mode, 4, Values, true>
                                   : softmax_rows_options<Mode, 8, Values, true>);
        return address_of(wide ? softmax_rows_options<Mode, 4, Values, false>
                               : softmax_rows_options<Mode, 8, Values, false>);
    });
}

} // namespace sd

#endif
