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
    c->bias.dtype = c->bias.dtype ? c->bias.dtype : c->in;
    c->mask.dtype = SOFTDOT_BOOL;
    return (softdot_softmax_options){.size = sizeof(softdot_softmax_options),
                                     .axis = c->axis,
                                     .log = c->log,
                                     .scale = c->scale != 0 ? c->scale : 1,
                                     .causal = c->causal,
                                     .empty_rows = c->zero_empty ? SOFTDOT_EMPTY_ROWS_ZERO
                                                                 : SOFTDOT_EMPTY_ROWS_NAN,
                                     .reproducible = c->reproducible};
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

static array make_overlay(const softmax_case *c, const overlay *o, lines l) {
    shape s = o->present ? (shape){c->shape.rank - o->missing, {0}} : SHAPE(0);
    for (int d = o->missing; o->present && d < c->shape.rank; d++)
        s.extent[d - o->missing] = o->repeats >> d & 1 ? 1 : c->shape.extent[d];
    array a = make_array(o->dtype, s, o->layout, INPUT);
    for (int64_t n = 0; n < a.count; n++) {
        const int64_t line = n / l.length, i = n % l.length;
        const int64_t index = o->values ? line_start(l, line) + i * l.inner : n;
        const double value = o->values                  ? o->values(line, i, l.length)
                             : o->dtype != SOFTDOT_BOOL ? 2 * random_normal()
                             : random_below(4)          ? (double)(1 << random_below(8))
                                                        : 0;
        if (o->dtype == SOFTDOT_BOOL)
            set_code(&a, index, (uint64_t)value);
        else
            set_value(&a, index, value);
    }
    return a;
}

/* The element of an overlay that lies over element `index` of x. */
static int64_t overlay_index(const softmax_case *c, const overlay *o, int64_t index) {
    int64_t own = 0, stride = 1;
    for (int d = c->shape.rank - 1; d >= o->missing; index /= c->shape.extent[d--])
        if (!(o->repeats >> d & 1)) {
            own += index % c->shape.extent[d] * stride;
            stride *= c->shape.extent[d];
        }
    return own;
}

typedef struct inputs {
    array x, dy, bias, mask;
} inputs;

static bool is_masked(const softmax_case *c, const inputs *in, int64_t index) {
    if (c->causal) {
        const int64_t keys = c->shape.extent[c->shape.rank - 1];
        const int64_t queries = c->shape.extent[c->shape.rank - 2];
        if (index % keys > index / keys % queries + keys - queries)
            return true;
    }
    return c->mask.present && !get_code(&in->mask, overlay_index(c, &c->mask, index));
}

/* With a bias it is scaled already. */
static double logit(const softmax_case *c, const inputs *in, double scale, int64_t index) {
    if (is_masked(c, in, index))
        return -INFINITY;
    const double x = get_value(&in->x, index);
    if (!c->bias.present)
        return x;
    const double bias = get_value(&in->bias, overlay_index(c, &c->bias, index));
    return c->in == SOFTDOT_F64 ? fma(scale, x, bias) : fmaf((float)scale, (float)x, (float)bias);
}

/* The exact result and the bound of every element, line after line. */
static double *expectations(const softmax_case *c, softdot_softmax_options options, lines l,
                            const inputs *in) {
    double *all = allocate(sizeof(double) * 2 * (size_t)in->x.count);
    double *x = allocate(sizeof(double) * 2 * (size_t)l.length), *dy = x + l.length;
    const double scale = options.scale;
    options.scale = c->bias.present && !c->backward ? 1 : scale;
    for (int64_t line = 0; line < l.count; line++) {
        const int64_t start = line_start(l, line);
        bool empty = c->zero_empty && (!c->backward || c->log);
        for (int64_t i = 0, index = start; i < l.length; i++, index += l.inner) {
            x[i] = c->backward ? get_value(&in->x, index) : logit(c, in, scale, index);
            dy[i] = c->backward ? get_value(&in->dy, index) : 0;
            empty &= x[i] == -INFINITY;
        }
        double *exact = all + line * l.length, *bound = exact + in->x.count;
        oracle_softmax(c->in, &options, l.length, x, c->backward ? dy : NULL, exact, bound);
        for (int64_t i = 0; i < l.length; i++)
            if (empty || (c->backward && is_masked(c, in, start + i * l.inner))) {
                exact[i] = empty && c->log && !c->backward ? -INFINITY : 0;
                bound[i] = 0;
            }
    }
    free(x);
    return all;
}

static uint64_t checksum_of(const array *out, lines l, int64_t line) {
    uint64_t sum = 0xCBF29CE484222325;
    for (int64_t i = 0, index = line_start(l, line); i < l.length; i++, index += l.inner) {
        sum = (sum ^ get_code(out, index)) * 0x100000001B3;
        sum ^= sum >> 29;
    }
    return sum;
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

static const char *extras_text(const softmax_case *c) {
    static char text[160];
    snprintf(text, sizeof text,
             "bias %d (%s, %x, %d, %d), mask %d (%x, %d, %d), causal %d, zero %d, reproducible %d, "
             "%d slices",
             c->bias.present, dtype_name(c->bias.dtype), c->bias.repeats, c->bias.missing,
             c->bias.layout, c->mask.present, c->mask.repeats, c->mask.missing, c->mask.layout,
             c->causal, c->zero_empty, c->reproducible, c->slices);
    return text;
}

void check_softmax(softmax_case c) {
    softdot_softmax_options options = complete(&c);
    const lines l = lines_of(&c);
    const shape none = SHAPE(0);
    inputs in = {make_array(c.in, c.shape, c.x_layout, INPUT),
                 make_array(c.in, c.backward ? c.shape : none, c.dy_layout, INPUT),
                 make_overlay(&c, &c.bias, l), make_overlay(&c, &c.mask, l)};
    array apart = make_array(c.out, c.in_place ? none : c.shape, c.out_layout, OUTPUT);
    array cpu = make_array(c.out, golden ? c.shape : none, DENSE, OUTPUT);
    array *out = c.in_place == APART ? &apart : c.in_place == OVER_FIRST ? &in.x : &in.dy;
    fill(&c, l, &in.x, &in.dy);
    double *expected = expectations(&c, options, l, &in);
    softdot_tensor bias = in.bias.view, mask = in.mask.view;
    options.bias = c.bias.present ? &bias : NULL;
    options.mask = c.mask.present ? &mask : NULL;
    if (golden)
        CHECK_OK(
            call(golden, &c, (softdot_tensor[]){in.x.view, in.dy.view, cpu.view}, &options, NULL));

    softdot_tensor views[3] = {upload(&in.x), c.backward ? upload(&in.dy) : in.dy.view};
    views[2] = c.in_place ? views[c.in_place - OVER_FIRST] : upload(&apart);
    bias = c.bias.present ? upload(&in.bias) : bias;
    mask = c.mask.present ? upload(&in.mask) : mask;
    softdot_plan plan;
    const softdot_exec exec = dry_run(&plan);
    if (CHECK_OK(call(target, &c, views, &options, &exec)) && !c.slices)
        note_kernel(plan.kernel);
    describe("%s%s %s to %s, %s axis %d, scale %g, layouts %d %d %d, in place %d, %s, %s",
             c.log ? "log " : "", c.backward ? "backward" : "forward", dtype_name(c.in),
             dtype_name(c.out), shape_text(c.shape), c.axis, options.scale, c.x_layout, c.dy_layout,
             c.out_layout, c.in_place, extras_text(&c), plan.kernel);
    if (c.slices)
        run_in_slices(&c, views, &options);
    else
        CHECK_OK(call(target, &c, views, &options, NULL));

    download(out);
    for (int64_t line = 0; line < l.count; line++)
        if (!compare_line(&c, l, line, expected + line * l.length,
                          expected + in.x.count + line * l.length, out, golden ? &cpu : NULL))
            break;
    for (int64_t i = 0; i < cpu.count && c.reproducible && !c.backward; i++) {
        const uint64_t codes[] = {get_code(out, i), get_code(&cpu, i)};
        if (!CHECK(memcmp(codes, codes + 1, sizeof *codes) == 0,
                   "element %" PRId64 " has the bits %" PRIX64 ", but %" PRIX64 " on the CPU", i,
                   codes[0], codes[1]))
            break;
    }
    for (int64_t line = 0; line < l.count && c.checksums; line++)
        c.checksums[line] = checksum_of(out, l, line);
    array *const arrays[] = {&in.x, &in.dy, &in.bias, &in.mask, &apart, &cpu};
    for (int i = 0; i < COUNT(arrays); i++) {
        if (arrays[i] != out && arrays[i]->mirror)
            check_unchanged(arrays[i]);
        free_array(arrays[i]);
    }
    free(expected);
}
