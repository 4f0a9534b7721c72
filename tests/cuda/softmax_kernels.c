/* Softmax cases that only the GPU's kernels call for. */
#include "backends/formats.h"
#include "tests/softmax/check.h"

/* Views that fill their allocations exactly, so that memcheck sees any access past an end. */
static void call_without_margins(softmax_case c) {
    int64_t count = 1;
    for (int d = 0; d < c.shape.rank; d++)
        count *= c.shape.extent[d];
    softdot_softmax_options options = SOFTDOT_SOFTMAX_OPTIONS_INIT;
    softdot_tensor views[3];
    options.axis = c.axis;
    for (int v = 0; v < COUNT(views); v++) {
        void *memory;
        CHECK_OK(softdot_alloc(target, softdot_row_bytes(c.in, count), &memory));
        views[v] = softdot_contiguous(memory, c.in, c.shape.rank, c.shape.extent);
    }
    CHECK_OK(c.backward
                 ? softdot_softmax_backward(target, &views[0], &views[1], &views[2], &options, NULL)
                 : softdot_softmax(target, &views[0], &views[2], &options, NULL));
    CHECK_OK(softdot_synchronize(target, NULL));
    for (int v = 0; v < COUNT(views); v++)
        CHECK_OK(softdot_free(target, views[v].data));
}

static void check_once(softmax_case c) {
    check_softmax(c);
    call_without_margins(c);
}

/* This is what compute-sanitizer runs. Its synccheck can misreport the barriers of a cluster's
 * ninth and later blocks, so no case here has many clusters that large. */
static void each_kernel_once(void) {
    for_each_new_kernel(check_once);
    /* The staged kernel's ways of sharing memory: a halo, inputs that lag, and two hops. */
    check_softmax((softmax_case){SHAPE(700, 601), 0, SOFTDOT_BF16, .x_layout = SHIFTED});
    check_softmax(
        (softmax_case){SHAPE(1500, 301), 0, SOFTDOT_F16, .backward = true, .dy_layout = SHIFTED_2});
    check_softmax((softmax_case){SHAPE(100, 100, 512), 1, SOFTDOT_BF16, .backward = true});
    check_reached("softmax");
}

static void check_every_type(softmax_case c) {
    const char *kernel = softmax_kernel(c);
    check_softmax(c);
    for (int pair = 0; pair < F32_TYPE_PAIRS; pair++) {
        set_type_pair(&c, pair);
        set_mode(&c, (int)random_below(MODES));
        c.scale = pair % 2 ? 0.3 : 1;
        if (strcmp(softmax_kernel(c), kernel) == 0)
            check_softmax(c);
    }
}

static void each_kernel_with_other_types(void) {
    forget_kernels();
    for_each_new_kernel(check_every_type);
}

static layout contiguous_layout(void) {
    const layout layouts[] = {DENSE, DENSE, SHIFTED, SHIFTED_2, PADDED};
    return layouts[random_below(COUNT(layouts))];
}

/* Large enough for the kernels that go through shared memory, whose edges depend on every stride.
 */
static void neighbouring_lines_at_any_alignment(void) {
    for (int trial = 0; trial < 120; trial++) {
        const double elements = trial % 12 ? 9e5 : 6e6;
        const int64_t length = llround(exp2(1 + (double)random_below(1700) / 100));
        const int64_t outer = 1 + random_below(3),
                      inner = sd_max(llround(elements / (double)(length * outer)), 2);
        softmax_case c = {SHAPE(outer, length, inner + random_below(16)), 1,
                          .x_layout = contiguous_layout(), .dy_layout = contiguous_layout(),
                          .out_layout = contiguous_layout()};
        set_type_pair(&c, (int)random_below(F32_TYPE_PAIRS));
        set_mode(&c, (int)random_below(MODES));
        if (c.in == c.out && trial % 3 == 0)
            c.in_place = c.backward && trial % 2 ? OVER_SECOND : OVER_FIRST;
        check_softmax(c);
    }
}

const test_case softmax_kernel_cases[] = {CASE(each_kernel_once),
                                          CASE(each_kernel_with_other_types),
                                          CASE(neighbouring_lines_at_any_alignment), END_OF_CASES};
