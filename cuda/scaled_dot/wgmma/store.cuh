/* The wgmma kernel's two ways from its sums to the epilogue. sum[4j + 2r + i] is a thread's row r
 * of the weights, times column 8j + 2t + i of the tokens, where t is its lane in four. */
#ifndef SOFTDOT_CUDA_SCALED_DOT_WGMMA_STORE_CUH
#define SOFTDOT_CUDA_SCALED_DOT_WGMMA_STORE_CUH

#include "cuda/scaled_dot/gating.cuh"
#include "cuda/scaled_dot/wgmma/ring.cuh"
#include "cuda/scaled_dot/wgmma/weights.cuh"

namespace sd {

template <int Columns>
using tile_sums = float[Columns / 2];

template <int Count>
SD_DEVICE epilogue<Count> epilogue_of(const sd_wgmma_args &a, const sd_work &w) {
    return {a.epilogue, w,
            tensor_factors(a.tensor_scale, w.matrix * a.batch_stride[SD_A_TENSOR_SCALE]).rest};
}

/* Its tokens are floats, which have no tensor scale. */
template <int Count>
SD_DEVICE gated_epilogue<Count> gated_epilogue_of(const sd_wgmma_args &a, const sd_work &w) {
    return {a.epilogue.out, w.matrix * a.batch_stride[SD_C_BIAS], a.gating, w};
}

/* The bias of a thread's rows is read when a tile starts, and waits after the stages. */
SD_DEVICE epilogue<2>::neighbours &kept_bias(const sd_wgmma_args &a) {
    return reinterpret_cast<epilogue<2>::neighbours *>(kept_bias_of(a))[own_row() / 2];
}

SD_DEVICE void keep_bias(const sd_wgmma_args &a, const sd_work &w) {
    if (lane_in_four() == 0)
        kept_bias(a) = a.gating.on ? gated_epilogue_of<2>(a, w).bias(0, own_row())
                                   : epilogue<2>(a.epilogue, w).bias(0, own_row());
    __syncwarp();
}

/* The first of the tokens that a thread has. */
template <int Planes>
SD_DEVICE int own_token() {
    return 2 * lane_in_four() / Planes;
}

/* Calls store(wanted, token, sums) for each of them, counting from that one. */
template <int Columns, int Planes, class Store>
SD_DEVICE void each_token(int tokens, const tile_sums<Columns> &sum, Store store) {
    const int own = tokens - own_token<Planes>();
#pragma unroll
    for (int j = 0; j < Columns / 8; j++) {
        if (j % 2 == 0 && 8 * j / Planes >= tokens)
            return;
#pragma unroll
        for (int i = 0; i < 2; i += Planes) {
            float value[] = {sum[4 * j + i], sum[4 * j + 2 + i]};
            if constexpr (Planes == 2)
                value[0] = with_plane(sum[4 * j + 1], value[0]),
                value[1] = with_plane(sum[4 * j + 3], value[1]);
            store(8 * j / Planes + i < own, 8 * j / Planes + i, value);
        }
    }
}

template <softdot_dtype Type, int Columns, int Planes, class Epilogue>
SD_DEVICE void store_tokens(Epilogue out, const tile_sums<Columns> &sum,
                            epilogue<2>::neighbours added) {
    out.out.c.data += own_token<Planes>() * out.out.c.row_stride +
                      own_row() / Epilogue::columns_per_element * bytes_of<Type>;
    each_token<Columns, Planes>(out.rows, sum, [&](bool wanted, int token, const float(&value)[2]) {
        out.template store_if<Type>(wanted, token, 0, value, added);
    });
}

/* From registers, which leaves shared memory to the steps of the next tile. A thread's two rows are
 * neighbours in C, so a warp's stores fill sectors. */
template <int Columns>
SD_DEVICE void store_directly(const sd_wgmma_args &a, const sd_work &w,
                              const tile_sums<Columns> &sum) {
    if (own_row() >= w.columns)
        return;
    const auto added = kept_bias(a);
    /* A gated C has the type of the tokens. */
    if (a.gating.on && a.planes.divisor == 1)
        return store_tokens<SOFTDOT_BF16, Columns, 1>(gated_epilogue_of<2>(a, w), sum, added);
    if (a.gating.on)
        return store_tokens<SOFTDOT_F16, Columns, 2>(gated_epilogue_of<2>(a, w), sum, added);
    const epilogue<2> out = epilogue_of<2>(a, w);
    with_float_type(out.out.c.type, [&](auto type) {
        if (a.planes.divisor == 1)
            store_tokens<decltype(type)::value, Columns, 1>(out, sum, added);
        else
            store_tokens<decltype(type)::value, Columns, 2>(out, sum, added);
    });
}

/* Adds up the parts of K. The same warp of each block sends its sums to one of them, where they
 * take the place of the stages. Says whether that is this block. */
template <int Columns>
SD_DEVICE bool gather_parts(const sd_wgmma_args &a, const sd_work &w, tile_sums<Columns> &sum) {
    __shared__ mailbox boxes[SD_WGMMA_ROWS / 16];
    const int splits = static_cast<int>(a.schedule.splits.divisor),
              fours = (width_of(a, w) + 15) / 16 * 2;
    uint32_t place = __shfl_sync(all_lanes, threadIdx.x / SD_WARP, 0);
    mailbox &box = boxes[place];
    const int owner = sd_take_digit(&place, &a.schedule.splits);
    float4 *parts = reinterpret_cast<float4 *>(swizzled_memory()) +
                    place * splits * fours * SD_WARP + threadIdx.x % SD_WARP;
    /* racecheck misreads a predicated barrier as the whole warp's, so this is a loop. */
#pragma unroll 1
    for (int left = opaque(is_elected() ? 1 : 0); left > 0; left--)
        box.expect((splits - 1) * fours * 2 * SD_WARP);
    mailbox::open_all();
    mailbox::wait_for_peers();
#pragma unroll
    for (int j = 0; j < Columns / 8; j++) {
        const float4 part = {sum[4 * j], sum[4 * j + 1], sum[4 * j + 2], sum[4 * j + 3]};
        float4 *to = parts + (w.rank * fours + j) * SD_WARP;
        /* What a block sends to itself would also cross the GPU. */
        if (j < fours && owner != w.rank)
            box.send(to, owner, part);
        else if (j < fours)
            *to = part;
    }
    if (owner != w.rank)
        return false;
#pragma unroll
    for (float &own : sum)
        own = -0.0F;
    box.wait_for_all();
#pragma unroll 1
    for (int rank = 0; rank < splits; rank++, parts += fours * SD_WARP)
#pragma unroll
        for (int j = 0; j < Columns / 8; j++) {
            if (j % 4 == 0 && j >= fours)
                break;
            const float4 part = j < fours ? parts[j * SD_WARP] : float4{};
            sum[4 * j] += part.x, sum[4 * j + 1] += part.y;
            sum[4 * j + 2] += part.z, sum[4 * j + 3] += part.w;
        }
    return true;
}

/* Through shared memory, for three planes, and for any layout of C or the bias.
 * There the sums are contiguous along whichever way C is, and each plane is a run of columns. */
struct sum_tile {
    const sd_wgmma_args &a;
    const sd_work &w;
    int tokens = (a.schedule.tile_rows + 3) & ~3, planes = static_cast<int>(a.planes.divisor);
    int splits = static_cast<int>(a.schedule.splits.divisor);
    int threads = 2 * a.schedule.tile_columns;
    int row_step = a.along_tokens ? planes * tokens + 4 : 1,
        column_step = a.along_tokens ? 1 : a.schedule.tile_columns + 4;

    template <int Columns>
    SD_DEVICE void store(const tile_sums<Columns> &sum) const {
        wait_at(1, threads);
        put<Columns>(sum);
        if (splits > 1)
            sync_cluster();
        else
            wait_at(1, threads);
        with_float_type(a.epilogue.out.c.type, [&](auto type) {
            if (a.gating.on)
                return take<decltype(type)::value>(gated_epilogue_of<4>(a, w));
            epilogue<4> out = epilogue_of<4>(a, w);
            if (a.along_tokens)
                out.transpose();
            take<decltype(type)::value>(out);
        });
        if (splits > 1) {
            __syncwarp();
            leave_cluster();
        }
    }

  private:
    SD_DEVICE float *at(int row, int column) const {
        return reinterpret_cast<float *>(swizzled_memory()) + row * row_step + column * column_step;
    }

    template <int Columns>
    SD_DEVICE void put(const tile_sums<Columns> &sum) const {
#pragma unroll
        for (int n = 0; n < Columns / 4; n++) {
            if (n % 4 == 0 && 4 * n >= width_of(a, w))
                break;
            auto token = static_cast<uint32_t>(n / 2 * 8 + 2 * lane_in_four() + n % 2);
            const int plane = sd_take_digit(&token, &a.planes), i = n / 2 * 4 + n % 2;
            float *own = at(own_row(), plane * tokens + static_cast<int>(token));
            if (static_cast<int>(token) < w.rows)
                own[0] = sum[i], own[row_step] = sum[i + 2];
        }
    }

    /* Adds the blocks' parts in the order of their ranks, for `Count` places at once. */
    template <int Count>
    SD_DEVICE void over_ranks(const float *const (&own)[Count], float4 (&sum)[Count]) const {
#pragma unroll
        for (int i = 0; i < Count; i++)
            sum[i] =
                splits > 1 ? load_from_peer(own[i], 0) : *reinterpret_cast<const float4 *>(own[i]);
#pragma unroll 1
        for (int rank = 1; rank < splits; rank++) {
            float4 part[Count];
#pragma unroll
            for (int i = 0; i < Count; i++)
                part[i] = load_from_peer(own[i], rank);
#pragma unroll
            for (int i = 0; i < Count; i++)
                sum[i] = {sum[i].x + part[i].x, sum[i].y + part[i].y, sum[i].z + part[i].z,
                          sum[i].w + part[i].w};
        }
    }

    /* A thread keeps its four columns of the product, from `first` on, and takes a few lines at a
     * time. */
    template <softdot_dtype Type, class Epilogue>
    SD_DEVICE void take(const Epilogue &out) const {
        const int rows = out.rows, columns = out.columns;
        constexpr int together = 4;
        uint32_t own = threadIdx.x, lines = static_cast<uint32_t>(threads);
        const int first = 4 * sd_take_digit(&own, &a.fours);
        sd_take_digit(&lines, &a.fours);
        if (first >= columns || own >= lines)
            return;
        auto added = out.bias(0, first);
        const int apart = splits * static_cast<int>(lines);
#pragma unroll 1
        for (int line = w.rank * static_cast<int>(lines) + static_cast<int>(own); line < rows;
             line += together * apart) {
            float value[together][4] = {};
#pragma unroll 1
            for (int plane = planes - 1; plane >= 0; plane--) {
                const float *from[together];
                float4 sum[together];
#pragma unroll
                for (int i = 0; i < together; i++) {
                    const int within = min(line + i * apart, rows - 1);
                    from[i] = a.along_tokens ? at(within, plane * tokens + first)
                                             : at(first, plane * tokens + within);
                }
                over_ranks(from, sum);
#pragma unroll
                for (int i = 0; i < together; i++)
                    add_plane(value[i], sum[i]);
            }
#pragma unroll
            for (int i = 0; i < together; i++) {
                if (!out.bias_repeats())
                    added = out.bias(line + i * apart, first);
                out.template store<Type>(line + i * apart, first, value[i], added);
            }
        }
    }
};

} // namespace sd

#endif
