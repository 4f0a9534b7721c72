/* Scaled dot on Hopper for products so small that a second launch would show. A block has 64 x 64
 * of C. Two warpgroups decode A to shared memory, two decode B, and one multiplies.
 * Operands are bf16 or MX in whole blocks, or A is f16, which takes two planes. K is short enough
 * for tensor cores to add alone. */
#include "cuda/hopper.cuh"
#include "cuda/scaled_dot/block.cuh"
#include "cuda/scaled_dot/epilogue.cuh"

namespace sd {
namespace {

#if SD_HOPPER
constexpr int side = SD_SMALL_SIDE, stages = SD_SMALL_STAGES, loaders = 2 * warpgroup_threads;
constexpr int tile_slots = side * SD_STEP_DEPTH / SD_CHUNK;

/* Shared memory holds [A, B, any second plane of A][stages][chunks of a step][rows]. */
constexpr int to_second_plane = 2 * stages * tile_slots;

SD_DEVICE uint4 *tile_of(int step, int operand) {
    return reinterpret_cast<uint4 *>(dynamic_shared()) +
           (operand * stages + step % stages) * tile_slots;
}

SD_DEVICE int full_barrier(int step) {
    return 1 + step % stages;
}

SD_DEVICE int free_barrier(int step) {
    return 1 + stages + step % stages;
}

/* The planes of two f16. The second of an infinity is NaN, and with_plane leaves that out. */
SD_DEVICE void split_pair(uint32_t halves, uint32_t &first, uint32_t &second) {
    const pack<SOFTDOT_F16, 2> x = {{halves}};
    first = __byte_perm(sd_bits(x[0]), sd_bits(x[1]), 0x7632);
    const pack<SOFTDOT_BF16, 2> cut = {{first}};
    second = multiply_pairs(__byte_perm(sd_bits(x[0] - cut[0]), sd_bits(x[1] - cut[1]), 0x7632),
                            (sd_bits(plane_gain) >> 16) * both_halves);
}

/* K is contiguous, and a thread takes one block of a row. */
template <softdot_dtype Type>
struct along_loader {
    static constexpr int bits = bits_of<Type>, depth = bits == 16 ? 3 : 4;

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
        load_block(to.word, data + step * 16 * bits);
        if constexpr (bits < 16)
            to.scale = __ldg(scales + 4 * step);
    }

    SD_DEVICE void put(const in_flight &from, uint4 *tile) const {
        if constexpr (Type == SOFTDOT_F16) {
#pragma unroll
            for (int c = 0; c < chunks_per_block; c++) {
                uint32_t first[4], second[4];
#pragma unroll
                for (int i = 0; i < 4; i++)
                    split_pair(from.word[4 * c + i], first[i], second[i]);
                tile[slot + c * side] = {first[0], first[1], first[2], first[3]};
                tile[slot + c * side + to_second_plane] = {second[0], second[1], second[2],
                                                           second[3]};
            }
        } else if constexpr (bits == 16) {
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

/* Rows are contiguous, and a thread takes one chunk of four of them. Each two lanes start with
 * another of their four, so that their stores use different banks. */
template <softdot_dtype Type>
struct across_loader {
    static constexpr int bits = bits_of<Type>, depth = 4;

    struct in_flight {
        uint32_t unit[bits], scale[4];
    };

    const sd_matrix &m;
    const char *data;
    const uint8_t *scales;
    int block, slot, turn, scale_at[4];

    SD_DEVICE across_loader(const sd_matrix &matrix, int first_row, int rows, int thread)
        : m(matrix), block(thread / 16 / chunks_per_block), turn(thread / 2 % 4) {
        const int row = thread % 16 * 4, own = min(first_row + row, rows - 4);
        data = m.data + own + thread / 16 * bits * m.unit_stride;
        scales = m.scales + own * m.scale_row_stride + block * m.scale_stride;
        slot = thread / 16 * side + row;
#pragma unroll
        for (int r = 0; r < 4; r++)
            scale_at[r] = (r + turn) % 4 * static_cast<int>(m.scale_row_stride);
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
        for (int r = 0; r < 4; r++)
            to.scale[r] = __ldg(scale + scale_at[r]);
    }

    SD_DEVICE void put(const in_flight &from, uint4 *tile) const {
        auto own = bit_cast<four_rows<Type, 1>>(from);
#pragma unroll
        for (uint32_t &four : own.unit)
            four = __funnelshift_r(four, four, 8 * turn);
        own.set_scales(from.scale);
#pragma unroll
        for (int r = 0; r < 4; r++)
            tile[slot + (r + turn) % 4] = {own.pair(r, 0), own.pair(r, 1), own.pair(r, 2),
                                           own.pair(r, 3)};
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

template <int Planes, bool Plain>
SD_DEVICE void multiply(const sd_wgmma_small_args &a, const sd_work &w) {
    const int thread = static_cast<int>(threadIdx.x);
    epilogue<2> out(a.epilogue, w);
    if constexpr (Plain)
        out.packed = true, out.columns &= ~1, out.out.bias.row_stride = 0;
    const auto added = out.bias_of_fragments<side / 8>(0);
    float sum[Planes][side / 2] = {};
    pin<side / 2>(sum[0]), pin<side / 2>(sum[Planes - 1]);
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
#pragma unroll
            for (int plane = 0; plane < Planes; plane++)
                start_product<side>(sum[plane], left + plane * to_second_plane + j * 2 * side,
                                    right + j * 2 * side);
        commit_products();
        wait_for_products<1>();
        if (step > 0 && 4 * (step - 1 + stages) < a.blocks)
            arrive_at(free_barrier(step - 1), SD_SMALL_THREADS);
    }
    wait_for_products<0>();
    pin<side / 2>(sum[0]), pin<side / 2>(sum[Planes - 1]);
#pragma unroll
    for (int i = 0; i < side / 2 && Planes > 1; i++)
        sum[0][i] = with_plane(sum[Planes - 1][i], sum[0][i]);
    out.store_fragments<1, side / 8>(thread / SD_WARP * 16, 0, added,
                                     [&](int, int j) { return sum[0] + 4 * j; });
}
#endif

/* Code that is not in cache costs such a product a tenth of its time. So there is a short version
 * for each MX type, if the operands have no other, and the epilogue is the usual one. */
constexpr auto any_type = static_cast<softdot_dtype>(0);

template <int Planes, softdot_dtype Only = any_type>
__global__ void __launch_bounds__(SD_SMALL_THREADS)
    dot_wgmma_small([[maybe_unused]] const __grid_constant__ sd_wgmma_small_args a) {
#if SD_HOPPER
    const int role = __shfl_sync(all_lanes, static_cast<int>(threadIdx.x) / warpgroup_threads, 0);
    const sd_schedule schedule = sd_as_simple(a.schedule, side);
    const sd_work w = sd_dense_work_of(&schedule, blockIdx.x);
    if (role == 0) {
        multiply<Planes, Only != any_type>(a, w);
        return;
    }
    const int operand = (role - 1) / 2,
              thread = (static_cast<int>(threadIdx.x) - warpgroup_threads) % loaders;
    const int first_row = static_cast<int>(operand ? w.column : w.row),
              rows = static_cast<int>(operand ? a.schedule.columns : a.schedule.rows);
    const sd_matrix m =
        matrix_in_batch(a.operand[operand], a.batch_stride + (operand ? SD_B : SD_A), w.matrix);
    if (Planes > 1 && operand == 0) {
        load_steps(along_loader<SOFTDOT_F16>(m, first_row, rows, thread), a.blocks, operand);
        return;
    }
    if (m.type == SOFTDOT_BF16) {
        load_steps(along_loader<SOFTDOT_BF16>(m, first_row, rows, thread), a.blocks, operand);
        return;
    }
    const auto load = [&](auto type) {
        constexpr softdot_dtype Type = decltype(type)::value;
        if (m.unit_stride == 1)
            load_steps(along_loader<Type>(m, first_row, rows, thread), a.blocks, operand);
        else
            load_steps(across_loader<Type>(m, first_row, rows, thread), a.blocks, operand);
    };
    if constexpr (Only == any_type)
        with_mx_type(m.type, load);
    else
        load(type_constant<Only>{});
#else
    __trap();
#endif
}

template <int Planes>
const void *version_for(const sd_wgmma_small_args &args) {
    const softdot_dtype a = args.operand[0].type, b = args.operand[1].type;
    if (!sd_is_mx(b) || (a != b && sd_is_mx(a)) || !args.epilogue.packed ||
        args.schedule.columns % 2 != 0 || args.epilogue.out.bias.row_stride != 0)
        return address_of(dot_wgmma_small<Planes>);
    return pick_mx_type(
        b, [](auto type) { return address_of(dot_wgmma_small<Planes, decltype(type)::value>); });
}

} // namespace
} // namespace sd

const void *sd_wgmma_small_kernel(const sd_wgmma_small_args *args) {
    return args->operand[0].type == SOFTDOT_F16 ? sd::version_for<2>(*args)
                                                : sd::version_for<1>(*args);
}
