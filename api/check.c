#include "api/check.h"

#include <inttypes.h>
#include <stdio.h>

/* No version of any struct comes near this, so a larger `size` is uninitialised memory. */
#define MAX_STRUCT_SIZE 4096

sd_text sd_list_text(int count, const int64_t *values) {
    sd_text t = {"["};
    size_t used = 1;
    for (int i = 0; i < count; i++)
        used += (size_t)snprintf(t.text + used, sizeof t.text - used, "%s%" PRId64, i ? ", " : "",
                                 values[i]);
    t.text[used] = ']';
    return t;
}

/* "f32, f16 or bf16" */
static sd_text types_text(unsigned types) {
    sd_text t = {""};
    size_t used = 0;
    for (int dtype = 0; types; dtype++) {
        if (!(types & SD_TYPE(dtype)))
            continue;
        types &= ~SD_TYPE(dtype);
        const char *separator = used == 0 ? "" : types ? ", " : " or ";
        used += (size_t)snprintf(t.text + used, sizeof t.text - used, "%s%s", separator,
                                 sd_dtype_name((softdot_dtype)dtype));
    }
    return t;
}

softdot_status sd_read_struct(const void *given, void *defaults, size_t first_size,
                              const char *name, const char *macro) {
    if (!given)
        return SOFTDOT_OK;
    const size_t size = *(const size_t *)given, known = *(const size_t *)defaults;
    /* Any other size is no struct's, and could end within a pointer. */
    if (size < first_size || size > MAX_STRUCT_SIZE || size % _Alignof(size_t) != 0)
        return sd_fail(SOFTDOT_ERROR_ARGUMENT, "%s.size is %zu; initialise the struct with %s",
                       name, size, macro);
    /* New fields default to zero, so a newer program works here as long as it leaves them so. */
    for (size_t i = known; i < size; i++)
        if (((const char *)given)[i] != 0)
            return sd_fail(SOFTDOT_ERROR_ARGUMENT,
                           "%s sets a field at byte %zu, which softdot %s does not have", name, i,
                           softdot_version());
    memcpy(defaults, given, size < known ? size : known);
    return SOFTDOT_OK;
}

static softdot_status check_type(const softdot_tensor *t, const char *name, unsigned types) {
    if (sd_dtype_bits(t->dtype) == 0)
        return sd_fail(SOFTDOT_ERROR_DTYPE, "%s.dtype is %d, which is no type; it must be %s", name,
                       (int)t->dtype, types_text(types).text);
    if (!(types & SD_TYPE(t->dtype)))
        return sd_fail(SOFTDOT_ERROR_DTYPE, "%s.dtype is %s, but must be %s", name,
                       sd_dtype_name(t->dtype), types_text(types).text);
    return SOFTDOT_OK;
}

static softdot_status check_shape(const softdot_tensor *t, sd_view *view) {
    if (t->rank < 1 || t->rank > SOFTDOT_MAX_RANK)
        return sd_fail(SOFTDOT_ERROR_ARGUMENT, "%s.rank is %d, but must be from 1 to %d",
                       view->name, (int)t->rank, SOFTDOT_MAX_RANK);
    int64_t product = 1; /* of the extents other than 0 */
    bool empty = false;
    for (int d = 0; d < t->rank; d++) {
        if (t->shape[d] < 0)
            return sd_fail(SOFTDOT_ERROR_ARGUMENT,
                           "%s.shape[%d] is %" PRId64 ", but must not be negative", view->name, d,
                           t->shape[d]);
        view->shape[d] = t->shape[d];
        empty |= t->shape[d] == 0;
        product = sd_capped_product(product, sd_max(t->shape[d], 1));
    }
    if (product > SD_MAX_SIZE)
        return sd_fail(SOFTDOT_ERROR_ARGUMENT,
                       "%s has shape %s, which overflows the limit of 2^48 elements", view->name,
                       sd_list_text(t->rank, t->shape).text);
    view->rank = t->rank;
    view->count = empty ? 0 : product;
    return SOFTDOT_OK;
}

static softdot_status check_memory(const softdot_tensor *t, sd_view *view) {
    const int unit = sd_unit_bytes(t->dtype);
    if (!t->data)
        return sd_fail(SOFTDOT_ERROR_ARGUMENT, "%s.data is NULL, but its shape %s is not empty",
                       view->name, sd_list_text(t->rank, t->shape).text);
    if ((uintptr_t)t->data & (uintptr_t)(unit - 1))
        return sd_fail(SOFTDOT_ERROR_ARGUMENT, "%s.data is %p, but %s must be aligned to %d bytes",
                       view->name, t->data, sd_dtype_name(t->dtype), unit);
    view->data = t->data;
    view->high = unit;
    for (int d = 0; d < t->rank; d++) {
        const int64_t steps = sd_view_units(view, d) - 1;
        if (steps == 0)
            continue;
        view->stride[d] = sd_min(sd_max(t->strides[d], -SD_MAX_SIZE), SD_MAX_SIZE) * unit;
        const int64_t reach = sd_capped_product(sd_abs(view->stride[d]), steps);
        if (view->stride[d] < 0)
            view->low -= reach;
        else
            view->high += reach;
    }
    if (view->high - view->low > SD_MAX_SIZE)
        return sd_fail(SOFTDOT_ERROR_ARGUMENT,
                       "%s has shape %s and strides %s, which overflow the limit of 2^48 bytes",
                       view->name, sd_list_text(t->rank, t->shape).text,
                       sd_list_text(t->rank, t->strides).text);
    return SOFTDOT_OK;
}

softdot_status sd_check_view(const softdot_tensor *tensor, const char *name, unsigned types,
                             sd_view *view) {
    SD_TRY(sd_check_pointer(tensor, name));
    SD_TRY(check_type(tensor, name, types));
    *view = (sd_view){.name = name, .dtype = tensor->dtype};
    SD_TRY(check_shape(tensor, view));
    return view->count ? check_memory(tensor, view) : SOFTDOT_OK;
}

softdot_status sd_check_same_shape(const sd_view *view, const sd_view *model) {
    bool same = view->rank == model->rank;
    for (int d = 0; same && d < view->rank; d++)
        same = view->shape[d] == model->shape[d];
    if (same)
        return SOFTDOT_OK;
    return sd_fail(SOFTDOT_ERROR_ARGUMENT, "%s has shape %s, but must have the shape of %s, %s",
                   view->name, sd_list_text(view->rank, view->shape).text, model->name,
                   sd_list_text(model->rank, model->shape).text);
}

softdot_status sd_broadcast(sd_view *view, const sd_view *model) {
    const sd_view given = *view;
    bool fits = given.rank <= model->rank;
    for (int d = 0; fits && d < model->rank; d++) {
        const int own = d - (model->rank - given.rank);
        fits = own < 0 || given.shape[own] == 1 || given.shape[own] == model->shape[d];
        view->shape[d] = model->shape[d];
        view->stride[d] = own < 0 ? 0 : given.stride[own];
    }
    view->rank = model->rank;
    view->count = model->count;
    if (fits)
        return SOFTDOT_OK;
    return sd_fail(SOFTDOT_ERROR_ARGUMENT,
                   "%s has shape %s, which does not broadcast to the shape of %s, %s", given.name,
                   sd_list_text(given.rank, given.shape).text, model->name,
                   sd_list_text(model->rank, model->shape).text);
}
