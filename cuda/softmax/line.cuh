/* One line with options, from a team's shares to its output, in any phase. Every kernel that takes
 * options only finds its shares, and then calls run_line.
 *
 * The reproducible mode must be compiled with no contraction of multiplications; see
 * backends/softmax/exp_log.h. */
#ifndef SOFTDOT_CUDA_SOFTMAX_LINE_CUH
#define SOFTDOT_CUDA_SOFTMAX_LINE_CUH

#include "cuda/softmax/moments.cuh"

namespace sd {

/* A team settles a line's maximum, then its sum, and going forward perhaps its moments. */
template <mode Mode, bool Interleaved>
using option_team = team<Interleaved, Mode == mode::backward ? 2 : 3>;

/* A thread's terms of a reproducible sum. */
template <int Limbs>
struct tally {
    uint32_t limb[Limbs] = {};

    /* Replaces each of the share's values by what the last step needs, and adds its exp. */
    template <class Share>
    SD_DEVICE tally(const option_line &line, Share &share, float max) {
        const sd_softmax_factors f = line.record.f;
        const bool distances = sd_holds_distances(line.p);
        with_finish<false>(distances ? SD_FINISH_LOG_SOFTMAX : SD_FINISH_SOFTMAX, [&](auto finish) {
            const float shift = fmaxf(max, -FLT_MAX) * (finish.log ? f.shrink : 1);
            share.each([&](float &value) {
                const float d = finish.log ? fmaf(value, f.shrink, -shift) : value - shift;
                const float e = sd_exp2(d, f.exp_gain, f.lowest);
                value = finish.log ? d * f.gain : e;
                add(e);
            });
        });
    }

    SD_DEVICE void add(float rest) {
        /* The first limb is rounded down, so what is left is positive, and one addition rounds it.
         * The two limbs then differ from the CPU's, but not their total. */
        if constexpr (Limbs == 2) {
            const float cut = __fadd_rd(rest, 1);
            limb[0] += sd_bits(cut) - sd_bits(1);
            limb[1] += sd_bits(rest + (1 + 0x1p-23F - cut)) - sd_bits(0x1p-23F);
        } else {
            constexpr float rounders[] = {SD_LIMB_ROUNDERS};
#pragma unroll
            for (int i = 0; i < Limbs; i++) {
                const float rounded = rest + rounders[i];
                limb[i] += sd_bits(rounded) - sd_bits(rounders[i]);
                rest -= rounded - rounders[i];
            }
        }
    }

    /* The first two limbs, in units of the second. */
    SD_DEVICE fixed_point coarse() const {
        return (static_cast<fixed_point>(limb[0]) << 23) + static_cast<int32_t>(limb[1]);
    }
};

template <mode Mode, class Team, class Share>
struct line_run {
    const sd_softmax_args &a;
    const option_line &line;
    const Team &team;
    Share &share;
    sd_phase phase;
    char *staged; /* the output, if that is not where the record says */
    bool repeats; /* another team's line */

    SD_DEVICE bool speaks() const { return team.lane == 0 && !repeats && line.record.live; }

    SD_DEVICE void publish(partial own) const {
        if (speaks())
            static_cast<partial *>(a.partials.data)[line.record.index * a.partials.line_stride +
                                                    team.segment * a.partials.step] = own;
    }

    SD_DEVICE partial merged() const {
        wait_for_previous_kernel();
        return static_cast<const partial *>(a.merged)[line.record.index];
    }

    SD_DEVICE void run() const {
        const bool measures = phase != SD_PHASE_FINISH;
        partial whole =
            measures ? partial{team.template reduce<0>(largest{}, share.max()), 0} : merged();
        const float terms = take_terms(whole.x);
        if (measures)
            whole.y = add_up(terms);
        if (phase == SD_PHASE_MEASURE)
            return publish(whole);
        if constexpr (Share::backward)
            finish_gradient(whole);
        else
            finish_elements({whole.x, whole.y});
        if (Share::backward || (Mode == mode::loss && __builtin_expect(sd_is_gradient(line.p), 0)))
            share.unwind();
        leave({whole.x, whole.y}, false);
    }

    /* The true maximum comes first, and then a sum of integers, which no order changes. */
    SD_DEVICE void run_reproducibly() const {
        constexpr double units[] = {SD_LIMB_UNITS};
        const bool finds_max = phase == SD_PHASE_ALL || phase == SD_PHASE_MAX;
        const float max = finds_max ? team.template reduce<0>(largest{}, share.max()) : merged().x;
        if (phase == SD_PHASE_MAX)
            return publish({max, 0});
        fixed_point *limbs = static_cast<fixed_point *>(a.limbs) + line.record.index * SD_LIMBS;
        if (phase == SD_PHASE_MEASURE)
            return add_to_limbs(limbs, max);

        const tally<2> own(line, share, max);
        double sum = 0;
        if (phase == SD_PHASE_ALL) {
            /* The maximum adds 1, so only 2^18 equal values can wrap around to nothing. */
            const fixed_point whole = team.template reduce<1>(total<fixed_point>{}, own.coarse());
            sum = whole || max == -INFINITY ? static_cast<double>(whole) * units[1] : 0x1p18;
        } else {
#pragma unroll
            for (int i = 0; i < SD_LIMBS; i++)
                sum += static_cast<double>(static_cast<long long>(limbs[i])) * units[i];
        }
        measure_moments();
        const sd_totals whole = {max, max < INFINITY ? sum : NAN};
        sd_norm norm = {whole.sum, 1, 0};
        if (__builtin_expect(sd_lines_differ(line.o), 0))
            norm = norm_of(whole);
        take_last_step(sd_last_step(sd_is_log(line.p), norm));
        leave(whole, !(norm.sum > 0));
    }

  private:
    /* Gives the thread's part of the sum. Going forward, each value becomes its distance from the
     * maximum if the finish needs that, and else the exp of that. */
    SD_DEVICE float take_terms(float max) const {
        const sd_softmax_factors f = line.record.f;
        const float shift = shift_of(f, max);
        if constexpr (Share::backward)
            return sum_of_terms(f, line.p->finish, share, shift);
        if (__builtin_expect(sd_holds_distances(line.p), 0))
            return take_distances(f, share, shift);
        share.each([&](float &value) { value = forward_finish<false>::term(f, value, 0, shift); });
        return tree_sum<Share::count>([&](int n) { return share.x(n); });
    }

    /* Where lines interleave, a lane adds up many warps' sums one after another. */
    SD_DEVICE float add_up(float terms) const {
        using wide = std::conditional_t<Team::interleaved, double, float>;
        return static_cast<float>(
            team.template across_warps<1>(total<wide>{}, team.in_warp().sum(terms)));
    }

    SD_DEVICE void take_last_step(float last) const {
        with_finish<false>(line.p->finish, [&](auto finish) {
            share.each([&](float &value) { value = finish.log ? value + last : value * last; });
        });
    }

    SD_DEVICE void finish_elements(sd_totals whole) const {
        const sd_softmax_options *o = line.o;
        if (__builtin_expect(sd_needs_distances(line.p), 0)) {
            measure_moments();
            if (Mode == mode::loss && line.p->finish == SD_FINISH_LOSS_GRADIENT)
                take_loss_gradient(line, share, gradient_terms_of(line, whole));
            return;
        }
        auto sum = static_cast<float>(whole.sum);
        float share_of_line = 1, lift = 0;
        if (o->zero_empty || sd_has(o, SD_SINK) || sd_has(o, SD_UPSTREAM)) {
            const sd_norm n = norm_of(whole);
            sum = static_cast<float>(n.sum), lift = static_cast<float>(n.lift);
            share_of_line = static_cast<float>(n.share);
        }
        take_last_step(sd_is_log(line.p) ? -lift - logf(sum)
                                         : share_of_line * fast_reciprocal(sum));
    }

    SD_DEVICE void finish_gradient(partial whole) const {
        const sd_softmax_factors f = line.record.f;
        with_finish<true>(line.p->finish, [&](auto finish) {
            int n = 0;
            share.each([&](float &value) {
                /* An empty line of a log-softmax is a constant. */
                const bool constant = finish.log && whole.x == -INFINITY && value == -INFINITY;
                value = constant ? 0 : finish.result(f, value, share.dy(n), {0, whole.y});
                n++;
            });
        });
    }

    /* Of the share's distances, if the call wants them. In a split, one more merge follows. */
    SD_DEVICE void measure_moments() const {
        if (__builtin_expect(!sd_has_moments(line.p, line.o), 1))
            return;
        const float2 sums = team.template reduce<Team::rounds - 1>(
            moment_sums{}, moments_of(share, line.o->entropy));
        if (phase == SD_PHASE_FINISH)
            publish(sums);
        else if (speaks())
            write_moments(line.scalar(), sums.x, sums.y);
    }

    SD_DEVICE sd_norm norm_of(sd_totals whole) const {
        const sd_line scalar = line.scalar();
        return sd_close_with(&scalar, &line.record.inputs, whole, false, false);
    }

    /* The totals are for line_records::close. Lines that share a record have no use for that. */
    SD_DEVICE void leave(sd_totals whole, bool nans) const {
        if (line.o->present && team.lane == 0 && !repeats)
            line.record.totals = whole;
        if (!repeats && sd_writes_elements(line.p, line.o))
            share.write(Share::staged ? staged : global(line.record.at[SD_OUT]), nans);
    }

    SD_DEVICE void add_to_limbs(fixed_point *limbs, float max) const {
        const tally<SD_LIMBS> own(line, share, max);
        const fixed_point fine =
            team.template reduce<0>(total<fixed_point>{}, static_cast<int32_t>(own.limb[2]));
        const fixed_point coarse = team.template reduce<1>(total<fixed_point>{}, own.coarse());
        const fixed_point parts[] = {coarse >> 23, coarse & ((1 << 23) - 1), fine};
#pragma unroll
        for (int i = 0; i < SD_LIMBS; i++)
            if (speaks() && i < sd_limbs_for(a.p.length))
                atomicAdd(limbs + i, parts[i]);
    }
};

/* Takes a share whose loads have started. */
template <mode Mode, class Team, class Share>
SD_DEVICE void run_line(const sd_softmax_args &a, const option_line &line, const Team &team,
                        Share &share, sd_phase phase, char *staged = nullptr,
                        bool repeats = false) {
    share.arrive();
    const line_run<Mode, Team, Share> own = {a, line, team, share, phase, staged, repeats};
    if constexpr (Mode == mode::reproducible)
        own.run_reproducibly();
    else
        own.run();
}

/* A block in which each team has one line, or one segment of it. */
template <mode Mode, bool Interleaved>
struct line_block {
    const sd_softmax_args &a;
    option_team<Mode, Interleaved> team;
    line_records records;

    SD_DEVICE line_block(const sd_softmax_args &args, const sd_softmax_options &o, unsigned index)
        : a(args), team(a.teams, a.teams.scope, index), records{a, o} {}

    /* Gives the team's line. Segments are `span` elements apart. */
    template <class Located>
    SD_DEVICE option_line open(int span, Located located) const {
        if (a.phase < SD_PHASE_FINISH)
            let_next_kernel_start();
        records.open<Mode == mode::backward ? 3 : 2>(team.line - team.slot,
                                                     int64_t{team.segment} * span, located);
        __syncthreads();
        return records.line(team.slot);
    }

    SD_DEVICE void close() const {
        if (a.phase < SD_PHASE_FINISH || !records.have_outputs() || team.segment != 0)
            return;
        __syncthreads();
        records.close<Mode == mode::backward>();
    }

    /* share_of(line) gives the thread's share, which is empty if the line is not live.
     *
     * A call that is Bare has at most a causal mask. Each thread then keeps the little record that
     * there is in its registers, and the compiler sees that all other options are absent. */
    template <bool Bare, class Located, class ShareOf>
    SD_DEVICE void run(int span, Located located, ShareOf share_of) const {
        const auto run_on = [&](const option_line &line, sd_phase phase) SD_INLINED {
            auto share = share_of(line);
            share.fetch(line.record.at);
            run_line<Mode>(a, line, team, share, phase);
        };
        if constexpr (Bare) {
            static constexpr sd_softmax_options none = {
                0, 0, 0, 0, SD_WHOLE_LINES, Mode == mode::forward, false, false, false, 0, {}, {}};
            const line_place place(a, team.line);
            const int64_t base = int64_t{team.segment} * span;
            sd_line_record record = place.record(base);
            if (none.causal)
                place.set_kept_by(records.o, base, record);
            run_on({&a.p, &none, record}, SD_PHASE_ALL);
        } else {
            run_on(open(span, located), a.phase);
            close();
        }
    }
};

/* Calls `pick` with the mode of a call that is not reproducible, as a constant. */
template <class Pick>
const void *with_mode(const sd_softmax_problem &p, Pick pick) {
    return sd_is_backward(&p) ? pick(std::integral_constant<mode, mode::backward>{})
                              : pick(std::integral_constant<mode, mode::loss>{});
}

/* Calls `pick` with the elements that a thread holds, as a constant. */
template <mode Mode, class Pick>
const void *with_values(const sd_cuda_plan &plan, Pick pick) {
    return plan.registers == SD_FEW_VALUES
               ? pick(std::integral_constant<int, SD_FEW_VALUES>{})
               : pick(std::integral_constant<int, SD_MANY_VALUES(Mode == mode::backward)>{});
}

} // namespace sd

#endif
