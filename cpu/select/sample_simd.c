/* The passes of backends/select/sample.h over a row in blocks. */
#include "cpu/select/blocks_simd.h"

#define SD_PASS static
#include "backends/select/sample.h"

#define MOST_BIN_BITS 11
#define LIMB_BITS 20

struct sd_sampler {
    blocks b;
    uint64_t *weights; /* of each block that sd_weigh_from did not skip */
    int bin_bits;
    uint64_t bins[1 << MOST_BIN_BITS];
};

/* ---- Weights ---- */

/* sd_integer_weight in two limbs, of which the lower has a sign. Adding a constant whose last place
 * is a limb's unit rounds to that unit. */
typedef struct limbs {
    _Alignas(SD_CACHE_LINE) int32_t high[BLOCK], low[BLOCK];
} limbs;

SD_INLINE void weigh_block(const sd_weighing *w, const float *values, limbs *to) {
    const exp_constants c = {vf_set(1), vf_set(w->gain), vf_set(w->lowest)};
    const float coarse = sd_power_of_two(23 + LIMB_BITS - w->bits),
                fine = 1.5F * sd_power_of_two(23 - w->bits);
    for (int64_t i = 0; i < BLOCK; i += WAYS * VL) {
        vf e[WAYS];
        EACH (j, WAYS)
            e[j] = vf_max(c.lowest, vf_sub(vf_load(values + i + j * VL), vf_set(w->max)));
        exp_of(&c, WAYS, e);
        EACH (j, WAYS) {
            const vf high = vf_add(e[j], vf_set(coarse));
            const vf low = vf_add(vf_sub(e[j], vf_sub(high, vf_set(coarse))), vf_set(fine));
            const vi codes[] = {vi_add(vf_bits(high), vi_set(0 - sd_bits(coarse))),
                                vi_add(vf_bits(low), vi_set(0 - sd_bits(fine)))};
            memcpy(to->high + i + j * VL, &codes[0], sizeof(vi));
            memcpy(to->low + i + j * VL, &codes[1], sizeof(vi));
        }
    }
}

SD_INLINE uint64_t joined(int32_t high, int32_t low) {
    return (uint64_t)(high * (INT64_C(1) << LIMB_BITS) + low);
}

/* The last weight that was asked for alone. Rows full of ties ask for the same again. */
typedef struct remembered {
    float value;
    uint64_t weight;
} remembered;

SD_INLINE uint64_t weight_of_ties(remembered *last, const sd_weighing *w, float value,
                                  uint64_t bits) {
    if (w && value != last->value)
        *last = (remembered){value, sd_integer_weight(w, value)};
    return (w ? last->weight : 1) * (uint64_t)__builtin_popcountll(bits);
}

/* ---- Cuts ---- */

static float sd_find_max(sd_sampler *s) {
    return scan_blocks(&s->b);
}

static uint32_t clear_bins(sd_sampler *s, sd_search search, int shift) {
    const uint32_t top = (search.high - search.low) >> shift;
    memset(s->bins, 0, (top + 1) * sizeof *s->bins);
    return top;
}

static sd_search choose_bin(const sd_sampler *s, sd_search search, int shift, uint32_t bin) {
    uint64_t above = 0;
    for (; bin > 0 && above + s->bins[bin] < search.needed; bin--)
        above += s->bins[bin];
    return sd_search_in_bin(search, shift, bin, above);
}

/* At least k blocks have a maximum as large as this. */
static float sd_bound_top_k(sd_sampler *s, int64_t k) {
    if (k > s->b.count)
        return -INFINITY;
    sd_search search = {UINT32_MAX, 0, (uint64_t)k};
    const float *maxima = s->b.maxima;
    for (int64_t block = 0; block < s->b.count; block++) {
        const uint32_t key = sd_key_of(maxima[block]);
        search.low = key < search.low ? key : search.low;
        search.high = key > search.high ? key : search.high;
    }
    int64_t tops = 0;
    for (int64_t block = 0; block < s->b.count; block++)
        tops += maxima[block] == sd_value_of(search.high);
    if (tops >= k)
        return sd_value_of(search.high);
    const int shift = sd_bin_shift(search, s->bin_bits);
    const uint32_t top = clear_bins(s, search, shift);
    for (int64_t block = 0; block < s->b.count; block++)
        s->bins[(sd_key_of(maxima[block]) - search.low) >> shift]++;
    return sd_value_of(choose_bin(s, search, shift, top).low);
}

typedef struct histogram {
    sd_search search;
    int shift;
    const sd_weighing *w;
    uint32_t least, most; /* of the keys that it holds */
} histogram;

SD_INLINE void add_to_bin(sd_sampler *s, histogram *h, float value, uint64_t measure) {
    const uint32_t key = sd_key_of(value);
    if (key - h->search.low > h->search.high - h->search.low) /* a zero beside the interval */
        return;
    s->bins[(key - h->search.low) >> h->shift] += measure;
    h->least = key < h->least ? key : h->least;
    h->most = key > h->most ? key : h->most;
}

/* Takes `count` values of a block's worth. */
SD_INLINE void add_to_bins(sd_sampler *s, histogram *h, const float *values, int64_t count) {
    limbs weights;
    if (h->w)
        weigh_block(h->w, values, &weights);
    for (int64_t i = 0; i < count; i++)
        add_to_bin(s, h, values[i], h->w ? joined(weights.high[i], weights.low[i]) : 1);
}

/* The next larger float. */
SD_INLINE float after(float value) {
    return sd_value_of(sd_key_of(value) + 1);
}

/* The values in the interval are gathered first, so that only they need an exp. */
static sd_search sd_narrow(sd_sampler *s, sd_search search, bool by_weight,
                           const sd_weighing *weighing) {
    const sd_weighing *w = by_weight ? weighing : NULL;
    histogram h = {search, sd_bin_shift(search, s->bin_bits), w, UINT32_MAX, 0};
    const uint32_t top = clear_bins(s, search, h.shift);
    const float low = sd_value_of(search.low), beyond = after(sd_value_of(search.high));
    float found[2 * BLOCK] = {0};
    int64_t count = 0;
    remembered last = {NAN, 0};
    EACH_BLOCK (block, &s->b, low) {
        const float *values = block_at(&s->b, block);
        uint64_t bits = members_from(values, low) & ~members_from(values, beyond);
        if (__builtin_popcountll(bits) > 2) {
            const float first = values[__builtin_ctzll(bits)];
            if (first == values[63 - __builtin_clzll(bits)]) {
                const uint64_t ties =
                    members_from(values, first) & ~members_from(values, after(first));
                add_to_bin(s, &h, first, weight_of_ties(&last, w, first, ties));
                bits &= ~ties;
            }
        }
        for (; bits; bits &= bits - 1)
            found[count++] = values[__builtin_ctzll(bits)];
        if (count >= BLOCK)
            add_to_bins(s, &h, found + (count -= BLOCK), BLOCK);
    }
    add_to_bins(s, &h, found, count);
    /* A single value needs no further pass. */
    sd_search inner = choose_bin(s, search, h.shift, top);
    if (h.least == h.most && s->bins[(h.least - search.low) >> h.shift] >= search.needed)
        inner.low = inner.high = h.least;
    return inner;
}

/* ---- The draw ---- */

static sd_kept_values sd_weigh_from(sd_sampler *s, float cut, const sd_weighing *w) {
    uint64_t total = 0;
    vf most = vf_set(-INFINITY); /* of the kept values' negatives */
    remembered last = {NAN, 0};
    EACH_BLOCK (block, &s->b, cut) {
        const float *values = block_at(&s->b, block);
        if (s->b.maxima[block] == cut) {
            total += s->weights[block] = weight_of_ties(&last, w, cut, members_from(values, cut));
            most = vf_max(most, vf_set(-cut));
            continue;
        }
        limbs weights;
        weigh_block(w, values, &weights);
        int32_t high = 0, low = 0;
        float negatives[BLOCK];
#pragma omp simd reduction(+ : high, low)
        for (int64_t i = 0; i < BLOCK; i++) {
            const int32_t kept = -(int32_t)(values[i] >= cut);
            high += weights.high[i] & kept;
            low += weights.low[i] & kept;
            negatives[i] = kept ? -values[i] : -INFINITY;
        }
        EACH (j, BLOCK / VL)
            most = vf_max(most, vf_load(negatives + j * VL));
        total += s->weights[block] = joined(high, low);
    }
    return (sd_kept_values){total, -vf_largest(most)};
}

static int64_t sd_find_point(sd_sampler *s, float cut, const sd_weighing *w, uint64_t point) {
    int64_t block = next_block(&s->b, 0, cut);
    for (; point >= s->weights[block]; block = next_block(&s->b, block + 1, cut))
        point -= s->weights[block];
    const float *values = block_at(&s->b, block);
    limbs weights;
    weigh_block(w, values, &weights);
    int64_t i = 0;
    for (uint64_t bits = members_from(values, cut), sum = 0; bits && sum <= point;
         bits &= bits - 1) {
        i = __builtin_ctzll(bits);
        sum += joined(weights.high[i], weights.low[i]);
    }
    return block * BLOCK + i;
}

static int64_t sd_find_value(sd_sampler *s, float value) {
    const int64_t block = next_block(&s->b, 0, value);
    return block * BLOCK + __builtin_ctzll(members_from(block_at(&s->b, block), value));
}

static void sample(const sd_select_row *row, void *scratch) {
    sd_sampler s;
    open_blocks(&s.b, row, scratch);
    s.weights = (void *)(s.b.maxima + sd_round_up(s.b.count, SD_WIDEST_VECTOR));
    /* Short rows would spend their time on empty bins. */
    for (s.bin_bits = 5; s.bin_bits < MOST_BIN_BITS && row->line.p->length >> s.bin_bits >= 16;)
        s.bin_bits++;
    const sd_settings settings = sd_settings_of(row);
    sd_sample_row(&s, row, &settings, true);
}

void SD_AT_LEVEL(sd_install_sample)(sd_cpu_kernels *kernels) {
    kernels->sample = sample;
}
