/* The epilogue of a product with an sd_gating. It takes the plain epilogue's calls, with columns of
 * the product, and stores one element for each two. */
#ifndef SOFTDOT_CUDA_SCALED_DOT_GATING_CUH
#define SOFTDOT_CUDA_SCALED_DOT_GATING_CUH

#include "backends/softmax/exp_log.h"
#include "cuda/scaled_dot/epilogue.cuh"

namespace sd {

template <int Count>
struct gated_epilogue {
    using neighbours = typename epilogue<Count>::neighbours;
    static constexpr int columns_per_element = 2;

    sd_output out;
    int rows, columns;
    int64_t first, half; /* of the product's columns */
    float factor, limit, gain, offset;

    /* `bias_at` is the offset of the group's bias. */
    SD_DEVICE gated_epilogue(const sd_output &whole, int64_t bias_at, const sd_gating &gating,
                             const sd_work &w, float own_factor = 1)
        : out(whole), rows(w.rows), columns(w.columns), first(w.column), half(gating.half),
          factor(own_factor) {
        const bool oss = gating.activation == SOFTDOT_ACTIVATION_GPT_OSS;
        limit = oss ? SD_GPT_OSS_LIMIT : INFINITY, offset = oss;
        gain = static_cast<float>(-SD_LOG2E) * (oss ? SD_GPT_OSS_GAIN : 1);
        out.c.data += w.row * out.c.row_stride + first / 2 * out.c.column_stride;
        if (out.bias.data)
            out.bias.data += bias_at;
    }

    static SD_DEVICE bool bias_repeats() { return true; }

    SD_DEVICE neighbours bias(int, int column) const {
        neighbours own = {};
#pragma unroll
        for (int i = 0; i < Count; i++)
            if (out.bias.data && column + i < columns)
                own.value[i] = sd_load(out.bias.type,
                                       out.bias.data + sd_source_row(half, first + column + i) *
                                                           out.bias.column_stride,
                                       0);
        return own;
    }

    template <softdot_dtype Type>
    SD_DEVICE void store(int row, int column, const float (&sum)[Count],
                         const neighbours &added) const {
#pragma unroll
        for (int i = 0; i < Count; i += 2)
            store_one<Type>(row < rows && column + i < columns, row, column + i, sum + i,
                            added.value + i);
    }

    template <softdot_dtype Type>
    SD_DEVICE void store_if(bool wanted, int row, int column, const float (&sum)[2],
                            const neighbours &added) const {
        store_one<Type>(wanted, row, column, sum, added.value);
    }

    template <int Down, int Across, class Sum>
    SD_DEVICE void store_fragments(int row, int column, Sum sum) const {
        const int lane = static_cast<int>(threadIdx.x) % SD_WARP;
#pragma unroll
        for (int j = 0; j < Across; j++) {
            const int own = column + lane % 4 * 2 + 8 * j;
            const neighbours added = bias(0, own);
            with_float_type(out.c.type, [&](auto type) {
#pragma unroll
                for (int n = 0; n < 2 * Down; n++) {
                    const float *pair = sum(n / 2, j) + n % 2 * 2;
                    store<decltype(type)::value>(row + lane / 4 + 8 * n, own, {pair[0], pair[1]},
                                                 added);
                }
            });
        }
    }

  private:
    template <softdot_dtype Type>
    SD_DEVICE void store_one(bool wanted, int row, int column, const float *sum,
                             const float *added) const {
        const float gate = min_or_nan(fmaf(sum[0], factor, added[0]), limit),
                    up = max_or_nan(min_or_nan(fmaf(sum[1], factor, added[1]), limit), -limit);
        auto own =
            pack<Type, 1>::of({gate * fast_reciprocal(1 + fast_exp2(gate * gain)) * (up + offset)});
        own.template forget<false>(0);
        if (wanted)
            own.store(out.c.data + row * out.c.row_stride + (column >> 1) * bytes_of<Type>);
    }
};

} // namespace sd

#endif
