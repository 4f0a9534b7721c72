/* The one way from a tile's sums to C. An element is its sum, times what is left of the tensor
 * scales, plus its bias, rounded once. */
#ifndef SOFTDOT_CUDA_SCALED_DOT_EPILOGUE_CUH
#define SOFTDOT_CUDA_SCALED_DOT_EPILOGUE_CUH

#include "cuda/row.cuh"
#include "cuda/scaled_dot/args.h"

namespace sd {

/* Planes come from the least significant up. An infinite weight makes NaN of an empty plane, but
 * the first plane then has the whole answer. */
SD_DEVICE float with_plane(float lower, float plane) {
    return isfinite(plane) ? fmaf(lower, 1 / plane_gain, plane) : plane;
}

SD_DEVICE void add_plane(float (&value)[4], float4 plane) {
    const float own[] = {plane.x, plane.y, plane.z, plane.w};
#pragma unroll
    for (int j = 0; j < 4; j++)
        value[j] = with_plane(value[j], own[j]);
}

/* A thread stores `Count` neighbours of a row at a time. Rows and columns count from the tile's
 * corner, and a column is a multiple of Count. */
template <int Count>
struct epilogue {
    struct neighbours {
        float value[Count];
    };

    static constexpr int columns_per_element = 1;

    sd_output out;
    int rows, columns;
    bool packed;
    float factor;

    /* `offset` is the matrix's, in the views from SD_C on. */
    SD_DEVICE epilogue(const sd_epilogue &e, const int64_t *offset, const sd_work &w,
                       float own_factor = 1)
        : out(sd_output_at(&e.out, offset, w.row, w.column)), rows(w.rows), columns(w.columns),
          packed(e.packed), factor(own_factor) {}

    /* The same for a batch with one loop. */
    SD_DEVICE epilogue(const sd_epilogue &e, const sd_work &w, float own_factor = 1)
        : epilogue(e, offsets{{w.matrix * e.batch_stride[0], w.matrix * e.batch_stride[1]}}.of_view,
                   w, own_factor) {}

    /* Brings the first row's bias to L2, so that the end of the kernel does not wait for memory. */
    SD_DEVICE void prefetch(int thread) const {
        constexpr int apart = 8; /* f32 in a sector */
        if (out.bias.data && thread * apart < columns + apart - 1)
            prefetch_to_l2(out.bias.data +
                           min(thread * apart, columns - 1) * out.bias.column_stride);
    }

    SD_DEVICE void transpose() {
        out = sd_output_transposed(&out);
        const int old_rows = rows;
        rows = columns, columns = old_rows;
    }

    /* Whether every row has the same. */
    SD_DEVICE bool bias_repeats() const { return out.bias.row_stride == 0; }

    SD_DEVICE neighbours bias(int row, int column) const {
        neighbours own = none();
        if (__builtin_expect(out.bias.data != nullptr, 0) && row < rows)
            with_float_type(out.bias.type, [&](auto type) {
                own = read_bias<decltype(type)::value>(row, column);
            });
        return own;
    }

    /* Stores those that lie within the tile. */
    template <softdot_dtype Type>
    SD_DEVICE void store(int row, int column, const float (&sum)[Count],
                         const neighbours &added) const {
        if (packed && column + Count <= columns)
            store_if<Type>(row < rows, row, column, sum, added);
        else
            store_singly<Type>(row, column, sum, added);
    }

    /* For a packed C. The code of a tile runs only once, so a branch costs more than it spares. */
    template <softdot_dtype Type>
    SD_DEVICE void store_if(bool wanted, int row, int column, const float (&sum)[Count],
                            const neighbours &added) const {
        auto own = pack<Type, Count>::of(finished(sum, added).value);
        char *to = out.c.data + row * out.c.row_stride + column * bytes_of<Type>;
        own.template forget<false>(0);
        if (wanted)
            own.store(to);
    }

    /* The same for any C. */
    template <softdot_dtype Type>
    SD_DEVICE void store_singly(int row, int column, const float (&sum)[Count],
                                const neighbours &added) const {
        const neighbours values = finished(sum, added);
        char *to = out.c.data + row * out.c.row_stride + column * out.c.column_stride;
#pragma unroll
        for (int j = 0; j < Count; j++, to += out.c.column_stride) {
            auto own = pack<Type, 1>::of({values.value[j]});
            own.template forget<false>(0);
            if (row < rows && column + j < columns)
                own.store(to);
        }
    }

    template <int Across>
    struct fragment_bias {
        neighbours of[Across];
    };

    /* The first row's, for the columns that this lane has of `Across` fragments. */
    template <int Across>
    SD_DEVICE fragment_bias<Across> bias_of_fragments(int column) const {
        fragment_bias<Across> own;
#pragma unroll
        for (int j = 0; j < Across; j++)
            own.of[j] = none();
        if (__builtin_expect(out.bias.data != nullptr, 0))
            with_float_type(out.bias.type, [&](auto type) {
#pragma unroll
                for (int j = 0; j < Across; j++)
                    own.of[j] = read_bias<decltype(type)::value>(
                        0, column + static_cast<int>(threadIdx.x) % 4 * 2 + 8 * j);
            });
        return own;
    }

    /* Stores the tensor cores' sums of 16 x 8 fragments, which lie Down x Across from a warp's
     * corner. sum(i, j) gives a fragment's four. */
    template <int Down, int Across, class Sum>
    SD_DEVICE void store_fragments(int row, int column, const fragment_bias<Across> &added,
                                   Sum sum) const {
        static_assert(Count == 2);
        const int lane = static_cast<int>(threadIdx.x) % SD_WARP;
        row += lane / 4, column += lane % 4 * 2;
        const auto each = [&](auto put) SD_INLINED {
            with_float_type(out.c.type, [&](auto type) SD_INLINED {
#pragma unroll
                for (int n = 0; n < 2 * Down * Across; n++) {
                    const int i = n / Across / 2, lower = n / Across % 2, j = n % Across;
                    const float *four = sum(i, j);
                    const float pair[] = {four[2 * lower], four[2 * lower + 1]};
                    put(type, row + 16 * i + 8 * lower, column + 8 * j, pair, added.of[j]);
                }
            });
        };
        if (__builtin_expect(packed && columns % 2 == 0 && bias_repeats(), 1))
            each([&](auto type, int r, int c, const float(&pair)[2], const neighbours &bias) {
                store_if<decltype(type)::value>(r < rows && c < columns, r, c, pair, bias);
            });
        else if (bias_repeats())
            each([&](auto type, int r, int c, const float(&pair)[2], const neighbours &bias) {
                store_singly<decltype(type)::value>(r, c, pair, bias);
            });
        else
            each([&](auto type, int r, int c, const float(&pair)[2], const neighbours &) {
                store_singly<decltype(type)::value>(r, c, pair, own_bias(r, c));
            });
    }

  private:
    struct offsets {
        int64_t of_view[SD_OUTPUT_VIEWS];
    };

    SD_DEVICE neighbours finished(const float (&sum)[Count], const neighbours &added) const {
        neighbours own;
#pragma unroll
        for (int j = 0; j < Count; j++)
            own.value[j] = fmaf(sum[j], factor, added.value[j]);
        return own;
    }

    /* Adding -0 changes nothing, not even the sign of a zero. */
    static SD_DEVICE neighbours none() {
        neighbours own;
#pragma unroll
        for (float &value : own.value)
            value = -0.0F;
        return own;
    }

    template <softdot_dtype Type>
    SD_DEVICE neighbours read_bias(int row, int column) const {
        neighbours own;
        const char *from =
            out.bias.data + row * out.bias.row_stride + column * out.bias.column_stride;
#pragma unroll
        for (int j = 0; j < Count; j++, from += out.bias.column_stride) {
            pack<Type, 1> element = {};
            if (column + j < columns)
                element.load(from);
            own.value[j] = element[0];
        }
        return own;
    }

    /* A bias for each element is rare, so its code exists once. */
    static __device__ __noinline__ float element_at(softdot_dtype type, const char *from) {
        return sd_load(type, from, 0);
    }

    SD_DEVICE neighbours own_bias(int row, int column) const {
        neighbours own = {};
#pragma unroll
        for (int j = 0; j < Count; j++)
            if (row < rows && column + j < columns)
                own.value[j] = element_at(out.bias.type, out.bias.data + row * out.bias.row_stride +
                                                             (column + j) * out.bias.column_stride);
        return own;
    }
};

} // namespace sd

#endif
