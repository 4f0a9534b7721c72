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

/* The largest value, which is NaN if any is. */
SD_PASS float sd_find_max(sd_sampler *s);
/* Any value up to the k-th largest. */
SD_PASS float sd_bound_top_k(sd_sampler *s, int64_t k);
/* Narrows a search by weights, or by counts if `w` is NULL. If the interval holds less than is
 * needed, it narrows to its lowest bin. */
SD_PASS sd_search sd_narrow(sd_sampler *s, sd_search search, const sd_weighing *w);
SD_PASS sd_kept_values sd_weigh_from(sd_sampler *s, float cut, const sd_weighing *w);
/* The first class at which the weights of the last sd_weigh_from add up to more than `point`. */
SD_PASS int64_t sd_find_point(sd_sampler *s, float cut, const sd_weighing *w, uint64_t point);
/* The first class with this value. */
SD_PASS int64_t sd_find_value(sd_sampler *s, float value);

/* The shift that takes a key's distance from `low` to one of 2^bits bins. */
SD_INLINE int sd_bin_shift(sd_search search, int bits) {
    int shift = 0;
    while ((search.high - search.low) >> shift >> bits)
        shift++;
    return shift;
}

/* `above` is the measure of the bins above this one. */
SD_INLINE sd_search sd_search_in_bin(sd_search search, int shift, uint32_t bin, uint64_t above) {
    const uint32_t low = search.low + (bin << shift), rest = (1U << shift) - 1;
    const sd_search inner = {low, search.high - low < rest ? search.high : low + rest,
                             search.needed - above};
    return inner;
}

SD_PASS float sd_find_cut(sd_sampler *s, float low, float max, uint64_t needed,
                          const sd_weighing *w) {
    sd_search search = {sd_key_of(low), sd_key_of(max), needed};
    while (search.low < search.high)
        search = sd_narrow(s, search, w);
    return sd_value_of(search.low);
}

/* Ends with the sd_weigh_from of the values that stay. */
SD_PASS sd_kept_values sd_apply_filters(sd_sampler *s, const sd_settings *set, const sd_weighing *w,
                                        int64_t length) {
    float cut = -FLT_MAX;
    if (set->top_k > 0 && set->top_k < length)
        cut = sd_find_cut(s, fmaxf(sd_bound_top_k(s, set->top_k), cut), w->max,
                          (uint64_t)set->top_k, NULL);
    const float of_min_p =
        set->min_p > 0 ? sd_value_with_share(w->max, set->temperature, set->min_p) : cut;
    if (set->top_p == 1)
        return sd_weigh_from(s, fmaxf(cut, of_min_p), w);
    const sd_kept_values all = sd_weigh_from(s, cut, w);
    const uint64_t needed = sd_share_of(all.weight, set->top_p);
    /* Values below this bound weigh less than may be dropped, even if they fill the row. */
    const double spare = (double)(all.weight - needed) / 2 / (double)length - 1;
    const float bound =
        spare > 0 ? sd_value_with_share(w->max, set->temperature, spare / sd_power_of_two(w->bits))
                  : cut;
    cut = fmaxf(sd_find_cut(s, fmaxf(bound, all.least), w->max, needed, w), of_min_p);
    return cut > all.least ? sd_weigh_from(s, cut, w) : all;
}

/* Of those who share a row, one `writes`. */
SD_PASS void sd_sample_row(sd_sampler *s, const sd_select_row *r, bool writes) {
    const sd_settings set = sd_settings_of(r);
    const int64_t length = r->line.p->length;
    const float max = sd_bad_setting(&set) || length == 0 ? NAN : sd_find_max(s) + 0;
    int64_t token = -1;
    double log_probability = NAN, cutoff = NAN;
    if (isfinite(max) && set.temperature == 0) {
        token = sd_find_value(s, max), log_probability = 0, cutoff = max;
    } else if (isfinite(max)) {
        const sd_weighing w = sd_weighing_of(max, set.temperature, length);
        const sd_kept_values kept = sd_apply_filters(s, &set, &w, length);
        token = sd_find_point(s, kept.least, &w, sd_point_in(kept.weight, sd_random_bits(&set)));
        log_probability = ((double)sd_select_value(r, token) - max) / set.temperature -
                          sd_log_sum((double)kept.weight / sd_power_of_two(w.bits));
        cutoff = kept.least + 0;
    }
    if (!writes)
        return;
    sd_put_token(r, 0, token, log_probability);
    if (sd_select_at(r, SD_CUTOFF, 0))
        sd_store_result(SOFTDOT_F32, sd_select_at(r, SD_CUTOFF, 0), cutoff);
}

#endif
