#include "tests/mx/product.h"

#include <inttypes.h>

#include "backends/formats.h"
#include "tests/harness/calls.h"
#include "tests/harness/oracle.h"

#define CHECKED_PRODUCTS 40000000    /* beyond this, the oracle samples the columns of each row */
#define REPEATED_PRODUCTS 4000000000 /* beyond this, the CPU does not repeat a GPU's product */

static int64_t extent_at(const softdot_tensor *t, int back) {
    return back <= t->rank ? t->shape[t->rank - back] : 1;
}

product make_product(operand a, operand b, softdot_dtype c_type, layout c_layout) {
    const softdot_tensor *x = &a.elements.view, *y = &b.elements.view;
    shape s = {(int)sd_max(x->rank, y->rank), {0}};
    for (int back = 3; back <= s.rank; back++)
        s.extent[s.rank - back] = extent_at(x, back) == 1 ? extent_at(y, back) : extent_at(x, back);
    const int64_t m = s.extent[s.rank - 2] = extent_at(x, 2),
                  n = s.extent[s.rank - 1] = extent_at(y, 2);
    return (product){a,
                     b,
                     make_array(c_type, s, c_layout, OUTPUT),
                     make_array(c_type, s, DENSE, OUTPUT),
                     make_array(c_type, SHAPE(0), DENSE, INPUT),
                     m,
                     n,
                     extent_at(x, 1),
                     .random = false};
}

void add_bias(product *p, softdot_dtype dtype, unsigned repeats, layout l) {
    shape s = shape_of(&p->c);
    for (int d = 0; d < s.rank; d++)
        s.extent[d] = repeats >> d & 1 ? 1 : s.extent[d];
    free_array(&p->bias);
    p->bias = make_array(dtype, s, l, INPUT);
    for (int64_t i = 0; i < p->bias.count; i++)
        set_value(&p->bias, i, 30 * random_normal());
}

void add_any_bias(product *p) {
    const softdot_dtype types[] = {SOFTDOT_F32, SOFTDOT_F16, SOFTDOT_BF16};
    if (random_below(2))
        add_bias(p, p->c.view.dtype, (1U << (p->c.view.rank - 1)) - 1, DENSE);
    else
        add_bias(p, types[random_below(3)], (unsigned)random_below(256),
                 (layout)random_below(LAYOUTS));
}

static double bias_at(const product *p, int64_t index) {
    int64_t own = 0, step = 1;
    for (int back = 1; back <= p->c.view.rank && p->bias.count;
         index /= extent_at(&p->c.view, back++)) {
        own += index % extent_at(&p->c.view, back) % extent_at(&p->bias.view, back) * step;
        step *= extent_at(&p->bias.view, back);
    }
    return p->bias.count ? get_value(&p->bias, own) : 0;
}

void free_product(product *p) {
    free_array(&p->bias);
    free_operand(&p->a);
    free_operand(&p->b);
    free_array(&p->c);
    free_array(&p->cpu);
}

/* The operand's matrix that serves matrix `batch` of c. */
static int64_t matrix_for(const softdot_tensor *operand_view, const softdot_tensor *c,
                          int64_t batch) {
    int64_t index = 0, step = 1;
    for (int back = 3; back <= c->rank; batch /= extent_at(c, back++)) {
        index += batch % extent_at(c, back) % extent_at(operand_view, back) * step;
        step *= extent_at(operand_view, back);
    }
    return index;
}

/* Sets `tiny` if a value is so small that it, or a product, may be below 2^-126. */
static double *values_of(const operand *o, bool *tiny) {
    double *values = operand_values(o);
    for (int64_t i = 0; i < o->elements.count; i++) {
        *tiny |= values[i] != 0 && fabs(values[i]) < 0x1p-63;
        values[i] *= fabs(values[i]) >= 0x1p128 ? INFINITY : 1;
    }
    return values;
}

/* Values and products below 2^-126 may count as zero, which widens the bound by their terms. */
static double dot(const double *a, const double *b, int64_t k, bool tiny, double *bound) {
    double sum = 0, magnitude = 0, optional = 0;
    for (int64_t i = 0; i < k; i++) {
        const double term = a[i] * b[i];
        sum += term;
        magnitude += fabs(term);
        if (tiny && (fabs(a[i]) < 0x1p-126 || fabs(b[i]) < 0x1p-126 || fabs(term) < 0x1p-126))
            optional += fabs(term);
    }
    *bound = (double)(k + 8) * 0x1p-24 * magnitude + optional;
    return sum;
}

static bool repeats_on_cpu(const product *p) {
    return golden && p->c.count * p->k <= REPEATED_PRODUCTS;
}

static void compare(const product *p) {
    bool tiny = false;
    double *a = values_of(&p->a, &tiny), *b = values_of(&p->b, &tiny), error = 0, norm = 0, gap = 0;
    const softdot_dtype dtype = p->c.view.dtype;
    const int64_t step = p->c.count * p->k / CHECKED_PRODUCTS + 1;
    bool right = true;
    for (int64_t row = 0; row * p->n < p->c.count && right; row++) {
        const double *left =
            a +
            (matrix_for(&p->a.elements.view, &p->c.view, row / p->m) * p->m + row % p->m) * p->k;
        const double *matrix =
            b + matrix_for(&p->b.elements.view, &p->c.view, row / p->m) * p->n * p->k;
        for (int64_t j = row % step; j < p->n && right; j += step) {
            double bound;
            const double bias = bias_at(p, row * p->n + j);
            const double exact = dot(left, matrix + j * p->k, p->k, tiny, &bound) + bias;
            bound += 0x1p-24 * fabs(bias);
            const double actual = get_value(&p->c, row * p->n + j);
            bound = p->fast ? INFINITY : bound;
            const double other = repeats_on_cpu(p) ? get_value(&p->cpu, row * p->n + j) : actual;
            right = CHECK(oracle_accepts(dtype, actual, exact, bound) &&
                              oracle_accepts(dtype, other, exact, bound),
                          "c[%" PRId64 ", %" PRId64 "] is %.9g (CPU: %.9g), not %.9g within %.3g",
                          row, j, actual, other, exact, bound);
            error += isfinite(exact) ? pow(actual - exact, 2) : 0;
            norm += isfinite(exact) ? pow(exact, 2) : 0;
        }
    }
    if (p->random && dtype == SOFTDOT_F32 && p->c.count >= 16) {
        for (int64_t i = 0; repeats_on_cpu(p) && !p->fast && i < p->c.count; i++)
            gap += pow(get_value(&p->c, i) - get_value(&p->cpu, i), 2) / (double)step;
        CHECK(sqrt(error) <= (p->fast ? 5e-4 : 1e-5) * sqrt(norm), "the relative error is %.3g",
              sqrt(error / norm));
        CHECK(sqrt(gap) <= 2e-5 * sqrt(norm), "the distance from the CPU is %.3g",
              sqrt(gap / norm));
    }
    free(a);
    free(b);
}

void check_product(product *p) {
    const softdot_operand a = upload_operand(&p->a), b = upload_operand(&p->b);
    const softdot_tensor c = upload(&p->c);
    softdot_plan plan;
    const softdot_exec exec = dry_run(&plan);
    const softdot_tensor bias = p->bias.count ? upload(&p->bias) : p->bias.view;
    softdot_scaled_dot_options options = {sizeof options, p->fast,
                                          .bias = p->bias.count ? &bias : NULL};
    if (CHECK_OK(softdot_scaled_dot(target, &a, &b, &c, &options, &exec)))
        note_kernel(p->kernel = plan.kernel);
    describe("%s x %s to %s, %" PRId64 " x %" PRId64 " x %" PRId64 ", rank %d, K strides %" PRId64
             " and %" PRId64 ", bias %s %s, %s",
             dtype_name(a.elements.dtype), dtype_name(b.elements.dtype), dtype_name(c.dtype), p->m,
             p->n, p->k, c.rank, a.elements.strides[a.elements.rank - 1],
             b.elements.strides[b.elements.rank - 1], dtype_name(bias.dtype),
             shape_text(shape_of(&p->bias)), plan.kernel);
    CHECK_OK(softdot_scaled_dot(target, &a, &b, &c, &options, NULL));
    download(&p->c);
    if (repeats_on_cpu(p)) {
        const softdot_operand host_a = host_operand(&p->a), host_b = host_operand(&p->b);
        options = (softdot_scaled_dot_options){sizeof options,
                                               .bias = options.bias ? &p->bias.view : NULL};
        CHECK_OK(softdot_scaled_dot(golden, &host_a, &host_b, &p->cpu.view, &options, NULL));
    }
    compare(p);
}

operand plain_operand(softdot_dtype dtype, shape s, layout l) {
    operand o = make_operand(dtype, s, l, false, INPUT);
    fill_operand(&o);
    return o;
}

operand random_operand(softdot_dtype dtype, shape s, layout l) {
    operand o = make_operand(dtype, s, l, random_below(2), INPUT);
    fill_operand(&o);
    return o;
}

operand random_stored(softdot_dtype dtype, shape s, layout l) {
    operand o = make_stored(dtype, s, l, INPUT);
    fill_operand(&o);
    return o;
}

operand any_operand(shape s, bool stored) {
    if (stored && random_below(4) == 0) {
        operand o = make_fp8(s, any_layout(), (softdot_dtype)0, INPUT);
        fill_operand(&o);
        return o;
    }
    return stored ? random_stored(storage_types[random_below(STORAGE_TYPES)], s, any_layout())
                  : random_operand(operand_types[random_below(OPERAND_TYPES)], s, any_layout());
}

operand checkpoint_weights(int kind, shape s) {
    if (kind < 3)
        return kind == 1 ? random_stored(SOFTDOT_NVFP4, s, DENSE)
                         : random_operand(kind ? SOFTDOT_E4M3 : SOFTDOT_E2M1, s, DENSE);
    operand o = make_fp8(s, DENSE, random_below(2) ? SOFTDOT_F32 : SOFTDOT_BF16, INPUT);
    fill_operand(&o);
    return o;
}

void check_random(operand a, operand b, softdot_dtype c_type, layout c_layout) {
    product p = make_product(a, b, c_type, c_layout);
    p.random = true;
    check_product(&p);
    free_product(&p);
}

void check_dense(softdot_dtype a, softdot_dtype b, int64_t m, int64_t n, int64_t k) {
    check_random(random_operand(a, SHAPE(m, k), DENSE), random_operand(b, SHAPE(n, k), DENSE),
                 SOFTDOT_F32, DENSE);
}

void check_bias_rounds_once(int64_t m, int64_t n, int64_t k) {
    product p = make_product(make_operand(SOFTDOT_BF16, SHAPE(m, k), DENSE, false, INPUT),
                             make_operand(SOFTDOT_E4M3, SHAPE(n, k), DENSE, true, INPUT),
                             SOFTDOT_BF16, DENSE);
    for (int64_t i = 0; i < m * k; i++)
        set_value(&p.a.elements, i, i % k == 5 ? 2 : 1);
    for (int64_t i = 0; i < n * k; i++)
        set_code(&p.b.elements, i, 0x38); /* 1 */
    for (int64_t i = 0; i < p.b.scales.count; i++)
        set_code(&p.b.scales, i, SD_SCALE_ONE);
    add_bias(&p, SOFTDOT_BF16, 1, DENSE);
    for (int64_t j = 0; j < n; j++)
        set_value(&p.bias, j, (double)-k);
    check_product(&p);
    for (int64_t i = 0; i < m * n && CHECK(get_value(&p.c, i) == 1, "element %d is %g", (int)i,
                                           get_value(&p.c, i));
         i++)
        ;
    free_product(&p);
}
