/* Kernels in which each lane of a vector belongs to a different line. */
#include "cpu/softmax/exp_simd.h"
#include "cpu/softmax/fetch_simd.h"

typedef struct summing {
    exp_constants constants[SD_PANEL_WIDTH / VL];
    float *x;
    const float *dy;
    int64_t pitch;
    fetcher next[2];
    vf shift[SD_PANEL_WIDTH / VL];
    vsum sums[SD_PANEL_WIDTH / VL];
} summing;

/* The sum of the terms of `count` rows, in the vector of columns at `c`. */
SD_INLINE vf sum_at(bool backward, bool log, summing *s, int count, int64_t row, int64_t c) {
    const int64_t at = row * s->pitch + c;
    vf term[WAYS];
    EACH (j, count)
        term[j] = vf_load(s->x + at + j * s->pitch);
    if (backward)
        EACH (j, count)
            term[j] = gradient_term(log, term[j], vf_load(s->dy + at + j * s->pitch));
    else
        hold(&s->constants[c / VL], log, count, term, s->shift[c / VL], s->x + at, s->pitch);
    return add_tree(count, term);
}

SD_INLINE void sum_rows(bool backward, bool log, summing *s, int count, int64_t row) {
    const int ways = count < WAYS ? count : WAYS;
    for (int64_t c = 0; c < s->pitch; c += VL) {
        vf terms[TERMS / WAYS];
        EACH (view, 1 + backward)
            fetch(&s->next[view], count);
        EACH (w, count / ways)
            terms[w] = sum_at(backward, log, s, ways, row + w * ways, c);
        s->sums[c / VL] = vsum_add(s->sums[c / VL], add_tree(count / ways, terms));
    }
}

SD_INLINE void sum_as(bool backward, bool log, const sd_softmax_math *math, const sd_panel *panels,
                      sd_partials part) {
    const int64_t rows = panels[SD_IN].rows, pitch = panels[SD_IN].pitch;
    summing s;
    s.x = panels[SD_IN].values;
    s.dy = panels[SD_GRAD].values;
    s.pitch = pitch;
    EACH (view, 1 + backward)
        s.next[view] = fetcher_of(&panels[SD_IN + view], sd_unit_bytes(math->in_type));
    for (int64_t c = 0; c < pitch; c += VL) {
        s.sums[c / VL] = vsum_zero();
        if (backward)
            continue;
        s.constants[c / VL] = constants_of_columns(math, c, panels[SD_IN].width);
        s.shift[c / VL] = shift_of(&s.constants[c / VL], log, vf_load(part.max + c));
    }
    int64_t r = 0;
    for (; r + TERMS <= rows; r += TERMS)
        sum_rows(backward, log, &s, TERMS, r);
    EACH (halvings, 3) {
        const int count = TERMS / 2 >> halvings;
        if (r + count <= rows) {
            sum_rows(backward, log, &s, count, r);
            r += count;
        }
    }
    for (int64_t c = 0; c < pitch; c += VL)
        store_doubles(part.sum + c, s.sums[c / VL].total);
}

static void panel_sum(const sd_softmax_math *math, const sd_panel *panels, sd_partials part) {
    if (math->backward)
        math->log ? sum_as(true, true, math, panels, part)
                  : sum_as(true, false, math, panels, part);
    else
        math->log ? sum_as(false, true, math, panels, part)
                  : sum_as(false, false, math, panels, part);
}

static void panel_gradient(const sd_softmax_math *math, const sd_panel *panels, const float *sum) {
    const sd_panel y = panels[SD_IN];
    float *dy = panels[SD_GRAD].values;
    const bool log = math->log;
    for (int64_t r = 0; r < y.rows; r++)
        for (int64_t c = 0; c < y.pitch; c += VL) {
            const int64_t at = r * y.pitch + c;
            vf_store(dy + at,
                     gradient_of(log, vf_load(y.values + at), vf_load(dy + at), vf_load(sum + c)));
        }
}

/* Sums and then finishes `count` vectors of columns from `c` on, or their lanes before `end`. */
SD_INLINE void plain_vectors(softdot_dtype in, softdot_dtype out, bool log, int count,
                             char *const *at, const int64_t *stride, int64_t c, int64_t end,
                             int64_t length, vf scale) {
    const int64_t bytes = sd_unit_bytes(in);
    vsum sums[WAYS];
    EACH (j, count)
        sums[j] = vsum_zero();
    for (int64_t r = 0; r < length;) {
        vf terms[WAYS];
        EACH (j, count)
            terms[j] = vf_set(0);
        for (const int64_t last = sd_min(r + 4, length); r < last; r++) {
            const char *y = at[SD_IN] + r * stride[SD_IN], *dy = at[SD_GRAD] + r * stride[SD_GRAD];
            EACH (j, count)
                terms[j] =
                    vf_add(terms[j], gradient_term(log, load_until(in, y, c + j * VL, end, 0),
                                                   load_until(in, dy, c + j * VL, end, 0)));
        }
        EACH (j, count)
            sums[j] = vsum_add(sums[j], terms[j]);
    }
    for (int64_t r = 0; r < length; r++) {
        const char *y = at[SD_IN] + r * stride[SD_IN], *dy = at[SD_GRAD] + r * stride[SD_GRAD];
        if (count > 1) {
            prefetch_bytes(y + end * bytes, count * VL * bytes);
            prefetch_bytes(dy + end * bytes, count * VL * bytes);
        }
        EACH (j, count) {
            const vf dx = gradient_of(log, load_until(in, y, c + j * VL, end, 0),
                                      load_until(in, dy, c + j * VL, end, 0), sums[j].total);
            store_until(out, at[SD_OUT] + r * stride[SD_OUT], c + j * VL, end, vf_mul(dx, scale),
                        false);
        }
    }
}

SD_INLINE void plain_as(softdot_dtype in, softdot_dtype out, bool log, const sd_softmax_math *math,
                        char *const *first, const int64_t *steps, int64_t lines, int64_t length) {
    char *const at[] = {first[SD_OUT], first[SD_IN], first[SD_GRAD]};
    const int64_t stride[] = {steps[SD_OUT], steps[SD_IN], steps[SD_GRAD]};
    const vf scale = vf_set(math->factors->scale);
    int64_t c = 0;
    for (; c + WAYS * VL <= lines; c += WAYS * VL)
        plain_vectors(in, out, log, WAYS, at, stride, c, c + WAYS * VL, length, scale);
    for (; c < lines; c += VL)
        plain_vectors(in, out, log, 1, at, stride, c, lines, length, scale);
}

static void plain_column_gradients(const sd_softmax_math *math, char *const *at,
                                   const int64_t *stride, int64_t lines, int64_t length) {
    WITH_MODE(math, plain_as, math, at, stride, lines, length);
}

void SD_AT_LEVEL(sd_install_columns)(sd_cpu_kernels *kernels) {
    kernels->plain_column_gradients = plain_column_gradients;
    kernels->panel_sum = panel_sum;
    kernels->panel_gradient = panel_gradient;
}
