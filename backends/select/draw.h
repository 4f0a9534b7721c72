/* The arithmetic of sampling, which docs/sampling.md promises to users: the weights, the cuts and
 * the random number. No multiplication here may be fused with an addition unless the code says so.
 */
#ifndef SOFTDOT_BACKENDS_SELECT_DRAW_H
#define SOFTDOT_BACKENDS_SELECT_DRAW_H

#include "backends/select/row.h"

/* ---- Settings ---- */

SD_INLINE uint64_t sd_counter_setting(const sd_select_row *r, int view, uint64_t number) {
    const char *from = sd_select_at(r, view, 0);
    return !from                                       ? number
           : r->select->view[view].type == SOFTDOT_I32 ? *(const uint32_t *)from
                                                       : *(const uint64_t *)from;
}

SD_INLINE float sd_float_setting(const sd_select_row *r, int view, float number) {
    const char *from = sd_select_at(r, view, 0);
    return from ? (float)sd_load_double(r->select->view[view].type, from) : number;
}

SD_INLINE sd_settings sd_settings_of(const sd_select_row *r) {
    const sd_settings *all = &r->select->settings;
    const sd_optional_view *view = r->select->view;
    const char *top_k = sd_select_at(r, SD_TOP_KS, 0);
    const sd_settings own = {
        sd_counter_setting(r, SD_SEEDS, all->seed),
        sd_counter_setting(r, SD_STEPS, all->step),
        sd_counter_setting(r, SD_STREAMS, (uint64_t)sd_offset_in(&r->line, &view[SD_STREAMS])),
        top_k ? sd_load_integer(view[SD_TOP_KS].type, top_k) : all->top_k,
        sd_float_setting(r, SD_TEMPERATURES, all->temperature),
        sd_float_setting(r, SD_TOP_PS, all->top_p),
        sd_float_setting(r, SD_MIN_PS, all->min_p)};
    return own;
}

/* ---- Weights ---- */

/* A weight is an integer: exp((value - max) / temperature) in units of 2^-bits. */
typedef struct sd_weighing {
    float max, gain, lowest;
    int bits;
} sd_weighing;

/* A row's weights must add up within 63 bits. */
SD_INLINE sd_weighing sd_weighing_of(float max, float temperature, int64_t length) {
    const float gain = sd_finite_float(SD_LOG2E / temperature);
    sd_weighing w = {max, gain, -127 / gain, 40};
    while (length > INT64_C(1) << (63 - w.bits))
        w.bits--;
    return w;
}

SD_INLINE float sd_power_of_two(int exponent) {
    return sd_float((uint32_t)(127 + exponent) << 23);
}

SD_INLINE uint64_t sd_integer_weight(const sd_weighing *w, float value) {
    const float weight = sd_exp2(value - w->max, w->gain, w->lowest) * sd_power_of_two(w->bits);
#ifdef __CUDA_ARCH__
    return __float2ull_rn(weight);
#else
    return (uint64_t)rintf(weight);
#endif
}

/* ---- Cuts ---- */

/* The weight that top-p must keep. */
SD_INLINE uint64_t sd_share_of(uint64_t total, float share) {
    const uint64_t needed = (uint64_t)ceil((double)total * share);
    return needed < 1 ? 1 : needed > total ? total : needed;
}

/* The least float that is not below max + temperature * log(share), and is finite. */
SD_INLINE float sd_value_with_share(float max, float temperature, double share) {
    const double exact = max + temperature * sd_log_sum(share);
    const float near = exact > -FLT_MAX ? (float)exact : -FLT_MAX;
    return near < exact ? sd_value_of(sd_key_of(near) + 1) : near;
}

/* ---- The random number ---- */

/* The first 64 bits of Philox4x32-10. */
SD_INLINE uint64_t sd_random_bits(const sd_settings *s) {
    uint32_t key[] = {(uint32_t)s->seed, (uint32_t)(s->seed >> 32)};
    uint32_t c[] = {(uint32_t)s->step, (uint32_t)(s->step >> 32), (uint32_t)s->stream,
                    (uint32_t)(s->stream >> 32)};
    for (int round = 0; round < 10; round++) {
        const uint64_t first = UINT64_C(0xD2511F53) * c[0], second = UINT64_C(0xCD9E8D57) * c[2];
        c[0] = (uint32_t)(second >> 32) ^ c[1] ^ key[0], c[1] = (uint32_t)second;
        c[2] = (uint32_t)(first >> 32) ^ c[3] ^ key[1], c[3] = (uint32_t)first;
        key[0] += 0x9E3779B9U, key[1] += 0xBB67AE85U;
    }
    return (uint64_t)c[1] << 32 | c[0];
}

/* floor(bits * total / 2^64), which is below the total. */
SD_INLINE uint64_t sd_point_in(uint64_t total, uint64_t bits) {
    const uint64_t low = UINT32_MAX;
    const uint64_t first = (bits >> 32) * (total & low) + ((bits & low) * (total & low) >> 32);
    const uint64_t second = (bits & low) * (total >> 32) + (first & low);
    return (bits >> 32) * (total >> 32) + (first >> 32) + (second >> 32);
}

#endif
