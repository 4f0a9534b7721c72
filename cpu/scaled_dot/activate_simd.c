/* The experts' activation. Every element takes the same vector steps, wherever it lies in a tile.
 */
#include "cpu/softmax/exp_simd.h"

/* 1 / (1 + e) for positive t and e / (1 + e) for negative t, where e = exp(-|t|) cannot overflow.
 */
SD_INLINE vf sigmoid(vf t) {
    /* exp_of flushes a subnormal result, which a large up would make count. A square does not. */
    const float gain = (float)(SD_LOG2E / 2);
    const exp_constants halved = {vf_set(1), vf_set(gain), vf_set(-127 / gain)};
    vf root = vi_float(vi_or(vf_bits(t), vf_bits(vf_set(-0.0F))));
    exp_of(&halved, 1, &root);
    const vf e = vf_mul(root, root), one = vf_set(1);
    const vi positive = vi_add(vi_shr(vf_bits(t), 31), vi_set(UINT32_MAX)); /* a mask */
    return vf_div(vf_max(vi_float(vi_and(positive, vf_bits(one))), e), vf_add(one, e));
}

SD_INLINE vf load_alternate(const float *from) {
    float lanes[VL];
#pragma omp simd
    for (int64_t lane = 0; lane < VL; lane++)
        lanes[lane] = from[2 * lane];
    return vf_load(lanes);
}

/* A store overwrites only gates and ups that are already loaded. */
static void activate(const sd_gating *gating, float *values, int64_t pitch, int64_t rows,
                     int64_t count) {
    const bool oss = gating->activation == SOFTDOT_ACTIVATION_GPT_OSS, halves = gating->half != 0;
    const float limit = oss ? SD_GPT_OSS_LIMIT : INFINITY;
    const vf most = vf_set(limit), least = vf_set(-limit), offset = vf_set(oss),
             gain = vf_set(oss ? SD_GPT_OSS_GAIN : 1);
    for (int64_t r = 0; r < rows; r++, values += pitch)
        for (int64_t i = 0; i < count; i += VL) {
            vf gate = halves ? vf_load(values + i) : load_alternate(values + 2 * i);
            vf up = halves ? vf_load(values + count + i) : load_alternate(values + 2 * i + 1);
            /* NaN comes through as the second argument. */
            gate = vf_min(most, gate);
            up = vf_add(vf_max(least, vf_min(most, up)), offset);
            vf_store(values + i, vf_mul(vf_mul(gate, sigmoid(vf_mul(gain, gate))), up));
        }
}

void SD_AT_LEVEL(sd_install_activate)(sd_cpu_kernels *kernels) {
    kernels->activate = activate;
}
