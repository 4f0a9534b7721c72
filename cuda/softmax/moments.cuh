/* What entropy, label smoothing and z-loss add to a line. They need a share whose values are
 * distances d from the whole line's maximum. */
#ifndef SOFTDOT_CUDA_SOFTMAX_MOMENTS_CUH
#define SOFTDOT_CUDA_SOFTMAX_MOMENTS_CUH

#include "cuda/softmax/logits.cuh"

namespace sd {

/* An sd_moments in floats: x is the weighted sum, and y that of the distances, in this unit. It
 * leaves room in the exponent for as many elements as a cluster holds. */
constexpr float distance_unit = 0x1p20F;

struct moment_sums {
    using state = float2;
    static SD_DEVICE float2 none() { return {0, 0}; }
    static SD_DEVICE float2 combine(float2 a, float2 b) { return {a.x + b.x, a.y + b.y}; }
    static SD_DEVICE float2 over(lane_group g, float2 own) { return {g.sum(own.x), g.sum(own.y)}; }
};

/* The exp of this is already 0, and unlike -inf it can be multiplied by that. */
SD_DEVICE float finite_distance(float d) {
    return fmaxf(d, -128);
}

SD_DEVICE float exp_of_distance(float d) {
    return fast_exp2(d * static_cast<float>(SD_LOG2E));
}

/* Replaces each value by its distance, and gives the sum of their exps. Those are kept apart from
 * the ones of other branches, which the compiler would otherwise hold beside the distances. */
template <class Share>
SD_DEVICE float take_distances(const sd_softmax_factors &f, Share &share, float shift) {
    const float gain2 = opaque(f.gain2);
    share.each([&](float &value) { value = fmaf(value, f.shrink, -shift); });
    const float sum = tree_sum<Share::count>([&](int n) { return fast_exp2(share.x(n) * gain2); });
    if (f.gain != 1)
        share.each([&](float &value) { value *= f.gain; });
    return sum;
}

template <class Share>
SD_DEVICE float2 moments_of(const Share &share, bool entropy) {
    float2 own = {0, tree_sum<Share::count>([&](int n) {
                      return share.exists(n) ? share.x(n) * (1 / distance_unit) : 0;
                  })};
    if (entropy)
        own.x = tree_sum<Share::count>([&](int n) {
            const float d = finite_distance(share.x(n));
            return d * exp_of_distance(d);
        });
    return own;
}

SD_DEVICE void write_moments(const sd_line &line, double weighted, double distances) {
    sd_statistics_of(&line)->moments = {line.o->entropy ? weighted : NAN,
                                        distances * distance_unit};
}

SD_DEVICE sd_gradient_terms gradient_terms_of(const option_line &line, sd_totals whole) {
    const sd_line scalar = line.scalar();
    return sd_gradient_terms_of(&scalar, line.record.f.late, whole, 0);
}

/* Replaces each distance by the gradient of its x, before the soft cap and the masks. */
template <class Share>
SD_DEVICE void take_loss_gradient(const option_line &line, Share &share, sd_gradient_terms t) {
    const float scale = line.record.f.scale;
    share.each([&](float &value) {
        const float d = finite_distance(value);
        value = fmaf(exp_of_distance(d), fmaf(d, t.slope, t.constant), t.uniform) * scale;
    });
}

} // namespace sd

#endif
