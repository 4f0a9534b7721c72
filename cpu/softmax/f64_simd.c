/* Kernels for f64 lines. A vector lies along one line, or across neighbouring lines. */
#include "cpu/simd/vector.h"

#define DL (VL / 2)         /* the doubles in a vector */
#define STRIDED_AHEAD 256   /* elements */
#define SHORTEST_STREAM 256 /* elements; the ends of a row are not streamed */

typedef double vd __attribute__((vector_size(DL * sizeof(double))));
typedef uint64_t vu __attribute__((vector_size(DL * sizeof(double))));

SD_INLINE vd vd_set(double value) {
    return value - (vd){0};
}

SD_INLINE vd vd_max(vd a, vd b) {
    const vu greater = (vu)(a > b);
    return (vd)(((vu)a & greater) | ((vu)b & ~greater));
}

/* Decided while compiling, so that no loop holds both ways. The other way is always right. */
SD_INLINE bool is_whole(int64_t stride, int64_t count) {
    return __builtin_constant_p(stride) && __builtin_constant_p(count) &&
           stride == sizeof(double) && count == DL;
}

/* `count` doubles that lie `stride` bytes apart, and then `fill`. */
SD_INLINE vd load(const void *from, int64_t stride, int64_t count, double fill) {
    vd v;
    if (is_whole(stride, count)) {
        memcpy(&v, from, sizeof v);
        return v;
    }
    if (stride == sizeof(double))
        return (vd)vf_load_part(SOFTDOT_F32, from, 2 * sd_min(count, DL), (vf)vd_set(fill));
    vd lanes;
    EACH (i, DL) {
        v[i] = *(const double *)((const char *)from + sd_min(i, count - 1) * stride);
        lanes[i] = (double)i;
    }
    const vu present = (vu)(lanes < (double)count);
    return (vd)(((vu)v & present) | ((vu)vd_set(fill) & ~present));
}

/* Lanes past `count` fall on the last element, before its own does. */
SD_INLINE void store(void *to, int64_t stride, int64_t count, vd v) {
    if (is_whole(stride, count))
        memcpy(to, &v, sizeof v);
    else if (stride == sizeof(double))
        vf_store_part(SOFTDOT_F32, to, (vf)v, 2 * sd_min(count, DL));
    else
        EACH (i, DL)
            *(double *)((char *)to + sd_min(DL - 1 - i, count - 1) * stride) = v[DL - 1 - i];
}

/* ---- exp ---- */

#define ROUNDER 0x1.8p52         /* a sum with it is an integer, which its low bits hold */
#define LN2_HIGH 0x1.62e42feep-1 /* short, so that its product with an exponent is exact */
#define LN2_LOW 0x1.a39ef35793c76p-33

/* exp(d) is the result times 2^n. Taylor's series to r^12 is within 3 units for |r| <= ln(2) / 2.
 * Below `lowest` the result is 0. */
SD_INLINE vd exp_fraction(vd d, double lowest, vu *n) {
    const vu vanishes = (vu)(d < lowest);
    d = (vd)((vu)d & ~vanishes);
    const vd rounded = vd_fma(d, vd_set(SD_LOG2E), vd_set(ROUNDER)), whole = rounded - ROUNDER;
    const vd r = vd_fma(whole, vd_set(-LN2_LOW), vd_fma(whole, vd_set(-LN2_HIGH), d));
    static const double factorials[] = {1,    1,     2,      6,       24,       120,      720,
                                        5040, 40320, 362880, 3628800, 39916800, 479001600};
    /* The even and the odd terms from r^2 on are two chains, which halves the wait. */
    const vd square = r * r;
    vd even = vd_set(1 / factorials[12]), odd = vd_set(1 / factorials[11]);
    EACH (i, 5)
        even = vd_fma(even, square, vd_set(1 / factorials[10 - 2 * i]));
    EACH (i, 4)
        odd = vd_fma(odd, square, vd_set(1 / factorials[9 - 2 * i]));
    *n = (vu)rounded;
    return (vd)((vu)(vd_fma(vd_fma(odd, r, even), square, r) + 1) & ~vanishes);
}

/* For -1022 <= n <= 1023, in the low 12 bits. */
SD_INLINE vd power_of_two(vu n) {
    return (vd)((n + 1023) << 52);
}

/* For d <= 0. A result below the smallest normal number may be 0. */
SD_INLINE vd exp_of(vd d) {
    vu n;
    const vd fraction = exp_fraction(d, -708.4, &n);
    return fraction * power_of_two(n);
}

/* factor * exp(y), also where exp(y) alone would underflow. */
SD_INLINE vd times_exp(vd factor, vd y) {
    vu n;
    const vd fraction = exp_fraction(-vd_max(vd_set(-1400), -y), -1400, &n);
    return fraction * power_of_two(n >> 1) * factor * power_of_two(n - (n >> 1));
}

/* ---- The passes over a bundle ---- */

typedef enum pass {
    FIND_MAX,
    SUM_EXPS,
    HOLD_EXPS, /* sums them too */
    SUM_PRODUCTS,
    SUM_GRADIENTS,
    WRITE_SOFTMAX,
    WRITE_LOGARITHM,
    WRITE_GRADIENT,
    WRITE_LOG_GRADIENT
} pass;

/* What a pass knows of the lines in a vector. A distance is (x * shrink - top) * gain. */
typedef struct known {
    vd shrink, gain, top, last;
    bool stream;
} known;

/* One pass's work on `count` elements, of which the next lies `stride` on in each view. Returns
 * what they add to the line's maximum or sum. */
SD_INLINE vd visit(pass which, char *const *at, const int64_t *stride, int64_t count, known k) {
    const bool sums = which == SUM_PRODUCTS || which == SUM_GRADIENTS;
    const int source = which == WRITE_SOFTMAX ? SD_OUT : SD_IN;
    const vd x = load(at[source], stride[source], count, sums ? 0 : -INFINITY);
    const vd dy =
        sums || which >= WRITE_GRADIENT ? load(at[SD_GRAD], stride[SD_GRAD], count, 0) : x;
    const vd distance = vd_fma(x, k.shrink, -k.top) * k.gain;
    vd result;
    switch (which) {
    case FIND_MAX: return x;
    case SUM_EXPS: return exp_of(distance);
    case SUM_PRODUCTS: return x * dy;
    case SUM_GRADIENTS: return dy;
    case HOLD_EXPS: result = exp_of(distance); break;
    case WRITE_SOFTMAX: result = x * k.last; break;
    case WRITE_LOGARITHM: result = distance + k.last; break;
    case WRITE_GRADIENT: result = k.gain * (x * (dy - k.last)); break;
    default: result = k.gain * (dy - times_exp(k.last, x));
    }
    if (k.stream)
        vf_store_as(SOFTDOT_F32, at[SD_OUT], (vf)result, true);
    else
        store(at[SD_OUT], stride[SD_OUT], count, result);
    return result;
}

/* A maximum, or a sum with what its roundings have lost. */
typedef struct running {
    vd value, lost;
} running;

SD_INLINE running start(pass which) {
    return (running){vd_set(which == FIND_MAX ? -INFINITY : 0), vd_set(0)};
}

SD_INLINE vd combine(pass which, vd a, vd b) {
    return which == FIND_MAX ? vd_max(a, b) : a + b;
}

SD_INLINE void accumulate(pass which, running *r, vd term) {
    const vd next = combine(which, term, r->value), taken = next - r->value;
    if (which != FIND_MAX)
        r->lost += (r->value - (next - taken)) + (term - taken);
    r->value = next;
}

/* An infinite sum has lost NaN. */
SD_INLINE vd total_of(pass which, running r) {
    return which == FIND_MAX ? r.value : r.value + (vd)((vu)r.lost & (vu)(r.lost < INFINITY));
}

/* An empty line's maximum is -inf, and -inf - -inf is NaN: it is shifted by 0 instead. */
SD_INLINE known known_of(pass which, double scale, vd max, vd last) {
    const bool halves = which < WRITE_GRADIENT && scale < 1; /* as in sd_distance */
    const vd shrink = vd_set(halves ? 0.5 : 1);
    return (known){shrink, vd_set(halves ? 2 * scale : scale),
                   (vd)((vu)max & (vu)(max > -INFINITY)) * shrink, last, false};
}

/* Visits four vectors, `step` bytes apart in each view, and moves past them. */
SD_INLINE vd visit_four(pass which, char **at, const int64_t *stride, const int64_t *step,
                        int64_t count, known k) {
    vd terms[4];
    EACH (j, 4) {
        terms[j] = visit(which, at, stride, count, k);
        EACH (v, SD_SOFTMAX_VIEWS)
            at[v] += step[v];
    }
    return combine(which, combine(which, terms[0], terms[1]), combine(which, terms[2], terms[3]));
}

static const int64_t adjacent[SD_SOFTMAX_VIEWS] = {sizeof(double), sizeof(double), sizeof(double)};

/* A pass that finds its own data in the cache fetches the next bundle's, `ahead` bytes on, and one
 * that only reads fetches the output. */
SD_INLINE void fetch_for_later(pass which, char *const *at, int64_t ahead, bool stream) {
    const int64_t bytes = 4 * sizeof(vd);
    if (which == SUM_EXPS || which == HOLD_EXPS || which >= WRITE_GRADIENT)
        prefetch_bytes(at[SD_IN] + ahead, bytes);
    if (which >= WRITE_GRADIENT)
        prefetch_bytes(at[SD_GRAD] + ahead, bytes);
    if ((which == SUM_EXPS || which == SUM_PRODUCTS || which == SUM_GRADIENTS) && !stream)
        prefetch_bytes(at[SD_OUT], bytes);
}

/* Single elements fill the processor's window long before it has asked for enough memory. */
SD_INLINE void fetch_strided(pass which, char *const *at, const int64_t *stride) {
    const int last = which == SUM_PRODUCTS || which == SUM_GRADIENTS || which >= WRITE_GRADIENT
                         ? SD_GRAD
                         : SD_IN;
    for (int v = which == SUM_GRADIENTS ? SD_GRAD : SD_IN; v <= last; v++)
        EACH (i, DL)
            sd_prefetch(at[v] + (STRIDED_AHEAD + 4 * i) * stride[v]);
}

SD_INLINE double along_line(pass which, const sd_bundle *b, const int64_t *stride, int64_t line) {
    known k = known_of(which, b->scale, vd_set(b->max[line]), vd_set(b->last[line]));
    char *at[SD_SOFTMAX_VIEWS];
    int64_t step[SD_SOFTMAX_VIEWS], left = b->length;
    EACH (v, SD_SOFTMAX_VIEWS)
        at[v] = b->data[v] + line * b->line_stride[v], step[v] = DL * stride[v];
    running r = start(which);
    const int64_t ahead = b->lines * b->line_stride[SD_IN];
    const bool stream = stride == adjacent && b->stream && left >= SHORTEST_STREAM;
    /* Only whole cache lines may be streamed. These passes sum nothing, so no bits change. */
    while (stream && which >= WRITE_LOGARITHM && (uintptr_t)at[SD_OUT] % SD_CACHE_LINE != 0) {
        const int64_t count =
            sd_min(DL, (int64_t)(-(uintptr_t)at[SD_OUT] % SD_CACHE_LINE / sizeof(double)));
        visit(which, at, stride, count, k);
        EACH (v, SD_SOFTMAX_VIEWS)
            at[v] += count * stride[v];
        left -= count;
    }
    k.stream = stream && which >= WRITE_LOGARITHM;
    for (; left >= 4 * DL; left -= 4 * DL) {
        if (stride == adjacent)
            fetch_for_later(which, at, ahead, stream);
        else
            fetch_strided(which, at, stride);
        accumulate(which, &r, visit_four(which, at, stride, step, DL, k));
    }
    k.stream = false;
    vd rest = start(which).value;
    for (; left >= DL; left -= DL) {
        rest = combine(which, visit(which, at, stride, DL, k), rest);
        EACH (v, SD_SOFTMAX_VIEWS)
            at[v] += step[v];
    }
    if (left)
        rest = combine(which, visit(which, at, stride, left, k), rest);
    accumulate(which, &r, rest);
    vd lanes = total_of(which, r);
    for (int64_t half = DL / 2; half > 0; half /= 2)
        EACH (i, half)
            lanes[i] = combine(which, vd_set(lanes[i]), vd_set(lanes[i + half]))[0];
    return lanes[0];
}

/* Takes up to four rows, `step` bytes apart, from row `first` of `depth`. Each has the vector of
 * columns at `column`, or `count` fewer. */
SD_INLINE void down_columns(pass which, const sd_bundle *b, const int64_t *stride,
                            const int64_t *step, int64_t column, int64_t count, int64_t first,
                            int64_t depth, running *r) {
    const known k = known_of(which, b->scale, load(b->max + column, sizeof(double), DL, 0),
                             load(b->last + column, sizeof(double), DL, 0));
    char *at[SD_SOFTMAX_VIEWS];
    EACH (v, SD_SOFTMAX_VIEWS)
        at[v] = b->data[v] + column * stride[v] + first * step[v];
    if (first + 4 <= depth) {
        if (stride != adjacent)
            fetch_strided(which, at, stride);
        accumulate(which, r, visit_four(which, at, stride, step, count, k));
        return;
    }
    for (; first < depth; first++) {
        accumulate(which, r, visit(which, at, stride, count, k));
        EACH (v, SD_SOFTMAX_VIEWS)
            at[v] += step[v];
    }
}

static bool are_adjacent(const int64_t *stride) {
    return memcmp(stride, adjacent, sizeof adjacent) == 0;
}

/* A few lines that are interleaved in memory are folded: so many of their elements lie side by
 * side that vectors are full. Column c then belongs to line c % lines. */
static int64_t fold_of(const sd_bundle *b) {
    bool dense = b->lines < SD_FEW_LINES && are_adjacent(b->line_stride);
    EACH (v, SD_SOFTMAX_VIEWS)
        dense &= b->step[v] == b->lines * (int64_t)sizeof(double);
    int64_t fold = 1;
    while (dense && fold * b->lines % DL != 0)
        fold *= 2;
    return fold <= b->length ? fold : 1;
}

SD_INLINE void across_lines(pass which, sd_bundle *b, double *found) {
    const int64_t lines = b->lines, fold = fold_of(b), width = lines * fold;
    const int64_t depth = b->length >> __builtin_ctzll((uint64_t)fold),
                  last_width = (b->length - depth * fold) * lines;
    const int64_t whole = width / DL * DL, fast = are_adjacent(b->line_stride) ? whole : 0;
    const int64_t stride[] = {b->line_stride[SD_OUT], b->line_stride[SD_IN],
                              b->line_stride[SD_GRAD]};
    const int64_t step[] = {b->step[SD_OUT] * fold, b->step[SD_IN] * fold, b->step[SD_GRAD] * fold};
    for (int64_t c = lines; c < width; c++)
        b->max[c] = b->max[c - lines], b->last[c] = b->last[c - lines];
    running each[SD_BUNDLE_LINES / DL];
    for (int64_t c = 0; c < width; c += DL)
        each[c / DL] = start(which);
    for (int64_t i = 0; i < depth; i += 4) {
        for (int64_t c = 0; c < fast; c += DL)
            down_columns(which, b, adjacent, step, c, DL, i, depth, &each[c / DL]);
        for (int64_t c = fast; c < whole; c += DL)
            down_columns(which, b, stride, step, c, DL, i, depth, &each[c / DL]);
        if (whole < width)
            down_columns(which, b, stride, step, whole, width - whole, i, depth, &each[whole / DL]);
    }
    for (int64_t c = 0; c < last_width; c += DL)
        down_columns(which, b, adjacent, step, c, last_width - c, depth, depth + 1, &each[c / DL]);
    for (int64_t c = 0; found && c < width; c += DL)
        store(found + c, sizeof(double), DL, total_of(which, each[c / DL]));
    for (int64_t half = width / 2; found && half >= lines; half /= 2)
        for (int64_t c = 0; c < half; c++)
            found[c] = combine(which, vd_set(found[c]), vd_set(found[c + half]))[0];
}

/* Leaves each line's maximum or sum in `found`, unless that is NULL. */
SD_INLINE void run_pass(pass which, sd_bundle *b, double *found) {
    if (!b->along) {
        across_lines(which, b, found);
        return;
    }
    const bool fast = are_adjacent(b->step);
    for (int64_t line = 0; line < b->lines; line++) {
        const double total =
            fast ? along_line(which, b, adjacent, line) : along_line(which, b, b->step, line);
        if (found)
            found[line] = total;
    }
}

/* Each pass is a function of its own, which keeps its constants in registers. */
#define PASS(name, which)                                                                          \
    __attribute__((noinline)) static void name(sd_bundle *b) {                                     \
        run_pass(which, b,                                                                         \
                 (which) == FIND_MAX       ? b->max                                                \
                 : (which) < WRITE_SOFTMAX ? b->last                                               \
                                           : NULL);                                                \
    }
PASS(find_max, FIND_MAX)
PASS(sum_exps, SUM_EXPS)
PASS(hold_exps, HOLD_EXPS)
PASS(sum_products, SUM_PRODUCTS)
PASS(sum_gradients, SUM_GRADIENTS)
PASS(write_softmax, WRITE_SOFTMAX)
PASS(write_logarithm, WRITE_LOGARITHM)
PASS(write_gradient, WRITE_GRADIENT)
PASS(write_log_gradient, WRITE_LOG_GRADIENT)

static void bundle_sum(sd_finish finish, sd_bundle *b) {
    if (finish == SD_FINISH_GRADIENT || finish == SD_FINISH_LOG_GRADIENT) {
        (finish == SD_FINISH_GRADIENT ? sum_products : sum_gradients)(b);
        return;
    }
    find_max(b);
    (finish == SD_FINISH_SOFTMAX ? hold_exps : sum_exps)(b);
}

static void bundle_write(sd_finish finish, sd_bundle *b) {
    (finish == SD_FINISH_SOFTMAX       ? write_softmax
     : finish == SD_FINISH_LOG_SOFTMAX ? write_logarithm
     : finish == SD_FINISH_GRADIENT    ? write_gradient
                                       : write_log_gradient)(b);
}

void SD_AT_LEVEL(sd_install_f64)(sd_cpu_kernels *kernels) {
    kernels->bundle_sum = bundle_sum;
    kernels->bundle_write = bundle_write;
}
