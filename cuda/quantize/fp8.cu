/* Quantising to FP8 with float scales. A block of threads takes a block of elements, and reads it
 * twice. */
#include "backends/fp8.h"
#include "cuda/block_reduce.cuh"

namespace sd {
namespace {

__global__ void __launch_bounds__(256) quantize_fp8(const __grid_constant__ sd_convert_problem p) {
    const sd_fp8_block b = sd_fp8_block_at(&p, blockIdx.x);
    const auto each = [&](auto visit) {
        for (int64_t i = threadIdx.x; i < b.rows * b.columns; i += blockDim.x) {
            const int64_t row = i / b.columns, column = i - row * b.columns;
            visit(sd_load(p.plain_type,
                          b.plain + row * p.plain_row_stride + column * p.plain_stride, 0),
                  b.codes + row * p.q.row_stride + column * p.q.unit_stride);
        }
    };
    uint32_t amax = 0;
    each([&](float value, char *) { amax = max(amax, sd_bits(value) & ~SD_F32_SIGN); });
    const float scale = sd_fp8_scale(static_cast<uint32_t>(largest_in_block(amax)));
    if (threadIdx.x == 0)
        *b.scale = scale;
    each([&](float value, char *to) { *to = static_cast<char>(sd_fp8_code(value, scale)); });
}

} // namespace
} // namespace sd

const void *sd_quantize_fp8_kernel(void) {
    return sd::address_of(sd::quantize_fp8);
}
