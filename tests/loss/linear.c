/* The loss from hidden states. */
#include <inttypes.h>

#include "tests/loss/case.h"
#include "tests/mx/product.h"

enum { HIDDEN, LINEAR_BIAS, DHIDDEN, DWEIGHT, DLINEAR_BIAS, STATS, ARRAYS };

typedef struct linear {
    loss_case c;
    int64_t depth;
    operand weight;
    softdot_operand uploaded;
    array array[ARRAYS];
    const softdot_tensor *view[ARRAYS];
} linear;

static softdot_status measure(const void *argument, const softdot_exec *exec) {
    const linear *l = argument;
    return softdot_linear_loss_stats(target, l->view[HIDDEN], &l->uploaded, l->c.view[TARGETS],
                                     l->view[STATS], &l->c.options, exec);
}

static softdot_status forward(const void *argument, const softdot_exec *exec) {
    const linear *l = argument;
    return (l->c.losses ? softdot_linear_cross_entropy : softdot_linear_log_probs)(
        target, l->view[HIDDEN], &l->uploaded, l->c.view[TARGETS], l->c.view[RESULTS],
        &l->c.options, exec);
}

static softdot_status backward(const void *argument, const softdot_exec *exec) {
    const linear *l = argument;
    return (l->c.losses ? softdot_linear_cross_entropy_backward
                        : softdot_linear_log_probs_backward)(
        target, l->view[HIDDEN], &l->uploaded, l->c.view[TARGETS], l->c.view[UPSTREAM],
        l->view[DHIDDEN], l->view[DWEIGHT], &l->c.options, exec);
}

/* The hidden states make logits of a few units. Those of an ignored row may be NaN. */
static void fill_hidden(linear *l, const double *weights, bool trains) {
    double squares = 1e-9;
    for (int64_t i = 0; i < l->weight.elements.count; i++)
        squares += weights[i] * weights[i] / (double)l->c.classes;
    l->array[HIDDEN] =
        normal_array(trains ? SOFTDOT_BF16 : any_float(), with_last(l->c.rows, l->depth),
                     any_layout(), fmin(2 / sqrt(squares), 100));
    for (int64_t row = 0; row < l->c.row_count && l->depth; row++)
        if (is_ignored(&l->c, row))
            set_value(&l->array[HIDDEN], row * l->depth, NAN);
}

static void add_term(estimate *sum, estimate dx, double factor, double rounding) {
    sum->value += dx.value * factor;
    sum->bound += (dx.bound + rounding * fabs(dx.value)) * fabs(factor);
}

static void check_gradients(linear *l, const double *hidden, const double *weights,
                            const estimate *dx) {
    const int64_t rows = l->c.row_count, classes = l->c.classes, depth = l->depth;
    const double summing = (double)(rows + classes + 16) * ROUNDING;
    const double rounding = summing + (l->array[HIDDEN].view.dtype == SOFTDOT_BF16 ? 0x1p-8 : 0);
    estimate *exact[] = {allocate((size_t)(rows * depth) * sizeof(estimate)),
                         allocate((size_t)(classes * depth) * sizeof(estimate)),
                         allocate((size_t)classes * sizeof(estimate))};
    for (int64_t row = 0; row < rows; row++)
        for (int64_t i = 0; i < classes && !is_ignored(&l->c, row); i++) {
            for (int64_t k = 0; k < depth; k++) {
                add_term(&exact[0][row * depth + k], dx[row * classes + i], weights[i * depth + k],
                         rounding);
                add_term(&exact[1][i * depth + k], dx[row * classes + i], hidden[row * depth + k],
                         rounding);
            }
            add_term(&exact[2][i], dx[row * classes + i], 1, summing);
        }
    for (int g = 0; g < COUNT(exact); g++) {
        static const char *const names[] = {"dhidden", "dweight", "dlinear_bias"};
        array *actual = &l->array[DHIDDEN + g];
        if (actual->storage)
            download(actual);
        for (int64_t i = 0; i < actual->count; i++)
            if (!check_element(names[g], actual, i, exact[g][i].value,
                               exact[g][i].bound + 0x1p-110))
                break;
        free(exact[g]);
    }
}

static void compare(linear *l, const double *weights) {
    const int64_t rows = l->c.row_count, classes = l->c.classes, depth = l->depth;
    double *x = allocate((size_t)(rows * classes) * sizeof *x),
           *slack = allocate((size_t)rows * sizeof *slack);
    double *hidden = allocate((size_t)(rows * depth) * sizeof *hidden);
    for (int64_t i = 0; i < rows * depth; i++)
        hidden[i] = get_value(&l->array[HIDDEN], i);
    for (int64_t i = 0; i < rows * classes; i++) {
        x[i] = l->view[LINEAR_BIAS] ? get_value(&l->array[LINEAR_BIAS], i % classes) : 0;
        double magnitude = fabs(x[i]);
        for (int64_t k = 0; k < depth; k++) {
            const double term = hidden[i / classes * depth + k] * weights[i % classes * depth + k];
            x[i] += term, magnitude += fabs(term);
        }
        slack[i / classes] = fmax(slack[i / classes], (double)(depth + 8) * ROUNDING * magnitude);
    }
    estimate *dx = check_loss_case(&l->c, x, slack);
    check_gradients(l, hidden, weights, dx);
    free(dx), free(hidden), free(slack), free(x);
}

/* Takes over the weight. A model that `trains` has hidden states of bf16. A `plain` loss has only
 * the options that a GPU can fuse into the product. */
static void check_linear(int64_t rows, operand weight, bool trains, bool plain) {
    const int64_t classes = weight.elements.view.shape[0], depth = weight.elements.view.shape[1];
    static const double ignored[] = {0, 0.3, 0.9, 1};
    linear l = {(plain ? make_plain_loss_case : make_loss_case)(rows, classes, SOFTDOT_F32,
                                                                ignored[random_below(4)]),
                .depth = depth};
    l.weight = weight;
    double *weights = operand_values(&l.weight);
    fill_hidden(&l, weights, trains);
    if (!plain && random_below(2))
        l.array[LINEAR_BIAS] = normal_array(any_float(), SHAPE(classes), any_layout(), 1);
    const shape shapes[] = {with_last(l.c.rows, depth), SHAPE(classes, depth), SHAPE(classes)};
    for (int64_t g = 0, wanted = 1 + random_below(plain ? 3 : 7); g < 3; g++)
        if (wanted >> g & 1)
            l.array[DHIDDEN + g] = make_array(any_float(), shapes[g], any_layout(), OUTPUT);
    if (random_below(2))
        l.array[STATS] = make_array(
            SOFTDOT_F64, with_last(l.c.rows, SOFTDOT_LOSS_STATS(l.c.targets)), PADDED, OUTPUT);
    for (int i = 0; i < ARRAYS; i++)
        l.view[i] = optional_view(&l.array[i]);
    l.uploaded = upload_operand(&l.weight);
    softdot_loss_options *o = &l.c.options;
    o->linear_bias = l.view[LINEAR_BIAS], o->dlinear_bias = l.view[DLINEAR_BIAS],
    o->stats = l.view[STATS];
    describe("%s x %s, logits %s, K = %" PRId64, dtype_name(l.array[HIDDEN].view.dtype),
             dtype_name(l.uploaded.elements.dtype), shape_text(l.c.logits), depth);
    if (o->stats)
        call_in_workspace(measure, &l);
    call_in_workspace(forward, &l);
    call_in_workspace(backward, &l);
    compare(&l, weights);
    free(weights);
    free_operand(&l.weight);
    free_arrays(l.array, ARRAYS), free_arrays(l.c.array, LOSS_ARRAYS);
}

/* Small buffers give several tiles and chunks, and a small workspace two sweeps. */
static void any_options_in_any_blocks(void) {
    for (int round = 0; round < 80; round = next_round(round)) {
        const bool stored = round % 4 == 0;
        shrink_chains(round % 5 ? 1 << 12 : 0, round % 2 ? 1 << 12 : 0);
        const shape s = SHAPE(random_below(round % 7 ? 330 : 3), stored ? 32 : random_below(40));
        check_linear(random_below(round % 3 ? 200 : 5), any_operand(s, stored), false, false);
    }
    shrink_chains(0, 0);
}

/* A GPU's fast kernels skip the tiles of ignored rows, in one tile of the loss or in several. */
static void bf16_with_ignored_rows(void) {
    for (int round = 0; round < (golden ? 24 : 2); round++) {
        shrink_chains(round % 3 ? 1 << (15 + round % 3) : 0, 0);
        operand weight =
            make_operand(round % 4 == 3 ? SOFTDOT_E2M1 : SOFTDOT_BF16,
                         SHAPE(300 + random_below(golden ? 500 : 9), golden ? 192 : 32), DENSE,
                         round % 4 == 3, INPUT);
        fill_operand(&weight);
        check_linear(200 + random_below(golden ? 500 : 9), weight, true, false);
    }
    shrink_chains(0, 0);
}

/* With a last chunk of one class, and with several chunks going forward. */
static void bf16_without_options(void) {
    for (int round = 0; round < (golden ? 60 : 2); round++) {
        const bool many = round % 10 == 5;
        shrink_chains(round % 4 ? 1 << (14 + round % 4) : 0, round % 7 == 6 ? 1 << 16 : 0);
        const int64_t classes = many     ? 4096 + random_below(600)
                                : golden ? ONE_OF(1, 8, 129, 192, 200, 256, 513, 776)
                                         : 130;
        operand weight =
            plain_operand(SOFTDOT_BF16, SHAPE(classes, golden && !many ? ONE_OF(8, 64, 136) : 16),
                          round % 3 == 2 ? TRANSPOSED : DENSE);
        check_linear(golden && !many ? ONE_OF(1, 17, 64, 130, 300, 530) : 70, weight, true, true);
    }
    shrink_chains(0, 0);
}

const test_case linear_loss_cases[] = {CASE(any_options_in_any_blocks),
                                       CASE(bf16_with_ignored_rows), CASE(bf16_without_options),
                                       END_OF_CASES};
