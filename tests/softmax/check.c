#include "tests/softmax/check.h"

#include <inttypes.h>

#include "tests/harness/oracle.h"
#include "tests/softmax/expected.h"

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
    c->scale = c->scale != 0 && !c->line_scale.present ? c->scale : 1;
    for (int i = 0; i < 2; i++) {
        overlay *o = i ? &c->sink : &c->line_scale;
        o->dtype = o->dtype ? o->dtype : c->in;
        o->repeats |= 1U << (c->axis + c->shape.rank) % c->shape.rank;
    }
    return (softdot_softmax_options){.size = sizeof(softdot_softmax_options),
                                     .axis = c->axis,
                                     .log = c->log,
                                     .scale = c->scale,
                                     .causal = c->causal,
                                     .empty_rows = c->zero_empty ? SOFTDOT_EMPTY_ROWS_ZERO
                                                                 : SOFTDOT_EMPTY_ROWS_NAN,
                                     .reproducible = c->reproducible,
                                     .softcap = c->cap,
                                     .window = c->window};
}

static softdot_status call(const softdot_context *ctx, const softmax_case *c,
                           const softdot_tensor *views, const softdot_softmax_options *options,
                           const softdot_exec *exec) {
    if (c->logsumexp)
        return c->backward
                   ? softdot_logsumexp_backward(ctx, &views[0], &views[1], &views[2], options, exec)
                   : softdot_logsumexp(ctx, &views[0], options->logsumexp, options, exec);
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

static lines lines_of(const softmax_case *c) {
    const int axis = (c->axis + c->shape.rank) % c->shape.rank;
    lines l = {1, c->shape.extent[axis], 1};
    for (int d = 0; d < c->shape.rank; d++) {
        l.count *= d != axis ? c->shape.extent[d] : 1;
        l.inner *= d > axis ? c->shape.extent[d] : 1;
    }
    return l;
}

/* Logits, or going backward what a forward pass might have left. */
static double random_input(const softmax_case *c, int64_t line, int64_t length) {
    if (!c->backward || c->logsumexp)
        return 3 * random_normal() + (double)(line % 7 - 3) * 10;
    const double p = (3.01 + random_normal()) / 3 / (double)length;
    return c->log ? log(p / 2) : p / 2;
}

static void fill(const softmax_case *c, lines l, array *x, array *dy) {
    for (int64_t line = 0; line < l.count; line++)
        for (int64_t i = 0, start = line_start(l, line); i < l.length; i++) {
            set_value(x, start + i * l.inner,
                      c->x ? c->x(line, i, l.length) : random_input(c, line, l.length));
            if (dy->count)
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
        const bool of_lines = o == &c->sink || o == &c->line_scale;
        const int64_t line = of_lines ? n : n / l.length, i = of_lines ? 0 : n % l.length;
        const int64_t index = o->values && !of_lines ? line_start(l, line) + i * l.inner : n;
        const double value = o->values                  ? o->values(line, i, l.length)
                             : o == &c->sink            ? 10 * random_normal()
                             : o == &c->line_scale      ? exp2(random_normal())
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

static array random_array(softdot_dtype dtype, shape s, layout l, double mean, double deviation) {
    array a = make_array(dtype, s, l, INPUT);
    for (int64_t i = 0; i < a.count; i++)
        set_value(&a, i, mean + deviation * random_normal());
    return a;
}

static uint64_t checksum_of(const array *out, lines l, int64_t line) {
    uint64_t sum = 0xCBF29CE484222325;
    for (int64_t i = 0, index = line_start(l, line); i < l.length; i++, index += l.inner) {
        sum = (sum ^ get_code(out, index)) * 0x100000001B3;
        sum ^= sum >> 29;
    }
    return sum;
}

static bool compare_line(const softmax_case *c, lines l, int64_t line, const bounded *e,
                         const array *out, const array *cpu) {
    bool right = true;
    for (int64_t i = 0, index = line_start(l, line); i < l.length && right; i++, index += l.inner) {
        const double actual = get_value(out, index);
        right = CHECK(oracle_accepts(c->out, actual, e[i].exact, e[i].bound),
                      "line %" PRId64 ", element %" PRId64 " is %.9g, not %.9g within %.3g", line,
                      i, actual, e[i].exact, e[i].bound);
        if (c->expected)
            right &=
                CHECK(oracle_accepts(c->out, actual, c->expected(line, i, l.length), e[i].bound),
                      "element %" PRId64 " is %.9g, not the expected %.9g", i, actual,
                      c->expected(line, i, l.length));
        /* Two results within one bound of the truth; each may then have rounded its own way. */
        const double other = cpu ? get_value(cpu, index) : actual;
        if (other != actual && !(isnan(other) && isnan(actual)))
            right &= CHECK(fabs(actual - other) <= 2 * e[i].bound ||
                               oracle_accepts(c->out, other, e[i].exact, e[i].bound),
                           "line %" PRId64 ", element %" PRId64 " is %.9g, but %.9g on the CPU",
                           line, i, actual, other);
    }
    return right;
}

static void compare_bits(const array *out, const array *cpu) {
    for (int64_t i = 0; i < cpu->count; i++) {
        const uint64_t codes[] = {get_code(out, i), get_code(cpu, i)};
        if (!CHECK(memcmp(codes, codes + 1, sizeof *codes) == 0,
                   "element %" PRId64 " has the bits %" PRIX64 ", but %" PRIX64 " on the CPU", i,
                   codes[0], codes[1]))
            break;
    }
}

static void compare_line_values(const array *out, int which, expected e) {
    static const char *const names[] = {"logsumexp", "dsink", "dscale"};
    for (int64_t line = 0; line < out->count; line++) {
        const bounded own = e.line[line][which];
        if (!CHECK(oracle_accepts(out->view.dtype, get_value(out, line), own.exact, own.bound),
                   "line %" PRId64 " has the %s %.9g, not %.9g within %.3g", line, names[which],
                   get_value(out, line), own.exact, own.bound))
            break;
    }
}

static void describe_case(const softmax_case *c, const char *kernel) {
    describe(
        "%s%s%s %s to %s, %s axis %d, scale %g, layouts %d %d %d, in place %d, "
        "bias %d (%s, %x, %d, %d), mask %d (%x, %d, %d), causal %d, window %d, cap %g, sink %d, "
        "line scale %d, zero %d, reproducible %d, %d slices, %s",
        c->logsumexp ? "logsumexp " : "", c->log ? "log " : "",
        c->backward ? "backward" : "forward", dtype_name(c->in), dtype_name(c->out),
        shape_text(c->shape), c->axis, c->scale, c->x_layout, c->dy_layout, c->out_layout,
        c->in_place, c->bias.present, dtype_name(c->bias.dtype), c->bias.repeats, c->bias.missing,
        c->bias.layout, c->mask.present, c->mask.repeats, c->mask.missing, c->mask.layout,
        c->causal, (int)c->window, c->cap, c->sink.present, c->line_scale.present, c->zero_empty,
        c->reproducible, c->slices, kernel);
}

/* Gives the options those of the views that are not empty. */
static void attach(softdot_softmax_options *o, const softdot_tensor *in,
                   const softdot_tensor *of_lines) {
    const softdot_tensor *views[] = {&in[BIAS],
                                     &in[MASK],
                                     &in[FORWARD_X],
                                     &in[LINE_SCALE],
                                     &in[SINK],
                                     &in[GIVEN_LOGSUMEXP],
                                     &of_lines[LOGSUMEXP],
                                     &of_lines[DSINK],
                                     &of_lines[DSCALE]};
    const softdot_tensor **fields[] = {&o->bias,       &o->mask,  &o->x,
                                       &o->line_scale, &o->sink,  &o->logsumexp,
                                       &o->logsumexp,  &o->dsink, &o->dscale};
    for (int i = 0; i < COUNT(views); i++)
        if (views[i]->rank > 1 || views[i]->shape[0] > 0)
            *fields[i] = views[i];
}

void check_softmax(softmax_case c) {
    softdot_softmax_options options = complete(&c);
    const lines l = lines_of(&c);
    const shape none = SHAPE(0);
    shape of_lines = c.shape;
    of_lines.extent[(c.axis + c.shape.rank) % c.shape.rank] = 1;
    const softdot_dtype wide = c.in == SOFTDOT_F64 ? SOFTDOT_F64 : SOFTDOT_F32;
    const bool from_y = c.backward && !c.logsumexp, has_elements = c.backward || !c.logsumexp;
    const bool writes[] = {!c.backward && (c.logsumexp || c.line_outputs),
                           c.backward && c.line_outputs && c.sink.present, c.backward && c.dscale};
    c.in_place = has_elements ? c.in_place : APART;

    array in[INPUTS] = {make_array(c.in, c.shape, c.x_layout, INPUT),
                        make_array(c.in, from_y ? c.shape : none, c.dy_layout, INPUT),
                        make_overlay(&c, &c.bias, l), make_overlay(&c, &c.mask, l)};
    fill(&c, l, &in[X], &in[DY]);
    in[FORWARD_X] = random_array(c.in, from_y && (c.cap != 0 || c.dscale) ? c.shape : none,
                                 c.out_layout, 0, 10);
    in[LINE_SCALE] = make_overlay(&c, &c.line_scale, l);
    in[SINK] = make_overlay(&c, &c.sink, l);
    in[UPSTREAM] =
        random_array(wide, c.backward && c.logsumexp ? of_lines : none, c.out_layout, 0, 1);
    in[GIVEN_LOGSUMEXP] = random_array(wide, from_y && writes[DSINK] ? of_lines : none,
                                       c.x_layout == REPEATED ? DENSE : c.x_layout, 40, 1);
    const expected e = expectations(&c, l, in);

    array apart =
        make_array(c.out, c.in_place || !has_elements ? none : c.shape, c.out_layout, OUTPUT);
    array cpu = make_array(c.out, golden && has_elements ? c.shape : none, DENSE, OUTPUT);
    array *out = c.in_place == APART ? &apart : &in[c.in_place == OVER_FIRST ? X : DY];
    array line_out[LINE_OUTPUTS], line_cpu[LINE_OUTPUTS];
    softdot_tensor inputs[INPUTS], line_views[LINE_OUTPUTS];
    for (int i = 0; i < LINE_OUTPUTS; i++) {
        line_out[i] = make_array(wide, writes[i] ? of_lines : none, c.out_layout, OUTPUT);
        line_cpu[i] = make_array(wide, writes[i] && golden ? of_lines : none, DENSE, OUTPUT);
        line_views[i] = line_cpu[i].view;
    }
    for (int i = 0; i < INPUTS; i++)
        inputs[i] = in[i].view;
    attach(&options, inputs, line_views);
    const int second = c.logsumexp ? UPSTREAM : DY;
    if (golden)
        CHECK_OK(call(golden, &c, (softdot_tensor[]){inputs[X], inputs[second], cpu.view}, &options,
                      NULL));

    for (int i = 0; i < INPUTS; i++)
        inputs[i] = in[i].count || i == X ? upload(&in[i]) : in[i].view;
    for (int i = 0; i < LINE_OUTPUTS; i++)
        line_views[i] = writes[i] ? upload(&line_out[i]) : line_out[i].view;
    attach(&options, inputs, line_views);
    softdot_tensor views[3] = {inputs[X], inputs[second]};
    views[2] = c.in_place ? views[c.in_place - OVER_FIRST] : upload(&apart);
    softdot_plan plan;
    const softdot_exec exec = dry_run(&plan);
    if (CHECK_OK(call(target, &c, views, &options, &exec)) && !c.slices)
        note_kernel(plan.kernel);
    describe_case(&c, plan.kernel);
    if (c.slices)
        run_in_slices(&c, views, &options);
    else
        CHECK_OK(call(target, &c, views, &options, NULL));

    download(out);
    for (int64_t line = 0; line < l.count && has_elements; line++)
        if (!compare_line(&c, l, line, e.element + line * l.length, out, golden ? &cpu : NULL))
            break;
    if (c.reproducible && !c.backward)
        compare_bits(out, &cpu);
    for (int64_t line = 0; line < l.count && c.checksums; line++)
        c.checksums[line] = has_elements ? checksum_of(out, l, line) : 0;
    for (int i = 0; i < LINE_OUTPUTS; i++) {
        if (writes[i])
            download(&line_out[i]);
        compare_line_values(&line_out[i], i, e);
        if (c.reproducible && !c.backward)
            compare_bits(&line_out[i], &line_cpu[i]);
        for (int64_t line = 0; line < line_out[i].count && c.checksums; line++)
            c.checksums[line] ^= get_code(&line_out[i], line) * 0x100000001B3;
        free_array(&line_out[i]);
        free_array(&line_cpu[i]);
    }
    for (int i = 0; i < INPUTS; i++) {
        if (&in[i] != out && in[i].mirror)
            check_unchanged(&in[i]);
        free_array(&in[i]);
    }
    free_array(&apart);
    free_array(&cpu);
    free(e.element);
    free(e.line);
}
