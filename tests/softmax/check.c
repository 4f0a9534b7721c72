#include "tests/softmax/check.h"

#include <inttypes.h>

#include "tests/harness/oracle.h"

double zeros(int64_t line, int64_t i, int64_t length) {
    (void)line, (void)i, (void)length;
    return 0;
}

double uniform(int64_t line, int64_t i, int64_t length) {
    (void)line, (void)i;
    return 1 / (double)length;
}

void set_type_pair(softmax_case *c, int pair) {
    static const softdot_dtype pairs[TYPE_PAIRS][2] = {
        {SOFTDOT_F32, SOFTDOT_F32},  {SOFTDOT_BF16, SOFTDOT_BF16}, {SOFTDOT_F16, SOFTDOT_F16},
        {SOFTDOT_BF16, SOFTDOT_F32}, {SOFTDOT_F16, SOFTDOT_F32},   {SOFTDOT_F64, SOFTDOT_F64}};
    c->in = pairs[pair][0];
    c->out = pairs[pair][1];
}

void set_mode(softmax_case *c, int mode) {
    c->log = mode % 2;
    c->backward = mode / 2;
}

static softdot_softmax_options complete(softmax_case *c) {
    c->in = c->in ? c->in : SOFTDOT_F32;
    c->out = c->out ? c->out : c->in;
    return (softdot_softmax_options){sizeof(softdot_softmax_options), c->axis, c->log,
                                     c->scale != 0 ? c->scale : 1};
}

static softdot_status call(const softdot_context *ctx, const softmax_case *c,
                           const softdot_tensor *views, const softdot_softmax_options *options,
                           const softdot_exec *exec) {
    return c->backward
               ? softdot_softmax_backward(ctx, &views[0], &views[1], &views[2], options, exec)
               : softdot_softmax(ctx, &views[0], &views[2], options, exec);
}

const char *softmax_kernel(softmax_case c) {
    /* A dry run reads no data, so one small allocation can stand for each view. */
    static void *memory;
    if (!memory)
        CHECK_OK(softdot_alloc(target, 1, &memory));
    const softdot_softmax_options options = complete(&c);
    const softdot_tensor view = softdot_contiguous(memory, c.in, c.shape.rank, c.shape.extent);
    softdot_plan plan;
    const softdot_exec exec = dry_run(&plan);
    return CHECK_OK(call(target, &c, (softdot_tensor[]){view, view, view}, &options, &exec))
               ? plan.kernel
               : "";
}

typedef struct lines {
    int64_t count, length, inner;
} lines;

static lines lines_of(const softmax_case *c) {
    const int axis = (c->axis + c->shape.rank) % c->shape.rank;
    lines l = {1, c->shape.extent[axis], 1};
    for (int d = 0; d < c->shape.rank; d++) {
        l.count *= d != axis ? c->shape.extent[d] : 1;
        l.inner *= d > axis ? c->shape.extent[d] : 1;
    }
    return l;
}

static int64_t line_start(lines l, int64_t line) {
    return line / l.inner * l.length * l.inner + line % l.inner;
}

/* Logits, or going backward what a forward pass might have left. */
static double random_input(const softmax_case *c, int64_t line, int64_t length) {
    if (!c->backward)
        return 3 * random_normal() + (double)(line % 7 - 3) * 10;
    const double p = (3.01 + random_normal()) / 3 / (double)length;
    return c->log ? log(p / 2) : p / 2;
}

static void fill(const softmax_case *c, lines l, array *x, array *dy) {
    for (int64_t line = 0; line < l.count; line++)
        for (int64_t i = 0, start = line_start(l, line); i < l.length; i++) {
            set_value(x, start + i * l.inner,
                      c->x ? c->x(line, i, l.length) : random_input(c, line, l.length));
            if (c->backward)
                set_value(dy, start + i * l.inner,
                          c->dy ? c->dy(line, i, l.length) : random_normal() + 0.5);
        }
}

/* The exact result and the bound of every element, line after line. */
static double *expectations(const softmax_case *c, const softdot_softmax_options *options, lines l,
                            const array *x, const array *dy) {
    double *all = allocate(sizeof(double) * 2 * (size_t)x->count);
    double *inputs = allocate(sizeof(double) * 2 * (size_t)l.length);
    for (int64_t line = 0; line < l.count; line++) {
        for (int64_t i = 0, start = line_start(l, line); i < l.length; i++) {
            inputs[i] = get_value(x, start + i * l.inner);
            inputs[l.length + i] = c->backward ? get_value(dy, start + i * l.inner) : 0;
        }
        oracle_softmax(c->in, options, l.length, inputs, c->backward ? inputs + l.length : NULL,
                       all + line * l.length, all + x->count + line * l.length);
    }
    free(inputs);
    return all;
}

static bool compare_line(const softmax_case *c, lines l, int64_t line, const double *exact,
                         const double *bound, const array *out, const array *cpu) {
    bool right = true;
    for (int64_t i = 0, index = line_start(l, line); i < l.length && right; i++, index += l.inner) {
        const double actual = get_value(out, index);
        right = CHECK(oracle_accepts(c->out, actual, exact[i], bound[i]),
                      "line %" PRId64 ", element %" PRId64 " is %.9g, not %.9g within %.3g", line,
                      i, actual, exact[i], bound[i]);
        if (c->expected)
            right &= CHECK(oracle_accepts(c->out, actual, c->expected(line, i, l.length), bound[i]),
                           "element %" PRId64 " is %.9g, not the expected %.9g", i, actual,
                           c->expected(line, i, l.length));
        /* Two results within one bound of the truth; each may then have rounded its own way. */
        const double other = cpu ? get_value(cpu, index) : actual;
        if (other != actual && !(isnan(other) && isnan(actual)))
            right &= CHECK(fabs(actual - other) <= 2 * bound[i] ||
                               oracle_accepts(c->out, other, exact[i], bound[i]),
                           "line %" PRId64 ", element %" PRId64 " is %.9g, but %.9g on the CPU",
                           line, i, actual, other);
    }
    return right;
}

void check_softmax(softmax_case c) {
    const softdot_softmax_options options = complete(&c);
    const lines l = lines_of(&c);
    const shape none = SHAPE(0);
    array x = make_array(c.in, c.shape, c.x_layout, INPUT);
    array dy = make_array(c.in, c.backward ? c.shape : none, c.dy_layout, INPUT);
    array apart = make_array(c.out, c.in_place ? none : c.shape, c.out_layout, OUTPUT);
    array cpu = make_array(c.out, golden ? c.shape : none, DENSE, OUTPUT);
    array *out = c.in_place == APART ? &apart : c.in_place == OVER_FIRST ? &x : &dy;
    fill(&c, l, &x, &dy);
    double *expected = expectations(&c, &options, l, &x, &dy);
    if (golden)
        CHECK_OK(call(golden, &c, (softdot_tensor[]){x.view, dy.view, cpu.view}, &options, NULL));

    softdot_tensor views[3] = {upload(&x), c.backward ? upload(&dy) : dy.view};
    views[2] = c.in_place ? views[c.in_place - OVER_FIRST] : upload(&apart);
    softdot_plan plan;
    const softdot_exec exec = dry_run(&plan);
    if (CHECK_OK(call(target, &c, views, &options, &exec)))
        note_kernel(plan.kernel);
    describe("%s%s %s to %s, %s axis %d, scale %g, layouts %d %d %d, in place %d, %s",
             c.log ? "log " : "", c.backward ? "backward" : "forward", dtype_name(c.in),
             dtype_name(c.out), shape_text(c.shape), c.axis, options.scale, c.x_layout, c.dy_layout,
             c.out_layout, c.in_place, plan.kernel);
    CHECK_OK(call(target, &c, views, &options, NULL));

    download(out);
    if (out != &x)
        check_unchanged(&x);
    if (out != &dy && c.backward)
        check_unchanged(&dy);
    for (int64_t line = 0; line < l.count; line++)
        if (!compare_line(&c, l, line, expected + line * l.length,
                          expected + x.count + line * l.length, out, golden ? &cpu : NULL))
            break;
    free(expected);
    free_array(&cpu);
    free_array(&apart);
    free_array(&dy);
    free_array(&x);
}
