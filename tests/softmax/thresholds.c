/* Lengths on both sides of every change of kernel. Dry runs find the changes, so these cases follow
 * the planners wherever their thresholds move. */
#include "tests/softmax/check.h"

/* Tensors of [outer, length, inner], with `length` a multiple of `grain`. */
typedef struct family {
    int64_t outer, inner, grain, longest;
} family;

static softmax_case member(softmax_case c, family f, int64_t length) {
    c.shape = SHAPE(f.outer, length, f.inner);
    c.axis = 1;
    return c;
}

static bool same_kernel(softmax_case c, family f, int64_t a, int64_t b) {
    return strcmp(softmax_kernel(member(c, f, a * f.grain)),
                  softmax_kernel(member(c, f, b * f.grain))) == 0;
}

static void check_threshold(softmax_case c, family f, int64_t last) {
    check_softmax(member(c, f, last));
    c.log = true;
    check_softmax(member(c, f, last + f.grain));
    if (c.backward || f.outer * f.inner > 2)
        return;
    c.log = false;
    c.x = zeros;
    c.expected = uniform;
    for (int64_t length = last - 1; length <= last + 1; length++)
        check_softmax(member(c, f, length));
}

static void sweep(family f) {
    for (int variant = 0; variant < 4; variant++) {
        const softmax_case c = {.in = variant % 2 ? SOFTDOT_BF16 : SOFTDOT_F32,
                                .backward = variant / 2};
        check_softmax(member(c, f, 2 * f.grain));
        for (int64_t low = 2; low * f.grain < f.longest;) {
            int64_t high = low + low / 8 + 1;
            if (!same_kernel(c, f, low, high)) {
                while (high - low > 1)
                    *(same_kernel(c, f, low, (low + high) / 2) ? &low : &high) = (low + high) / 2;
                check_threshold(c, f, low * f.grain);
            }
            low = high;
        }
    }
}

static void rows(void) {
    sweep((family){2, 1, 8, 1 << 21});
    sweep((family){3, 1, 1, 300});
    sweep((family){300, 1, 8, 8192});
    const int64_t awkward[] = {513, 65537};
    for (int i = 0; i < COUNT(awkward); i++)
        check_softmax((softmax_case){SHAPE(2, awkward[i]), 1, .x = zeros, .expected = uniform});
}

static void columns(void) {
    sweep((family){1, 3, 1, 1 << 18});
    sweep((family){1, 4, 1, 1 << 18});
    sweep((family){2, 33, 1, 1 << 14});
    sweep((family){1, 64, 1, 1 << 15});
    if (!golden) {
        check_softmax(
            (softmax_case){SHAPE(131073, 32), 0, .in = SOFTDOT_BF16}); /* no cache keeps it */
        return;
    }
    /* A GPU's plan also turns on the size of the whole tensor. */
    sweep((family){1, 20001, 1, 100});
    sweep((family){1, 601, 1, 6000});
    sweep((family){1, 256, 1, 18000});
    sweep((family){12, 7, 1, 40000});
}

/* Some kernels serve only many lines at once. Ever larger random problems find them. */
void for_each_new_kernel(void (*check)(softmax_case)) {
    const softmax_case f64[] = {
        {SHAPE(300, 5), .axis = 1}, {SHAPE(9, 100), .axis = 1}, {SHAPE(3, 5000), .axis = 1}};
    for (int i = 0; i < COUNT(f64); i++)
        check((softmax_case){f64[i].shape, 1, .in = SOFTDOT_F64});
    check((softmax_case){SHAPE(9, 100), 1, .in = SOFTDOT_F64, .line_scale = {.present = true}});
    for (int trial = 0; trial < 240000; trial++) {
        const double elements = exp2(trial / 10000.0);
        const int64_t length = llround(pow(elements, (double)random_below(1001) / 1000)),
                      grain = trial % 2 ? 8 : 1, lines = llround(elements / (double)length);
        const int64_t inner =
            trial % 8 < 2 ? 1
                          : llround(pow((double)lines, fmin((double)random_below(150) / 100, 1)));
        softmax_case c = {.in = random_below(2) ? SOFTDOT_BF16 : SOFTDOT_F32,
                          .backward = random_below(2)};
        c = member(c, (family){lines / inner, inner, 1, 0}, (length + grain - 1) / grain * grain);
        if (!was_reached(softmax_kernel(c)))
            check(c);
    }
}

static void every_kernel_was_reached(void) {
    rows();
    columns();
    for_each_new_kernel(check_softmax);
    check_reached("softmax");
}

const test_case softmax_threshold_cases[] = {CASE(every_kernel_was_reached), END_OF_CASES};
