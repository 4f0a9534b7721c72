/* Softmax with a bias, masks, zeros for empty lines, slices or the reproducible mode, for lines of
 * any length and direction. A team of threads finds the line's true maximum, and then its sum.
 *
 * This file is compiled with no contraction of multiplications; see backends/exp_log.h. */
#include "backends/exp_log.h"
#include "backends/slices.h"
#include "cuda/softmax/share.cuh"
#include "cuda/softmax/team.cuh"

namespace sd {
namespace {

/* A thread's elements: packs, and with Edges perhaps one before the line's first and one after its
 * last. */
template <bool Backward, int Width, int Count, bool Edges>
struct holding {
    const sd_extras_args &a;
    line_share<Backward, Width, Count> body;
    line_share<Backward, 1, 1> head, tail;

    SD_DEVICE holding(const sd_extras_args &args, const line_team &team, const line_start &start)
        : holding(args, team, start, team.live ? args.p.length : 0, head_of(start)) {}

    /* The edges come first, while the body still waits in few registers. */
    SD_DEVICE void load() {
        body.fetch();
        if (has_edges()) {
            head.fetch(), tail.fetch();
            head.arrive(), tail.arrive();
        }
        body.arrive();
    }

    template <class Visit>
    SD_DEVICE void each(Visit visit) {
        visit(body);
        if (has_edges()) {
            visit(head);
            visit(tail);
        }
    }

  private:
    SD_DEVICE bool has_edges() const { return Edges && (head.left > 0 || tail.left > 0); }

    static SD_DEVICE int head_of(const line_start &start) {
        const auto address = static_cast<unsigned>(reinterpret_cast<uintptr_t>(start.at[SD_OUT]));
        return Edges ? static_cast<int>(-address % 16 * Width / 16) : 0;
    }

    /* Lines with edges are longer than a pack. */
    SD_DEVICE holding(const sd_extras_args &args, const line_team &team, const line_start &start,
                      int64_t length, int before)
        : a(args),
          body(a, start,
               before + static_cast<int64_t>(team.segment) * (a.lanes * Count) + team.lane * Width,
               a.lanes * Width, length - (Width - 1)),
          head(a, start, team.lane, 1, team.segment == 0 && team.live ? before : 0),
          tail(a, start, before + ((a.p.length - before) & -Width) + team.lane, 1,
               team.segment == 0 ? length : 0) {}
};

template <class Share>
constexpr int count_of = sizeof(std::remove_reference_t<Share>::value[0]) / sizeof(float);

/* 2^(t * gain2), step for step as the CPU has it. */
SD_DEVICE float reproducible_exp(const sd_extras_args &a, float t) {
    constexpr float fit[] = {SD_EXP_FIT};
    t = fmaxf(t, a.lowest);
    const float biased = fmaf(t, a.gain2, SD_EXP_MAGIC),
                rest = fmaf(t, a.gain2, SD_EXP_MAGIC - biased);
    float p = fit[0];
#pragma unroll
    for (int i = 1; i < 6; i++)
        p = fmaf(p, rest, fit[i]);
    return p * sd_float(sd_bits(biased) << 23);
}

/* A thread's terms of a reproducible sum. */
template <int Limbs>
struct tally {
    uint32_t limb[Limbs] = {};

    SD_DEVICE void add(float rest) {
        /* Cutting the first limb down leaves a positive rest, whose rounder then takes no step of
         * its own. The two limbs differ from the CPU's, but not their total. */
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

/* Replaces each logit by what the last step needs, as use(count, exp) calls exp(n) for each of a
 * share's. */
template <bool Reproducible, bool Log, class Holding, class Use>
SD_DEVICE void take_exps(const sd_extras_args &a, Holding &own, float max, Use use) {
    const float shift = fmaxf(max, -FLT_MAX) * (Log ? a.factors.shrink : 1);
    own.each([&](auto &share) {
        use(std::integral_constant<int, count_of<decltype(share)>>{}, [&](int n) {
            float &z = share.value[0][n];
            const float d = Log ? fmaf(z, a.factors.shrink, -shift) : z - shift;
            const float e = Reproducible ? reproducible_exp(a, d) : fast_exp2(d * a.gain2);
            z = Log ? d * a.factors.gain : e;
            return e;
        });
    });
}

template <int Limbs, class Holding>
SD_DEVICE tally<Limbs> tally_exps(const sd_extras_args &a, Holding &own, float max) {
    tally<Limbs> t;
    with_constant(a.p.log, [&](auto log) {
        take_exps<true, decltype(log)::value>(a, own, max, [&](auto count, auto exp) {
#pragma unroll
            for (int n = 0; n < decltype(count)::value; n++)
                t.add(exp(n));
        });
    });
    return t;
}

SD_DEVICE fixed_point *limbs_of(const sd_extras_args &a, const line_team &team) {
    return static_cast<fixed_point *>(a.limbs) + (team.live ? team.line : 0) * SD_LIMBS;
}

/* Integers add up alike in any order. */
template <class Holding>
SD_DEVICE void add_to_limbs(const sd_extras_args &a, const line_team &team, Holding &own,
                            float max) {
    const tally<SD_LIMBS> t = tally_exps<SD_LIMBS>(a, own, max);
    const fixed_point coarse = team.sum(t.coarse()),
                      fine = team.sum(static_cast<fixed_point>(static_cast<int32_t>(t.limb[2])), 0);
    const fixed_point parts[] = {coarse >> 23, coarse & ((1 << 23) - 1), fine};
#pragma unroll
    for (int i = 0; i < SD_LIMBS; i++)
        if (team.lane == 0 && team.live && i < sd_limbs_for(a.p.length))
            atomicAdd(limbs_of(a, team) + i, parts[i]);
}

template <class Holding>
SD_DEVICE double reproducible_sum(const sd_extras_args &a, const line_team &team, Holding &own,
                                  float max) {
    constexpr double units[] = {SD_LIMB_UNITS};
    const tally<2> t = tally_exps<2>(a, own, max);
    double sum = 0;
    if (a.phase == SD_PHASE_BOTH) {
        /* The maximum adds 1, so only 2^18 equal values can wrap around to nothing. */
        const fixed_point whole = team.sum(t.coarse());
        sum = whole || max == -INFINITY ? static_cast<double>(whole) * units[1] : 0x1p18;
    } else {
#pragma unroll
        for (int i = 0; i < SD_LIMBS; i++)
            sum += static_cast<double>(static_cast<long long>(limbs_of(a, team)[i])) * units[i];
    }
    return max < INFINITY ? sum : NAN;
}

SD_DEVICE partial given_totals(const sd_extras_args &a, const line_team &team) {
    wait_for_previous_kernel();
    return static_cast<const partial *>(a.totals)[team.live ? team.line : 0];
}

SD_DEVICE void publish(const sd_extras_args &a, const line_team &team, partial own) {
    if (team.lane == 0 && team.live)
        static_cast<partial *>(a.partials)[team.line * a.segments + team.segment] = own;
}

/* Takes the values to their results, times `factor` or for a logarithm plus it. */
template <bool Reproducible, class Holding>
SD_DEVICE void write_results(const sd_extras_args &a, Holding &own, float factor) {
    own.each([&](auto &share) {
        with_constant(a.p.log, [&](auto log) {
#pragma unroll
            for (float &value : share.value[0])
                value = decltype(log)::value ? value + factor : value * factor;
        });
        share.store(Reproducible && isnan(factor));
    });
}

template <bool Reproducible, class Holding>
SD_DEVICE void forward(const sd_extras_args &a, const line_team &team, Holding &own) {
    partial whole = {-INFINITY, 0};
    if (a.phase <= SD_PHASE_MEASURE) {
        own.each([&](auto &share) {
#pragma unroll
            for (float value : share.value[0])
                whole.x = max_or_nan(whole.x, value);
        });
        whole.x = team.max(whole.x);
    } else {
        whole = given_totals(a, team);
    }
    if constexpr (Reproducible) {
        if (a.phase == SD_PHASE_MEASURE) {
            publish(a, team, whole);
        } else if (a.phase == SD_PHASE_SUM) {
            add_to_limbs(a, team, own, whole.x);
        } else {
            double sum = reproducible_sum(a, team, own, whole.x);
            sum = sum != 0 ? sum : a.e.zero_empty ? 1 : NAN;
            write_results<true>(a, own,
                                a.p.log ? static_cast<float>(0 - sd_log_sum(sum))
                                        : 1 / static_cast<float>(sum));
        }
    } else {
        float terms = 0;
        with_constant(a.p.log, [&](auto log) {
            take_exps<false, decltype(log)::value>(a, own, whole.x, [&](auto count, auto exp) {
                terms += tree_sum<decltype(count)::value>(exp);
            });
        });
        if (a.phase != SD_PHASE_FINISH)
            whole.y = team.sum(terms);
        const float sum = whole.y == 0 && a.e.zero_empty ? 1 : whole.y;
        if (a.phase == SD_PHASE_MEASURE)
            publish(a, team, whole);
        else
            write_results<false>(a, own, a.p.log ? -logf(sum) : fast_reciprocal(sum));
    }
}

template <class Holding>
SD_DEVICE void backward(const sd_extras_args &a, const line_team &team, Holding &own) {
    using op = softmax<SOFTDOT_F32, SOFTDOT_F32, true>;
    float terms = 0;
    with_constant(a.p.log, [&](auto log) {
        own.each([&](auto &share) {
            terms += tree_sum<count_of<decltype(share)>>([&](int n) {
                return op::term<decltype(log)::value>(a.factors, share.value[0][n],
                                                      share.value[1][n], 0);
            });
        });
    });
    /* Where empty lines are constants, the maximum of y shows them. */
    partial whole = {0, 0};
    if (a.phase == SD_PHASE_FINISH) {
        whole = given_totals(a, team);
    } else {
        if (a.e.zero_empty) {
            whole.x = -INFINITY;
            own.each([&](auto &share) { whole.x = max_or_nan(whole.x, share.largest()); });
            whole.x = team.max(whole.x);
        }
        whole.y = team.sum(terms);
    }
    if (a.phase == SD_PHASE_MEASURE) {
        publish(a, team, whole);
        return;
    }
    own.each([&](auto &share) {
        with_constant(a.p.log, [&](auto log) {
            constexpr bool Log = decltype(log)::value;
#pragma unroll
            for (int n = 0; n < count_of<decltype(share)>; n++) {
                float &y = share.value[0][n];
                y = Log && whole.x == -INFINITY && y == -INFINITY
                        ? 0
                        : op::result<Log>(a.factors, y, share.value[1][n], {0, whole.y});
            }
        });
        share.hide(0);
        share.store(false);
    });
}

enum class mode { plain, reproducible, backward };

template <mode Mode, int Width, int Count, bool Edges>
__global__ void __launch_bounds__(1024) softmax_extras(const __grid_constant__ sd_extras_args a) {
    if (a.phase == SD_PHASE_MEASURE || a.phase == SD_PHASE_SUM)
        let_next_kernel_start();
    unsigned slow = a.phase == SD_PHASE_FINISH ? gridDim.x - 1 - blockIdx.x : blockIdx.x;
    const int fast = take_digit(slow, a.per_block);
    const line_team team(a, a.tiles_together ? fast : slow,
                         a.tiles_together ? static_cast<int>(slow) : fast);
    const line_start start(a, team.live ? team.line : 0);
    holding<Mode == mode::backward, Width, Count, Edges> own(a, team, start);
    own.load();
    if constexpr (Mode == mode::backward)
        backward(a, team, own);
    else
        forward<Mode == mode::reproducible>(a, team, own);
}

/* Between the launches of a split, or at either end of a slice's. */
__global__ void __launch_bounds__(1024) softmax_totals(const __grid_constant__ sd_extras_args a) {
    let_next_kernel_start();
    const line_team team(a, blockIdx.x, 0);
    const partial *parts = static_cast<const partial *>(a.partials) + team.line * a.segments;
    const int count = team.live && a.e.stage != SD_FINISH ? a.segments : 0;
    wait_for_previous_kernel();

    float max = -INFINITY;
    for (int i = team.lane; i < count; i += a.lanes)
        max = max_or_nan(max, parts[i].x);
    max = team.max(max);
    double sum = 0;
    for (int i = team.lane; i < count; i += a.lanes)
        sum += parts[i].y * (a.p.backward ? 1 : weight_of<false>(a.factors, parts[i].x, max));
    sd_totals whole = {max, team.sum(sum)};
    if (team.lane > 0 || !team.live)
        return;

    int64_t offset[SD_EXTRA_VIEWS];
    sd_loop_offsets(&a.e.lines, team.line, SD_EXTRA_VIEWS, offset);
    if (a.e.stage == SD_MEASURE) {
        sd_write_stats(&a.p, &a.e, offset, whole);
        return;
    }
    if (a.e.stage == SD_FINISH)
        whole = sd_read_stats(&a.p, &a.e, offset);
    static_cast<partial *>(a.totals)[team.line] = {static_cast<float>(whole.max),
                                                   static_cast<float>(whole.sum)};
    for (int i = 0; i < SD_LIMBS && a.limbs; i++)
        limbs_of(a, team)[i] = 0;
}

template <mode Mode>
const void *extras_kernel(int width, int values, bool edges) {
    const auto of_count = [=](auto count) {
        constexpr int Count = decltype(count)::value;
        if (edges)
            return address_of(width == 4 ? softmax_extras<Mode, 4, Count, true>
                                         : softmax_extras<Mode, 8, Count, true>);
        return address_of(width == 1   ? softmax_extras<Mode, 1, Count, false>
                          : width == 4 ? softmax_extras<Mode, 4, Count, false>
                                       : softmax_extras<Mode, 8, Count, false>);
    };
    return values == SD_FEW_VALUES
               ? of_count(std::integral_constant<int, SD_FEW_VALUES>{})
               : of_count(std::integral_constant<int, SD_MANY_VALUES(Mode == mode::backward)>{});
}

} // namespace
} // namespace sd

const void *sd_extras_kernel(const sd_extras_args *args, const sd_cuda_plan *plan, bool edges) {
    using sd::mode;
    const int width =
        plan->kernel == SD_CUDA_EXTRAS_PACKED ? 16 / sd_softmax_bytes(&args->p, SD_OUT) : 1;
    return args->p.backward ? sd::extras_kernel<mode::backward>(width, plan->values, edges)
           : args->e.reproducible
               ? sd::extras_kernel<mode::reproducible>(width, plan->values, edges)
               : sd::extras_kernel<mode::plain>(width, plan->values, edges);
}

const void *sd_totals_kernel(void) {
    return sd::address_of(sd::softmax_totals);
}
