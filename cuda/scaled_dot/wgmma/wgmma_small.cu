/* Scaled dot on Hopper for products so small that a second launch would show. A block has 64 x 64
 * of C. Two warpgroups decode A to shared memory, two decode B, and one multiplies.
 * Operands are bf16 or MX in whole blocks, and K is short enough for tensor cores to add alone. */
#include "cuda/hopper.cuh"
#include "cuda/scaled_dot/block.cuh"
#include "cuda/scaled_dot/epilogue.cuh"

namespace sd {
namespace {

#if SD_HOPPER
constexpr int side = SD_SMALL_SIDE, stages = SD_SMALL_STAGES, loaders = 2 * warpgroup_threads;
constexpr int tile_slots = side * SD_STEP_DEPTH / SD_CHUNK;

/* Shared memory holds [stages][A, B][chunks of a step][rows]. */
SD_DEVICE uint4 *tile_of(int step, int operand) {
    return reinterpret_cast<uint4 *>(dynamic_shared()) + (step % stages * 2 + operand) * tile_slots;
}

SD_DEVICE int full_barrier(int step) {
    return 1 + step % stages;
}

SD_DEVICE int free_barrier(int step) {
    return 1 + stages + step % stages;
}

/* K is contiguous, and a thread takes one block of a row. */
template <softdot_dtype Type>
struct along_loader {
    static constexpr int bits = bits_of<Type>, depth = bits == 16 ? 3 : 4;
    static constexpr int piece_words = bits == 6 ? 2 : 4;

    struct in_flight {
        uint32_t word[bits], scale;
    };

    const char *data;
    const uint8_t *scales;
    int block, slot;

    SD_DEVICE along_loader(const sd_matrix &m, int first_row, int rows, int thread)
        : block(thread / 8 % 4) {
        const int row = thread / SD_WARP * 8 + thread % 8, own = min(first_row + row, rows - 1);
        data = m.data + own * m.row_stride + block * 4 * bits;
        scales = m.scales + own * m.scale_row_stride + block;
        slot = block * chunks_per_block * side + row;
    }

    SD_DEVICE void fetch(in_flight &to, int step, int blocks) const {
        to = {{}, SD_SCALE_ONE};
        if (4 * step + block >= blocks)
            return;
#pragma unroll
        for (int w = 0; w < bits; w += piece_words) {
            pack<SOFTDOT_F32, piece_words> piece;
            piece.load(data + step * 16 * bits + 4 * w);
#pragma unroll
            for (int i = 0; i < piece_words; i++)
                to.word[w + i] = piece.word[i];
        }
        if constexpr (bits < 16)
            to.scale = __ldg(scales + 4 * step);
    }

    SD_DEVICE void put(const in_flight &from, uint4 *tile) const {
        if constexpr (bits == 16) {
#pragma unroll
            for (int c = 0; c < chunks_per_block; c++)
                tile[slot + c * side] = {from.word[4 * c], from.word[4 * c + 1],
                                         from.word[4 * c + 2], from.word[4 * c + 3]};
        } else {
            auto own = bit_cast<mx_block<Type>>(from);
            own.set_scale(from.scale);
#pragma unroll
            for (int c = 0; c < chunks_per_block; c++)
                tile[slot + c * side] = {own.pair(4 * c), own.pair(4 * c + 1), own.pair(4 * c + 2),
                                         own.pair(4 * c + 3)};
        }
    }
};

/* Rows are contiguous, and a thread takes one chunk of four of them. */
template <softdot_dtype Type>
struct across_loader {
    static constexpr int bits = bits_of<Type>, depth = 4;

    struct in_flight {
        uint32_t unit[bits], scale[4];
    };

    const sd_matrix &m;
    const char *data;
    const uint8_t *scales;
    int block, slot;

    SD_DEVICE across_loader(const sd_matrix &matrix, int first_row, int rows, int thread)
        : m(matrix), block(thread / 16 / chunks_per_block) {
        const int row = thread % 16 * 4, own = min(first_row + row, rows - 4);
        data = m.data + own + thread / 16 * bits * m.unit_stride;
        scales = m.scales + own * m.scale_row_stride + block * m.scale_stride;
        slot = thread / 16 * side + row;
    }

    SD_DEVICE void fetch(in_flight &to, int step, int blocks) const {
        to = {{}, {SD_SCALE_ONE, SD_SCALE_ONE, SD_SCALE_ONE, SD_SCALE_ONE}};
        if (4 * step + block >= blocks)
            return;
        const char *from = data + step * 16 * bits * m.unit_stride;
#pragma unroll
        for (int u = 0; u < bits; u++, from += m.unit_stride)
            to.unit[u] = __ldg(reinterpret_cast<const uint32_t *>(from));
        const uint8_t *scale = scales + 4 * step * m.scale_stride;
#pragma unroll
        for (int r = 0; r < 4; r++, scale += m.scale_row_stride)
            to.scale[r] = __ldg(scale);
    }

    SD_DEVICE void put(const in_flight &from, uint4 *tile) const {
        auto own = bit_cast<four_rows<Type, 1>>(from);
        own.set_scales(from.scale);
#pragma unroll
        for (int r = 0; r < 4; r++)
            tile[slot + r] = {own.pair(r, 0), own.pair(r, 1), own.pair(r, 2), own.pair(r, 3)};
    }
};

template <class Loader>
SD_DEVICE void load_steps(const Loader &loader, int blocks, int operand) {
    const int steps = (blocks + 3) / 4;
    typename Loader::in_flight ring[Loader::depth];
#pragma unroll
    for (int d = 0; d < Loader::depth; d++)
        loader.fetch(ring[d], d, blocks);
#pragma unroll 1
    for (int first = 0; first < steps; first += Loader::depth) {
#pragma unroll
        for (int d = 0; d < Loader::depth; d++) {
            if (first + d >= steps)
                break;
            if (first + d >= stages)
                wait_at(free_barrier(first + d), SD_SMALL_THREADS);
            loader.put(ring[d], tile_of(first + d, operand));
            __syncwarp();
            arrive_at(full_barrier(first + d), SD_SMALL_THREADS);
            if (first + d + Loader::depth < steps)
                loader.fetch(ring[d], first + d + Loader::depth, blocks);
        }
    }
}

SD_DEVICE void multiply(const sd_wgmma_small_args &a, const sd_work &w) {
    const int thread = static_cast<int>(threadIdx.x);
    const epilogue<2> out(a.epilogue, w);
    const auto added = out.bias_of_fragments<side / 8>(0);
    float sum[side / 2] = {};
    pin<side / 2>(sum);
#pragma unroll 1
    for (int step = 0; 4 * step < a.blocks; step++) {
        const uint64_t left = describe_columns(tile_of(step, 0), side),
                       right = describe_columns(tile_of(step, 1), side);
        wait_at(full_barrier(step), SD_SMALL_THREADS);
        /* Here, because in a loader the fence would wait for the loads that it has on their way. */
        show_to_tensor_cores();
        begin_products();
#pragma unroll
        for (int j = 0; j < SD_STEP_DEPTH / 16; j++)
            start_product(sum, left + j * 2 * side, right + j * 2 * side);
        commit_products();
        wait_for_products<0>();
        if (4 * (step + stages) < a.blocks)
            arrive_at(free_barrier(step), SD_SMALL_THREADS);
    }
    pin<side / 2>(sum);
    out.store_fragments<1, side / 8>(thread / SD_WARP * 16, 0, added,
                                     [&](int, int j) { return sum + 4 * j; });
}
#endif

__global__ void __launch_bounds__(SD_SMALL_THREADS)
    dot_wgmma_small([[maybe_unused]] const __grid_constant__ sd_wgmma_small_args a) {
#if SD_HOPPER
    const int role = __shfl_sync(all_lanes, static_cast<int>(threadIdx.x) / warpgroup_threads, 0);
    const sd_work w = sd_dense_work_of(&a.schedule, blockIdx.x);
    if (role == 0) {
        multiply(a, w);
        return;
    }
    const int operand = (role - 1) / 2,
              thread = (static_cast<int>(threadIdx.x) - warpgroup_threads) % loaders;
    const int first_row = static_cast<int>(operand ? w.column : w.row),
              rows = static_cast<int>(operand ? a.schedule.columns : a.schedule.rows);
    const sd_matrix m =
        matrix_in_batch(a.operand[operand], a.batch_stride + (operand ? SD_B : SD_A), w.matrix);
    if (m.type == SOFTDOT_BF16) {
        load_steps(along_loader<SOFTDOT_BF16>(m, first_row, rows, thread), a.blocks, operand);
        return;
    }
    with_mx_type(m.type, [&](auto type) {
        constexpr softdot_dtype Type = decltype(type)::value;
        if (m.unit_stride == 1)
            load_steps(along_loader<Type>(m, first_row, rows, thread), a.blocks, operand);
        else
            load_steps(across_loader<Type>(m, first_row, rows, thread), a.blocks, operand);
    });
#else
    __trap();
#endif
}

} // namespace
} // namespace sd

const void *sd_wgmma_small_kernel(void) {
    return sd::address_of(sd::dot_wgmma_small);
}
