#include "tests/mx/operand.h"

#include "backends/formats.h"

const softdot_dtype operand_types[OPERAND_TYPES] = {SOFTDOT_E4M3, SOFTDOT_E5M2, SOFTDOT_E3M2,
                                                    SOFTDOT_E2M3, SOFTDOT_E2M1, SOFTDOT_INT8,
                                                    SOFTDOT_BF16, SOFTDOT_F16,  SOFTDOT_F32};

int code_count(softdot_dtype dtype) {
    return 1 << sd_mx_format(dtype).bits;
}

operand make_operand(softdot_dtype dtype, shape s, layout l, bool scaled, poison fill) {
    operand o = {.elements = make_array(dtype, s, l, fill), .scaled = scaled || sd_is_mx(dtype)};
    s.extent[s.rank - 1] = SOFTDOT_MX_SCALES(s.extent[s.rank - 1]);
    o.scales = make_array(SOFTDOT_E8M0, s, l, fill);
    return o;
}

void free_operand(operand *o) {
    free_array(&o->elements);
    free_array(&o->scales);
}

void fill_operand(operand *o) {
    const softdot_dtype dtype = o->elements.view.dtype;
    for (int64_t i = 0; i < o->elements.count; i++)
        do
            if (sd_is_mx(dtype))
                set_code(&o->elements, i, (uint64_t)random_below(code_count(dtype)));
            else
                set_value(&o->elements, i, random_normal());
        while (!isfinite(get_value(&o->elements, i)));
    for (int64_t i = 0; i < o->scales.count; i++)
        set_code(&o->scales, i, 120 + (uint64_t)random_below(10));
}

softdot_operand host_operand(const operand *o) {
    softdot_operand view = SOFTDOT_OPERAND_INIT;
    view.elements = o->elements.view;
    if (o->scaled)
        view.scales = o->scales.view;
    return view;
}

softdot_operand upload_operand(operand *o) {
    softdot_operand view = SOFTDOT_OPERAND_INIT;
    view.elements = upload(&o->elements);
    if (o->scaled)
        view.scales = upload(&o->scales);
    return view;
}

double operand_value(const operand *o, int64_t index) {
    const int64_t k = o->elements.view.shape[o->elements.view.rank - 1];
    const int64_t block = index / k * SOFTDOT_MX_SCALES(k) + index % k / SOFTDOT_MX_BLOCK;
    return get_value(&o->elements, index) * (o->scaled ? get_value(&o->scales, block) : 1);
}
