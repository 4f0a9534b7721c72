/* Random cases. */
#include "tests/softmax/check.h"

shape random_shape(double elements) {
    shape s = {1 + (int)random_below(random_below(8) ? 4 : SOFTDOT_MAX_RANK), {0}};
    for (int d = 0; d < s.rank; d++) {
        const double share = d == s.rank - 1 ? 1 : (double)random_below(101) / 100;
        s.extent[d] = llround(pow(elements, share));
        elements = fmax(elements / (double)s.extent[d], 1);
    }
    const int64_t other = random_below(s.rank), first = s.extent[0];
    s.extent[0] = s.extent[other];
    s.extent[other] = first;
    return s;
}

softmax_case random_softmax(double elements) {
    softmax_case c = {.shape = random_shape(elements)};
    c.scale = random_below(3) ? 1 : exp2(random_normal());
    c.axis = (int)random_below(c.shape.rank);
    set_type_pair(&c, (int)random_below(F32_TYPE_PAIRS));
    set_mode(&c, (int)random_below(MODES));
    if (random_below(2)) {
        c.x_layout = (layout)random_below(LAYOUTS);
        c.dy_layout = (layout)random_below(LAYOUTS + 1);
        c.out_layout = random_below(2) ? c.x_layout : (layout)random_below(LAYOUTS);
    }
    if (c.in == c.out && random_below(4) == 0)
        c.in_place = OVER_FIRST;
    return c;
}

static overlay random_overlay(const shape *s) {
    overlay o = {.present = random_below(3) != 0};
    for (int d = 0; d < s->rank; d++)
        o.repeats |= (unsigned)(random_below(4) == 0) << d;
    o.missing = random_below(2) ? 0 : (int)random_below(s->rank);
    o.layout = random_below(2) ? DENSE : (layout)random_below(LAYOUTS);
    return o;
}

void add_random_options(softmax_case *c) {
    if (random_below(TYPE_PAIRS) == 0)
        c->in = c->out = SOFTDOT_F64;
    c->axis = random_below(2) ? -1 : c->axis;
    c->causal = c->axis == -1 && c->shape.rank > 1 && random_below(2);
    c->zero_empty = random_below(2);
    c->bias = random_overlay(&c->shape);
    c->bias.dtype = c->in != SOFTDOT_F64 && random_below(2) ? SOFTDOT_F32 : c->in;
    c->mask = random_overlay(&c->shape);
    c->slices = c->causal || random_below(3) ? 0 : 1 + (int)random_below(4);
    c->reproducible = !c->slices && c->in != SOFTDOT_F64 && random_below(3) == 0;
    c->cap = random_below(3) ? 0 : exp2(3 + 2 * random_normal());
    c->window =
        c->causal && random_below(2) ? 1 + random_below(c->shape.extent[c->shape.rank - 1]) : 0;
    c->sink = random_overlay(&c->shape);
    c->line_scale = random_overlay(&c->shape);
    c->sink.present = random_below(3) == 0;
    c->line_scale.present = random_below(3) == 0;
    c->logsumexp = !c->slices && random_below(4) == 0;
    c->line_outputs = random_below(2);
    c->dscale = !c->slices && random_below(8) == 0;
}
