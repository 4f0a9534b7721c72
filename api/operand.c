#include "api/operand.h"

#include <inttypes.h>

static bool is_set(const softdot_tensor *t) {
    return t->data || t->rank != 0;
}

static softdot_status check_plain_scales(const sd_view *elements, const sd_view *scales) {
    const int last = elements->rank - 1;
    if (scales->rank != elements->rank ||
        memcmp(scales->shape, elements->shape, (size_t)last * sizeof(int64_t)) != 0)
        return sd_fail(SOFTDOT_ERROR_ARGUMENT,
                       "%s has shape %s, but must match %s, %s, on all axes but the last",
                       scales->name, sd_list_text(scales->rank, scales->shape).text, elements->name,
                       sd_list_text(elements->rank, elements->shape).text);
    const int64_t k = elements->shape[last], needed = sd_scale_count(elements->dtype, k);
    if (scales->shape[last] != needed)
        return sd_fail(
            SOFTDOT_ERROR_ARGUMENT,
            "%s has %" PRId64 " columns, but K = %" PRId64 " in blocks of %d needs %" PRId64,
            scales->name, scales->shape[last], k, (int)sd_block_size(elements->dtype), needed);
    return SOFTDOT_OK;
}

static softdot_status check_swizzled_scales(const sd_view *elements, const sd_view *scales) {
    const int last = elements->rank - 1;
    if (last == 0)
        return sd_fail(SOFTDOT_ERROR_ARGUMENT,
                       "%s has rank 1, but swizzled scales need [..., rows, K]", elements->name);
    sd_view tiles = *elements;
    tiles.name = "the swizzled tiles";
    tiles.shape[last - 1] = sd_ceil_div(elements->shape[last - 1], SD_BAND_ROWS);
    tiles.shape[last] =
        SOFTDOT_SWIZZLED_BYTES(1, sd_scale_count(elements->dtype, elements->shape[last]));
    return sd_check_same_shape(scales, &tiles);
}

static softdot_status check_block(int64_t extent, int64_t least, const char *name,
                                  const char *field, uint8_t *shift) {
    for (*shift = 0; least << *shift <= SD_BAND_ROWS; ++*shift)
        if (extent == least << *shift)
            return SOFTDOT_OK;
    *shift = SD_WHOLE_AXIS;
    return extent == 0 ? SOFTDOT_OK
                       : sd_fail(SOFTDOT_ERROR_ARGUMENT,
                                 "%s.%s is %" PRId64 ", but must be a power of two from %d to 128, "
                                 "or 0 for the whole axis",
                                 name, field, extent, (int)least);
}

static softdot_status check_fp8_scales(const softdot_operand *o, sd_operand_names names,
                                       sd_checked_operand *to) {
    sd_blocks *blocks = &to->blocks;
    SD_TRY(check_block(o->block_rows, 1, names.operand, "block_rows", &blocks->row_shift));
    SD_TRY(check_block(o->block_columns, SOFTDOT_MX_BLOCK, names.operand, "block_columns",
                       &blocks->column_shift));
    if (to->swizzled)
        return sd_fail(SOFTDOT_ERROR_ARGUMENT, "%s is swizzled, but those of fp8 must be plain",
                       names.scales);
    SD_TRY(sd_check_view(&o->scales, names.scales, SD_FLOAT_TYPES | SD_TYPE(SOFTDOT_E8M0),
                         to->scales));
    blocks->scale_type = (uint8_t)to->scales->dtype;
    sd_view grid = *to->elements;
    grid.name = "its blocks";
    int64_t *last = &grid.shape[grid.rank - 1];
    *last = sd_ceil_div(*last, (int64_t)SOFTDOT_MX_BLOCK << blocks->column_shift);
    if (grid.rank > 1)
        last[-1] = sd_ceil_div(last[-1], INT64_C(1) << blocks->row_shift);
    return sd_check_same_shape(to->scales, &grid);
}

static softdot_status check_scales(const softdot_operand *o, const char *name,
                                   const sd_checked_operand *to) {
    const sd_view *elements = to->elements;
    const softdot_dtype dtype = elements->dtype;
    if (dtype == SOFTDOT_E2M1_GGUF && (is_set(&o->scales) || to->swizzled))
        return sd_fail(SOFTDOT_ERROR_ARGUMENT,
                       "%s is %s, but e2m1_gguf blocks hold their own scales", name,
                       to->swizzled ? "swizzled" : "set");
    if (is_set(&o->scales)) {
        SD_TRY(sd_check_view(&o->scales, name, SD_TYPE(sd_scale_type(dtype)), to->scales));
        return (to->swizzled ? check_swizzled_scales : check_plain_scales)(elements, to->scales);
    }
    if (elements->count && to->swizzled)
        return sd_fail(SOFTDOT_ERROR_ARGUMENT, "%s is not set, but its layout is swizzled", name);
    if (elements->count && dtype != SOFTDOT_E2M1_GGUF && (SD_TYPE(dtype) & SD_QUANTIZED_TYPES))
        return sd_fail(SOFTDOT_ERROR_ARGUMENT, "%s is not set, but %s elements need scales", name,
                       sd_dtype_name(dtype));
    *to->scales = (sd_view){.name = name, .dtype = SOFTDOT_E8M0, .rank = elements->rank};
    return SOFTDOT_OK;
}

/* The view keeps its own extents, so that as an output it does not overlap itself. */
static softdot_status check_tensor_scale(const softdot_tensor *t, const char *name,
                                         const sd_view *elements, sd_view *view) {
    if (!is_set(t)) {
        *view = (sd_view){.name = name, .dtype = SOFTDOT_F32, .rank = elements->rank};
        return SOFTDOT_OK;
    }
    if (elements->dtype != SOFTDOT_NVFP4)
        return sd_fail(SOFTDOT_ERROR_ARGUMENT, "%s is set, but %s is %s, and only nvfp4 has one",
                       name, elements->name, sd_dtype_name(elements->dtype));
    SD_TRY(sd_check_view(t, name, SD_TYPE(SOFTDOT_F32), view));
    const sd_view given = *view;
    bool fits = given.rank <= elements->rank || given.count == 1;
    for (int d = 0; d < elements->rank; d++) {
        const int own = d - (elements->rank - given.rank);
        view->shape[d] = own < 0 ? 1 : given.shape[own];
        view->stride[d] = own < 0 ? 0 : given.stride[own];
        fits &=
            view->shape[d] == 1 || (d < elements->rank - 1 && view->shape[d] == elements->shape[d]);
    }
    view->rank = elements->rank;
    if (fits)
        return SOFTDOT_OK;
    return sd_fail(SOFTDOT_ERROR_ARGUMENT,
                   "%s has shape %s, but must broadcast to [..., rows, 1] of %s, %s", name,
                   sd_list_text(given.rank, given.shape).text, elements->name,
                   sd_list_text(elements->rank, elements->shape).text);
}

softdot_status sd_check_operand(const softdot_operand *operand, sd_operand_names names,
                                unsigned types, sd_checked_operand *checked) {
    SD_TRY(sd_check_pointer(operand, names.operand));
    softdot_operand o = SOFTDOT_OPERAND_INIT;
    SD_TRY(sd_read_struct(operand, &o, SD_SIZE_THROUGH(softdot_operand, tensor_scale),
                          names.operand, "SOFTDOT_OPERAND_INIT"));
    SD_TRY(sd_check_view(&o.elements, names.elements, types, checked->elements));
    const int64_t k = o.elements.shape[o.elements.rank - 1];
    if (o.elements.dtype == SOFTDOT_E2M1_GGUF && k % SOFTDOT_MX_BLOCK != 0)
        return sd_fail(SOFTDOT_ERROR_ARGUMENT,
                       "%s has K = %" PRId64 ", but e2m1_gguf needs a multiple of 32",
                       names.elements, k);
    if (o.scale_layout != SOFTDOT_SCALES_PLAIN && o.scale_layout != SOFTDOT_SCALES_SWIZZLED)
        return sd_fail(SOFTDOT_ERROR_ARGUMENT,
                       "%s.scale_layout is %" PRId64
                       ", but must be SOFTDOT_SCALES_PLAIN or SOFTDOT_SCALES_SWIZZLED",
                       names.operand, o.scale_layout);
    checked->swizzled = o.scale_layout == SOFTDOT_SCALES_SWIZZLED;
    checked->blocks = (sd_blocks){0};
    if (o.elements.dtype != SOFTDOT_FP8 && (o.block_rows || o.block_columns))
        return sd_fail(SOFTDOT_ERROR_ARGUMENT, "%s has a block size, but %s is %s, and not fp8",
                       names.operand, names.elements, sd_dtype_name(o.elements.dtype));
    SD_TRY(o.elements.dtype == SOFTDOT_FP8 ? check_fp8_scales(&o, names, checked)
                                           : check_scales(&o, names.scales, checked));
    return check_tensor_scale(&o.tensor_scale, names.tensor_scale, checked->elements,
                              checked->tensor_scale);
}

sd_matrix sd_matrix_of(const sd_checked_operand *operand) {
    const sd_view *elements = operand->elements, *scales = operand->scales;
    const int last = elements->rank - 1;
    const bool single = sd_view_units(elements, last) <= 1;
    return (sd_matrix){
        .data = elements->data,
        .scales = (uint8_t *)scales->data,
        .type = elements->dtype,
        .row_stride = last > 0 ? elements->stride[last - 1] : 0,
        .unit_stride = single ? sd_unit_bytes(elements->dtype) : elements->stride[last],
        .scale_row_stride = last > 0 ? scales->stride[last - 1] : 0,
        .scale_stride = scales->shape[last] == 1 ? 1 : scales->stride[last],
        .swizzled = operand->swizzled,
        .blocks = operand->blocks,
        .tensor_scale = (float *)operand->tensor_scale->data,
        .tensor_scale_stride = last > 0 ? operand->tensor_scale->stride[last - 1] : 0,
    };
}
