/* Shapes, strides and alignments, on random values. */
#include "tests/softmax/check.h"

static void every_type_and_mode(void) {
    const softmax_case shapes[] = {
        {SHAPE(37, 10), .axis = 1},   {SHAPE(9, 64), .axis = 1},      {SHAPE(9, 197), .axis = 1},
        {SHAPE(5, 1024), .axis = 1},  {SHAPE(7, 5001), .axis = 1},    {SHAPE(2, 50257), .axis = 1},
        {SHAPE(3, 7, 44), .axis = 1}, {SHAPE(2, 100, 64), .axis = 1}, {SHAPE(130, 37), .axis = 0},
        {SHAPE(2500, 12), .axis = 0}, {SHAPE(2501, 3), .axis = 0}};
    for (int s = 0; s < COUNT(shapes); s++)
        for (int variant = 0; variant < TYPE_PAIRS * MODES; variant++) {
            softmax_case c = shapes[s];
            set_type_pair(&c, variant / MODES);
            set_mode(&c, variant % MODES);
            c.scale = s % 3 == 0 ? 1 : s % 3 == 1 ? 0.0883883 : 2.5;
            check_softmax(c);
        }
}

static void every_short_length(void) {
    for (int length = 1; length <= 300; length++)
        for (int pair = 0; pair < 2; pair++) {
            softmax_case c = {SHAPE(11, length), 1, .out_layout = length % 3 ? DENSE : PADDED};
            set_type_pair(&c, pair ? 1 + length / 4 % 4 : 0);
            set_mode(&c, length % MODES);
            check_softmax(c);
        }
}

static void every_axis(void) {
    const shape shapes[] = {SHAPE(77), SHAPE(3, 4, 5), SHAPE(2, 3, 1, 4, 2, 3, 2, 5),
                            SHAPE(1, 1, 1)};
    for (int s = 0; s < COUNT(shapes); s++)
        for (int axis = -shapes[s].rank; axis < shapes[s].rank; axis++)
            for (int backward = 0; backward < 2; backward++) {
                check_softmax((softmax_case){shapes[s], axis, .backward = backward});
                check_softmax((softmax_case){shapes[s], axis, .backward = backward,
                                             .x_layout = SCATTERED, .out_layout = REVERSED});
            }
}

static void every_pair_of_layouts(void) {
    const softmax_case shapes[] = {{SHAPE(32, 32), .axis = 1},
                                   {SHAPE(3, 5, 9), .axis = 2},
                                   {SHAPE(3, 1999), .axis = 1},
                                   {SHAPE(2, 150, 20), .axis = 1}};
    for (int s = 0; s < COUNT(shapes); s++)
        for (layout in = DENSE; in <= REPEATED; in++)
            for (layout out = DENSE; out < LAYOUTS; out++) {
                softmax_case c = shapes[s];
                set_type_pair(&c, (int)random_below(TYPE_PAIRS));
                c.out_layout = out;
                c.x_layout = in;
                check_softmax(c);
                c.backward = true;
                c.x_layout = out;
                c.dy_layout = in;
                check_softmax(c);
            }
}

static void operands_aligned_differently(void) {
    const int64_t lengths[] = {24, 200, 1999, 40000};
    for (int n = 0; n < COUNT(lengths); n++)
        for (int variant = 0; variant < F32_TYPE_PAIRS * 3; variant++) {
            softmax_case c = {SHAPE(n == 2 ? 1 : 3, lengths[n]), 1, .backward = true};
            set_type_pair(&c, variant / 3);
            *(variant % 3 == 0   ? &c.dy_layout
              : variant % 3 == 1 ? &c.x_layout
                                 : &c.out_layout) = SHIFTED;
            check_softmax(c);
            c.backward = false;
            c.x_layout = variant % 3 == 0 ? SHIFTED_2 : c.x_layout;
            check_softmax(c);
        }
}

static void in_place_everywhere(void) {
    const softmax_case shapes[] = {{SHAPE(300, 7), .axis = 1},  {SHAPE(40, 130), .axis = 1},
                                   {SHAPE(7, 4500), .axis = 1}, {SHAPE(1, 540001), .axis = 1},
                                   {SHAPE(200, 48), .axis = 0}, {SHAPE(70000, 3), .axis = 0}};
    for (int s = 0; s < COUNT(shapes); s++)
        for (int variant = 0; variant < 6; variant++) {
            softmax_case c = shapes[s];
            c.in = variant % 2 ? SOFTDOT_BF16 : SOFTDOT_F32;
            c.backward = variant >= 2;
            c.in_place = variant >= 4 ? OVER_SECOND : OVER_FIRST;
            c.x_layout = c.dy_layout = variant % 3 ? DENSE : SHIFTED;
            check_softmax(c);
        }
}

static void empty_tensors(void) {
    for (int backward = 0; backward < 2; backward++) {
        for (int axis = 0; axis < 2; axis++)
            check_softmax((softmax_case){SHAPE(10, 0), axis, .backward = backward});
        for (int axis = 0; axis < 4; axis++)
            check_softmax((softmax_case){SHAPE(4, 0, 5, 2), axis, .backward = backward});
    }
}

static void more_lines_than_a_grid_axis_holds(void) {
    const shape shapes[] = {SHAPE(1, 2, 65536, 1), SHAPE(70000, 3, 5)};
    for (int s = 0; s < COUNT(shapes); s++) {
        check_softmax((softmax_case){shapes[s], 1, .x = zeros, .expected = uniform});
        check_softmax((softmax_case){shapes[s], 1, .x_layout = SCATTERED});
    }
}

static void lines_that_span_warps(void) {
    const softmax_case shapes[] = {
        {SHAPE(3, 2048), .axis = 1},  {SHAPE(3, 2001), .axis = 1},
        {SHAPE(2, 20000), .axis = 1}, {SHAPE(700, 21), .axis = 1},
        {SHAPE(100, 32), .axis = 0},  {SHAPE(3000, 7), .axis = 0},
        {SHAPE(70000, 8), .axis = 0}, {SHAPE(2, 3000), 1, .in = SOFTDOT_F64}};
    for (int s = 0; s < COUNT(shapes) * 2; s++) {
        softmax_case c = shapes[s / 2];
        c.backward = s % 2;
        check_softmax(c);
    }
}

static void many_short_lines(void) {
    for (int length = 1; length <= 45; length++)
        for (int variant = 0; variant < 4; variant++) {
            softmax_case c = {SHAPE(290 + length, length), 1,
                              .x_layout = variant == 3 ? PADDED : DENSE,
                              .out_layout = variant == 2 ? PADDED : DENSE};
            set_type_pair(&c, (int)random_below(F32_TYPE_PAIRS));
            set_mode(&c, (length + variant) % MODES);
            check_softmax(c);
        }
}

/* Every width, so that groups of vectors end in whole ones and in a part of one. */
static void gradients_of_short_columns(void) {
    const int64_t lengths[] = {1, 2, 4, 7, 9, 30, 128, 129};
    for (int width = 2; width <= 150; width++) {
        softmax_case c = {SHAPE(3, lengths[random_below(COUNT(lengths))], width), 1,
                          .backward = true, .log = random_below(2), .scale = 0.75};
        set_type_pair(&c, (int)random_below(F32_TYPE_PAIRS));
        if (c.in == c.out && width % 3)
            c.in_place = width % 3 == 1 ? OVER_FIRST : OVER_SECOND;
        check_softmax(c);
    }
}

static void random_problems(void) {
    for (int trial = 0; trial < 600; trial++)
        check_softmax(random_softmax(exp2(2 + trial / 42.0)));
}

/* Larger than most caches, which is where the CPU streams its output. */
static void larger_than_the_cache(void) {
    check_softmax((softmax_case){SHAPE(1100, 4099), 1, .out_layout = SHIFTED});
    check_softmax((softmax_case){SHAPE(1500, 3001), 1, SOFTDOT_BF16, .backward = true});
    check_softmax((softmax_case){SHAPE(1100, 4096), 0, .log = true});
}

const test_case softmax_shape_cases[] = {
    CASE(every_type_and_mode),
    CASE(every_short_length),
    CASE(every_axis),
    CASE(every_pair_of_layouts),
    CASE(operands_aligned_differently),
    CASE(in_place_everywhere),
    CASE(empty_tensors),
    CASE(more_lines_than_a_grid_axis_holds),
    CASE(lines_that_span_warps),
    CASE(many_short_lines),
    CASE(gradients_of_short_columns),
    CASE(random_problems),
    CASE(larger_than_the_cache),
    END_OF_CASES,
};
