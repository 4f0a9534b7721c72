/* From floats to the caller's memory: the epilogue of scaled dot, and the end of dequantising. */
#include "cpu/simd/vector.h"

SD_INLINE void add_as(softdot_dtype dtype, sd_grid bias, float *to, int64_t pitch, int64_t rows,
                      int64_t count) {
    for (int64_t r = 0; r < rows; r++, to += pitch, bias.data += bias.row_stride) {
        int64_t i = 0;
        for (; bias.column_stride == sd_unit_bytes(dtype) && i + VL <= count; i += VL)
            vf_store(to + i, vf_add(vf_load(to + i), load_at(dtype, bias.data, i)));
        for (; i < count; i++)
            to[i] += sd_load(dtype, bias.data + i * bias.column_stride, 0);
    }
}

SD_INLINE void store_as(softdot_dtype dtype, sd_grid c, const float *from, int64_t pitch,
                        int64_t rows, int64_t count, bool stream) {
    if (stream || c.column_stride != sd_unit_bytes(dtype)) {
        for (int64_t r = 0; r < rows; r++)
            store_run(dtype, c.data + r * c.row_stride, c.column_stride, from + r * pitch, count,
                      stream);
        return;
    }
    for (int64_t r = 0; r < rows; r++, from += pitch, c.data += c.row_stride) {
        int64_t i = 0;
        for (; i + VL <= count; i += VL)
            store_until(dtype, c.data, i, i + VL, vf_load(from + i), false);
        if (i < count)
            store_until(dtype, c.data, i, count, vf_load(from + i), false);
    }
}

static void store(const sd_output *out, float *from, int64_t pitch, int64_t rows, int64_t count,
                  bool stream) {
    if (out->bias.data)
        SD_WITH_FLOAT_TYPE(out->bias.type, add_as, out->bias, from, pitch, rows, count);
    SD_WITH_FLOAT_TYPE(out->c.type, store_as, out->c, from, pitch, rows, count, stream);
}

void SD_AT_LEVEL(sd_install_store)(sd_cpu_kernels *kernels) {
    kernels->store = store;
}
