#include "tests/mx/operand.h"

#include "backends/storage.h"
#include "tests/harness/oracle.h"

const softdot_dtype operand_types[OPERAND_TYPES] = {SOFTDOT_E4M3, SOFTDOT_E5M2, SOFTDOT_E3M2,
                                                    SOFTDOT_E2M3, SOFTDOT_E2M1, SOFTDOT_INT8,
                                                    SOFTDOT_BF16, SOFTDOT_F16,  SOFTDOT_F32};
const softdot_dtype storage_types[STORAGE_TYPES] = {SOFTDOT_NVFP4, SOFTDOT_E2M1_GGUF,
                                                    SOFTDOT_E3M2_UNPACKED, SOFTDOT_E2M3_UNPACKED,
                                                    SOFTDOT_E2M1_UNPACKED};

int code_count(softdot_dtype dtype) {
    return 1 << sd_mx_format(dtype).bits;
}

static bool is_quantized(softdot_dtype dtype) {
    return sd_is_mx(dtype) || sd_is_other_storage(dtype);
}

static int64_t columns_of(const operand *o) {
    const softdot_tensor *t = &o->elements.view;
    return sd_ceil_div(t->shape[t->rank - 1], sd_block_size(t->dtype));
}

operand make_operand(softdot_dtype dtype, shape s, layout l, bool scaled, poison fill) {
    operand o = {.elements = make_array(dtype, s, l, fill),
                 .scaled = (scaled || is_quantized(dtype)) && dtype != SOFTDOT_E2M1_GGUF};
    s.extent[s.rank - 1] = columns_of(&o);
    o.scales = make_array(dtype == SOFTDOT_NVFP4 ? SOFTDOT_E4M3 : SOFTDOT_E8M0, s, l, fill);
    return o;
}

void free_operand(operand *o) {
    free_array(&o->elements);
    free_array(&o->scales);
    free_array(&o->tensor_scale);
}

void swizzle_scales(operand *o, layout l) {
    array plain = o->scales;
    shape s = shape_of(&plain);
    s.extent[s.rank - 2] = sd_ceil_div(s.extent[s.rank - 2], 128);
    s.extent[s.rank - 1] = sd_ceil_div(s.extent[s.rank - 1], 4) * 512;
    o->scales = make_array(plain.view.dtype, s, l, plain.fill);
    o->swizzled = true;
    free_array(&plain);
}

void add_tensor_scale(operand *o, shape s, layout l) {
    o->tensor_scale = make_array(SOFTDOT_F32, s, l, o->elements.fill);
}

operand make_stored(softdot_dtype dtype, shape s, layout l, poison fill) {
    if (dtype == SOFTDOT_E2M1_GGUF)
        s.extent[s.rank - 1] = sd_round_up(s.extent[s.rank - 1], 32);
    operand o = make_operand(dtype, s, l, true, fill);
    if (o.scaled && s.rank > 1 && (!sd_is_other_storage(dtype) || random_below(2)))
        swizzle_scales(&o, random_below(2) ? DENSE : l);
    for (int d = 0; d < s.rank; d++)
        s.extent[d] = d < s.rank - 1 && random_below(3) ? s.extent[d] : 1;
    if (dtype == SOFTDOT_NVFP4 && random_below(4))
        add_tensor_scale(&o, random_below(3) ? s : SHAPE(1), l);
    return o;
}

operand make_fp8(shape s, layout l, softdot_dtype scale_type, poison fill) {
    static const int64_t blocks[][2] = {{128, 128}, {128, 128}, {1, 128}, {1, 0},
                                        {0, 0},     {16, 32},   {0, 64}};
    static const softdot_dtype types[] = {SOFTDOT_F32, SOFTDOT_BF16, SOFTDOT_F16, SOFTDOT_E8M0};
    const int64_t *block = blocks[random_below(COUNT(blocks))];
    operand o = {make_array(SOFTDOT_FP8, s, l, fill), .scaled = true, .block_rows = block[0],
                 .block_columns = block[1]};
    for (int back = 1; back <= 2 && back <= s.rank; back++) {
        int64_t *extent = &s.extent[s.rank - back];
        *extent = block[2 - back] ? sd_ceil_div(*extent, block[2 - back]) : *extent > 0;
    }
    o.scales = make_array(scale_type ? scale_type : types[random_below(COUNT(types))], s, l, fill);
    return o;
}

int64_t fp8_scale_index(const operand *o, int64_t index) {
    const softdot_tensor *t = &o->elements.view, *grid = &o->scales.view;
    const int last = t->rank - 1;
    const int64_t k = t->shape[last], rows = last ? t->shape[last - 1] : 1;
    const int64_t down = index / k / rows * (last ? grid->shape[last - 1] : 1) +
                         (o->block_rows ? index / k % rows / o->block_rows : 0);
    return down * grid->shape[last] + (o->block_columns ? index % k / o->block_columns : 0);
}

int64_t block_count(const operand *o) {
    const softdot_tensor *t = &o->elements.view;
    return o->elements.count ? o->elements.count / t->shape[t->rank - 1] * columns_of(o) : 0;
}

static int64_t scale_index(const operand *o, int64_t block) {
    if (!o->swizzled)
        return block;
    const int64_t rows = o->elements.view.shape[o->elements.view.rank - 2], columns = columns_of(o);
    const int64_t r = block / columns % rows, c = block % columns, across = sd_ceil_div(columns, 4);
    const int64_t band = block / columns / rows * sd_ceil_div(rows, 128) + r / 128;
    return (band * across + c / 4) * 512 + r % 32 * 16 + r % 128 / 32 * 4 + c % 4;
}

int get_scale(const operand *o, int64_t block) {
    return o->elements.view.dtype == SOFTDOT_E2M1_GGUF
               ? *gguf_scale(&o->elements, block)
               : (int)get_code(&o->scales, scale_index(o, block));
}

void set_scale(operand *o, int64_t block, int byte) {
    if (o->elements.view.dtype == SOFTDOT_E2M1_GGUF)
        *gguf_scale(&o->elements, block) = (unsigned char)byte;
    else
        set_code(&o->scales, scale_index(o, block), (uint64_t)byte);
}

void fill_operand(operand *o) {
    const softdot_dtype dtype = o->elements.view.dtype;
    for (int64_t i = 0; i < o->elements.count; i++)
        do
            if (is_quantized(dtype))
                set_code(&o->elements, i, (uint64_t)random_below(1 << sd_dtype_bits(dtype)));
            else
                set_value(&o->elements, i, random_normal());
        while (!isfinite(get_value(&o->elements, i)));
    for (int64_t i = 0; dtype == SOFTDOT_FP8 && i < o->scales.count; i++)
        o->scales.view.dtype == SOFTDOT_E8M0
            ? set_code(&o->scales, i, 116 + (uint64_t)random_below(8))
            : set_value(&o->scales, i, exp(random_normal()) / 256);
    for (int64_t i = 0, blocks = dtype == SOFTDOT_FP8 ? 0 : block_count(o); i < blocks; i++)
        set_scale(o, i,
                  (int)(dtype == SOFTDOT_NVFP4 ? random_below(0x50) : 120 + random_below(10)));
    for (int64_t i = 0; i < o->tensor_scale.count; i++)
        set_value(&o->tensor_scale, i, exp(random_normal()));
}

softdot_operand host_operand(const operand *o) {
    softdot_operand view = SOFTDOT_OPERAND_INIT;
    view.elements = o->elements.view;
    if (o->scaled)
        view.scales = o->scales.view;
    view.scale_layout = o->swizzled ? SOFTDOT_SCALES_SWIZZLED : SOFTDOT_SCALES_PLAIN;
    view.tensor_scale = o->tensor_scale.view;
    view.block_rows = o->block_rows, view.block_columns = o->block_columns;
    return view;
}

softdot_operand upload_operand(operand *o) {
    softdot_operand view = host_operand(o);
    view.elements = upload(&o->elements);
    if (o->scaled)
        view.scales = upload(&o->scales);
    if (o->tensor_scale.storage)
        view.tensor_scale = upload(&o->tensor_scale);
    return view;
}

int64_t tensor_scale_index(const operand *o, int64_t index) {
    const softdot_tensor *t = &o->elements.view, *own = &o->tensor_scale.view;
    int64_t found = 0, step = 1;
    for (int back = 1; back <= own->rank; index /= t->shape[t->rank - back++]) {
        found += index % t->shape[t->rank - back] % own->shape[own->rank - back] * step;
        step *= own->shape[own->rank - back];
    }
    return found;
}

double tensor_scale_of(const operand *o, int64_t index) {
    return o->tensor_scale.count ? get_value(&o->tensor_scale, tensor_scale_index(o, index)) : 1;
}

double *operand_values(const operand *o) {
    const softdot_tensor *t = &o->elements.view;
    const int64_t k = t->shape[t->rank - 1], size = sd_block_size(t->dtype);
    const bool scaled = o->scaled || t->dtype == SOFTDOT_E2M1_GGUF;
    double *values = allocate(sizeof(double) * (size_t)o->elements.count);
    for (int64_t i = 0; t->dtype == SOFTDOT_FP8 && i < o->elements.count; i++)
        values[i] = get_value(&o->elements, i) * get_value(&o->scales, fp8_scale_index(o, i));
    for (int64_t row = 0, block = 0; t->dtype != SOFTDOT_FP8 && row < o->elements.count; row += k) {
        const double tensor_scale = tensor_scale_of(o, row);
        for (int64_t first = row; first < row + k; first += size, block++) {
            const double scale =
                scaled ? oracle_decode(o->scales.view.dtype, (uint64_t)get_scale(o, block)) : 1;
            for (int64_t i = first; i < sd_min(first + size, row + k); i++)
                values[i] = get_value(&o->elements, i) * scale * tensor_scale;
        }
    }
    return values;
}
