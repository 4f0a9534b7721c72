/* Grouped products, their gradients, and rows that do not depend on their batch. */
#include <inttypes.h>

#include "tests/harness/calls.h"
#include "tests/mx/product.h"

enum { OFFSETS, BIAS, DC, C, DA, DB, DBIAS, ARRAYS };

typedef struct grouped {
    int64_t rows, groups, n, k;
    operand a, b;
    softdot_operand left, right;
    array array[ARRAYS];
    const softdot_tensor *view[ARRAYS];
    softdot_scaled_dot_options options;
} grouped;

static softdot_status forward(const void *argument, const softdot_exec *exec) {
    const grouped *g = argument;
    return softdot_scaled_dot(target, &g->left, &g->right, g->view[C], &g->options, exec);
}

static softdot_status backward(const void *argument, const softdot_exec *exec) {
    const grouped *g = argument;
    return softdot_scaled_dot_backward(target, &g->left, &g->right, g->view[DC], g->view[DA],
                                       g->view[DB], g->view[DBIAS], &g->options, exec);
}

typedef struct exact_sum {
    double value, magnitude;
} exact_sum;

static void add_term(exact_sum *sum, double term) {
    sum->value += term, sum->magnitude += fabs(term);
}

static void compare(grouped *g, bool bad) {
    static const char *const names[ARRAYS] = {[C] = "c", "da", "db", "dbias"};
    double *a = operand_values(&g->a), *b = operand_values(&g->b);
    exact_sum *sums[ARRAYS];
    for (int i = C; i < ARRAYS; i++)
        sums[i] = allocate((size_t)g->array[i].count * sizeof(exact_sum));
    for (int64_t group = 0, row = 0; group < g->groups && !bad; group++)
        for (; row < get_integer(&g->array[OFFSETS], group); row++)
            for (int64_t j = 0; j < g->n; j++) {
                const int64_t of_b = group * g->n + j;
                const double dc = get_value(&g->array[DC], row * g->n + j);
                if (g->view[BIAS])
                    add_term(&sums[C][row * g->n + j],
                             get_value(&g->array[BIAS], of_b % g->array[BIAS].count));
                add_term(&sums[DBIAS][of_b], dc);
                for (int64_t k = 0; k < g->k; k++) {
                    add_term(&sums[C][row * g->n + j], a[row * g->k + k] * b[of_b * g->k + k]);
                    add_term(&sums[DA][row * g->k + k], dc * b[of_b * g->k + k]);
                    add_term(&sums[DB][of_b * g->k + k], dc * a[row * g->k + k]);
                }
            }
    for (int i = C; i < ARRAYS; i++) {
        const double terms = (double)(i == C ? g->k : i == DA ? g->n : g->rows) + 8;
        download(&g->array[i]);
        for (int64_t e = 0; e < g->array[i].count; e++)
            if (!check_element(names[i], &g->array[i], e, bad ? NAN : sums[i][e].value,
                               terms * ROUNDING * sums[i][e].magnitude))
                break;
        free(sums[i]);
    }
    free(a), free(b);
}

/* Groups are often empty or tiny, and may leave the last rows to none. */
static void fill_offsets(grouped *g, bool bad) {
    for (int64_t group = 0, end = 0; group < g->groups; group++) {
        const int64_t left = g->rows - end, kind = random_below(4);
        end += kind == 0 ? 0 : random_below((kind == 1 && left > 9 ? 9 : left) + 1);
        set_code(&g->array[OFFSETS], group, (uint64_t)end);
    }
    if (bad)
        set_code(&g->array[OFFSETS], random_below(g->groups),
                 (uint64_t)(random_below(2) ? -1 : g->rows + 1));
}

/* Takes the sizes, both operands and dc. */
static void check_groups(grouped *g, bool bad) {
    const shape shapes[] = {[C] = SHAPE(g->rows, g->n),
                            SHAPE(g->rows, g->k),
                            SHAPE(g->groups, g->n, g->k),
                            SHAPE(g->groups, g->n)};
    g->array[OFFSETS] = make_array(any_integer(), SHAPE(g->groups), any_layout(), INPUT);
    fill_offsets(g, bad);
    if (random_below(3))
        g->array[BIAS] = normal_array(any_float(), random_below(3) ? shapes[DBIAS] : SHAPE(g->n),
                                      any_layout(), 1);
    for (int i = C; i < ARRAYS; i++)
        g->array[i] = make_array(any_float(), shapes[i], any_layout(), OUTPUT);
    for (int i = 0; i < ARRAYS; i++)
        g->view[i] = optional_view(&g->array[i]);
    g->left = upload_operand(&g->a), g->right = upload_operand(&g->b);
    g->options.offsets = g->view[OFFSETS], g->options.bias = g->view[BIAS];
    describe("%" PRId64 " rows of %s x %s %s", g->rows, dtype_name(g->left.elements.dtype),
             dtype_name(g->right.elements.dtype), shape_text(shapes[DB]));
    call_in_workspace(forward, g);
    call_in_workspace(backward, g);
    compare(g, bad);
    free_operand(&g->a), free_operand(&g->b);
    free_arrays(g->array, ARRAYS);
}

static void any_groups(void) {
    for (int round = 0; round < 120; round = next_round(round)) {
        const bool stored = round % 3 == 0;
        grouped g = {random_below(round % 16 == 1 ? 900 : 100), random_below(7),
                     random_below(round % 16 == 1 ? 20 : 150),
                     stored ? 32 * (1 + random_below(8)) : random_below(round % 2 ? 40 : 280),
                     .options = SOFTDOT_SCALED_DOT_OPTIONS_INIT};
        g.a = any_operand(SHAPE(g.rows, g.k), false);
        g.b = any_operand(SHAPE(g.groups, g.n, g.k), stored);
        g.array[DC] = normal_array(any_float(), SHAPE(g.rows, g.n), any_layout(), 1);
        g.options.reproducible = round % 4 == 2;
        shrink_chains(round % 2 ? 1 << 14 : 0, 0);
        check_groups(&g, g.groups > 0 && round % 10 == 5);
    }
    shrink_chains(0, 0);
}

/* As a model in training has them, which on Hopper has a kernel of its own. A NaN must stay in its
 * group, and in its column of the weights. */
static void aligned_bf16(void) {
    enum { KINDS = MX_TYPES + 3 };
    for (int round = 0; round < (golden ? 3 * KINDS : 2); round++) {
        const int kind = golden ? round % KINDS : (int)random_below(KINDS);
        grouped g = {100 + random_below(golden ? 400 : 9), 2 + random_below(3),
                     8 * (1 + random_below(golden ? 44 : 9)),
                     32 * (1 + random_below(golden ? 11 : 2)),
                     .options = SOFTDOT_SCALED_DOT_OPTIONS_INIT};
        const shape s = SHAPE(g.groups, g.n, g.k);
        g.a = plain_operand(SOFTDOT_BF16, SHAPE(g.rows, g.k), DENSE);
        g.b = kind < MX_TYPES    ? random_operand(operand_types[kind], s, DENSE)
              : kind == MX_TYPES ? random_stored(SOFTDOT_NVFP4, s, DENSE)
                                 : plain_operand(SOFTDOT_BF16, s, kind % 2 ? DENSE : TRANSPOSED);
        if (kind < MX_TYPES && round / KINDS == 1)
            swizzle_scales(&g.b, DENSE), fill_operand(&g.b);
        if (g.b.elements.view.dtype == SOFTDOT_E4M3)
            set_code(&g.b.elements, g.b.elements.count - 3, 0x7F);
        g.array[DC] = normal_array(SOFTDOT_BF16, SHAPE(g.rows, g.n), DENSE, 1);
        for (int64_t row = 50; row < g.rows; row += 50) {
            set_value(&g.a.elements, row * g.k + row / 50, NAN);
            set_value(&g.array[DC], row * g.n + 7, NAN);
        }
        check_groups(&g, false);
    }
    CHECK(strcmp(target_level, "sm90") != 0 || was_reached("dot_wgmma_bf16"),
          "no case reached the kernel");
}

/* ---- Reproducible rows ---- */

static void take_rows(softdot_tensor *t, int64_t first, int64_t rows) {
    const int64_t bytes = (int64_t)softdot_row_bytes(t->dtype, 1);
    if (t->rank)
        t->data = (char *)t->data + first * t->strides[0] * bytes, t->shape[0] = rows;
}

/* Rows from `first` on, alone or as the second of three groups, must have the whole product's bits.
 */
static void check_part(softdot_operand a, softdot_operand b, const array *whole, int64_t first,
                       int64_t rows, bool as_group) {
    const int64_t n = whole->view.shape[1], start = as_group ? rows / 2 : 0;
    array own[] = {make_array(SOFTDOT_F32, SHAPE(rows, n), DENSE, OUTPUT),
                   make_array(SOFTDOT_I32, SHAPE(3), DENSE, INPUT)};
    for (int64_t g = 0; g < 3; g++)
        set_code(&own[1], g, (uint64_t)(g ? rows : start));
    take_rows(&a.elements, first, rows), take_rows(&a.scales, first, rows);
    for (softdot_tensor *t = &b.elements; as_group && t <= &b.scales && t->rank; t++)
        *t = (softdot_tensor){
            t->data, t->dtype, 3, {3, t->shape[0], t->shape[1]}, {0, t->strides[0], t->strides[1]}};
    const softdot_scaled_dot_options o = {sizeof o, .reproducible = 1,
                                          .offsets = as_group ? optional_view(&own[1]) : NULL};
    CHECK_OK(softdot_scaled_dot(target, &a, &b, optional_view(&own[0]), &o, NULL));
    download(&own[0]);
    for (int64_t i = 0; i < rows * n; i++)
        if (!CHECK(get_code(&own[0], i) == get_code(whole, first * n + i),
                   "element %" PRId64 " of %" PRId64 " rows differs; grouped %d", i, rows,
                   as_group))
            break;
    free_arrays(own, COUNT(own));
}

static void check_parts(operand a, operand b, bool every_size) {
    const int64_t m = a.elements.view.shape[0];
    array whole = make_array(SOFTDOT_F32, SHAPE(m, b.elements.view.shape[0]), DENSE, OUTPUT);
    const softdot_operand left = upload_operand(&a), right = upload_operand(&b);
    const softdot_scaled_dot_options o = {sizeof o, .reproducible = 1};
    describe("%s x %s %s", dtype_name(left.elements.dtype), dtype_name(right.elements.dtype),
             shape_text(shape_of(&b.elements)));
    CHECK_OK(softdot_scaled_dot(target, &left, &right, optional_view(&whole), &o, NULL));
    download(&whole);
    for (int64_t rows = 1; rows <= m; rows += every_size && rows < 600 ? 1 : 1 + random_below(rows))
        check_part(left, right, &whole, random_below(m - rows + 1), rows, random_below(4) == 0);
    free_array(&whole), free_operand(&a), free_operand(&b);
}

static void a_row_ignores_its_batch(void) {
    check_parts(random_operand(SOFTDOT_BF16, SHAPE(900, 288), DENSE),
                random_operand(SOFTDOT_E2M1, SHAPE(9, 288), DENSE), true);
    check_parts(random_operand(SOFTDOT_INT8, SHAPE(80, 288), DENSE),
                random_operand(SOFTDOT_E2M1, SHAPE(270, 288), DENSE), false);
    check_parts(random_operand(SOFTDOT_BF16, SHAPE(100, 1100), DENSE),
                random_operand(SOFTDOT_E4M3, SHAPE(270, 1100), DENSE), false);
    check_parts(plain_operand(SOFTDOT_BF16, SHAPE(300, 100), TRANSPOSED),
                plain_operand(SOFTDOT_BF16, SHAPE(72, 100), PADDED), false);
    check_parts(plain_operand(SOFTDOT_BF16, SHAPE(600, 264), DENSE),
                plain_operand(SOFTDOT_BF16, SHAPE(40, 264), DENSE), golden);
    for (int round = 0; round < 12; round++) {
        const int64_t k = 32 * (1 + random_below(12));
        check_parts(any_operand(SHAPE(100, k), false),
                    any_operand(SHAPE(1 + random_below(400), k), round % 2), false);
    }
}

const test_case group_cases[] = {CASE(any_groups), CASE(aligned_bf16),
                                 CASE(a_row_ignores_its_batch), END_OF_CASES};
