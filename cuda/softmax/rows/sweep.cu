/* The row kernel for the loss, whose rows are too long to hold. A thread takes packs until its
 * segment ends, and its team meets once. A gradient is then written in a second sweep, which finds
 * the segment in L2. If the row's statistics are known, that is the only sweep. */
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

    SD_DEVICE void raise_to(bool has_moments, float higher) {
        if (higher == max)
            return;
        const double late = line.record.f.late;
        if (has_moments)
            moments = sd_moments_against(late, {{max, sum}, moments}, count, higher, false);
        sum *= sd_weight(sd_distance(max, higher, late));
        max = higher;
    }

    template <bool Moments, class Share>
    SD_DEVICE void add(Share &share) {
        raise_to(Moments, max_or_nan(max, lane_group{SD_WARP, 1, true}.max(share.max())));
        const sd_softmax_factors &f = line.record.f;
        const float shrink = f.shrink, gain2 = f.gain2, shift = shift_of(f, max);
        share.each([&](float &value) { value = fmaf(value, shrink, -shift); });
        if (!Moments) {
            sum += tree_sum<Share::count>([&](int n) { return fast_exp2(share.x(n) * gain2); });
            return;
        }
        float weighted = 0, distances = 0;
        sum += tree_sum<Share::count>([&, own_gain = opaque(gain2)](int n) {
            const float e = fast_exp2(share.x(n) * own_gain);
            weighted = fmaf(e, fmaxf(share.x(n), -FLT_MAX), weighted);
            distances =
                share.exists(n) ? fmaf(share.x(n), 1 / distance_unit, distances) : distances;
            return e;
        });
        moments.weighted += double{weighted} * f.gain;
        moments.distances += double{distances} * distance_unit * f.gain;
        count += __popc(share.present);
    }
};

/* Brings one of the block's turns to L2. That keeps memory busy while the threads compute, which
 * only pays if they also write. */
template <int Width>
SD_DEVICE void prefetch_turn(const line_block<mode::loss, false> &block,
                             const sd_line_record &record, int number) {
    const int span = static_cast<int>(block.a.plan.span) * Width,
              turn = SD_SWEEP_PACKS * Width * static_cast<int>(blockDim.x);
    const int end = min(span, static_cast<int>(block.a.p.length) - block.team.segment * span);
    const int64_t bytes = block.a.p.step[SD_IN];
    prefetch_run(record.at[SD_IN] + number * turn * bytes,
                 max(min(turn, end - number * turn), 0) * static_cast<int>(bytes));
}

template <int Width, main_types Inputs>
struct row_sweep {
    static constexpr int packs = SD_SWEEP_PACKS;
    const line_block<mode::loss, false> &block;
    const option_line &line;
    option_row<mode::loss, Width, true, Inputs> row; /* has only the options of its elements */

    /* Calls visit(share) for all that this thread takes, as values. */
    template <class Visit>
    SD_DEVICE void each_share(bool prefetches, Visit visit) const {
        const row_place<Width> &place = row.place;
        /* A warp goes on until its first lane has passed the end. */
#pragma unroll 1
        for (int from = 0; (place.first - place.lane % SD_WARP) + from * place.lanes < place.end;
             from += packs) {
            if (prefetches && threadIdx.x == 0)
                prefetch_turn<Width>(block, row.line.record, from / packs + 1);
            auto share = row.template body<packs * Width>(from);
            share.fetch(row.line.record.at);
            share.arrive();
            visit(share);
        }
        auto single = row.either_edge(block.team.segment);
        if (!__any_sync(all_lanes, single.present))
            return;
        single.fetch(row.line.record.at);
        single.arrive();
        visit(single);
    }

    SD_DEVICE sd_totals measure(bool prefetches) const {
        running_statistics own = {line};
        if (sd_needs_distances(line.p))
            each_share(prefetches, [&](auto &share) { own.add<true>(share); });
        else
            each_share(prefetches, [&](auto &share) { own.add<false>(share); });
        own.raise_to(sd_needs_distances(line.p),
                     block.team.template across_warps<0>(largest{}, own.max));
        const sd_totals whole = {own.max, block.team.template reduce<1>(total<double>{}, own.sum)};
        if (sd_has_moments(line.p, line.o)) {
            const float2 sums = block.team.template reduce<2>(
                moment_sums{}, {static_cast<float>(own.moments.weighted),
                                static_cast<float>(own.moments.distances / distance_unit)});
            if (threadIdx.x == 0 && block.team.segment == 0)
                write_moments(line.scalar(), sums.x, sums.y);
        }
        return whole;
    }

    SD_DEVICE void differentiate(sd_totals whole) const {
        const bool plain = line.p->finish == SD_FINISH_LOGSUMEXP_GRADIENT;
        sd_gradient_terms terms = {};
        if (plain) {
            const sd_line scalar = line.scalar();
            const sd_norm n = sd_close_with(&scalar, &line.record.inputs, whole, false, false);
            terms.constant =
                static_cast<float>(n.share) * fast_reciprocal(static_cast<float>(n.sum));
        } else {
            terms = gradient_terms_of(line, whole);
        }
        const float shift = shift_of(line.record.f, static_cast<float>(whole.max));
        each_share(block.a.phase == SD_PHASE_FINISH, [&](auto &share) {
            const sd_softmax_factors f = line.record.f;
            if (plain) {
                share.each([&](float &value) {
                    value = forward_finish<false>::result(f, value, 0, {shift, terms.constant});
                });
            } else {
                share.each([&](float &value) { value = fmaf(value, f.shrink, -shift) * f.gain; });
                take_loss_gradient(line, share, terms);
            }
            share.unwind();
            share.write(global(line.record.at[SD_OUT]), false);
        });
    }
};

/* Bare logits have no cap, bias or mask, whose code would break up the loop. */
template <int Width, main_types Inputs, bool Writes, bool Bare>
__global__ void __launch_bounds__(SD_SWEEP_THREADS,
                                  (Writes && Width == 8 ? 768 : 1024) / SD_SWEEP_THREADS)
    softmax_sweep(const __grid_constant__ sd_softmax_args a,
                  const __grid_constant__ sd_softmax_options o) {
    const line_block<mode::loss, false> block(a, o, block_index(a));
    const option_line line =
        block.open(static_cast<int>(a.plan.span) * Width, [&](const sd_line_record &own) {
            if (Writes)
                prefetch_turn<Width>(block, own, 0);
        });
    static constexpr sd_softmax_options none = {};
    const row_sweep<Width, Inputs> sweep = {
        block, line, {a, block.team, {&a.p, Bare ? &none : &o, line.record}, a.plan.skew}};
    sd_line_record &record = line.record;
    sd_totals whole;
    if (Writes && a.phase == SD_PHASE_FINISH) {
        wait_for_previous_kernel();
        const partial known = static_cast<const partial *>(a.merged)[record.index];
        whole = {known.x, known.y};
    } else {
        whole = sweep.measure(Writes);
    }
    if (threadIdx.x == 0)
        record.totals = whole;
    if constexpr (Writes)
        sweep.differentiate(whole);
    block.close();
}

template <bool Bare>
const void *sweep_kernel(const sd_softmax_problem *p) {
    using types = main_types;
    const bool writes = sd_is_gradient(p);
    if (sd_narrows(p))
        return address_of(softmax_sweep<8, types::floats, true, Bare>);
    if (p->in_type == SOFTDOT_F32)
        return address_of(writes ? softmax_sweep<4, types::floats, true, Bare>
                                 : softmax_sweep<4, types::floats, false, Bare>);
    return address_of(!writes                      ? softmax_sweep<8, types::halves, false, Bare>
                      : p->out_type == SOFTDOT_F32 ? softmax_sweep<4, types::halves, true, false>
                                                   : softmax_sweep<8, types::halves, true, Bare>);
}

} // namespace
} // namespace sd

const void *sd_sweep_kernel(const sd_softmax_problem *p, const sd_softmax_options *o) {
    const bool bare = o->cap == 0 && !o->causal && !sd_has(o, SD_BIAS) && !sd_has(o, SD_MASK);
    return bare ? sd::sweep_kernel<true>(p) : sd::sweep_kernel<false>(p);
}
