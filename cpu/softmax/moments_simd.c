/* The kernels for what entropy and label smoothing add to a loss. Both take a run of held values,
 * which `gain` turns into distances d from the maximum. */
#include "cpu/softmax/exp_simd.h"

#define SPARE 0x1p13F /* room in the exponent for the sum of a panel's distances */

/* The distances of WAYS vectors, cut off where their exps become 0, and those exps. */
SD_INLINE void distances_and_exps(const float *held, int64_t i, int64_t count, vf gain, vf *d,
                                  vf *e) {
    const exp_constants c = {vf_set(1), vf_set((float)SD_LOG2E), vf_set((float)(-127 * SD_LN2))};
    EACH (j, WAYS) {
        const vf own = i + j * VL < count
                           ? load_until(SOFTDOT_F32, held, i + j * VL, count, -INFINITY)
                           : vf_set(-INFINITY);
        e[j] = vf_mul(own, gain);
        d[j] = vf_max(c.lowest, e[j]);
    }
    exp_of(&c, WAYS, e);
}

static sd_moments moments(const float *held, int64_t count, float gain, bool weighted) {
    vsum products = vsum_zero();
    for (int64_t i = 0; weighted && i < count; i += WAYS * VL) {
        vf d[WAYS], e[WAYS];
        distances_and_exps(held, i, count, vf_set(gain), d, e);
        EACH (j, WAYS)
            e[j] = vf_mul(e[j], d[j]);
        products = vsum_add(products, add_tree(WAYS, e));
    }
    /* Kahan's sum would turn -inf into NaN, so short runs are added as doubles. */
    double distances = 0;
    int64_t i = 0;
    for (; i + STEP <= count; i += STEP) {
        vf terms[TERMS];
        EACH (j, TERMS)
            terms[j] = vf_mul(vf_load(held + i + j * VL), vf_set(1 / SPARE));
        distances += vf_sum(add_tree(TERMS, terms));
    }
    for (distances *= SPARE; i < count; i++)
        distances += held[i];
    return (sd_moments){weighted ? vf_sum(products.total) : NAN, distances * gain};
}

static void loss_gradient(float *held, int64_t count, float gain, sd_gradient_terms terms) {
    const vf constant = vf_set(terms.constant), slope = vf_set(terms.slope),
             uniform = vf_set(terms.uniform);
    for (int64_t i = 0; i < count; i += WAYS * VL) {
        vf d[WAYS], e[WAYS];
        distances_and_exps(held, i, count, vf_set(gain), d, e);
        EACH (j, WAYS)
            if (i + j * VL < count)
                store_until(SOFTDOT_F32, (char *)held, i + j * VL, count,
                            vf_fma(e[j], vf_fma(d[j], slope, constant), uniform), false);
    }
}

void SD_AT_LEVEL(sd_install_moments)(sd_cpu_kernels *kernels) {
    kernels->moments = moments;
    kernels->loss_gradient = loss_gradient;
}
