/* The router, and its gradient. */
#include <inttypes.h>

#include "tests/select/rows.h"

enum { LOGITS, DWEIGHTS, WEIGHTS, INDICES, DLOGITS, ARRAYS };

typedef struct router {
    array array[ARRAYS];
    const softdot_tensor *view[ARRAYS];
    softdot_top_k_options options;
    int64_t classes, k;
} router;

static softdot_status forward(const void *argument, const softdot_exec *exec) {
    const router *r = argument;
    return softdot_top_k_softmax(target, r->view[LOGITS], r->view[WEIGHTS], r->view[INDICES],
                                 &r->options, exec);
}

static softdot_status backward(const void *argument, const softdot_exec *exec) {
    const router *r = argument;
    return softdot_top_k_softmax_backward(target, r->view[LOGITS], r->view[WEIGHTS],
                                          r->view[INDICES], r->view[DWEIGHTS], r->view[DLOGITS],
                                          &r->options, exec);
}

typedef struct entry {
    double value;
    int64_t index;
} entry;

static int by_rank(const void *first, const void *second) {
    const entry *a = first, *b = second;
    const int order = isnan(a->value) || isnan(b->value)
                          ? !!isnan(b->value) - !!isnan(a->value)
                          : (a->value < b->value) - (a->value > b->value);
    return order ? order : a->index < b->index ? -1 : 1;
}

static void check_row(const router *r, int64_t row, entry *sorted) {
    const array *a = r->array;
    for (int64_t i = 0; i < r->classes; i++)
        sorted[i] = (entry){get_value(&a[LOGITS], row * r->classes + i), i};
    qsort(sorted, (size_t)r->classes, sizeof *sorted, by_rank);
    const int64_t counted = r->options.whole_row ? r->classes : r->k;
    double sum = 0, total = 0, magnitude = 0, upstream[SOFTDOT_MAX_TOP_K];
    for (int64_t i = 0; i < counted; i++)
        sum += exp(sorted[i].value - sorted[0].value);
    for (int64_t j = 0; j < r->k; j++) {
        const double d = sorted[j].value - sorted[0].value, log_p = d - log(sum), p = exp(log_p);
        if (!CHECK(get_integer(&a[INDICES], row * r->k + j) == sorted[j].index,
                   "index %" PRId64 " of row %" PRId64 " is not %" PRId64, j, row, sorted[j].index))
            return;
        check_element("weights", &a[WEIGHTS], row * r->k + j, r->options.log ? log_p : p,
                      r->options.log ? 16 * ROUNDING * fmax(1, -log_p)
                                     : 16 * ROUNDING * p + 0x1p-126);
        upstream[j] = get_value(&a[DWEIGHTS], row * r->k + j) * (r->options.log ? 1 : p);
        total += upstream[j], magnitude += fabs(upstream[j]);
    }
    for (int64_t i = 0; i < r->classes && r->k > 0; i++) {
        const double d = sorted[i].value - sorted[0].value,
                     p = i < counted || isnan(sum) ? exp(d) / sum : 0;
        const double own = i < r->k ? upstream[i] : 0;
        const double bound =
            ROUNDING * ((p > 0 ? (48 - 4 * d) * p * magnitude : 0) + 16 * fabs(own));
        if (!check_element("dlogits", &a[DLOGITS], row * r->classes + sorted[i].index,
                           own - p * total, i < counted ? bound + 0x1p-118 : 0))
            return;
    }
}

static void check_random(int64_t rows, int64_t classes) {
    const int64_t most = classes < SOFTDOT_MAX_TOP_K ? classes : SOFTDOT_MAX_TOP_K;
    router r = {.options = {sizeof r.options, (int32_t)random_below(2), (int32_t)random_below(2)},
                .classes = classes,
                .k = random_below(random_below(2) && most > 10 ? 11 : most + 1)};
    const shape leading = any_rows(rows), all = with_last(leading, classes),
                top = with_last(leading, r.k);
    r.array[LOGITS] = hard_rows(any_float(), all);
    r.array[DWEIGHTS] = normal_array(any_float(), top, any_layout(), 1);
    r.array[WEIGHTS] = make_array(SOFTDOT_F32, top, any_layout(), OUTPUT);
    r.array[INDICES] = make_array(any_integer(), top, any_layout(), OUTPUT);
    r.array[DLOGITS] = make_array(r.array[LOGITS].view.dtype, all, any_layout(), OUTPUT);
    for (int i = 0; i < ARRAYS; i++)
        r.view[i] = optional_view(&r.array[i]);
    describe("top %" PRId64 " of %s %s, whole row %d, log %d", r.k,
             dtype_name(r.view[LOGITS]->dtype), shape_text(all), r.options.whole_row,
             r.options.log);
    call_in_workspace(forward, &r);
    call_in_workspace(backward, &r);
    for (int i = WEIGHTS; i < ARRAYS; i++)
        download(&r.array[i]);
    entry *sorted = allocate((size_t)classes * sizeof *sorted);
    for (int64_t row = 0; row < rows; row++)
        check_row(&r, row, sorted);
    free(sorted);
    free_arrays(r.array, ARRAYS);
}

static void experts(void) {
    for (int round = 0; round < 300; round = next_round(round))
        check_random(random_below(30), 1 + random_below(round % 2 ? 20 : 400));
}

static void vocabularies(void) {
    for (int round = 0; round < 16; round = next_round(round))
        check_random(1 + random_below(5), 400 + random_below(30000));
}

const test_case top_k_cases[] = {CASE(experts), CASE(vocabularies), END_OF_CASES};
