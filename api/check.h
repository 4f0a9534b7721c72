/* Checks that the operations share. Each failure names the argument, its value and the rule. */
#ifndef SOFTDOT_API_CHECK_H
#define SOFTDOT_API_CHECK_H

#include "backends/failure.h"
#include "backends/formats.h"

/* The most elements that a view may hold, and the most bytes that it may span. The headroom below
 * 2^63 lets every later step multiply by small factors unchecked. */
#define SD_MAX_SIZE ((int64_t)1 << 48)

/* a * b for non-negative factors, or SD_MAX_SIZE + 1 if that is less. */
SD_INLINE int64_t sd_capped_product(int64_t a, int64_t b) {
    return (double)a * (double)b > (double)SD_MAX_SIZE ? SD_MAX_SIZE + 1 : a * b;
}

/* A checked view, with strides in bytes. */
typedef struct sd_view {
    const char *name;
    char *data;
    softdot_dtype dtype;
    int rank;
    int64_t count; /* elements */
    int64_t shape[SOFTDOT_MAX_RANK];
    int64_t stride[SOFTDOT_MAX_RANK]; /* 0 on an axis that holds one unit, and in an empty view */
    bool reusable;     /* a reusable output may be the very view of a reusable input */
    int64_t low, high; /* its bytes lie in [data + low, data + high) */
} sd_view;

/* The units along axis `d`: packed elements share theirs. */
SD_INLINE int64_t sd_view_units(const sd_view *view, int d) {
    return d == view->rank - 1 ? sd_units(view->dtype, view->shape[d]) : view->shape[d];
}

static inline void sd_swap_axes(sd_view *view, int first, int second) {
    const int64_t extent = view->shape[first], stride = view->stride[first];
    view->shape[first] = view->shape[second], view->stride[first] = view->stride[second];
    view->shape[second] = extent, view->stride[second] = stride;
}

/* The size of a struct's first version, whose last field is `field`. */
#define SD_SIZE_THROUGH(type, field) (offsetof(type, field) + sizeof(((type *)0)->field))

typedef struct sd_text {
    char text[SOFTDOT_MAX_RANK * 22 + 4];
} sd_text;

sd_text sd_list_text(int count, const int64_t *values);

static inline softdot_status sd_check_pointer(const void *pointer, const char *name) {
    return pointer ? SOFTDOT_OK : sd_fail(SOFTDOT_ERROR_ARGUMENT, "%s is NULL", name);
}

/* Overlays a caller's struct of any version on `defaults`, which came from the macro. A NULL
 * `given` leaves the defaults. */
softdot_status sd_read_struct(const void *given, void *defaults, size_t first_size,
                              const char *name, const char *macro);

softdot_status sd_check_view(const softdot_tensor *tensor, const char *name, unsigned types,
                             sd_view *view);
softdot_status sd_check_same_shape(const sd_view *view, const sd_view *model);

/* Gives an input the shape of `model`, through zero strides. */
softdot_status sd_broadcast(sd_view *view, const sd_view *model);

#endif
