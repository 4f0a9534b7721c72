/* The kernels of the reproducible mode, which docs/numerics.md defines.
 *
 * Each exp is cut into limbs of 23 bits by adding constants whose last place is the limb's. The
 * limbs are summed as integers, so neither the order nor the grouping of terms changes a bit. */
#define SD_ALWAYS_FUSE
#include "cpu/softmax/exp_simd.h"
#include "cpu/softmax/fetch_simd.h"

#define MOST_TERMS INT64_C(248) /* that a 32-bit lane can add up */

static const float rounders[SD_LIMBS] = {SD_LIMB_ROUNDERS};
static const double units[SD_LIMBS] = {SD_LIMB_UNITS};

/* Sums of rounded values' bits, and the union of the exps' bits. */
typedef struct tally {
    vi limb[SD_LIMBS], seen;
} tally;

SD_INLINE tally empty_tally(void) {
    return (tally){{vi_set(0), vi_set(0), vi_set(0)}, vi_set(0)};
}

typedef struct adding {
    exp_constants constants;
    vf gain;
    bool fine; /* the third limb is in use */
} adding;

SD_INLINE adding adding_of(const sd_softmax_math *math, int64_t row) {
    const sd_softmax_factors *f = math->factors + (math->per_line ? row : 0);
    return (adding){exp_constants_of(f), vf_set(f->gain), math->limbs == SD_LIMBS};
}

SD_INLINE void add_limb(tally *t, int limb, int count, vf *rest) {
    const vf rounder = vf_set(rounders[limb]);
    EACH (j, count) {
        const vf rounded = vf_add(rest[j], rounder);
        t->limb[limb] = vi_add(t->limb[limb], vf_bits(rounded));
        rest[j] = vf_sub(rest[j], vf_sub(rounded, rounder));
    }
}

SD_INLINE void add_exps(const adding *a, int count, vf *e, tally *t) {
    EACH (j, count)
        t->seen = vi_or(t->seen, vf_bits(e[j]));
    add_limb(t, 0, count, e);
    add_limb(t, 1, count, e);
    if (a->fine)
        add_limb(t, 2, count, e);
}

/* Holds `count` vectors, `pitch` apart, and adds their exps. A logarithm's held value already has
 * its gain, so that the last step rounds the same whether it is fused or not. */
SD_INLINE void add_terms(bool log, const adding *a, int count, float *held, int64_t pitch, vf shift,
                         tally *t) {
    vf e[WAYS];
    EACH (j, count) {
        const vf z = vf_load(held + j * pitch);
        e[j] = vf_sub(log ? vf_mul(z, a->constants.shrink) : z, shift);
        if (log)
            vf_store(held + j * pitch, vf_mul(e[j], a->gain));
    }
    exp_of(&a->constants, count, e);
    if (!log)
        EACH (j, count)
            vf_store(held + j * pitch, e[j]);
    add_exps(a, count, e, t);
}

/* A limb's sums after `terms` vectors. */
SD_INLINE vi limb_of(const tally *t, int limb, int64_t terms) {
    return vi_add(t->limb[limb], vi_set(0 - (uint32_t)terms * sd_bits(rounders[limb])));
}

/* 1 in the lanes that met a NaN, and else 0: no other exp has the top bit of the exponent. */
SD_INLINE vi spoiled(const tally *t) {
    return vi_shr(vi_shl(t->seen, 1), 31);
}

typedef struct lanes {
    int32_t lane[VL];
} lanes;

SD_INLINE lanes lanes_of(vi v) {
    lanes l;
    memcpy(&l, &v, sizeof l);
    return l;
}

/* Adds each lane of a limb to a sum of its own. */
SD_INLINE void add_lanes(int limb, vi integers, vi nans, double *sum) {
    const lanes l = lanes_of(integers), bad = lanes_of(nans);
#pragma omp simd
    for (int64_t i = 0; i < VL; i++)
        sum[i] += l.lane[i] * units[limb] + sd_float(bad.lane[i] ? SD_F32_NAN : 0);
}

/* ---- A line along each row ---- */

SD_INLINE void add_held(const adding *a, const float *held, tally *t) {
    vf e[WAYS];
    EACH (j, WAYS)
        e[j] = vf_load(held + j * VL);
    add_exps(a, WAYS, e, t);
}

/* Of elements [first, end) of a row. With `lagging`, exps are added two turns after they are held,
 * which cuts one long chain of latencies into two that run side by side. */
SD_INLINE tally tally_range(bool log, bool lagging, const adding *a, const sd_panel *panel,
                            int64_t row, int64_t first, int64_t end, float max) {
    const int64_t turn = WAYS * VL, lag = 2 * turn;
    float *held = panel->values + row * panel->pitch;
    const vf shift = shift_of(&a->constants, log, vf_set(max));
    tally t = empty_tally();
    int64_t i = first;
    for (; i + turn <= end; i += turn) {
        fetch_along(panel, row, i, WAYS);
        if (!lagging) {
            add_terms(log, a, WAYS, held + i, VL, shift, &t);
            continue;
        }
        hold_vectors(SOFTDOT_F32, false, &a->constants, WAYS, shift, (const char *)held, held, i);
        if (i >= first + lag)
            add_held(a, held + i - lag, &t);
    }
    for (int64_t k = sd_max(first, i - lag); lagging && k < i; k += turn)
        add_held(a, held + k, &t);
    for (; i < end; i += VL)
        add_terms(log, a, 1, held + i, VL, shift, &t);
    return t;
}

SD_INLINE void long_rows(bool log, const sd_softmax_math *math, const sd_panel *panel,
                         const sd_kept *kept, sd_partials part) {
    for (int64_t r = 0; r < panel->rows; r++) {
        const adding own = adding_of(math, r), *a = &own;
        const sd_kept range = sd_kept_of(panel, kept, r);
        const int64_t count = sd_round_up(range.end, VL);
        double sums[SD_LIMBS][VL] = {{0}};
        for (int64_t first = range.first / VL * VL; first < count; first += MOST_TERMS * VL) {
            const int64_t end = sd_min(first + MOST_TERMS * VL, count);
            const tally t = tally_range(log, !log, a, panel, r, first, end, part.max[r]);
            EACH (limb, SD_LIMBS)
                if (limb < 2 || a->fine)
                    add_lanes((int)limb, limb_of(&t, (int)limb, (end - first) / VL),
                              limb ? vi_set(0) : spoiled(&t), sums[limb]);
        }
        for (int limb = 0; limb < 2 + a->fine; limb++) {
            double sum = 0;
#pragma omp simd reduction(+ : sum)
            for (int64_t i = 0; i < VL; i++)
                sum += sums[limb][i];
            part.sum[limb * part.limb_pitch + r] = sum;
        }
    }
}

/* A whole row fits one 32-bit lane, so a transposition adds up VL rows at once. */
SD_INLINE void short_rows(bool log, const sd_softmax_math *math, const sd_panel *panel,
                          const sd_kept *kept, sd_partials part) {
    vf each[3][VL];
    memset(each, 0, sizeof each);
    for (int64_t first = 0; first < panel->rows; first += VL) {
        for (int64_t r = first; r < sd_min(first + VL, panel->rows); r++) {
            const adding a = adding_of(math, r);
            const sd_kept range = sd_kept_of(panel, kept, r);
            const int64_t start = range.first / VL * VL, end = sd_round_up(range.end, VL);
            const tally t = tally_range(log, false, &a, panel, r, start, end, part.max[r]);
            EACH (limb, 2)
                each[limb][r - first] = vi_float(limb_of(&t, (int)limb, (end - start) / VL));
            each[2][r - first] = vi_float(spoiled(&t));
        }
        EACH (limb, 2) {
            double *sum = memset(part.sum + limb * part.limb_pitch + first, 0, VL * sizeof(double));
            add_lanes((int)limb, vf_bits(reduce_each(BY_INTEGER_SUM, each[limb])),
                      limb ? vi_set(0) : vf_bits(reduce_each(BY_INTEGER_SUM, each[2])), sum);
        }
    }
}

static void rows_sum_fixed(const sd_softmax_math *math, const sd_panel *given, const sd_kept *kept,
                           sd_partials part) {
    const sd_panel panel = *given;
    if (panel.width > MOST_TERMS || math->limbs == SD_LIMBS)
        math->log ? long_rows(true, math, &panel, kept, part)
                  : long_rows(false, math, &panel, kept, part);
    else
        math->log ? short_rows(true, math, &panel, kept, part)
                  : short_rows(false, math, &panel, kept, part);
}

/* ---- A line down each column ---- */

SD_INLINE void add_rows(bool log, const adding *each, int count, const sd_panel *panel, int64_t row,
                        const float *max, tally *tallies, fetcher *next) {
    for (int64_t c = 0; c < panel->pitch; c += VL) {
        const adding *a = &each[c / VL];
        tally t = tallies[c / VL];
        fetch(next, count);
        add_terms(log, a, count, panel->values + row * panel->pitch + c, panel->pitch,
                  shift_of(&a->constants, log, vf_load(max + c)), &t);
        tallies[c / VL] = t;
    }
}

static void add_tallies(int limbs, const tally *tallies, int64_t terms, int64_t pitch,
                        sd_partials part) {
    for (int64_t c = 0; c < pitch; c += VL)
        EACH (limb, SD_LIMBS)
            if (limb < limbs)
                add_lanes((int)limb, limb_of(&tallies[c / VL], (int)limb, terms),
                          limb ? vi_set(0) : spoiled(&tallies[c / VL]),
                          part.sum + limb * part.limb_pitch + c);
}

SD_INLINE void columns_as(bool log, const sd_softmax_math *math, const sd_panel *panels,
                          sd_partials part) {
    const sd_panel panel = panels[SD_IN];
    adding a[SD_PANEL_WIDTH / VL];
    for (int64_t c = 0; c < panel.pitch; c += VL) {
        float gain[VL];
        for (int64_t lane = 0; lane < VL && log; lane++)
            gain[lane] = math->factors[math->per_line ? sd_min(c + lane, panel.width - 1) : 0].gain;
        a[c / VL] = (adding){constants_of_columns(math, c, panel.width),
                             log ? vf_load(gain) : vf_set(1), math->limbs == SD_LIMBS};
    }
    fetcher next = fetcher_of(&panel, sd_unit_bytes(math->in_type));
    tally tallies[SD_PANEL_WIDTH / VL];
    for (int limb = 0; limb < math->limbs; limb++)
        memset(part.sum + limb * part.limb_pitch, 0, (size_t)panel.pitch * sizeof(double));
    for (int64_t first = 0; first < panel.rows; first += MOST_TERMS) {
        const int64_t end = sd_min(first + MOST_TERMS, panel.rows);
        for (int64_t c = 0; c < panel.pitch; c += VL)
            tallies[c / VL] = empty_tally();
        int64_t r = first;
        for (; r + WAYS <= end; r += WAYS)
            add_rows(log, a, WAYS, &panel, r, part.max, tallies, &next);
        for (; r < end; r++)
            add_rows(log, a, 1, &panel, r, part.max, tallies, &next);
        add_tallies(math->limbs, tallies, end - first, panel.pitch, part);
    }
}

static void panel_sum_fixed(const sd_softmax_math *math, const sd_panel *panels, sd_partials part) {
    math->log ? columns_as(true, math, panels, part) : columns_as(false, math, panels, part);
}

void SD_AT_LEVEL(sd_install_reproducible)(sd_cpu_kernels *kernels) {
    kernels->rows_sum_fixed = rows_sum_fixed;
    kernels->panel_sum_fixed = panel_sum_fixed;
}
