/* Samples one row. A backend defines the passes over the row that are declared here, with the
 * qualifiers SD_PASS. All sums are integers, so no order of addition changes a result.
 *
 * A cut is found without sorting. Its key lies in an interval, and each pass makes a histogram of
 * the values in that interval and narrows it to one bin. */
#ifndef SOFTDOT_BACKENDS_SELECT_SAMPLE_H
#define SOFTDOT_BACKENDS_SELECT_SAMPLE_H

#include "backends/select/draw.h"

typedef struct sd_sampler sd_sampler; /* the backend's own */

/* The cut is the highest key from which, up to `high`, there is at least the measure `needed`. */
typedef struct sd_search {
    uint32_t low, high;
    uint64_t needed;
} sd_search;

typedef struct sd_kept_values {
    uint64_t weight;
    float least;
} sd_kept_values;

/* The largest value, which is NaN if any is, and -inf if there is none. */
SD_PASS float sd_find_max(sd_sampler *s);
/* Any value up to the k-th largest. */
SD_PASS float sd_bound_top_k(sd_sampler *s, int64_t k);
/* Narrows a search by weights, or else by counts. If the interval holds less than is
 * needed, it narrows to its lowest bin. */
SD_PASS sd_search sd_narrow(sd_sampler *s, sd_search search, bool by_weight, const sd_weighing *w);
SD_PASS sd_kept_values sd_weigh_from(sd_sampler *s, float cut, const sd_weighing *w);
/* The first class at which the weights of the last sd_weigh_from add up to more than `point`. Of
 * those who share a row, one gets that class from these two passes, and the others get -1. */
SD_PASS int64_t sd_find_point(sd_sampler *s, float cut, const sd_weighing *w, uint64_t point);
/* The first class with this value. */
SD_PASS int64_t sd_find_value(sd_sampler *s, float value);

/* The shift that takes a key's distance from `low` to one of 2^bits bins. */
SD_INLINE int sd_bin_shift(sd_search search, int bits) {
    const int width = (int)(sd_double_bits(search.high - search.low) >> 52) - 1022;
    return width > bits ? width - bits : 0;
}

/* `above` is the measure of the bins above this one. */
SD_INLINE sd_search sd_search_in_bin(sd_search search, int shift, uint32_t bin, uint64_t above) {
    const uint32_t low = search.low + (bin << shift), rest = (1U << shift) - 1;
    const sd_search inner = {low, search.high - low < rest ? search.high : low + rest,
                             search.needed - above};
    return inner;
}

SD_PASS float sd_find_cut(sd_sampler *s, float low, float max, uint64_t needed, bool by_weight,
                          const sd_weighing *w) {
    sd_search search = {sd_key_of(low), sd_key_of(max), needed};
    while (search.low < search.high)
        search = sd_narrow(s, search, by_weight, w);
    return sd_value_of(search.low);
}

/* The lowest value that top-p could keep of `all`. Lower ones weigh less than may be dropped, even
 * if they fill the row. */
SD_INLINE float sd_bound_top_p(sd_kept_values all, uint64_t needed, float temperature,
                               const sd_weighing *w, int64_t length) {
    const double spare = (double)(all.weight - needed) / 2 / (double)length - 1;
    return spare > 0
               ? fmaxf(sd_value_with_share(w->max, temperature, spare / sd_power_of_two(w->bits)),
                       all.least)
               : all.least;
}

/* Ends with the sd_weigh_from of the values that stay. Top-k and then top-p take the same steps,
 * which keeps a GPU's code short enough to start quickly. */
SD_PASS sd_kept_values sd_apply_filters(sd_sampler *s, const sd_settings *set, const sd_weighing *w,
                                        int64_t length) {
    const float of_min_p =
        set->min_p > 0 ? sd_value_with_share(w->max, set->temperature, set->min_p) : -FLT_MAX;
    uint64_t needed = set->top_k > 0 && set->top_k < length ? (uint64_t)set->top_k : 0;
    float cut = needed ? fmaxf(sd_bound_top_k(s, set->top_k), -FLT_MAX) : -FLT_MAX;
#ifdef __CUDA_ARCH__
#pragma unroll 1
#endif
    for (bool by_weight = false;; by_weight = true) {
        const bool last = by_weight || set->top_p == 1;
        if (needed)
            cut = sd_find_cut(s, cut, w->max, needed, by_weight, w);
        const sd_kept_values kept = sd_weigh_from(s, last ? fmaxf(cut, of_min_p) : cut, w);
        if (last || kept.least == w->max) /* no filter can part ties */
            return kept;
        needed = sd_share_of(kept.weight, set->top_p);
        cut = sd_bound_top_p(kept, needed, set->temperature, w, length);
    }
}

SD_INLINE void sd_put_draw(const sd_select_row *r, int64_t token, double log_probability,
                           float cutoff) {
    sd_put_token(r, 0, token, log_probability);
    if (sd_select_at(r, SD_CUTOFF, 0))
        sd_store_result(SOFTDOT_F32, sd_select_at(r, SD_CUTOFF, 0), cutoff);
}

/* Of those who share a row, one `leads`. */
SD_PASS void sd_sample_row(sd_sampler *s, const sd_select_row *r, const sd_settings *set,
                           bool leads) {
    const int64_t length = r->line.p->length;
    const float max = sd_find_max(s) + 0;
    int64_t token = -1;
    double log_probability = 0;
    float cutoff = max;
    if (sd_bad_setting(set) || !isfinite(max)) {
        if (!leads)
            return;
        log_probability = cutoff = NAN;
    } else if (set->temperature == 0) {
        if ((token = sd_find_value(s, max)) < 0)
            return;
    } else {
        const sd_weighing w = sd_weighing_of(max, set->temperature, length);
        const sd_kept_values kept = sd_apply_filters(s, set, &w, length);
        token = sd_find_point(s, kept.least, &w, sd_point_in(kept.weight, sd_random_bits(set)));
        if (token < 0)
            return;
        log_probability = ((double)sd_select_value(r, token) - max) / set->temperature -
                          sd_log_sum((double)kept.weight / sd_power_of_two(w.bits));
        cutoff = kept.least + 0;
    }
    sd_put_draw(r, token, log_probability, cutoff);
}

#endif
