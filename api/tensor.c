/* The public helpers that build views. */
#include "api/check.h"

size_t softdot_row_bytes(softdot_dtype dtype, int64_t length) {
    if (length < 0 || length > SD_MAX_SIZE)
        return 0;
    return (size_t)(sd_units(dtype, length) * sd_unit_bytes(dtype));
}

softdot_tensor softdot_contiguous(const void *data, softdot_dtype dtype, int rank,
                                  const int64_t *shape) {
    softdot_tensor t = {(void *)data, dtype, shape ? rank : 0, {0}, {0}};
    if (!shape || rank > SOFTDOT_MAX_RANK)
        return t;
    int64_t stride = 1;
    for (int d = rank - 1; d >= 0; d--) {
        t.shape[d] = shape[d];
        t.strides[d] = stride;
        /* An impossible shape must not overflow here; the call that gets it will refuse it. */
        const int64_t extent = sd_min(sd_max(shape[d], 1), SD_MAX_SIZE);
        stride = sd_capped_product(stride, d == rank - 1 ? sd_units(dtype, extent) : extent);
    }
    return t;
}

softdot_tensor softdot_matrix(const void *data, softdot_dtype dtype, int64_t rows, int64_t cols) {
    const int64_t shape[2] = {rows, cols};
    return softdot_contiguous(data, dtype, 2, shape);
}
