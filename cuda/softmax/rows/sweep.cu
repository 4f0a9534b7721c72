/* The row kernel for finishes that write no elements, such as the loss going forward. Nothing has to
 * wait in registers, so a thread sweeps through its segment, and the team meets only at the end. */
#include "cuda/softmax/rows/options.cuh"

namespace sd {
namespace {

/* What a thread has seen so far, against the maximum of its warp. The sums are doubles, because a
 * sweep has any length. */
struct running_statistics {
    const option_line &line;
    float max = -INFINITY;
    double sum = 0;
    sd_moments moments = {0, 0};
    int count = 0;

    SD_DEVICE void raise_to(float higher) {
        if (higher == max)
            return;
        const double late = line.record.f.late;
        if (sd_needs_distances(line.p))
            moments = sd_moments_against(late, {{max, sum}, moments}, count, higher, false);
        sum *= sd_weight(sd_distance(max, higher, late));
        max = higher;
    }

    template <class Share>
    SD_DEVICE void add(Share &share, int existing) {
        share.arrive();
        raise_to(max_or_nan(max, lane_group{SD_WARP, 1, true}.max(share.max())));
        const sd_softmax_factors f = line.record.f;
        const float shift = shift_of(f, max);
        if (!sd_needs_distances(line.p)) {
            sum += sum_of_terms(f, SD_FINISH_SOFTMAX, share, shift);
            return;
        }
        sum += take_distances(f, share, shift);
        const float2 own = moments_of(share, line.o->entropy);
        moments.weighted += own.x, moments.distances += double{own.y} * distance_unit;
        count += existing;
    }
};

template <int Width>
__global__ void __launch_bounds__(SD_SWEEP_THREADS, 1024 / SD_SWEEP_THREADS)
    softmax_sweep(const __grid_constant__ sd_softmax_args a,
                       const __grid_constant__ sd_softmax_options o) {
    constexpr int packs = SD_SWEEP_PACKS, values = packs * Width;
    const row_block<mode::forward, Width, true> block(a, o);
    const option_line &line = block.line;
    const row_place<Width> &place = block.place;
    running_statistics own = {line};

    /* The first lanes take the head, and those after them the tail. */
    const int64_t edge = place.lane < Width ? place.edge_offset(0) : place.edge_offset(1) - Width;
    logit_share<mode::forward, 1, 1, true> single(
        line, block.origin + static_cast<int>(edge), 0,
        place.lane < Width ? place.has_edge[0]
                           : block.team.segment == 0 && place.origin + edge < a.p.length);
    block.open(single);
    /* A warp goes on until its first lane has passed the end. */
    for (int from = 0; (place.first - place.lane % SD_WARP) + from * place.lanes < place.end;
         from += packs) {
        auto share = block.template body<values>(from);
        if (o.causal)
            share.keep({line.record.kept[0], line.record.kept[1]});
        char *const start[] = {nullptr, global(line.record.out)}; /* SD_OUT repeats SD_IN */
        share.fetch(start);
        own.add(share, __popc(share.present));
    }
    own.add(single, single.present);

    own.raise_to(block.team.template across_warps<0>(largest{}, own.max));
    const sd_totals whole = {own.max, block.team.template reduce<1>(total<double>{}, own.sum)};
    if (sd_has_moments(&a.p, &o)) {
        const float2 sums = block.team.template reduce<2>(
            moment_sums{}, {static_cast<float>(own.moments.weighted),
                            static_cast<float>(own.moments.distances / distance_unit)});
        if (threadIdx.x == 0 && block.team.segment == 0)
            write_moments(line.scalar(), sums.x, sums.y);
    }
    if (threadIdx.x == 0)
        line.record.totals = whole;
    block.close();
}

} // namespace
} // namespace sd

const void *sd_sweep_kernel(const sd_softmax_problem *p) {
    return sd::address_of(p->in_type == SOFTDOT_F32 ? sd::softmax_sweep<4>
                                                    : sd::softmax_sweep<8>);
}
