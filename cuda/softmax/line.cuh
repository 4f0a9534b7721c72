/* One line with options, from a team's shares to its output, in any phase. Every kernel that takes
 * options only finds its team and its shares, and then calls run_line.
 *
 * The reproducible mode must be compiled with no contraction of multiplications; see
 * backends/softmax/exp_log.h. */
#ifndef SOFTDOT_CUDA_SOFTMAX_LINE_CUH
#define SOFTDOT_CUDA_SOFTMAX_LINE_CUH

#include "cuda/softmax/moments.cuh"

namespace sd {

/* The rounds that a team needs. The last is for moments, in the modes that can have them. */
template <mode Mode, bool Interleaved>
constexpr int rounds_for = (Interleaved || Mode == mode::reproducible ? 2 : 1) +
                           (Mode == mode::distances || Mode == mode::reproducible);

/* A thread's terms of a reproducible sum. */
template <int Limbs>
struct tally {
    uint32_t limb[Limbs] = {};

    /* Replaces each of the share's values by what the last step needs, and adds its exp. */
    template <class Share>
    SD_DEVICE tally(const option_line &line, Share &share, float max) {
        const sd_softmax_factors &f = line.f;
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
    bool live, speaks = live && team.lane == 0; /* for the team */

    SD_DEVICE void publish(partial own) const {
        if (speaks)
            static_cast<partial *>(a.partials.data)[line.index * a.partials.line_stride +
                                                    team.segment * a.partials.step] = own;
    }

    SD_DEVICE partial merged() const {
        wait_for_previous_kernel();
        return static_cast<const partial *>(a.merged)[line.index];
    }

    SD_DEVICE void run() const {
        const sd_softmax_factors &f = line.f;
        const partial whole =
            phase == SD_PHASE_FINISH ? merged() : measure(team, f, line.p->finish, share);
        if (phase == SD_PHASE_MEASURE)
            return publish(whole);
        if constexpr (Mode == mode::distances) {
            const float shift = shift_of(f, whole.x);
            share.each([&](float &value) { value = fmaf(value, f.shrink, -shift) * f.gain; });
            measure_moments();
            if (line.p->finish == SD_FINISH_LOSS_GRADIENT)
                take_loss_gradient(line, share, {whole.x, whole.y});
        } else {
            finish_elements(whole);
        }
        if (Share::backward || __builtin_expect(sd_is_gradient(line.p), 0))
            share.unwind();
        if (live && sd_writes_elements(line.p, line.o))
            share.write(false);
        write_line_values({whole.x, whole.y});
    }

    /* The true maximum comes first, and then a sum of integers, which no order changes. */
    SD_DEVICE void run_reproducibly() const {
        constexpr double units[] = {SD_LIMB_UNITS};
        const bool finds_max = phase == SD_PHASE_ALL || phase == SD_PHASE_MAX;
        const float max = finds_max ? team.template reduce<0>(largest{}, share.max()) : merged().x;
        if (phase == SD_PHASE_MAX)
            return publish({max, 0});
        fixed_point *limbs = static_cast<fixed_point *>(a.limbs) + line.index * SD_LIMBS;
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
            norm = sd_close_line(&line, whole, false, false);
        with_finish<false>(line.p->finish, [&](auto finish) {
            const float last = sd_last_step(finish.log, norm);
            share.each([&](float &value) { value = finish.log ? value + last : value * last; });
        });
        if (live && sd_writes_elements(line.p, line.o))
            share.write(!(norm.sum > 0));
        write_line_values(whole);
    }

  private:
    SD_DEVICE void finish_elements(partial whole) const {
        const sd_softmax_factors &f = line.f;
        line_factors own;
        with_finish<Share::backward>(line.p->finish,
                                     [&](auto finish) { own = finish.of_line(f, whole); });
        if (!Share::backward && __builtin_expect(sd_lines_differ(line.o), 0))
            own.last = sd_last_step(sd_is_log(line.p),
                                    sd_close_line(&line, {whole.x, whole.y}, false, false));
        with_finish<Share::backward>(line.p->finish, [&](auto finish) {
            int n = 0;
            share.each([&](float &value) {
                /* An empty line of a log-softmax is a constant. */
                const bool constant =
                    Share::backward && finish.log && whole.x == -INFINITY && value == -INFINITY;
                value = constant ? 0 : finish.result(f, value, share.dy(n), own);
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
        else if (speaks)
            write_moments(line, sums.x, sums.y);
    }

    /* This comes last, when the share no longer fills the registers. */
    SD_DEVICE void write_line_values(sd_totals whole) const {
        constexpr unsigned outputs = 1U << SD_LOGSUMEXP | 1U << SD_DSINK | 1U << SD_STATISTICS;
        if (!(line.o->present & outputs) || !speaks || team.segment != 0)
            return;
        if (Share::backward)
            sd_close_gradient(&line, whole.sum, false);
        else
            sd_close_line(&line, whole, true, false);
    }

    SD_DEVICE void add_to_limbs(fixed_point *limbs, float max) const {
        const tally<SD_LIMBS> own(line, share, max);
        const fixed_point fine =
            team.template reduce<0>(total<fixed_point>{}, static_cast<int32_t>(own.limb[2]));
        const fixed_point coarse = team.template reduce<1>(total<fixed_point>{}, own.coarse());
        const fixed_point parts[] = {coarse >> 23, coarse & ((1 << 23) - 1), fine};
#pragma unroll
        for (int i = 0; i < SD_LIMBS; i++)
            if (speaks && i < sd_limbs_for(a.p.length))
                atomicAdd(limbs + i, parts[i]);
    }
};

/* A team that is not `live` has some other team's line, and writes nothing. */
template <mode Mode, class Team, class Share>
SD_DEVICE void run_line(const sd_softmax_args &a, const option_line &line, const Team &team,
                        Share &share, sd_phase phase, bool live) {
    if (phase < SD_PHASE_FINISH)
        let_next_kernel_start();
    share.fetch(sd_kept_range(&line));
    share.arrive();
    const line_run<Mode, Team, Share> own = {a, line, team, share, phase, live};
    if constexpr (Mode == mode::reproducible)
        own.run_reproducibly();
    else
        own.run();
}

/* Calls `pick` with the mode of a call that is not reproducible, as a constant. */
template <class Pick>
const void *with_mode(const sd_softmax_problem &p, Pick pick) {
    return sd_is_backward(&p)       ? pick(std::integral_constant<mode, mode::backward>{})
           : sd_needs_distances(&p) ? pick(std::integral_constant<mode, mode::distances>{})
                                    : pick(std::integral_constant<mode, mode::forward>{});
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
