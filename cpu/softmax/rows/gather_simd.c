/* Contiguous copies of strided rows. */
#include "cpu/simd/vector.h"

/* The compiler turns a constant `step`, in elements, into shuffles. */
SD_INLINE void copy_run(int64_t bytes, int64_t step, void *restrict to, const void *restrict from,
                        int64_t count) {
    if (bytes == 2)
        for (int64_t i = 0; i < count; i++)
            ((uint16_t *)to)[i] = ((const uint16_t *)from)[i * step];
    else
        for (int64_t i = 0; i < count; i++)
            ((float *)to)[i] = ((const float *)from)[i * step];
}

SD_INLINE void gather_as(int64_t bytes, sd_panel from, char *to) {
    const int64_t step = from.column_stride / bytes;
    for (int64_t r = 0; r < from.rows; r++, to += from.width * bytes) {
        const char *row = from.data + r * from.row_stride;
        switch (step) {
        case 2: copy_run(bytes, 2, to, row, from.width); break;
        case 3: copy_run(bytes, 3, to, row, from.width); break;
        case 4: copy_run(bytes, 4, to, row, from.width); break;
        default:
#pragma GCC unroll 8
            for (int64_t i = 0; i < from.width; i++)
                memcpy(to + i * bytes, row + i * from.column_stride, (size_t)bytes);
        }
    }
}

static void gather_rows(softdot_dtype dtype, const sd_panel *from, char *to) {
    sd_unit_bytes(dtype) == 2 ? gather_as(2, *from, to) : gather_as(4, *from, to);
}

void SD_AT_LEVEL(sd_install_gather)(sd_cpu_kernels *kernels) {
    kernels->gather_rows = gather_rows;
}
