/* The row and flat kernels with options. Threads take the same places, but hold floats. */
#ifndef SOFTDOT_CUDA_SOFTMAX_ROWS_OPTIONS_CUH
#define SOFTDOT_CUDA_SOFTMAX_ROWS_OPTIONS_CUH

#include "cuda/softmax/line.cuh"
#include "cuda/softmax/rows/flat.cuh"
#include "cuda/softmax/rows/rows.cuh"

namespace sd {

/* A thread's packs and its elements of the row's edges, as one share. */
template <class Body, class Edge, int Edges>
struct ragged_share {
    static constexpr bool backward = Body::backward, staged = false;
    static constexpr int count = Body::count + Edges;
    Body body;
    Edge edge[Edges];

    SD_DEVICE bool exists(int n) const {
        return n < Body::count ? body.exists(n % Body::count) : edge[n % Edges].exists(0);
    }
    SD_DEVICE float x(int n) const {
        return n < Body::count ? body.x(n % Body::count) : edge[n % Edges].x(0);
    }
    SD_DEVICE float dy(int n) const {
        return n < Body::count ? body.dy(n % Body::count) : edge[n % Edges].dy(0);
    }
    SD_DEVICE float max() const {
        float max = body.max();
        each_edge(edge, [&](const Edge &own) SD_INLINED { max = max_or_nan(max, own.max()); });
        return max;
    }

    SD_DEVICE void fetch(char *const *start) {
        body.fetch(start);
        with_edges(edge, [&](Edge &own) SD_INLINED { own.fetch(start); });
    }

    /* The edges arrive first, while the body still waits in few registers. */
    SD_DEVICE void arrive() {
        each_edge(edge, [](Edge &own) SD_INLINED { own.blank(); });
        with_edges(edge, [](Edge &own) SD_INLINED { own.arrive(); });
        body.arrive();
    }

    template <class Visit>
    SD_DEVICE void each(Visit visit) {
        body.each(visit);
        each_edge(edge, [&](Edge &own) SD_INLINED { own.each(visit); });
    }

    SD_DEVICE void unwind() {
        body.unwind();
        with_edges(edge, [](Edge &own) SD_INLINED { own.unwind(); });
    }

    SD_DEVICE void write(char *start, bool nans) const {
        body.write(start, nans);
        with_edges(edge, [&](const Edge &own) SD_INLINED { own.write(start, nans); });
    }

  private:
    /* A loop would keep the share out of registers. */
    template <class All, class Visit>
    static SD_DEVICE void each_edge(All &all, Visit visit) {
        visit(all[0]);
        if constexpr (Edges == 2)
            visit(all[1]);
    }

    /* Most warps have no edge, and pass them all in one branch. */
    template <class All, class Visit>
    static SD_DEVICE void with_edges(All &all, Visit visit) {
        if (all[0].present | all[Edges - 1].present)
            each_edge(all, visit);
    }
};

/* A thread's place in a row with options, which is shorter than SD_LONGEST_SEGMENT. */
template <mode Mode, int Width, bool Ragged, main_types Inputs>
struct option_row {
    using single = logit_share<Mode, 1, 1, true, Inputs>;

    option_line line;
    row_place<Width> place;
    int origin; /* the place's, within the segment */

    /* A span is whole cache lines, so a segment starts as far into one as its row does. */
    SD_DEVICE option_row(const sd_softmax_args &a, const option_team<Mode, false> &team,
                         const option_line &own, int skew)
        : line(own), place(a, team, line.record.live, Ragged ? line.record.at[SD_OUT] : nullptr,
                           static_cast<int>(line.p->length), Ragged ? skew : 0),
          origin(Ragged ? static_cast<int>(place.origin) -
                              team.segment * static_cast<int>(a.plan.span) * Width
                        : 0) {}

    /* The thread's packs from number `from` on. */
    template <int Values>
    SD_DEVICE logit_share<Mode, Width, Values / Width, true, Inputs> body(int from = 0) const {
        uint32_t present = 0;
#pragma unroll
        for (int i = 0; i < Values / Width; i++)
            present |= place.exists(from + i) ? ((1U << Width) - 1) << i * Width : 0;
        return {line, origin + (place.first + from * place.lanes) * Width, place.lanes * Width,
                opaque(present)};
    }

    SD_DEVICE single edge(int e) const {
        return {line, origin + static_cast<int>(place.edge_offset(e)), 0, place.has_edge[e]};
    }

    /* For a team of at least 2 * Width lanes: the first take the head, and the next the tail. */
    SD_DEVICE single either_edge(int segment) const {
        const bool head = place.lane < Width;
        const int at = static_cast<int>(head ? place.edge_offset(0) : place.edge_offset(1) - Width);
        const bool in_tail = line.record.live && segment == 0 &&
                             static_cast<int>(place.origin) + at < static_cast<int>(line.p->length);
        return {line, origin + at, 0, head ? place.has_edge[0] : in_tail};
    }
};

/* A block with one row brings what it will read as far as L2, while its record is being filled. */
template <mode Mode>
SD_DEVICE void prefetch_row(const line_block<Mode, false> &block, const sd_line_record &record,
                            int span) {
    const sd_softmax_problem &p = block.a.p;
    int first = 0, end = min(span, static_cast<int>(p.length) - block.team.segment * span);
    if (Mode != mode::backward && block.records.o.causal)
        first = max(record.kept[0], 0), end = min(record.kept[1], end);
    const int bytes = p.in_type == SOFTDOT_F32 ? 4 : 2;
    if (block.a.teams.lines > 1 || first >= end)
        return;
    for (int v = SD_IN; v <= (Mode == mode::backward ? SD_GRAD : SD_IN); v++)
        prefetch_run(record.at[v] + first * bytes, (end - first) * bytes);
}

/* The bound is the threads that a multiprocessor holds. More packs need more registers. */
template <mode Mode, int Width, int Values, bool Ragged, main_types Inputs, bool Bare = false>
__global__ void __launch_bounds__(Values > SD_FEW_VALUES && Width == 4 && !Bare ? 896 : 1024, 1)
    softmax_rows_options(const __grid_constant__ sd_softmax_args a,
                         const __grid_constant__ sd_softmax_options o) {
    const line_block<Mode, false> block(a, o, Bare ? blockIdx.x : block_index(a));
    const int span = static_cast<int>(a.plan.span) * Width;
    block.template run<Bare>(
        span, [&](const sd_line_record &record) { prefetch_row(block, record, span); },
        [&](const option_line &line) {
            const option_row<Mode, Width, Ragged, Inputs> row(a, block.team, line, a.plan.skew);
            auto body = row.template body<Values>();
            if constexpr (Ragged)
                return ragged_share<decltype(body), decltype(row.edge(0)), 2>{
                    body, {row.edge(0), row.edge(1)}};
            else
                return body;
        });
}

/* Calls `body` with a multiple of SD_FLAT_GRAIN up to Most, as a constant. */
template <int Most, class Body>
SD_DEVICE void with_flat_count(int count, Body body) {
    if (Most == SD_FLAT_GRAIN || count == Most)
        body(std::integral_constant<int, Most>{});
    else if constexpr (Most > SD_FLAT_GRAIN)
        with_flat_count<Most - SD_FLAT_GRAIN>(count, body);
}

/* A block reads, works and writes in turn, so more blocks gain more than a few spills cost. */
template <mode Mode>
__global__ void __launch_bounds__(SD_FLAT_THREADS, Mode == mode::loss ? 6 : 8)
    softmax_flat_options(const __grid_constant__ sd_softmax_args a,
                         const __grid_constant__ sd_softmax_options o) {
    const int in_bytes = a.p.in_type == SOFTDOT_F32 ? 4 : 2;
    const flat_tile<Mode == mode::backward ? 3 : 2, SOFTDOT_BF16> tile(
        a, in_bytes, a.p.out_type == SOFTDOT_F32 ? 4 : 2);
    const line_records records = {a, o};
    records.open<0>(tile.first_line, 0, [](const sd_line_record &) {});
    tile.arrive();
    const option_team<Mode, false> own(a.teams, SD_SCOPE_WARP, 0);
    const int begin = own.lane * tile.length >> a.teams.log_threads,
              count = ((own.lane + 1) * tile.length >> a.teams.log_threads) - begin;
    with_flat_count<SD_MANY_VALUES(Mode == mode::backward)>(
        a.plan.registers, [&](auto most) SD_INLINED {
            constexpr int Count = decltype(most)::value;
            /* Only a lane's last few elements may be missing. */
            const uint32_t present =
                ((1U << (Count - SD_FLAT_GRAIN)) - 1) | bits_between(0, count, Count);
            tile.each_line(a.teams.log_threads, [&](int index, bool live) SD_INLINED {
                const int at = index * tile.length;
                char *const start[] = {tile.run[SD_OUT] + at * tile.out_bytes,
                                       tile.run[SD_IN] + at * in_bytes,
                                       tile.run[SD_GRAD] + at * in_bytes};
                const option_line line = records.line(index);
                logit_share<Mode, Count, 1, false> share(line, begin, 0, present);
                share.fetch(start);
                __syncwarp();
                run_line<Mode>(a, line, own, share, SD_PHASE_ALL, start[SD_OUT], !live);
            });
        });
    __syncthreads();
    if (sd_writes_elements(&a.p, &o))
        tile.write();
    if (records.have_outputs())
        records.close<Mode == mode::backward>();
}

template <mode Mode, int Values, bool Ragged>
const void *rows_options_kernel(const sd_softmax_problem &p) {
    using types = main_types;
    if (p.out_type != SOFTDOT_F32)
        return address_of(softmax_rows_options<Mode, 8, Values, Ragged, types::halves>);
    if constexpr (Values == SD_FEW_VALUES)
        return address_of(softmax_rows_options<Mode, 4, Values, Ragged, types::any>);
    else
        return address_of(p.in_type == SOFTDOT_F32
                              ? softmax_rows_options<Mode, 4, Values, Ragged, types::floats>
                              : softmax_rows_options<Mode, 4, Values, Ragged, types::halves>);
}

template <mode Mode>
const void *options_kernel(const sd_softmax_problem &p, const sd_cuda_plan &plan) {
    constexpr mode Lean = Mode == mode::loss ? mode::forward : Mode;
    if (plan.kernel == SD_CUDA_SOFTMAX_FLAT)
        return address_of(sd_is_gradient(&p) ? softmax_flat_options<Mode>
                                             : softmax_flat_options<Lean>);
    return with_values<Mode>(plan, [&](auto values) {
        constexpr int Values = decltype(values)::value;
        constexpr mode Own = Values > SD_FEW_VALUES ? Lean : Mode;
        return plan.kernel == SD_CUDA_SOFTMAX_RAGGED ? rows_options_kernel<Own, Values, true>(p)
                                                     : rows_options_kernel<Own, Values, false>(p);
    });
}

} // namespace sd

#endif
