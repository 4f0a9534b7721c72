/* The gradients of a scaled dot. */
#include <inttypes.h>

#include "api/context.h"
#include "tests/harness/calls.h"
#include "tests/harness/oracle.h"
#include "tests/mx/product.h"

enum { DA, DB, DBIAS, GRADIENTS };

/* The element of `own` that broadcasts to element `index` of `full`, without their last `skipped`
 * axes. */
static int64_t source_of(const softdot_tensor *own, const softdot_tensor *full, int skipped,
                         int64_t index) {
    int64_t source = 0, step = 1;
    for (int back = skipped + 1; back <= own->rank; back++) {
        const int64_t extent = own->shape[own->rank - back], whole = full->shape[full->rank - back];
        source += index % whole % extent * step;
        step *= extent, index /= whole;
    }
    return source;
}

typedef struct exact_sum {
    double value, magnitude, terms;
} exact_sum;

static void add_term(exact_sum *sum, double term) {
    sum->value += term, sum->magnitude += fabs(term), sum->terms++;
}

/* p->c holds dc. */
static void compare(const product *p, int which, const array *actual) {
    exact_sum *sums = allocate((size_t)actual->count * sizeof *sums + 1);
    const operand *other = which == DA ? &p->b : &p->a;
    double *values = operand_values(other);
    for (int64_t i = 0; i < p->c.count; i++) {
        const double dc = get_value(&p->c, i);
        if (which == DBIAS) {
            add_term(&sums[source_of(&actual->view, &p->c.view, 0, i)], dc);
            continue;
        }
        const int64_t matrix = i / (p->m * p->n),
                      of_a = source_of(&p->a.elements.view, &p->c.view, 2, matrix) * p->m +
                             i / p->n % p->m,
                      of_b =
                          source_of(&p->b.elements.view, &p->c.view, 2, matrix) * p->n + i % p->n;
        for (int64_t k = 0; k < p->k; k++)
            add_term(&sums[(which == DA ? of_a : of_b) * p->k + k],
                     dc * values[(which == DA ? of_b : of_a) * p->k + k]);
    }
    for (int64_t i = 0; i < actual->count; i++) {
        const double bound = (sums[i].terms + 8) * 0x1p-24 * sums[i].magnitude;
        if (!CHECK(oracle_accepts(actual->view.dtype, get_value(actual, i), sums[i].value, bound),
                   "element %" PRId64 " of gradient %d is %.9g, not %.9g within %.3g", i, which,
                   get_value(actual, i), sums[i].value, bound))
            break;
    }
    free(values);
    free(sums);
}

/* Checks the gradients that have a bit in `wanted`, and frees the product. The workspace is the
 * caller's, so that a write beyond it shows. */
static void check_gradients(product p, unsigned wanted, layout l) {
    for (int64_t i = 0; i < p.c.count; i++)
        set_value(&p.c, i, random_normal());
    const softdot_operand a = upload_operand(&p.a), b = upload_operand(&p.b);
    const softdot_tensor dc = upload(&p.c);
    const array *inputs[] = {&p.a.elements, &p.b.elements, &p.bias};
    array outputs[GRADIENTS];
    softdot_tensor views[GRADIENTS], *given[GRADIENTS];
    for (int g = 0; g < GRADIENTS; g++) {
        outputs[g] = make_array(any_float(), shape_of(inputs[g]), l, OUTPUT);
        views[g] = upload(&outputs[g]);
        given[g] = wanted >> g & 1 ? &views[g] : NULL;
    }
    describe("%s x %s, K = %" PRId64 ", dc %s, buffers of %" PRId64, dtype_name(a.elements.dtype),
             dtype_name(b.elements.dtype), p.k, shape_text(shape_of(&p.c)),
             target->devices.home->buffer_bytes);
    softdot_plan plan;
    softdot_exec exec = dry_run(&plan);
    CHECK_OK(softdot_scaled_dot_backward(target, &a, &b, &dc, given[DA], given[DB], given[DBIAS],
                                         NULL, &exec));
    array workspace =
        make_array(SOFTDOT_INT8, SHAPE((int64_t)plan.workspace_bytes), SHIFTED, INPUT);
    exec = (softdot_exec){sizeof exec, .workspace = upload(&workspace).data,
                          .workspace_bytes = plan.workspace_bytes};
    CHECK_OK(softdot_scaled_dot_backward(target, given[DB] ? &a : NULL, given[DA] ? &b : NULL, &dc,
                                         given[DA], given[DB], given[DBIAS], NULL,
                                         random_below(4) ? &exec : NULL));
    download(&workspace);
    free_array(&workspace);
    for (int g = 0; g < GRADIENTS; g++) {
        download(&outputs[g]);
        if (given[g])
            compare(&p, g, &outputs[g]);
        free_array(&outputs[g]);
    }
    free_product(&p);
}

/* Small buffers make small operands take several panels, partial sums and tiles. */
static void any_shape_in_any_panels(void) {
    int64_t *const buffer_bytes = &target->devices.home->buffer_bytes, usual = *buffer_bytes;
    for (int round = 0; round < 150; round++) {
        const bool stored = round % 3 == 0, swapped = random_below(2);
        const int64_t k = stored ? 32 * (1 + random_below(10)) : 1 + random_below(300);
        shape few = {2 + (int)random_below(3), {0}}, many = few;
        for (int d = 0; d < few.rank - 2; d++) {
            const int64_t extent = 2 + random_below(2), repeats = random_below(3);
            few.extent[d] = repeats == 1 ? 1 : extent, many.extent[d] = repeats == 2 ? 1 : extent;
        }
        few.extent[few.rank - 2] = 1 + random_below(few.rank == 2 ? 70 : 6);
        many.extent[few.rank - 2] = 1 + random_below(400);
        few.extent[few.rank - 1] = many.extent[few.rank - 1] = k;
        if (random_below(4) == 0)
            many = SHAPE(many.extent[many.rank - 2], k);
        const operand tokens = any_operand(few, false), weights = any_operand(many, stored);
        product p = make_product(swapped ? weights : tokens, swapped ? tokens : weights,
                                 any_float(), any_layout());
        add_any_bias(&p);
        *buffer_bytes = round % 5 ? INT64_C(8192) << random_below(6) : usual;
        check_gradients(p, 1 + (unsigned)random_below(7), any_layout());
    }
    *buffer_bytes = usual;
}

static void an_empty_sum_is_zero(void) {
    const shape of_a[] = {SHAPE(0, 40), SHAPE(3, 40), SHAPE(0, 3, 40), SHAPE(3, 0)},
                of_b[] = {SHAPE(5, 40), SHAPE(0, 40), SHAPE(5, 40), SHAPE(5, 0)};
    for (int i = 0; i < COUNT(of_a); i++) {
        product p = make_product(random_operand(SOFTDOT_E4M3, of_a[i], DENSE),
                                 random_operand(SOFTDOT_E2M1, of_b[i], DENSE), SOFTDOT_F32, DENSE);
        add_bias(&p, SOFTDOT_F32, 255, DENSE);
        check_gradients(p, 7, DENSE);
    }
}

static void a_weight_of_several_real_panels(void) {
    const int64_t side = golden ? 6400 : 1600;
    product p = make_product(random_operand(SOFTDOT_BF16, SHAPE(2, side), DENSE),
                             random_operand(SOFTDOT_E2M1, SHAPE(side + 100, side), DENSE),
                             SOFTDOT_BF16, DENSE);
    check_gradients(p, 1 << DA, DENSE);
}

/* A dry run reads no data, so one small allocation can stand for views of any size. */
static size_t workspace_for(char *memory, int64_t m, int64_t n, int64_t k) {
    softdot_operand b = softdot_operand_matrix(memory, memory, SOFTDOT_E2M1, n, k);
    softdot_tensor dc = softdot_matrix(memory, SOFTDOT_BF16, m, n);
    b.elements.strides[0] = b.scales.strides[0] = dc.strides[0] = 0;
    const softdot_tensor da = softdot_matrix(memory + 2 * n, SOFTDOT_BF16, m, k);
    softdot_plan plan;
    const softdot_exec exec = dry_run(&plan);
    CHECK_OK(softdot_scaled_dot_backward(target, NULL, &b, &dc, &da, NULL, NULL, NULL, &exec));
    return plan.workspace_bytes;
}

static void the_workspace_does_not_grow_with_the_weight(void) {
    void *memory;
    CHECK_OK(softdot_alloc(target, 4 << 20, &memory));
    const size_t large = workspace_for(memory, 16, 1 << 16, 1 << 14),
                 huge = workspace_for(memory, 16, 1 << 20, 1 << 15);
    CHECK(large > 0 && huge <= large + large / 8 && huge <= (size_t)256 << 20,
          "2 GiB and 64 GiB of decoded weights take %zu and %zu bytes", large, huge);
    CHECK_OK(softdot_free(target, memory));
}

static void bad_arguments_are_refused(void) {
    array x = make_array(SOFTDOT_F32, SHAPE(3, 8, 8), DENSE, OUTPUT);
    float *const at = upload(&x).data;
    const softdot_operand b = softdot_operand_matrix(at, NULL, SOFTDOT_F32, 8, 8);
    const softdot_tensor dc = softdot_matrix(at + 64, SOFTDOT_F32, 4, 8),
                         da = softdot_matrix(at + 128, SOFTDOT_F32, 4, 8),
                         narrow = softdot_matrix(at + 128, SOFTDOT_F32, 4, 7);
    const struct {
        const softdot_tensor *da, *db, *dbias;
        const char *cause;
    } calls[] = {{NULL, NULL, NULL, "are all NULL"},
                 {NULL, &da, NULL, "a is NULL"},
                 {&narrow, NULL, NULL, "a has K = 7, but b has K = 8"},
                 {NULL, NULL, &narrow, "dbias has shape [4, 7], which does not broadcast"},
                 {&dc, NULL, NULL, "overlaps dc"},
                 {&da, NULL, &da, "overlaps dbias"}};
    for (int i = 0; i < COUNT(calls); i++)
        CHECK(softdot_scaled_dot_backward(target, NULL, &b, &dc, calls[i].da, calls[i].db,
                                          calls[i].dbias, NULL, NULL) == SOFTDOT_ERROR_ARGUMENT &&
                  strstr(softdot_last_error(), calls[i].cause),
              "\"%s\" is not in \"%s\"", calls[i].cause, softdot_last_error());
    check_unchanged(&x);
    free_array(&x);
}

const test_case dot_gradient_cases[] = {
    CASE(any_shape_in_any_panels),         CASE(an_empty_sum_is_zero),
    CASE(a_weight_of_several_real_panels), CASE(the_workspace_does_not_grow_with_the_weight),
    CASE(bad_arguments_are_refused),       END_OF_CASES};
