/* The epilogue of a product with an sd_gating. Its columns are those of C, from the tile's corner.
 */
#ifndef SOFTDOT_CUDA_SCALED_DOT_GATING_CUH
#define SOFTDOT_CUDA_SCALED_DOT_GATING_CUH

#include "backends/softmax/exp_log.h"
#include "cuda/scaled_dot/epilogue.cuh"

namespace sd {

struct gated_epilogue {
    using gate_and_up = epilogue<2>::neighbours;

    sd_output out;
    int rows, columns;
    int64_t first, half; /* of the product's columns */
    float factor, limit, gain, offset;

    /* `at` is the matrix's offset, in the views from SD_C on. */
    SD_DEVICE gated_epilogue(const sd_output &whole, const int64_t *at, const sd_gating &gating,
                             const sd_work &w, float own_factor)
        : out(sd_output_at(&whole, at, w.row, 0)), rows(w.rows), columns(w.columns / 2),
          first(w.column), half(gating.half), factor(own_factor) {
        const bool oss = gating.activation == SOFTDOT_ACTIVATION_GPT_OSS;
        limit = oss ? SD_GPT_OSS_LIMIT : INFINITY, offset = oss;
        gain = static_cast<float>(-SD_LOG2E) * (oss ? SD_GPT_OSS_GAIN : 1);
        out.c.data += first / 2 * out.c.column_stride;
    }

    SD_DEVICE gate_and_up bias(int column) const {
        gate_and_up own = {};
        if (out.bias.data && column < columns)
#pragma unroll
            for (int i = 0; i < 2; i++)
                own.value[i] = sd_load(out.bias.type,
                                       out.bias.data + sd_source_row(half, first + 2 * column + i) *
                                                           out.bias.column_stride,
                                       0);
        return own;
    }

    template <softdot_dtype Type>
    SD_DEVICE void store_if(bool wanted, int row, int column, float gate, float up,
                            const gate_and_up &added) const {
        gate = min_or_nan(fmaf(gate, factor, added.value[0]), limit);
        up = max_or_nan(min_or_nan(fmaf(up, factor, added.value[1]), limit), -limit) + offset;
        auto own = pack<Type, 1>::of({gate * fast_reciprocal(1 + fast_exp2(gate * gain)) * up});
        own.template forget<false>(0);
        if (wanted)
            own.store(out.c.data + row * out.c.row_stride + column * bytes_of<Type>);
    }

    /* As epilogue::store_fragments, whose columns these are. */
    template <int Down, int Across, class Sum>
    SD_DEVICE void store_fragments(int row, int column, Sum sum) const {
        const int lane = static_cast<int>(threadIdx.x) % SD_WARP;
#pragma unroll
        for (int j = 0; j < Across; j++) {
            const int own = column / 2 + lane % 4 + 4 * j;
            const gate_and_up added = bias(own);
            with_float_type(out.c.type, [&](auto type) {
#pragma unroll
                for (int n = 0; n < 2 * Down; n++) {
                    const float *pair = sum(n / 2, j) + n % 2 * 2;
                    const int own_row = row + lane / 4 + 8 * n;
                    store_if<decltype(type)::value>(own_row < rows && own < columns, own_row, own,
                                                    pair[0], pair[1], added);
                }
            });
        }
    }
};

} // namespace sd

#endif
