/* One operand's way from global memory, through registers, to bf16 tiles in shared memory. */
#ifndef SOFTDOT_CUDA_SCALED_DOT_MMA_TILE_CUH
#define SOFTDOT_CUDA_SCALED_DOT_MMA_TILE_CUH

#include "cuda/row.cuh"

namespace sd {

constexpr int tile_chunks = SD_MMA_DEPTH / SD_CHUNK; /* in a row, of 16 bytes each */

/* The XOR spreads eight rows' chunks over all banks, for the stores and for ldmatrix alike. */
SD_DEVICE int tile_slot(int row, int chunk) {
    return row * tile_chunks + (chunk ^ (row & 7));
}

/* Steps along K alternate between two stages. A block-wide barrier ends each step of the loaders
 * and begins the same step of the warps that multiply, so a stage is never written while in use. */
struct stages {
    uint4 *tile;
    int plane_slots, stage_slots;

    SD_DEVICE uint4 *at(int64_t step) const { return tile + (step & 1) * stage_slots; }
};

/* `Threads` threads load `Rows` rows. Each takes one column of chunks. */
template <softdot_dtype Type, int Rows, int Threads>
struct tile_loader {
    static constexpr int bits = bits_of<Type>, row_step = Threads / tile_chunks,
                         count = Rows / row_step;
    /* Steps that are on their way, as many as fit about 40 registers. */
    static constexpr int depth = count * bits <= 16   ? 4
                                 : count * bits <= 32 ? 3
                                 : count * bits <= 64 ? 2
                                                      : 1;

    struct in_flight {
        chunk<(bits + 3) / 4> raw[count];
        uint32_t scale[count];
    };

    const sd_matrix &m;
    const char *data[count];
    const uint8_t *scales[count];
    int slot, column;

    SD_DEVICE tile_loader(const sd_matrix &matrix, const int64_t *offset, int64_t first_row,
                          int64_t rows, int64_t half, int thread)
        : m(matrix) {
        /* Neighbouring lanes follow whichever direction is contiguous. */
        const bool across = sd_abs(m.row_stride) < sd_abs(m.unit_stride);
        const int row = across ? thread % row_step : thread / tile_chunks;
        column = across ? thread / row_step : thread % tile_chunks;
        slot = tile_slot(row, column);
#pragma unroll
        for (int i = 0; i < count; i++) {
            /* Rows past the end repeat the last one, and their products are never stored. */
            const int64_t own =
                sd_source_row(half, sd_min(first_row + row + i * row_step, rows - 1));
            data[i] = m.data + offset[0] + own * m.row_stride +
                      column * chunk<1>::units<bits> * m.unit_stride;
            scales[i] = m.scales + offset[1] + own * m.scale_row_stride +
                        column / chunks_per_block * m.scale_stride;
        }
    }

    /* Starts the loads of the next step, of which this thread's chunks hold `elements`. */
    template <bool Packed>
    SD_DEVICE void fetch(in_flight &to, int elements) {
#pragma unroll
        for (int i = 0; i < count; i++) {
            if constexpr (Packed)
                to.raw[i].template load_packed<bits>(data[i]);
            else
                to.raw[i].template gather<bits>(data[i], m.unit_stride, elements);
            to.scale[i] = (bits <= 8 || m.scales) && elements > 0 ? __ldg(scales[i]) : SD_SCALE_ONE;
            data[i] +=
                Packed ? tile_chunks * bits : tile_chunks * chunk<1>::units<bits> * m.unit_stride;
            scales[i] += tile_chunks / chunks_per_block * m.scale_stride;
        }
    }

    SD_DEVICE void put(const in_flight &from, const stages &to, int64_t step) const {
#pragma unroll
        for (int i = 0; i < count; i++) {
            uint4 *own = to.at(step) + slot + i * row_step * tile_chunks;
            for_each_plane<Type>(from.raw[i], from.scale[i], [&](int plane, uint4 pairs) {
                own[plane * to.plane_slots] = pairs;
            });
        }
    }

    SD_DEVICE void run(const stages &to, int64_t k, bool packed) {
        const int64_t whole = packed ? k / SD_MMA_DEPTH : 0;
        in_flight ring[depth];
#pragma unroll
        for (int d = 0; d < depth; d++)
            if (d < whole)
                fetch<true>(ring[d], SD_CHUNK);
        for (int64_t first = 0; first < whole; first += depth) {
#pragma unroll
            for (int d = 0; d < depth; d++) {
                if (first + d >= whole)
                    break;
                put(ring[d], to, first + d);
                if (first + d + depth < whole)
                    fetch<true>(ring[d], SD_CHUNK);
                meet_block();
            }
        }
        /* The end of a ragged K, or all of a view that is strided or misaligned. */
#pragma unroll 1
        for (int64_t step = whole; step * SD_MMA_DEPTH < k; step++) {
            fetch<false>(ring[0], chunk_count(k, step * tile_chunks + column));
            put(ring[0], to, step);
            meet_block();
        }
    }
};

/* For any storage, with nothing in flight between steps. */
template <int Rows, int Threads>
SD_DEVICE void load_stored(const sd_matrix &m, int64_t first_row, int64_t rows, int64_t half,
                           int64_t k, bool packed, int thread, const stages &to) {
    const int column = thread % tile_chunks;
    for (int64_t step = 0; step * SD_MMA_DEPTH < k; step++) {
        const int64_t index = step * tile_chunks + column;
#pragma unroll 1
        for (int r = thread / tile_chunks; r < Rows && first_row + r < rows;
             r += Threads / tile_chunks) {
            const int64_t source = sd_source_row(half, first_row + r);
            operand_row row(m, source);
            row.m.data += source * m.row_stride;
            const auto put = [&](int plane, uint4 pairs) {
                to.at(step)[tile_slot(r, column) + plane * to.plane_slots] = pairs;
            };
            if (sd_has_float_scales(&m))
                row.for_each_float_plane(index, chunk_count(k, index), packed, put);
            else
                row.for_each_plane(index, chunk_count(k, index), packed, put);
        }
        meet_block();
    }
}

/* The type is settled once, outside the loop, so formats add to the code instead of multiplying it.
 */
template <int Rows, int Threads, bool Planes>
SD_DEVICE void load_operand(const sd_matrix &m, const int64_t *offset, int64_t first_row,
                            int64_t rows, int64_t half, int64_t k, bool packed, int thread,
                            const stages &to) {
    const auto run = [&](auto type) {
        tile_loader<decltype(type)::value, Rows, Threads>(m, offset, first_row, rows, half, thread)
            .run(to, k, packed);
    };
    if constexpr (Planes)
        with_operand_type(m.type, run);
    else if (m.type == SOFTDOT_BF16)
        run(type_constant<SOFTDOT_BF16>{});
    else
        with_mx_type(m.type, run);
}

} // namespace sd

#endif
